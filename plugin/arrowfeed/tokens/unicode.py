"""Rows on which gigatoken and tokenizers can disagree, because they know different versions of Unicode."""

import functools
import unicodedata
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa

from arrowfeed.base.ragged import Ragged
from arrowfeed.tokens.buffers import NO_ROWS, any_of, row_maxima, rows_matching

UNSAFE_FILE = Path(__file__).with_name("unsafe_code_points.json")

# No character below U+0300, whose first byte this is, is changed by NFC or combines with the one before it.
_FIRST_COMBINING_BYTE = 0xCC


def rows_with_unsafe_characters(texts: pa.LargeStringArray, *, nfc: bool) -> np.ndarray:
    pattern, lowest_byte = _unsafe(nfc)
    return rows_matching(texts, pattern, _rows_reaching(texts, lowest_byte))


def rows_not_nfc(texts: pa.LargeStringArray) -> np.ndarray:
    rows = _rows_reaching(texts, _FIRST_COMBINING_BYTE)
    if len(rows) == 0:
        return NO_ROWS
    return rows[[not unicodedata.is_normalized("NFC", text) for text in texts.take(rows).to_pylist()]]


def _rows_reaching(texts: pa.LargeStringArray, byte: int) -> np.ndarray:
    """A filter many times faster than the checks that follow it."""
    return np.flatnonzero(row_maxima(Ragged.from_strings(texts)) >= byte)


@functools.cache
def _unsafe(nfc: bool) -> tuple[str, int]:
    """A pattern for the unsafe characters, and the lowest byte that any of them starts with."""
    found = orjson.loads(UNSAFE_FILE.read_bytes())
    ranges = found["regex"] + (found["nfc"] if nfc else [])
    return any_of(ranges), chr(min(ranges)[0]).encode()[0]
