"""Rows of different lengths in one flat buffer.

Moving rows costs one memcpy per row: the buffer is lent to Arrow as binary values, whose `take` copies whole rows,
where `take` on a list array copies element by element.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

INT32_MAX = 2**31 - 1
_BLOCK = 2**18


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return where each row starts, followed by where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return `arange(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def where_equal(values: np.ndarray, value: int) -> np.ndarray:
    """Return where the value occurs. It goes block by block, so that the flags stay in the processor's cache."""
    starts = range(0, max(1, len(values)), _BLOCK)
    return np.concatenate([start + np.flatnonzero(values[start : start + _BLOCK] == value) for start in starts])


def groups_of(owners: np.ndarray) -> dict[int, np.ndarray]:
    """Return the places at which each value occurs, by ascending value."""
    order = np.argsort(owners, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
    return {int(owners[group[0]]): group for group in groups if len(group)}


@dataclass(frozen=True)
class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`. Offsets are int64 and run from 0 to `len(values)`.

    The values may be a read-only view of an Arrow buffer.
    """

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray) -> Ragged:
        return cls(values, offsets_of(lengths))

    @classmethod
    def from_arrow(cls, array: pa.Array | pa.ChunkedArray) -> Ragged:
        """Read a list array of numbers, without a copy when it has one chunk. A null row is empty."""
        if isinstance(array, pa.ChunkedArray):
            return cls.concatenate([cls.from_arrow(chunk) for chunk in array.chunks or [array.combine_chunks()]])
        lengths = pc.list_value_length(array)
        lengths = lengths.fill_null(0) if lengths.null_count else lengths
        return cls.from_lengths(array.flatten().to_numpy(zero_copy_only=False), lengths.to_numpy())

    @classmethod
    def from_strings(cls, texts: pa.LargeStringArray) -> Ragged:
        """Return the UTF-8 bytes of each text, without a copy. The bytes of a null text are arbitrary."""
        _, offset_buffer, data = texts.buffers()
        if len(texts) == 0:
            return cls(np.empty(0, np.uint8), np.zeros(1, np.int64))
        offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, texts.offset * 8)
        return cls(np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0])

    @classmethod
    def concatenate(cls, parts: Sequence[Ragged]) -> Ragged:
        if len(parts) == 1:
            return parts[0]
        values = np.concatenate([part.values for part in parts])
        return cls.from_lengths(values, np.concatenate([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def with_values(self, values: np.ndarray) -> Ragged:
        """Return other values in the same rows."""
        return Ragged(values, self.offsets)

    def take(self, rows: np.ndarray) -> Ragged:
        return self.gather(self.offsets[rows], self.offsets[rows + 1])

    def slice_rows(self, starts: np.ndarray | int, stops: np.ndarray | int) -> Ragged:
        """Return `row[start:stop]` of every row, for bounds that are not negative."""
        lengths = self.lengths
        stops = np.minimum(stops, lengths)
        starts = np.minimum(starts, stops)
        if np.array_equal(stops - starts, lengths):
            return self
        return self.gather(self.offsets[:-1] + starts, self.offsets[:-1] + stops)

    def gather(self, starts: np.ndarray, stops: np.ndarray) -> Ragged:
        """Return one row for each stretch `values[start:stop]`, in any order. Adjoining stretches are not copied."""
        offsets = offsets_of(stops - starts)
        if offsets[-1] == 0:
            return Ragged(self.values[:0], offsets)
        if starts.min() < 0 or stops.max() > len(self.values) or (stops < starts).any():
            raise IndexError("a stretch lies outside the buffer")
        if (starts[1:] == stops[:-1]).all():
            return Ragged(self.values[starts[0] : stops[-1]], offsets)
        # Odd slots are the stretches. The even slots between them are never read.
        bounds = np.empty(2 * len(starts) + 2, np.int64)
        bounds[0], bounds[1:-1:2], bounds[2:-1:2], bounds[-1] = 0, starts, stops, len(self.values)
        bounds *= self.values.itemsize
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(np.ascontiguousarray(self.values).view(np.uint8))]
        slots = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
        taken = pc.take(slots, np.arange(1, len(bounds) - 1, 2), boundscheck=False)
        return Ragged(np.frombuffer(taken.buffers()[2], self.values.dtype, offsets[-1]), offsets)

    def count_nonzero(self, starts: np.ndarray | None = None, stops: np.ndarray | None = None) -> np.ndarray:
        """Return how many values are true in each row, or in each stretch `values[start:stop]`."""
        if starts is None or stops is None:
            starts, stops = self.offsets[:-1], self.offsets[1:]
        # A prefix sum over words of 64 flags, which is 64 times smaller than one over the flags.
        words = np.packbits(self.values.astype(bool, copy=False), bitorder="little")
        words = np.concatenate([words, np.zeros(8 - len(words) % 8, np.uint8)]).view("<u8")
        before_word = offsets_of(np.bitwise_count(words))

        def before(positions: np.ndarray) -> np.ndarray:
            lower_bits = (np.uint64(1) << (positions % 64).astype(np.uint64)) - np.uint64(1)
            return before_word[positions // 64] + np.bitwise_count(words[positions // 64] & lower_bits)

        return before(stops) - before(starts)

    def to_arrow(self) -> pa.ListArray | pa.LargeListArray:
        """Return a list array over the same values. It is a large one only when 32-bit offsets would overflow."""
        if len(self.values) > INT32_MAX:
            return pa.LargeListArray.from_arrays(self.offsets, self.values)
        return pa.ListArray.from_arrays(self.offsets.astype(np.int32), self.values)

    def to_bytes(self) -> list[bytes]:
        return self.to_strings().view(pa.large_binary()).to_pylist()

    def to_strings(self) -> pa.LargeStringArray:
        """Return rows of valid UTF-8 bytes as text, without a copy."""
        buffers = [None, pa.py_buffer(np.ascontiguousarray(self.offsets)), pa.py_buffer(self.values)]
        return pa.Array.from_buffers(pa.large_string(), len(self), buffers)


@dataclass(frozen=True)
class Spans:
    """Span `i` covers UTF-8 bytes `starts[i]` up to `stops[i]` of text `rows[i]`, counted from that text's start.

    All three are int64. Spans are sorted by row and then by start, and do not overlap.
    """

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    given_values: np.ndarray | None = None

    @property
    def values(self) -> np.ndarray:
        """What each span gives its tokens in a mask: True, or a number above 0. A token gets the largest."""
        return np.ones(len(self.rows), bool) if self.given_values is None else self.given_values

    def where(self, chosen: np.ndarray) -> Spans:
        return Spans(self.rows[chosen], self.starts[chosen], self.stops[chosen], self.values[chosen])

    def of_rows(self, rows: np.ndarray) -> Spans:
        """Return the spans for a batch of just these rows, which are in ascending order."""
        own = self.where(np.isin(self.rows, rows))
        return Spans(np.searchsorted(rows, own.rows), own.starts, own.stops, own.values)


def common_lengths(first: Ragged, second: Ragged) -> np.ndarray:
    """For each row, the number of leading values that are equal."""
    lengths = np.minimum(first.lengths, second.lengths)
    first, second = first.slice_rows(0, lengths), second.slice_rows(0, lengths)
    differences = np.append(np.flatnonzero(first.values != second.values), len(first.values))
    starts = first.offsets[:-1]
    return np.minimum(differences[np.searchsorted(differences, starts)] - starts, lengths)
