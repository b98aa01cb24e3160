"""Mixers that start each branch from its parent's state, in time and memory that follow the distinct tokens.

The mixer is called once, on the folded row, so its weights are used as in a plain pass. In transformers it mixes tokens
only through a few functions of its file, which choose between a kernel and PyTorch code. During the call those get
other arguments: a convolution gets each branch after the few tokens before it, and a recurrence gets runs of tokens
with their initial states.
"""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from contextvars import copy_context
from functools import cached_property, partial
from itertools import product
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from arrowfeed.core.compat import wrapped
from arrowfeed.rows.runs import ABSENT, Call, plan_calls, with_earlier_tokens
from arrowfeed.training.folding.mixers import MixerMask, has_convolution, pick
from arrowfeed.training.folding.on_device import ForestOnDevice, sent_to

CONVOLUTION = "causal_conv1d_fn"
DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
MAMBA_2, FUSED_MAMBA_2 = "mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined"

_CHUNK_OF_A_DELTA_RULE = 64
_MOST_KEPT_FOR_A_TOKEN = 1.3

Scan = Callable[..., tuple[Tensor, Tensor | None]]
"""It takes the initial states or None, whether the last states are needed, and inputs of [rows, columns, ...]."""


def can_hand_on_states(mixers: list[nn.Module], files: Collection[ModuleType], layer_types: set[str]) -> bool:
    """Return whether a model's mixers use the functions that this file knows. The guard shows if they use others."""
    if any(hasattr(mixer, CONVOLUTION) for mixer in mixers):  # In earlier releases each holds its own kernels.
        return False
    names = {name for file in files for name, value in vars(file).items() if value is not None}
    has_known_recurrence = not names.isdisjoint({*DELTA_RULES, MAMBA_2})
    return CONVOLUTION in names and (has_known_recurrence or "conv" in layer_types)


def padding_leaves_no_state(mixers: list[nn.Module]) -> bool:
    """A mixer sets its inputs to zero at the padding. Only a bias can make something of those."""
    parts = [part for mixer in mixers if has_convolution(mixer) for part in mixer.modules()]
    return not any(isinstance(getattr(part, "bias", None), Tensor) for part in parts)


class _Layout:
    """Places that each hold a token or zeros, and the place whose output each token takes."""

    def __init__(self, tokens: np.ndarray, places: np.ndarray, device: torch.device) -> None:
        empty = np.flatnonzero(tokens == ABSENT)
        self._tokens, self._empty, self._places = sent_to(device, np.maximum(tokens, 0), empty, places)

    def spread(self, folded: Tensor) -> Tensor:
        return pick(folded.squeeze(0), self._tokens).index_fill_(0, self._empty.to(folded.device), 0)

    def gather(self, outputs: Tensor) -> Tensor:
        return pick(outputs, self._places)[None]


