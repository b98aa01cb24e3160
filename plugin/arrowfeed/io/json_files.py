"""JSON Lines, JSON arrays and indented objects, a block at a time.

Lines of one layout go through Arrow. Others go through orjson, but for the few that it could read inexactly.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core import exact_json
from arrowfeed.core.errors import DataError
from arrowfeed.core.names import is_message
from arrowfeed.core.ragged import Ragged
from arrowfeed.core.tables import WIDEST_TYPE, Row, table_from_rows
from arrowfeed.io import raw
from arrowfeed.io.json_document import Document, key_of_rows, row_starts, row_starts_under
from arrowfeed.io.raw import NOT_UTF8, BadLines, FileBatch
from arrowfeed.io.uniform_json import is_uniform, read_uniform

RowBlock = tuple[list[Row], list[int]]
"""Rows and their lines."""

COLUMN_LIMIT = 1000
_SAMPLE_LINES = 8

# An object that goes on over indented lines. After a broken line of JSON Lines comes the next object instead.
_INDENTED_OBJECT = re.compile(rb'\{([^\r\n]*[,:\[{])?[ \t]*[\r\n]\s*("|(?<=[ \t])\S)')
_LISTS_ON_LINES = re.compile(rb'\[(?=[^\r\n]*"(role|from)")[^\r\n]*\][ \t]*[\r\n]\s*\[')
_ONE_CONVERSATION = re.compile(rb'\[[ \t]*\{[ \t]*"(role|from)"')
_SECOND_OBJECT = re.compile(rb'\}[ \t]*\{[ \t]*"')
_LINES_SUFFIXES = {".jsonl", ".ndjson"}


def read_json(path: Path, chunks: Iterator[bytes], bad: BadLines) -> Iterator[FileBatch]:
    head = list(islice(chunks, 2))
    start, chunks = b"".join(head).lstrip(), chain(head, chunks)
    is_named_lines = bool(_LINES_SUFFIXES & {suffix.lower() for suffix in path.suffixes})
    is_conversations = _LISTS_ON_LINES.match(start) or (is_named_lines and _ONE_CONVERSATION.match(start))
    is_document = (start.startswith(b"[") or _INDENTED_OBJECT.match(start)) and not _second_line_is_row(start)
    if not is_named_lines and start.startswith(b"{") and (key := key_of_rows(path)) is not None:
        starts = row_starts_under(document := Document(path, chunks), key)
    elif is_document and not is_conversations:
        starts = row_starts(document := Document(path, chunks))
    else:
        return read_json_lines(path, chunks, bad)
    if b"\n" not in start.rstrip():  # The line would be the same for every row.
        starts, bad = (row for row, _ in enumerate(starts)), replace(bad, unit="row")
    names: set[str] = set()
    blocks = _read_document(document, bad, starts)
    return (replace(_batch(path, rows, places, names), unit=bad.unit) for rows, places in blocks if rows)


def read_json_lines(path: Path, chunks: Iterator[bytes], bad: BadLines) -> Iterator[FileBatch]:
    names: set[str] = set()
    schema = None
    for first, lines in raw.line_blocks(path, chunks):
        # A folder may have a file for each row, which would be parsed once for its types and once more for its values.
        schema = _uniform_schema(lines) if first == 1 and len(lines) > 1 else schema
        if schema is not None and (table := read_uniform(lines, schema)) is not None:
            yield FileBatch(table, range(first, first + len(lines)))
            continue
        schema, (rows, places) = None, _read_lines(path, first, lines, bad)
        if rows:
            yield _batch(path, rows, places, names)


def lines_of_objects(path: Path) -> Iterator[np.ndarray]:
    """Yield the lines of a file's rows without parsing them, for as long as each line is plainly one whole object."""
    with suppress(DataError):
        for first, lines in raw.line_blocks(path, raw.as_utf8(path, raw.read_chunks(path))):
            texts = pc.ascii_trim_whitespace(lines.to_strings())
            filled = np.flatnonzero(pc.binary_length(texts))
            is_object = pc.and_(pc.starts_with(texts, "{"), pc.ends_with(texts, "}"))
            if is_object.true_count < len(filled) or _SECOND_OBJECT.search(lines.values.data):
                return
            yield first + filled


