"""Which branches go in which tree row.

A tree that is too large for a row is divided, and each part holds its own copy of the tokens that it took from the
part before. Whole trees are then packed by best fit, over their sizes alone. To let trees share their starts, they are
sorted by their first branches, and groups with a common start that fit a row are packed as one.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.names import IGNORED
from arrowfeed.core.ragged import Ragged, groups_of, offsets_of
from arrowfeed.rows.best_fit import plan_best_fit
from arrowfeed.rows.trees import ExampleTrees

_TOKENS_AT_ONCE = 2**20
# A tree that shares less of its tokens is worth more as a filler for any row than beside its neighbour.
_LEAST_SHARE = 1 / 16
_SAMPLED_TOKENS, _FEWEST_SAMPLED, MOST_SAMPLED = 2**17, 8, 128


@dataclass(frozen=True)
class TreeLayout:
    rows: Ragged
    """The branches of each row."""
    starts: np.ndarray
    """For each branch, by its number, how many tokens it takes from the one before it in its row."""


class FittedTrees:
    """Trees of which none has more than `capacity` tokens, in the order of their examples."""

    def __init__(self, examples: ExampleTrees, capacity: int | None) -> None:
        self._capacity = capacity or 2**62
        self._examples = examples = replace(
            examples, starts=divided_starts(examples.starts, examples.depths, self._capacity)
        )
        roots = np.flatnonzero(examples.starts == 0)
        order = np.argsort(examples.examples[roots], kind="stable")
        bounds = np.append(roots, len(examples.starts))
        self._branches = Ragged(np.arange(bounds[-1]), bounds).take(order)
        self.roots = roots[order]
        """Each tree's first branch."""
        self.sizes = np.diff(offsets_of(examples.lengths)[bounds])[order]

    def one_to_a_row(self) -> TreeLayout:
        return TreeLayout(self._branches, self._examples.starts)

    def packed(self, seed: int, batches: np.ndarray) -> TreeLayout:
        """`batches` is as for `plan_best_fit`."""
        rows = plan_best_fit(self.sizes, self._capacity, seed, batches)
        return TreeLayout(_flattened(rows, self._branches), self._examples.starts)

    def packed_with_shared_starts(self, seed: int, batches: np.ndarray) -> TreeLayout:
        if len(self.roots) == 0:
            return self.one_to_a_row()
        openings = self._openings(len(self.roots))
        order = openings.order()
        groups, sizes = _grouped(openings.links(order), self.sizes[order], self._capacity, seed)
        # Groups leave gaps, which can cost more rows than a little sharing saves.
        plans = (
            _flattened(plan_best_fit(sizes, self._capacity, seed), groups.with_values(order[groups.values])),
            plan_best_fit(self.sizes, self._capacity, seed, batches),
        )
        rows = min(plans, key=len)
        row_numbers, ranks = np.repeat(np.arange(len(rows)), rows.lengths), np.argsort(order)
        rows = rows.with_values(rows.values[np.lexsort((ranks[rows.values], row_numbers))])
        links, starts = openings.links(rows.values), self._examples.starts.copy()
        links[rows.offsets[:-1]] = 0
        starts[self.roots[rows.values]] = links
        return TreeLayout(_flattened(rows, self._branches), starts)

    def share_of_common_starts(self) -> float:
        """Estimate what sharing would save from the first trees, since the rollouts of a task tend to be neighbours."""
        depths = self._examples.depths[self.roots[:MOST_SAMPLED]]
        count = min(len(depths), max(_FEWEST_SAMPLED, int((np.cumsum(depths) <= _SAMPLED_TOKENS).sum())))
        if count < 2:
            return 0.0
        openings = self._openings(count)
        order = openings.order()
        sizes = self.sizes[order]
        return float(divided_starts(openings.links(order), sizes, self._capacity).sum() / sizes.sum())

    def _openings(self, count: int) -> "_Openings":
        """Read the first branches of the first trees."""
        examples, roots = self._examples, self.roots[:count]
        parts, latest_starts = [], []
        for at in blocks_of(examples.depths[roots]):
            ids, labels = examples.tails(roots[at], np.zeros_like(at))
            parts.append(ids)
            latest_starts.append(np.maximum(_first_set(ids.with_values(labels != IGNORED)) - 1, 0))
        reaches = np.where(examples.starts == 0, examples.depths, examples.starts)[self._branches.values]
        lasting = np.minimum.reduceat(reaches, self._branches.offsets[:-1])[:count]
        return _Openings(Ragged.concatenate(parts), np.concatenate(latest_starts), lasting)


