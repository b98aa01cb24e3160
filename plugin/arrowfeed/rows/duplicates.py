"""Rows that repeat an earlier one.

Equal rows are found by a hash. For near ones, MinHash over word 5-grams proposes a few earlier rows for each, and
their exact Jaccard similarity decides. The cost is a few sorts of one number for each row.
"""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from arrowfeed.core.ragged import Ragged, ranges
from arrowfeed.core.tables import owners_of
from arrowfeed.rows.words import ODD, Folded, eight_bytes
from arrowfeed.schema.content import ANSWERS, CONTEXT, PARTS, PROMPT

HASHES = 96
SHINGLE_WORDS = 5
ANSWERS_ALIKE = 0.5
"""The similarity that the answers need too, so that a long prompt does not make two answers look like one."""
SHORT_ANSWER_WORDS = 10
"""Many rows may share a long instruction and an answer as short as this. Such rows must have the same words."""

_OPERATOR = re.compile(r"[-+*/^<>](?= ?\d)|(?<= )[-+*/^<>](?= )")
_SHORT_BYTES = 200

_MULTIPLIERS = np.random.default_rng(1).integers(2**31, size=HASHES, dtype=np.uint32) * 2 + 1
# An estimate from 96 hashes has a standard deviation of 0.05 at most.
_ESTIMATE_MARGIN = 0.15
_MOST_CANDIDATES = 4
_PAIRS_AT_ONCE = 2**16


def row_hashes(parts: Ragged) -> np.ndarray:
    """Of each row's values, through all its parts."""
    data, ends = parts.values.data, parts.offsets[::PARTS].tolist()
    rows = map(data.__getitem__, map(slice, ends, ends[1:]))
    return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, len(ends) - 1)


def exact_hashes(content: pa.LargeStringArray) -> np.ndarray:
    parts = Ragged.from_strings(content)
    return row_hashes(parts) + parts.lengths.astype(np.uint64).reshape(-1, PARTS) @ ODD[:PARTS]


def words_of(folded: Folded) -> Ragged:
    """Signs count where they say much: in a part without a letter, such as "-1.5", and as operators in a short one."""
    content, words = folded.texts, folded.words()
    is_short = pc.less(pc.binary_length(content), _SHORT_BYTES)
    has_operator = pc.match_substring_regex(content.filter(is_short), "[-+*/^<>]")
    has_signs = pc.match_substring_regex(content, "^[^a-zA-Z]+$")  # The class of all letters takes long to compile.
    has_signs = pc.or_(has_signs, pc.replace_with_mask(is_short, is_short, has_operator))
    if not has_signs.true_count:
        return words
    spelled = Folded(pa.array(map(_spelled, content.filter(has_signs).to_pylist()), content.type)).words()
    order = np.arange(len(words))
    order[has_signs.to_numpy(zero_copy_only=False)] = len(words) + np.arange(len(spelled))
    return Ragged.concatenate([words, spelled]).take(order)


def _spelled(text: str) -> str:
    if not any(map(str.isalpha, text)):
        return xxh3_64_hexdigest("".join(text.split()).encode())
    return _OPERATOR.sub(lambda sign: f" sign{ord(sign[0])} ", text) if len(text) < _SHORT_BYTES else text


def shingles_of(words: Ragged) -> Ragged:
    """A hash of each run of five words. A shorter text is one run.

    A prompt before an answer also has the runs that its end cuts short, so it weighs as it would in one text.
    """
    hashes, lengths = np.append(words.values, np.zeros(SHINGLE_WORDS, np.uint64)), words.lengths
    runs: Any = sum(hashes[at : at + len(words.values)] * ODD[at] for at in range(SHINGLE_WORDS))
    tails = np.minimum(lengths, SHINGLE_WORDS - 1)
    starts, ends = ranges(words.offsets[1:] - tails, tails), np.repeat(words.offsets[1:], tails)
    runs[starts] = sum(hashes[starts + at] * ODD[at] * (starts + at < ends) for at in range(SHINGLE_WORDS))
    counts = np.maximum(lengths - SHINGLE_WORDS + 1, lengths > 0)
    answered = PARTS * np.flatnonzero(lengths.reshape(-1, PARTS)[:, ANSWERS].any(axis=1)) + PROMPT
    counts[answered] = lengths[answered]
    return words.with_values((runs >> 32).astype(np.uint32)).slice_rows(0, counts)


