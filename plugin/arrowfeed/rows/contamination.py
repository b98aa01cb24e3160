"""Rows that contain a test question, judged by letters and digits alone.

A question is the set of its runs of 16 letters, without those of any boilerplate. A few rare runs of each question are
its anchors. Training text is looked up in the anchors at every fourth letter, and only the rows that have one are
compared with their question in full.
"""

from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.ragged import Ragged, groups_of, offsets_of, ranges
from arrowfeed.core.tables import owners_of
from arrowfeed.rows.escapes import has_escapes, unescaped
from arrowfeed.rows.words import ODD, Folded, eight_bytes, mixed
from arrowfeed.schema.content import PARTS, PROMPT

RUN, STRIDE = 16, 4
"""A question that is too short for a probe to meet occurs by chance, so it matches only a whole prompt."""
BOILERPLATE_QUESTIONS = 5
"""Boilerplate is 32 letters that this many questions of a benchmark share, or what all of them start or end with."""

_LEAST_BESIDE_BOILERPLATE = 24
_LONGEST_GENERIC = 64
_LONG, _LONG_MAY_LACK = 100, 0.1
_ANCHORS, _TABLE_BITS = 3, 22
_DEEPEST_QUOTING = 3


class Questions:
    """The questions of several benchmarks, numbered through all of them."""

    def __init__(self, benchmarks: Sequence[pa.LargeStringArray]) -> None:
        firsts, own = offsets_of(np.array(list(map(len, benchmarks)))), list(map(_distinct, benchmarks))
        self._numbers = np.concatenate([first + each.numbers for first, each in zip(firsts, own, strict=False)])
        letters = Ragged.concatenate([each.letters for each in own])
        runs, is_needed = _runs(letters.values), np.concatenate([each.is_needed for each in own])
        self._needed = Ragged.from_lengths(runs[is_needed], letters.with_values(is_needed).count_nonzero())
        is_long = np.concatenate([each.stands_alone for each in own]) & (self._needed.lengths >= _LONG)
        self._may_lack = _LONG_MAY_LACK * self._needed.lengths * is_long
        whole = np.flatnonzero((self._needed.lengths < STRIDE) & (letters.lengths > 0))
        self._whole = {letters[question].tobytes(): question for question in whole[::-1].tolist()}
        starts = _anchors(letters, runs, is_needed)
        anchors, owners = runs[ranges(starts, np.full(len(starts), STRIDE))], owners_of(letters.lengths)[starts]
        order = np.argsort(anchors)
        self._anchors, self._owners = anchors[order], np.repeat(owners, STRIDE)[order]
        self._table = np.zeros(2**_TABLE_BITS, bool)
        self._table[self._anchors >> (64 - _TABLE_BITS)] = True

    def found_in(self, content: Folded) -> np.ndarray:
        """For each row, the number of a question that it contains, or -1.

        A row with escapes is searched as it is written and again without them, because `\\times` may be either.
        """
        texts, found = content.given, self._among_letters(content.letters())
        rows = np.arange(len(found))
        for _ in range(_DEEPEST_QUOTING):
            is_quoted = has_escapes(texts).reshape(-1, PARTS).any(axis=1) & (found[rows] < 0)
            quoted = texts.filter(np.repeat(is_quoted, PARTS))
            texts = unescaped(quoted)
            has_changed = pc.not_equal(texts, quoted).to_numpy(zero_copy_only=False).reshape(-1, PARTS).any(axis=1)
            if not has_changed.any():
                break
            rows, texts = rows[is_quoted][has_changed], texts.filter(np.repeat(has_changed, PARTS))
            found[rows] = self._among_letters(Folded(texts).letters())
        return found

    def _among_letters(self, parts: Ragged) -> np.ndarray:
        rows = Ragged(parts.values, parts.offsets[::PARTS])
        found = np.full(len(rows), -1)
        for row in np.flatnonzero(np.isin(parts.lengths[PROMPT::PARTS], list(map(len, self._whole)))).tolist():
            found[row] = self._whole.get(parts[PARTS * row + PROMPT].tobytes(), -1)
        probes = _runs(rows.values, STRIDE)
        hits = np.flatnonzero(self._table[probes >> (64 - _TABLE_BITS)])
        starts, stops = (np.searchsorted(self._anchors, probes[hits], side=side) for side in ("left", "right"))
        owners = np.repeat(np.searchsorted(rows.offsets, hits * STRIDE, side="right") - 1, stops - starts)
        questions = self._owners[ranges(starts, stops - starts)]
        for row, at in groups_of(owners).items():
            runs = np.sort(_runs(rows[row]))
            contained = (each for each in sorted(set(questions[at].tolist())) if self._is_among(each, runs))
            found[row] = next(contained, found[row])
        found[found >= 0] = self._numbers[found[found >= 0]]
        return found

    def _is_among(self, question: int, runs: np.ndarray) -> bool:
        needed = self._needed[question]
        lacking = np.count_nonzero(runs.take(runs.searchsorted(needed), mode="clip") != needed)
        return bool(lacking <= self._may_lack[question])


