"""A plan's indices as tensors, which move states between rows and their distinct tokens."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from arrowfeed.core.ragged import offsets_of
from arrowfeed.rows.folding import Fold
from arrowfeed.rows.forest import Forest

_KEYS_FOR_EACH_TOKEN = 2


def sent_to(device: torch.device, *arrays: np.ndarray, dtype: type = np.int64) -> tuple[Tensor, ...]:
    """Return the arrays as tensors, with one copy that does not wait for the device."""
    joined = torch.from_numpy(np.concatenate(arrays).astype(dtype)).to(device, non_blocking=True)
    return joined.split([len(array) for array in arrays])


class ForestOnDevice:
    """The plan of one pass over rows that share their starts.

    Args:
        by_segment: Where no kernel takes all branches in one call, each gets a call. Otherwise attention then runs
            on the padded batch.
        is_tree: The rows may be too many to hold at once. Nothing may then spread the tokens back to all of them.
    """

    def __init__(
        self,
        forest: Forest,
        device: torch.device,
        implementation: str,
        *,
        by_segment: bool = True,
        is_tree: bool = True,
    ) -> None:
        self.forest, self.device, self.implementation = forest, device, implementation
        self.by_segment, self.is_tree = by_segment or is_tree, is_tree
        self.calls = 0
        """How many attention calls have used the plan."""

    @cached_property
    def positions(self) -> Tensor:
        return sent_to(self.device, self.forest.positions())[0]


class FoldOnDevice(ForestOnDevice):
    """The plan of a pass that stands for a padded batch. The guard also runs one as a tree."""

    def __init__(
        self, fold: Fold, device: torch.device, implementation: str, by_segment: bool, *, is_tree: bool = False
    ) -> None:
        super().__init__(fold.forest, device, implementation, by_segment=by_segment, is_tree=is_tree)
        self.fold = fold
        columns = fold.sources % fold.places.shape[1]
        self.sources, self.places, self.positions = sent_to(device, fold.sources, fold.places.ravel(), columns)

    def spread(self, folded: Tensor, axis: int = 0) -> Tensor:
        """Turn an axis of folded tokens into two, of rows and columns."""
        return folded.index_select(axis, self.places.to(folded.device)).unflatten(axis, self.fold.places.shape)

    def gather(self, padded: Tensor, axis: int = 0) -> Tensor:
        """Turn two axes, of rows and columns, into one of folded tokens."""
        return padded.flatten(axis, axis + 1).index_select(axis, self.sources.to(padded.device))

    @cached_property
    def padded_on_the_right(self) -> "FoldOnDevice":
        """Return the plan for rows that each start in the first column. Only its `spread` and `gather` are of use."""
        return FoldOnDevice(self.fold.padded_on_the_right(), self.device, self.implementation, self.by_segment)


class SegmentKeys:
    """The queries and keys of some branches in a row, in the form that a kernel for variable lengths takes."""

    def __init__(self, lengths: np.ndarray, paths: list[np.ndarray], plan: ForestOnDevice) -> None:
        self.query_lengths, self.key_lengths = lengths.tolist(), [len(path) for path in paths]
        bounds = offsets_of(lengths), offsets_of(np.array(self.key_lengths))
        self.query_bounds, self.key_bounds = (sent_to(plan.device, each, dtype=np.int32)[0] for each in bounds)
        shares_nothing = sum(self.key_lengths) == lengths.sum() == plan.forest.size
        self._picks = None if shares_nothing else sent_to(plan.device, np.concatenate(paths), dtype=np.int32)[0]

    def pick(self, states: Tensor) -> Tensor:
        """Take keys or values of [1, heads, tokens, width], and return those of each segment in turn."""
        if self._picks is None:
            return states
        # A token's heads lie together in memory, so this order copies whole tokens.
        return states.transpose(1, 2).index_select(1, self._picks.to(states.device)).transpose(1, 2)


def segment_keys(plan: ForestOnDevice, window: int | None) -> list[SegmentKeys]:
    """Return the branches in groups, of which each is one call. A padded batch has held all rows, and is one group."""
    most_keys = _KEYS_FOR_EACH_TOKEN * plan.forest.size if plan.is_tree else np.inf
    groups: list[list[np.ndarray]] = [[]]
    keys = 0
    for path in plan.forest.paths(window):
        if keys + len(path) > most_keys:
            groups.append([])
            keys = 0
        groups[-1].append(path)
        keys += len(path)
    lengths = np.split(plan.forest.lengths, np.cumsum([len(group) for group in groups[:-1]], dtype=np.int64))
    return [SegmentKeys(own, paths, plan) for own, paths in zip(lengths, groups, strict=True)]
