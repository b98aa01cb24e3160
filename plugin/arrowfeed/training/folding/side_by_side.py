"""Runs each layer of a decoder plain and folded on the same input, and keeps the largest differences.

Rounding grows from layer to layer. In a mixture of experts it also sends tokens to other experts, so in bf16 two right
passes can end further apart than a wrong one would. Here the folded pass always goes on from the plain result, after
attention, after a mixer and after each layer. Each comparison therefore sees the rounding of one step only.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from arrowfeed.core.compat import replaced, wrapped
from arrowfeed.rows.folding import Fold
from arrowfeed.training.folding.attention import around_attention
from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.mixers import MixerMask, around_mixers
from arrowfeed.training.folding.on_device import FoldOnDevice
from arrowfeed.training.folding.varlen import Attend

QUERIES_AND_KEYS, ATTENTION_OUTPUTS, STATES = "queries and keys", "attention outputs", "hidden states"
GRADIENTS, FINAL_STATES = "gradients", "final hidden states"
MIXER_OUTPUTS, AFTER_PADDING = "outputs of recurrent or convolution layers", "states after padding"
_LEAST_IN_A_GROUP, _MOST_RUNS = 24, 16
_FLOOR_IN_A_RECURRENCE = 0.1


class SideBySide:
    """One batch's comparison. It makes two passes of the decoder, and holds the states of one layer at a time."""

    def __init__(
        self, decoder: Decoder, plan: FoldOnDevice, ids: Tensor, mask: Tensor, *, with_gradients: bool
    ) -> None:
        self._decoder, self._ids, self._mask, self._with_gradients = decoder, ids, mask, with_gradients
        self._plan = plan
        self._groups = _groups_of(plan.fold)
        self._plain_arguments: deque[tuple[tuple, dict[str, Any]]] = deque()
        self._plain_states: Any = None
        self._plain_attention: deque[list[Tensor]] = deque()
        self._plain_mixed: dict[nn.Module, deque[Any]] = defaultdict(deque)
        self._is_in_plain_layer = self._has_begun = self._has_mixed = False
        self.errors: dict[str, float] = defaultdict(float)
        """For each thing compared, the largest error relative to the plain value."""
        self.adds_a_loss = False
        """Whether a layer gives a gradient when its output gets none."""

    def run(self, forward: Callable[..., Any]) -> None:
        with self._in_place_of_layers(self._keep_arguments):
            plain = forward(input_ids=self._ids, attention_mask=self._mask, use_cache=False).last_hidden_state
        with (
            self._in_place_of_layers(self._layer),
            around_attention(self._plan, self._decoder.files, self._attention),
            around_mixers(self._mixer),
        ):
            folded = self._decoder.run(forward, self._plan, self._ids, self._mask).last_hidden_state
        self._compare(FINAL_STATES, folded[0], self._plan.gather(plain))

    @contextmanager
    def _in_place_of_layers(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        """A layer's `forward` runs inside FSDP's hooks, so its weights are whole, and FSDP sees no backward pass."""
        with ExitStack() as patches:
            for layer in dict.fromkeys(self._decoder.layers):
                patches.enter_context(wrapped(layer, "forward", partial(wrapper, layer)))
                if getattr(layer, "gradient_checkpointing", False):
                    patches.enter_context(replaced(layer, "gradient_checkpointing", False))
            yield

    def _keep_arguments(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        states, *args_left = args or [kwargs.pop("hidden_states")]
        if self._plain_states is None:
            self._plain_states = states.clone()
        self._plain_arguments.append((tuple(args_left), kwargs))
        if not self._with_gradients:
            return forward(states, *args_left, **kwargs)
        with self._keeping_a_graph():
            states = states.detach().requires_grad_()
            outputs = forward(states.clone(), *args_left, **kwargs)
        self._look_for_a_loss(layer, states, _states_in(outputs))
        return outputs

    @contextmanager
    def _keeping_a_graph(self) -> Iterator[None]:
        """Each graph gets one backward pass, since Liger's kernels and compiled ones use up what they have saved."""
        torch.clear_autocast_cache()  # A weight that was cast without gradients would get none.
        # TRL's activation offloading expects a single backward pass through all that it is handed.
        with torch.set_grad_enabled(self._with_gradients), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            yield

    def _look_for_a_loss(self, layer: nn.Module, states: Tensor, output: Tensor) -> None:
        weights = [weight for weight in layer.parameters() if weight.requires_grad]
        with _backward_pass_of(layer, states.device):
            gradients = torch.autograd.grad(output, [states, *weights], torch.zeros_like(output), allow_unused=True)
        self.adds_a_loss |= any(bool((each.abs() > 0).any()) for each in gradients if each is not None)

    def _layer(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given, *args_left = args or [kwargs.pop("hidden_states")]
        axis = _axis_of_rows(given, len(self._plan.sources))
        if not self._has_begun:
            self._compare(STATES, given.squeeze(axis), self._plan.gather(self._plain_states, axis), axis)
            self._has_begun = True

        with self._keeping_a_graph():
            states = given.detach().requires_grad_(self._with_gradients)
            plain = self._plain_layer(forward, states, axis)
            outputs = forward(states.clone(), *args_left, **kwargs)
            folded = _states_in(outputs).squeeze(axis)
        self._compare(STATES, folded, plain, axis)
        if self._with_gradients:
            self._compare_gradients(layer, states, folded, plain, axis)
        next_states = plain.detach().unsqueeze(axis)
        return next_states if isinstance(outputs, Tensor) else (next_states, *outputs[1:])

    def _plain_layer(self, forward: Callable[..., Any], states: Tensor, axis: int) -> Tensor:
        """Run the layer on the padded batch, and return its output for the folded tokens."""
        padded = self._plan.spread(states.squeeze(axis), axis)
        if self._plain_states.shape == padded.shape:  # A layer may depend on what a plain pass leaves at the padding.
            is_real = (self._mask != 0).view(*self._mask.shape, *[1] * (padded.ndim - axis - 2))
            padded = padded.where(is_real.to(padded.device), self._plain_states.to(padded))
        args, kwargs = self._plain_arguments.popleft()
        self._is_in_plain_layer = True
        self._plain_mixed.clear()
        self._has_mixed = False
        with ExitStack() as hooks:
            for mixer in self._decoder.mixers:
                hooks.enter_context(mixer.register_forward_hook(self._keep_mixed))
            output = _states_in(forward(padded, *args, **kwargs))
        self._is_in_plain_layer = False
        self._plain_states = output.detach()
        return self._plan.gather(output, axis)

    def _attention(self, attend: Attend, module: Any, query: Tensor, key: Tensor, /, *args: Any, **options: Any) -> Any:
        """Queries and keys show a wrong position, even where the weights make little of it."""
        output, weights = attend(module, query, key, *args, **options)
        seen = [states.detach() for states in (query.transpose(1, 2), key.transpose(1, 2), output)]
        if self._is_in_plain_layer:
            self._plain_attention.append([self._plan.gather(states) for states in seen])
            return output, weights
        plain = self._plain_attention.popleft()
        for name, found, expected in zip([QUERIES_AND_KEYS] * 2 + [ATTENTION_OUTPUTS], seen, plain, strict=True):
            self._compare(name, found[0], expected)
        # This has the plain call's value, and the folded call's gradient.
        return plain[-1][None] + (output - output.detach()), weights

    def _keep_mixed(self, mixer: nn.Module, inputs: Any, output: Any) -> None:
        self._plain_mixed[mixer].append(output)

    def _mixer(self, mix: Callable[..., Any], mask: MixerMask, mixer: nn.Module, /, *arguments: Any) -> Any:
        """Padding reaches only the first few tokens after it, so those have a comparison of their own."""
        self._has_mixed = True
        output = mix(mask, mixer, *arguments)
        if not self._plan.is_tree:
            with torch.no_grad():
                one, other = (states.float() for states in mask.after_two_paddings(mixer, *arguments))
            error = float((one - other).norm() / other.norm().clamp(min=1e-20))
            self.errors[AFTER_PADDING] = max(self.errors[AFTER_PADDING], error)
        return self._with_the_plain_value(output, self._plain_mixed[mixer].popleft())

    def _with_the_plain_value(self, folded: Any, padded: Any) -> Any:
        if isinstance(folded, tuple):
            return tuple(map(self._with_the_plain_value, folded, padded))
        if folded is None:
            return None
        plain = self._plan.gather(padded.detach())
        self._compare(MIXER_OUTPUTS, folded[0], plain)
        return plain[None] + (folded - folded.detach())

    def _compare_gradients(self, layer: nn.Module, states: Tensor, folded: Tensor, plain: Tensor, axis: int) -> None:
        direction = torch.randn(folded.shape, generator=torch.Generator().manual_seed(0)).to(folded)
        # The first run of tokens then gets a gradient only from the rows that share it, and a missing one shows.
        silent = np.append(self._groups[0], self._plan.fold.padding_token)
        direction.index_fill_(axis, torch.from_numpy(silent).to(folded.device), 0)
        with _backward_pass_of(layer, states.device):
            [found], [expected] = (torch.autograd.grad(output, states, direction.clone()) for output in (folded, plain))
        # A recurrence forgets. What it sends back to early tokens can be less than the rounding of later ones.
        floor = _FLOOR_IN_A_RECURRENCE if self._has_mixed else 0
        self._compare(GRADIENTS, found.squeeze(axis), expected.squeeze(axis), axis, floor)

    def _compare(self, name: str, found: Tensor, expected: Tensor, axis: int = 0, floor: float = 0) -> None:
        """A fault shows in most tokens of some group. A single token can meet a tie between two experts.

        An error is relative to the token's own norm, or to `floor` times the median norm if that is more.
        """
        found, expected = (each.detach().movedim(axis, 0).flatten(1).float() for each in (found, expected))
        norms = expected.norm(dim=1)
        errors = ((found - expected).norm(dim=1) / norms.clamp(min=floor * norms.median() + 1e-20)).cpu().numpy()
        worst = np.max([np.median(errors[group]) for group in self._groups])
        self.errors[name] = max(self.errors[name], np.inf if np.isnan(worst) else float(worst))


def _groups_of(fold: Fold) -> list[np.ndarray]:
    """Return runs of folded tokens, and the first tokens of all segments, whose neighbours are from other rows."""
    tokens = np.arange(fold.padding_token)
    groups = np.array_split(tokens, np.clip(len(tokens) // _LEAST_IN_A_GROUP, 1, _MOST_RUNS))
    if len(fold.segments) >= _LEAST_IN_A_GROUP:
        groups.append(np.array([fold.places[row, start] for row, _, start, _ in fold.segments]))
    return groups


def _axis_of_rows(folded: Tensor, tokens: int) -> int:
    """Gemma 3n keeps several copies of its states, on an axis before the rows."""
    return next(axis for axis in range(folded.ndim) if folded.shape[axis : axis + 2] == (1, tokens))


def _states_in(outputs: Any) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs[0]


@contextmanager
def _backward_pass_of(layer: nn.Module, device: torch.device) -> Iterator[None]:
    """Set the weights' gradients aside. A tiled kernel adds to them by itself, even under `torch.autograd.grad`."""
    kept = [(weight, weight.grad) for weight in layer.parameters() if weight.requires_grad and weight.is_leaf]
    for weight, _ in kept:
        weight.grad = None
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for weight, gradient in kept:
            weight.grad = gradient
