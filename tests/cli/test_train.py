import json
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from datasets import load_from_disk
from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

from arrowfeed.cli.main import main
from tests.io.downloads import downloaded
from tests.support import ROOT, free_port, run_python
from tests.trainers.trl.both import rows_of

RECIPES = {
    "sft/lora": "sft",
    "sft/full": "sft",
    "sft/agent": "sft",
    "preference/dpo": "dpo",
    "preference/kto": "kto",
    "preference/reward": "reward",
}


def steps_taken(folder):
    return max(json.loads(file.read_text())["global_step"] for file in Path(folder).glob("*/trainer_state.json"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_and_saves(run, recipe):
    run(RECIPES[recipe], "--config", f"recipes/{recipe}.yaml", "--max_steps", 1, "--output_dir", "out")
    assert list(Path("out").glob("*.safetensors"))


@pytest.mark.parametrize("file", sorted((ROOT / "recipes" / "accelerate").iterdir()), ids=lambda file: file.stem)
def test_accelerate_reads_its_configs(file):
    assert load_config_from_file(str(file)).num_processes >= 1


def test_the_recipe_trains_under_accelerate_on_two_processes(model_folder, tmp_path):
    launch = ["-m", "accelerate.commands.launch", "--config_file", "recipes/accelerate/cpu_two_processes.yaml"]
    command = ["-m", "arrowfeed", "sft", "--config", "recipes/sft/lora.yaml", "--model_name_or_path", model_folder]
    flags = ["--use_cpu", "--bf16=false", "--num_train_epochs=1", "--save_strategy=epoch", "--output_dir=out"]
    result = run_python(*launch, "--main_process_port", free_port(), *command, *flags, cwd=tmp_path)
    assert result.stderr.count("path       fast") == 1
    assert len(list(tmp_path.glob("out/checkpoint-*/rng_state_*.pth"))) == 2


def test_a_run_resumes_from_its_last_checkpoint(run):
    flags = ["sft", "--dataset_name", "examples/data/text.jsonl", "--output_dir", "out", "--logging_steps", 1]
    assert run(*flags, "--max_steps", 2).count("'loss'") == 2
    assert run(*flags, "--max_steps", 3, "--resume_from_checkpoint", "true").count("'loss'") == 1


def test_a_folder_gives_its_splits_and_streams(run, jsonl):
    jsonl(rows_of("text"), "splits/train.jsonl"), jsonl(rows_of("text", 3), "splits/test.jsonl")
    flags = ["--dataset_streaming", "--packing", "--max_steps", 2, "--eval_strategy", "steps", "--eval_steps", 2]
    assert "eval_loss" in run("sft", "--dataset_name", "splits", "--output_dir", "out", *flags)
    assert steps_taken("out") == 2


def test_a_mixture_takes_local_files(run, jsonl, tmp_path):
    parts = [{"path": str(jsonl(rows_of("text", count), f"{count}.jsonl"))} for count in (3, 4)]
    (tmp_path / "mixture.yaml").write_text(json.dumps({"datasets": parts}))
    assert json.loads(run("inspect", "--config", "mixture.yaml", "--json"))["report"]["rows_in"] == 7


def test_a_downloaded_folder_gives_the_config_and_split_that_are_named(run, tmp_path):
    downloaded(tmp_path / "set")
    named = ["--dataset_name", "set", "--dataset_config", "other", "--dataset_train_split", "train_sft"]
    parts = [{"path": "set", "split": "train_gen"}, {"path": "set", "name": "other", "split": "train_sft"}]
    (tmp_path / "mixture.yaml").write_text(json.dumps({"datasets": parts}))
    recipes = (named, named[:2] + named[4:], ["--config", "mixture.yaml"])
    assert [json.loads(run("inspect", *flags, "--json"))["report"]["rows_in"] for flags in recipes] == [4, 2, 7]


def test_named_evaluation_sets_are_prepared_exported_and_evaluated(run, jsonl, tmp_path):
    sets = {name: str(jsonl(rows_of("text", count), f"{name}.jsonl")) for name, count in {"eval": 2, "test": 3}.items()}
    recipe = {"dataset_name": "examples/data/text.jsonl", "eval_dataset_name": sets, "eval_strategy": "steps"}
    (tmp_path / "sets.yaml").write_text(json.dumps(recipe))
    run("prepare", "--config", "sets.yaml", "--output_dir", "ready")
    assert load_from_disk("ready").num_rows == {"train": 32, "eval": 2, "test": 3}
    steps = ["--config", "sets.yaml", "--max_steps", 1, "--eval_steps", 1, "--output_dir", "out"]
    printed = run("sft", *steps, "--eval_dataset_name", json.dumps({"math": sets["eval"], "chat": sets["test"]}))
    assert "eval_math_loss" in printed and "eval_chat_loss" in printed
    printed = run("sft", "--dataset_name", "ready", "--eval_strategy", "steps", *steps[2:])
    assert "eval_eval_loss" in printed and "eval_test_loss" in printed


def test_a_mixture_slices_local_files(run, jsonl, tmp_path):
    parts = [{"path": str(jsonl(rows_of("text", 20))), "split": split} for split in ("train[:3]", "train[90%:]")]
    (tmp_path / "mixture.yaml").write_text(json.dumps({"datasets": parts}))
    assert json.loads(run("inspect", "--config", "mixture.yaml", "--json"))["report"]["rows_in"] == 5


def test_a_model_that_takes_images_trains_on_text_by_the_fast_path_when_asked(small, capsys):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlavaConfig(
        text_config=LlamaConfig(vocab_size=len(small), **sizes), vision_config=CLIPVisionConfig(image_size=32, **sizes)
    )
    LlavaForConditionalGeneration(config).save_pretrained("llava")
    small.save_pretrained("llava")
    flags = ["--model_name_or_path", "llava", "--dataset_name", "examples/data/text.jsonl", "--max_steps", "1"]
    main(["prepare", *flags])
    assert "give the training command --text_only" in capsys.readouterr().err
    main(["sft", *flags, "--text_only"])
    assert "from the cache" in capsys.readouterr().err
