import json
import shutil
from contextlib import nullcontext
from itertools import islice

import numpy as np
import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import TrainingArguments

from arrowfeed import DataError, DraftConfig, DraftTrainer, build_eagle3_dataset, try_draft
from arrowfeed.cli.main import main
from arrowfeed.cli.splits import DataArguments
from arrowfeed.cli.target import TargetArguments
from arrowfeed.cli.training import parse
from arrowfeed.training.eagle3 import target as target_module
from arrowfeed.training.eagle3.vocabulary import count_tokens, vocabulary_map
from tests.support import ROOT, free_port, run_python
from tests.training.eagle3.chats import dataset_of, random_chats, turns
from tests.training.eagle3.test_model import specforge_draft
from tests.training.eagle3.tiny import tiny_model

CHATS = dataset_of(random_chats(12))
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "print_report": False}
# Without momentum or clipping, a wrong scale of the loss shows in the weights.
PLAIN_SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "warmup_steps": 0}
SMALL = {"ttt_length": 3, "draft_vocab_size": 2048, "max_length": 512, "eval_prompts": 3, "eval_new_tokens": 8}


@pytest.fixture(scope="module")
def target_folder(tmp_path_factory, small):
    folder = tmp_path_factory.mktemp("target")
    model = tiny_model(vocab_size=len(small), initializer_range=0.1)
    model.model.norm.weight.data *= 20  # So that it is sure enough of its next token to teach it.
    model.save_pretrained(folder)
    small.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def build(target_folder, tmp_path):
    def trainer(train=CHATS, held_out=None, **settings):
        args = DraftConfig(**{"output_dir": str(tmp_path / "out"), **QUIET, **SMALL, **settings})
        return DraftTrainer(target_folder, args, train, held_out)

    return trainer


def trained(trainer, **options):
    trainer.train(**options)
    return trainer.model.state_dict()


def test_a_step_is_the_same_packed_unpacked_and_accumulated(build, monkeypatch):
    monkeypatch.setattr(target_module, "PASS_TOKENS", 400)
    start = build().model.state_dict()
    results = []
    for packing, batch, accumulation in ((True, 12, 1), (False, 12, 1), (False, 3, 4)):
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        trainer = build(packing=packing, max_steps=1, logging_steps=1, **sizes, **PLAIN_SGD)
        assert (len(trainer.train_dataset) < len(CHATS)) == packing
        change = {name: weight - start[name] for name, weight in trained(trainer).items() if name.endswith("weight")}
        assert all(weight.abs().max() > 1e-5 for weight in change.values())
        results.append((change, trainer.state.log_history[0]["loss"]))
    torch.testing.assert_close(results[1:], [results[0]] * 2, atol=1e-6, rtol=1e-4)


