"""Resuming says when the rows are not those of the checkpoint, and evaluation takes what the constructor takes."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import transformers
import trl
from datasets import Dataset

import arrowfeed
from tests.engine.jobs import texts
from tests.released.runs import recording
from tests.schema.forms import write_jsonl
from tests.support import skip_before, small_tokenizer, tiny_llama
from tests.trainers.trl.both import QUIET, build, ours, rows_of
from tests.training.mlm import tiny

ROWS = rows_of("text", 200)
STEPS = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 1}


def said_on_resuming(first, second, forget=False, change=None):
    first.train()
    state = json.loads((file := Path(first.args.output_dir, "checkpoint-1/trainer_state.json")).read_text())
    if change:
        change(state["stateful_callbacks"]["arrowfeed"])
    if forget:
        del state["stateful_callbacks"]["arrowfeed"]
    file.write_text(json.dumps(state))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        second.train(resume_from_checkpoint=f"{first.args.output_dir}/checkpoint-1")
    return " ".join(str(each.message) for each in seen if "This checkpoint" in str(each.message))


def other_tokenizer():
    tokenizer = small_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    return tokenizer


CHANGES = {
    "nothing": ({}, ""),
    "a limit that no row reaches": ({"max_length": 999, "packing": False}, ""),
    "max_length": ({"max_length": 300}, "max_length was 512 and is now 300"),
    "one unsampled word": ({"data": [*ROWS[:1], {"text": ROWS[1]["text"][::-1]}, *ROWS[2:]]}, "input data has changed"),
    "more rows": ({"data": ROWS * 2, "packing": False}, "there were 200 rows and are now 400"),
    "order": ({"shuffle_dataset": True, "packing": False}, "shuffle_dataset was False and is now True"),
    "who prepares": ({"fast_prepare": False, "packing": False}, ""),
    "tokenizer": ({"tokenizer": other_tokenizer()}, "special tokens"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_rows_are_warned_of_with_what_changed(small, tmp_path, change):
    changed, expected = CHANGES[change]
    usual = {"data": ROWS, "tokenizer": small, "max_length": 512, "packing": changed.get("packing", True)}
    said = said_on_resuming(*(build(arrowfeed, **usual | own, output_dir=tmp_path, **STEPS) for own in ({}, changed)))
    assert expected in said if expected else not said


def first_batch_after_resuming(trainer):
    with recording() as steps:
        trainer.train(resume_from_checkpoint=f"{trainer.args.output_dir}/checkpoint-1")
    return steps[0]["batch"]


SEQUENTIAL = {"train_sampling_strategy": "sequential"}
ORDERS = {
    "data_seed": ({}, {"data_seed": 9}, "data_seed (by default, seed) was 42 and is now 9"),
    "seed": ({}, {"seed": 9}, "data_seed (by default, seed) was 42 and is now 9"),
    "seed beside a data_seed": ({"data_seed": 1}, {"data_seed": 1, "seed": 9}, ""),
    "the same seed by another name": ({"seed": 9}, {"data_seed": 9}, ""),
    "strategy": ({}, SEQUENTIAL, "train_sampling_strategy was 'random' and is now 'sequential'"),
    "data_seed in sequence": (SEQUENTIAL, SEQUENTIAL | {"data_seed": 9}, ""),
    "data_seed of a stream": ({}, {"data_seed": 9}, ""),
    "seed of GRPO": ({}, {"seed": 9}, "seed was 42 and is now 9"),
    "data_seed of GRPO": ({}, {"data_seed": 9}, ""),
}


@pytest.mark.parametrize("change", ORDERS)
def test_another_order_is_named_exactly_when_the_batches_differ(small, tmp_path, change):
    before, after, expected = ORDERS[change]
    if "train_sampling_strategy" in after:
        skip_before("transformers", 5, 2, because="there is no train_sampling_strategy")
    data, usual = Dataset.from_list(ROWS), STEPS | {"output_dir": tmp_path}
    if "stream" in change:
        data = data.to_iterable_dataset()
    if "GRPO" in change:
        data = [{"prompt": row["text"], "answer": ""} for row in ROWS]
        rewards = {"reward_funcs": lambda completions, **_: list(map(len, completions))}
        usual |= {"kind": "GRPO", "given": rewards, "max_completion_length": 2}
        usual |= {"num_generations": 2, "per_device_train_batch_size": 2}

    def trainer(settings):
        return build(arrowfeed, data, small, **usual | settings)

    first = trainer(before)
    with recording() as unbroken:
        first.train()
    second = trainer(after)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        batch = first_batch_after_resuming(second)
    said = " ".join(str(each.message) for each in seen if "This checkpoint" in str(each.message))
    assert f"another order: {expected}." in said if expected else not said
    assert (batch != unbroken[1]["batch"]) == bool(expected)


def test_a_stream_is_not_taken_for_other_data_because_a_release_describes_it_with_other_keys(small, tmp_path):
    def said_after(change):
        first, second = (ours(Dataset.from_list(ROWS).to_iterable_dataset(), small, **settings) for _ in range(2))
        return said_on_resuming(first, second, change=change)

    def of_another_release(record):
        record |= {"key": "other", "release": "0.0.1"}
        record["settings"]["shape"]["gone"] = True
        del record["settings"]["shape"]["native"]

    def also_of_another_kind(record):
        of_another_release(record)
        record["settings"]["shape"]["kind"] = "chat"

    settings = STEPS | {"output_dir": tmp_path}
    assert said_after(of_another_release) == ""
    assert "the shape has changed" in said_after(also_of_another_kind)
    assert "other data" in said_after(lambda record: record.update(key="other"))


def test_a_stream_mlm_and_a_draft_record_their_data_too(small, model_folder, tmp_path):
    def sft(max_length):
        stream = Dataset.from_list(ROWS).to_iterable_dataset()
        return ours(stream, small, packing=True, max_length=max_length, output_dir=tmp_path / "sft", **STEPS)

    def mlm(max_length, **settings):
        args = arrowfeed.MLMConfig(tmp_path / "mlm", max_length=max_length // 8, **QUIET | STEPS | settings)
        model, data = {"model_type": "bert", **tiny.SIZES}, tiny.table(tiny.texts(9))
        return arrowfeed.MLMTrainer(model, args, train_dataset=data, processing_class=tiny.wordpiece())

    def draft(max_length, **settings):
        args = arrowfeed.DraftConfig(tmp_path / "draft", max_length=max_length, **QUIET | STEPS | settings)
        return arrowfeed.DraftTrainer(model_folder, args, Dataset.from_list(rows_of("chat")))

    for trainer in (sft, mlm, draft):
        assert said_on_resuming(trainer(256), trainer(256)) == ""
        assert "length was" in said_on_resuming(trainer(256), trainer(200))
    for trainer in (mlm, draft):
        assert "was 42 and is now 9" in said_on_resuming(trainer(256), trainer(256, data_seed=9))


def test_a_saved_folder_is_the_same_data_and_another_shuffle_of_a_stream_is_not(small, tmp_path):
    arrowfeed.prepare_dataset(Dataset.from_list(ROWS), small).save(tmp_path / "ready")
    assert not said_on_resuming(
        *(ours(data, small, output_dir=tmp_path, **STEPS) for data in (ROWS, tmp_path / "ready"))
    )
    stream, settings = Dataset.from_list(ROWS).to_iterable_dataset(), {"output_dir": tmp_path, "shuffle_dataset": True}
    assert "seed was 1" in said_on_resuming(*(ours(stream, small, seed=seed, **settings, **STEPS) for seed in (1, 2)))


def test_other_held_out_rows_are_named(small, tmp_path):
    def said_with(**changed):
        usual = {"test_split_size": 0.2, "output_dir": tmp_path, **STEPS}
        return said_on_resuming(*(build(arrowfeed, ROWS, small, **usual | own) for own in ({}, changed)))

    assert said_with() == ""
    assert "Other rows are held out" in said_with(data_seed=9)
    assert "Other rows are held out" in said_with(test_split_size=0.4)


@pytest.mark.parametrize("shares", [(0.25, 0.75), None])
def test_the_loss_of_mixed_streams_is_a_mean_with_fixed_weights(small, shares):
    rows = {"text": ROWS, "chat": rows_of("chat", 100)}
    entries = [{"path": Dataset.from_list(own).to_iterable_dataset(), "alias": alias} for alias, own in rows.items()]
    if shares:
        entries = [entry | {"share": share} for entry, share in zip(entries, shares, strict=True)]
    args = arrowfeed.SFTConfig(test_split_size=0.1, max_steps=1, **QUIET)
    trainer = arrowfeed.SFTTrainer(tiny_llama(small), args, train_dataset=entries, processing_class=small)
    metrics = trainer.evaluate()
    weights = shares or [len(trainer.eval_dataset[alias]) for alias in rows]
    mean = np.average([metrics[f"eval_{alias}_loss"] for alias in rows], weights=weights)
    assert metrics["eval_loss"] == pytest.approx(mean, rel=1e-9)


def test_predict_cuts_and_masks_token_ids_as_evaluate_does(small):
    data = Dataset.from_list(rows_of("tokenized"))
    trainer = ours(data, small, max_length=16)
    assert trainer.predict(data).metrics["test_loss"] == pytest.approx(trainer.evaluate(data)["eval_loss"])


def test_a_checkpoint_without_a_record_resumes_without_a_warning(small, tmp_path):
    trainers = (ours(texts(), small, packing=True, max_length=256, output_dir=tmp_path, **STEPS) for _ in range(2))
    assert said_on_resuming(*trainers, forget=True) == ""


PAIRS = [{"prompt": f"{number}?", "chosen": " yes", "rejected": " no no"} for number in range(8)]
SHAREGPT = [{"conversations": [{"from": "human", "value": f"{n}?"}, {"from": "gpt", "value": "yes"}]} for n in range(8)]


@pytest.mark.parametrize(("kind", "rows"), [("SFT", SHAREGPT), ("DPO", PAIRS), ("KTO", PAIRS), ("Reward", PAIRS)])
@pytest.mark.parametrize("enabled", [False, True])
def test_evaluate_and_predict_take_paths_and_any_shape(small, tmp_path, request, kind, rows, enabled):
    file, model = write_jsonl(tmp_path / "held_out.jsonl", rows), tiny_llama(small, num_labels=1)
    model = transformers.LlamaForSequenceClassification(model.config) if kind == "Reward" else model
    given = {"eval_dataset": file} | ({"ref_model": tiny_llama(small, seed=1)} if kind in ("DPO", "KTO") else {})
    settings = {"precompute_ref_log_probs": True} if kind == "DPO" else {}
    if enabled:
        request.addfinalizer(arrowfeed.disable)
        arrowfeed.enable()
        settings["config"] = getattr(arrowfeed, f"{kind}Config")
    trainer = build(trl if enabled else arrowfeed, rows, small, kind=kind, model=model, given=given, **settings)
    expected = pytest.approx(trainer.evaluate()["eval_loss"])
    assert trainer.evaluate(str(file))["eval_loss"] == expected
    assert trainer.evaluate(eval_dataset={"a": file, "b": Dataset.from_list(rows)})["eval_a_loss"] == expected
    for data in (file, Dataset.from_list(rows), trainer.eval_dataset):
        assert trainer.predict(data).metrics["test_loss"] == expected


@pytest.mark.parametrize("change", ["the file's place", "the rows that are drawn"])
def test_with_a_cache_at_a_url_only_other_rows_are_warned_of(small, tmp_path, change):
    def trainer(folder, **settings):
        (tmp_path / folder).mkdir()
        write_jsonl(path := tmp_path / folder / "rows.jsonl", ROWS[:20])
        cache = f"memory://{tmp_path.name}/cache"
        settings |= {"prepare_cache_dir": cache, "total_tokens": 300, "output_dir": tmp_path, **STEPS}
        return build(arrowfeed, ({"path": str(path), "alias": folder if is_other else "rows"},), small, **settings)

    is_other = change != "the file's place"  # The alias seeds the draw.
    assert ("other data" in said_on_resuming(trainer("first"), trainer("second"))) == is_other
