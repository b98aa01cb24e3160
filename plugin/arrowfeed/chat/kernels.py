"""String operations on whole columns, each with the result that Python's `str` gives for every value.

A column is a set of views of one UTF-8 buffer, so trimming and splitting only move bounds. Valid UTF-8 can match valid
UTF-8 only at the boundaries of characters, so searches compare bytes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.ragged import Ragged, where_equal

# What `str.strip()` removes. Arrow's own idea of whitespace is different.
PYTHON_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))


@dataclass(eq=False)
class Buffer:
    data: np.ndarray
    _found: dict[bytes, np.ndarray] = field(default_factory=dict)

    def find_all(self, needle: bytes) -> np.ndarray:
        """Every position at which `needle` starts, in order, overlaps included."""
        if needle not in self._found:
            if len(needle) == 1:
                found = where_equal(self.data, needle[0])
            else:
                found = self.find_all(needle[:1])
                found = found[found <= len(self.data) - len(needle)]
                found = found[self.matching(found, needle)]
            self._found[needle] = found
        return self._found[needle]

    def matching(self, positions: np.ndarray, needle: bytes) -> np.ndarray:
        """The indices of the positions at which `needle` starts. It must fit at all of them."""
        matching = np.arange(len(positions))
        if len(positions) == 0 or not needle:
            return matching
        # Several bytes are compared as one number, and the last such word may overlap the one before.
        width = next(width for width in (8, 4, 2, 1) if width <= len(needle))
        words = np.ndarray(len(self.data) - width + 1, f"<u{width}", self.data, strides=1)
        for offset in (*range(0, len(needle) - width, width), len(needle) - width):
            word = int.from_bytes(needle[offset : offset + width], "little")
            matching = matching[words[positions[matching] + offset] == word]
        return matching


@dataclass(frozen=True, eq=False)
class Column:
    buffer: Buffer
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, texts: pa.LargeStringArray) -> Column:
        """Without a copy. A null is empty. Several steps search the same texts, so they share what was found."""
        if (known := _columns.get(id(texts))) is None:
            known = _columns[id(texts)] = cls._view(texts)
            weakref.finalize(texts, _columns.pop, id(texts), None)
        return known

    @classmethod
    def _view(cls, texts: pa.LargeStringArray) -> Column:
        rows = Ragged.from_strings(texts)
        starts, stops = rows.offsets[:-1], rows.offsets[1:]
        if texts.null_count:
            stops = np.where(texts.is_valid().to_numpy(zero_copy_only=False), stops, starts)
        return cls(Buffer(rows.values), starts, stops)

    @property
    def sizes(self) -> np.ndarray:
        return self.stops - self.starts

    def to_arrow(self, rows: np.ndarray | slice = slice(None)) -> pa.LargeStringArray:
        whole = Ragged(self.buffer.data, np.array([0, len(self.buffer.data)]))
        return whole.gather(self.starts[rows], self.stops[rows]).to_strings()


_columns: dict[int, Column] = {}
"""By the id of an array that is alive."""


def has_text(column: Column) -> np.ndarray:
    return column.stops > column.starts


def contains(column: Column, needle: str) -> np.ndarray:
    if len(column.buffer.find_all(needle.encode())) == 0:
        return np.zeros(len(column.starts), bool)
    return _first(column, needle) < column.stops


def occurrences(column: Column, needle: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of the value and the place in the buffer of each occurrence, for values that are in order."""
    places = column.buffer.find_all(needle.encode())
    owners = np.searchsorted(column.starts, places, side="right") - 1
    inside = places + len(needle.encode()) <= column.stops[owners]
    return owners[inside], places[inside]


def count(column: Column, needle: str) -> np.ndarray:
    """`text.count(needle)`, for a needle that cannot overlap itself."""
    found = column.buffer.find_all(needle.encode())
    last_starts = np.maximum(column.stops - len(needle.encode()) + 1, column.starts)
    return np.searchsorted(found, last_starts) - np.searchsorted(found, column.starts)


def starts_with(column: Column, prefix: str) -> np.ndarray:
    return _holds_at(column, column.starts, prefix.encode())


def ends_with(column: Column, suffix: str) -> np.ndarray:
    return _holds_at(column, column.stops - len(suffix.encode()), suffix.encode())


def equals(column: Column, text: str) -> np.ndarray:
    return (column.sizes == len(text.encode())) & starts_with(column, text)


