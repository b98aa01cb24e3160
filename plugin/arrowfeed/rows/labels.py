"""Labels from token ids and masks."""

import numpy as np

from arrowfeed.base.ragged import Ragged
from arrowfeed.sources.tokenized import IGNORED


def labels_from(ids: np.ndarray, trained: np.ndarray) -> np.ndarray:
    return np.where(trained, ids, ids.dtype.type(IGNORED))


def after_prefix(rows: Ragged, prefix_lengths: np.ndarray) -> np.ndarray:
    """A flat mask that is false on the first `prefix_lengths[i]` values of row `i`."""
    runs = np.column_stack([prefix_lengths, rows.lengths - prefix_lengths]).ravel()
    return np.repeat(np.tile([False, True], len(rows)), runs)
