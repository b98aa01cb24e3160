"""Questions about every row of a batch, and splicing of rows, without a Python object per row."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.ragged import Ragged

Doubts = dict[str, np.ndarray]
"""For each reason, the rows whose fast result cannot be trusted."""

NO_ROWS = np.empty(0, np.int64)
_BLOCK = 2**15
_NOTHING = pa.scalar(b"", pa.large_binary())


def from_lists(rows: Sequence[Sequence[int]]) -> Ragged:
    return Ragged.from_arrow(pa.array(rows, pa.large_list(pa.int32())))


def rows_of(positions: np.ndarray, rows: Ragged) -> np.ndarray:
    """The row of each position in the flat values."""
    return np.searchsorted(rows.offsets, positions, "right") - 1


def row_maxima(rows: Ragged) -> np.ndarray:
    """0 for an empty row."""
    maxima, filled = np.zeros(len(rows), rows.values.dtype), rows.lengths > 0
    maxima[filled] = np.maximum.reduceat(rows.values, rows.offsets[:-1][filled])
    return maxima


def rows_matching(texts: pa.LargeStringArray, pattern: str, among: np.ndarray | None = None) -> np.ndarray:
    matches = pc.match_substring_regex(texts if among is None else texts.take(among), pattern)
    found = np.flatnonzero(matches.to_numpy(zero_copy_only=False))
    return found if among is None else among[found]


def has_prefix(texts: pa.LargeStringArray, prefixes: pa.LargeStringArray) -> np.ndarray:
    beginnings = Ragged.from_strings(texts).slice_rows(0, pc.binary_length(prefixes).to_numpy()).to_strings()
    # As binary, since a text that starts otherwise may have been cut inside a character.
    equal = pc.equal(beginnings.view(pa.large_binary()), prefixes.view(pa.large_binary()))
    return equal.to_numpy(zero_copy_only=False)


def after_bytes(texts: pa.LargeStringArray, skipped_bytes: np.ndarray) -> pa.LargeStringArray:
    data = Ragged.from_strings(texts)
    return data.slice_rows(skipped_bytes, data.lengths).to_strings()


def literal(text: str) -> str:
    """A pattern for Arrow's regex engine that matches just this text."""
    return "".join(f"\\x{{{ord(character):X}}}" for character in text)


def any_of(code_points: Iterable[Sequence[int]]) -> str:
    """A pattern for one character in any of these inclusive ranges."""
    return "[" + "".join(f"{literal(chr(first))}-{literal(chr(last))}" for first, last in code_points) + "]"


def look_up(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return `table[ids]`. It goes block by block, so that numpy's 64-bit copy of the ids stays in the cache."""
    found = np.empty(len(ids), table.dtype)
    for start in range(0, len(ids), _BLOCK):
        table.take(ids[start : start + _BLOCK], out=found[start : start + _BLOCK], mode="wrap")
    return found


def as_binary(ids: Ragged) -> pa.LargeBinaryArray:
    """Each row's ids as one binary value, which Arrow moves with one memcpy."""
    buffers = [None, pa.py_buffer(ids.offsets * 4), pa.py_buffer(np.ascontiguousarray(ids.values))]
    return pa.Array.from_buffers(pa.large_binary(), len(ids), buffers)


def from_binary(rows: pa.LargeBinaryArray) -> Ragged:
    data = Ragged.from_strings(rows)
    return Ragged(data.values.view(np.int32), data.offsets // 4)


def joined(first: Ragged, second: Ragged) -> Ragged:
    return from_binary(pc.binary_join_element_wise(as_binary(first), as_binary(second), _NOTHING))


def framed(ids: Ragged, opening: list[int], closing: list[int]) -> Ragged:
    if not opening and not closing:
        return ids
    first, last = as_binary(from_lists([opening, closing]))
    return from_binary(pc.binary_join_element_wise(first, as_binary(ids), last, _NOTHING))


def with_rows_replaced(old: Ragged, rows: np.ndarray, new: Ragged) -> Ragged:
    """`old`, with `new` in place of these rows."""
    order = np.arange(len(old))
    order[rows] = len(old) + np.arange(len(rows))
    return Ragged.concatenate([old, new]).take(order)
