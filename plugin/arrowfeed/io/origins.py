"""Which file and line each loaded row came from.

A Dataset has no place for this that outlives `select` or `shuffle`, but those share its buffers. So a row is
recognised by the address of its buffer, and the buffers keep their `_Origin` alive for just as long as they exist.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

import numpy as np
import pyarrow as pa

from arrowfeed.io.compat import indices_of, positions_of, shards_of

if TYPE_CHECKING:
    from datasets import Dataset

PLACE = "__arrowfeed_place__"
"""The stored column of each row's line, which the Dataset does not show."""


class InputFile(NamedTuple):
    name: str
    """As the user gave it. It is empty for rows that came from no file."""
    unit: str
    """Whether it has a "line" or a "row" for a place."""
    path: str = ""
    """The name by which it is found from any directory."""
    version: str = ""
    """What it held when it was read (`io/versions.py`)."""


NO_FILE = InputFile("", "row")
"""The place of such a row is its number in the dataset."""


@dataclass(frozen=True)
class Places:
    """Where some rows are from. `owners` has the index of each row's file."""

    files: Sequence[InputFile]
    owners: np.ndarray
    lines: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Places:
        return Places(self.files, self.owners[rows], self.lines[rows])


@dataclass
class Contents:
    """What is stored beside the rows, as JSON values."""

    files: list[tuple[str, str, int]] = field(default_factory=list)
    """The name of each file, its unit, and how many rows it gave. A large file is listed once for each shard."""
    skipped: list[str] = field(default_factory=list)
    versions: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The path and the version of each file, by its name. They are added once all shards have been read."""

    @cached_property
    def file_ends(self) -> np.ndarray:
        return np.cumsum([rows for _, _, rows in self.files], dtype=np.int64)

    @cached_property
    def listed(self) -> list[InputFile]:
        return [InputFile(name, unit, *self.versions.get(name, ())) for name, unit, _ in self.files]

    def places(self, rows: np.ndarray, lines: np.ndarray) -> Places:
        return Places(self.listed, np.searchsorted(self.file_ends, rows, "right"), lines)


class _Origin:
    """It holds its table, so that no other gets those addresses. Without `given`, that has a `PLACE` column."""

    def __init__(self, table: pa.Table, contents: Contents, given: Places | None = None) -> None:
        self._table, self.contents, self._given = table, contents, given
        self.files = contents.listed if given is None else given.files
        self.first_row_at = {_address(chunk): row - chunk.offset for chunk, row in _chunks(table)}
        self.first_row_at.pop(None, None)
        _origins.add(self)

    def places_of(self, chunk: pa.Array) -> Places:
        first = self.first_row_at[_address(chunk)] + chunk.offset
        if self._given is not None:
            return self._given.take(slice(first, first + len(chunk)))
        lines = self._table[PLACE].slice(first, len(chunk)).to_numpy()
        return self.contents.places(np.arange(first, first + len(chunk)), lines)


_origins: WeakSet[_Origin] = WeakSet()


def open_traced(streams: Sequence[pa.Buffer], contents: Contents) -> list[pa.Table]:
    """The rows of each Arrow stream, without a copy and without `PLACE`."""
    origin = _Origin(pa.concat_tables(pa.ipc.open_stream(stream).read_all() for stream in streams), contents)
    buffers = (pa.foreign_buffer(stream.address, stream.size, (stream, origin)) for stream in streams)
    return [pa.ipc.open_stream(buffer).read_all().drop_columns([PLACE]) for buffer in buffers]


def traced_as(copy: Dataset, original: Dataset) -> object:
    """Give each row of `copy` the place of the same row of `original`, for as long as the result is kept."""
    if first_file(original, or_mapped=False) is None or _first_origin(copy) or positions_of(copy) is not None:
        return None
    return _Origin(copy.data.table, Contents(skipped=skipped_lines(original)), places_of_rows(original))


def locate_row(dataset: Dataset, row: int) -> str:
    """Gives "FILE line N" for a row that `load_data` read and nothing has copied since, and otherwise "row N"."""
    place = _place_of(dataset, row)
    file = NO_FILE if place is None else place.files[place.owners[0]]
    if place is None or file == NO_FILE:
        return f"row {row}"
    return f"{file.name} " * bool(file.name) + f"{file.unit} {place.lines[0]}"


def _place_of(dataset: Dataset, row: int) -> Places | None:
    if (shards := shards_of(dataset)) is not None:
        positions = dataset.positions_at([row])
        if shards.sent is not None:
            return _place_of(shards.sent, positions[0])
        return shards.places_at(positions) if shards.contents.files else None
    position = int(row) if (indices := indices_of(dataset)) is None else indices[int(row)].as_py()
    for chunk in (column.chunk(0) for column in dataset.data.fast_slice(position, 1).columns):
        if origin := _origin_of(chunk):
            return origin.places_of(chunk)
    return None


def skipped_lines(dataset: Dataset) -> list[str]:
    """The place and fault of each line that `load_data` skipped in the files that these rows are from."""
    if (shards := shards_of(dataset)) is not None:
        return shards.contents.skipped
    origins = dict.fromkeys(_origin_of(chunk) for chunk, _ in _chunks(dataset.data))
    return [line for origin in origins if origin for line in origin.contents.skipped]


def first_file(dataset: Dataset, *, or_mapped: bool = True) -> str | None:
    """The first of the files that `load_data` read these rows from, or else that they are mapped from."""
    if (shards := shards_of(dataset)) is not None:
        if shards.sent is not None:
            return first_file(shards.sent, or_mapped=or_mapped)
        return next((name for name, _, _ in shards.contents.files), None)
    if origin := _first_origin(dataset):
        return next((file.name for file in origin.files if file.name), None)
    return next((file["filename"] for file in dataset.cache_files), None) if or_mapped else None


def files_of_rows(dataset: Dataset) -> tuple[list[str], np.ndarray]:
    """The files that `load_data` read, and for each row the number of its own, or -1 once that is not known."""
    places = places_of_rows(dataset, with_lines=False)
    numbers = {name: at for at, name in enumerate(dict.fromkeys(file.name for file in places.files if file.name))}
    return list(numbers), np.array([numbers.get(file.name, -1) for file in places.files], np.int32)[places.owners]


def places_of_rows(dataset: Dataset, *, with_lines: bool = True) -> Places:
    """Return where all rows are from. Each file is listed once, and `NO_FILE` is the first."""
    shards, files = shards_of(dataset), {NO_FILE: 0}
    owners = np.zeros(len(dataset.data if shards is None else shards), np.int32)
    lines = np.zeros(len(owners), np.uint32)
    numbers: dict[int, np.ndarray] = {}

    def enter(own: Places, start: int) -> None:
        if id(own.files) not in numbers:
            numbers[id(own.files)] = np.array([files.setdefault(file, len(files)) for file in own.files], np.int32)
        owners[start : start + len(own.owners)] = numbers[id(own.files)][own.owners]
        lines[start : start + len(own.owners)] = own.lines

    if shards is None:
        for chunk, start in _chunks(dataset.data):
            if len(chunk) and not owners[start] and (origin := _origin_of(chunk)):
                enter(origin.places_of(chunk), start)
    elif shards.sent is not None:
        enter(places_of_rows(shards.sent), 0)
    elif shards.contents.files:
        rows = np.arange(len(owners))
        enter(shards.places_at(rows) if with_lines else shards.contents.places(rows, lines), 0)
    return in_order_of(dataset, Places(list(files), owners, lines))


def in_order_of(dataset: Dataset, stored: Places) -> Places:
    """Return the places of a dataset's rows, from those of its stored table, in which `NO_FILE` is the first file."""
    places = stored if (positions := positions_of(dataset)) is None else stored.take(positions)
    untraced = np.flatnonzero(places.owners == 0)
    places.lines[untraced] = untraced
    return places


