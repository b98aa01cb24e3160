"""`arrowfeed mlm` and its recipes."""

import json
import sys

import pytest
import yaml
from transformers import AutoModelForMaskedLM, AutoTokenizer

import arrowfeed.training.mlm.config
from arrowfeed.cli.main import main
from tests.support import ROOT
from tests.training.mlm.tiny import SIZES, texts, write_jsonl

OWN_TYPE = """
import arrowfeed

def build(data, tokenizer, args, training):
    return arrowfeed.StreamingMLMDataset(tokenizer, args.max_length, max_samples=3, dataset=data)

arrowfeed.register_mlm_dataset("three", build)
"""


@pytest.fixture
def flags(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    common = ["--output_dir", tmp_path / "out", "--disable_tqdm", "true", "--use_cpu", "true"]
    return list(map(str, [*common, "--tokenizer_name_or_path", tmp_path / "tokenizer"]))


def history(folder, step):
    return json.loads((folder / f"checkpoint-{step}" / "trainer_state.json").read_text())["log_history"]


def test_the_cpu_recipe_lowers_the_held_out_loss_and_saves_a_checkpoint_to_go_on_from(flags, tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    write_jsonl(data / "train.jsonl", texts(200))
    write_jsonl(data / "test.jsonl", texts(40, seed=1))
    evaluation = ["--eval_strategy", "steps", "--eval_steps", "20", "--eval_on_start", "--max_steps", "20"]
    main(["mlm", "--config", "recipes/mlm/cpu.yaml", *flags, "--dataset_name", str(data), *evaluation])
    before, after = (entry for entry in history(tmp_path / "out", 20) if "eval_loss" in entry)
    assert after["eval_loss"] < before["eval_loss"] - 0.3 and after["eval_masked_accuracy"] > 0.1
    assert "200 in" in (printed := capsys.readouterr().err) and "40 in" in printed
    assert AutoModelForMaskedLM.from_pretrained(tmp_path / "out").config.vocab_size == 37
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 37

    again = [
        "--model_name_or_path",
        str(tmp_path / "out"),
        "--output_dir",
        str(tmp_path / "again"),
        "--use_cpu",
        "true",
    ]
    stream = ["--dataset_name", str(data), "--dataset_streaming", "--max_steps", "1", "--logging_steps", "1"]
    main(["mlm", *again, *stream, "--max_length", "64"])
    assert history(tmp_path / "again", 1)[0]["loss"] < before["eval_loss"] - 0.3
    assert (tmp_path / "again" / "checkpoint-1" / "stream_state_0.json").exists()


@pytest.mark.parametrize("name", ["single_gpu", "multi_gpu"])
def test_the_other_recipes_run_with_a_tiny_model_on_the_example_data(flags, tmp_path, name):
    recipe = yaml.safe_load((ROOT / "recipes" / "mlm" / f"{name}.yaml").read_text())
    kept = {key: value for key, value in recipe.items() if key not in ("model_name_or_path", "dataset_config")}
    small = {"model_config": {"model_type": "modernbert", **SIZES}, "dataset_name": "examples/data/text.jsonl"}
    small |= {"bf16": False, "max_steps": 1, "max_length": 64, "logging_steps": 1}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(kept | small))
    main(["mlm", "--config", str(tmp_path / "recipe.yaml"), *flags])
    assert history(tmp_path / "out", 1)[0]["loss"] > 0


def test_a_dataset_type_comes_from_the_users_module(flags, tmp_path, monkeypatch, capsys):
    (tmp_path / "own_mlm_types.py").write_text(OWN_TYPE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("arrowfeed.training.mlm.config._types", dict(arrowfeed.training.mlm.config._types))
    main(
        ["mlm", "--config", "recipes/mlm/cpu.yaml", *flags, "--dataset_type", "own_mlm_types:three", "--max_steps", "1"]
    )
    del sys.modules["own_mlm_types"]
    assert "32 in, 3 out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["--model_name_or_path", "some/model"], "Give either"),
        (["--model_config", "{bert}"], "must be a JSON object"),
        (["--dataset_name", "./no-such-file.txt"], "No file or folder matches"),
        (["--eval_strategy", "epoch"], "has no split 'test'"),
        (["--dataset_type", "streaming"], "must be one of"),
        (["--mlm_probabilty", "0.2"], "Did you mean --mlm_probability"),
    ],
)
def test_a_mistake_is_one_line(flags, mistake, message):
    with pytest.raises(SystemExit, match=message):
        main(["mlm", "--config", "recipes/mlm/cpu.yaml", *flags, *mistake])
