"""Plans the examples of one optimizer step into forward passes.

A pass starts with the largest example that is left. It then takes the example that shares most tokens with it, or of
those the largest, for as long as one fits. Where nothing is shared, that is first-fit decreasing. The plan is made a
few more times with less work allowed in each pass, and the best that needs no more passes is kept.

Each example that is placed costs a few numpy calls over all of the step's examples.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from arrowfeed.rows.forest import common_length

_TRIES = 5


class PassLayout(Enum):
    """How a pass holds its rows, which decides how many tokens it computes."""

    PADDED = "every row is as long as the longest"
    JOINED = "the rows follow one another, with no padding"
    FOLDED = "one token stands for all padding"
    SHARED = "one token stands for all padding, and each distinct prefix is computed once"


@dataclass(frozen=True)
class Example:
    """What has to stay in one pass, such as both answers of a pair."""

    sequences: Sequence[np.ndarray]
    """The tokens of each of its rows, without padding."""
    widths: tuple[int, ...]
    """The columns that it needs in each part of a row that is padded by itself, such as a prompt and a completion."""
    first_column: int = 0
    """Only rows that start in the same column share tokens."""
    weight: float = 1.0
    """Its weight in the step's loss. A pass has one factor, so only examples of equal weight share it."""
    documents: Sequence[int] | None = None
    """The lengths of the documents, if it is a packed row, or of the branches, if it is a tree."""
    starts: Sequence[int] | None = None
    """For a tree, how many earlier tokens each branch attends to."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that one pass may have. None is no limit."""

    layout: PassLayout
    tokens: int | None = None
    padded_tokens: int | None = None
    examples: int | None = None
    break_even: float = math.inf
    """The length of a row at which its attention takes as much work as all the rest."""

    def work_of(self, length: np.ndarray) -> np.ndarray:
        """Return the work of rows of these lengths. The unit is the work of a token without attention."""
        return length + np.square(length, dtype=np.float64) / self.break_even


def rounded_up(width: Any, multiple: int | None) -> Any:
    """Return a width, or an array of them, as `pad_to_multiple_of` pads it."""
    return width + -width % (multiple or 1)


class Planner:
    """Plans one step. A pass is an array of positions in `examples`."""

    def __init__(self, examples: Sequence[Example], limits: Limits) -> None:
        self._step = _Step(examples, limits)
        self.sizes, self.work = _Pass(self._step).sizes_with_each()
        """The tokens that each example computes alone, and its work. One that is over a limit gets a pass alone."""

    @property
    def fewest(self) -> int:
        """Return the number of passes that the examples need."""
        return len(self._fullest_plan)

    def plan(self, count: int, *, even: bool = False) -> list[np.ndarray]:
        """Return `count` passes, dearest first, or one for each example if there are fewer examples.

        The passes have little work in all. With `even`, the dearest has little, because other ranks wait for it.
        """
        judge = max if even else sum
        best = self._split(self._fullest_plan, count)
        if 1 < count < len(self.sizes):
            low, high = self.work.max(), max(each.work for each in self._fullest_plan)
            low = max(low, sum(each.work for each in self._fullest_plan) / count)
            for _ in range(_TRIES):
                middle = (low + high) / 2
                passes = self._fill(middle)
                if len(passes) > count:
                    low = middle
                    continue
                high = middle
                best = min(self._split(passes, count), best, key=lambda plan: judge(each.work for each in plan))
        return [np.sort(each.members) for each in sorted(best, key=lambda each: -each.work)]

    def tokens_of(self, members: Sequence[int] | np.ndarray) -> int:
        """Return the tokens that a pass of these examples computes."""
        return self._pass_of(members).tokens

    def fullest(self) -> list[np.ndarray]:
        """Return two passes with the largest example: that with the most rows, and that with the most tokens."""
        passes = [
            self._grow(np.ones(len(self.sizes), bool), math.inf, preference)
            for preference in (np.negative, np.positive)
        ]
        return [np.sort(each.members) for each in passes]

    @cached_property
    def _fullest_plan(self) -> list["_Pass"]:
        return self._fill(math.inf)

    def _fill(self, most_work: float) -> list["_Pass"]:
        left, passes = np.ones(len(self.sizes), bool), []
        while left.any():
            passes.append(self._grow(left, most_work, self._most_shared))
        return passes

    def _most_shared(self, tokens: np.ndarray) -> np.ndarray:
        """Rank the examples by what they share with a pass, and then by size. `tokens` is its size with each."""
        if self._step.limits.layout is not PassLayout.SHARED:
            return self.sizes
        return (self.sizes - tokens) * (self.sizes.max() + 1) + self.sizes

    def _grow(self, left: np.ndarray, most_work: float, preference: Callable[[np.ndarray], np.ndarray]) -> "_Pass":
        """Fill one pass with examples that are `left`, and strike them out there."""
        step, grown = self._step, _Pass(self._step)
        tokens, work = self.sizes, self.work
        example = _best_of(left, self.sizes)
        has_same_weight = step.weights == step.weights[example]
        while True:
            grown.add(example, tokens, work)
            left[example] = False
            tokens, work = grown.sizes_with_each()
            fits = left & has_same_weight & (work <= most_work) & grown.has_room_for_each(tokens)
            if not fits.any():
                return grown
            example = _best_of(fits, preference(tokens))

    def _split(self, passes: list["_Pass"], count: int) -> list["_Pass"]:
        """Halve the dearest passes until there are `count`. Examples that were added in turn share the most."""
        passes = list(passes)
        while len(passes) < min(count, len(self.sizes)):
            dearest = max((each for each in passes if len(each.members) > 1), key=lambda each: each.work)
            passes.remove(dearest)
            passes += map(self._pass_of, np.array_split(dearest.members, 2))
        return passes

    def _pass_of(self, members: Sequence[int] | np.ndarray) -> "_Pass":
        made = _Pass(self._step)
        for example in members:
            made.add(int(example), *made.sizes_with_each())
        return made


