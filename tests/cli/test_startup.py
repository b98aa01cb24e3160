"""`inspect` and `prepare` give the same without torch, and every command names a mistake before it loads weights."""

import re
import shutil
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
import trl

import arrowfeed
from arrowfeed.cli.main import COMMANDS, main
from arrowfeed.cli.recipe import NAMES, RewardArguments
from arrowfeed.cli.spelling import looks_mistyped
from arrowfeed.cli.startup import from_the_exports_on
from arrowfeed.training.folding.prediction import padded_passes
from tests.support import ROOT, SMOLLM, run_python, skip_before, skip_if_trl_cannot_parse

RECIPES = {
    "sft": ["--config", "recipes/sft/full.yaml", "--packing", "false"],
    "dpo": ["--config", "recipes/preference/dpo.yaml", "--format", "dpo"],
    "kto": ["--config", "recipes/preference/kto.yaml", "--format", "kto"],
    "reward": ["--config", "recipes/preference/reward.yaml", "--format", "reward"],
    "packed": ["--config", "recipes/sft/lora.yaml"],
    "mixture": ["--config", "recipes/sft/mixture.yaml"],
    "grpo": ["--config", "recipes/grpo/lora.yaml", "--format", "grpo"],
}
AGAIN = "starting again with torch"


def program(*argv, check=True, **env):
    """The command in a process of its own, and the modules that it imported."""
    result = run_python("-X", "importtime", "-m", "arrowfeed", *argv, cwd=Path.cwd(), env=env, check=check)
    result.modules = set(re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.MULTILINE))
    result.stderr = re.sub(r"import time:.*\n", "", result.stderr)
    return result


def timeless(text):
    return re.sub(r'"seconds": [\d.e-]+|[\d.]+ s\b', "", text)


def keys_in(cache):
    return {file.parent.relative_to(cache) for file in Path(cache).rglob("entry.json")}


def files_in(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder): timeless(file.read_bytes().decode("latin-1")) for file in files}


@pytest.mark.parametrize("recipe", ["sft", "dpo", "kto", "reward", "packed", "mixture", "grpo"])
def test_inspect_prints_and_stores_the_same_without_torch(recipe, capsys, cache_dir):
    argv = ["inspect", *RECIPES[recipe], "--json"]
    skip_if_trl_cannot_parse(argv)
    if recipe in ("dpo", "kto"):
        skip_before("trl", 1, 20, because="this trainer cannot be imported without torch")
    quick = program(*argv, ARROWFEED_CACHE="quick")
    assert not {"torch._C", "accelerate.state", "peft.config", "transformers.modeling_utils"} & quick.modules
    assert "datasets" in quick.modules and "PyTorch" not in quick.stderr
    assert recipe == "grpo" or "as TRL on a sample" in quick.stdout
    main(argv)
    assert timeless(quick.stdout) == timeless(capsys.readouterr().out)
    assert keys_in("quick") == keys_in(cache_dir) != set()


@pytest.mark.parametrize("recipe", ["packed", "sft", "dpo", "kto", "reward", "mixture"])
def test_prepare_stores_and_exports_the_same_without_torch(recipe, cache_dir):
    if recipe in ("dpo", "kto"):
        skip_before("trl", 1, 20, because="this trainer cannot be imported without torch")
    argv = ["prepare", *RECIPES[recipe], *["--output_dir=ready"] * (recipe not in ("dpo", "kto"))]
    quick = program(*argv, ARROWFEED_CACHE="quick")
    assert "torch._C" not in quick.modules and "as TRL on a sample" in quick.stderr
    exported = files_in("ready")
    shutil.rmtree("ready", ignore_errors=True)
    main(argv)
    assert exported == files_in("ready")
    assert keys_in("quick") == keys_in(cache_dir) != set()


@pytest.mark.parametrize(
    "flags",
    [["--trust_remote_code"], ["--fast_prepare", "false"], ["--accelerator_config", '{"split_batches": true}']],
    ids=lambda flags: flags[0],
)
def test_what_needs_torch_starts_again_and_gives_the_same(flags, capsys):
    argv = ["inspect", *RECIPES["sft"], *flags, "--json"]
    quick = program(*argv, ARROWFEED_CACHE="quick")
    assert (quick.stderr.count(AGAIN), quick.stderr.count("arrowfeed inspect: ")) == (1, 1)
    main(argv)
    assert timeless(quick.stdout) == timeless(capsys.readouterr().out)


