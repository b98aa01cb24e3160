"""Rows that share their starts, as one run of tokens in depth-first order.

Each branch takes the first tokens of the branch before it, and adds at least one of its own. One that takes none
begins a new tree, so forests are joined by joining their arrays. A folded batch and a tree row are both forests.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from arrowfeed.core.ragged import offsets_of, ranges


@dataclass(frozen=True)
class Forest:
    starts: np.ndarray
    """How many tokens each branch takes from the one before it."""
    lengths: np.ndarray
    """How many tokens each branch adds."""

    def __post_init__(self) -> None:
        before = np.append(0, self.depths[:-1])
        if len(self.starts) and ((self.lengths < 1) | (self.starts < 0) | (self.starts > before)).any():
            raise ValueError("These are not trees: a branch is empty, or starts past the end of the one before it.")

    @property
    def depths(self) -> np.ndarray:
        """Return each branch's length as a plain row."""
        return self.starts + self.lengths

    @cached_property
    def offsets(self) -> np.ndarray:
        """Return where each branch's own tokens begin, and then where the last one's end."""
        return offsets_of(self.lengths)

    @property
    def size(self) -> int:
        return int(self.offsets[-1])

    def positions(self) -> np.ndarray:
        return ranges(self.starts, self.lengths)

    def paths(self, window: int | None = None) -> Iterator[np.ndarray]:
        """Yield each branch's tokens from the root. With a window, leave out those that none of its own can see."""
        path = np.empty(0, np.int64)
        for start, first, stop in zip(self.starts, self.offsets[:-1], self.offsets[1:], strict=True):
            path = np.concatenate([path[:start], np.arange(first, stop)])
            yield path if window is None else path[max(0, start - window + 1) :]

    def counts(self) -> np.ndarray:
        """Return how many branches pass through each token."""
        counts = np.zeros(self.size, np.int64)
        for path in self.paths():
            counts[path] += 1
        return counts

    def reach(self, window: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return `oldest` and `ends`. A query sees a key if `oldest[query] <= key <= query < ends[key]`."""
        oldest, ends = [], np.empty(self.size, np.int64)
        for path, start in zip(self.paths(), self.starts, strict=True):
            ends[path] = path[-1] + 1  # A later branch through the same tokens moves their end further.
            oldest.append(path[np.maximum(np.arange(start, len(path)) - (window or len(path)) + 1, 0)])
        return np.concatenate(oldest), ends


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
