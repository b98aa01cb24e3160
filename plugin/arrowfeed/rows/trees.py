"""Tree rows, and the examples that they are made of.

A tree row holds a `Forest` and its branches' own tokens. A branch starts no later than the token before its first
trained one, and its first label is ignored. Each position thus has one target, at the next position, and the shifted
loss of the row is that of its branches as plain rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import BRANCH_LENGTHS, BRANCH_STARTS, IGNORED, TREE_IDS
from arrowfeed.core.ragged import Ragged, groups_of, offsets_of
from arrowfeed.rows.forest import Forest
from arrowfeed.rows.packing import Pieces

TREE_COLUMNS = (TREE_IDS, "labels", BRANCH_STARTS, BRANCH_LENGTHS)

Tails = Callable[[np.ndarray, np.ndarray], tuple[Ragged, np.ndarray]]
"""Given some branches and a position in each, returns their ids from there on, and a label for each id."""


def forest_of(row: Mapping[str, Any]) -> Forest:
    return Forest(np.asarray(row[BRANCH_STARTS], np.int64), np.asarray(row[BRANCH_LENGTHS], np.int64))


def plain_rows(row: Mapping[str, Any]) -> Iterator[dict[str, np.ndarray]]:
    """Yield the `input_ids` and `labels` of each branch. The first label, which no loss reads, is always ignored."""
    forest, ids, labels = forest_of(row), np.asarray(row[TREE_IDS]), np.asarray(row["labels"])
    for path, start in zip(forest.paths(), forest.starts, strict=True):
        own = labels[path]
        own[:start] = IGNORED
        yield {"input_ids": ids[path], "labels": own}


@dataclass(frozen=True)
class ExampleTrees:
    """Examples as the branches of trees. Each array has a number for each branch, and no token is held."""

    starts: np.ndarray
    """How many tokens it takes from the branch before it."""
    depths: np.ndarray
    """Its length as a plain row."""
    examples: np.ndarray
    """Its place among the examples, in whose order the trees of several sources are interleaved."""
    tails: Tails

    @classmethod
    def of(cls, pieces: Pieces, shared: np.ndarray, tails: Tails) -> "ExampleTrees":
        """`shared` says how many untrained tokens each example had in common with the one before, until it was cut."""
        starts = np.zeros(len(pieces.rows), np.int64)
        if shared.any():
            rows, places = np.unique(pieces.rows, return_inverse=True)
            stops = np.minimum(pieces.stops[1:], pieces.stops[:-1])
            common = np.minimum(shared_after_leaving_out(shared, rows)[places[1:]], stops) - pieces.starts[1:]
            # Positions count from a piece's start, so pieces that start elsewhere share nothing.
            starts[1:] = np.where(pieces.starts[1:] == pieces.starts[:-1], np.maximum(common - 1, 0), 0)
        trees = cls(starts, pieces.lengths, np.arange(len(starts)), tails)
        return trees if trees.depths.all() else trees.take(np.flatnonzero(trees.depths))

    @classmethod
    def joined(cls, parts: Sequence["ExampleTrees"], examples: np.ndarray) -> "ExampleTrees":
        firsts = offsets_of(np.array([len(part.starts) for part in parts]))

        def tails(at: np.ndarray, starts: np.ndarray) -> tuple[Ragged, np.ndarray]:
            groups = groups_of(np.searchsorted(firsts, at, side="right") - 1) or {0: at}
            found = [parts[owner].tails(at[own] - firsts[owner], starts[own]) for owner, own in groups.items()]
            ids = Ragged.concatenate([ids for ids, _ in found])
            labels = ids.with_values(np.concatenate([labels for _, labels in found]))
            order = np.argsort(np.concatenate([*groups.values()]))
            return ids.take(order), labels.take(order).values

        starts = np.concatenate([part.starts for part in parts])
        return cls(starts, np.concatenate([part.depths for part in parts]), examples, tails)

    @property
    def lengths(self) -> np.ndarray:
        return self.depths - self.starts

    def take(self, at: np.ndarray) -> "ExampleTrees":
        """Keep these branches, which are in rising order."""
        starts = shared_after_leaving_out(self.starts, at)
        return ExampleTrees(starts, self.depths[at], self.examples[at], lambda own, since: self.tails(at[own], since))

    def table(self, rows: Ragged, starts: np.ndarray) -> pa.Table:
        """Return tree rows. `rows` has the branches of each, and `starts` where each of those starts in its row."""
        ids, labels = self.tails(rows.values, starts)
        labels = labels.astype(np.int32)
        labels[ids.offsets[:-1]] = IGNORED
        tokens = Ragged(ids.values.astype(np.int32, copy=False), ids.offsets[rows.offsets])
        shape = [rows.with_values(numbers.astype(np.int32)) for numbers in (starts, ids.lengths)]
        return pa.table([lists.to_arrow() for lists in (tokens, tokens.with_values(labels), *shape)], TREE_COLUMNS)


def shared_after_leaving_out(shared: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return what each kept example shares with the kept one before it, which is the least of all between them."""
    if len(kept) == 0:
        return shared[:0]
    return np.minimum.reduceat(shared[: kept[-1] + 1], np.append(0, kept[:-1] + 1))
