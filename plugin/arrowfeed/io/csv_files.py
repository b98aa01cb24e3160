"""CSV and TSV as spreadsheets and scripts save them. Every cell stays a string, and an empty one is null.

The standard library's reader is used because it refuses broken quoting, which Arrow's reads as other text, and
because it knows each row's line.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from arrowfeed.core.errors import DataError, warn_on_this_rank
from arrowfeed.io import raw
from arrowfeed.io.csv_dialects import DELIMITERS, CsvRecord, find_dialect, header_position
from arrowfeed.io.raw import NOT_UTF8, BadLines, FileBatch


def read_csv(path: Path, chunks: Iterator[bytes], bad: BadLines, usual_delimiter: str) -> Iterator[FileBatch]:
    # The limit belongs to the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), raw.ROW_BYTES_LIMIT))
    blocks = (
        [line.decode(errors="surrogateescape") for line in lines.to_bytes()]
        for _, lines in raw.line_blocks(path, chunks)
    )
    head = list(chain.from_iterable(islice(blocks, 2)))  # The first 2 MiB decide the dialect of the whole file.
    delimiters = usual_delimiter + DELIMITERS
    if head and (declared := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', head[0])):  # Excel's way of saying it.
        head[0], delimiters = "\n", declared[1]
    dialect = find_dialect(head, delimiters)
    records = dialect.records(chain(head, chain.from_iterable(blocks)))
    try:
        if above := list(islice(records, header_position(dialect.sample(head)) + 1)):
            yield from _batches(path, records, _column_names(path, above), bad)
    except csv.Error as error:
        problem, line = error.args
        if "field limit" in problem:
            raise raw.too_large(path, line) from None
        raise DataError(
            f"{path} line {line}: the quotes do not match ({problem}), so the rows after it cannot be told apart. "
            'Put a cell that holds a quote in quotes, and double the quotes inside it: "a ""b"" c".'
        ) from None


def _column_names(path: Path, above: list[CsvRecord]) -> list[str]:
    """`above` ends with the header."""
    line, cells = above[-1]
    if len(above) > 1:
        warn_on_this_rank(f"{path}: line {line} is read as the header, and the lines above it as a title.")
    if raw.has_stray_bytes("".join(cells)):
        raise DataError(f"{path} line {line}: the text is not UTF-8. Save the file as UTF-8.")
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{path} line {line}: the header has the column {repeated[0]!r:.60} twice. Rename one of them.")
    return names


def _batches(path: Path, records: Iterator[CsvRecord], names: list[str], bad: BadLines) -> Iterator[FileBatch]:
    rows: list[list[str]] = []
    places, size = [], 0
    for line, cells in records:
        text = "".join(cells)
        if len(cells) < len(names) or any(cells[len(names) :]):
            cause = f"the row has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {len(names)}"
            fix = "give it one cell per column, in quotes where it holds the delimiter"
            bad.reject(path, line, cause, fix if rows else f"remove any title above the header, {fix}")
        elif raw.has_stray_bytes(text):
            bad.reject(path, line, *NOT_UTF8)
        elif cells[-1].strip() in (names[-1], "") and [cell.strip("\ufeff ") for cell in cells[: len(names)]] == names:
            warn_on_this_rank(f"{path}: line {line} repeats the header, and is left out.")
        else:
            rows.append(cells)
            places.append(line)
            size += len(text) + len(cells)
        if size >= raw.BLOCK_BYTES:
            yield FileBatch(_table(names, rows), places)
            rows, places, size = [], [], 0
    if rows:
        yield FileBatch(_table(names, rows), places)


def _table(names: list[str], rows: list[list[str]]) -> pa.Table:
    columns = {name: [row[index] or None for row in rows] for index, name in enumerate(names)}
    return pa.table(columns, pa.schema(dict.fromkeys(names, pa.string())))
