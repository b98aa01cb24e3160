"""One piece of training, as stock TRL and as arrowfeed do it, with each step timed and its tokens counted.

The benchmark of steps and the GPU suite both build their trainers here.
"""

import ctypes
import gc
import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import peft
import torch
import transformers
import trl
from datasets import Dataset

import arrowfeed
from arrowfeed.training.folding import attention, varlen
from benchmarks.made_up import Row
from benchmarks.random_models import Architecture

CHECKED_STEPS = 2
"""arrowfeed checks its folded passes in this many steps."""
GENERATING = ("GRPO", "RLOO", "Distillation")
QUIET = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}

# The ways in which folded attention runs, and the function that each goes through.
ATTENTION_PATHS = {
    "varlen": (varlen, "by_torch_kernel"),
    "flash": (varlen, "by_flash_back_end"),
    "flex": (attention, "block_mask_of"),
    "segments": (varlen, "by_segment"),
    "padded": (attention.FoldedMask, "_on_the_padded_batch"),
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    kind: str
    """The start of the names of the trainer and its config."""
    model: Architecture
    tokenizer: Any
    rows: list[Row] | Dataset
    """They are trained in this order, and again if the steps need more."""
    steps: int
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    drawn_in: torch.dtype | None = None
    """The weights are drawn in this type, and so equal those of a workload that has it as its `dtype`."""
    attention: str = "sdpa"
    settings: dict[str, Any] = field(default_factory=dict)
    our_settings: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] | None = None
    """Changes to the adapter that `--use_peft` gives, or None to train every weight."""
    completions: Sequence[tuple[int, int]] = ()
    """For each step of a trainer that generates, the tokens of a group's shortest and longest completion."""
    half_have_equal_rewards: bool = False
    for_stock: dict[str, Any] = field(default_factory=dict)
    """Fields that have another value on stock's side."""


@dataclass
class Step:
    seconds: float = 0.0
    tokens: int = 0
    """The tokens that all models embedded, and so computed."""
    loss: float = math.nan
    gradient_norm: float = math.nan
    attention_paths: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Run:
    steps: list[Step]
    peak_gib: float
    added_gib: float
    """The part of the peak that was not held before training."""

    def seconds(self, first: int, stop: int | None = None) -> float:
        """Return the mean time of these steps."""
        return float(np.mean([step.seconds for step in self.steps[first:stop]]))

    def tokens(self, first: int) -> int:
        return sum(step.tokens for step in self.steps[first:])


@contextmanager
def trainer_for(workload: Workload, *, ours: bool) -> Iterator[Any]:
    """Build one side's trainer. Both sides get the same weights, batches, completions and rewards."""
    workload = workload if ours else replace(workload, **workload.for_stock)
    kind, package = workload.kind, arrowfeed if ours else trl
    config_type = getattr(package, f"{kind}Config")
    settings = QUIET | {"max_steps": workload.steps, "use_cpu": workload.device == "cpu"}
    settings |= {"bf16": workload.dtype == torch.bfloat16} | _in_order(kind, config_type) | workload.settings
    if kind in GENERATING:
        settings["max_completion_length"] = max(longest for _, longest in workload.completions)
    if ours:
        settings |= {"print_report": False} | workload.our_settings
    gc.collect()  # An earlier trainer refers to itself, and would keep its models.
    with tempfile.TemporaryDirectory() as folder, _with_the_head_of_a_gpu():
        args = config_type(folder, **settings)
        models = _models(workload)
        if kind in GENERATING:
            models["model"].generate = _fixed_completions(workload, getattr(args, "num_generations", 1))
        if kind in ("GRPO", "RLOO"):
            models["reward_funcs"] = _fixed_rewards(workload, args.num_generations)
        rows = _before_shuffling(workload.rows, args.seed) if kind == "KTO" else workload.rows
        data = Dataset.from_list(rows) if isinstance(rows, list) else rows
        torch.manual_seed(0)  # For the adapter.
        trainer = getattr(package, f"{kind}Trainer")(
            args=args, train_dataset=data, processing_class=workload.tokenizer, **models
        )
        trainer.remove_callback(transformers.PrinterCallback)
        yield trainer


def _in_order(kind: str, config_type: type) -> dict[str, Any]:
    if kind in GENERATING:
        return {"shuffle_dataset": False}
    if hasattr(config_type, "train_sampling_strategy"):
        return {"train_sampling_strategy": "sequential"}
    return {}  # The first releases of transformers 5 always shuffle, but alike for both sides.


def _before_shuffling(rows: list[Row], seed: int) -> list[Row]:
    """KTO shuffles its rows once. Return the order that it turns into the given one."""
    shuffled = Dataset.from_dict({"row": range(len(rows))}).shuffle(seed=seed)["row"]
    return [rows[place] for place in np.argsort(list(shuffled))]


