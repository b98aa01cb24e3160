"""One column as the type a shape needs. Rows that hold something else are rejected, each with its own cause."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from arrowfeed.core import exact_json
from arrowfeed.core.exact_json import kind_of
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import array_from_values, is_list, is_string, is_valid, plain, values_of
from arrowfeed.schema import repairs
from arrowfeed.schema.printed import LossyPrint, read_printed

_Value = TypeVar("_Value")

TEXT = pa.large_string()
FILL_IT_IN = "fill it in or remove the row"

_PRINTED_NUMBERS = re.compile(r"\[[\d\s.-]+\]")
_FLAG_OF_TEXT = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


class BadValue(Exception):
    """A value that cannot be used, with the clauses of a `Fault`."""

    def __init__(self, cause: str, fix: str) -> None:
        self.cause, self.fix = cause, fix


class Reading:
    """A batch being read. It keeps its counts as sets of rows, so a row counts once and a rejected one not at all."""

    def __init__(self, table: pa.Table, notes: Notes, *, takes_images: bool = False) -> None:
        self.table, self.notes, self.rows, self.takes_images = table, notes, len(table), takes_images
        self._marked: dict[tuple[str, str], np.ndarray] = {}
        self._results: dict[Hashable, Any] = {}
        self.unwrapped: dict[str, pa.Array] = {}
        """Columns that were taken out of the objects in another, and stand in for the table's."""
        self.left_out: list[tuple[int, str, Any]] = []
        """The row, path and value of each filled key that a reader dropped. A path starts with the column, and has
        no indices, as in "messages.content.citations". A message's keys that go on to the template are not here."""

    def column(self, name: str) -> pa.Array:
        """Return the column, which is all null if this batch lacks it, as a batch of a stream may."""
        if name in self.unwrapped:
            return self.unwrapped[name]
        return plain(self.table[name]) if name in self.table.column_names else pa.nulls(self.rows)

    def once(self, read: Callable[..., _Value], *arguments: Hashable) -> _Value:
        """Return `read(self, *arguments)`, which is kept, since the sides of a pair read the same prompt and tools."""
        if (key := (read, *arguments)) not in self._results:
            self._results[key] = read(self, *arguments)
        return self._results[key]

    def repair(self, label: str, rows: np.ndarray | int | slice = slice(None)) -> None:
        self._mark("repaired", label)[rows] = True

    def notice(self, label: str, rows: np.ndarray | int | slice = slice(None)) -> None:
        self._mark("noticed", label)[rows] = True

    def _mark(self, section: str, label: str) -> np.ndarray:
        if (section, label) not in self._marked:
            self._marked[section, label] = np.zeros(self.rows, bool)
        return self._marked[section, label]

    def repaired(self, labels: Iterable[str]) -> np.ndarray:
        """Return which rows have had any of these repairs."""
        return np.logical_or.reduce([self._mark("repaired", label) for label in labels])

    def reject(self, rows: np.ndarray, column: str, cause: str, fix: str) -> None:
        """`rows` are positions or a mask."""
        self.notes.reject(np.flatnonzero(rows) if rows.dtype == bool else rows, column=column, cause=cause, fix=fix)

    def each(self, column: str, values: list[Any], rows: np.ndarray | range, read: Callable[[Any], Any]) -> list[Any]:
        """Return `read` of each value. Where it finds a fault, the result is None and the value's row is rejected."""
        results = []
        for row, value in zip(rows, values, strict=True):
            try:
                results.append(read(value))
            except BadValue as bad:
                self.notes.reject([row], column=column, cause=bad.cause, fix=bad.fix)
                results.append(None)
        return results

    @property
    def usable(self) -> np.ndarray:
        return self.notes.usable(self.rows)

    def count(self) -> None:
        usable = self.usable
        for (section, label), rows in self._marked.items():
            self.notes.count(section, label, np.count_nonzero(rows & usable))


def read_texts(reading: Reading, name: str, *, required: bool = True) -> pa.LargeStringArray:
    """Null becomes the empty string."""
    array = reading.column(name)
    if not is_string(array.type):
        array = pa.array(reading.each(name, values_of(array), range(reading.rows), _optional_text), TEXT)
    if required:
        reading.reject(~is_valid(array), name, "the text is null", FILL_IT_IN)
    return array.cast(TEXT).fill_null("") if array.null_count else array.cast(TEXT)


def read_lists(reading: Reading, name: str, items: str) -> pa.Array:
    """Read a list array from lists, or from text such as a CSV cell. `items` says in words what the lists hold."""
    array = reading.column(name)
    if is_list(array.type):
        return array

    def as_list(value: Any) -> list[Any] | None:
        if is_missing(value):
            return None
        if isinstance(value, str):
            value = decoded(value, "the value") if value.strip() else None
        if isinstance(value, dict) and items == "messages":
            return [value]
        if value is not None and not isinstance(value, list):
            raise BadValue(f"the value is {kind_of(value)}", f"make it a list of {items}")
        return value

    values = values_of(array)
    reading.repair(repairs.JSON_STRING, np.array([isinstance(value, str) for value in values], bool))
    reading.repair(repairs.AS_MESSAGE, np.array([isinstance(value, dict) for value in values], bool))
    lists = array_from_values(reading.each(name, values, range(reading.rows), as_list))
    return lists if is_list(lists.type) else pa.nulls(reading.rows, pa.list_(pa.null()))


def _optional_text(value: Any) -> str | None:
    return None if is_missing(value) else checked_text(value, "the value")


def is_missing(value: Any) -> bool:
    """pandas has NaN for an empty cell."""
    return value is None or (type(value) is float and value != value)


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadValue(f"{what} is {kind_of(value)}, not a string", "write it as a string")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise _lone_surrogate(error, what) from None
    return value


def checked_json(value: Any, what: str) -> bytes:
    try:
        return exact_json.dumps(value)
    except UnicodeEncodeError as error:
        raise _lone_surrogate(error, what) from None
    except TypeError as error:
        raise BadValue(f"{what} is not JSON data ({error})", "use only strings, numbers, lists and objects") from None


def decoded(text: Any, what: str) -> Any:
    """Decode JSON, or what pandas writes for a list or a dict. A value that is no text is returned as it is."""
    if not isinstance(text, str):
        return text
    try:
        return exact_json.loads(text)
    except ValueError as error:
        problem = f"{what} is a string that is not valid JSON ({error})"
    if text.lstrip().startswith(("[", "{")) and ("'" in text or _PRINTED_NUMBERS.fullmatch(text)):
        try:
            return exact_json.loads(exact_json.dumps_escaped(read_printed(text)))
        except LossyPrint as loss:
            cause = f"{what} is a list as NumPy prints it for `to_csv`, and {loss}"
            raise BadValue(cause, "save the data again with `to_json` or `to_parquet`") from None
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            problem += " or a Python literal"
    raise BadValue(problem, "write it as JSON")


def is_filled(value: Any) -> bool:
    """Return whether the value says anything. False and 0 do."""
    return bool(value) if isinstance(value, str | bytes | list | dict) else value is not None


def read_flag(value: Any) -> bool | None:
    """Return None for a value that is neither true nor false."""
    flag = _FLAG_OF_TEXT.get(value.strip().lower()) if isinstance(value, str) else value
    return bool(flag) if flag in (False, True) else None


def _lone_surrogate(error: UnicodeEncodeError, what: str) -> BadValue:
    cause = f"{what} holds the lone surrogate U+{ord(error.object[error.start]):04X}"
    return BadValue(cause, "restore or remove that half of a character")
