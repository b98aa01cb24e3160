"""Examples that are stored without the start that they have in common with the example before.

The rows of a split conversation repeat each other, so their plain form grows with the square of its turns. As
branches they grow with its distinct text. No token that a branch shares is trained in it, and a branch that is not
empty has a token of its own.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.rows.packing import Pieces


@dataclass(frozen=True)
class Branches:
    shared: np.ndarray
    """How many tokens each example takes from the start of the one before it."""

    @cached_property
    def parents(self) -> np.ndarray:
        """Return for each branch that shares a token the branch that holds the last of those as its own."""
        parents, seeking = np.arange(len(self.shared)) - 1, np.flatnonzero(self.shared)
        while len(seeking := seeking[self.shared[parents[seeking]] >= self.shared[seeking]]):
            parents[seeking] = parents[parents[seeking]]
        return parents

    def ids(self, own: Ragged, pieces: Pieces) -> Ragged:
        """Return pieces of the whole examples, given each branch's own ids."""
        found = []
        at, branches, stops = np.arange(len(pieces.rows)), pieces.rows, pieces.stops
        while True:  # Each round takes a stretch of every piece, from its end towards its root.
            shared = self.shared[branches]
            starts, origins = np.maximum(pieces.starts[at], shared), own.offsets[branches] - shared
            found.append(np.stack([at, origins + starts, origins + stops])[:, starts < stops])
            if not (goes_on := pieces.starts[at] < shared).any():
                break
            at, branches, stops = at[goes_on], self.parents[branches[goes_on]], np.minimum(stops, shared)[goes_on]
        stretches = np.hstack(found[::-1])
        _, starts, stops = stretches[:, np.argsort(stretches[0], kind="stable")]
        return Ragged(own.gather(starts, stops).values, offsets_of(pieces.lengths))

    def flags(self, own: Ragged, pieces: Pieces) -> Ragged:
        """Return pieces of the whole examples' flags. Those of shared tokens are not set."""
        shared = self.shared[pieces.rows]
        starts, stops = (own.offsets[pieces.rows] + np.maximum(at - shared, 0) for at in (pieces.starts, pieces.stops))
        stored = own.gather(starts, stops)
        if len(stored.values) == pieces.lengths.sum():
            return stored
        runs = np.column_stack([pieces.lengths - stored.lengths, stored.lengths]).ravel()
        is_own = np.repeat(np.tile([False, True], len(shared)), runs)
        values = np.zeros(len(is_own), own.values.dtype)
        values[is_own] = stored.values
        return Ragged.from_lengths(values, pieces.lengths)


def shareable(ids: Ragged, trained: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return how many tokens each plain example can take from the one before it, if that has the same owner."""
    shared = np.zeros(len(ids), np.int64)
    for example in (np.flatnonzero(owners[1:] == owners[:-1]) + 1).tolist():
        before, own = ids[example - 1], ids[example]
        most = max(0, min(len(before), len(own) - 1))
        ends = (before[:most] != own[:most]) | trained[ids.offsets[example] : ids.offsets[example] + most]
        shared[example] = ends.argmax() if ends.any() else most
    return shared
