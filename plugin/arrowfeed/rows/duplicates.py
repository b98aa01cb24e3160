"""Rows that nearly repeat an earlier one.

A row is the set of its runs of five words, or shingles. MinHash over those that few other rows share proposes some
earlier rows for each, and their exact similarity decides. The cost is a few sorts of one number for each row.

Text that many rows share is an instruction if each adds something to it. If they add next to nothing, it is a page that
was often copied. Such a row is called a copy here, and two copies are compared on their whole text.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_hexdigest

from arrowfeed.core.ragged import Ragged, offsets_of, ranges
from arrowfeed.core.tables import owners_of
from arrowfeed.rows.shared_text import SharedText
from arrowfeed.rows.words import ODD, Folded, eight_bytes
from arrowfeed.schema.content import ANSWERS, CONTEXT, PARTS, PROMPT, VERDICT

HASHES = 96
SHINGLE_WORDS = 5
ANSWERS_ALIKE = 0.5
"""The similarity that the answers need too, so that a long prompt does not make two answers look like one."""
SHORT_ANSWER_WORDS = 10
"""Rows may share a long instruction and an answer as short as this. Such rows must have the same words."""
PASSAGE_WORDS = 8
"""Two rows say different things if each has a passage of this length that the other lacks."""
END_WORDS = 50
"""In a document, such a passage counts only this close to an end, where a question and its answer would stand."""
ANSWER_BYTES, ANSWER_SHINGLES = 200, 16
"""A text with a question or an answer's label in its last bytes is like another only if their last shingles agree."""

_SIGNS = "[-+*/^<>×÷−≠≤≥]"
_OPERATOR = re.compile(rf"{_SIGNS}(?= ?\d)|(?<= ){_SIGNS}(?= )")
_MAY_HAVE_OPERATOR = rf"{_SIGNS} ?\d| {_SIGNS} "
_SHORT_BYTES = 200
_ANSWER_MARK = (
    r"(?i)\?| = | -> |\[/inst\]|\bassistant\b"
    r"|\b(a|answer|response|output|result|solution|completion|label|class|category|sentiment|translation) ?:"
)

_MULTIPLIERS = np.random.default_rng(1).integers(2**31, size=HASHES, dtype=np.uint32) * 2 + 1
# An estimate from 96 hashes has a standard deviation of 0.05 at most.
_ESTIMATE_MARGIN = 0.15
_MOST_CANDIDATES, _MOST_ROUNDS = 4, 10
_PAIRS_AT_ONCE = 2**16


def words_of(folded: Folded, *, are_prompts: bool) -> Ragged:
    """Signs count where they say much: in a part without a letter, such as "-1.5", and in a short part or a prompt.

    `are_prompts` says that the rows ask for an answer, and are not plain documents.
    """
    content, words = folded.texts, folded.words()
    counts_operators = pc.binary_length(content).to_numpy() < _SHORT_BYTES
    counts_operators[PROMPT::PARTS] |= are_prompts
    # The class of all letters takes long to compile.
    has_signs = pc.match_substring_regex(content, "^[^a-zA-Z]+$").to_numpy(zero_copy_only=False)
    has_operator = pc.match_substring_regex(content.filter(counts_operators), _MAY_HAVE_OPERATOR)
    has_signs[counts_operators] |= has_operator.to_numpy(zero_copy_only=False)
    if not has_signs.any():
        return words
    texts = map(_spelled, content.filter(has_signs).to_pylist(), counts_operators[has_signs].tolist())
    spelled = Folded(pa.array(texts, content.type)).words()
    order = np.arange(len(words))
    order[has_signs] = len(words) + np.arange(len(spelled))
    return Ragged.concatenate([words, spelled]).take(order)


def _spelled(text: str, counts_operators: bool) -> str:
    if not any(map(str.isalpha, text)):
        return xxh3_64_hexdigest("".join(text.split()).encode())
    return _OPERATOR.sub(lambda sign: f" sign{ord(sign[0])} ", text) if counts_operators else text


