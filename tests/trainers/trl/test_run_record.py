"""A run logs each source's loss, and keeps each step's examples once, however it is stopped and resumed."""

import json
import random
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from datasets import Dataset
from huggingface_hub import HfApi, constants
from transformers import Trainer, TrainerCallback

import arrowfeed
from arrowfeed.inspection import run_files
from arrowfeed.trainers.trl import run_record
from arrowfeed.trainers.trl.step_losses import StepLosses
from tests.support import run_ranks, sentence, tiny_llama
from tests.trainers.trl.both import build, rows_of

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def source(alias, rows):
    Path(f"{alias}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": f"{alias}.jsonl", "alias": alias}


@pytest.fixture
def trainer_on(small):
    def trainer_on(*aliases, rows=lambda alias: rows_of("chat", 8, seed=alias), kind="SFT", given=None, **settings):
        """Without aliases, it trains on a plain file."""
        data = tuple(source(alias, rows(alias)) for alias in aliases) or source("plain", rows("plain"))["path"]
        usual = {"output_dir": "run", "per_device_train_batch_size": 2, "logging_steps": 1, "num_train_epochs": 1}
        usual |= {"print_report": False}
        return build(arrowfeed, data, small, kind=kind, given=given, **usual | settings)

    return trainer_on


def recorded(folder="run"):
    return pq.read_table(f"{folder}/examples").to_pylist()


