"""Which examples and steps of a run have a loss that stands out.

The loss falls during a run and differs between sources, so an example is compared with the usual loss of its own source
just before it. The mean of a few tokens is noisy, so the excess of a short example counts for less.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from arrowfeed.inspection.run_files import RecordedRun

_BLOCK, _BLOCKS_BEFORE = 16, 5
_FEWEST_OF_A_SOURCE = 5
_TOKENS_THAT_COUNT_HALF = 20
# A step stands out if it exceeds the usual loss by this many standard deviations, and by this share.
_DEVIATIONS, _LEAST_SHARE = 4.0, 0.1
_MEDIAN_TO_STANDARD_DEVIATION = 1.4826


class RunLosses:
    """Each array has a value for each example, unless its name says that it is for steps."""

    def __init__(self, run: RecordedRun) -> None:
        self.run, self.examples = run, run.examples
        aliases = [(origin and origin.source) or None for origin in run.origins]
        self.aliases = sorted(set(aliases), key=lambda alias: (alias is None, alias))
        self.sources = np.array([self.aliases.index(alias) for alias in aliases], np.int32)[run.examples["origin"]]
        self.steps, self.step_of = np.unique(run.examples["step"], return_inverse=True)
        self.is_finite = run.examples["has_loss"] & np.isfinite(run.examples["loss"])
        self.is_broken = run.examples["has_loss"] & ~self.is_finite
        self.losses = np.where(self.is_finite, run.examples["loss"], 0)
        self.counts = self.is_finite * (run.examples["trained_tokens"] if run.kind == "sft" else 1)
        """What an example counts for in a mean. As in the log, that is its tokens in SFT."""

    def means(self, values: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
        """Return each group's mean over its examples with a finite loss, or NaN if it has none."""
        with np.errstate(invalid="ignore"):
            return np.bincount(groups, values * self.counts, size) / np.bincount(groups, self.counts, size)

    def by_step(self, values: np.ndarray) -> np.ndarray:
        return self.means(values, self.step_of, len(self.steps))

    @cached_property
    def usual(self) -> np.ndarray:
        """A source of very few examples has no usual loss of its own, and gets that of all sources."""
        usual, finite = np.full(len(self.losses), np.nan, np.float32), np.flatnonzero(self.is_finite)
        if len(finite):
            usual[:] = self._usual_among(finite, np.arange(len(usual)))
        by_source = np.argsort(self.sources, kind="stable")
        for own in np.split(by_source, np.cumsum(np.bincount(self.sources))[:-1]):
            if len(finite := own[self.is_finite[own]]) >= _FEWEST_OF_A_SOURCE:
                usual[own] = self._usual_among(finite, own)
        return usual

    def _usual_among(self, rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Return the median of the medians of the last blocks of `rows`. A block holds at least a step's examples."""
        size = int(np.clip(len(rows) // (2 * _BLOCKS_BEFORE), _FEWEST_OF_A_SOURCE, _BLOCK))
        size = min(len(rows), max(size, len(rows) // len(self.steps)))
        blocks = rows[: len(rows) // size * size].reshape(-1, size)
        medians = np.pad(np.median(self.losses[blocks], axis=1), (_BLOCKS_BEFORE - 1, 0), constant_values=np.nan)
        up_to = np.nanmedian(sliding_window_view(medians, _BLOCKS_BEFORE), axis=1)
        # The first block has none before it, and is compared with itself.
        return up_to[np.maximum(np.searchsorted(blocks[:, -1], wanted) - 1, 0)]

    @cached_property
    def steps_that_break(self) -> np.ndarray:
        """Whether a step is the cause of a loss that is not finite. After one, the model may give no other."""
        is_broken = np.bincount(self.step_of, self.is_broken) > 0
        is_whole = np.bincount(self.step_of, self.is_finite) > 0
        return is_broken & (is_whole | ~np.append(False, is_broken[:-1]))

    def _discounted(self, excess: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return excess * tokens / (tokens + _TOKENS_THAT_COUNT_HALF) if self.run.kind == "sft" else excess

    def highest_examples(self) -> Iterator[int]:
        """Yield the examples from the one that stands out most. A row that is trained several times comes once."""
        scores = self._discounted(self.losses - self.usual, self.examples["trained_tokens"])
        scores[~self.is_finite] = -np.inf
        scores[self.is_broken & self.steps_that_break[self.step_of]] = np.inf
        ranked, seen = np.argsort(-scores, kind="stable"), set()
        for at in ranked[: np.count_nonzero(scores > -np.inf)]:
            origin = self.run.origins[self.examples["origin"][at]]
            place = (origin.source, origin.file, self.examples["line"][at]) if origin and origin.unit else at
            if place not in seen:
                seen.add(place)
                yield int(at)

    def outstanding_steps(self) -> np.ndarray:
        """Return their places in `steps`, from the one that stands out most."""
        usual = self.by_step(self.usual)
        excess = self._discounted(self.by_step(self.losses) - usual, np.bincount(self.step_of, self.counts))
        scores = np.zeros(len(self.steps))
        if len(known := excess[np.isfinite(excess)]):
            middle = np.median(known)
            deviation = _MEDIAN_TO_STANDARD_DEVIATION * np.median(np.abs(known - middle))
            stands_out = (excess > middle + _DEVIATIONS * deviation) & (excess > _LEAST_SHARE * np.abs(usual))
            scores[stands_out] = excess[stands_out]
        scores[self.steps_that_break] = np.inf
        return np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
