"""Each recipe through its command, for a few steps in bf16, with random models in the place of those that it names."""

import math
import os
import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
import yaml

from arrowfeed.cli.main import COMMANDS, main
from benchmarks.random_models import QWEN3_06B, QWEN3_4B
from benchmarks.sides import CHECKED_STEPS
from tests.gpu.bench import Bench
from tests.gpu.other_models import ImageModel, encoder, encoder_tokenizer
from tests.gpu.other_trainers import draft_target
from tests.gpu.runner import Skipped
from tests.gpu.watching import failing_if_folding_stops
from tests.support import ROOT, free_port

RECIPES = sorted(file for file in (ROOT / "recipes").glob("*/*.yaml") if file.parent.name != "accelerate")

_NAMING_A_MODEL = ("model_name_or_path", "model_config", "tokenizer_name_or_path", "teacher_model_name_or_path")
_LANGUAGE_MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": QWEN3_06B, "Qwen/Qwen3-8B": QWEN3_4B}
_ENCODERS = ("answerdotai/ModernBERT-base", "google-bert/bert-base-uncased")
_IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def recipe(file: Path, bench: Bench) -> str:
    command = file.stem if file.stem in COMMANDS else file.parent.name
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        written = Path(folder, "recipe.yaml")
        written.write_text(yaml.safe_dump(_offline(file, command, bench) | {"output_dir": folder}))
        watched = patch.object(transformers.Trainer, "train", autospec=True, side_effect=transformers.Trainer.train)
        with chdir(ROOT), failing_if_folding_stops(), watched as train:
            main([command, "--config", str(written)])
        assert list(Path(folder).glob("*.safetensors")), "no model was saved"
    trainer = train.call_args.args[0]
    train.reset_mock()
    report = trainer.prepare_reports["train"]
    losses = [entry["loss"] + entry["grad_norm"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == trainer.args.max_steps and all(map(math.isfinite, losses)), trainer.state.log_history
    assert trainer.args.device.type == bench.device
    assert report.path == "fast", f"the data took the slow path, because {report.reason}"
    return f"folding {report.folding}".partition(", because")[0] if report.folding else ""


def launch(name: str, bench: Bench) -> str:
    """Train DPO's recipe under one of accelerate's files, with one process. A guard that objects makes it fail."""
    if bench.is_tiny and name != "single_gpu":
        raise Skipped("accelerate shards only on a GPU")
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        settings = _offline(ROOT / "recipes" / "preference" / "dpo.yaml", "dpo", bench)
        written = Path(folder, "recipe.yaml")
        written.write_text(yaml.safe_dump(settings | {"output_dir": folder, "fold_batches": True}))
        launcher = ["-m", "accelerate.commands.launch", "--config_file", f"recipes/accelerate/{name}.yaml"]
        address = ["--num_processes=1", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
        ended = subprocess.run(
            [sys.executable, *launcher, *address, "-m", "arrowfeed", "dpo", "--config", str(written)],
            cwd=ROOT,
            env=os.environ | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        print(ended.stdout, ended.stderr)
        assert ended.returncode == 0, re.findall(r"\w*Error: .*", ended.stderr)[:1]
        assert list(Path(folder).glob("*.safetensors")), "no model was saved"
    return ""


def _offline(file: Path, command: str, bench: Bench) -> dict[str, Any]:
    settings = yaml.safe_load(file.read_text())
    for key in _NAMING_A_MODEL:
        if isinstance(settings.get(key), str):
            settings[key] = str(_stand_in(settings[key], bench))
    if "datasets" not in settings and not settings.get("dataset_name", "").startswith("examples/"):
        settings["dataset_name"] = f"examples/data/{'text' if command == 'mlm' else 'chat'}.jsonl"
        settings.pop("dataset_config", None)
    settings |= {"bf16": True, "use_cpu": bench.is_tiny, "max_steps": CHECKED_STEPS + 1, "logging_steps": 1}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "logging_nan_inf_filter": False}
    if bench.is_tiny:
        settings |= {"max_steps": 1, "dataloader_num_workers": 0}
        settings |= {"max_length": 64} if command == "mlm" else {}
        settings |= {"max_completion_length": 4} if "max_completion_length" in settings else {}
    return settings


def _stand_in(name: str, bench: Bench) -> Path:
    folder = bench.folder / name
    if not (folder / "tokenizer.json").exists():
        for part in _model_and_tokenizer(name, bench):
            part.save_pretrained(folder)
    return folder


def _model_and_tokenizer(name: str, bench: Bench) -> tuple[Any, Any]:
    if name in _ENCODERS:
        tokenizer = encoder_tokenizer()
        with torch.device(bench.device):
            return encoder(tokenizer, is_tiny=bench.is_tiny), tokenizer
    if name == _IMAGE_MODEL:
        model = ImageModel(bench.is_tiny)
        return model.build(bench.device, torch.bfloat16), model.processor()
    return draft_target(bench, _LANGUAGE_MODELS[name]).build(bench.device, torch.bfloat16), bench.tokenizer
