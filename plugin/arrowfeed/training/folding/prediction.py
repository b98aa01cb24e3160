"""What folding will save, worked out before there is a model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from arrowfeed.rows.folding import plan_fold

_PREDICTED_BATCHES = 100


def predicted_share(dataset: Any, collate: Callable[..., dict[str, Any]], size: int, *, shuffles: bool) -> float:
    """Return the share of the padded batches' tokens that would be computed, from a sample of batches."""
    if "seq_lengths" in dataset.column_names:  # Packed rows are not folded.
        return 1.0
    order = np.random.default_rng(0).permutation(len(dataset)) if shuffles else np.arange(len(dataset))
    starts = np.random.default_rng(0).permutation(np.arange(0, len(dataset), size))[:_PREDICTED_BATCHES]
    computed = padded = 0
    for start in starts:
        batch = collate(dataset.select(order[start : start + size], keep_in_memory=True).to_list())
        for prefix in ("", "KL_"):  # KTO makes a second pass for its KL term.
            if (ids := batch.get(f"{prefix}input_ids")) is None:
                continue
            fold = plan_fold(ids.numpy(), batch[f"{prefix}attention_mask"].numpy())
            computed += len(fold.sources) if fold and fold.saves_enough else ids.numel()
            padded += ids.numel()
    return computed / padded