def _with_the_head_of_a_gpu() -> Any:
    """On a GPU, TRL's fused head scores only the labelled positions. Elsewhere it would score all, padding included.

    In this module the name decides only that. The choice of kernels is made in another.
    """
    return patch("trl.trainer.utils._use_triton", lambda device: True, create=True)


def _models(workload: Workload) -> dict[str, Any]:
    def build(seed: int = 0) -> Any:
        dtype, scores = workload.drawn_in or workload.dtype, workload.kind == "Reward"
        model = workload.model.build(workload.device, dtype, workload.attention, scores=scores, seed=seed)
        return model if dtype == workload.dtype else model.to(workload.dtype)

    models = {"model": build()}
    if workload.lora is not None:
        usual = trl.ModelConfig(use_peft=True, lora_task_type="SEQ_CLS" if workload.kind == "Reward" else "CAUSAL_LM")
        adapter = {"r": usual.lora_r, "lora_alpha": usual.lora_alpha, "lora_dropout": usual.lora_dropout}
        models["peft_config"] = peft.LoraConfig(task_type=usual.lora_task_type, **adapter | workload.lora)
    elif workload.kind in ("DPO", "KTO"):
        models["ref_model"] = build()
    if workload.kind == "Distillation":
        models["teacher_model"] = build(seed=1)
    return models


def _fixed_completions(workload: Workload, group_size: int) -> Callable[..., torch.Tensor]:
    """Return a stand-in for `generate` that costs nothing. Each group has lengths from the shortest to the longest."""
    steps, tokenizer = count(), workload.tokenizer

    def generate(input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
        step, rows = next(steps), len(input_ids)
        shortest, longest = workload.completions[step]
        lengths = np.resize(np.linspace(shortest, longest, group_size if group_size > 1 else rows).astype(int), rows)
        ids = np.random.default_rng(step).integers(tokenizer.eos_token_id + 1, len(tokenizer), (rows, longest))
        ids[np.arange(longest) >= lengths[:, None]] = tokenizer.pad_token_id
        ids[np.arange(rows), lengths - 1] = tokenizer.eos_token_id
        return torch.cat([input_ids, torch.from_numpy(ids).to(input_ids.device)], dim=1)

    return generate


def _fixed_rewards(workload: Workload, group_size: int) -> Callable[..., list[float]]:
    def reward(completions: list[Any], **_: Any) -> list[float]:
        rows = np.arange(len(completions))
        rewards = (rows % group_size % 2).astype(float)
        if workload.half_have_equal_rewards:
            rewards[rows // group_size % 2 == 1] = 1.0
        return rewards.tolist()

    return reward


def models_in(trainer: Any) -> list[Any]:
    models = [trainer.model, getattr(trainer, "ref_model", None), getattr(trainer, "teacher_model", None)]
    models += getattr(trainer, "teacher_models", {}).values()
    return list({id(model): model for model in models if model is not None}.values())


def train(trainer: Any, between_steps: Callable[[], None] = lambda: None) -> Run:
    """Train, and measure each step from the end of the one before, so that loading and planning count too."""
    clock, device = _Clock(trainer.args.device, between_steps), trainer.args.device
    for model in models_in(trainer):
        model.get_input_embeddings().register_forward_pre_hook(clock.count)
    trainer.add_callback(clock)
    _forget_peak(device)
    held = _peak_bytes(device)
    with ExitStack() as patches:
        for path, (owner, name) in ATTENTION_PATHS.items():
            patches.enter_context(patch.object(owner, name, clock.noting(path, getattr(owner, name))))
        trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    for step, entry in zip(clock.steps, logs, strict=True):
        step.loss, step.gradient_norm = entry["loss"], entry.get("grad_norm", math.nan)
    peak = _peak_bytes(device)
    return Run(clock.steps, peak / 2**30, (peak - held) / 2**30)


def run(workload: Workload, *, ours: bool, between_steps: Callable[[], None] = lambda: None) -> Run:
    with trainer_for(workload, ours=ours) as trainer:
        return train(trainer, between_steps)


class _Clock(transformers.TrainerCallback):
    def __init__(self, device: torch.device, between_steps: Callable[[], None]) -> None:
        self._device, self._between_steps = device, between_steps
        self.steps: list[Step] = []
        self._step, self._started = Step(), 0.0

    def count(self, embedding: Any, inputs: tuple[torch.Tensor]) -> None:
        self._step.tokens += inputs[0].numel()

    def noting(self, path: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._step.attention_paths.add(path)
            return function(*args, **kwargs)

        return noted

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._step, self._started = Step(), self._now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._step.seconds = self._now() - self._started
        self.steps.append(self._step)
        self._between_steps()
        self._step, self._started = Step(), self._now()


def _forget_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def _peak_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return math.nan