def rows_by_file(dataset: Dataset) -> list[tuple[str, range]]:
    """The rows that each file gave, if the dataset is still as `load_data` made it."""
    if (origin := shards_of(dataset)) is None:
        origin = _first_origin(dataset)
    if origin is None or positions_of(dataset) is not None:
        return []
    ends = origin.contents.file_ends.tolist()
    if [len(dataset)] != ends[-1:]:
        return []
    found: dict[str, range] = {}
    for (name, _, rows), end in zip(origin.contents.files, ends, strict=True):
        is_continued = name in found and found[name].stop == end - rows
        found[name] = range(found[name].start if is_continued else end - rows, end)
    return [(name, own) for name, own in found.items() if own] if sum(map(len, found.values())) == len(dataset) else []


def _chunks(table: pa.Table) -> Iterator[tuple[pa.Array, int]]:
    """Yield the chunks of all columns, each with the number of its first row."""
    for column in table.columns:
        yield from zip(column.chunks, accumulate(map(len, column.chunks), initial=0), strict=False)


def _first_origin(dataset: Dataset) -> _Origin | None:
    origins = (_origin_of(chunk) for column in dataset.data.columns for chunk in column.chunks[:1])
    return next(filter(None, origins), None)


def _origin_of(chunk: pa.Array) -> _Origin | None:
    address = _address(chunk)
    return next((origin for origin in list(_origins) if address in origin.first_row_at), None)


def _address(chunk: pa.Array) -> int | None:
    return next((buffer.address for buffer in chunk.buffers() if buffer is not None and buffer.size), None)
