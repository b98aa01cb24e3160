"""Text without its case, spacing and punctuation: as a run of letters, or as a hash of each word.

Digits count as letters. Where a script writes no spaces, each character is a word. Only the rows that are not ASCII
become Python objects.
"""

import unicodedata
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.ragged import Ragged, offsets_of, ranges

ODD = np.random.default_rng(0).integers(2**63, size=8, dtype=np.uint64) * 2 + 1
"""Multipliers for hashing."""

_SEPARATOR, _LETTER, _WORD = range(3)
_FOLDED_BYTES = bytes(byte if byte > 127 else ord(chr(byte).lower()) * chr(byte).isalnum() for byte in range(256))
_WITHOUT_SPACES = ("THAI", "LAO", "KHMER", "MYANMAR")


def _normalized(texts: pa.LargeStringArray) -> pa.LargeStringArray:
    """The case of ASCII is left to `Folded`, which is faster at it."""
    others = pc.invert(pc.string_is_ascii(texts))
    folded = [unicodedata.normalize("NFKC", text).casefold() for text in texts.filter(others).to_pylist()]
    return pc.replace_with_mask(texts, others, pa.array(folded, texts.type)) if folded else texts


class Folded:
    """UTF-8 in lower case, with zeros in the place of all that is no letter."""

    def __init__(self, texts: pa.LargeStringArray) -> None:
        self.given, self.texts = texts, _normalized(texts)
        rows = Ragged.from_strings(self.texts)
        self._bytes = rows.with_values(np.frombuffer(bytearray(rows.values).translate(_FOLDED_BYTES), np.uint8))
        values = self._bytes.values
        leads = np.flatnonzero(values >= 0xC0)
        widths = 2 + (values[leads] >= 0xE0) + (values[leads] >= 0xF0)
        characters, which = np.unique(_first_bytes(eight_bytes(values)[leads], widths), return_inverse=True)
        kinds = np.array(list(map(_kind_of, characters.tolist())), np.int8)[which]
        values[ranges(leads[kinds == _SEPARATOR], widths[kinds == _SEPARATOR])] = 0
        self._breaks = np.concatenate([rows.offsets, leads[kinds == _WORD], (leads + widths)[kinds == _WORD]])

    def letters(self) -> Ragged:
        kept = np.frombuffer(self._bytes.values.tobytes().translate(None, b"\0"), np.uint8)
        return Ragged.from_lengths(kept, self._bytes.count_nonzero())

    def words(self) -> Ragged:
        """A hash of each word."""
        values = self._bytes.values
        is_letter, is_break = values != 0, np.ones(len(values) + 1, bool)
        is_break[1:-1] = is_letter[1:] != is_letter[:-1]
        is_break[self._breaks] = True
        starts, stops = np.flatnonzero(is_break[:-1] & is_letter), np.flatnonzero(is_break[1:] & is_letter) + 1
        lengths, eight = stops - starts, eight_bytes(values)
        hashes, long = _first_bytes(eight[starts], np.minimum(lengths, 8)), np.flatnonzero(lengths > 8)
        hashes[long] += mixed(eight[stops[long] - 8] + lengths[long].astype(np.uint64))
        if len(longer := np.flatnonzero(lengths > 16)):
            hashes[longer] += _middles(eight, starts[longer], lengths[longer])
        return Ragged(mixed(hashes), np.searchsorted(starts, self._bytes.offsets))


def _middles(eight: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A hash of what lies between the first and the last eight bytes of each word, such as a strand of DNA."""
    counts = (lengths - 9) // 8
    numbers = ranges(np.ones(len(counts), np.int64), counts)
    blocks = mixed(mixed(eight[np.repeat(starts, counts) + 8 * numbers]) + numbers.astype(np.uint64) * ODD[1])
    return np.add.reduceat(blocks, offsets_of(counts)[:-1])


def eight_bytes(values: np.ndarray) -> np.ndarray:
    """For each byte, the number that it forms with the next seven."""
    padded = np.concatenate([values, np.zeros(8, np.uint8)])
    return np.ndarray(len(values) + 1, "<u8", padded.data, strides=(1,))


def mixed(numbers: np.ndarray) -> np.ndarray:
    """Every bit of a number then has an effect on the high bits and on the low ones."""
    numbers = (numbers ^ (numbers >> 32)) * ODD[0]
    return numbers ^ (numbers >> 32)


def _first_bytes(eights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return eights << (64 - 8 * counts).astype(np.uint64)


@cache
def _kind_of(utf8: int) -> int:
    character = utf8.to_bytes(8, "little").lstrip(b"\0").decode()
    category = unicodedata.category(character)
    if category[0] not in "LMN" and category != "So":
        return _SEPARATOR
    is_wide = unicodedata.east_asian_width(character) == "W"
    return _WORD if is_wide or unicodedata.name(character, "").startswith(_WITHOUT_SPACES) else _LETTER
