"""Splits text as the O200k pattern does, without a regex engine.

One pass gives every byte the classes of its character, and a second follows the pattern's alternatives over those
classes; both are linear. What class a character is in is asked of `regex`, once per distinct character in a batch, so
the two cannot disagree about Unicode.
"""

import sys

import numpy as np
import pyarrow as pa
import regex

from arrowfeed.core.ragged import Ragged
from arrowfeed.vocab.jit import inlined, kernel

_PREFIX = r"[^\r\n\p{L}\p{N}]"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOL = r"[^\s\p{L}\p{N}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = "|".join(
    [
        f"{_PREFIX}?{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_PREFIX}?{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        rf" ?{_SYMBOL}+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

_CLASSES = [regex.compile(each) for each in (_PREFIX, _UPPER, _LOWER, _SYMBOL, r"\p{N}", r"\s", r"[\r\n]", r"[\r\n/]")]
PREFIX, UPPER, LOWER, SYMBOL, NUMBER, WHITE_SPACE, NEWLINE, TRAILER = (1 << bit for bit in range(len(_CLASSES)))

_BLANK, _APOSTROPHE = b" '"
_ONE_LETTER = tuple(b"stmd")
_TWO_LETTERS = tuple(int.from_bytes(letters, "big") for letters in (b"re", b"ve", b"ll"))
_LONG_S = int.from_bytes("ſ".encode(), "big")  # matches "s" when case is ignored

# By code point; 0 until the character is first met. Threads that race here write equal values.
_classes_of = np.zeros(sys.maxunicode + 1, np.uint8)


def split_o200k(texts: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
    """All the words, over the texts' own buffer, and how many each text has."""
    utf8 = Ragged.from_strings(texts)
    data = utf8.values.view()
    data.flags.writeable = False  # or numba would compile once for each kind of buffer
    bounds = np.empty(len(data) + 1, np.int64)
    lengths = np.empty(len(texts), np.int64)
    words = _find_words(data, _classes(data), utf8.offsets, bounds, lengths)
    return Ragged(data, bounds[: words + 1]).to_strings(), lengths


def _classes(data: np.ndarray) -> np.ndarray:
    classes = np.empty(len(data), np.uint8)
    unknown = np.zeros(len(_classes_of), np.bool_)
    while _classify(data, _classes_of, classes, unknown):
        for point in np.flatnonzero(unknown).tolist():
            _classes_of[point] = sum(1 << bit for bit, pattern in enumerate(_CLASSES) if pattern.match(chr(point)))
    return classes


@kernel
def _classify(data: np.ndarray, classes_of: np.ndarray, classes: np.ndarray, unknown: np.ndarray) -> bool:
    """Fill `classes`. True if that met characters of no known class, which are then marked in `unknown`."""
    incomplete = False
    at = 0
    while at < len(data):
        point, size = np.int64(data[at]), _size(data[at])
        if size > 1:
            point &= 0x7F >> size
            for following in range(at + 1, at + size):
                point = point << 6 | data[following] & 0x3F
        found = classes[at] = classes_of[point]
        for following in range(at + 1, at + size):
            classes[following] = found
        if found == 0:
            unknown[point] = incomplete = True
        at += size
    return incomplete


@kernel
def _find_words(
    data: np.ndarray, classes: np.ndarray, offsets: np.ndarray, bounds: np.ndarray, lengths: np.ndarray
) -> int:
    words = bounds[0] = 0
    for row in range(len(lengths)):
        before = words
        while bounds[words] < offsets[row + 1]:
            bounds[words + 1] = _word_end(data, classes, bounds[words], offsets[row + 1])
            words += 1
        lengths[row] = words - before
    return words


@inlined
def _word_end(data: np.ndarray, classes: np.ndarray, start: int, stop: int) -> int:
    first, second = classes[start], start + _size(data[start])
    letters = second if first & PREFIX else start
    upper_end = _skip(classes, letters, stop, UPPER)
    end = _skip(classes, upper_end, stop, LOWER)
    while end > letters and not classes[end - 1] & LOWER:  # the upper run gives characters back until one is lower too
        end -= 1
    if end > letters or first & LOWER:  # a mark can be the prefix or, failing that, the whole lower run
        return _contraction_end(data, end, stop)
    if upper_end > letters:
        return _contraction_end(data, upper_end, stop)
    if first & NUMBER:
        for _ in range(2):
            if second < stop and classes[second] & NUMBER:
                second += _size(data[second])
        return second
    symbols = second if data[start] == _BLANK else start
    end = _skip(classes, symbols, stop, SYMBOL)
    if end > symbols:
        return _skip(classes, end, stop, TRAILER)
    return _space_end(data, classes, start, stop)


@inlined
def _space_end(data: np.ndarray, classes: np.ndarray, start: int, stop: int) -> int:
    end = _skip(classes, start + _size(data[start]), stop, WHITE_SPACE)
    for at in range(end, start, -1):
        if classes[at - 1] & NEWLINE:
            return at
    last = end - 1
    while data[last] & 0xC0 == 0x80:
        last -= 1
    return end if end == stop or last == start else last  # the last space is left for the next word


@inlined
def _contraction_end(data: np.ndarray, at: int, stop: int) -> int:
    if at + 1 < stop and data[at] == _APOSTROPHE:
        if data[at + 1] | 0x20 in _ONE_LETTER:
            return at + 2
        if at + 2 < stop:
            pair = np.int64(data[at + 1]) << 8 | data[at + 2]
            if pair | 0x2020 in _TWO_LETTERS or pair == _LONG_S:
                return at + 3
    return at


@inlined
def _skip(classes: np.ndarray, at: int, stop: int, wanted: int) -> int:
    while at < stop and classes[at] & wanted:
        at += 1
    return at


@inlined
def _size(lead: int) -> int:
    """The length of the UTF-8 sequence that starts with this byte."""
    return 1 if lead < 0x80 else 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
