"""How a table was saved: its delimiter, its quoting and which row is its header, judged by the first rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from arrowfeed.core.names import PART_COLUMNS

CsvRecord = tuple[int, list[str]]
"""A row's first line and its cells."""

DELIMITERS = ",;\t|"
_RECORDS_LOOKED_AT = 200
_MOST_TITLE_ROWS = 10
_USUAL_NAMES = {*PART_COLUMNS, "question", "answer", "response"}
_IDENTIFIER = re.compile(r"(?!\d)[\w.-]*")


@dataclass(frozen=True)
class CsvDialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False

    def records(self, lines: Iterable[str]) -> Iterator[CsvRecord]:
        """Those that are not empty. Raises `csv.Error` with the line as its last argument."""
        quote = '"' if self.quoted else None
        reader = csv.reader(lines, delimiter=self.delimiter, quotechar=quote, skipinitialspace=self.spaced, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(cell and not cell.isspace() for cell in cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(str(error), line) from None

    def sample(self, lines: list[str]) -> list[CsvRecord]:
        records: list[CsvRecord] = []
        with suppress(csv.Error):
            records.extend(islice(self.records(lines), _RECORDS_LOOKED_AT))
        return records


def find_dialect(head: list[str], delimiters: str) -> CsvDialect:
    """The first of the delimiters that gives the most convincing header."""

    def merit(dialect: CsvDialect) -> tuple[bool, bool, float]:
        if not (records := dialect.sample(head)):
            return False, False, 0
        header, *rows = (cells for _, cells in records[header_position(records) :])
        fitting = sum(len(cells) == len(header) for cells in rows) / max(1, len(rows))
        return _has_usual_name(header), len(header) > 1, fitting if len(header) > 1 else 0

    dialect = max(map(CsvDialect, delimiters), key=merit)
    records = dialect.sample(head)
    header = records[header_position(records)][1] if records else []
    if dialect.delimiter == "\t":
        # Scripts often write tabs with no quoting at all, so that a quote is just text.
        literal = replace(dialect, quoted=False)
        fits = all(len(cells) == len(header) for _, cells in literal.sample(head))
        return literal if fits and _breaks_quoting(dialect, head) else dialect
    return replace(dialect, spaced=len(header) > 1 and all(name.startswith(" ") for name in header[1:]))


def _breaks_quoting(dialect: CsvDialect, head: list[str]) -> bool:
    try:
        list(dialect.records(head))
    except csv.Error as error:
        return "expected after" in error.args[0]
    return False


def header_position(records: list[CsvRecord]) -> int:
    rows = [cells for _, cells in records[: _MOST_TITLE_ROWS + 1]]
    if not rows:
        return 0
    width = Counter(len(cells) for _, cells in records).most_common(1)[0][0]
    plain_names = all(_IDENTIFIER.fullmatch(cell.strip()) for cell in rows[0])
    if plain_names and _filled(rows[0]) >= max(min(2, width), width - 1):
        return 0
    for position, cells in enumerate(rows):
        if _has_usual_name(cells) and (position == 0 or _is_title(rows[0], cells)):
            return position
    if plain_names and len(rows[0]) == 1:
        return 0
    return next((position for position, cells in enumerate(rows) if _filled(cells) >= min(2, width)), 0)


def _is_title(first: list[str], header: list[str]) -> bool:
    return _filled(first) == 1 or _filled(first) != _filled(header)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_usual_name(cells: list[str]) -> bool:
    return any(cell.strip().casefold() in _USUAL_NAMES for cell in cells)