class _Benchmark(NamedTuple):
    numbers: np.ndarray
    letters: Ragged
    is_needed: np.ndarray
    """For each place, whether a row must have the run that starts there."""
    stands_alone: np.ndarray
    """For each question, whether it says enough without its boilerplate. The others need all their runs."""


def _distinct(texts: pa.LargeStringArray) -> _Benchmark:
    """The questions that repeat no other, since a repeat is no boilerplate."""
    letters = Folded(texts).letters()
    kinds = letters.to_strings().dictionary_encode().indices.to_numpy()
    _, numbers, repeats = np.unique(kinds, return_index=True, return_counts=True)
    letters = letters.take(numbers)
    owners, is_boilerplate = owners_of(letters.lengths), _is_boilerplate(letters)
    is_run = letters.offsets[owners + 1] - np.arange(len(owners)) >= RUN
    is_own = is_run & (_sums(is_boilerplate, RUN) == 0)

    def count(flags: np.ndarray) -> np.ndarray:
        return letters.with_values(flags).count_nonzero()

    stands_alone = (count(is_own) > _LEAST_BESIDE_BOILERPLATE - RUN) & (count(_sums(is_own, STRIDE) == STRIDE) > 0)
    # Such as "Which of these is true?", whose options stand in another column.
    is_generic = (repeats > np.median(repeats[letters.lengths > 0] if len(owners) else repeats)) | (
        count(~is_boilerplate) == 0
    )
    is_generic &= letters.lengths <= _LONGEST_GENERIC
    is_needed = np.where(stands_alone[owners], is_own, is_run) & ~is_generic[owners]
    return _Benchmark(numbers, letters, is_needed, stands_alone)


def _runs(letters: np.ndarray, stride: int = 1) -> np.ndarray:
    """A hash of the 16 letters from each place on. The last ones run past the end."""
    eight = eight_bytes(np.append(letters, np.zeros(8, np.uint8)))
    return (mixed(eight[: len(letters) : stride]) + eight[8 : len(letters) + 8 : stride]) * ODD[1]


def _is_boilerplate(letters: Ragged) -> np.ndarray:
    """For each letter."""
    owners, runs = owners_of(letters.lengths), _runs(letters.values)
    position = np.arange(len(runs)) - letters.offsets[owners]
    left = letters.lengths[owners] - position
    long = np.flatnonzero(left >= 2 * RUN)
    is_shared = np.zeros(len(runs), bool)
    sharing = _questions_with(runs[long] * ODD[2] + runs[long + RUN], owners[long])
    is_shared[long] = sharing >= max(2, min(BOILERPLATE_QUESTIONS, len(letters)))
    is_boilerplate = _sums(is_shared[::-1], 2 * RUN)[::-1] > 0
    if len(letters) >= BOILERPLATE_QUESTIONS:
        texts = [letters[question].tobytes() for question in range(len(letters)) if len(letters[question])]
        opening, closing = commonprefix(texts), commonprefix([text[::-1] for text in texts])  # noqa: RUF071
        is_boilerplate |= (position < len(opening)) | (left <= len(closing))
    return is_boilerplate


def _anchors(letters: Ragged, runs: np.ndarray, is_needed: np.ndarray) -> np.ndarray:
    """Where the rarest four runs in a row start, for each third of each question. A probe meets one of the four."""
    owners, starts = owners_of(letters.lengths), np.flatnonzero(_sums(is_needed, STRIDE) == STRIDE)
    costs, own = _sums(_questions_with(runs, owners), STRIDE)[starts], owners[starts]
    thirds = own * _ANCHORS + (starts - letters.offsets[own]) * _ANCHORS // letters.lengths[own]
    # Of equally rare ones, any is taken: the first words of a question are the least likely to be its own.
    keys = np.minimum(costs, 2**14) << 48 | (runs[starts] >> 48).astype(np.int64) << 32 | starts
    return np.minimum.reduceat(keys, np.flatnonzero(np.diff(thirds, prepend=-1))) & 0xFFFFFFFF


def _questions_with(hashes: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For each hash, how many questions have it. `owners` ascends."""
    order, counts = np.argsort(hashes, kind="stable"), np.zeros(len(hashes), np.int64)
    is_new = np.diff(hashes[order], prepend=~hashes[order[:1]]) != 0
    kinds = np.cumsum(is_new) - 1
    counts[order] = np.bincount(kinds[is_new | (np.diff(owners[order], prepend=-1) != 0)])[kinds]
    return counts


def _sums(values: np.ndarray, width: int) -> np.ndarray:
    """Of each value and those after it, `width` in all."""
    sums = offsets_of(np.append(values, np.zeros(width, values.dtype)))
    return sums[width:-1] - sums[: len(values)]