def test_training_raises_accuracy_and_accepted_length_and_leaves_the_target_alone(build):
    """The data is the target's own output, as it should be."""
    model, prompts = build().target.model, torch.arange(100, 116).view(4, 4)
    ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, max_new_tokens=12).tolist()
    data = Dataset.from_dict({"input_ids": ids, "loss_mask": [[0] * 4 + [1] * 12] * 4})
    trainer = build(data, data, max_steps=60, learning_rate=0.02, draft_vocab_size=64, logging_steps=10)
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()

    assert before["eval_accepted_length"] < 1.2 < 2.5 < after["eval_accepted_length"]
    assert after["eval_loss"] < before["eval_loss"]
    first, *_, last = (entry for entry in trainer.state.log_history if "loss" in entry)
    assert all(first[f"accuracy_{step}"] < 0.6 < last[f"accuracy_{step}"] <= 1 for step in (1, 2, 3))
    torch.testing.assert_close(trainer.target.model.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_resumed_run_ends_with_the_same_weights_even_beside_a_bfloat16_target(build, tmp_path):
    settings = {"max_steps": 5, "save_steps": 2, "bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}
    whole = trained(build(**settings))
    shutil.rmtree(tmp_path / "out/checkpoint-5")
    for checkpoint in (True, str(tmp_path / "out/checkpoint-2")):
        resumed = trained(build(**settings), resume_from_checkpoint=checkpoint)
        torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_the_saved_folder_is_the_export_and_can_be_evaluated_again(build, tmp_path):
    choosing = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    choosing |= {"metric_for_best_model": "accepted_length"}
    trainer = build(held_out=CHATS.select([0]), max_steps=2, draft_vocab_size=1024, **choosing)
    trainer.train()
    trainer.save_model(tmp_path / "draft")
    assert sorted(path.name for path in (tmp_path / "draft").iterdir()) == ["config.json", "model.safetensors"]
    torch.testing.assert_close(specforge_draft(tmp_path / "draft").fc.weight, trainer.model.fc.weight)

    again = build(None, draft_path=str(tmp_path / "draft"))
    assert again.evaluate(CHATS.select([0]))["eval_loss"] == trainer.evaluate()["eval_loss"]
    with pytest.raises(ValueError, match="is for a target whose"):
        build(draft_path=str(tmp_path / "draft"), target_layers=[1, 2, 3])


def test_each_of_several_evaluation_sets_is_prepared_once_and_scored_apart(build):
    sets = {"train": CHATS.select([0]), "b": CHATS.select([1, 2])}
    trainer = build(held_out=sets, eval_prompts=0)
    reports = dict(trainer.prepare_reports)
    metrics = trainer.evaluate()
    assert {name: report.rows_in for name, report in reports.items()} == {"train": 12, "eval_train": 1, "b": 2}
    assert all(trainer.prepare_reports[name] is report for name, report in reports.items())
    assert metrics["eval_b_loss"] == trainer.evaluate(sets["b"])["eval_loss"] != metrics["eval_train_loss"]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"messages": turns("A", "B", "C", "D")}, {"train_only_last_turn": True}, "D<|im_end|>"),
        ({"prompt": turns("A", "B", "C"), "completion": turns("", "D")[1:]}, {"chat_template": "qwen"}, "D<|im_end|>"),
        ({"instruction": "A", "output": "B"}, {}, "B<|im_end|>"),
        ({"q": "One", "a": " two"}, {"dataset_columns": "prompt=q,completion=a"}, "two<|im_end|>"),
        ({"text": "One two"}, {}, "One two<|im_end|>"),
        ({"text": "A<|im_start|>assistant\nB<|im_end|>\nC"}, {"is_preformatted": True}, "B<|im_end|>"),
    ],
)
def test_every_shape_of_data_is_read_from_a_path(build, small, tmp_path, row, settings, expected):
    (tmp_path / "data.jsonl").write_text(json.dumps(row))
    [prepared] = build(tmp_path / "data.jsonl", build_dataset_num_proc=64, **settings).train_dataset
    pairs = zip(prepared["input_ids"], prepared["loss_mask"], strict=True)
    assert small.decode([token for token, is_trained in pairs if is_trained]).strip() == expected


def test_the_result_of_build_eagle3_dataset_can_be_trained_on(build, small):
    built = build_eagle3_dataset(CHATS, small, "qwen")
    rows = build(built, packing=False).train_dataset
    for name in ("input_ids", "loss_mask"):
        assert list(rows[name]) == [row[name][0].tolist() for row in built]


def test_the_report_is_printed_unless_turned_off(build, capsys):
    build()
    assert "arrowfeed" not in capsys.readouterr().err
    build(print_report=True)
    assert "arrowfeed: train" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"train": CHATS.to_iterable_dataset()}, ValueError, "how long to train"),
        ({"held_out": CHATS.to_iterable_dataset()}, DataError, "eval dataset is a stream"),
        ({"draft_vocab_rows": 0}, ValueError, "at least 1"),
        ({"train": Dataset.from_list([{"input_ids": [5, 6], "seq_lengths": [1, 1]}])}, DataError, "already packed"),
        ({"train": None}, ValueError, "needs a train_dataset"),
        ({"train": dataset_of([turns("A", None)])}, DataError, "on_bad_row"),
        ({"max_length": 4}, DataError, "nothing to train on.*Raise `max_length`"),
        ({"is_preformatted": True}, DataError, "reads a column of text"),
        ({"ttt_length": 0}, ValueError, "at least 1"),
        ({"gradient_checkpointing": True}, ValueError, "not offered"),
        ({"label_smoothing_factor": 0.1}, ValueError, "not offered"),
        ({"deepspeed": "zero3.json"}, ValueError, "not sharded"),
    ],
)
def test_what_cannot_be_trained_is_explained(build, settings, error, message):
    with pytest.raises(error, match=message):
        build(**settings)


