"""Which rows are held out for evaluation.

Each row draws a number, which is a hash of its gist and the seed. A share holds out the rows whose numbers lie in that
share of the range, so a row's side depends on no other row. That gives only about the share, which is too rough where
it means a handful of rows. There, and where a number of rows is asked for, the rows with the lowest numbers are taken.
What is held out is a set of numbers, so equal rows fall on one side even if they are in different sources.
"""

import math
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from arrowfeed.core.errors import DataError

FEW_ROWS = 10
"""A share that comes to no more rows than this is counted out exactly."""

# Written out, since a row's number must be the same under every release of numpy.
_MULTIPLIERS = (0xD6E8FEB86659FD93, 0xA0761D6478BD642F)


def draws_of(gists: np.ndarray, seed: int) -> np.ndarray:
    draws = gists ^ np.uint64(xxh3_64_intdigest(str(seed).encode()))
    for multiplier in _MULTIPLIERS:
        draws = (draws ^ (draws >> 32)) * np.uint64(multiplier)
    return draws ^ (draws >> 32)


def cut_for(size: float) -> np.uint64:
    """A share holds out the draws below this. A number of rows has no such bound."""
    return np.uint64(int(size * 2**64) if size < 1 else 0)


def held_out_draws(sources: Sequence[np.ndarray], size: float) -> np.ndarray:
    """Return the draws that are held out, given those of each source's rows. Each source gives one and keeps one."""
    rows = np.array([len(draws) for draws in sources])
    if size >= rows.sum() > 0 or rows.max() == 1:
        raise DataError(f"test_split_size={size:g} would hold out all {rows.sum():,} usable rows. Lower it.")
    quotas, held = _quotas(rows, int(size)), []
    for draws, quota in zip(sources, quotas, strict=True):
        distinct, repeats = np.unique(draws, return_counts=True)
        if size >= 1:
            count = int(np.searchsorted(np.cumsum(repeats), quota)) + 1
        elif (count := math.ceil(round(len(distinct) * size, 6))) > FEW_ROWS:
            count = int(np.searchsorted(distinct, cut_for(size)))
        held.append(distinct[: min(max(1, count), len(distinct) - 1)])
    if rows.sum() and not any(map(len, held)):
        raise DataError(
            f"test_split_size={size:g} cannot hold out any of the {rows.sum():,} usable rows, because the rows of each "
            "source all say the same, and equal rows stay on one side. Leave it out, or give an eval_dataset."
        )
    return np.unique(np.concatenate(held))


def _quotas(rows: np.ndarray, total: int) -> np.ndarray:
    """Divide a number of rows between sources of these sizes, with at least one for each."""
    ends = np.round(np.cumsum(rows) / max(1, rows.sum()) * max(0, total - np.count_nonzero(rows)))
    return np.diff(ends, prepend=0).astype(np.int64) + (rows > 0)
