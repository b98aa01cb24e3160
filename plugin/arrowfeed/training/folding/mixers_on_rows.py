"""Mixers that are shown the rows of a folded batch. Only the linear layers inside them see folded tokens.

This needs no knowledge of a mixer or of its kernels. Its time and memory follow the padded batch, so it suits no tree.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from arrowfeed.core.compat import wrapped
from arrowfeed.rows.mixer_rows import RowGroup, plan_mixer_rows
from arrowfeed.training.folding.mixers import MixerMask, pick
from arrowfeed.training.folding.on_device import FoldOnDevice, sent_to

_MOST_CALLS_ON_A_CPU = 4


class MixersOnRows(MixerMask):
    def __init__(self, plan: FoldOnDevice, mixers: list[nn.Module]) -> None:
        super().__init__(plan, mixers)
        # An accelerator gets one call, as without folding. Launches are dear there, and ZeRO-3 counts each call.
        groups, order = plan_mixer_rows(plan.fold, _MOST_CALLS_ON_A_CPU if plan.device.type == "cpu" else 1)
        self._groups = [_group_sent_to(plan.device, group) for group in groups]
        [self._order] = sent_to(plan.device, order)

    def _mix(self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call the mixer on each group of rows, and return its outputs for the folded tokens."""
        linears = {linear: _LinearOnNewTokens() for linear in _linear_layers(mixer)}
        outputs = []
        for group in self._groups:
            with ExitStack() as patches:
                for linear, stand_in in linears.items():
                    patches.enter_context(wrapped(linear, "forward", partial(stand_in, group, itertools.count())))
                mask = group.mask if group.mask.numel() else None
                outputs.append(self._call_on_rows(mixer, args, kwargs, group.inputs, mask))
        return self._folded(outputs)

    def _folded(self, outputs: list[Any]) -> Any:
        """Join the groups' outputs. One that is not by token, such as a last state, has no folded form."""
        if isinstance(outputs[0], tuple):
            return tuple(self._folded(list(parts)) for parts in zip(*outputs, strict=True))
        pairs = list(zip(outputs, self._groups, strict=True))
        if not all(_is_by_token(output, group) for output, group in pairs):
            return None
        new = [pick(output.flatten(0, 1), group.new) for output, group in pairs]
        padding_token = torch.zeros_like(new[0][:1])
        return pick(torch.cat([*new, padding_token]), self._order)[None]


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the linear layers inside a module, be they quantized or not. One with an adapter counts as a whole."""
    for child in module.children():
        # An adapter on a convolution has `in_features` too.
        if hasattr(child, "in_features") and not any(isinstance(part, nn.Conv1d) for part in child.modules()):
            yield child
        else:
            yield from _linear_layers(child)


class _LinearOnNewTokens:
    """Runs a linear layer on the tokens that no earlier row had. Rows that share a token also share its dropout."""

    def __init__(self) -> None:
        self._outputs: dict[int, Tensor] = {}  # A mixer may use a layer several times.

    def __call__(
        self, group: RowGroup[Tensor], uses: Iterator[int], forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not (args and _is_by_token(args[0], group)):
            return forward(*args, **kwargs)
        output = forward(pick(args[0].flatten(0, 1), group.new)[None], *args[1:], **kwargs).squeeze(0)
        use = next(uses)
        self._outputs[use] = torch.cat([self._outputs[use], output]) if use in self._outputs else output
        return pick(self._outputs[use], group.places)


def _is_by_token(value: Any, group: RowGroup[Tensor]) -> bool:
    return isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == group.places.shape


def _group_sent_to(device: torch.device, group: RowGroup[Any]) -> RowGroup[Tensor]:
    parts = sent_to(device, *(array.ravel() for array in group))
    return RowGroup(*(part.view(array.shape) for part, array in zip(parts, group, strict=True)))
