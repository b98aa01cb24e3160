"""One schema for batches that were typed apart."""

from functools import cache, partial

import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.ragged import offsets_of
from arrowfeed.core.tables import (
    JSON,
    is_json,
    is_list,
    is_string,
    is_valid,
    items_of,
    json_array,
    lengths_of,
    plain,
    values_of,
)


def common_schema(schema: pa.Schema | None, other: pa.Schema) -> pa.Schema:
    """With the columns of both. Features that a file declares, such as class names, last while all files agree."""
    types = {} if schema is None else dict(zip(schema.names, schema.types, strict=True))
    for field in other:
        types[field.name] = _common_type(types.get(field.name, pa.null()), _storable(field.type))
    declared = {key: value for key, value in (other.metadata or {}).items() if key == b"huggingface"}
    return pa.schema(types, declared if schema is None or schema.metadata == declared else None)


def _storable(type: pa.DataType) -> pa.DataType:
    """The nearest type that a Dataset can hold."""
    if pa.types.is_dictionary(type):
        return _storable(type.value_type)
    if pa.types.is_string_view(type):
        return pa.large_string()
    if pa.types.is_map(type) or is_json(type):
        return JSON
    if is_list(type):
        return (pa.large_list if pa.types.is_large_list(type) else pa.list_)(_storable(type.value_type))
    if pa.types.is_struct(type):
        return pa.struct({field.name: _storable(field.type) for field in type})
    return type


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if is_list(first) and is_list(second):
        return pa.list_(_common_type(first.value_type, second.value_type))
    if pa.types.is_struct(first) and pa.types.is_struct(second) and first.names == second.names:
        return pa.struct({a.name: _common_type(a.type, b.type) for a, b in zip(first, second, strict=True)})
    for is_kind, widest in _WIDEST:
        if is_kind(first) and is_kind(second):
            return widest
    return JSON


_WIDEST = (
    (is_string, pa.large_string()),
    (lambda type: pa.types.is_integer(type) and type != pa.uint64(), pa.int64()),
    (pa.types.is_floating, pa.float64()),
)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The same values under a schema from `common_schema`."""
    columns, own = [], dict(zip(table.column_names, table.columns, strict=True))
    nulls = cache(partial(pa.nulls, len(table)))
    for field in schema:
        try:
            columns.append(_as_type(plain(own[field.name]), field.type) if field.name in own else nulls(field.type))
        except TypeError as error:
            raise DataError(
                f"Column {field.name!r} holds values of types that cannot be stored together ({error}). "
                "Give it one type in all the files, or remove it."
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)


def _as_type(array: pa.Array, type: pa.DataType) -> pa.Array:
    if array.type == type:
        return array
    if is_json(type):
        return json_array(values_of(array))
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), type)
    nulls = pa.array(~is_valid(array)) if array.null_count else None
    if is_list(type):
        lists = pa.LargeListArray if pa.types.is_large_list(type) else pa.ListArray
        items = _as_type(plain(items_of(array)), type.value_type)
        return lists.from_arrays(offsets_of(lengths_of(array)), items, mask=nulls)
    if pa.types.is_struct(type):
        fields = [_as_type(plain(column), field.type) for column, field in zip(array.flatten(), type, strict=True)]
        return pa.StructArray.from_arrays(fields, type.names, mask=nulls)
    return array.cast(type)
