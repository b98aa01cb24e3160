"""Whatever holds the texts -> batches of Arrow strings of a few megabytes, read lazily."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.base.errors import DataError
from arrowfeed.base.ragged import Ragged

BATCH_BYTES = 1 << 21
BATCH_ROWS = 8192

# Strings, rows with a text field, an Arrow array or table, a Dataset, a path, or a list of `Path` objects.
Texts = Iterable[Any] | str | os.PathLike[str]


def text_batches(texts: Texts, text_field: str = "text") -> Iterator[pa.LargeStringArray]:
    """One string for each row, in order."""
    source = _load(texts) if _names_files(texts) else texts
    row = 0
    for values in _columns(source, text_field):
        try:
            yield from _in_batches(_as_strings(values))
        except _NotText as fault:
            raise DataError(f"{_locate(source, row + fault.row)}: {fault.problem}") from None
        row += len(values)


def byte_count(texts: pa.LargeStringArray) -> int:
    return len(Ragged.from_strings(texts).values)


class _NotText(Exception):
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def _names_files(texts: Texts) -> bool:
    if isinstance(texts, (list, tuple)):
        return bool(texts) and all(isinstance(each, os.PathLike) for each in texts)
    return isinstance(texts, (str, os.PathLike))


def _load(paths: Any) -> Any:
    from arrowfeed.sources.load import load_data  # imports datasets, which a list of strings can do without

    return load_data(paths)


def _is_dataset(source: Any) -> bool:
    return hasattr(source, "with_format") and hasattr(source, "__len__")


def _locate(source: Any, row: int) -> str:
    if not _is_dataset(source):
        return f"row {row}"
    from arrowfeed.sources.load import locate_row

    return locate_row(source, row)


def _columns(source: Any, text_field: str) -> Iterator[pa.Array | list[Any]]:
    if isinstance(source, Mapping):
        raise DataError(f"Expected texts, but got a mapping with the keys {list(source)[:8]}. Pass one of its values.")
    if isinstance(source, pa.Table):
        source = source[_checked_field(text_field, source.column_names)]
    if isinstance(source, (pa.Array, pa.ChunkedArray)):
        yield from getattr(source, "chunks", [source])
    elif _is_dataset(source) and source.format["type"] != "custom":
        column = source.with_format("arrow", columns=[_checked_field(text_field, source.column_names)])
        for table in column.iter(BATCH_ROWS):
            yield from _columns(table.combine_chunks(), text_field)
    else:
        yield from _lists(source, text_field)


def _lists(rows: Iterable[Any], text_field: str) -> Iterator[list[Any]]:
    values: list[Any] = []
    size = 0
    for row in rows:
        if not isinstance(row, str) and isinstance(row, Mapping):
            row = row[_checked_field(text_field, row)]
        values.append(row)
        size += len(row) + 1 if isinstance(row, str) else BATCH_BYTES  # a bad value is reported at once
        if size >= BATCH_BYTES:
            yield values
            values, size = [], 0
    yield values


def _checked_field(text_field: str, fields: Iterable[str]) -> str:
    if text_field not in fields:
        raise DataError(
            f"There is no column {text_field!r}, only {list(fields)}. Set text_field to the one with the text."
        )
    return text_field


def _as_strings(values: pa.Array | list[Any]) -> pa.LargeStringArray:
    if isinstance(values, pa.Array):
        if values.type in (pa.string(), pa.large_string(), pa.string_view()) and not values.null_count:
            return values.cast(pa.large_string())
        values = values.to_pylist()
    for row, value in enumerate(values):
        if not isinstance(value, str):
            raise _NotText(row, f"expected a string, but found {value!r:.60}. Fix or remove the row.")
    try:
        return pa.array(values, pa.large_string())
    except UnicodeEncodeError as error:
        problem = (
            f"the text holds the lone surrogate {error.object[error.start]!r}, which has no UTF-8 form. Remove it."
        )
        raise _NotText(values.index(error.object), problem) from None


def _in_batches(texts: pa.LargeStringArray) -> Iterator[pa.LargeStringArray]:
    block_of_row = Ragged.from_strings(texts).offsets[:-1] // BATCH_BYTES
    for start, rows in zip(*np.unique(block_of_row, return_index=True, return_counts=True)[1:], strict=True):
        yield texts.slice(start, rows)
