"""Which file and line each loaded row came from.

A Dataset has no place for this that outlives `select` or `shuffle`, but those share its buffers. So a row is
recognised by the address of its buffer, and the buffers keep their `Origin` alive for just as long as they exist.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from weakref import WeakSet

import pyarrow as pa
from datasets import Dataset

PLACE = "__arrowfeed_place__"
"""The stored column of each row's line, which the Dataset does not show."""


@dataclass
class Contents:
    """What is stored beside the rows, as JSON values."""

    files: list[tuple[str, str]] = field(default_factory=list)
    """The name of each file, and whether it has a "line" or a "row" for a place."""
    first_rows: list[int] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


class _Origin:
    def __init__(self, stream: pa.Buffer, contents: Contents) -> None:
        table = pa.ipc.open_stream(stream).read_all()
        self.stream, self.contents, self.places = stream, contents, table[PLACE]
        self.first_row_at = {
            _address(chunk): row
            for column in table.columns
            for chunk, row in zip(column.chunks, accumulate(map(len, column.chunks), initial=0), strict=False)
        }
        self.first_row_at.pop(None, None)

    def place_of(self, row: int) -> str:
        name, unit = self.contents.files[bisect_right(self.contents.first_rows, row) - 1]
        return f"{name} {unit} {self.places[row]}"


_origins: WeakSet[_Origin] = WeakSet()


def open_traced(stream: pa.Buffer, contents: Contents) -> pa.Table:
    """The rows of an Arrow stream, without a copy and without `PLACE`."""
    origin = _Origin(stream, contents)
    _origins.add(origin)
    return pa.ipc.open_stream(pa.foreign_buffer(stream.address, stream.size, origin)).read_all().drop_columns([PLACE])


def locate_row(dataset: Dataset, row: int) -> str:
    """Gives "FILE line N" for a row that `load_data` read and nothing has copied since, and otherwise "row N"."""
    position = int(row) if dataset._indices is None else dataset._indices.column(0)[int(row)].as_py()
    for chunk in (column.chunk(0) for column in dataset.data.fast_slice(position, 1).columns):
        if origin := _origin_of(chunk):
            return origin.place_of(origin.first_row_at[_address(chunk)] + chunk.offset)
    return f"row {row}"


def skipped_lines(dataset: Dataset) -> list[str]:
    """The place and fault of each line that `load_data` skipped in the files that these rows are from."""
    origins = dict.fromkeys(_origin_of(chunk) for column in dataset.data.columns for chunk in column.chunks)
    return [line for origin in origins if origin for line in origin.contents.skipped]


def _origin_of(chunk: pa.Array) -> _Origin | None:
    address = _address(chunk)
    return next((origin for origin in list(_origins) if address in origin.first_row_at), None)


def _address(chunk: pa.Array) -> int | None:
    return next((buffer.address for buffer in chunk.buffers() if buffer is not None and buffer.size), None)
