"""Recurrent and convolution layers in a folded pass. No mask keeps rows apart in them, so their calls are taken over.

A token mixer is a part of a layer that is handed the mask which transformers makes for such layers. In a folded pass
that mask is a `MixerMask`, which carries the plan, so the plan is at hand when gradient checkpointing runs a layer
again. Whatever else takes a `MixerMask` for a tensor fails, and so cannot mix rows in silence.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from arrowfeed.core.compat import keep_while_alive, replaced
from arrowfeed.training.folding.attention import FoldedMask
from arrowfeed.training.folding.on_device import ForestOnDevice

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


def has_convolution(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv1d) for part in module.modules())


def has_stray_convolution(module: nn.Module, mixers: list[nn.Module]) -> bool:
    """Return whether a convolution lies outside all possible mixers, where it would run across folded rows."""
    inside = {part for mixer in mixers for part in mixer.modules()}
    return any(isinstance(part, nn.Conv1d) and part not in inside for part in module.modules())


class MixerMask(ABC):
    """What a mixer gets as its mask. For as long as it exists, the given modules accept it.

    Their classes are patched and not they themselves, so a model that is copied or saved meanwhile keeps no trace.
    """

    def __init__(self, plan: ForestOnDevice, mixers: list[nn.Module]) -> None:
        self.plan = plan
        self.calls = 0
        for kind in set(map(type, mixers)):
            keep_while_alive(self, replaced(kind, "__call__", _call_with_any_mask))

    def mix(self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Return the mixer's outputs for the folded tokens, of which each has seen only its own row."""
        self.calls += 1
        return self._mix(mixer, args, kwargs)

    @abstractmethod
    def _mix(self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any: ...

    def after_two_paddings(self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
        """Return the mixer's outputs for a few tokens, twice, with different states at the padding before them.

        They must be equal, since a folded pass does not have a plain one's states there. The batch is a single row,
        for which some releases of transformers leave the mask out.
        """
        tokens = torch.arange(3 * _PROBED_TOKENS, device=self.plan.device) % self.plan.forest.size
        real, *paddings = tokens[None].chunk(3, dim=1)
        mask = torch.cat([torch.zeros_like(real), torch.ones_like(real)], dim=1)
        outputs = [self._call_on_rows(mixer, args, kwargs, torch.cat([each, real], dim=1), mask) for each in paddings]
        return [(output[0] if isinstance(output, tuple) else output)[0, _PROBED_TOKENS:] for output in outputs]

    def _call_on_rows(
        self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any], inputs: Tensor | None, mask: Tensor | None
    ) -> Any:
        named = {name: self._as_rows(value, inputs, mask) for name, value in kwargs.items()}
        return nn.Module.__call__(mixer, *self._as_rows(args, inputs, mask), **named)

    def _as_rows(self, value: Any, inputs: Tensor | None, mask: Tensor | None) -> Any:
        """Return what a mixer's argument would be for the rows that hold the folded tokens `inputs`, if any."""
        if value is self:
            return mask
        if isinstance(value, tuple):
            return tuple(self._as_rows(item, inputs, mask) for item in value)
        if inputs is not None and isinstance(value, Tensor) and value.shape[:2] == (1, self.plan.forest.size):
            return pick(value.squeeze(0), inputs)
        return value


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


def pick(states: Tensor, indices: Tensor) -> Tensor:
    """Return `states[indices]`, by an operation whose backward pass is faster."""
    return states.index_select(0, indices.flatten().to(states.device)).unflatten(0, indices.shape)
