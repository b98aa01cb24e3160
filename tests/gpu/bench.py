"""The device and the sizes that the cases run with: real ones on a GPU, and tiny ones on a CPU."""

import copy
import gc
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.made_up import Lengths, made_up_rows, own_tokenizer
from benchmarks.random_models import QWEN3_06B, Architecture, shipped_template
from benchmarks.sides import GENERATING, Workload
from benchmarks.tree_sides import as_trees
from tests.gpu.runner import Skipped

_TINY_ROWS = 16
"""A tiny model's rows are this many times shorter."""
_TINY_TURNS = 3


@dataclass(frozen=True)
class Trees:
    """A step is an epoch of so many chats with reasoning. Stock gets their plain rows."""

    chats: int
    max_length: int
    packs: bool = True
    stock_packs: bool = False


@dataclass(frozen=True)
class Training:
    """A workload, before its sizes are fitted to the bench."""

    kind: str
    lengths: Lengths
    model: Architecture = QWEN3_06B
    rows_as: str | None = None
    batch: int = 4
    accumulation: int = 1
    dtype: torch.dtype = torch.bfloat16
    attention: str = "sdpa"
    settings: dict[str, Any] = field(default_factory=dict)
    max_batch_tokens: int | None = None
    lora: dict[str, Any] | None = None
    half_have_equal_rewards: bool = False
    trees: Trees | None = None
    has_varlen: bool = True
    """If not, the case runs as on a release of torch that has no kernel for variable lengths."""


class Bench:
    def __init__(self, device: str, folder: Path | None = None) -> None:
        self.device, self.is_tiny = device, device == "cpu"
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.tokenizer = own_tokenizer()

    def sized(self, model: Architecture) -> Architecture:
        return model.tiny() if self.is_tiny else model

    def shortened(self, lengths: Lengths) -> Lengths:
        return lengths.divided_by(_TINY_ROWS if self.is_tiny else 1)

    def workload(self, training: Training, *, batches: int, steps: int) -> Workload:
        """Return a workload with rows for so many steps' `batches`, which further steps repeat."""
        if (trees := training.trees) is None:
            return self._workload(training, batches, steps)
        packing = {"packs": trees.packs, "stock_packs": trees.stock_packs}
        return as_trees(self.chats(training, steps), self.max_length(trees), **packing)

    def chats(self, training: Training, steps: int) -> Workload:
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.chat_template = shipped_template("qwen3")
        lengths = self.shortened(training.lengths)
        lengths = replace(lengths, turns=min(lengths.turns, _TINY_TURNS)) if self.is_tiny else lengths
        rows = made_up_rows("reasoning", tokenizer, lengths, training.trees.chats)
        return replace(self._workload(training, 0, steps), tokenizer=tokenizer, rows=rows)

    def max_length(self, trees: Trees) -> int:
        return trees.max_length // (_TINY_ROWS if self.is_tiny else 1)

    def _workload(self, training: Training, batches: int, steps: int) -> Workload:
        lengths, settings = self.shortened(training.lengths), dict(training.settings)
        settings |= {"per_device_train_batch_size": training.batch}
        settings |= {"gradient_accumulation_steps": training.accumulation}
        if training.kind not in GENERATING:
            settings.setdefault("max_length", None)
        if self.is_tiny:
            settings.pop("tf32", None)  # transformers refuses it without a GPU.
        ours = {}
        if training.max_batch_tokens:
            ours["max_batch_tokens"] = training.max_batch_tokens // (_TINY_ROWS if self.is_tiny else 1)
        count = batches * training.batch * training.accumulation // settings.get("num_generations", 1)
        return Workload(
            kind=training.kind,
            model=self.sized(training.model),
            tokenizer=self.tokenizer,
            rows=made_up_rows(training.rows_as or training.kind, self.tokenizer, lengths, count),
            steps=steps,
            device=self.device,
            dtype=training.dtype,
            attention=self._back_end(training.attention),
            settings=settings,
            our_settings=ours,
            lora=training.lora,
            completions=[lengths.answer] * steps,
            half_have_equal_rewards=training.half_have_equal_rewards,
        )

    def _back_end(self, attention: str) -> str:
        if attention != "sdpa" and self.is_tiny:
            raise Skipped("it has no backward pass on a CPU")
        if attention != "flash_attention":
            return attention
        for version in (3, 2, 4):
            if getattr(transformers.utils, f"is_flash_attn_{version}_available", lambda: False)():
                return f"flash_attention_{version}"
        raise Skipped("FlashAttention is not installed")

    def clean_up(self) -> None:
        gc.collect()
        if self.device == "cuda":
            torch.ones(1, device="cuda").item()  # After an illegal access or a failed assertion, every call raises.
            torch.cuda.empty_cache()
            if torch.cuda.memory_allocated() > 2**29:
                raise MemoryError("The case has left tensors behind, which would count in the next one's peak.")
