"""Which file and line each loaded row came from.

A Dataset has no place for this that outlives `select` or `shuffle`, but those share its buffers. So a row is
recognised by the address of its buffer, and the buffers keep their `_Origin` alive for just as long as they exist.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
import pyarrow as pa

from arrowfeed.io.compat import indices_of, positions_of, shards_of
from arrowfeed.io.dataset_rows import DatasetRows

if TYPE_CHECKING:
    from datasets import Dataset

PLACE = "__arrowfeed_place__"
"""The stored column of each row's line, which the Dataset does not show."""


@dataclass
class Contents:
    """What is stored beside the rows, as JSON values."""

    files: list[tuple[str, str, int]] = field(default_factory=list)
    """The name of each file, whether it has a "line" or a "row" for a place, and how many rows it gave. Rows that
    came from no file have an empty name."""
    skipped: list[str] = field(default_factory=list)

    @property
    def file_ends(self) -> list[int]:
        return list(accumulate(rows for _, _, rows in self.files))

    def describe(self, row: int, place: int, file_ends: list[int] | None = None) -> str:
        name, unit, _ = self.files[bisect_right(file_ends or self.file_ends, row)]
        return f"{name} {unit} {place}" if name else f"{unit} {place}"


class _Origin:
    def __init__(self, streams: Sequence[pa.Buffer], contents: Contents) -> None:
        table = pa.concat_tables(pa.ipc.open_stream(stream).read_all() for stream in streams)
        self.streams, self.contents, self.places = streams, contents, table[PLACE]
        self.file_ends = contents.file_ends
        self.first_row_at = {
            _address(chunk): row
            for column in table.columns
            for chunk, row in zip(column.chunks, accumulate(map(len, column.chunks), initial=0), strict=False)
        }
        self.first_row_at.pop(None, None)

    def place_of(self, row: int) -> str:
        return self.contents.describe(row, self.places[row].as_py(), self.file_ends)


_origins: WeakSet[_Origin] = WeakSet()


def open_traced(streams: Sequence[pa.Buffer], contents: Contents) -> list[pa.Table]:
    """The rows of each Arrow stream, without a copy and without `PLACE`."""
    origin = _Origin(streams, contents)
    _origins.add(origin)
    buffers = (pa.foreign_buffer(stream.address, stream.size, origin) for stream in streams)
    return [pa.ipc.open_stream(buffer).read_all().drop_columns([PLACE]) for buffer in buffers]


def locate_row(dataset: Dataset, row: int) -> str:
    """Gives "FILE line N" for a row that `load_data` read and nothing has copied since, and otherwise "row N"."""
    if (shards := shards_of(dataset)) is not None:
        return shards.place_of(int(dataset.positions_at([row])[0])) or f"row {row}"
    position = int(row) if (indices := indices_of(dataset)) is None else indices[int(row)].as_py()
    for chunk in (column.chunk(0) for column in dataset.data.fast_slice(position, 1).columns):
        if origin := _origin_of(chunk):
            return origin.place_of(origin.first_row_at[_address(chunk)] + chunk.offset)
    return f"row {row}"


def skipped_lines(dataset: Dataset) -> list[str]:
    """The place and fault of each line that `load_data` skipped in the files that these rows are from."""
    if (shards := shards_of(dataset)) is not None:
        return shards.contents.skipped
    origins = dict.fromkeys(_origin_of(chunk) for column in dataset.data.columns for chunk in column.chunks)
    return [line for origin in origins if origin for line in origin.contents.skipped]


def first_file(dataset: Dataset) -> str | None:
    """The first of the files that `load_data` read these rows from, or else that they are mapped from."""
    if (shards := shards_of(dataset)) is not None:
        return next((name for name, _, _ in shards.contents.files), None)
    origins = (_origin_of(chunk) for column in dataset.data.columns for chunk in column.chunks[:1])
    for origin in filter(None, origins):
        return origin.contents.files[0][0] or None
    return next((file["filename"] for file in dataset.cache_files), None)


def files_of_rows(dataset: Dataset) -> tuple[list[str], np.ndarray]:
    """The files that `load_data` read, and for each row the number of its own, or -1 once that is not known."""
    files, numbers, _ = _traced_rows(dataset)
    return [name for name, _ in files], numbers


def places_of_rows(dataset: Dataset) -> tuple[list[tuple[str, str]], np.ndarray, np.ndarray]:
    """Return the name and unit of each file, and each row's file and place. The last file is for the untraced rows."""
    files, numbers, places = _traced_rows(dataset)
    if shards_of(dataset) is not None and files:
        places = DatasetRows(dataset, [PLACE]).read(0, len(dataset))[PLACE].to_numpy()
    is_traced = numbers >= 0
    return (
        [*files, ("", "row")],
        np.where(is_traced, numbers, len(files)),
        np.where(is_traced, places, np.arange(len(dataset))),
    )


def _traced_rows(dataset: Dataset) -> tuple[list[tuple[str, str]], np.ndarray, np.ndarray]:
    """The places of a `StoredDataset` stay in its shards, and are 0 here."""
    files: dict[tuple[str, str], int] = {}

    @cache
    def numbers_of(origin: Any) -> np.ndarray:
        """A large file is listed once for each of its shards."""
        own = [files.setdefault((name, unit), len(files)) if name else -1 for name, unit, _ in origin.contents.files]
        return np.array(own, np.int32)

    shards = shards_of(dataset)
    numbers = np.full(len(dataset.data if shards is None else shards), -1, np.int32)
    places = np.zeros(len(numbers), np.int64)
    if shards is not None and shards.contents.files:
        numbers = np.repeat(numbers_of(shards), [count for _, _, count in shards.contents.files])
    for column in dataset.data.columns if shards is None else ():
        for chunk, start in zip(column.chunks, accumulate(map(len, column.chunks), initial=0), strict=False):
            if len(chunk) and numbers[start] < 0 and (origin := _origin_of(chunk)):
                first = origin.first_row_at[_address(chunk)] + chunk.offset
                listed = np.searchsorted(origin.file_ends, first + np.arange(len(chunk)), "right")
                numbers[start : start + len(chunk)] = numbers_of(origin)[listed]
                places[start : start + len(chunk)] = origin.places.slice(first, len(chunk)).to_numpy()
    if (positions := positions_of(dataset)) is not None:
        numbers, places = numbers[positions], places[positions]
    return list(files), numbers, places


def rows_by_file(dataset: Dataset) -> list[tuple[str, range]]:
    """The rows that each file gave, if the dataset is still as `load_data` made it."""
    if (origin := shards_of(dataset)) is None:
        origins = (_origin_of(chunk) for column in dataset.data.columns for chunk in column.chunks[:1])
        origin = next(filter(None, origins), None)
    if origin is None or positions_of(dataset) is not None or [len(dataset)] != origin.contents.file_ends[-1:]:
        return []
    files = zip(origin.contents.files, origin.contents.file_ends, strict=True)
    found: dict[str, range] = {}
    for (name, _, rows), end in files:  # A large file is listed once for each of its shards.
        is_continued = name in found and found[name].stop == end - rows
        found[name] = range(found[name].start if is_continued else end - rows, end)
    return [(name, own) for name, own in found.items() if own] if sum(map(len, found.values())) == len(dataset) else []


def _origin_of(chunk: pa.Array) -> _Origin | None:
    address = _address(chunk)
    return next((origin for origin in list(_origins) if address in origin.first_row_at), None)


def _address(chunk: pa.Array) -> int | None:
    return next((buffer.address for buffer in chunk.buffers() if buffer is not None and buffer.size), None)