def test_evaluation_data_from_another_tokenizer_is_explained(build):
    with pytest.raises(DataError, match="token id 2048, but the target has 2048"):
        build().evaluate(Dataset.from_dict({"input_ids": [[5, 2048]]}))


def test_another_kind_of_config_is_refused(target_folder, tmp_path):
    with pytest.raises(TypeError, match="DraftConfig"):
        DraftTrainer(target_folder, TrainingArguments(tmp_path, use_cpu=True), CHATS)


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes/draft").glob("*.yaml")), ids=lambda path: path.name)
def test_recipes_hold_only_known_settings(recipe):
    _, args, _ = parse(["--config", str(recipe), "--use_cpu"], "draft", DataArguments, DraftConfig, TargetArguments)
    assert args.output_dir.startswith("outputs/draft")


def test_two_processes_under_accelerate_give_the_weights_and_metrics_of_one(target_folder, tmp_path):
    CHATS.to_json(tmp_path / "train.jsonl")
    CHATS.select(range(5)).to_json(tmp_path / "eval.jsonl")
    settings = {"model_name_or_path": target_folder, "max_steps": 2, "packing": False, **QUIET, **SMALL, **PLAIN_SGD}
    settings |= {"dataset_name": tmp_path / "train.jsonl", "eval_dataset_name": tmp_path / "eval.jsonl"}
    settings |= {"per_device_eval_batch_size": 2, "logging_steps": 1}

    def flags(name, batch):
        chosen = settings | {"output_dir": tmp_path / name, "per_device_train_batch_size": batch}
        return ["draft", *(f"--{key}={value}" for key, value in chosen.items())]

    main(flags("one", 12))
    launch = ["-m", "accelerate.commands.launch", "--config_file", "recipes/accelerate/cpu_two_processes.yaml"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    run_python(*launch, "--main_process_port", free_port(), "-m", "arrowfeed", *flags("two", 6), env=loopback)

    def outcome(name):
        results = json.loads((tmp_path / name / "eval_results.json").read_text())
        logs = json.loads((tmp_path / name / "checkpoint-2/trainer_state.json").read_text())["log_history"]
        scores = {key: results[f"eval_{key}"] for key in ("loss", "accuracy_1", "accepted_length")}
        steps = [(entry["loss"], entry["accuracy_1"]) for entry in logs]
        return load_file(tmp_path / name / "model.safetensors"), scores, steps

    torch.testing.assert_close(outcome("two"), outcome("one"), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_stream_has_the_examples_of_its_dataset_and_resumes_exactly(build, tmp_path, packing, mixed):
    def given(as_source):
        halves = [{"path": as_source(CHATS.select(rows))} for rows in (range(6), range(6, 12))]
        return halves if mixed else as_source(CHATS)

    def examples(trainer):
        """A streamed mixture packs each window of its own."""
        found = []
        for row in trainer.train_dataset:
            tokens = zip(row["input_ids"], row["loss_mask"], strict=True)
            found += [list(islice(tokens, length)) for length in row.get("seq_lengths", [None])]
        return sorted(found) if packing else found

    settings = {"packing": packing, "max_steps": 4, "save_steps": 2, "draft_vocab_size": 40, "max_length": 200}
    whole, streamed = build(given(lambda rows: rows), **settings), build(given(Dataset.to_iterable_dataset), **settings)
    assert streamed.prepare_reports["train"].rows_in == 0
    assert "0.0%" not in str(streamed.prepare_reports["train"])
    assert examples(streamed) == examples(whole)
    assert streamed.prepare_reports["train"].rows_in == 12
    counts = (count_tokens(trainer.train_dataset, 2048, 99).counts.tolist() for trainer in (streamed, whole))
    assert next(counts) == next(counts)

    weights, again = trained(streamed), build(given(Dataset.to_iterable_dataset), **settings)
    resumed = trained(again, resume_from_checkpoint=str(tmp_path / "out/checkpoint-2"))
    torch.testing.assert_close(resumed, weights, atol=0, rtol=0)


@pytest.mark.parametrize("as_source", [Dataset.flatten, Dataset.to_iterable_dataset])
def test_the_vocabulary_is_counted_on_the_stated_first_rows(build, capsys, as_source):
    data = Dataset.from_dict({"input_ids": [[50, 51], [60, 61, 60, 61]]})
    settings = {"draft_vocab_size": 2, "max_steps": 1, "packing": False, "print_report": True}
    assert build(as_source(data), **settings).model.target_tokens.tolist() == [60, 61]
    assert build(as_source(data), draft_vocab_rows=1, **settings).model.target_tokens.tolist() == [50, 51]
    assert "2 tokens cover 100.0% of those trained in up to 1 first rows" in capsys.readouterr().err


def test_a_vocabulary_without_the_targets_choices_is_warned_of(build):
    trainer = build(Dataset.from_dict({"input_ids": [[50, 51, 50]]}), draft_vocab_size=2, max_steps=1, logging_steps=1)
    with pytest.warns(UserWarning, match="lacks every token"):
        trainer.train()


def test_the_vocabulary_is_taken_from_a_file_of_specforge_or_of_speculators(build, tmp_path):
    file = tmp_path / "vocabulary.pt"
    for saved, expected in [
        (vocabulary_map(np.array([4, 9, 700]), 2048), [4, 9, 700]),
        ({700: 5, 9: 1, 4: 1}, [4, 700]),
        (vocabulary_map(np.array([4]), 99), "for a target with 99 tokens"),
        ({5000: 1}, "token id 5000"),
        ({"weight": torch.ones(1)}, "holds no vocabulary"),
        (tmp_path, "holds no vocabulary"),
    ]:
        torch.save(saved, file)
        with pytest.raises(DataError, match=expected) if isinstance(expected, str) else nullcontext():
            assert build(vocab_mapping_path=str(file), draft_vocab_size=2).model.target_tokens.tolist() == expected


def test_trying_a_draft_gives_the_accepted_length_of_its_evaluation(build, target_folder, tmp_path, capsys):
    prompts, target = ["One", "Two"], build().target.model
    untrained = build(target_layers=[1, 3, 6])
    untrained.save_model(folder := tmp_path / "draft")
    answers = try_draft(target, folder, prompts, max_new_tokens=8).texts
    chats = dataset_of([turns(*pair) for pair in zip(prompts, answers, strict=True)])
    trainer = build(chats, chats, max_steps=15, learning_rate=0.02, draft_path=str(folder), save_strategy="no")
    trainer.train()
    trainer.save_model(folder)
    expected = trainer.evaluate()["eval_accepted_length"]
    assert expected > 1

    trial = try_draft(target_folder, folder, [turns("One"), {"messages": turns("Two")}], max_new_tokens=8)
    assert (trial.texts, trial.accepted_length) == (answers, pytest.approx(expected))
    chats.to_json(tmp_path / "chats.jsonl")
    command = ["try-draft", f"--model_name_or_path={target_folder}", f"--draft_path={folder}", "--max_new_tokens=8"]
    for source in (["--prompt", *prompts], ["--dataset_name", str(tmp_path / "chats.jsonl")]):
        capsys.readouterr()
        main(command + source)
        assert f"Accepted length {expected:.2f}, of at most 4" in capsys.readouterr().out
    with pytest.raises(ValueError, match="no prompt"):
        try_draft(target, folder, [])
