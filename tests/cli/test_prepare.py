import os
import sys
import time
from pathlib import Path

import pytest
from datasets import load_dataset, load_from_disk

import arrowfeed
from arrowfeed.cli.main import main
from arrowfeed.engine.store import open_store
from tests.support import ROOT, run_python
from tests.trainers.trl.both import QUIET, ours, stock

RECIPE = ["--config", "recipes/sft/lora.yaml"]
SETTINGS = {"assistant_only_loss": True, "packing": True, "max_length": 256}

pytestmark = pytest.mark.filterwarnings("ignore:max_length=")


@pytest.fixture
def tokenizer_only(model_folder, tmp_path):
    (tmp_path / "tokenizer").mkdir()
    for file in Path(model_folder).iterdir():
        if file.suffix != ".safetensors":
            (tmp_path / "tokenizer" / file.name).symlink_to(file)
    return ["--model_name_or_path", "tokenizer"]


def test_training_finds_in_the_cache_what_was_prepared_without_weights_or_a_gpu(tokenizer_only, model_folder):
    main(["prepare", *RECIPE, *tokenizer_only, "--bf16=true", "--tf32=true", "--deepspeed", "absent.json"])
    args = arrowfeed.SFTConfig("out", **QUIET, **SETTINGS)
    report = arrowfeed.SFTTrainer(model_folder, args, train_dataset="examples/data/chat.jsonl").prepare_reports["train"]
    assert (report.shards, report.shards_built) == (1, 0)


def test_the_output_folder_is_read_by_datasets_stock_trl_and_arrowfeed(run, small):
    for _ in range(2):
        run("prepare", *RECIPE, "--output_dir", "ready")
    expected = ours("examples/data/chat.jsonl", small, **SETTINGS).train_dataset.to_list()
    saved = load_from_disk("ready")["train"]
    assert saved.to_list() == load_dataset("ready", split="train", cache_dir="hub").to_list() == expected
    assert ours(saved, small, **SETTINGS).train_dataset.to_list() == expected
    unprepared = {"dataset_kwargs": {"skip_prepare_dataset": True}, "packing": True, "max_steps": 1}
    assert stock(saved, small, **unprepared).train().training_loss > 0
    assert "Saved to" in run("sft", *RECIPE, "--dataset_name", "ready", "--max_steps", 1)


def test_a_folder_with_other_files_is_never_replaced(run):
    Path("ready").mkdir()
    Path("ready/notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="Choose another folder"):
        run("prepare", *RECIPE, "--output_dir", "ready")
    assert Path("ready/notes.txt").read_text() == "mine"


SRUN = """#!/bin/sh
case " $* " in *" --cpus-per-task=3 arrowfeed "*) ;; *) exit 1 ;; esac
while [ "$1" != arrowfeed ]; do shift; done; shift
for task in 0 1; do SLURM_NTASKS=2 SLURM_PROCID=$task "$PYTHON" -m arrowfeed "$@" & tasks="$tasks $!"; done
for task in $tasks; do wait "$task" || exit 1; done
"""


def test_the_slurm_recipe_prepares_with_two_tasks(tokenizer_only, tmp_path):
    """`srun` is a script here, which starts the tasks with Slurm's variables if it is told their cores."""
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    batch = ["bash", str(ROOT / "recipes/slurm/prepare.sbatch"), RECIPE[1], *tokenizer_only, "--output_dir", "ready"]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable, "SLURM_CPUS_PER_TASK": "3"}
    result = run_python("-c", f"import subprocess; subprocess.run({batch!r}, check=True)", cwd=tmp_path, env=env)
    assert (result.stdout.count("Wrote ready"), result.stderr.count("arrowfeed: train")) == (1, 1)


@pytest.fixture
def filled(run, cache_dir):
    """Two entries of kind sft, the first unused for ten days, among files that are not arrowfeed's."""
    for length in (200, 256):
        run("prepare", *RECIPE, "--max_length", length)
    old, new = (item.folder for item in open_store().stored() if item.name.startswith("sft/"))
    for file in old.iterdir():
        os.utime(file, (0, time.time() - 10 * 86_400))
    others = [cache_dir / "notes.txt", cache_dir / "v1/sft/mine/data", cache_dir.parent / "elsewhere" / "data"]
    for file in others:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (cache_dir / "v1/sft" / ("0" * 32)).symlink_to(cache_dir.parent / "elsewhere")
    yield old, new
    assert all(file.read_text() == "mine" for file in others)


def cache(capsys, *argv):
    capsys.readouterr()
    main(["cache", *argv])
    return capsys.readouterr().out


def test_the_cache_is_listed_and_sized(filled, capsys, cache_dir):
    files = [*cache_dir.glob("v1/*/*/*.arrow*"), *cache_dir.glob("v1/*/*/entry.json")]
    assert int(cache(capsys, "size")) == sum(file.stat().st_size for file in files)
    assert "in 2 entries" in next(line for line in cache(capsys).splitlines() if line.split()[0] == "sft")


PRUNED = {"": [], "--all --dry_run": [], "--older_than 7d": [0], "--older_than 2w": [], "--all": [0, 1]}


@pytest.mark.parametrize("flags", PRUNED)
def test_pruning_removes_what_was_asked_and_nothing_else(filled, capsys, flags):
    cache(capsys, "prune", *flags.split())
    assert [index for index, folder in enumerate(filled) if not folder.exists()] == PRUNED[flags]


def test_pruning_to_a_size_takes_the_least_recently_used(filled, capsys):
    cache(capsys, "prune", "--max_size", str(int(cache(capsys, "size")) - 1))
    assert [folder.exists() for folder in filled] == [False, True]


def test_pruning_clears_a_killed_build_and_spares_a_running_one(filled, capsys):
    killed, running = (folder.with_name(f"{folder.name}.host.partial") for folder in filled)
    for folder in (killed, running):
        folder.mkdir()
        os.utime(folder, (0, 0))
    with open_store().lock(f"sft/{filled[1].name}"):
        cache(capsys, "prune")
    assert [folder.exists() for folder in (killed, running, *filled)] == [False, True, True, True]
