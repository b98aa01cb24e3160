"""Shows, on the user's own model and device, that a folded pass gives what a plain one does.

Closeness alone would let a small leak pass in bf16. So the guard also turns one answer of a made-up batch into NaN.
However little of it reaches another row, that row becomes NaN too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arrowfeed.rows.folding import Fold, plan_fold
from arrowfeed.training.folding.decoder import Decoder

# These are shares of the norm of a row's hidden states. Rounding stays several times below each.
_TOLERANCE = 2e-4
_TOLERANCE_IN_LOW_PRECISION = 0.08

# The made-up batch has three answers to one prompt, and a row with padding on its left.
_PROMPT_TOKENS = 8
_FIRSTS = np.array([0, 0, 0, 5])
_STOPS = np.array([16, 24, 20, 22])
# When the batch is folded, clean rows lie before and after the poisoned one.
_POISONED_ROW, _CLEAN_ROWS = 1, [0, 2, 3]


def problem_with(decoder: Decoder, forward: Callable[..., Any], fold: Fold, ids: Tensor, mask: Tensor) -> str | None:
    """Return what is wrong with this model's folded passes, or None if they are right.

    It makes five passes without gradients, whatever they show, because sharded ranks must keep in step.
    """
    try:
        with torch.no_grad():
            plain = forward(input_ids=ids, attention_mask=mask, use_cache=False)
            errors = _errors(decoder.folded(forward, fold, ids, mask), plain, mask)
            errors_beside_nan = _errors_beside_nan(decoder, forward, ids[mask != 0])
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return f"the model cannot run a folded batch ({briefly(failure)})"
    finally:
        torch.clear_autocast_cache()  # Weights that were cast without gradients must not serve the real pass.
    if errors_beside_nan.isnan().any():
        return "one answer reaches another in a folded batch"
    largest = torch.cat([errors, errors_beside_nan]).max()
    if largest.isnan() or largest > _tolerance(decoder, ids.device):
        return f"a folded batch gives hidden states that differ by {float(largest):.2%}"
    return None


def briefly(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:200]}"


def _errors(folded: Any, plain: Any, mask: Tensor) -> Tensor:
    """Return each row's error, relative to its unfolded hidden states."""
    padding = (mask == 0).to(plain.last_hidden_state.device)[..., None]
    found = folded.last_hidden_state.float().masked_fill(padding, 0).flatten(1)
    expected = plain.last_hidden_state.float().masked_fill(padding, 0).flatten(1)
    return (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)


def _errors_beside_nan(decoder: Decoder, forward: Callable[..., Any], tokens: Tensor) -> Tensor:
    """Return the errors of the made-up batch's clean rows, with attention by segment and without."""
    rows, real = _made_up_batch(tokens)
    fold = plan_fold(rows, real)
    assert fold is not None
    poisoned = torch.from_numpy(fold.places[_POISONED_ROW, _PROMPT_TOKENS : _STOPS[_POISONED_ROW]])

    def poison(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, poisoned.to(embeddings.device), torch.nan)

    ids = torch.from_numpy(rows).to(tokens.device, torch.int64)
    mask = torch.from_numpy(real).to(tokens.device, torch.int64)
    plain = forward(input_ids=ids, attention_mask=mask, use_cache=False)
    with decoder.module.get_input_embeddings().register_forward_hook(poison):
        passes = [decoder.folded(forward, fold, ids, mask, by_segment) for by_segment in (False, True)]
    return torch.cat([_errors(folded, plain, mask)[_CLEAN_ROWS] for folded in passes])


def _made_up_batch(tokens: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids, which are taken from the real batch's tokens, and the attention mask."""
    columns = np.arange(_STOPS.max())
    real = (columns >= _FIRSTS[:, None]) & (columns < _STOPS[:, None])
    rows = np.resize(tokens[: real.size].cpu().numpy(), real.shape)
    rows[:, :_PROMPT_TOKENS] = rows[0, :_PROMPT_TOKENS]
    rows[:, _PROMPT_TOKENS] = [1, 2, 3, 4]  # The answers part here, and are folded in this order.
    return rows, real


def _tolerance(decoder: Decoder, device: torch.device) -> float:
    if torch.is_autocast_enabled(device.type):
        return _TOLERANCE_IN_LOW_PRECISION
    if device.type != "cpu" and torch.backends.cuda.matmul.allow_tf32:
        return _TOLERANCE_IN_LOW_PRECISION
    if any(weight.dtype != torch.float32 for weight in decoder.module.parameters()):
        return _TOLERANCE_IN_LOW_PRECISION
    return _TOLERANCE
