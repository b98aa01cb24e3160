"""Mixtures in each trainer and command."""

import json
from pathlib import Path

import pytest
import trl
from transformers import LlamaForSequenceClassification, TrainerCallback

import arrowfeed
from arrowfeed.cli.main import main
from tests.planning.sources import prepare, rows, source
from tests.support import tiny_llama
from tests.trainers.trl.both import QUIET, examples

RECIPE = ["--config", "recipes/sft/mixture.yaml"]
SMALL = {
    "test_split_size": 2 / 20,
    "max_steps": 1,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "dedup": "near",
}
KINDS = {
    "SFT": (("text", "sums"), {"packing": True, "max_length": 256}),
    "DPO": (("pairs", "chatpairs"), {"precompute_ref_log_probs": True}),
    "KTO": (("pairs", "chatpairs"), {}),
    "Reward": (("pairs", "chatpairs"), {}),
    "GRPO": (("chat", "alpaca"), {"num_generations": 2, "max_completion_length": 2}),
    "Draft": (("chat", "sums"), {"eval_prompts": 0, "ttt_length": 1}),
}


def trainer_of(kind, model, data, folder, given=None, **settings):
    args = getattr(arrowfeed, f"{kind}Config")(str(folder), **QUIET | settings)
    rewards = (
        {"reward_funcs": lambda completions, answer, **_: [float(at) for at in range(len(answer))]}
        if kind == "GRPO"
        else {}
    )
    return getattr(arrowfeed, f"{kind}Trainer")(model, args=args, train_dataset=data, **rewards | (given or {}))


@pytest.mark.parametrize("kind", [*KINDS, "MLM"])
def test_each_trainer_logs_a_loss_for_each_source(kind, model_folder, small, tmp_path):
    model, given = model_folder, {}
    if kind == "MLM":
        from tests.support import fresh_tokenizer

        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model, given = (
            {"model_type": "bert", **sizes},
            {"processing_class": fresh_tokenizer("google-bert/bert-base-uncased")},
        )
        entries = [source("text", 20, share=0.5), source("alpaca", 20, share=0.5, dataset_text_field="instruction")]
        settings = {"max_length": 64, "mlm_probability": 0.5}
    else:
        entries, settings = [source(shape, 20, share=0.5) for shape in KINDS[kind][0]], KINDS[kind][1]
    if kind == "Reward":
        model, given = (
            LlamaForSequenceClassification(tiny_llama(small, num_labels=1).config),
            {"processing_class": small},
        )
    trainer = trainer_of(
        kind, model, entries, tmp_path, given, **SMALL, **settings, eval_strategy="steps", eval_steps=1
    )
    trainer.train()
    logged = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    sources = trainer.prepare_reports["train"].sources
    assert list(sources) == [entry["alias"] for entry in entries]
    for name in ["loss", *{"SFT": ["mean_token_accuracy", "entropy"], "GRPO": ["reward"]}.get(kind, [])]:
        assert logged[f"eval_{name}"] == pytest.approx(
            sum(each.share_got * logged[f"eval_{alias}_{name}"] for alias, each in sources.items())
        )


@pytest.mark.parametrize("kind", [*KINDS, "MLM"])
def test_a_config_is_parsed_beside_trls_mixture_and_logged_with_any_benchmark(kind):
    config_type = getattr(arrowfeed, f"{kind}Config")
    parser = trl.TrlParser((trl.ScriptArguments, config_type, trl.DatasetMixtureConfig))
    _, args, mixture = parser.parse_args_and_config(["--test_split_size", "0.1", "--use_cpu", "--dedup", "near"])
    assert (args.test_split_size, args.dedup, mixture.test_split_size) == (None, "near", 0.1)
    args = config_type(use_cpu=True, test_split_size=0.2, decontaminate=[source("sums")["path"]])
    assert (args.test_split_size, len(json.loads(args.to_json_string())["decontaminate"])) == (0.2, 1)