def logs_of(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def pairs(alias):
    rng = random.Random(alias)
    return [
        {"prompt": sentence(rng), "chosen": f" a {sentence(rng)}", "rejected": f" b {sentence(rng)}"} for _ in range(8)
    ]


@pytest.mark.parametrize(("kind", "settings"), [("SFT", {"packing": True, "max_length": 256}), ("DPO", {})])
def test_a_tiny_weight_is_recorded_and_keeps_each_steps_examples(kind, settings, trainer_on, small):
    settings = settings | {"given": {"ref_model": tiny_llama(small)} if kind == "DPO" else None}
    rows = pairs("plain") if kind == "DPO" else rows_of("chat", 8)
    trainer_on(rows=lambda _: rows, kind=kind, **settings).train()
    before, weighted = recorded(), [row | {"w": 1e-9 if at == 3 else None} for at, row in enumerate(rows)]
    trainer_on(rows=lambda _: weighted, kind=kind, dataset_columns={"weight": "w"}, **settings).train()
    expected = [(row["step"], row["line"], pytest.approx(1e-9 if row["line"] == 4 else 1)) for row in before]
    assert [(row["step"], row["line"], row["weight"]) for row in recorded()] == expected


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("packing", [True, False])
def test_a_sources_loss_is_that_of_a_run_on_it_alone(packing, trainer_on):
    # Earlier releases of Trainer count a row's first token in their mean if it has a label, though it has no loss.
    whole = {"learning_rate": 0.0, "per_device_train_batch_size": 16, "assistant_only_loss": True}
    packed = {"packing": packing, "max_length": 512}
    mixed = trainer_on("one", "two", **whole, **packed)
    mixed.train()
    examples = recorded()
    assert list(examples[0]) == ["step", "source", "file", "line", "trained_tokens", "loss"]
    for alias in ("one", "two"):
        alone = trainer_on(rows=lambda _, alias=alias: rows_of("chat", 8, seed=alias), **whole)
        assert logs_of(mixed)[0][f"{alias}_loss"] == pytest.approx(alone.train().training_loss, rel=1e-5)
        assert "plain_loss" not in logs_of(alone)[0]
        own = {row["line"]: row["loss"] for row in examples if row["file"] == str(Path(f"{alias}.jsonl").resolve())}
        assert own == pytest.approx({row["line"]: row["loss"] for row in recorded()}, rel=1e-5)
        assert sorted(own) == list(range(1, 9))


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_log_has_the_means_since_the_last_one(kind, trainer_on, small, monkeypatch):
    """A checkpoint and a full queue come between the logs, and each collects the losses too."""
    monkeypatch.setattr(run_record, "_MOST_QUEUED_STEPS", 1)
    own = {"rows": pairs, "given": {"ref_model": tiny_llama(small)}} if kind == "DPO" else {}
    settings = SAVING | {"logging_steps": 2, "per_device_train_batch_size": 1, "max_steps": 8, "save_steps": 5}
    trainer = trainer_on("one", "aux", "eval_x", kind=kind, learning_rate=0.01, **own, **settings)
    trainer.train()
    keys, absent = {"one": "one_loss", "aux": "source/aux_loss", "eval_x": "source/eval_x_loss"}, 0
    for log in logs_of(trainer):
        for alias, key in keys.items():
            rows = [row for row in recorded() if row["source"] == alias and 0 <= log["step"] - row["step"] < 2]
            absent += not rows
            counts = [row["trained_tokens"] if kind == "SFT" else 1 for row in rows]
            expected = pytest.approx(np.average([row["loss"] for row in rows], weights=counts)) if rows else None
            assert log.get(key) == expected
    assert absent and len(logs_of(trainer)) == 4


def test_the_parts_add_up_to_the_loss_and_evaluation_counts_for_nothing(trainer_on):
    evaluating = {"eval_strategy": "steps", "eval_steps": 1, "given": {"eval_dataset": "plain.jsonl"}}
    trainer = trainer_on(assistant_only_loss=True, max_steps=2, **evaluating)
    trainer.train()
    assert [row["step"] for row in recorded()] == [1, 1, 2, 2]
    for log in logs_of(trainer):
        assert log["loss/answers"] == pytest.approx(log["loss"], rel=1e-5) and "loss/reasoning" not in log


def test_losses_leave_the_device_once_for_each_log(monkeypatch):
    queue, transfers, one = StepLosses(), [], np.ones(2, np.uint32)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: transfers.append(1) or tensor)
    for queue.step in (1, 2, 3):
        losses = None if queue.step == 2 else torch.tensor([queue.step, np.nan], dtype=torch.bfloat16)
        queue.add(one, one, one, 1, losses, torch.arange(4.0), np.arange(4))
    assert not transfers
    taken = queue.take()
    assert len(transfers) == 1 and taken.parts.tolist() == [[0, 3, 6, 9]] * 2
    assert taken.examples["has_loss"].tolist() == [True, True, False, False, True, True]
    np.testing.assert_array_equal(taken.examples["loss"], [1, np.nan, 0, 0, 3, np.nan])


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("full", [100_000, 3])
def test_every_checkpoint_resumes_with_its_own_steps_and_a_fresh_run_with_none(full, trainer_on, monkeypatch):
    monkeypatch.setattr(run_files, "_FULL", full)
    trainer_on(**SAVING).train()
    first = recorded()
    assert [row["step"] for row in first] == sorted([*range(1, 7)] * 2)
    assert len(list(Path("run/examples").iterdir())) == (3 if full == 3 else 1)

    trainer_on(max_steps=5, per_device_train_batch_size=1, ignore_data_skip=True).train("run/checkpoint-2")
    assert recorded()[:4] == first[:4] and [row["step"] for row in recorded()[4:]] == [3, 4, 5]
    trainer_on(max_steps=1).train()
    assert [row["step"] for row in recorded()] == [1, 1]
    trainer_on(**SAVING).train("run/checkpoint-4")
    assert recorded() == first


def test_a_checkpoint_never_has_more_steps_than_the_record_and_an_error_loses_none(trainer_on):
    class Failing(TrainerCallback):
        def on_save(self, args, state, control, **_):
            assert recorded()[-1]["step"] == state.global_step

        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                raise MemoryError

    with pytest.raises(MemoryError):
        trainer_on(**SAVING, logging_steps=100, given={"callbacks": [Failing()]}).train()
    assert recorded()[-1]["step"] == 5


def test_one_setting_turns_the_folder_off_but_not_the_log(trainer_on):
    trainer = trainer_on("one", max_steps=1, record_examples=False)
    trainer.train()
    assert "one_loss" in logs_of(trainer)[0] and not Path("run/examples").exists()


