"""A padded batch as its distinct prefix tokens: the nodes of a trie, found by sorting the rows.

In sorted order a row shares its longest prefix with the row before it, so each row adds one run of new tokens, its
segment. Only tokens in the same column are shared, which keeps every position and every mask as it was.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Segment(NamedTuple):
    """Columns `first` up to `stop` of the row hold its tokens, and those from `start` on are new."""

    row: int
    first: int
    start: int
    stop: int


@dataclass(frozen=True)
class Fold:
    segments: list[Segment]
    sources: np.ndarray
    """For each folded token, its place in the flattened batch.

    One more token stands for all padding. It has the last column, so that a rotary embedding which adapts to the
    length sees the batch's own.
    """
    places: np.ndarray
    """For each token of the batch, its place among the folded ones."""

    @property
    def share(self) -> float:
        return len(self.sources) / self.places.size


def plan_fold(ids: np.ndarray, mask: np.ndarray) -> Fold | None:
    """None if a row has padding between its tokens, or the batch has no token."""
    real, width = mask != 0, ids.shape[1]
    firsts, counts = real.argmax(axis=1), real.sum(axis=1)
    if not counts.any() or (width - real[:, ::-1].argmax(axis=1) - firsts != counts)[counts > 0].any():
        return None
    rows = np.where(real, ids, -1)
    places, segments, made, before = np.full(ids.shape, -1), [], 0, None
    for row in sorted(np.flatnonzero(counts).tolist(), key=lambda row: rows[row].tobytes()):
        first = start = int(firsts[row])
        stop = first + int(counts[row])
        if before is not None:
            start = max(first, int(np.append(rows[row, :stop] != rows[before, :stop], True).argmax()))
            places[row, first:start] = places[before, first:start]
        places[row, start:stop] = np.arange(made, made := made + stop - start)
        segments += [Segment(row, first, start, stop)] * (stop > start)
        before = row
    places[~real] = made
    sources = [np.arange(start, stop) + row * width for row, _, start, stop in segments]
    return Fold(segments, np.concatenate([*sources, [width - 1]]), places)
