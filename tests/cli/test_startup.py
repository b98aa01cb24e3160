"""Every command gives its status at once, and names a mistake before it loads weights."""

import re
import shutil
from pathlib import Path

import pytest
import transformers

from arrowfeed.cli.main import COMMANDS
from tests.support import run_python


def program(*argv, check=True, **env):
    """The command in a process of its own, and the modules that it imported."""
    result = run_python("-X", "importtime", "-m", "arrowfeed", *argv, cwd=Path.cwd(), env=env, check=check)
    result.modules = set(re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.MULTILINE))
    result.stderr = re.sub(r"import time:.*\n", "", result.stderr)
    return result


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in ("train-tokenizer", "cache", "env")])
def test_the_status_and_a_missing_file_come_before_any_slow_import(command):
    result = program(command, "--dataset_name", "missing.jsonl", check=False)
    status, error = result.stderr.splitlines()
    assert status.startswith(f"arrowfeed {command}: loading") and "missing.jsonl" in error
    assert not result.stdout and not {"numpy", "pyarrow", "transformers", "trl"} & result.modules


def test_only_the_first_rank_prints_the_status():
    assert "arrowfeed sft:" not in program("sft", "--config", "missing.yaml", check=False, RANK="1").stderr


MISTAKES = {
    "Unknown setting max_lenght": "max_lenght: 5",
    "not valid YAML": "seed: [",
    "matches gone.jsonl": "dataset_name: gone.jsonl",
    r"matches gone/\*.jsonl": "datasets: [{path: 'gone/*.jsonl'}]",
    "matches eval.jsonl": "eval_strategy: epoch\neval_dataset_name: {math: eval.jsonl}",
    "matches test.jsonl": "decontaminate: [test.jsonl]",
    "resume_from_checkpoint is 'gone'": "resume_from_checkpoint: gone",
    "chat_template_path is 'gone.jinja'": "chat_template_path: gone.jinja",
}


@pytest.mark.parametrize("ranks", ["1", "2"])
@pytest.mark.parametrize("command", ["sft", "dpo", "kto", "reward", "grpo", "mlm", "draft"])
def test_a_mistake_is_reported_before_any_weights_load(command, ranks, run, monkeypatch):
    def load(*_, **__):
        raise AssertionError("weights were loaded")

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", load)
    monkeypatch.setenv("SLURM_NTASKS", ranks)  # Ranks look for files later, once they can tell each other.
    for message, text in MISTAKES.items():
        if "template" in message and ranks == "2" and command not in ("sft", "reward"):
            continue  # It is an unknown setting there.
        Path("recipe.yaml").write_text(f"dataset_name: examples/data/chat.jsonl\n{text}\n")
        with pytest.raises(SystemExit, match=message):
            run(command, "--config", "recipe.yaml")


def test_preparing_needs_no_checkpoint_and_a_prepared_folder_no_sources(run):
    Path("recipe.yaml").write_text("datasets: [{path: own.jsonl}]\nresume_from_checkpoint: later\n")
    shutil.copy("examples/data/chat.jsonl", "own.jsonl")
    run("prepare", "--config", "recipe.yaml", "--output_dir", "ready")
    Path("own.jsonl").unlink()
    assert "Row" in run("inspect", "--config", "recipe.yaml", "--dataset_name", "ready")
