"""Best-fit decreasing, planned on the length histogram.

Rows with the same free space behave alike, and so do documents of the same length. So one step fills a whole run of
rows with documents of one length, and the number of Python steps follows the number of distinct lengths, not of
documents. Numpy then deals the documents out, in O(documents).
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from arrowfeed.core.ragged import Ragged, offsets_of, ranges


class _Run(NamedTuple):
    """Consecutive rows that hold the same lengths."""

    first: int
    rows: int
    held: int


@dataclass(frozen=True)
class _Layout:
    """Step `i` put `each[i]` documents into `rows[i]` rows from `first[i]` on, which held `held[i]` already."""

    first: np.ndarray
    rows: np.ndarray
    held: np.ndarray
    each: np.ndarray
    total_rows: int


class _OpenRows:
    """Runs of rows by their free space."""

    def __init__(self) -> None:
        self._spaces: list[int] = []
        self._runs: dict[int, list[_Run]] = {}

    def add(self, space: int, run: _Run) -> None:
        if space and run.rows:
            if space not in self._runs:
                insort(self._spaces, space)
            self._runs.setdefault(space, []).append(run)

    def pop_tightest(self, length: int) -> tuple[int, _Run] | None:
        position = bisect_left(self._spaces, length)
        if position == len(self._spaces):
            return None
        space = self._spaces[position]
        run = self._runs[space].pop()
        if not self._runs[space]:
            del self._runs[space], self._spaces[position]
        return space, run


def plan_best_fit(lengths: np.ndarray, capacity: int, seed: int, batches: np.ndarray | None = None) -> Ragged:
    """The documents of each packed row, with rows in a seeded random order. Lengths run from 1 to `capacity`.

    Best fit is a heuristic, and now and then does better on parts than on the whole. `batches` numbers each
    document's part, in ascending order; the plan never has more rows than packing those parts one by one gives.
    """
    rng = np.random.default_rng(seed)
    whole = _deal(lengths, _lay_out(lengths, capacity), rng)
    if batches is None or len(lengths) == 0 or batches[0] == batches[-1]:
        return whole
    starts = np.flatnonzero(np.diff(batches, prepend=-1))
    if len(whole) <= _fewest_rows(lengths, capacity, starts):
        return whole
    parts = np.split(lengths, starts[1:])
    layouts = [_lay_out(part, capacity) for part in parts]
    if len(whole) <= sum(layout.total_rows for layout in layouts):
        return whole
    plans = [_deal(part, layout, rng) for part, layout in zip(parts, layouts, strict=True)]
    joined = Ragged.concatenate([plan.with_values(plan.values + at) for plan, at in zip(plans, starts, strict=True)])
    return joined.take(rng.permutation(len(joined)))


def fill_of(parts: Sequence[np.ndarray], capacity: int) -> float:
    """How full the rows get when each part's lengths are packed alone."""
    rows = sum(_lay_out(lengths, capacity).total_rows for lengths in parts)
    return sum(int(lengths.sum()) for lengths in parts) / (capacity * rows) if rows else 1.0


def _fewest_rows(lengths: np.ndarray, capacity: int, starts: np.ndarray) -> int:
    """A lower bound on the rows that the parts need when each is packed alone."""
    by_tokens = -(-np.add.reduceat(lengths, starts) // capacity)
    by_long_documents = np.add.reduceat(2 * lengths > capacity, starts, dtype=np.int64)
    return int(np.maximum(by_tokens, by_long_documents).sum())


def _lay_out(lengths: np.ndarray, capacity: int) -> _Layout:
    histogram = np.bincount(lengths)
    distinct = np.flatnonzero(histogram)[::-1]
    open_rows = _OpenRows()
    steps = []
    total_rows = 0
    for length, waiting in zip(distinct.tolist(), histogram[distinct].tolist(), strict=True):
        while waiting:
            if tightest := open_rows.pop_tightest(length):
                space, run = tightest
            else:
                space, run = capacity, _Run(total_rows, -(-waiting // (capacity // length)), 0)
                total_rows += run.rows
            # The tightest row only gets tighter, so it takes all that fit before the next row takes any.
            each = min(space // length, waiting)
            rows = min(run.rows, waiting // each)
            steps.append((run.first, rows, run.held, each))
            open_rows.add(space, _Run(run.first + rows, run.rows - rows, run.held))
            open_rows.add(space - each * length, _Run(run.first, rows, run.held + each))
            waiting -= rows * each
    first, rows_filled, held, documents_each = np.array(steps, np.int64).reshape(-1, 4).T
    return _Layout(first, rows_filled, held, documents_each, total_rows)


def _deal(lengths: np.ndarray, layout: _Layout, rng: np.random.Generator) -> Ragged:
    rows = rng.permutation(layout.total_rows)[ranges(layout.first, layout.rows)]
    each = np.repeat(layout.each, layout.rows)
    offsets = offsets_of(np.bincount(rows, each, layout.total_rows).astype(np.int64))
    slots = ranges(offsets[rows] + np.repeat(layout.held, layout.rows), each)
    documents = np.empty(len(lengths), np.int64)
    documents[slots] = _longest_first(lengths, rng)
    return Ragged(documents, offsets)


def _longest_first(lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Ties fall in random order, so that neighbours in the input do not end up sharing rows."""
    shuffled = rng.permutation(len(lengths))
    # Numpy sorts narrow integers by radix.
    narrow = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))
    return shuffled[np.argsort(narrow[shuffled], kind="stable")[::-1]]
