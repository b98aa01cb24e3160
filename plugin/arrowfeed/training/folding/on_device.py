"""A fold's indices as tensors, which move states between the padded and the folded shape."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from arrowfeed.core.ragged import offsets_of
from arrowfeed.rows.folding import Fold


def sent_to(device: torch.device, *arrays: np.ndarray, dtype: type = np.int64) -> tuple[Tensor, ...]:
    """Return the arrays as tensors, with one copy that does not wait for the device."""
    joined = torch.from_numpy(np.concatenate(arrays).astype(dtype)).to(device, non_blocking=True)
    return joined.split([len(array) for array in arrays])


class FoldOnDevice:
    """The plan of one folded pass.

    Args:
        by_segment: Where no kernel takes all segments in one call, each gets a call. Otherwise attention then runs
            on the padded batch.
    """

    def __init__(self, fold: Fold, device: torch.device, implementation: str, by_segment: bool) -> None:
        self.fold, self.device = fold, device
        self.implementation, self.by_segment = implementation, by_segment
        self.calls = 0
        """How many attention calls have used the plan."""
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
    """Each segment's queries and keys, in the form that a kernel for variable lengths takes."""

    def __init__(self, plan: FoldOnDevice, window: int | None) -> None:
        paths = plan.fold.paths(window)
        self.query_lengths, self.key_lengths = plan.fold.lengths, [len(path) for path in paths]
        bounds = offsets_of(np.array(self.query_lengths)), offsets_of(np.array(self.key_lengths))
        self.query_bounds, self.key_bounds = (sent_to(plan.device, each, dtype=np.int32)[0] for each in bounds)
        shares = self.key_lengths != self.query_lengths
        self._picks = sent_to(plan.device, np.concatenate(paths))[0] if shares else None

    def pick(self, states: Tensor) -> Tensor:
        """Take keys or values of [1, heads, tokens, width], and return those of each segment in turn."""
        if self._picks is None:
            return states
        # A token's heads lie together in memory, so this order copies whole tokens.
        return states.transpose(1, 2).index_select(1, self._picks.to(states.device)).transpose(1, 2)
