"""Python rows to Arrow and back, with no value changed.

Arrow's own inference pads objects with each other's keys, reorders keys and turns 2 into 2.0. Here values get an
Arrow type only as far down as they all agree, and are stored as JSON text below that. An object that holds a null
is JSON too, so a null field of a struct always means padding. The work is one C-level pass per level of nesting.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core import exact_json
from arrowfeed.core.errors import DataError
from arrowfeed.core.ragged import offsets_of

Row = dict[str, Any]

JSON = pa.json_()
# Indexing a Dataset takes twice as long with each level of lists, and an object with hundreds of keys is a mapping.
DEEPEST_TYPE, WIDEST_TYPE = 10, 256
_FEW_KEYS, _SHARED_BYTES_PER_ROW = 16, 20
_SCALAR_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_JSON_KINDS = {*_SCALAR_TYPES, list, dict}


def table_from_rows(rows: Sequence[Row]) -> pa.Table:
    """A key that a row lacks is null in that row."""
    names = dict.fromkeys(chain.from_iterable(rows))
    if len(names) > _FEW_KEYS and len(rows) * len(names) > _FEW_KEYS * sum(map(len, rows)):
        return _sparse_table(rows)
    return pa.table({name: _column(name, [row.get(name) for row in rows]) for name in names})


def _column(name: str, values: list[Any]) -> pa.Array:
    try:
        return array_from_values(values)
    except (TypeError, pa.ArrowInvalid) as error:
        raise DataError(f"Column {name!r} cannot be stored ({error}). Remove or convert that column.") from None


def _sparse_table(rows: Sequence[Row]) -> pa.Table:
    """Columns of one type that no row has together share their values, and differ only in which of them are null."""
    filled = defaultdict(list)
    for number, row in enumerate(rows):
        for name in row:
            filled[name].append(number)
    columns = {name: _column(name, [rows[number][name] for number in at]) for name, at in filled.items()}
    groups: defaultdict[pa.DataType, list[tuple[np.ndarray, list[str]]]] = defaultdict(list)
    for name, values in columns.items():
        if not groups[values.type] or (groups[values.type][-1][0][filled[name]] >= 0).any():
            groups[values.type].append((np.full(len(rows), -1), []))
        owners, names = groups[values.type][-1]
        owners[filled[name]] = len(names)
        names.append(name)
    for owners, names in chain(*groups.values()):
        picks = np.zeros(len(rows), np.int64)
        picks[[number for name in names for number in filled[name]]] = np.arange(np.count_nonzero(owners >= 0))
        shared = pa.concat_arrays([columns[name] for name in names]).take(pa.array(picks, mask=owners < 0))
        for owner, name in enumerate(names):
            # Writing a column writes all that it shares, so long values are copied instead.
            if shared.nbytes > _SHARED_BYTES_PER_ROW * len(rows):
                columns[name] = shared.take(pa.array(np.arange(len(rows)), mask=owners != owner))
            else:  # A struct lends its nulls to its fields without copying their values.
                [columns[name]] = pa.StructArray.from_arrays([shared], ["_"], mask=pa.array(owners != owner)).flatten()
    return pa.table(columns)


def rows_from_table(table: pa.Table) -> list[Row]:
    columns = [[value for chunk in column.chunks for value in values_of(chunk)] for column in table.columns]
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def array_from_values(values: list[Any], depth: int = 0) -> pa.Array:
    kinds = set(map(type, values))
    has_nulls = NoneType in kinds
    kinds.discard(NoneType)
    if not kinds:
        return pa.nulls(len(values))
    if not kinds <= _JSON_KINDS:
        return _from_other_objects(values, depth)
    kind = kinds.pop()
    if kinds or depth >= DEEPEST_TYPE:
        return json_array(values)
    if kind in _SCALAR_TYPES:
        try:
            return pa.array(values, _SCALAR_TYPES[kind])
        except (OverflowError, UnicodeEncodeError):
            return json_array(values)
    build = _from_lists if kind is list else _from_dicts
    if not has_nulls:
        return build(values, depth + 1)
    present = np.array([value is not None for value in values])
    array = build([value for value in values if value is not None], depth + 1)
    return array.take(pa.array(np.cumsum(present) - 1, mask=~present))


def json_array(values: list[Any]) -> pa.Array:
    texts = exact_json.dumps_all(values, exact_json.dumps_escaped)
    return pa.ExtensionArray.from_storage(JSON, texts.cast(pa.string()))


def _from_lists(values: list[list[Any]], depth: int) -> pa.Array:
    offsets = offsets_of(np.fromiter(map(len, values), np.int64, len(values)))
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), array_from_values(list(chain(*values)), depth))


def _from_dicts(values: list[dict[str, Any]], depth: int) -> pa.Array:
    keys, *others = set(map(tuple, values))
    if (
        others
        or not 0 < len(keys) <= WIDEST_TYPE
        or not all(isinstance(key, str) and key.isprintable() for key in keys)
    ):
        return json_array(values)
    fields = [array_from_values(list(map(itemgetter(key), values)), depth) for key in keys]
    if any(field.null_count for field in fields):
        return json_array(values)
    return pa.StructArray.from_arrays(fields, keys)


def _from_other_objects(values: list[Any], depth: int) -> pa.Array:
    """Tensors, tuples and dict subclasses become their plain forms. Arrow infers the rest, such as bytes and dates."""
    plain = [_plain_object(value) for value in values]
    if set(map(type, plain)) <= {*_JSON_KINDS, NoneType}:
        return array_from_values(plain, depth)
    return pa.array(plain)


def _plain_object(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return dict(value)
    return list(value) if isinstance(value, list | tuple) else value


def values_of(array: pa.Array) -> list[Any]:
    """Return the values as `to_pylist` does, with JSON decoded and the null fields of structs left out."""
    array = plain(array)
    if is_json(array.type):
        return exact_json.loads_all(array.storage)
    if pa.types.is_map(array.type):
        return array.to_pylist(maps_as_pydicts="lossy")
    if is_list(array.type):
        items = values_of(items_of(array))
        values: list[Any] = [items[start:stop] for start, stop in pairwise(offsets_of(lengths_of(array)).tolist())]
    elif pa.types.is_struct(array.type):
        values = [{} for _ in range(len(array))]
        for field, column in zip(array.type, array.flatten(), strict=True):
            for value, item in zip(values, values_of(column), strict=True):
                if item is not None:
                    value[field.name] = item
    else:
        return array.to_pylist()
    for row in np.flatnonzero(~is_valid(array)):
        values[row] = None
    return values


def is_padded(array: pa.Array) -> np.ndarray:
    """Return for each value whether `values_of` leaves a null field out of it."""
    array = plain(array)
    padded = np.zeros(len(array), bool)
    if is_list(array.type):
        padded[owners_of(lengths_of(array))[is_padded(items_of(array))]] = True
    elif pa.types.is_struct(array.type):
        for field in array.flatten():
            padded |= ~is_valid(field) | is_padded(field)
        padded &= is_valid(array)
    return padded


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return one array, without dictionary encoding or string views, which few kernels take."""
    if isinstance(column, pa.ChunkedArray):
        column = as_one_array(column)
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary).take(column.indices)
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def lengths_of(lists: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A null list has length 0."""
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def owners_of(lengths: np.ndarray) -> np.ndarray:
    """Return the row of each item, for rows with these lengths."""
    return np.repeat(np.arange(len(lengths)), lengths)


def is_valid(array: pa.Array) -> np.ndarray:
    return array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else np.ones(len(array), bool)


def as_mask(flags: pa.BooleanArray) -> np.ndarray:
    """Return the flags for numpy, with a null as false."""
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def has_match(texts: pa.Array, pattern: str) -> np.ndarray:
    return as_mask(pc.match_substring_regex(texts, pattern))


def distinct_values(column: pa.Array) -> tuple[list[Any], np.ndarray]:
    """Return the column's values and each row's place among them. A text or a number that repeats is listed once."""
    stored = plain(column.storage if is_json(column.type) else column)
    if not (is_string(stored.type) or pa.types.is_primitive(stored.type)):
        return values_of(column), np.arange(len(column))
    distinct = stored.dictionary_encode(null_encoding="encode")
    values = exact_json.loads_all(distinct.dictionary) if is_json(column.type) else distinct.dictionary.to_pylist()
    return values, distinct.indices.to_numpy()


def rows_where(column: pa.Array, test: Callable[[Any], bool]) -> np.ndarray:
    """Return the rows whose value passes the test."""
    values, places = distinct_values(column)
    return np.flatnonzero(np.array(list(map(test, values)), bool)[places])


def is_json(type: pa.DataType) -> bool:
    return isinstance(type, pa.JsonType)


def is_string(type: pa.DataType) -> bool:
    return pa.types.is_string(type) or pa.types.is_large_string(type)


def is_list(type: pa.DataType) -> bool:
    kinds = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(type, kinds) and not pa.types.is_map(type)


def items_of(lists: pa.Array) -> pa.Array:
    """Return `lists.flatten()`, also where that is empty, which Arrow cannot build for a type with JSON inside."""
    if (lists.null_count or len(lists) == 0) and not pc.sum(pc.list_value_length(lists)).as_py():
        return lists.values.slice(0, 0)
    return lists.flatten()


def without_nulls(array: pa.Array) -> pa.Array:
    """Return `array.drop_null()`, also where that is empty, as `items_of` does."""
    if array.null_count == len(array):
        return array.slice(0, 0)
    return array.drop_null() if array.null_count else array


def as_one_array(column: pa.ChunkedArray) -> pa.Array:
    """Return `column.combine_chunks()`, with no copy of a single chunk."""
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def with_values_at(texts: pa.Array, values: dict[int, Any]) -> pa.Array:
    """Return the column of texts with other values at these places."""
    if not values:
        return texts
    places = np.zeros(len(texts), bool)
    places[list(values)] = True
    return pc.replace_with_mask(texts, places, pa.array([values[place] for place in sorted(values)], texts.type))
