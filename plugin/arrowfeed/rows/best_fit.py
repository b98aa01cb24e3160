"""Best-fit decreasing, planned on the length histogram.

Rows with the same free space behave alike, and so do documents of the same length. So one step fills a whole run of
rows with documents of one length, and the number of Python steps follows the number of distinct lengths, not of
documents. Numpy then deals the documents out, in O(documents).
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arrowfeed.core.ragged import Ragged, offsets_of, ranges


@dataclass(frozen=True)
class _Layout:
    """Step `i` put `each[i]` documents into `rows[i]` rows from `first[i]` on, which held `held[i]` already."""

    first: np.ndarray
    rows: np.ndarray
    held: np.ndarray
    each: np.ndarray
    total_rows: int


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
    parts, fewest, layouts = np.split(lengths, starts[1:]), _fewest_rows(lengths, capacity, starts), []
    for at, part in enumerate(parts):
        if len(whole) > fewest.sum():
            layouts.append(_lay_out(part, capacity))
            fewest[at] = layouts[-1].total_rows
    if len(whole) <= fewest.sum():
        return whole
    plans = [_deal(part, layout, rng) for part, layout in zip(parts, layouts, strict=True)]
    joined = Ragged.concatenate([plan.with_values(plan.values + at) for plan, at in zip(plans, starts, strict=True)])
    return joined.take(rng.permutation(len(joined)))


def fill_of(parts: Sequence[np.ndarray], capacity: int) -> float:
    """How full the rows get when each part's lengths are packed alone."""
    rows = sum(_lay_out(lengths, capacity).total_rows for lengths in parts)
    return sum(int(lengths.sum()) for lengths in parts) / (capacity * rows) if rows else 1.0


def _fewest_rows(lengths: np.ndarray, capacity: int, starts: np.ndarray) -> np.ndarray:
    """A lower bound on the rows that each part needs when it is packed alone."""
    by_tokens = -(-np.add.reduceat(lengths, starts) // capacity)
    by_long_documents = np.add.reduceat(2 * lengths > capacity, starts, dtype=np.int64)
    return np.maximum(by_tokens, by_long_documents)


def _lay_out(lengths: np.ndarray, capacity: int) -> _Layout:
    """A run is consecutive rows that hold the same lengths: its first row, how many, and the documents in each.

    This loop is most of the cost of packing, so it calls no function of its own.
    """
    histogram = np.bincount(lengths)
    distinct = np.flatnonzero(histogram)[::-1]
    # The open runs, by ascending free space. Of those with equal space, the newest comes first.
    spaces: list[int] = []
    runs: list[tuple[int, int, int]] = []
    steps: list[int] = []
    total_rows = 0
    for length, waiting in zip(distinct.tolist(), histogram[distinct].tolist(), strict=True):
        while waiting:
            if (tightest := bisect_left(spaces, length)) < len(spaces):
                space, (first, rows, held) = spaces.pop(tightest), runs.pop(tightest)
            else:
                space, first, rows, held = capacity, total_rows, -(-waiting // (capacity // length)), 0
                total_rows += rows
            # The tightest row only gets tighter, so it takes all that fit before the next row takes any.
            each = space // length if space // length < waiting else waiting
            filled = rows if rows * each <= waiting else waiting // each
            steps += first, filled, held, each
            if filled < rows:
                spaces.insert(tightest, space)
                runs.insert(tightest, (first + filled, rows - filled, held))
            if space := space - each * length:
                spaces.insert(place := bisect_left(spaces, space), space)
                runs.insert(place, (first, filled, held + each))
            waiting -= filled * each
    firsts, rows_filled, documents_held, documents_each = np.array(steps, np.int64).reshape(-1, 4).T
    return _Layout(firsts, rows_filled, documents_held, documents_each, total_rows)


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
