"""Attention over folded tokens, by the model's own back end and with the mask that it would have had.

The plan travels in the place of the attention mask, so it is at hand when gradient checkpointing runs a layer again.
A layer that takes it for a tensor fails, and so cannot let rows see each other in silence.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from arrowfeed.core.compat import keep_while_alive, replaced, wrapped
from arrowfeed.training.folding import varlen
from arrowfeed.training.folding.block_mask import block_mask_of
from arrowfeed.training.folding.on_device import FoldOnDevice, ForestOnDevice, SegmentKeys, segment_keys
from arrowfeed.training.folding.varlen import Attend

FLEX = "flex_attention"
_LOOK_UP_BACK_END = AttentionInterface.__getitem__


def is_flash(implementation: str) -> bool:
    """Kernels from the Hub have names such as "kernels-community/flash-attn3"."""
    return "flash" in implementation


@dataclass(frozen=True)
class Causal:
    """A mask under which a token sees itself and those before it, `window` tokens at the most."""

    window: int | None = None


class FoldedMask:
    """What a layer gets as its mask.

    Args:
        make: Returns the mask of the padded batch.
        pattern: What that mask is, or None if it is of any other kind.
    """

    def __init__(self, plan: ForestOnDevice, make: Callable[[], Any], pattern: Causal | None) -> None:
        if pattern is not None and (pattern.window or 0) >= plan.forest.depths.max():
            pattern = Causal()  # No row is longer than the window.
        self.plan, self._make, self._pattern = plan, make, pattern
        self._window = None if pattern is None else pattern.window

    def __getitem__(self, index: Any) -> "FoldedMask":
        """Gemma 4 slices its masks before the layers that share keys. In training it keeps all of them."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            raise TypeError("the model takes a part of its attention mask")
        return self

    def attend(self, attend: Attend, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Take states of [1, heads, tokens, width], and return the output as [1, tokens, heads, width]."""
        self.plan.calls += 1
        options.pop("position_ids", None)  # FlashAttention would take them for those of packed documents.
        attend = partial(attend, module, **options)
        if self._pattern is not None and self.plan.implementation == FLEX:
            return attend(query, key, value, self._block_mask.to(query.device))[0]
        if self.plan.implementation == "sdpa":
            query, key, value = _as_autocast_would(query, key, value)
        kernel = self._kernel(attend, options, query, key, value)
        if kernel is None:
            return self._on_the_padded_batch(attend, query, key, value)
        if len(self._groups) == 1:
            return kernel(self._groups[0], query, key, value)
        # A group's keys are picked again in the backward pass. Kept, they would be as large as all rows together.
        queries = query.split([sum(group.query_lengths) for group in self._groups], dim=2)
        outputs = [
            checkpoint(kernel, group, own, key, value, use_reentrant=False)
            for group, own in zip(self._groups, queries, strict=True)
        ]
        return torch.cat(outputs, dim=1)

    def _kernel(self, attend: Attend, options: dict[str, Any], *states: Tensor) -> Callable[..., Tensor] | None:
        """Return the function that attends over branches of variable lengths, or None if there is none."""
        implementation = self.plan.implementation
        if self._pattern is None:
            return None
        if is_flash(implementation):
            return partial(varlen.by_flash_back_end, attend)
        if implementation == "sdpa" and not options.get("dropout") and varlen.fits_torch_kernel(*states):
            return partial(varlen.by_torch_kernel, scale=options.get("scaling"), window=self._window)
        if self.plan.by_segment and implementation in ("sdpa", "eager"):
            return partial(varlen.by_segment, attend, is_sdpa=implementation == "sdpa", window=self._window)
        return None

    def _on_the_padded_batch(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.plan.is_tree or not isinstance(self.plan, FoldOnDevice):
            raise RuntimeError("the model's mask is neither causal nor a sliding window, so it needs whole rows")
        if self._pattern == Causal() and self.plan.implementation == "sdpa":
            plan, mask = self.plan.padded_on_the_right, None  # No token sees the padding that follows it.
        else:
            plan, mask = self.plan, None if self._padded is None else self._padded.to(query.device)
        padded = [plan.spread(states.transpose(1, 2).squeeze(0)).transpose(1, 2) for states in (query, key, value)]
        with varlen.lean_sdpa(query.device):
            output, _ = attend(*padded, mask)
        return plan.gather(output)[None]

    @cached_property
    def _groups(self) -> list[SegmentKeys]:
        # A flash back end takes its window from the layer, and ignores the mask's.
        return segment_keys(self.plan, None if is_flash(self.plan.implementation) else self._window)

    @cached_property
    def _block_mask(self) -> Any:
        return block_mask_of(self.plan, self._window)

    @cached_property
    def _padded(self) -> Any:
        return self._make()


def _as_autocast_would(*states: Tensor) -> tuple[Tensor, ...]:
    """A rotary embedding can leave float32. Autocast lowers that for SDPA, but not for the kernel that we call."""
    device = states[0].device.type
    if not torch.is_autocast_enabled(device):
        return states
    return tuple(each.to(torch.get_autocast_dtype(device)) for each in states)


def accept_folded_masks(plan: ForestOnDevice, model_files: Iterable[ModuleType]) -> None:
    """Make the attention back end take a `FoldedMask` for as long as the plan exists.

    Gradient checkpointing keeps the plan until the backward pass, which may come after the trainer's method returns.
    """
    # transformers' own lookup is wrapped, and not the current one, so that the patches of many plans do not pile up.
    keep_while_alive(plan, _wrapping(plan.implementation, model_files, _attend_with_any_mask, _LOOK_UP_BACK_END))


@contextmanager
def around_attention(plan: ForestOnDevice, model_files: Iterable[ModuleType], wrapper: Attend) -> Iterator[None]:
    """Send each attention call in the block, plain or folded, to `wrapper`, with the back end as its first argument."""
    with _wrapping(plan.implementation, model_files, wrapper, AttentionInterface.__getitem__):
        yield


@contextmanager
def _wrapping(
    implementation: str, model_files: Iterable[ModuleType], wrapper: Attend, look_up: Callable[..., Attend]
) -> Iterator[None]:
    def look_up_wrapped(interface: AttentionInterface, name: str) -> Attend:
        return partial(wrapper, look_up(interface, name))

    with ExitStack() as patches:
        if implementation != "eager":
            patches.enter_context(replaced(AttentionInterface, "__getitem__", look_up_wrapped))
        else:
            for file in model_files:
                if "eager_attention_forward" in vars(file):  # Each file that defines attention has its own function.
                    patches.enter_context(wrapped(file, "eager_attention_forward", wrapper))
        yield


def _attend_with_any_mask(attend: Attend, /, *args: Any, **options: Any) -> Any:
    """A back end takes the layer, queries, keys, values and the mask. Other masks than ours pass through untouched."""
    mask = args[4] if len(args) > 4 else options.get("attention_mask")
    if not isinstance(mask, FoldedMask):
        return attend(*args, **options)
    options.pop("attention_mask", None)
    return mask.attend(attend, *args[:4], *args[5:], **options), None