def ends_in_answer(folded: Folded) -> np.ndarray:
    """For each row, whether the end of its text looks like a question with a short answer."""
    parts = Ragged.from_strings(folded.texts)
    starts, stops = parts.offsets[PROMPT:-1:PARTS], parts.offsets[VERDICT::PARTS]
    ends = parts.gather(np.maximum(starts, stops - ANSWER_BYTES), stops)
    # The cut may fall inside a character, so these are bytes and not text.
    return pc.match_substring_regex(ends.to_strings().view(pa.large_binary()), _ANSWER_MARK).to_numpy(
        zero_copy_only=False
    )


def shingles_of(words: Ragged, *, are_prompts: bool) -> Ragged:
    """A hash of each run of five words. A shorter text is one run.

    A prompt also has the runs that its end cuts short, so it weighs as it would in one text with its answer.
    """
    hashes, lengths = np.append(words.values, np.zeros(SHINGLE_WORDS, np.uint64)), words.lengths
    runs: Any = sum(hashes[at : at + len(words.values)] * ODD[at] for at in range(SHINGLE_WORDS))
    tails = np.minimum(lengths, SHINGLE_WORDS - 1)
    starts, ends = ranges(words.offsets[1:] - tails, tails), np.repeat(words.offsets[1:], tails)
    runs[starts] = sum(hashes[starts + at] * ODD[at] * (starts + at < ends) for at in range(SHINGLE_WORDS))
    counts = np.maximum(lengths - SHINGLE_WORDS + 1, lengths > 0)
    if are_prompts:
        counts[PROMPT::PARTS] = lengths[PROMPT::PARTS]
    return words.with_values((runs >> 32).astype(np.uint32)).slice_rows(0, counts)


def signatures_of(shingles: Ragged, are_prompts: np.ndarray, shared: SharedText) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the low byte of the smallest value that each hash function gives its dialogue's own shingles.

    Also returns which rows are copies, of which all shingles count. One word of its own may be a prompt's whole task,
    so a row with such a prompt is no copy.
    """
    dialogues = _parts(shingles, np.arange(len(shingles) // PARTS), PROMPT, PARTS)
    is_own = dialogues.with_values(~shared.has(dialogues.values))
    starts, lengths = dialogues.offsets[:-1], shingles.lengths.reshape(-1, PARTS)
    asks = are_prompts | (lengths[:, ANSWERS].sum(axis=1) > 0)
    has_own_prompt = asks & (is_own.count_nonzero(starts, starts + lengths[:, PROMPT]) > 0)
    are_copies = ~has_own_prompt & ~_has_passage(is_own, np.ones(len(dialogues), bool))
    counts = is_own.values | np.repeat(are_copies, dialogues.lengths)
    own = Ragged.from_lengths(dialogues.values[counts], dialogues.with_values(counts).count_nonzero())
    filled = own.lengths > 0
    smallest, hashed = np.zeros((HASHES, np.count_nonzero(filled)), np.uint32), np.empty_like(own.values)
    starts, signatures = own.offsets[:-1][filled], np.zeros((len(own), HASHES), np.uint8)
    for multiplier, minima in zip(_MULTIPLIERS, smallest, strict=True):
        np.minimum.reduceat(np.multiply(own.values, multiplier, out=hashed), starts, out=minima)
    signatures[filled] = smallest.T
    return signatures, are_copies


def candidates(
    signatures: np.ndarray, manners: np.ndarray, threshold: float, fixed: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a row and an earlier one of its manner that may be as similar as `threshold`, the likeliest first.

    Among the rows that agree in a band of hashes, each is paired with the first and with the one before it. So a band
    that very many rows share costs no more than any other. With `fixed`, a pair is one of that many first rows and one
    of the rest.
    """
    count, width = len(signatures), 6 if threshold >= 0.8 else 4
    numbers, best = np.arange(count, dtype=np.uint64), np.empty((3, 0), np.int64)
    for start in range(0, HASHES, width):
        band = eight_bytes(signatures[:, start : start + width].ravel())[:-1:width] & np.uint64(2 ** (8 * width) - 1)
        keys = np.sort(((band + manners) * ODD[0] >> 32 << 32) | numbers)
        rows, is_first = (keys & 0xFFFFFFFF).astype(np.int64), np.diff(keys >> 32, prepend=np.uint64(2**32)) != 0
        later = np.flatnonzero(~is_first)
        firsts = np.flatnonzero(is_first)[np.cumsum(is_first)[later] - 1]
        pairs = rows[np.concatenate([[later, firsts], [later, later - 1]], axis=1)]
        is_wanted = manners[pairs[0]] == manners[pairs[1]]
        if fixed is not None:
            is_wanted &= (pairs[0] >= fixed) & (pairs[1] < fixed)
        pairs = pairs[:, is_wanted]
        agreed = np.zeros(pairs.shape[1], np.int64)
        for at in (slice(first, first + _PAIRS_AT_ONCE) for first in range(0, len(agreed), _PAIRS_AT_ONCE)):
            agreed[at] = np.count_nonzero(signatures[pairs[0, at]] == signatures[pairs[1, at]], axis=1)
        likely = np.vstack([pairs, agreed])[:, agreed >= (threshold - _ESTIMATE_MARGIN) * HASHES]
        best = _likeliest(np.concatenate([best, likely], axis=1))
    return best[0], best[1]


