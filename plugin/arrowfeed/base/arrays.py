"""Arrow kernels that also take nested types with JSON inside.

Arrow's own build an empty result from nothing, which they cannot do for such a type. These cut it from what exists.
"""

import pyarrow as pa
import pyarrow.compute as pc


def items_of(lists: pa.Array) -> pa.Array:
    """`lists.flatten()`."""
    if (lists.null_count or len(lists) == 0) and not pc.sum(pc.list_value_length(lists)).as_py():
        return lists.values.slice(0, 0)
    return lists.flatten()


def without_nulls(array: pa.Array) -> pa.Array:
    """`array.drop_null()`."""
    if array.null_count == len(array):
        return array.slice(0, 0)
    return array.drop_null() if array.null_count else array


def joined(column: pa.ChunkedArray) -> pa.Array:
    """`column.combine_chunks()`, with no copy of a single chunk."""
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
