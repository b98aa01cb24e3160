"""Attention over folded tokens, by the model's own back end and with the mask that it would have had.

The plan travels in the place of the attention mask, so it is at hand when gradient checkpointing runs a layer again.
A layer that takes it for a tensor fails, and so cannot let rows see each other in silence.
"""

from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from arrowfeed.core.compat import keep_while_alive, replaced, wrapped
from arrowfeed.rows.folding import Fold, Segment
from arrowfeed.training.kernels import kernels_for_any_shape

Attend = Callable[..., tuple[Tensor, Any]]

# On an accelerator, shorter segments would take longer to launch than to compute.
_LONG_SEGMENT = 512
_LOOK_UP_BACK_END = AttentionInterface.__getitem__


def is_worth_segments(fold: Fold, device: torch.device) -> bool:
    return device.type == "cpu" or len(fold.sources) >= _LONG_SEGMENT * len(fold.segments)


class FoldOnDevice:
    """A plan's indices as tensors, and how many attention calls have used it."""

    def __init__(self, fold: Fold, device: torch.device, implementation: str, by_segment: bool | None) -> None:
        self.fold, self.implementation = fold, implementation
        self.calls = 0
        if by_segment is None:
            by_segment = is_worth_segments(fold, device)
        # Only these two back ends take a mask for fewer queries than keys.
        self.by_segment = by_segment and implementation in ("sdpa", "eager")
        keys = [fold.places[row, first:stop] for row, first, _, stop in fold.segments]
        parts = [fold.sources, fold.places.ravel(), np.concatenate(keys)]
        joined = torch.from_numpy(np.concatenate(parts)).to(device, non_blocking=True)
        self.sources, self.places, self.keys = joined.split([len(part) for part in parts])

    def spread(self, folded: Tensor) -> Tensor:
        """Turn a tensor of [tokens, ...] into one of [rows, columns, ...]."""
        return folded.index_select(0, self.places.to(folded.device)).unflatten(0, self.fold.places.shape)


class FoldedMask:
    """What a layer gets as its mask. `make` returns the mask of the padded batch."""

    def __init__(self, plan: FoldOnDevice, make: Callable[[], Any], *, is_causal: bool) -> None:
        self._plan = plan
        needs_no_mask = is_causal and plan.by_segment and plan.implementation == "sdpa"
        self._padded = None if needs_no_mask else make()

    def attend(self, attend: Attend, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Take states of [1, heads, tokens, width], and return the output as [1, tokens, heads, width]."""
        self._plan.calls += 1
        options.pop("position_ids", None)  # FlashAttention would take them for those of packed documents.
        attend = partial(attend, module, **options)
        if self._plan.by_segment:
            with kernels_for_any_shape():
                outputs = self._by_segment(attend, query, key, value)
        else:
            outputs = [self._on_the_padded_batch(attend, query, key, value)]
        padding_token = torch.zeros_like(outputs[0][:, :1])
        return torch.cat([*outputs, padding_token], dim=1)

    def _on_the_padded_batch(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        padded = [self._plan.spread(states[0].transpose(0, 1)).transpose(1, 2) for states in (query, key, value)]
        mask = None if self._padded is None else self._padded.to(query.device)
        output, _ = attend(*padded, mask)
        return output.flatten(0, 1).index_select(0, self._plan.sources[:-1].to(query.device))[None]

    def _by_segment(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        segments, picks = self._plan.fold.segments, self._plan.keys.to(query.device)
        new_tokens = [segment.stop - segment.start for segment in segments]
        all_tokens = [segment.stop - segment.first for segment in segments]
        # One split has one gradient, where each slice would have its own, of the full size.
        *queries, _padding = query.split([*new_tokens, 1], dim=2)
        keys = key.index_select(2, picks).split(all_tokens, dim=2)
        values = value.index_select(2, picks).split(all_tokens, dim=2)
        outputs = []
        for segment, *states in zip(segments, queries, keys, values, strict=True):
            output, _ = attend(*states, self._mask_of(segment, query.device))
            outputs.append(output)
        return outputs

    def _mask_of(self, segment: Segment, device: torch.device) -> Tensor | None:
        row, first, start, stop = segment
        if self._padded is not None:  # It may have one row that serves all.
            return self._padded[row % len(self._padded), None, :, start:stop, first:stop].to(device)
        if start == first:  # The back end's own causal mask fits.
            return None
        return torch.ones(1, 1, stop - start, stop - first, dtype=torch.bool, device=device).tril(start - first)


def accept_folded_masks(plan: FoldOnDevice, model_files: Iterable[ModuleType]) -> None:
    """Make the attention back end take a `FoldedMask` for as long as the plan exists.

    Gradient checkpointing keeps the plan until the backward pass, which may come after the trainer's method returns.
    """
    if plan.implementation != "eager":
        keep_while_alive(plan, replaced(AttentionInterface, "__getitem__", _look_up_wrapped_back_end))
        return
    for file in model_files:
        if "eager_attention_forward" in vars(file):  # Each file that defines attention has a function of its own.
            keep_while_alive(plan, wrapped(file, "eager_attention_forward", _attend_with_any_mask))


def _look_up_wrapped_back_end(interface: AttentionInterface, name: str) -> Attend:
    return partial(_attend_with_any_mask, _LOOK_UP_BACK_END(interface, name))


def _attend_with_any_mask(attend: Attend, /, *args: Any, **options: Any) -> Any:
    """A back end takes the layer, queries, keys, values and the mask. Other masks than ours pass through untouched."""
    mask = args[4] if len(args) > 4 else options.get("attention_mask")
    if not isinstance(mask, FoldedMask):
        return attend(*args, **options)
    options.pop("attention_mask", None)
    return mask.attend(attend, *args[:4], *args[5:], **options), None
