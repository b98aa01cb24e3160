"""Blocks of JSON Lines whose rows all have one layout, read by Arrow without the GIL.

Left to itself, Arrow turns strings into dates and 2 into 2.0, pads objects and reorders their keys. So it is given a
schema of types that it cannot get wrong, and its result is used only if it has padded and reordered nothing.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.json

from arrowfeed.core.ragged import Ragged

_SAFE_TYPES = (pa.string(), pa.int64(), pa.bool_())
_PLAIN_KEY = re.compile(r"[\w -]+", re.ASCII)


def is_uniform(table: pa.Table) -> bool:
    """Whether it has only safe types, no nulls, and no key that two kinds of object share."""
    arrays = [array for column in table.columns for chunk in column.chunks for array in _all_levels(chunk)]
    keys = table.column_names + [key for array in arrays if pa.types.is_struct(array.type) for key in array.type.names]
    return (
        all(not array.null_count and (array.type in _SAFE_TYPES or _is_nested(array.type)) for array in arrays)
        and 0 < len(keys) == len(set(keys))
        and all(map(_PLAIN_KEY.fullmatch, keys))
    )


def read_uniform(lines: Ragged, schema: pa.Schema) -> pa.Table | None:
    """A row for each line, or None. `schema` is that of a table that `is_uniform`."""
    data = lines.values
    # An object cannot go on over a line that starts and ends as one does, so each such line holds at least one row.
    # Arrow would stop reading at a NUL.
    ends = lines.offsets[1:] - 1
    for ending in b"\n\r":
        ends = ends - (data[ends] == ending)
    if not data.min() or (data[lines.offsets[:-1]] != ord("{")).any() or (data[ends] != ord("}")).any():
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(data)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        ).combine_chunks()
        table.validate(full=True)  # For text that is not UTF-8.
    except pa.ArrowException:
        return None
    return table if len(table) == len(lines) and is_uniform(table) and _has_keys_in_order(table, data) else None


def _has_keys_in_order(table: pa.Table, data: np.ndarray) -> bool:
    """A quote inside a string is escaped, so `"key":` is found only where the key is."""
    objects = [each for column in table.columns for each in _all_levels(column.chunk(0)) if each.type.num_fields > 1]
    colons = np.flatnonzero(data == ord(":")) if objects else np.empty(0, np.int64)
    colons = colons[data[colons - 1] == ord('"')]

    def places(key: str) -> np.ndarray:
        found = colons[colons >= len(key) + 2]
        for distance, byte in enumerate(reversed(f'"{key}"'.encode()), 1):
            found = found[data[found - distance] == byte]
        return found

    return all(
        len(first) == len(second) == len(array) and (first < second).all()
        for array in objects
        for first, second in pairwise(map(places, array.type.names))
    )


def _is_nested(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_struct(kind)


def _all_levels(array: pa.Array) -> Iterator[pa.Array]:
    yield array
    if _is_nested(array.type):
        for inner in [array.values] if pa.types.is_list(array.type) else map(array.field, range(array.type.num_fields)):
            yield from _all_levels(inner)