def _likeliest(pairs: np.ndarray) -> np.ndarray:
    """Columns of a row, an earlier row and their agreeing hashes: each once, and only the best few for each row."""
    pairs = pairs[:, np.lexsort((pairs[1], -pairs[2], pairs[0]))]
    pairs = pairs[:, np.diff(pairs[:2], prepend=-1).any(axis=0)]
    return pairs[:, np.arange(pairs.shape[1]) - np.searchsorted(pairs[0], pairs[0]) < _MOST_CANDIDATES]


def originals_of(
    count: int, pairs: tuple[np.ndarray, np.ndarray], measure: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the kept row that it repeats or else itself, and their similarity.

    `measure` gives the similarity of pairs, or 0 where they are not alike. A row that is alike only to removed rows is
    compared with the rows that those were removed for, and otherwise stays.
    """
    measured, alike, similarities = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
    waiting = pairs[0] * count + pairs[1]
    for _ in range(_MOST_ROUNDS):
        found = measure(*np.divmod(waiting, count))
        measured = np.concatenate([measured, waiting])
        alike, similarities = np.append(alike, waiting[found > 0]), np.append(similarities, found[found > 0])
        later, earlier = np.divmod(alike, count)
        originals, scores = _first_kept(count, later, earlier, similarities)
        stays = originals[later] == later
        waiting = np.setdiff1d(later[stays] * count + originals[earlier[stays]], measured)
        if not len(waiting):
            break
    return originals, scores


def _first_kept(
    count: int, later: np.ndarray, earlier: np.ndarray, similarities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Go through the rows in order, and remove each for the most similar row that has been kept."""
    originals, scores = np.arange(count), np.ones(count)
    order = np.lexsort((earlier, -similarities, later))
    for row, other, similarity in zip(later[order], earlier[order], similarities[order], strict=True):
        if originals[row] == row and originals[other] == other:
            originals[row], scores[row] = other, similarity
    return originals, scores


@dataclass(frozen=True, kw_only=True)
class Comparison:
    shingles: Ragged
    are_prompts: np.ndarray
    """For each row, whether it asks for an answer."""
    are_copies: np.ndarray
    end_in_answers: np.ndarray
    shared: SharedText
    threshold: float

    def similarities(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The similarity of each pair's dialogues, or 0 if they are no duplicates.

        A system prompt, a list of tools or a document can lower it, because it may hold the task, but never raises it.
        """
        lengths = self.shingles.lengths.reshape(-1, PARTS)
        answers = lengths[:, ANSWERS].sum(axis=1)
        asks = self.are_prompts[rows] | self.are_prompts[others] | (answers[rows] + answers[others] > 0)
        is_whole = self.are_copies[rows] & self.are_copies[others]
        for part in (CONTEXT, PROMPT, VERDICT):  # Of two copies of a chat, only the answers may differ.
            at = np.flatnonzero(is_whole & asks)
            is_whole[at] = self._jaccard(rows[at], others[at], part, part + 1, is_whole[at]) == 1

        def jaccard(at: np.ndarray, start: int, stop: int) -> np.ndarray:
            return self._jaccard(rows[at], others[at], start, stop, is_whole[at])

        found = jaccard(np.arange(len(rows)), PROMPT, PARTS)

        def undecided(part: int) -> np.ndarray:
            return np.flatnonzero((found >= self.threshold) & (lengths[rows, part] + lengths[others, part] > 0))

        at = undecided(CONTEXT)
        found[at] = np.minimum(found[at], jaccard(at, CONTEXT, PARTS))
        for part in ANSWERS:
            at = undecided(part)
            found[at] *= jaccard(at, part, part + 1) >= ANSWERS_ALIKE
        at = undecided(PROMPT)
        found[at] *= ~self._differ_by_passages(rows[at], others[at], (asks | is_whole)[at])
        has_answer = self.end_in_answers[rows] | self.end_in_answers[others]
        at = np.flatnonzero((found >= self.threshold) & has_answer & (is_whole | ~asks))
        found[at] *= self._endings(rows[at]) == self._endings(others[at])
        is_short = (answers > 0) & (answers <= SHORT_ANSWER_WORDS - SHINGLE_WORDS + 1)
        return found * (found >= np.where(is_short[rows] | is_short[others], 1, self.threshold))

    def _differ_by_passages(self, rows: np.ndarray, others: np.ndarray, anywhere: np.ndarray) -> np.ndarray:
        first, second = (_parts(self.shingles, side, PROMPT, PROMPT + 1) for side in (rows, others))
        return _has_passage(_lacking(first, second), anywhere) & _has_passage(_lacking(second, first), anywhere)

    def _endings(self, rows: np.ndarray) -> np.ndarray:
        """Return the sum of each row's last shingles, as a hash of them."""
        texts = _parts(self.shingles, rows, PROMPT, VERDICT)
        last = texts.slice_rows(np.maximum(texts.lengths - ANSWER_SHINGLES, 0), texts.lengths)
        return np.diff(offsets_of(last.values)[last.offsets])

    def _jaccard(self, rows: np.ndarray, others: np.ndarray, start: int, stop: int, is_whole: np.ndarray) -> np.ndarray:
        """Equal sets give 1. Unless a pair is compared whole, what many rows share is left out where both have it."""
        first, second = (_keys(_parts(self.shingles, side, start, stop)) << 1 for side in (rows, others))
        keys = np.sort(np.concatenate([first, second | 1]))
        steps = keys ^ np.append(-2, keys[:-1])
        in_both, in_any = keys[steps == 1], keys[steps >> 1 != 0]
        own = in_both[is_whole[in_both >> 33] | ~self.shared.has((in_both >> 1).astype(np.uint32))]
        own, both, union = (np.bincount(each >> 33, minlength=len(rows)) for each in (own, in_both, in_any))
        return np.where(union > both, own / np.maximum(own + union - both, 1), 1.0)


def _parts(shingles: Ragged, rows: np.ndarray, start: int, stop: int) -> Ragged:
    return shingles.gather(shingles.offsets[PARTS * rows + start], shingles.offsets[PARTS * rows + stop])


def _keys(rows: Ragged) -> np.ndarray:
    """Each shingle with the number of its row."""
    return owners_of(rows.lengths) << 32 | rows.values.astype(np.int64)


def _lacking(rows: Ragged, others: Ragged) -> Ragged:
    """For each shingle of each row, whether the other row lacks it."""
    keys, known = _keys(rows), np.append(np.sort(_keys(others)), -1)
    return rows.with_values(known[known[:-1].searchsorted(keys)] != keys)


def _has_passage(flags: Ragged, anywhere: np.ndarray) -> np.ndarray:
    """For each row, whether all the shingles that touch some passage are flagged, `anywhere` or else near an end."""
    is_bound = np.zeros(len(flags.values) + 1, bool)
    is_bound[1:-1] = flags.values[1:] != flags.values[:-1]
    is_bound[flags.offsets] = True
    starts, stops = np.flatnonzero(is_bound[:-1] & flags.values), np.flatnonzero(is_bound[1:] & flags.values) + 1
    owners = np.searchsorted(flags.offsets, starts, side="right") - 1
    before, after = starts - flags.offsets[owners], flags.offsets[owners + 1] - stops
    # On each side that is not an end of the text, the flagged shingles reach beyond the passage.
    words = stops - starts + (SHINGLE_WORDS - 1) * (1 - (before > 0) - (after > 0))
    counts = (words >= PASSAGE_WORDS) & (anywhere[owners] | (np.minimum(before, after) < END_WORDS))
    return np.bincount(owners[counts], minlength=len(flags)) > 0
