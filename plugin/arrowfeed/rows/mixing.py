"""Which rows a mixture draws from each source, and in what order, planned over a few numbers for each row.

A mixture's scale is the sum of what its shares count. A source gives its rows whole for as many passes as fit into its
share of the scale, and then a part of them, in an order that was shuffled beforehand.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from arrowfeed.core.ragged import offsets_of

_LOOK_AHEAD = 1000


@dataclass(frozen=True, kw_only=True)
class Pool:
    """The rows that one source can give, in the order in which they are drawn."""

    amounts: np.ndarray
    """What each row counts towards the share."""
    tokens: np.ndarray
    share: float
    max_repeats: float

    @cached_property
    def _sums(self) -> tuple[np.ndarray, np.ndarray]:
        return offsets_of(self.amounts).astype(float), offsets_of(self.tokens).astype(float)

    @property
    def largest_scale(self) -> float:
        return self._sums[0][-1] * self.max_repeats / self.share if self.share else np.inf

    def tokens_at(self, scale: float) -> float:
        amounts, tokens = self._sums
        passes, rest = divmod(scale * self.share, amounts[-1]) if self.share and amounts[-1] else (0, 0)
        return passes * tokens[-1] + (np.interp(rest, amounts, tokens) if rest else 0)

    def draw(self, scale: float, rng: np.random.Generator) -> np.ndarray:
        """The rows at this scale, with their repeats. However small its share, a source gives at least one."""
        if not self.share:
            return np.empty(0, np.int64)
        passes, rest = divmod(max(1, round(scale * self.share)), int(self._sums[0][-1]))
        count = int(np.searchsorted(self._sums[0], rest, side="right")) - 1 if rest else 0
        gap, further = rest - self._sums[0][count], []
        # Shorter rows fill what is left, which matters where a source has few.
        unused = list(range(count, min(count + _LOOK_AHEAD, len(self.amounts)))) if gap else []
        for row in unused.copy():
            if 0 < self.amounts[row] <= gap:
                gap -= self.amounts[row]
                further.append(row)
                unused.remove(row)
        if gap and unused:
            shortest = min(unused, key=self.amounts.__getitem__)
            further += [shortest] * bool(self.amounts[shortest] < 2 * gap or not (passes or count or further))
        whole = [rng.permutation(len(self.amounts)) for _ in range(passes)]
        return np.concatenate([*whole, rng.permutation(np.r_[np.arange(count), further].astype(np.int64))])


def scale_for(pools: Sequence[Pool], tokens: float) -> float:
    """At which the mixture has this many tokens, or else the largest."""
    low, high = 0.0, min(pool.largest_scale for pool in pools)
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(pool.tokens_at(middle) for pool in pools) < tokens else (low, middle)
    return high


def places_of(amounts: np.ndarray, total: float, before: float = 0) -> np.ndarray:
    """Where the middle of each row lies, on a scale on which `total` is 1.

    Sorted by these places, the rows of all sources keep their shares in every stretch, to within one row of each.
    """
    return (before + np.cumsum(amounts) - amounts / 2) / total
