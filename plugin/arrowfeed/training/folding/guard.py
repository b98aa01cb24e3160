"""Shows, on the user's own model and device, that a folded pass gives what a plain one does.

Each layer is compared on a made-up batch, with its gradients, and on the longest rows of the real one. Closeness alone
would let a small leak pass in bf16. So the guard also turns one answer into NaN. However little of it reaches another
row, that row becomes NaN too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arrowfeed.core.compat import is_sharded_inside, uses_tf32
from arrowfeed.rows.folding import Fold, plan_fold
from arrowfeed.rows.forest import Forest
from arrowfeed.training.folding.attention import around_attention
from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.on_device import FoldOnDevice
from arrowfeed.training.folding.side_by_side import ATTENTION_OUTPUTS, FINAL_STATES, GRADIENTS, SideBySide
from arrowfeed.training.folding.varlen import Attend, lean_sdpa

ADDS_A_LOSS = "a layer adds a loss of its own in the backward pass, which depends on the tokens of the whole batch"

# These are shares of the norm of a token's plain values. Rounding stays several times below each.
_TOLERANCE = 2e-4
_TOLERANCE_IN_LOW_PRECISION = 0.05
_WIDER_IN_LOW_PRECISION = {ATTENTION_OUTPUTS: 0.1, GRADIENTS: 0.25, FINAL_STATES: 0.5}

# The made-up batch has many short answers to one prompt, and a row with padding on its left.
_PROMPT_TOKENS, _ANSWERS, _LEFT_PADDING, _WIDTH = 32, 24, 5, 38
_POISONED_ROW = _ANSWERS // 2  # When the batch is folded, clean rows lie before and after it.


def problem_with(
    decoder: Decoder, forward: Callable[..., Any], ids: Tensor, mask: Tensor, *, as_tree: bool
) -> str | None:
    """Return what is wrong with this model's folded passes, or None if they are right.

    `ids` and `mask` are a real row or two. It makes the same passes whatever they show, because sharded ranks must
    keep in step.
    """
    with_gradients = torch.is_grad_enabled()
    if with_gradients and any(map(is_sharded_inside, decoder.layers)):
        with_gradients = False  # A backward pass would set off the hooks that shard the weights.
        if decoder.has_foreign_layers():
            return "the gradients of a model with its own code cannot be checked when parts of a layer are sharded"

    made_up = _made_up_batch(ids[mask != 0], left_padding=0 if as_tree else _LEFT_PADDING)
    plan = partial(_plan_of, decoder, as_tree)
    devices = [] if ids.is_cpu else [ids.device]
    try:
        with (
            torch.no_grad(),
            decoder.noise.silenced(),
            torch.random.fork_rng(devices, device_type=ids.device.type),
            lean_sdpa(ids.device),
        ):
            problems = [_leak(decoder, forward, plan(*made_up), *made_up)]
            for batch, checks_gradients in [(made_up, with_gradients), ((ids, mask), False)]:
                compared = SideBySide(decoder, plan(*batch), *batch, with_gradients=checks_gradients)
                compared.run(forward)
                problems.append(_difference(compared, _is_low_precision(decoder, ids.device)))
    finally:
        torch.clear_autocast_cache()  # Weights that were cast without gradients must not serve the real pass.
    return next(filter(None, problems), None)


def problem_with_trees(decoder: Decoder, device: torch.device) -> str | None:
    """Run the check on made-up tokens, before there is any data. The model must be whole, and on its device."""
    ids = torch.arange(1, _WIDTH, device=device)[None]
    try:
        return problem_with(decoder, decoder.module.forward, ids, torch.ones_like(ids), as_tree=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"the model cannot run a tree ({briefly(error)})"


def briefly(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:200]}"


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


def _leak(decoder: Decoder, forward: Callable[..., Any], plan: FoldOnDevice, ids: Tensor, mask: Tensor) -> str | None:
    fold = plan.fold
    is_poisoned = np.zeros(len(fold.sources), bool)
    is_poisoned[fold.places[_POISONED_ROW, _PROMPT_TOKENS:]] = True
    is_poisoned[fold.padding_token] = False

    def poison(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings.masked_fill(torch.from_numpy(is_poisoned)[:, None].to(embeddings.device), torch.nan)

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


def _made_up_batch(tokens: Tensor, left_padding: int) -> tuple[Tensor, Tensor]:
    """Return the ids, which are drawn from the real batch's tokens, and the attention mask."""
    answers = np.arange(_ANSWERS)
    firsts = np.append(np.zeros(_ANSWERS), left_padding)
    stops = np.append(_PROMPT_TOKENS + 2 + answers % 4, _WIDTH)
    real = (np.arange(_WIDTH) >= firsts[:, None]) & (np.arange(_WIDTH) < stops[:, None])
    rows = np.random.default_rng(0).choice(tokens.cpu().numpy(), real.shape)
    rows[:, :_PROMPT_TOKENS] = rows[0, :_PROMPT_TOKENS]
    rows[-1, 0] += 1 if rows[0, 0] == 0 else -1  # The last row shares nothing.
    rows[answers, _PROMPT_TOKENS] = answers + 1  # The answers part here, and are folded in this order.
    return torch.from_numpy(rows).to(tokens.device), torch.from_numpy(real).to(tokens.device, torch.int64)


def rows_of_a_batch(fold: Fold, ids: Tensor, mask: Tensor, most_tokens: int | None) -> tuple[Tensor, Tensor]:
    """Return the ids and the mask of the rows to check."""
    branches = _longest_two(fold.forest.starts[:-1], fold.forest.depths[:-1])
    fits = most_tokens is None or 2 * ids.shape[1] <= most_tokens
    rows = [fold.segments[branch].row for branch in branches[: 2 if fits else 1]]
    return ids[rows], mask[rows]


def rows_of_a_tree(forest: Forest, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ids and the mask of the branches to check. Together they are no larger than the tree."""
    fits = 2 * forest.depths.max() <= forest.size
    branches = _longest_two(forest.starts, forest.depths)[: 2 if fits else 1]
    paths = [path for branch, path in enumerate(forest.paths()) if branch in branches]
    # The shorter one goes on with its first tokens. Padding would need a mask as large as the square of the rows.
    rows = ids[0, torch.from_numpy(np.stack([np.resize(path, forest.depths.max()) for path in paths]))]
    return rows, torch.ones_like(rows)


def _longest_two(starts: np.ndarray, depths: np.ndarray) -> list[int]:
    """Return the longest branch, and if there is one, a neighbour with which it is likely to share a start."""
    longest = int(depths.argmax())
    neighbour = longest - 1 if starts[longest] else longest + 1
    return [longest, neighbour] if neighbour < len(depths) else [longest]


def _plan_of(decoder: Decoder, as_tree: bool, ids: Tensor, mask: Tensor) -> FoldOnDevice:
    fold = plan_fold(ids.cpu().numpy(), mask.cpu().numpy())
    assert fold is not None
    return decoder.plan(fold, ids.device, as_tree=as_tree)