def _uniform_schema(lines: Ragged) -> pa.Schema | None:
    with suppress(orjson.JSONDecodeError, RecursionError):
        # What orjson reads inexactly does not come out as a safe type.
        rows = [orjson.loads(lines[at].tobytes()) for at in range(min(len(lines), _SAMPLE_LINES))]
        is_narrow = all(type(row) is dict and len(row) <= WIDEST_TYPE for row in rows)
        if is_narrow and is_uniform(table := table_from_rows(rows)):
            return table.schema
    return None


def _batch(path: Path, rows: list[Row], places: list[int], names: set[str]) -> FileBatch:
    """`names` collects the file's columns."""
    names.update(chain.from_iterable(rows))
    if len(names) > COLUMN_LIMIT:  # Every row has every column, so the cost would be the square of the size.
        raise DataError(
            f"{path} has more than {COLUMN_LIMIT} different keys in its rows, each of which would be a column. "
            'Write each example as an object with the same few keys, such as {"id": ..., "text": ...}.'
        )
    return FileBatch(table_from_rows(rows), places)


def _second_line_is_row(start: bytes) -> bool:
    """Tells JSON Lines with a bad first line from a document, whose rows would have commas between them."""
    lines = [line.strip() for line in start.split(b"\n", 3)[1:3]]
    return len(lines) == 2 and all(line.startswith(b"{") and line.endswith(b"}") for line in lines)


def _read_lines(path: Path, first: int, lines: Ragged, bad: BadLines) -> RowBlock:
    rows, places = [], []
    for number, (line, delicate) in enumerate(zip(lines.to_bytes(), exact_json.needs_care(lines), strict=True), first):
        try:
            row = None if delicate else orjson.loads(line)
        except orjson.JSONDecodeError:
            row = None
        if type(row) is dict or (row := _read_line(path, number, line, bad)) is not None:
            rows.append(row)
            places.append(number)
    return rows, places


def _read_line(path: Path, number: int, line: bytes, bad: BadLines) -> Row | None:
    line = line.removeprefix(codecs.BOM_UTF8).rstrip()  # Files joined with `cat` keep their marks.
    if not line:
        return None
    try:
        return _checked_row(path, number, exact_json.loads(line), bad)
    except UnicodeDecodeError:
        bad.reject(path, number, *NOT_UTF8)
    except json.JSONDecodeError as error:
        bad.reject(path, number, _not_json(error.msg, error.colno), "write one whole JSON object on each line")
    except ValueError as error:
        bad.reject(path, number, f"the row cannot be read ({error})", "simplify it")
    return None


def _checked_row(path: Path, line: int, value: Any, bad: BadLines) -> Row | None:
    if isinstance(value, list) and value and is_message(value[0]):
        return {"messages": value}
    if not isinstance(value, dict):
        cause = f"the row is {exact_json.kind_of(value)}, not an object"
        bad.reject(path, line, cause, 'write it as {"text": ...} or {"messages": [...]}')
    elif any("\ud800" <= character <= "\udfff" for key in value if not key.isascii() for character in key):
        bad.reject(path, line, "a column's name holds a lone surrogate", "rename the column")
    else:
        return value
    return None


def _not_json(problem: str, column: int) -> str:
    return f"the text is not valid JSON ({problem.removesuffix(' at')} at character {column})"


def _read_document(document: Document, bad: BadLines, starts: Iterator[int]) -> Iterator[RowBlock]:
    rows, places, size = [], [], 0
    for line in starts:
        value, text = document.value()
        if raw.has_stray_bytes(text):
            bad.reject(document.path, line, *NOT_UTF8)
        elif exact_json.is_too_deep(value, text.count("[") + text.count("{")):
            bad.reject(document.path, line, f"the row cannot be read ({exact_json.TOO_DEEP})", "simplify it")
        elif (row := _checked_row(document.path, line, _as_row(value), bad)) is not None:
            rows.append(row)
            places.append(line)
            size += len(text)
        if size >= raw.BLOCK_BYTES:
            yield rows, places
            rows, places, size = [], [], 0
    yield rows, places


def _as_row(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value
