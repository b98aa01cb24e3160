"""Which rows are held out for evaluation.

Each row draws a number, which is a hash of its opening and the seed. A share holds out the rows whose numbers lie in
that share of the range, whatever the other rows draw. That gives only about the share, which is too rough where it
means a handful of rows. There, and where a number of rows is asked for, the rows with the lowest numbers are taken.
What is held out is a set of numbers, so equal rows fall on one side even if they are in different sources.

A chat's opening runs to its first answer, so all rows that log one conversation have the same. Nothing in a row tells
such an opening from a fixed greeting or from worked examples, with which a whole source may begin. An opening that
many different conversations share therefore runs on to the next answer.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.ragged import Ragged

FEW_ROWS = 10
"""A share that comes to no more rows than this is counted out exactly."""
MANY_CONVERSATIONS = 16

# Written out, since a row's number must be the same under every release of numpy.
_MULTIPLIERS = (0xD6E8FEB86659FD93, 0xA0761D6478BD642F)


@dataclass(frozen=True, kw_only=True)
class Split:
    seed: int
    common: np.ndarray
    """The openings that many conversations share, in ascending order."""
    held: np.ndarray
    """The draws of the evaluation rows of all sources, in ascending order."""
    cut: int = 0
    """The draws below this are held out too."""

    def holds_out(self, openings: Ragged) -> np.ndarray:
        draws = draws_of(openings, self.common, self.seed)
        return (draws < np.uint64(self.cut)) | _is_among(draws, self.held)


def split_of(sources: Mapping[str, Ragged], size: float, seed: int) -> Split:
    """Decide what is held out, given the openings of each source's rows. Each source gives one row and keeps one."""
    rows = np.array([len(openings) for openings in sources.values()])
    if size >= rows.sum() > 0 or rows.max() == 1:
        raise DataError(f"test_split_size={size:g} would hold out all {rows.sum():,} usable rows. Lower it.")
    common = np.unique(np.concatenate([_common_openings(openings) for openings in sources.values()]))
    draws = [draws_of(openings, common, seed) for openings in sources.values()]
    wanted = rows * size if size < 1 else _quotas(rows, int(size))
    held = np.unique(np.concatenate([_lowest(own, size, quota) for own, quota in zip(draws, wanted, strict=True)]))
    # The other kind of search overflows on 64-bit hashes in numpy 2.0.
    counts = [int(np.isin(own, held, kind="sort").sum()) for own in draws]
    if rows.sum() and not sum(counts):
        raise DataError(
            f"test_split_size={size:g} cannot hold out any of the {rows.sum():,} usable rows, because the rows of each "
            "source all say the same or log one conversation, and such rows stay on one side. Leave it out, or give "
            "an eval_dataset."
        )
    if sum(counts) == rows.sum() > 0:
        raise DataError(f"test_split_size={size:g} would hold out all usable rows. Lower it.")
    for alias, total, count, quota in zip(sources, rows, counts, wanted, strict=True):
        _review(alias, total, count, quota)
    return Split(seed=seed, common=common, held=held)


def draws_of(openings: Ragged, common: np.ndarray, seed: int) -> np.ndarray:
    """Each row draws by its first opening that is not common, or else by its last."""
    is_own = ~_is_among(openings.values, common)
    is_own[openings.offsets[1:] - 1] = True
    own = np.flatnonzero(is_own)
    draws = openings.values[own[np.searchsorted(own, openings.offsets[:-1])]]
    draws = draws ^ np.uint64(xxh3_64_intdigest(str(seed).encode()))
    for multiplier in _MULTIPLIERS:
        draws = (draws ^ (draws >> 32)) * np.uint64(multiplier)
    return draws ^ (draws >> 32)


def cut_for(size: float) -> int:
    """A share holds out the draws below this. A number of rows has no such bound."""
    return int(size * 2**64) if size < 1 else 0


def _common_openings(openings: Ragged) -> np.ndarray:
    """Return those that many of a source's conversations share, or all of a few.

    A row that another row repeats or continues is no conversation of its own.
    """
    lasts = openings.offsets[1:] - 1
    if not len(continued := np.delete(openings.values, lasts)):
        return continued
    wholes, rows = np.unique(openings.values[lasts], return_index=True)
    conversations = openings.take(rows[~np.isin(wholes, continued, kind="sort")])
    distinct, counts = np.unique(conversations.values, return_counts=True)
    return distinct[counts >= np.clip(len(conversations), 2, MANY_CONVERSATIONS)]


def _lowest(draws: np.ndarray, size: float, quota: float) -> np.ndarray:
    """Return the draws that one source holds out. `quota` is its part of a number of rows."""
    distinct, repeats = np.unique(draws, return_counts=True)
    if size >= 1:
        count = int(np.searchsorted(np.cumsum(repeats), quota)) + 1
    elif (count := math.ceil(round(len(distinct) * size, 6))) > FEW_ROWS:
        count = int(np.searchsorted(distinct, np.uint64(cut_for(size))))
    return distinct[: min(max(1, count), len(distinct) - 1)]


def _review(alias: str, rows: int, held: int, wanted: float) -> None:
    """Warn of a count that is off by over a quarter, and by more than chance and rounding explain."""
    if rows and not held:
        warn(f"The source {alias!r} has only one distinct row, which is trained on, so it gets no evaluation set.")
    elif abs(held - wanted) > max(wanted / 4, 4 * math.sqrt(wanted) + 1):
        warn(
            f"test_split_size holds out {held:,} of {rows:,} rows of {alias!r}, where about {max(1, wanted):,.0f} were "
            "asked for. Equal rows stay on one side, and so do those of one conversation or one task. Remove the "
            "copies with `dedup`, or give an eval_dataset."
        )


def _is_among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """Unlike `np.isin`, it does not sort all the known values again for each batch of a stream."""
    return np.searchsorted(ascending, values, side="right") > np.searchsorted(ascending, values)


def _quotas(rows: np.ndarray, total: int) -> np.ndarray:
    """Divide a number of rows between sources of these sizes, with at least one for each."""
    ends = np.round(np.cumsum(rows) / max(1, rows.sum()) * max(0, total - np.count_nonzero(rows)))
    return np.diff(ends, prepend=0).astype(np.int64) + (rows > 0)