def equals_neighbour(column: Column, other: Column, distance: int) -> np.ndarray:
    """Whether value `i` of one column is value `i + distance` of the other."""
    neighbours = np.clip(np.arange(len(column.starts)) + distance, 0, len(column.starts) - 1)
    equal = column.sizes == other.sizes[neighbours]
    rows = np.flatnonzero(equal)
    equal[rows] = pc.equal(column.to_arrow(rows), other.to_arrow(neighbours[rows])).to_numpy(zero_copy_only=False)
    return equal


def is_start_of(column: Column, text: str) -> np.ndarray:
    """Whether `text` starts with the value and goes on."""
    short = column.sizes < len(text.encode())
    rows = np.flatnonzero(short)
    short[rows] = [text.startswith(value) for value in column.to_arrow(rows).to_pylist()]
    return short


def has_at_least(column: Column, characters: int) -> np.ndarray:
    return pc.utf8_length(column.to_arrow()).to_numpy() >= characters


def before(column: Column, separator: str) -> Column:
    """`text.partition(separator)[0]`"""
    return Column(column.buffer, column.starts, _first(column, separator))


def after(column: Column, separator: str) -> Column:
    """`text.partition(separator)[2]`"""
    starts = np.minimum(_first(column, separator) + len(separator.encode()), column.stops)
    return Column(column.buffer, starts, column.stops)


def remove_prefix(column: Column, prefix: str) -> Column:
    return Column(column.buffer, column.starts + len(prefix.encode()) * starts_with(column, prefix), column.stops)


def lstrip(column: Column, characters: str) -> Column:
    return Column(column.buffer, column.starts + _trimmed_bytes(column, characters, left=True), column.stops)


def rstrip(column: Column, characters: str) -> Column:
    return Column(column.buffer, column.starts, column.stops - _trimmed_bytes(column, characters, left=False))


def join(*parts: Column | str) -> Column:
    texts = [pa.scalar(part, pa.large_string()) if isinstance(part, str) else part.to_arrow() for part in parts]
    return Column.of(pc.binary_join_element_wise(*texts, pa.scalar("", pa.large_string())))


def apply(column: Column, function: Callable[..., str], *arguments: Any) -> Column:
    """Python itself, value by value, for the operations that are too rare to earn a kernel."""
    results = [function(text, *arguments) for text in column.to_arrow().to_pylist()]
    return Column.of(pa.array(results, pa.large_string()))


def _first(column: Column, needle: str) -> np.ndarray:
    """Where in the buffer each value first holds `needle`, which is not empty, or else where the value stops."""
    found = column.buffer.find_all(needle.encode())
    positions = np.append(found, len(column.buffer.data))[np.searchsorted(found, column.starts)]
    return np.where(positions + len(needle.encode()) <= column.stops, positions, column.stops)


def _holds_at(column: Column, positions: np.ndarray, needle: bytes) -> np.ndarray:
    long_enough = np.flatnonzero(column.sizes >= len(needle))
    holds = np.zeros(len(positions), bool)
    holds[long_enough[column.buffer.matching(positions[long_enough], needle)]] = True
    return holds


def _trimmed_bytes(column: Column, characters: str, *, left: bool) -> np.ndarray:
    """Only the values whose outermost byte could belong to one of the characters are handed to Arrow."""
    suspect = np.zeros(256, bool)
    suspect[[character.encode()[0 if left else -1] for character in characters]] = True
    rows = np.flatnonzero(has_text(column))
    rows = rows[suspect[column.buffer.data[column.starts[rows] if left else column.stops[rows] - 1]]]
    trimmed = np.zeros(len(column.starts), np.int64)
    if len(rows):
        kept = (pc.utf8_ltrim if left else pc.utf8_rtrim)(column.to_arrow(rows), characters)
        trimmed[rows] = column.sizes[rows] - pc.binary_length(kept).to_numpy()
    return trimmed


class Formula(NamedTuple):
    """A kernel and its arguments, which are constants or other formulas. Without a kernel, it names a source."""

    kernel: Callable[..., Any] | None
    arguments: tuple[Any, ...]


class View(NamedTuple):
    """A formula's value for the message with this index in its conversation."""

    formula: Formula
    message: int


class Values:
    """Each formula is computed once, for every message, however many shapes and turns use it."""

    def __init__(self, source: Callable[..., Column]) -> None:
        self._source = source
        self._known: dict[Formula, Any] = {}

    def __getitem__(self, formula: Formula) -> Any:
        if (value := self._known.get(formula)) is None:
            arguments = (
                self[argument] if isinstance(argument, Formula) else argument for argument in formula.arguments
            )
            value = self._known[formula] = (formula.kernel or self._source)(*arguments)
        return value