def test_a_trainer_has_the_rows_of_prepare_dataset_and_reads_later_sets_by_their_own_shape(
    model_folder, small, tmp_path
):
    entries = [source("text", 20), source("sums", 20)]
    pairs = [{"prompt": row["question"], "completion": " " + row["answer"]} for row in rows("sums", 2)]
    evaluation = {"eval_dataset": source("text")["path"].from_list(pairs)}
    trainer = trainer_of("SFT", model_folder, entries, tmp_path, evaluation)
    assert examples(trainer.train_dataset) == examples(prepare(entries, small).dataset)
    assert -100 in trainer.eval_dataset[0]["labels"]
    assert trainer.evaluate([source("sums", 3), source("chat", 3)])["eval_loss"] > 0


class Killed(Exception):
    pass


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.slow(every=3)
def test_a_run_that_was_ended_resumes_with_the_same_batches(small, tmp_path, is_streamed, packing):
    def batches(folder, *, kill_at=None, resume=None):
        seen = []

        class Kill(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == kill_at:
                    raise Killed

        entries = [source("text", 60, share=0.6), source("sums", 10, share=0.4, max_repeats=3)]
        entries[0]["path"] = entries[0]["path"].to_iterable_dataset() if is_streamed else entries[0]["path"]
        settings = {"max_steps": 8, "save_steps": 4, "save_strategy": "steps", "per_device_train_batch_size": 2}
        settings["test_split_size"] = 0.1
        given = {"processing_class": small, "callbacks": [Kill()]}
        trainer = trainer_of(
            "SFT", tiny_llama(small), entries, folder, given, packing=packing, max_length=200, **settings
        )
        step = trainer.training_step
        trainer.training_step = lambda model, inputs, *more: (
            seen.append(inputs["input_ids"].tolist()),
            step(model, inputs, *more),
        )[1]
        trainer.train(resume_from_checkpoint=resume)
        return seen

    with pytest.raises(Killed):
        batches(tmp_path / "killed", kill_at=6)
    assert batches(tmp_path / "killed", resume=True) == batches(tmp_path / "whole")[4:]


@pytest.mark.usefixtures("in_a_checkout")
def test_inspect_shows_each_source_and_lists_what_was_removed(capsys):
    main(["inspect", *RECIPE, "--json", "--html", "page.html", "--removed", "removed.jsonl"])
    summary = json.loads(capsys.readouterr().out)
    assert (
        [sample["source"] for sample in summary["samples"]]
        == list(summary["report"]["sources"])
        == ["chat", "sums", "notes"]
    )
    listed = [json.loads(line) for line in Path("removed.jsonl").read_text().splitlines()]
    assert [(row["row"], row["matched"]) for row in listed if row["source"] == "sums"] == [
        ("examples/data/sums.jsonl line 13", "examples/data/sums_test.jsonl line 1"),
        ("examples/data/sums.jsonl line 14", "examples/data/sums.jsonl line 2"),
    ]
    assert 'style="left: 30.0%"' in Path("page.html").read_text()


@pytest.mark.usefixtures("in_a_checkout")
def test_the_recipe_trains_from_its_sources_and_from_the_folder_that_it_prepared(capsys):
    def losses(*flags):
        main(["sft", *RECIPE, "--max_steps", "1", "--eval_strategy", "no", "--output_dir", "out", *flags])
        return {name for name in json.loads(Path("out/eval_results.json").read_text()) if name.endswith("loss")}

    names = {"eval_loss", "eval_chat_loss", "eval_sums_loss", "eval_notes_loss"}
    assert losses() == names
    main(["prepare", *RECIPE, "--output_dir", "ready"])
    assert json.loads(Path("ready/arrowfeed.json").read_text())["splits"] == ["train", "chat", "sums", "notes", "test"]
    assert losses("--dataset_name", "ready") == names
    assert "prepared folder" not in capsys.readouterr().err
    main(["inspect", *RECIPE, "--dataset_name", "ready", "--dedup", "exact", "--total_tokens", "1000"])
    assert "were not chosen with this total_tokens, dedup, and" in capsys.readouterr().err