class MixersOnRuns(MixerMask):
    def __init__(self, plan: ForestOnDevice, mixers: list[nn.Module], files: Collection[ModuleType]) -> None:
        super().__init__(plan, mixers)
        self._files = files
        self._convolution_layouts: dict[int, _Layout] = {}
        self._convolutions = 0

    def _mix(self, mixer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        stand_ins: dict[str, Callable[..., Any]] = dict.fromkeys(DELTA_RULES, self._delta_rule)
        stand_ins |= {CONVOLUTION: self._convolution, MAMBA_2: self._mamba_2, FUSED_MAMBA_2: _as_if_not_installed}
        convolutions_before = self._convolutions
        with ExitStack() as patches:
            for file, name in product(self._files, stand_ins):
                if name in vars(file):
                    patches.enter_context(wrapped(file, name, stand_ins[name]))
            output = self._call_on_rows(mixer, args, kwargs, inputs=None, mask=None)
        if self._convolutions == convolutions_before:  # A kernel from the hub can replace a whole mixer.
            raise RuntimeError(f"{type(mixer).__name__} does not run through transformers' `{CONVOLUTION}`")
        return output

    def _convolution(
        self, convolve: Callable[..., Tensor], states: Tensor, weight: Tensor, /, *args: Any, **options: Any
    ) -> Tensor:
        """The states are [1, channels, tokens]. A token's channels stay together in memory, as the kernel likes."""
        self._convolutions += 1
        reach = (weight.shape[-1] - 1) * options.get("dilation", 1)
        if reach not in self._convolution_layouts:
            self._convolution_layouts[reach] = _Layout(*with_earlier_tokens(self.plan.forest, reach), self.plan.device)
        layout = self._convolution_layouts[reach]
        output = convolve(layout.spread(states.mT)[None].mT, weight, *args, **options)
        return layout.gather(output.mT.squeeze(0)).mT

    def _delta_rule(
        self, rule: Scan, query: Tensor, key: Tensor, value: Tensor, /, *, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        def scan(initial: Tensor | None, needs_last: bool, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
            states = {"initial_state": initial, "output_final_state": needs_last}
            return rule(*inputs[:3], g=inputs[3], beta=inputs[4], **options | states)

        return self._scan(scan, [query, key, value, g, beta], _CHUNK_OF_A_DELTA_RULE), None

    def _mamba_2(
        self,
        chunk_scan: Callable[..., Any],
        values: Tensor,
        steps: Tensor,
        decay: Tensor,
        keys: Tensor,
        queries: Tensor,
        /,
        **options: Any,
    ) -> Tensor:
        """The time steps are made here and not by the kernel, so that they can be zero at the padding."""
        if (bias := options.pop("dt_bias", None)) is not None:
            steps = steps.float() + bias
        if options.pop("dt_softplus", False):
            steps = nn.functional.softplus(steps)
        steps = steps.clamp(*options.pop("dt_limit", (0, math.inf)))

        def scan(initial: Tensor | None, needs_last: bool, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
            states = {"initial_states": initial, "return_final_states": needs_last}
            outputs = chunk_scan(*inputs[:2], decay, *inputs[2:], **options | states)
            return outputs if needs_last else (outputs, None)

        return self._scan(scan, [values, steps, keys, queries], options["chunk_size"])

    @cached_property
    def _runs(self) -> tuple[list[Call], _Layout]:
        calls = plan_calls(self.plan.forest)
        tokens = np.concatenate([call.tokens.ravel() for call in calls])
        return calls, _Layout(tokens, np.argsort(tokens)[-self.plan.forest.size :], self.plan.device)

    def _scan(self, scan: Scan, inputs: list[Tensor], chunk: int) -> Tensor:
        """Run a recurrence along every branch. Inputs of zero must leave its state as it is."""
        calls, layout = self._runs
        # PyTorch's code keeps whole chunks for the backward pass. If many runs are short, it is better to run it again.
        kept = sum(len(call.runs) * chunk * math.ceil(call.tokens.shape[1] / chunk) for call in calls)
        if self.plan.is_tree and torch.is_grad_enabled() and kept > _MOST_KEPT_FOR_A_TOKEN * self.plan.forest.size:
            # The context says which kernels from the hub this model has, and ends with the mixer's call.
            scan = partial(checkpoint, partial(copy_context().run, scan), use_reentrant=False, preserve_rng_state=False)

        # One copy serves all calls. A copy for each would make a gradient of the whole row for each.
        parts = [layout.spread(each).split([call.tokens.size for call in calls]) for each in inputs]
        last_states: dict[int, Tensor] = {}
        outputs = []
        for call, *own in zip(calls, *parts, strict=True):
            rows = [each.unflatten(0, call.tokens.shape) for each in own]
            output, last = scan(_initial_states(call, last_states), call.has_children, *rows)
            outputs.append(output.flatten(0, 1))
            if last is not None:
                last_states.update(zip(call.runs, last.split(1), strict=True))
        return layout.gather(torch.cat(outputs))


def _initial_states(call: Call, last_states: dict[int, Tensor]) -> Tensor | None:
    known = [last_states[parent] for parent in call.parents if parent != ABSENT]
    if not known:
        return None
    if len(call.parents) == 1:
        return known[0]
    at_a_root = known[0].new_zeros(known[0].shape)
    return torch.cat([last_states.get(parent, at_a_root) for parent in call.parents])


def _as_if_not_installed(*args: Any, **kwargs: Any) -> None:
    """The mixer then takes the steps of its fused kernel one by one."""
