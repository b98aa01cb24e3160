"""Values of any depth as flat fields: one array for each path of keys, with the row that each value is from."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from arrowfeed.core.tables import (
    has_match,
    is_json,
    is_list,
    is_string,
    is_valid,
    items_of,
    lengths_of,
    plain,
    values_of,
)
from arrowfeed.schema.columns.first_rows import unquoted
from arrowfeed.schema.values import TEXT

# An object that is keyed by ids would otherwise give a field for each row.
_MOST_PATHS = 200
_QUOTED_CONTAINER = r"""^\s*(\[\s*[\]\[{"']|\{\s*["'}])"""


class Field(NamedTuple):
    """The filled values under one path. A path has no indices, so a row may have several values."""

    path: str
    rows: np.ndarray
    values: pa.Array

    @property
    def key(self) -> str:
        return self.path.rpartition(".")[2]

    def where(self, chosen: np.ndarray) -> "Field":
        return self if chosen.all() else Field(self.path, self.rows[chosen], self.values.filter(chosen))

    def matching(self, pattern: str) -> "Field":
        """Return only the texts in which the pattern is found."""
        if not is_string(self.values.type):
            return self.where(np.zeros(len(self.rows), bool))
        return self.where(has_match(self.values, pattern))


def fields_of_column(path: str, values: pa.Array, rows: np.ndarray) -> Iterator[Field]:
    """Take an Arrow column apart. Only JSON is walked in Python."""
    values = plain(values)
    if isinstance(values.type, pa.BaseExtensionType) and not is_json(values.type):
        values = values.storage
    if is_json(values.type) or pa.types.is_map(values.type):
        yield from _fields_of_objects(path, values, rows)
    elif pa.types.is_struct(values.type):
        for child, column in zip(values.type, values.flatten(), strict=True):
            yield from fields_of_column(f"{path}.{child.name}", column, rows)
    elif is_list(values.type) and not pa.types.is_primitive(values.type.value_type):
        yield from fields_of_column(path, items_of(values), np.repeat(rows, lengths_of(values)))
    elif is_string(values.type):
        quoted = has_match(values, _QUOTED_CONTAINER)
        yield from _fields_of_objects(path, values.filter(quoted), rows[quoted])
        if (filled := ~quoted & has_match(values, r"\S")).any():
            yield Field(path, rows, values).where(filled)
    elif (filled := lengths_of(values) > 0 if is_list(values.type) else is_valid(values)).any():
        yield Field(path, rows, values).where(filled)


def _fields_of_objects(path: str, values: pa.Array, rows: np.ndarray) -> list[Field]:
    objects = map(unquoted, values_of(values))
    return fields_of_values((row, path, value) for row, value in zip(rows.tolist(), objects, strict=True))


def fields_of_values(given: Iterable[tuple[int, str, Any]]) -> list[Field]:
    """Take Python values apart. Each comes with its row and its path."""
    found: dict[tuple[str, type], tuple[list[int], list[Any]]] = {}

    def add(row: int, path: str, value: Any, root: str) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                add(row, f"{path}.{key}", item, root)
        elif isinstance(value, list):
            for item in value:
                add(row, path, item, root)
        elif value is not None and not (isinstance(value, str) and not value.strip()):
            kind = type(value)
            has_room = (path, kind) in found or len(found) < _MOST_PATHS
            rows, values = found.setdefault((path if has_room else root, kind), ([], []))
            rows.append(row)
            values.append(value)

    for row, path, value in given:
        add(row, path, value, path)
    return [Field(path, np.array(rows), _as_array(values, kind)) for (path, kind), (rows, values) in found.items()]


def _as_array(values: list[Any], kind: type) -> pa.Array:
    if kind is str:  # A lone surrogate must not stop the run, since this text is not trained.
        return pa.array([value.encode(errors="replace") for value in values], pa.large_binary()).view(TEXT)
    # Of a number, only 0 and 1 matter, and Arrow cannot hold every integer.
    return pa.array([min(max(value, -2), 2) for value in values] if kind is int else values)
