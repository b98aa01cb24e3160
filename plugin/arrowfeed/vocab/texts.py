"""Whatever holds the texts -> batches of Arrow strings of a few megabytes, read lazily."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.notes import Locate
from arrowfeed.core.ragged import Ragged
from arrowfeed.core.tables import is_string, plain, values_of
from arrowfeed.io.files import format_of, is_url
from arrowfeed.io.raw import BadLines
from arrowfeed.io.reader import iter_batches

BATCH_BYTES = 1 << 21
TEXT_BATCH_ROWS = 8192

# Strings, rows, a Dataset, a data frame, Arrow arrays or tables, a path, or a list of `Path` objects.
TextSource = Iterable[Any] | str | os.PathLike[str]

_ARROW = (pa.Array, pa.ChunkedArray, pa.RecordBatch, pa.Table)


def text_batches(
    texts: TextSource, text_field: str = "text", on_bad_row: str = "error"
) -> Iterator[pa.LargeStringArray]:
    """One string for each row, in order."""
    bad = _BadRows(skip=BadLines(on_bad_row).policy == "skip")
    try:
        for source, locate in _sources(texts, text_field, on_bad_row):
            yield from _read(source, text_field, locate, bad)
    finally:  # also for a reader that stops early
        if bad.skipped:
            warn(f"Rows without usable text skipped: {bad.skipped}. The first is {bad.first}.")


def check_not_file_names(texts: TextSource) -> None:
    """Training on a list of file names would succeed, and learn the names."""
    if isinstance(texts, list | tuple) and texts and all(map(_is_data_file, texts)):
        raise DataError(
            f"A list of strings is the texts themselves, but these name files, such as {texts[0]!r}. "
            "Pass them as pathlib.Path objects."
        )


def byte_count(texts: pa.LargeStringArray) -> int:
    return len(Ragged.from_strings(texts).values)


@dataclass
class _BadRows:
    skip: bool
    skipped: int = 0
    first: str = ""

    def reject(self, row: int, fault: str, locate: Locate) -> None:
        self.first = self.first or f"{locate(row)}: {fault}"
        if not self.skip:
            raise DataError(f'{self.first}. Fix the row, or skip such rows with on_bad_row="skip".')
        self.skipped += 1


class _NoColumn(Exception):
    """Holds the columns that there are."""


def _read(source: Any, text_field: str, locate: Locate, bad: _BadRows) -> Iterator[pa.LargeStringArray]:
    first_row = 0
    try:
        for values in _columns(source, text_field):
            strings, faults = _as_strings(values)
            for row, fault in faults:
                bad.reject(first_row + row, fault, locate)
            first_row += len(values)
            yield from _in_batches(strings)
    except _NoColumn as error:
        raise DataError(
            f"{locate(first_row)}: there is no column {text_field!r}, only {error.args[0]}. "
            "Set text_field (--dataset_text_field) to the one with the text."
        ) from None


def _is_data_file(text: Any) -> bool:
    # Unlike Path.is_file, this takes a name of any length.
    return isinstance(text, str) and os.path.isfile(text) and format_of(Path(text)) is not None  # noqa: PTH113


def _names_files(texts: TextSource) -> bool:
    if isinstance(texts, list | tuple):
        return bool(texts) and all(isinstance(each, os.PathLike) or is_url(each) for each in texts)
    return isinstance(texts, str | os.PathLike) or is_url(texts)


def _is_dataset(source: Any) -> bool:
    return hasattr(source, "with_format") and hasattr(source, "__len__")


def _sources(texts: Any, text_field: str, on_bad_row: str) -> Iterator[tuple[Any, Locate]]:
    if _names_files(texts):
        yield from (
            (batch.table, partial(batch.locate, path)) for path, batch in iter_batches(texts, on_bad_row, text_field)
        )
    elif _is_dataset(texts):
        from arrowfeed.io.origins import locate_row  # imports datasets, which strings can do without

        yield texts, lambda row: locate_row(texts, row) if row < len(texts) else "the dataset"
    else:
        yield texts, "row {}".format


def _columns(source: Any, text_field: str) -> Iterator[pa.Array | list[Any]]:
    if isinstance(source, Mapping):
        raise DataError(f"Expected texts, but got a mapping with the keys {list(source)[:8]}. Pass one of its values.")
    if isinstance(source, pa.Table | pa.RecordBatch):
        source = source[_checked_field(text_field, source.column_names)]
    elif hasattr(source, "columns"):  # a data frame, which would iterate over its columns
        source = source[_checked_field(text_field, source.columns)]
    if isinstance(source, pa.Array | pa.ChunkedArray):
        yield from getattr(source, "chunks", [source])
    elif _is_dataset(source) and source.format["type"] != "custom":
        column = source.with_format("arrow", columns=[_checked_field(text_field, source.column_names)])
        for table in column.iter(TEXT_BATCH_ROWS):
            yield from _columns(table.combine_chunks(), text_field)
    else:
        yield from _from_items(source, text_field)


def _from_items(items: Iterable[Any], text_field: str) -> Iterator[pa.Array | list[Any]]:
    """An item is a text, a row, or a batch of either in Arrow."""
    values: list[Any] = []
    size = 0
    for number, item in enumerate(items):
        if not isinstance(item, str):
            if isinstance(item, _ARROW):
                yield values
                yield from _columns(item, text_field)
                values, size = [], 0
                continue
            if isinstance(item, Mapping):
                item = item.get(text_field if number else _checked_field(text_field, item))
        values.append(item)
        size += len(item) + 1 if isinstance(item, str) else BATCH_BYTES // TEXT_BATCH_ROWS
        if size >= BATCH_BYTES:
            yield values
            values, size = [], 0
    yield values


def _checked_field(text_field: str, fields: Iterable[str]) -> str:
    if text_field not in fields:
        raise _NoColumn(list(fields))
    return text_field


def _as_strings(values: pa.Array | list[Any]) -> tuple[pa.LargeStringArray, list[tuple[int, str]]]:
    """The values that are text, and the row and the fault of each other one."""
    if isinstance(values, pa.Array):
        values = plain(values)
        if is_string(values.type):
            _check_utf8(values)
            nulls = np.flatnonzero(values.is_null()).tolist() if values.null_count else []
            return values.drop_null().cast(pa.large_string()), [(row, _fault_of(None)) for row in nulls]
        values = values_of(values)
    faults = {row: fault for row, value in enumerate(values) if (fault := _fault_of(value))}
    texts = [value for row, value in enumerate(values) if row not in faults]
    return pa.array(texts, pa.large_string()), list(faults.items())


def _check_utf8(strings: pa.Array) -> None:
    """Arrow takes its strings' encoding on trust, and so do the kernels."""
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid as error:
        raise DataError(f"The texts are not sound Arrow strings ({error}). Decode them as UTF-8 first.") from None


def _fault_of(value: Any) -> str:
    if not isinstance(value, str):
        return f"expected a string, but found {value!r:.60}"
    try:
        value.encode()
    except UnicodeEncodeError as error:
        return f"the text holds the lone surrogate {value[error.start]!r}, which has no UTF-8 form"
    return ""


def _in_batches(texts: pa.LargeStringArray) -> Iterator[pa.LargeStringArray]:
    block_of_row = Ragged.from_strings(texts).offsets[:-1] // BATCH_BYTES
    for start, rows in zip(*np.unique(block_of_row, return_index=True, return_counts=True)[1:], strict=True):
        yield texts.slice(start, rows)
