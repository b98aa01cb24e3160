"""The `tools` and `chat_template_kwargs` columns, as JSON text. Text that repeats is checked once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.sources import repairs
from arrowfeed.sources.cells import TEXT, BadValue, Reading, checked_json, decoded
from arrowfeed.sources.exact_json import kind_of
from arrowfeed.sources.tables import is_json, is_list, is_padded, is_string, is_valid, lengths_of, plain, values_of


def read_tools(reading: Reading, name: str, keep_empty: bool) -> pa.LargeStringArray | None:
    return _read_json(reading, name, partial(_tools, keep_empty=keep_empty), keep_empty)


def read_template_kwargs(reading: Reading, name: str) -> pa.LargeStringArray | None:
    column = reading.column(name)
    reading.repair(repairs.NULL_KWARGS, ~is_valid(column))
    if is_string(column.type):
        reading.repair(repairs.JSON_STRING, is_valid(column))
    return _read_json(reading, name, _template_kwargs)


def _read_json(
    reading: Reading, name: str, read: Callable[[Any], bytes | None], keep_empty: bool = False
) -> pa.LargeStringArray | None:
    column = reading.column(name)
    if is_string(column.type) or is_json(column.type):
        texts = _read_distinct(reading, name, column, read)
    else:
        reading.repair(repairs.NULL_PADDING, is_padded(column))
        filled = lengths_of(column) > 0 if is_list(column.type) and not keep_empty else is_valid(column)
        rows = np.flatnonzero(filled)
        texts = pa.array(reading.each(name, values_of(column.take(rows)), rows, read), TEXT)
        texts = texts.take(pa.array(np.cumsum(filled) - 1, mask=~filled))
    return None if texts.null_count == len(texts) else texts


def _read_distinct(
    reading: Reading, name: str, column: pa.Array, read: Callable[[Any], bytes | None]
) -> pa.LargeStringArray:
    distinct = plain(column.storage if is_json(column.type) else column).dictionary_encode()
    texts: list[bytes | None] = []
    for index, text in enumerate(distinct.dictionary.to_pylist()):
        try:
            texts.append(read(decoded(text, "the value") if is_json(column.type) else text))
        except BadValue as bad:
            reading.reject(distinct.indices.fill_null(-1).to_numpy() == index, name, bad.cause, bad.fix)
            texts.append(None)
    return pa.array(texts, TEXT).take(distinct.indices)


def _tools(value: Any, keep_empty: bool) -> bytes | None:
    if not (tools := _unquoted(value)):
        return b"[]" if keep_empty and tools == [] else None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadValue("the tools are not a list of objects", "write a list with one JSON schema per tool")
    return checked_json(tools, "a tool")


def _template_kwargs(value: Any) -> bytes | None:
    if not (kwargs := _unquoted(value)):
        return None
    if not isinstance(kwargs, dict):
        raise BadValue(f"the value is {kind_of(kwargs)}", "write an object of template variables")
    return checked_json(kwargs, "a template variable")


def _unquoted(value: Any) -> Any:
    if isinstance(value, str):
        return decoded(value, "the value") if value.strip() else None
    return value
