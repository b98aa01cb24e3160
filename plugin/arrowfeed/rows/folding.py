"""A padded batch as its distinct prefix tokens: the nodes of a trie in depth-first order, found by sorting the rows.

In sorted order a row shares its longest prefix with the row before it, so each row adds one run of new tokens, its
segment. Only tokens in the same column are shared, which keeps every position and every mask as it was.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from arrowfeed.rows.forest import Forest, common_length

# A batch that would keep more than this share of its tokens runs as it is.
_MOST_SHARE = 0.9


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
    def padding_token(self) -> int:
        return len(self.sources) - 1

    @property
    def saves_enough(self) -> bool:
        return len(self.sources) / self.places.size <= _MOST_SHARE

    @cached_property
    def forest(self) -> Forest:
        """Return the segments as branches. The padding token is one more, which sees only itself."""
        _, firsts, starts, stops = np.array(self.segments).T
        return Forest(np.append(starts - firsts, 0), np.append(stops - starts, 1))

    def padded_on_the_right(self) -> "Fold":
        """Return the plan for the same rows when each is moved to the first column."""
        width = self.places.shape[1]
        shifts = (self.places != self.padding_token).argmax(axis=1)
        places = np.take_along_axis(self.places, (np.arange(width) + shifts[:, None]) % width, axis=1)
        segments = [Segment(row, 0, start - first, stop - first) for row, first, start, stop in self.segments]
        return Fold(segments, _sources(segments, width), places)


def plan_fold(ids: np.ndarray, mask: np.ndarray, *, shares: bool = True) -> Fold | None:
    """Return the plan for a batch, or None if it has no token, or a row has padding between its tokens.

    Without `shares`, the plan only leaves out the padding.
    """
    real, width = mask != 0, ids.shape[1]
    counts = real.sum(axis=1)
    firsts = real.argmax(axis=1)
    stops = width - real[:, ::-1].argmax(axis=1)
    filled = np.flatnonzero(counts)
    if len(filled) == 0 or (stops - firsts != counts)[filled].any():
        return None

    rows = np.where(real, ids, -1)
    places = np.full(ids.shape, -1)
    segments, folded_tokens, previous = [], 0, None
    for row in sorted(filled.tolist(), key=lambda row: rows[row].tobytes()):
        first, stop = int(firsts[row]), int(stops[row])
        start = first
        if shares and previous is not None:
            start = max(first, common_length(rows[row, :stop], rows[previous, :stop]))
            places[row, first:start] = places[previous, first:start]
        if start < stop:
            places[row, start:stop] = folded_tokens + np.arange(stop - start)
            folded_tokens += stop - start
            segments.append(Segment(row, first, start, stop))
        previous = row
    places[~real] = folded_tokens
    return Fold(segments, _sources(segments, width), places)


def _sources(segments: list[Segment], width: int) -> np.ndarray:
    runs = [np.arange(start, stop) + row * width for row, _, start, stop in segments]
    return np.concatenate([*runs, [width - 1]])


def fold_trees(forest: Forest, ids: np.ndarray) -> tuple[Forest, np.ndarray] | None:
    """Return the forest with each distinct prefix once, and each token's place in it. None if that saves too little.

    The trees of a batch often begin alike, and stored trees repeat the tokens that more than one branch trains.
    """
    paths, ids = [path.astype(np.int32) for path in forest.paths()], ids.astype(np.int32)
    places, starts, lengths = np.empty(forest.size, np.int64), [], []
    size, before = 0, np.empty(0, np.int32)
    for path in sorted(paths, key=lambda path: ids[path].tobytes()):
        shared = common_length(ids[path], ids[before])
        places[path[:shared]] = places[before[:shared]]
        if shared < len(path):
            places[path[shared:]] = size + np.arange(len(path) - shared)
            size += len(path) - shared
            starts.append(shared)
            lengths.append(len(path) - shared)
        before = path
    return (Forest(np.array(starts), np.array(lengths)), places) if size <= _MOST_SHARE * forest.size else None