@dataclass(frozen=True)
class _Openings:
    """The first branch of each tree."""

    ids: Ragged
    latest_starts: np.ndarray
    """How many of its tokens it may take from another tree."""
    lasting: np.ndarray
    """How many of its tokens the tree's last branch still has, and so can give to the next tree."""

    def order(self) -> np.ndarray:
        """Return an order in which the trees with a common start are neighbours."""
        buffers = [None, pa.py_buffer(self.ids.offsets * self.ids.values.itemsize), pa.py_buffer(self.ids.values)]
        return pc.sort_indices(pa.Array.from_buffers(pa.large_binary(), len(self.ids), buffers)).to_numpy().astype(int)

    def links(self, order: np.ndarray) -> np.ndarray:
        """Return how many tokens each tree can take from the one before it in this order."""
        links = np.append(0, np.minimum(self.lasting[order[:-1]], self.latest_starts[order[1:]]))
        for at in blocks_of(links):
            firsts = self.ids.offsets[order[at - 1]], self.ids.offsets[order[at]]
            before, own = (self.ids.gather(first, first + links[at]) for first in firsts)
            links[at] = _first_set(own.with_values(before.values != own.values))
        return links


def blocks_of(sizes: np.ndarray) -> list[np.ndarray]:
    """Return runs of places whose tokens can be held at once. There is at least one, which may be empty."""
    return list(groups_of(np.cumsum(sizes) // _TOKENS_AT_ONCE).values()) or [np.empty(0, np.int64)]


def divided_starts(starts: np.ndarray, depths: np.ndarray, capacity: int) -> np.ndarray:
    """Return the starts with as few further roots as bring each tree down to `capacity` tokens.

    Parts are filled from a tree's end. Its branches grow deeper, so the new roots then have the least to repeat.
    """
    ends = offsets_of(depths - starts)
    # The branches from `i` up to `j` make a tree of `ends[j] - origins[i]` tokens. Origins never fall.
    origins, bounds = ends[:-1] - starts, np.append(np.flatnonzero(starts == 0), len(starts))
    starts = starts.copy()
    for tree in np.flatnonzero(np.diff(ends[bounds]) > capacity).tolist():
        stop = bounds[tree + 1]
        while stop > bounds[tree]:
            stop = max(bounds[tree], np.searchsorted(origins, ends[stop] - capacity))
            starts[stop] = 0
    return starts


def _grouped(links: np.ndarray, sizes: np.ndarray, capacity: int, seed: int) -> tuple[Ragged, np.ndarray]:
    """Return groups of sorted trees that each fit a row, and the most tokens that each group has.

    A family is a run of trees that each share with the one before. A large one is cut into runs of neighbours, which
    share the most. If its trees have little more in common than they all have, best fit beside that part does better.
    """
    links = np.where(links < _LEAST_SHARE * sizes, 0, links)
    families, starts = np.append(np.flatnonzero(links == 0), len(links)), divided_starts(links, sizes, capacity)
    numbers, added = np.cumsum(starts == 0) - 1, sizes - starts
    for family in np.flatnonzero(numbers[families[1:] - 1] - numbers[families[:-1]] > 1).tolist():
        first, stop = families[family : family + 2]
        common, runs = links[first + 1 : stop].min(), numbers[stop - 1] - numbers[first] + 1
        own = np.maximum(sizes[first:stop] - common, 1)
        if own.sum() > (runs - 1) * (capacity - common):
            continue
        plan = plan_best_fit(own, capacity - common, seed)
        if len(plan) < runs and own.sum() + len(plan) * common <= added[first:stop].sum():
            numbers[first + plan.values] = numbers[first] + np.repeat(np.arange(len(plan)), plan.lengths)
            own[plan.values[plan.offsets[:-1]]] += common
            added[first:stop] = own
    members = np.argsort(numbers, kind="stable")
    firsts = np.flatnonzero(np.diff(numbers[members], prepend=-1))
    return Ragged(members, np.append(firsts, len(members))), np.add.reduceat(added[members], firsts)


def _flattened(rows: Ragged, groups: Ragged) -> Ragged:
    """Return for each row of groups the members of all those."""
    members = groups.take(rows.values)
    return Ragged(members.values, members.offsets[rows.offsets])


def _first_set(flags: Ragged) -> np.ndarray:
    """Return the place of each row's first set flag, or its length if it has none."""
    places = np.append(np.flatnonzero(flags.values), len(flags.values))
    return np.minimum(places[np.searchsorted(places, flags.offsets[:-1])], flags.offsets[1:]) - flags.offsets[:-1]
