"""Attention over folded tokens, by the model's own back end and with the mask that it would have had.

The plan travels in the place of the attention mask, so it is at hand when gradient checkpointing runs a layer again.
A layer that takes it for a tensor fails, and so cannot let rows see each other in silence.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from arrowfeed.rows.folding import Fold
from arrowfeed.training.kernels import kernels_for_any_shape

Attend = Callable[..., tuple[Tensor, Any]]

# On an accelerator, shorter segments would take longer to launch than to compute.
_LONG_SEGMENT = 512


def is_worth_segments(fold: Fold, device: torch.device) -> bool:
    return device.type == "cpu" or len(fold.sources) >= _LONG_SEGMENT * len(fold.segments)


class FoldOnDevice:
    """A plan's indices as tensors, and how many attention calls have used it."""

    def __init__(self, fold: Fold, device: torch.device, implementation: str, by_segment: bool | None) -> None:
        self.fold, self.implementation, self.calls = fold, implementation, 0
        if by_segment is None:
            by_segment = is_worth_segments(fold, device)
        # Only these two back ends take a mask for fewer queries than keys.
        self.by_segment = by_segment and implementation in ("sdpa", "eager")
        keys = [fold.places[row, first:stop] for row, first, _, stop in fold.segments]
        parts = [fold.sources, fold.places.ravel(), np.concatenate(keys)]
        joined = torch.from_numpy(np.concatenate(parts)).to(device, non_blocking=True)
        self.sources, self.places, self.keys = joined.split(list(map(len, parts)))

    def spread(self, folded: Tensor) -> Tensor:
        """From [tokens, ...] to [rows, columns, ...]."""
        return folded.index_select(0, self.places.to(folded.device)).unflatten(0, self.fold.places.shape)


class FoldedMask:
    """`make` gives the mask of the padded batch. A plain causal one need not be made, to attend by segment."""

    def __init__(self, plan: FoldOnDevice, make: Callable[[], Any], *, is_causal: bool) -> None:
        self._plan = plan
        self._padded = None if is_causal and plan.by_segment and plan.implementation == "sdpa" else make()

    def attend(self, attend: Attend, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """From [1, heads, tokens, width] each, to [1, tokens, heads, width]."""
        plan = self._plan
        plan.calls += 1
        options.pop("position_ids", None)  # FlashAttention would take them for those of packed documents.
        if plan.by_segment:
            with kernels_for_any_shape():
                return self._by_segment(attend, module, query, key, value, options)
        padded = (plan.spread(states[0].transpose(0, 1)).transpose(1, 2) for states in (query, key, value))
        mask = self._padded if self._padded is None else self._padded.to(query.device)
        output, _ = attend(module, *padded, mask, **options)
        kept = output.flatten(0, 1).index_select(0, plan.sources[:-1].to(query.device))
        return torch.cat([kept, torch.zeros_like(kept[:1])])[None]

    def _by_segment(
        self, attend: Attend, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        segments, picks = self._plan.fold.segments, self._plan.keys.to(query.device)
        # One split has one gradient, where each slice would have its own, of the full size.
        queries = query.split([*(stop - start for _, _, start, stop in segments), 1], dim=2)
        lengths = [stop - first for _, first, _, stop in segments]
        keys, values = (states.index_select(2, picks).split(lengths, dim=2) for states in (key, value))
        outputs = []
        for (row, first, start, stop), *states in zip(segments, queries, keys, values, strict=False):
            mask = None
            if self._padded is not None:
                mask = self._padded[row % len(self._padded), None, :, start:stop, first:stop].to(query.device)
            elif start > first:
                mask = query.new_ones(1, 1, stop - start, stop - first, dtype=torch.bool).tril(start - first)
            outputs.append(attend(module, *states, mask, **options)[0])
        return torch.cat([*outputs, torch.zeros_like(outputs[0][:, :1])], dim=1)


def accept_folded_masks(implementation: str, modules: Iterable[ModuleType]) -> None:
    """Lasts for the process, because a backward pass can come at any time. Other masks pass through untouched."""
    if implementation != "eager":
        if (aware := _aware(ALL_ATTENTION_FUNCTIONS[implementation])) is not ALL_ATTENTION_FUNCTIONS[implementation]:
            ALL_ATTENTION_FUNCTIONS[implementation] = aware
        return
    for module in modules:  # Each model's file has an eager function of its own.
        if "eager_attention_forward" in vars(module):
            vars(module)["eager_attention_forward"] = _aware(module.eager_attention_forward)


def _aware(attend: Attend) -> Attend:
    @wraps(attend)
    def aware(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **options: Any
    ) -> Any:
        if isinstance(attention_mask, FoldedMask):
            return attention_mask.attend(attend, module, query, key, value, *args, **options), None
        return attend(module, query, key, value, attention_mask, *args, **options)

    return attend if getattr(attend, "__code__", None) is aware.__code__ else aware  # type: ignore[attr-defined]