@pytest.mark.parametrize(
    "line",
    ["torch.zeros(1)", "PreTrainedModel.can_generate()", "import accelerate", "assert is_peft_available()"],
)
def test_a_release_of_trl_that_prepares_with_torch_is_still_compared(line, tmp_path):
    shutil.copytree(Path(trl.__file__).parent, tmp_path / "later" / "trl")
    with (tmp_path / "later/trl/trainer/sft_trainer.py").open("a") as source:
        source.write(
            "\nfrom functools import wraps\nstock = SFTTrainer._prepare_dataset\n@wraps(stock)\n"
            f"def later(*args, **kwargs):\n    {line}\n    return stock(*args, **kwargs)\n"
            "SFTTrainer._prepare_dataset = later\n"
        )
    result = program("prepare", *RECIPES["sft"], PYTHONPATH=f"{tmp_path / 'later'}:{ROOT / 'plugin'}")
    assert AGAIN in result.stderr and "as TRL on a sample" in result.stderr


USE = """
from arrowfeed.hosts import without_torch

without_torch.begin()
if without_torch.is_active():
    try:
        {}
    except BaseException:
        pass
print(without_torch.is_active())
"""


@pytest.mark.parametrize(
    "use", ["import torch", "import peft", "import trl.trainer.utils as utils; utils.torch.zeros(1)"]
)
def test_a_use_of_torch_starts_again_even_where_errors_are_caught(use):
    result = run_python("-c", USE.format(use))
    assert result.stdout == "False\n" and AGAIN in result.stderr


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "ACCELERATE_USE_CPU", "ARROWFEED_IMPORT_TORCH"])
def test_a_launcher_or_the_switch_keeps_the_ordinary_imports(variable):
    result = run_python("-c", USE.format("pass"), env={variable: "1"})
    assert (result.stdout, result.stderr) == ("False\n", "")


def test_the_quicker_scan_finds_the_same_names_in_transformers():
    fetch = transformers.utils.import_utils.fetch__all__
    sources = (file.read_text("utf-8") for file in Path(transformers.__file__).parent.glob("models/*/*.py"))
    assert all(from_the_exports_on(fetch, source) == fetch(source) for source in sources)


@pytest.mark.parametrize(
    ("kind", "file", "settings"),
    [
        ("sft", "chat", {"max_length": 60, "pad_to_multiple_of": 8}),
        ("dpo", "preferences", {"max_length": None}),
        ("dpo", "preferences", {"max_length": 90, "truncation_mode": "keep_end"}),
        ("kto", "kto", {"max_length": 90, "pad_to_multiple_of": 7, "per_device_train_batch_size": 4}),
        ("reward", "preferences", {}),
    ],
)
def test_folding_is_predicted_on_the_batches_of_trls_collator(kind, file, settings):
    prepared = arrowfeed.prepare_dataset(f"examples/data/{file}.jsonl", SMOLLM, kind, **settings)
    rows = prepared.dataset.to_list()[:5]
    batch = prepared.collator(rows)
    masks = {name: batch[name.replace("input_ids", "attention_mask")] for name in batch if name.endswith("input_ids")}
    theirs = [((batch[name] * mask).tolist(), mask.tolist()) for name, mask in masks.items()]
    passes = padded_passes(rows, kind, SimpleNamespace(**{"pad_to_multiple_of": None} | settings))
    assert [(ids.tolist(), mask.tolist()) for ids, mask in passes] == theirs


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in ("train-tokenizer", "cache", "env")])
def test_the_status_and_a_missing_file_come_before_any_slow_import(command):
    result = program(command, "--dataset_name", "missing.jsonl", check=False)
    status, error = result.stderr.splitlines()
    assert status.startswith(f"arrowfeed {command}: loading") and "missing.jsonl" in error
    assert not result.stdout and not {"numpy", "pyarrow", "transformers", "trl"} & result.modules


@pytest.mark.parametrize("command", ["sft", "dpo", "kto", "reward", "grpo", "compare"])
def test_a_mistyped_flag_is_named_without_torch(command):
    skip_if_trl_cannot_parse([command])
    result = program(command, "--learnin_rate", "1", check=False)
    assert "Did you mean --learning_rate?" in result.stderr and "torch._C" not in result.modules


def test_no_real_setting_looks_mistyped():
    types = [trl.ModelConfig, RewardArguments, *(getattr(arrowfeed, f"{name}Config") for name in NAMES.values())]
    names = [item.name for each in types for item in fields(each)]
    assert not looks_mistyped(names, ["--config=a.yaml", "--max-length", "-1", "--no_print_report"])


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

    skip_if_trl_cannot_parse([command])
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