def test_training_goes_on_while_the_folder_cannot_be_written(trainer_on):
    class Freeing(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                Path("run/examples").unlink()

    trainer = trainer_on(**SAVING, given={"callbacks": [Freeing()]})
    Path("run/examples").write_text("in the way")
    with pytest.warns(UserWarning, match="cannot be written") as caught:
        trainer.train()
    assert sum("cannot be written" in str(each.message) for each in caught) == 1 and len(recorded()) == 12


def test_no_step_is_there_twice_if_the_old_ones_cannot_be_set_aside_at_once(tmp_path, monkeypatch):
    def attempt(name, steps, earlier):
        examples = np.zeros(len(steps), run_files.EXAMPLE)
        examples["step"] = steps
        writer = run_files.ExampleWriter(tmp_path / "run/examples", name, "sft", earlier)
        writer.add(examples)
        return writer

    attempt("a", [1, 2, 3], {}).write({})
    resumed = attempt("b", [3, 4, 5], {"a": 2})
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(pq, "write_table", Mock(side_effect=OSError("The disk is full")))
        resumed.write({})
    resumed.write({})
    assert [row["step"] for row in recorded()] == [1, 2, 3, 4, 5]

    Path("run/examples/arrowfeed-000000001-a.parquet").write_bytes(b"")
    attempt("c", [5], {"a": 2, "b": 4}).write({})
    assert [row["step"] for row in recorded()] == [3, 4, 5]


def test_rows_that_arrowfeed_has_not_prepared_are_of_an_unknown_place(small):
    rows = Dataset.from_dict({"input_ids": [[5, 6, 7]] * 2, "labels": [[5, 6, 7]] * 2})
    skipping = {"dataset_kwargs": {"skip_prepare_dataset": True}, "per_device_train_batch_size": 2}
    build(arrowfeed, rows, small, output_dir="run", max_steps=1, **skipping).train()
    assert [(row["step"], row["file"], row["trained_tokens"]) for row in recorded()] == [(1, None, 2)] * 2


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("strategy", ["every_save", "checkpoint", "all_checkpoints", "end"])
def test_the_examples_stay_off_the_hub_and_a_users_own_files_stay_as_they_are(strategy, trainer_on, monkeypatch):
    def create_repository(trainer, *_, **__):
        trainer.hub_model_id, trainer.push_in_progress = "local/model", None

    def commit(api, *, operations, **_):
        pushed.update(operation.path_in_repo for operation in operations)

    pushed = set()
    monkeypatch.setattr(Trainer, "init_hf_repo", create_repository)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(HfApi, "_validate_yaml", lambda *_, **__: None)
    monkeypatch.setattr(HfApi, "create_commit", commit)
    Path("run/examples").mkdir(parents=True)
    Path("run/examples/arrowfeed-demo.parquet").write_text("mine")

    trainer_on(max_steps=1).train()  # The next run sets its file aside.
    trainer = trainer_on(**SAVING | {"max_steps": 2}, push_to_hub=True, hub_strategy=strategy)
    trainer.train()
    trainer.save_model()
    assert "model.safetensors" in pushed and len(list(Path("run/examples").iterdir())) == 3
    assert [path for path in pushed if "examples" in path] == ["examples/arrowfeed-demo.parquet"]
    assert Path("run/examples/arrowfeed-demo.parquet").read_text() == "mine"


@pytest.mark.slow
def test_two_ranks_that_are_killed_and_resumed_leave_the_record_of_an_unbroken_run():
    for alias in ("one", "two"):
        source(alias, rows_of("chat", 16, seed=alias))
    script = Path(__file__).with_name("record_ranks_script.py")
    assert run_ranks(2, script, "killed", cwd=Path.cwd(), check=False).returncode
    assert recorded()[-1]["step"] == 5
    run_ranks(2, script, "resumed", cwd=Path.cwd())
    assert recorded() == [pytest.approx(row) for row in recorded("unbroken")]
    assert len({(row["file"], row["line"]) for row in recorded()}) == len(recorded()) == 32
    for rank in (0, 1):
        for log in json.loads(Path(f"run/log-{rank}.json").read_text())[:8]:
            rows = [row for row in recorded() if (row["step"], row["source"]) == (log["step"], "one")]
            tokens = [row["trained_tokens"] for row in rows]
            expected = pytest.approx(np.average([row["loss"] for row in rows], weights=tokens)) if rows else None
            assert log.get("one_loss") == expected

    # In the script's last run, each rank has its own copy of the files.
    assert {Path(row["file"]).parent.name for row in recorded("apart")} == {"copy-0", "copy-1"}
    [log] = [log for log in json.loads(Path("apart/log-0.json").read_text()) if "loss" in log]
    rows = [row for row in recorded("apart") if row["source"] == "one"]
    tokens = [row["trained_tokens"] for row in rows]
    assert log["one_loss"] == pytest.approx(np.average([row["loss"] for row in rows], weights=tokens))
    assert len(rows) == 16
