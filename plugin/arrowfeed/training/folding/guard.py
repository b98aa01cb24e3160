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

# Of the norm of a row's hidden states. Rounding stays several times below each.
_TOLERANCE, _TOLERANCE_IN_LOW_PRECISION = 2e-4, 0.08
# The made-up batch: three answers to one prompt, and a row with padding on its left.
_PROMPT, _FIRSTS, _STOPS = 8, (0, 0, 0, 5), (16, 24, 20, 22)


def problem_with(decoder: Decoder, forward: Callable[..., Any], fold: Fold, ids: Tensor, mask: Tensor) -> str | None:
    """Takes five passes without gradients, whatever they show, since sharded ranks must keep in step."""
    try:
        with torch.no_grad():
            plain = forward(input_ids=ids, attention_mask=mask, use_cache=False)
            error = _errors(decoder.folded(forward, fold, ids, mask), plain, mask).max()
            probe_errors = _errors_beside_nan(decoder, forward, ids[mask != 0])
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return f"the model cannot run a folded batch ({type(failure).__name__}: {str(failure)[:200]})"
    finally:
        torch.clear_autocast_cache()  # Weights that were cast without gradients must not serve the real pass.
    if probe_errors.isnan().any():
        return "one answer reaches another in a folded batch"
    if not (error := torch.maximum(error, probe_errors.max())) <= _tolerance(decoder, ids.device):
        return f"a folded batch gives hidden states that differ by {float(error):.2%}"
    return None


def _errors(folded: Any, plain: Any, mask: Tensor) -> Tensor:
    """For each row, relative to its plain hidden states."""
    padding = (mask == 0).to(plain.last_hidden_state.device)[..., None]
    folded, plain = (each.last_hidden_state.float().masked_fill(padding, 0).flatten(1) for each in (folded, plain))
    return (folded - plain).norm(dim=1) / plain.norm(dim=1).clamp(min=1e-12)


def _errors_beside_nan(decoder: Decoder, forward: Callable[..., Any], tokens: Tensor) -> Tensor:
    """Of the rows that lie before and after the poisoned one when folded, with attention by segment and without."""
    columns = np.arange(max(_STOPS))
    real = (columns >= np.array(_FIRSTS)[:, None]) & (columns < np.array(_STOPS)[:, None])
    rows = np.resize(tokens[: real.size].cpu().numpy(), real.shape)
    rows[:, :_PROMPT], rows[:, _PROMPT] = rows[0, :_PROMPT], (1, 2, 3, 4)
    fold = plan_fold(rows, real)
    assert fold is not None
    poisoned = torch.from_numpy(fold.places[1, _PROMPT : _STOPS[1]])

    def poison(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, poisoned.to(embeddings.device), torch.nan)

    ids, mask = (torch.from_numpy(array).to(tokens.device, torch.int64) for array in (rows, real))
    plain = forward(input_ids=ids, attention_mask=mask, use_cache=False)
    with decoder.module.get_input_embeddings().register_forward_hook(poison):
        passes = [decoder.folded(forward, fold, ids, mask, by_segment) for by_segment in (False, True)]
    return torch.cat([_errors(folded, plain, mask)[[0, 2, 3]] for folded in passes])


def _tolerance(decoder: Decoder, device: torch.device) -> float:
    is_reduced = torch.is_autocast_enabled(device.type) or (
        device.type != "cpu" and torch.backends.cuda.matmul.allow_tf32
    )
    is_float32 = all(weight.dtype == torch.float32 for weight in decoder.module.parameters())
    return _TOLERANCE if is_float32 and not is_reduced else _TOLERANCE_IN_LOW_PRECISION
