"""The texts of abridged rows as branches: each is the start of the text before it, and then its own.

They are joined at an anchor, which is a token at which the tokenizer starts anew. The ids of the parts are therefore
those of the whole.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowfeed.chat.compiler.plans import Written
from arrowfeed.chat.kernels import Column, occurrences
from arrowfeed.chat.turns import Splits, bounds_of
from arrowfeed.core.ragged import Ragged, Spans, common_lengths
from arrowfeed.rows.branches import Branches


class Stitched(NamedTuple):
    shared: np.ndarray
    """How many bytes each row takes from the one before it."""
    own: Ragged
    spans: Spans
    """What is trained of the own bytes."""
    failed: np.ndarray
    """Whether each row is of a conversation that could not be joined. Such a row has nothing shared."""


def stitched(splits: Splits, written: Written, trained: Spans, anchors: Sequence[str]) -> Stitched:
    """Join each row at the last anchor of its answer `since`, which an earlier row has written too."""
    data, rows = Ragged.from_strings(written.texts), np.flatnonzero(splits.since)
    parents = Branches(splits.since).parents[rows]
    found = _anchors_in(written.texts, anchors)

    def junctions(holders: np.ndarray) -> tuple[np.ndarray, Ragged]:
        """Return where the anchor is in each of these rows, and the bytes from there to the answer's end."""
        firsts = data.offsets[holders]
        stops = firsts + bounds_of(written, holders, splits.take(holders).places(splits.since[rows]))[1]
        starts = np.maximum(found[np.searchsorted(found, stops) - 1], firsts)
        return starts - firsts, data.gather(starts, stops)

    (starts, overlap), (in_parents, in_parent) = junctions(rows), junctions(parents)
    cuts = np.zeros(len(splits), np.int64)
    cuts[rows] = starts
    is_same = common_lengths(overlap, in_parent) == np.maximum(overlap.lengths, in_parent.lengths)
    is_joined = is_same & (starts > 0) & (in_parents > 0) & (in_parents >= cuts[parents])
    too_early = trained.rows[trained.starts < cuts[trained.rows]]
    failed = np.isin(splits.owners, splits.owners[np.append(rows[~is_joined], too_early)])
    cuts[failed] = 0
    kept = ~failed[rows]
    shared = along_paths(len(splits), rows[kept], parents[kept], (in_parents - cuts[parents])[kept])
    spans = replace(trained, starts=trained.starts - cuts[trained.rows], stops=trained.stops - cuts[trained.rows])
    return Stitched(shared, data.slice_rows(cuts, data.lengths), spans, failed)


def along_paths(size: int, rows: np.ndarray, parents: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return for each of `size` rows its parent's sum and its own step. A row that is not named has 0."""
    sums = [0] * size
    for row, parent, step in zip(rows.tolist(), parents.tolist(), steps.tolist(), strict=True):
        sums[row] = sums[parent] + step
    return np.array(sums, np.int64)


def _anchors_in(texts: pa.LargeStringArray, anchors: Sequence[str]) -> np.ndarray:
    """Return their places in the joined texts in order, after one that is before all."""
    column = Column.of(texts)
    return np.sort(np.concatenate([[-1], *(occurrences(column, anchor)[1] for anchor in anchors)]))