def signatures_of(shingles: Ragged) -> np.ndarray:
    """For each row, the low byte of the smallest value that each hash function gives its dialogue."""
    dialogues = _parts(shingles, np.arange(len(shingles) // PARTS), CONTEXT + 1, PARTS)
    filled = np.flatnonzero(dialogues.lengths)
    smallest, hashed = np.zeros((HASHES, len(filled)), np.uint32), np.empty_like(dialogues.values)
    starts, signatures = dialogues.offsets[filled], np.zeros((len(dialogues), HASHES), np.uint8)
    for multiplier, minima in zip(_MULTIPLIERS, smallest, strict=True):
        np.minimum.reduceat(np.multiply(dialogues.values, multiplier, out=hashed), starts, out=minima)
    signatures[filled] = smallest.T
    return signatures


def salted(signatures: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Those with different salts then agree only by chance. A salt of 0 changes nothing."""
    return signatures ^ (salts[:, None] * _MULTIPLIERS.astype(np.uint64) >> 56).astype(np.uint8)


def first_equal(hashes: np.ndarray) -> np.ndarray:
    """For each hash, the place of the first that equals it."""
    _, firsts, which = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[which]


def candidates(signatures: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a row and an earlier one that may be as similar as `threshold`, sorted by the former.

    Among the rows that agree in a band of hashes, each is paired with the first and with the one before it. So a band
    that very many rows share costs no more than any other.
    """
    count, width = len(signatures), 6 if threshold >= 0.8 else 4
    numbers, best = np.arange(count, dtype=np.uint64), np.empty((3, 0), np.int64)
    for start in range(0, HASHES, width):
        band = eight_bytes(signatures[:, start : start + width].ravel())[:-1:width] << (64 - 8 * width)
        keys = np.sort(((band >> (64 - 8 * width)) * ODD[0] >> 32 << 32) | numbers)
        rows, is_first = (keys & 0xFFFFFFFF).astype(np.int64), np.diff(keys >> 32, prepend=np.uint64(2**32)) != 0
        later = np.flatnonzero(~is_first)
        firsts = np.flatnonzero(is_first)[np.cumsum(is_first)[later] - 1]
        pairs = rows[np.concatenate([[later, firsts], [later, later - 1]], axis=1)]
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


def similarities(shingles: Ragged, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The Jaccard similarity of each pair's dialogues, or 0 if their answers differ.

    A system prompt or a list of tools can lower it, because it may hold the task, but never raises it.
    """

    def of(start: int, stop: int, at: Any = slice(None)) -> np.ndarray:
        return _jaccard(_parts(shingles, rows[at], start, stop), _parts(shingles, others[at], start, stop))

    found = of(CONTEXT + 1, PARTS) * np.all([of(part, part + 1) >= ANSWERS_ALIKE for part in ANSWERS], axis=0)
    lengths = shingles.lengths.reshape(-1, PARTS)
    contexts, answers = lengths[:, CONTEXT], lengths[:, ANSWERS].sum(axis=1)
    is_short = (answers > 0) & (answers <= SHORT_ANSWER_WORDS - SHINGLE_WORDS + 1)
    at = np.flatnonzero((found > 0) & (contexts[rows] + contexts[others] > 0))
    found[at] = np.minimum(found[at], of(CONTEXT, PARTS, at))
    return found * ((found == 1) | ~(is_short[rows] | is_short[others]))


def _parts(shingles: Ragged, rows: np.ndarray, start: int, stop: int) -> Ragged:
    return shingles.gather(shingles.offsets[PARTS * rows + start], shingles.offsets[PARTS * rows + stop])


def _jaccard(first: Ragged, second: Ragged) -> np.ndarray:
    """Two empty sets are equal."""
    sides = [
        owners_of(side.lengths) << 33 | side.values.astype(np.int64) << 1 | flag
        for flag, side in enumerate((first, second))
    ]
    keys = np.sort(np.concatenate(sides))
    steps = keys ^ np.append(-2, keys[:-1])
    shared, union = (np.bincount(keys[flags] >> 33, minlength=len(first)) for flags in (steps == 1, steps >> 1 != 0))
    return np.where(union > 0, shared / np.maximum(union, 1), 1.0)
