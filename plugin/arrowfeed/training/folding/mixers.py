"""Recurrent and convolution layers in a folded pass. No mask keeps rows apart in them, so they are shown rows.

A token mixer is a part of a layer that is handed the mask which transformers makes for such layers. In a folded pass
that mask is a `MixerMask`, which carries the plan, so the plan is at hand when gradient checkpointing runs a layer
again. The mixer's own code and kernels then run on rows, and only the linear layers inside it see folded tokens.
Whatever else takes a `MixerMask` for a tensor fails, and so cannot mix rows in silence.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from arrowfeed.core.compat import keep_while_alive, replaced, wrapped
from arrowfeed.rows.mixer_rows import RowGroup, plan_mixer_rows
from arrowfeed.training.folding.attention import FoldedMask
from arrowfeed.training.folding.on_device import FoldOnDevice, sent_to

_MOST_CALLS_ON_A_CPU = 4
_PROBED_TOKENS = 4


def possible_mixers(module: nn.Module) -> list[nn.Module]:
    """Return the parts of this model's layers that take a mask. Only a pass shows which of them get the mixers'."""
    return [part for part in module.modules() if _may_be_mixer(part)]


def _may_be_mixer(module: nn.Module) -> bool:
    if isinstance(module, PreTrainedModel | GradientCheckpointingLayer):
        return False
    if type(module).__call__ not in (nn.Module.__call__, _call_with_any_mask):  # Our call would pass over its own.
        return False
    return any(name.endswith("mask") for name in inspect.signature(type(module).forward).parameters)


def has_stray_convolution(module: nn.Module, mixers: list[nn.Module]) -> bool:
    """Return whether a convolution lies outside all possible mixers, where it would run across folded rows."""
    inside = {part for mixer in mixers for part in mixer.modules()}
    return any(isinstance(part, nn.Conv1d) and part not in inside for part in module.modules())


class MixerMask:
    """What a mixer gets as its mask. For as long as it exists, the given modules accept it.

    Their classes are patched and not they themselves, so a model that is copied or saved meanwhile keeps no trace.
    """

    def __init__(self, plan: FoldOnDevice, mixers: list[nn.Module]) -> None:
        # An accelerator gets one call, as without folding. Launches are dear there, and ZeRO-3 counts each call.
        groups, order = plan_mixer_rows(plan.fold, _MOST_CALLS_ON_A_CPU if plan.device.type == "cpu" else 1)
        self._groups = [_group_sent_to(plan.device, group) for group in groups]
        [self._order] = sent_to(plan.device, order)
        self.calls = 0
        for kind in set(map(type, mixers)):
            keep_while_alive(self, replaced(kind, "__call__", _call_with_any_mask))

    def mix(self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call the mixer on each group of rows, and return its outputs for the folded tokens."""
        self.calls += 1
        linears = {linear: _LinearOnNewTokens() for linear in _linear_layers(mixer)}
        outputs = []
        for group in self._groups:
            with ExitStack() as patches:
                for linear, stand_in in linears.items():
                    patches.enter_context(wrapped(linear, "forward", partial(stand_in, group, itertools.count())))
                mask = group.mask if group.mask.numel() else None
                outputs.append(self._call_on_rows(mixer, args, kwargs, group.inputs, mask))
        return self._folded(outputs)

    def after_two_paddings(self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
        """Return the mixer's outputs for a few tokens, twice, with different states at the padding before them.

        They must be equal, since a folded pass does not have a plain one's states there. The batch is a single row,
        for which some releases of transformers leave the mask out.
        """
        tokens = torch.arange(3 * _PROBED_TOKENS, device=self._order.device) % len(self._order)
        real, *paddings = tokens[None].chunk(3, dim=1)
        mask = torch.cat([torch.zeros_like(real), torch.ones_like(real)], dim=1)
        outputs = [self._call_on_rows(mixer, args, kwargs, torch.cat([each, real], dim=1), mask) for each in paddings]
        return [(output[0] if isinstance(output, tuple) else output)[0, _PROBED_TOKENS:] for output in outputs]

    def _call_on_rows(
        self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any], inputs: Tensor, mask: Tensor | None
    ) -> Any:
        named = {name: self._as_rows(value, inputs, mask) for name, value in kwargs.items()}
        return nn.Module.__call__(mixer, *self._as_rows(args, inputs, mask), **named)

    def _as_rows(self, value: Any, inputs: Tensor, mask: Tensor | None) -> Any:
        """Return what a mixer's argument would be for the rows that hold the folded tokens `inputs`."""
        if value is self:
            return mask
        if isinstance(value, tuple):
            return tuple(self._as_rows(item, inputs, mask) for item in value)
        if isinstance(value, Tensor) and value.shape[:2] == (1, len(self._order)):
            return _pick(value.squeeze(0), inputs)
        return value

    def _folded(self, outputs: list[Any]) -> Any:
        """Join the groups' outputs. One that is not by token, such as a last state, has no folded form."""
        if isinstance(outputs[0], tuple):
            return tuple(self._folded(list(parts)) for parts in zip(*outputs, strict=True))
        pairs = list(zip(outputs, self._groups, strict=True))
        if not all(_is_by_token(output, group) for output, group in pairs):
            return None
        new = [_pick(output.flatten(0, 1), group.new) for output, group in pairs]
        padding_token = torch.zeros_like(new[0][:1])
        return _pick(torch.cat([*new, padding_token]), self._order)[None]


def around_mixers(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send each folded call of a mixer in the block to `wrapper`, with `MixerMask.mix` as its first argument."""
    mix = MixerMask.mix
    return replaced(MixerMask, "mix", lambda *args: wrapper(mix, *args))


def _call_with_any_mask(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a module's call. One that also gets the attention's mask only hands ours on to a part of it."""
    given = [*args, *kwargs.values()]
    mask = next((value for value in given if isinstance(value, MixerMask)), None)
    if mask is None or any(isinstance(value, FoldedMask) for value in given):
        return nn.Module.__call__(module, *args, **kwargs)
    return mask.mix(module, args, kwargs)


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
        output = forward(_pick(args[0].flatten(0, 1), group.new)[None], *args[1:], **kwargs).squeeze(0)
        use = next(uses)
        self._outputs[use] = torch.cat([self._outputs[use], output]) if use in self._outputs else output
        return _pick(self._outputs[use], group.places)


def _is_by_token(value: Any, group: RowGroup[Tensor]) -> bool:
    return isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == group.places.shape


def _pick(states: Tensor, indices: Tensor) -> Tensor:
    """Return `states[indices]`, by an operation whose backward pass is faster."""
    return states.index_select(0, indices.flatten().to(states.device)).unflatten(0, indices.shape)


def _group_sent_to(device: torch.device, group: RowGroup[Any]) -> RowGroup[Tensor]:
    parts = sent_to(device, *(array.ravel() for array in group))
    return RowGroup(*(part.view(array.shape) for part, array in zip(parts, group, strict=True)))
