"""Mixers that are shown the rows of a folded batch. Only the linear layers inside them see folded tokens.

This needs no knowledge of a mixer or of its kernels, and keeps what a bias makes of padding. Its time and memory follow
the padded batch, so it is for the models that `mixers_on_runs` cannot serve, and suits no tree.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from arrowfeed.core.compat import wrapped
from arrowfeed.rows.mixer_rows import MixerRows, plan_mixer_rows
from arrowfeed.training.folding.mixers import MixerMask, has_convolution, pick
from arrowfeed.training.folding.on_device import FoldOnDevice, sent_to


class MixersOnRows(MixerMask):
    def __init__(self, plan: FoldOnDevice, mixers: list[nn.Module]) -> None:
        super().__init__(plan, mixers)
        rows = plan_mixer_rows(plan.fold)
        parts = sent_to(plan.device, *(array.ravel() for array in rows))
        self._rows = MixerRows(*(part.view(array.shape) for part, array in zip(parts, rows, strict=True)))

    def _mix(self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        with ExitStack() as patches:
            for linear in _linear_layers(mixer):
                patches.enter_context(wrapped(linear, "forward", self._on_distinct_tokens))
            mask = self._rows.mask if self._rows.mask.numel() else None
            return self._folded(self._call_on_rows(mixer, args, kwargs, self._rows.inputs, mask))

    def _on_distinct_tokens(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Run a linear layer on each token once. Rows that share a token also share its dropout."""
        if not (args and self._is_by_token(args[0])):
            return forward(*args, **kwargs)
        output = forward(pick(args[0].flatten(0, 1), self._rows.firsts)[None], *args[1:], **kwargs)
        return pick(output.squeeze(0), self._rows.places)

    def _folded(self, output: Any) -> Any:
        """An output that is not by token, such as a last state, has no folded form."""
        if isinstance(output, tuple):
            return tuple(map(self._folded, output))
        if not self._is_by_token(output):
            return None
        real = pick(output.flatten(0, 1), self._rows.firsts[: self.plan.forest.size - 1])
        padding_token = torch.zeros_like(real[:1])
        return torch.cat([real, padding_token])[None]

    def _is_by_token(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == self._rows.places.shape


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the linear layers inside a module, be they quantized or not. One with an adapter counts as a whole."""
    for child in module.children():
        # An adapter on a convolution has `in_features` too.
        if hasattr(child, "in_features") and not has_convolution(child):
            yield child
        else:
            yield from _linear_layers(child)
