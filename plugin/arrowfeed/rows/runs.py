"""A forest as runs of tokens without a fork, for layers that carry a state from each token to the next.

A run starts from the state in which its parent ended. Runs that are equally far from their furthest leaf do not wait
for each other, so they are rows of one call. The calls are then divided until they hold little padding. Their number
follows the forks on one path, and their tokens follow the forest's size.
"""

from typing import NamedTuple

import numpy as np

from arrowfeed.rows.forest import Forest

ABSENT = -1
"""It stands for a place that holds no token, and for the parent of a root."""
_MOST_PADDING = 0.25
_MOST_ROWS = 16  # flash-linear-attention compiles a kernel again for each number of rows.


class Call(NamedTuple):
    runs: list[int]
    parents: list[int]
    tokens: np.ndarray
    """Each row holds the tokens of one run, and then padding."""
    has_children: bool


def plan_calls(forest: Forest) -> list[Call]:
    """Return calls that hold each token once, in an order in which a run comes after its parent."""
    firsts, lengths, parents = _runs_of(forest)
    heights = np.zeros(len(firsts), np.int64)
    for run in np.flatnonzero(parents != ABSENT)[::-1]:
        heights[parents[run]] = max(heights[parents[run]], heights[run] + 1)
    order = np.lexsort((-lengths, -heights))
    levels = np.split(order, np.flatnonzero(np.diff(heights[order])) + 1)
    groups = [level[first : first + _MOST_ROWS] for level in levels for first in range(0, len(level), _MOST_ROWS)]

    calls = []
    for runs in _divided(groups, lengths):
        columns = np.arange(lengths[runs[0]])
        tokens = np.where(columns < lengths[runs, None], firsts[runs, None] + columns, ABSENT)
        calls.append(Call(runs.tolist(), parents[runs].tolist(), tokens, has_children=bool(heights[runs[0]])))
    return calls


def _runs_of(forest: Forest) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each run's first token, its length and its parent."""
    branches = zip(forest.paths(window=2), forest.starts, strict=True)
    forks = np.array([path[0] if start else ABSENT for path, start in branches])
    firsts = np.union1d(forest.offsets[:-1], forks + 1)
    before = firsts - 1
    before[np.searchsorted(firsts, forest.offsets[:-1])] = forks
    parents = np.searchsorted(firsts, before, side="right") - 1
    return firsts, np.diff(firsts, append=forest.size), parents


def _divided(groups: list[np.ndarray], lengths: np.ndarray) -> list[np.ndarray]:
    """Cut groups of runs, each time where that saves the most padding. A group has its longest run first."""

    def savings(runs: np.ndarray) -> np.ndarray:
        return (lengths[runs[0]] - lengths[runs]) * np.arange(len(runs), 0, -1)

    places = sum(len(runs) * lengths[runs[0]] for runs in groups)
    best = [savings(runs).max() for runs in groups]
    while places > (1 + _MOST_PADDING) * lengths.sum():
        index = int(np.argmax(best))
        places -= best[index]
        parts = np.split(groups[index], [savings(groups[index]).argmax()])
        groups[index : index + 1] = parts
        best[index : index + 1] = [savings(runs).max() for runs in parts]
    return groups


def with_earlier_tokens(forest: Forest, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a row in which each branch follows the `count` tokens before it, and each token's own place in it."""
    stops = np.cumsum(forest.lengths + count)
    row = np.full(stops[-1], ABSENT)
    for path, stop in zip(forest.paths(window=count + 1), stops, strict=True):
        row[stop - len(path) : stop] = path
    shifts = np.repeat(stops - forest.offsets[1:], forest.lengths)
    return row, np.arange(forest.size) + shifts