class _Step:
    """A step's examples as arrays. Each example's rows are numbered in turn."""

    def __init__(self, examples: Sequence[Example], limits: Limits) -> None:
        self.limits = limits
        self.weights = np.array([example.weight for example in examples])
        self.widths = np.array([example.widths for example in examples], np.int64, ndmin=2)
        self.rows = np.array([len(example.sequences) for example in examples], np.int64)
        self.first_rows = np.cumsum(self.rows) - self.rows
        sequences = [sequence for example in examples for sequence in example.sequences]
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        self.tokens = self.sum_of_rows(lengths)
        self.work = self.sum_of_rows(limits.work_of(lengths))
        for number, example in enumerate(examples):
            if example.documents is not None:
                starts = np.array(0 if example.starts is None else example.starts)
                self.work[number] = (limits.work_of(starts + example.documents) - limits.work_of(starts)).sum()

        self.shared_within = np.zeros(len(sequences), np.int64)
        """For each row, the tokens that it shares with an earlier row of its own example."""
        if limits.layout is PassLayout.SHARED:
            self.prefixes = _Prefixes(sequences, np.repeat([example.first_column for example in examples], self.rows))
            for first, rows in zip(self.first_rows, self.rows, strict=True):
                for row in range(first + 1, first + rows):
                    self.shared_within[row] = self.prefixes.shared_with(row)[first:row].max()

    def sum_of_rows(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.first_rows)


class _Prefixes:
    """How long a prefix any two rows share. In sorted order, that is the least of what the rows between them share."""

    def __init__(self, sequences: list[np.ndarray], first_columns: np.ndarray) -> None:
        keys = [np.append(first, ids).astype(np.int64) for first, ids in zip(first_columns, sequences, strict=True)]
        order = sorted(range(len(keys)), key=lambda row: keys[row].tobytes())
        self._places = np.argsort(order)
        self._lengths = [len(sequence) for sequence in sequences]
        with_next = [common_length(keys[one], keys[other]) - 1 for one, other in pairwise(order)]
        self._with_next = np.array(with_next, np.int64).clip(min=0)

    def shared_with(self, row: int) -> np.ndarray:
        """Return how many tokens each row shares with this one."""
        place = self._places[row]
        before = np.minimum.accumulate(self._with_next[:place][::-1])[::-1]
        after = np.minimum.accumulate(self._with_next[place:])
        return np.concatenate([before, [self._lengths[row]], after])[self._places]


class _Pass:
    """A pass that is being filled."""

    def __init__(self, step: _Step) -> None:
        self._step = step
        self.members: list[int] = []
        self.tokens = int(step.limits.layout in (PassLayout.FOLDED, PassLayout.SHARED))
        self.work = 0.0
        self._rows = 0
        self._widths = np.zeros(step.widths.shape[1], np.int64)
        self._shared = step.shared_within
        """For each row of the step, the tokens that it would not add to this pass."""

    def add(self, example: int, tokens: np.ndarray, work: np.ndarray) -> None:
        """`tokens` and `work` are what `sizes_with_each` has returned."""
        step = self._step
        self.members.append(example)
        self.tokens, self.work = int(tokens[example]), float(work[example])
        self._rows += step.rows[example]
        self._widths = np.maximum(self._widths, step.widths[example])
        if step.limits.layout is PassLayout.SHARED:
            for row in step.first_rows[example] + np.arange(step.rows[example]):
                self._shared = np.maximum(self._shared, step.prefixes.shared_with(row))

    def sizes_with_each(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each example the tokens and the work that this pass would have with it."""
        step, limits = self._step, self._step.limits
        if limits.layout is PassLayout.PADDED:
            rows, width = self._shape_with_each()
            return rows * width, rows * limits.work_of(width)
        tokens, work = self.tokens + step.tokens, self.work + step.work
        if limits.layout is PassLayout.SHARED:
            tokens -= step.sum_of_rows(self._shared)
            work -= step.sum_of_rows(limits.work_of(self._shared))
        return tokens, work

    def has_room_for_each(self, tokens: np.ndarray) -> np.ndarray:
        limits = self._step.limits
        has_room = np.full(len(tokens), len(self.members) != limits.examples)
        if limits.tokens is not None:
            has_room &= tokens <= limits.tokens
        if limits.padded_tokens is not None and limits.layout is not PassLayout.JOINED:
            rows, width = self._shape_with_each()
            has_room &= rows * width <= limits.padded_tokens
        return has_room

    def _shape_with_each(self) -> tuple[np.ndarray, np.ndarray]:
        return self._rows + self._step.rows, np.maximum(self._widths, self._step.widths).sum(axis=1)


def _best_of(allowed: np.ndarray, scores: np.ndarray) -> int:
    candidates = np.flatnonzero(allowed)
    return int(candidates[scores[candidates].argmax()])
