"""A stream's prepared rows as Python values, which is most of what is left to the thread that trains.

Lists and objects are made only when their row is asked for. Thousands of them at once would set off the garbage
collector, which then walks through every object of torch and transformers.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import IGNORED
from arrowfeed.core.ragged import offsets_of
from arrowfeed.core.tables import Row, is_list, items_of, lengths_of, values_of
from arrowfeed.engine.job import CHUNK_BYTES
from arrowfeed.io.dataset_rows import cut, row_sizes

_LARGEST_ID = 2**19 - 1
_SHORTEST_LISTS_OF_IDS = 32


def python_rows(table: pa.Table) -> Iterator[Row]:
    """Yield the rows of `rows_from_table`."""
    for start, stop in cut(row_sizes(table), CHUNK_BYTES) if len(table) else ():
        columns = [chain.from_iterable(map(_values, column.chunks)) for column in table[start:stop].columns]
        yield from _objects(table.column_names, columns)


def _objects(names: Sequence[str], columns: Sequence[Iterator[Any]]) -> Iterator[Row]:
    return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def _values(array: pa.Array) -> Iterator[Any]:
    if is_list(array.type) and not array.null_count:
        return _lists(items_of(array), lengths_of(array))
    fields = array.flatten() if pa.types.is_struct(array.type) else []
    # A field of JSON may hold a null without being one.
    if fields and not any(field.null_count or isinstance(field, pa.ExtensionArray) for field in fields):
        return _objects(array.type.names, list(map(_values, fields)))
    return iter(values_of(array))


def _lists(items: pa.Array, lengths: np.ndarray) -> Iterator[list[Any]]:
    are_long = len(items) > _SHORTEST_LISTS_OF_IDS * len(lengths)
    if are_long and pa.types.is_signed_integer(items.type) and not items.null_count:
        ids = items.to_numpy()
        if ids.min() >= IGNORED and (largest := int(ids.max())) <= _LARGEST_ID:
            numbers = _numbers_below(2 ** largest.bit_length())
            return (numbers[ids[start:stop]].tolist() for start, stop in pairwise(offsets_of(lengths).tolist()))
    values = _values(items)
    return (list(islice(values, length)) for length in lengths.tolist())


@cache
def _numbers_below(limit: int) -> np.ndarray:
    """Each number is at its own index, also a negative one. Looking one up is quicker than making and freeing it."""
    return np.concatenate([np.arange(limit), np.arange(IGNORED, 0)]).astype(object)
