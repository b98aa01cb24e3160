"""Whatever holds the texts -> batches of Arrow strings of a few megabytes, read lazily."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.notes import Locate
from arrowfeed.core.ragged import Ragged
from arrowfeed.core.tables import is_string, plain, values_of
from arrowfeed.io.files import format_of, is_url
from arrowfeed.io.origins import locate_row
from arrowfeed.io.raw import BadLines
from arrowfeed.io.reader import iter_batches
from arrowfeed.schema.values import TEXT, BadValue, checked_text

BATCH_BYTES = 1 << 21
TEXT_BATCH_ROWS = 8192

# Strings, rows, a Dataset, a data frame, Arrow arrays or tables, a path, or a list of `Path` objects.
TextSource = Iterable[Any] | str | os.PathLike[str]

_ARROW = (pa.Array, pa.ChunkedArray, pa.RecordBatch, pa.Table)
_Values: TypeAlias = pa.Array | list[Any]


def text_batches(
    texts: TextSource, text_field: str = "text", on_bad_row: str = "error"
) -> Iterator[pa.LargeStringArray]:
    """Yield one string for each row, in order."""
    bad = BadLines(on_bad_row)
    try:
        for values, locate in _located(texts, text_field, on_bad_row):
            yield from _in_batches(_as_strings(values, locate, bad))
    finally:  # Also for a reader that stops early.
        if bad.skipped:
            warn(f"Rows without usable text skipped: {len(bad.skipped)}. The first is {bad.skipped[0]}.")


def check_not_file_names(texts: TextSource) -> None:
    """Training on a list of file names would succeed, and learn the names."""
    if isinstance(texts, list | tuple) and texts and all(map(_is_data_file, texts)):
        raise DataError(
            f"A list of strings is the texts themselves, but these name files, such as {texts[0]!r}. "
            "Pass them as pathlib.Path objects."
        )


def byte_count(texts: pa.LargeStringArray) -> int:
    return len(Ragged.from_strings(texts).values)


def _is_data_file(text: Any) -> bool:
    # Unlike Path.is_file, this takes a name of any length.
    return isinstance(text, str) and os.path.isfile(text) and format_of(Path(text)) is not None  # noqa: PTH113


def _names_files(texts: TextSource) -> bool:
    if isinstance(texts, list | tuple):
        return bool(texts) and all(isinstance(each, os.PathLike) or is_url(each) for each in texts)
    return isinstance(texts, str | os.PathLike) or is_url(texts)


def _located(texts: Any, text_field: str, on_bad_row: str) -> Iterator[tuple[_Values, Locate]]:
    """Yield the values of the text column, a run at a time, each with a function that says where its rows are."""
    if _names_files(texts):
        for path, batch in iter_batches(texts, on_bad_row, text_field):
            _check_field(text_field, batch.table.column_names, batch.locate(path, 0))
            yield plain(batch.table[text_field]), partial(batch.locate, path)
        return
    first_row = 0
    for values in _columns(texts, text_field):
        yield values, partial(_place_of, texts, first_row)
        first_row += len(values)


def _place_of(texts: Any, first_row: int, row: int) -> str:
    return locate_row(texts, first_row + row) if _is_dataset(texts) else f"row {first_row + row}"


def _is_dataset(source: Any) -> bool:
    """The class is not asked, since strings can do without importing `datasets`."""
    return hasattr(source, "with_format") and hasattr(source, "__len__") and source.format["type"] != "custom"


def _columns(source: Any, text_field: str) -> Iterator[_Values]:
    if isinstance(source, Mapping):
        raise DataError(f"Expected texts, but got a mapping with the keys {list(source)[:8]}. Pass one of its values.")
    if hasattr(source, "columns"):  # A table or a data frame, which would iterate over its columns.
        _check_field(text_field, source.column_names if isinstance(source, _ARROW) else source.columns)
        source = source[text_field]
    if isinstance(source, pa.Array | pa.ChunkedArray):
        yield from map(plain, getattr(source, "chunks", [source]))
    elif _is_dataset(source):
        _check_field(text_field, source.column_names)
        for table in source.with_format("arrow", columns=[text_field]).iter(TEXT_BATCH_ROWS):
            yield from _columns(table.combine_chunks(), text_field)
    else:
        yield from _from_items(source, text_field)


def _from_items(items: Iterable[Any], text_field: str) -> Iterator[_Values]:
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
                if number == 0:
                    _check_field(text_field, item)
                item = item.get(text_field)
        values.append(item)
        size += len(item) + 1 if isinstance(item, str) else BATCH_BYTES // TEXT_BATCH_ROWS
        if size >= BATCH_BYTES:
            yield values
            values, size = [], 0
    yield values


def _check_field(text_field: str, fields: Iterable[str], place: str = "row 0") -> None:
    if text_field not in fields:
        raise DataError(
            f"{place}: there is no column {text_field!r}, only {list(fields)}. "
            "Set text_field (--dataset_text_field) to the one with the text."
        )


def _as_strings(values: _Values, locate: Locate, bad: BadLines) -> pa.LargeStringArray:
    """Return the values that are text, and reject the others."""
    if isinstance(values, pa.Array) and is_string(values.type):
        _check_utf8(values)
        if not values.null_count:
            return values.cast(TEXT)
    texts = []
    for row, value in enumerate(values_of(values) if isinstance(values, pa.Array) else values):
        try:
            texts.append(checked_text(value, "the text"))
        except BadValue as fault:
            bad.reject_row(locate(row), fault.cause, fault.fix)
    return pa.array(texts, TEXT)


def _check_utf8(strings: pa.Array) -> None:
    """Arrow takes its strings' encoding on trust, and so do the kernels."""
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid as error:
        raise DataError(f"The texts are not sound Arrow strings ({error}). Decode them as UTF-8 first.") from None


def _in_batches(texts: pa.LargeStringArray) -> Iterator[pa.LargeStringArray]:
    block_of_row = Ragged.from_strings(texts).offsets[:-1] // BATCH_BYTES
    for start, rows in zip(*np.unique(block_of_row, return_index=True, return_counts=True)[1:], strict=True):
        yield texts.slice(start, rows)
