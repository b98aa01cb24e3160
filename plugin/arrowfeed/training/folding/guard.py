"""Shows, on the user's own model and device, that a folded pass gives what a plain one does.

Each layer is compared on a made-up batch, with its gradients, and on the longest rows of the real one. Closeness alone
would let a small leak pass in bf16. So the guard also turns one answer into NaN. However little of it reaches another
row, that row becomes NaN too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arrowfeed.core.compat import is_sharded_inside, uses_tf32
from arrowfeed.rows.folding import Fold, plan_fold
from arrowfeed.training.folding.attention import around_attention
from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.side_by_side import FINAL_STATES, GRADIENTS, SideBySide
from arrowfeed.training.folding.varlen import Attend

ADDS_A_LOSS = "a layer adds a loss of its own in the backward pass, which depends on the tokens of the whole batch"

# These are shares of the norm of a token's plain values. Rounding stays several times below each.
_TOLERANCE = 2e-4
_TOLERANCE_IN_LOW_PRECISION = 0.05
_WIDER_IN_LOW_PRECISION = {GRADIENTS: 0.25, FINAL_STATES: 0.5}

# The made-up batch has many short answers to one prompt, and a row with padding on its left.
_PROMPT_TOKENS, _ANSWERS, _LEFT_PADDING, _WIDTH = 32, 24, 5, 38
_POISONED_ROW = _ANSWERS // 2  # When the batch is folded, clean rows lie before and after it.


def problem_with(
    decoder: Decoder, forward: Callable[..., Any], fold: Fold, ids: Tensor, mask: Tensor, most_tokens: int | None
) -> str | None:
    """Return what is wrong with this model's folded passes, or None if they are right.

    It makes the same passes whatever they show, because sharded ranks must keep in step.
    """
    with_gradients = torch.is_grad_enabled()
    if with_gradients and any(map(is_sharded_inside, decoder.layers)):
        with_gradients = False  # A backward pass would set off the hooks that shard the weights.
        if decoder.has_foreign_layers():
            return "the gradients of a model with its own code cannot be checked when parts of a layer are sharded"

    made_up = _with_fold(*_made_up_batch(ids[mask != 0]))
    rows = _rows_to_check(fold, most_tokens)
    comparisons = [(made_up, with_gradients), (_with_fold(ids[rows], mask[rows]), False)]
    devices = [] if ids.is_cpu else [ids.device]
    try:
        with torch.no_grad(), decoder.noise.silenced(), torch.random.fork_rng(devices, device_type=ids.device.type):
            problems = [_leak(decoder, forward, *made_up)]
            for batch, checks_gradients in comparisons:
                compared = SideBySide(decoder, *batch, with_gradients=checks_gradients)
                compared.run(forward)
                problems.append(_difference(compared, _is_low_precision(decoder, ids.device)))
    finally:
        torch.clear_autocast_cache()  # Weights that were cast without gradients must not serve the real pass.
    return next(filter(None, problems), None)


def _difference(compared: SideBySide, is_low_precision: bool) -> str | None:
    if compared.adds_a_loss:
        return ADDS_A_LOSS
    for name, error in compared.errors.items():
        tolerance = _WIDER_IN_LOW_PRECISION.get(name, _TOLERANCE_IN_LOW_PRECISION) if is_low_precision else _TOLERANCE
        if error > tolerance:
            return f"a folded batch gives {name} that differ by {error:.2%}"
    return None


def _is_low_precision(decoder: Decoder, device: torch.device) -> bool:
    if decoder.precision(device) != torch.float32 or uses_tf32(device):
        return True
    return any(weight.dtype != torch.float32 for weight in decoder.module.parameters())


def _leak(decoder: Decoder, forward: Callable[..., Any], fold: Fold, ids: Tensor, mask: Tensor) -> str | None:
    is_poisoned = np.zeros(len(fold.sources), bool)
    is_poisoned[fold.places[_POISONED_ROW, _PROMPT_TOKENS:]] = True
    is_poisoned[fold.padding_token] = False

    def poison(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings.masked_fill(torch.from_numpy(is_poisoned)[:, None].to(embeddings.device), torch.nan)

    plan = decoder.plan(fold, ids.device)
    with (
        decoder.module.get_input_embeddings().register_forward_hook(poison),
        around_attention(plan, decoder.files, _attend_to_finite_values),
    ):
        states = decoder.run(forward, plan, ids, mask).last_hidden_state[0]
    is_reached = states.isnan().any(dim=-1).cpu().numpy()
    return "one answer reaches another in a folded batch" if (is_reached & ~is_poisoned)[:-1].any() else None


def _attend_to_finite_values(
    attend: Attend, module: Any, query: Tensor, key: Tensor, value: Tensor, /, *args: Any, **options: Any
) -> Any:
    """Give NaN to just those outputs that depend on a NaN value.

    A kernel may load values that it then multiplies by zero, and zero times NaN is NaN. So it runs with two different
    numbers in their place, and an output that depends on neither is the same to the last bit.
    """
    query, key = query.nan_to_num(), key.nan_to_num()
    huge = min(1e30, torch.finfo(value.dtype).max / 2)
    if torch.is_autocast_enabled(value.device.type):
        huge = min(huge, torch.finfo(torch.get_autocast_dtype(value.device.type)).max / 2)
    output, weights = attend(module, query, key, value.nan_to_num(0), *args, **options)
    other, _ = attend(module, query, key, value.nan_to_num(huge), *args, **options)
    return output.masked_fill(output != other, torch.nan), weights


def _made_up_batch(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ids, which are drawn from the real batch's tokens, and the attention mask."""
    answers = np.arange(_ANSWERS)
    firsts = np.append(np.zeros(_ANSWERS), _LEFT_PADDING)
    stops = np.append(_PROMPT_TOKENS + 2 + answers % 4, _WIDTH)
    real = (np.arange(_WIDTH) >= firsts[:, None]) & (np.arange(_WIDTH) < stops[:, None])
    rows = np.random.default_rng(0).choice(tokens.cpu().numpy(), real.shape)
    rows[:, :_PROMPT_TOKENS] = rows[0, :_PROMPT_TOKENS]
    rows[answers, _PROMPT_TOKENS] = answers + 1  # The answers part here, and are folded in this order.
    return torch.from_numpy(rows).to(tokens.device), torch.from_numpy(real).to(tokens.device, torch.int64)


def _rows_to_check(fold: Fold, most_tokens: int | None) -> list[int]:
    """Return the longest row, and a neighbour in sorted order, with which it is likely to share a start."""
    lengths = [stop - first for _, first, _, stop in fold.segments]
    longest = int(np.argmax(lengths))
    if most_tokens is not None and 2 * fold.places.shape[1] > most_tokens:
        return [fold.segments[longest].row]
    shares_with_earlier = fold.segments[longest].start > fold.segments[longest].first
    start = longest - 1 if shares_with_earlier else longest
    return [segment.row for segment in fold.segments[start : start + 2]]


def _with_fold(ids: Tensor, mask: Tensor) -> tuple[Fold, Tensor, Tensor]:
    fold = plan_fold(ids.cpu().numpy(), mask.cpu().numpy())
    assert fold is not None
    return fold, ids, mask
