"""A Dataset cut into runs of rows of about equal size in bytes.

The cuts depend only on the rows' contents, not on how Arrow has chunked them, so every rank finds the same ones.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.ragged import groups_of, offsets_of
from arrowfeed.core.tables import items_of
from arrowfeed.io.compat import positions_of, shards_of

if TYPE_CHECKING:
    from datasets import Dataset

Bounds = tuple[int, int]


SLAB_ROWS = 2_000_000
"""Rows are measured this many at a time, so that memory does not grow with their number."""


class TableRows:
    """The rows of a table that is in memory or mapped."""

    def __init__(self, table: pa.Table) -> None:
        self.table, self.columns = table, table.column_names
        self._batches = [batch for batch in table.to_batches() if len(batch)]
        self._batch_starts = offsets_of(np.array([len(batch) for batch in self._batches], np.int64))

    def __len__(self) -> int:
        return len(self.table)

    def slice(self, start: int, stop: int) -> pa.Table:
        return self.table.slice(start, stop - start)

    def sizes(self, start: int, stop: int) -> np.ndarray:
        return row_sizes(self.slice(start, stop))

    def gather(self, positions: np.ndarray) -> pa.Table:
        """`Table.take` would first join all chunks: a copy of the whole dataset, which overflows at 2 GiB."""
        if (np.diff(positions) == 1).all():
            return self.table.slice(positions[0] if len(positions) else 0, len(positions))
        owners = np.searchsorted(self._batch_starts, positions, side="right") - 1
        groups = groups_of(owners)
        taken = [self._batches[owner].take(positions[at] - self._batch_starts[owner]) for owner, at in groups.items()]
        table = pa.Table.from_batches(taken)
        return table if (np.diff(owners) >= 0).all() else table.take(np.argsort(np.concatenate([*groups.values()])))


class DatasetRows:
    """A Dataset's rows as Arrow tables, through its shuffles and filters."""

    def __init__(self, dataset: Dataset, columns: Collection[str] | None = None) -> None:
        self.dataset, self._positions = dataset, positions_of(dataset)
        self.columns = self._stored_columns = list(dict.fromkeys(dataset.column_names if columns is None else columns))

    def __getstate__(self) -> dict[str, Any]:
        """A Dataset that is mapped from files is pickled as their paths, but its table would be copied."""
        return {name: value for name, value in vars(self).items() if name not in ("_rows", "_all_sizes")}

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def _rows(self) -> Any:
        if shards_of(self.dataset) is not None:
            return self.dataset.rows(self._stored_columns)
        return TableRows(self._as_read(self.dataset.data.table.select(self._stored_columns)))

    def _as_read(self, table: pa.Table) -> pa.Table:
        return table

    def table_and_positions(self) -> tuple[pa.Table, np.ndarray | None] | None:
        """All that decides these rows, unless they are computed or lie elsewhere."""
        return (self._rows.table, self._positions) if isinstance(self._rows, TableRows) else None

    def read(self, start: int, stop: int) -> pa.Table:
        if self._positions is None:
            return self._rows.slice(start, stop)
        return self._rows.gather(self._positions[start:stop])

    def take(self, rows: np.ndarray) -> pa.Table:
        return self._rows.gather(rows if self._positions is None else self._positions[rows])

    def each(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        """`map`, where the rows are. For a function that reads many of them, and gives little."""
        shards = shards_of(self.dataset)
        return map(function, items) if shards is None else shards.executor.gather(function, items)

    def sizes(self, start: int = 0, stop: int = SLAB_ROWS, order: np.ndarray | None = None) -> np.ndarray:
        """About how many bytes each of these rows holds, counting in `order` if there is one."""
        if order is None and self._positions is None and len(self) > SLAB_ROWS:
            return self._rows.sizes(start, stop)
        return self._all_sizes[slice(start, stop) if order is None else order[start:stop]]

    @cached_property
    def size(self) -> int:
        return sum(int(self.sizes(start, start + SLAB_ROWS).sum()) for start in range(0, len(self), SLAB_ROWS))

    def cut(self, target: int, multiple: int, order: np.ndarray | None = None, *, strict: bool = False) -> list[Bounds]:
        """Runs of rows of about `target` bytes, counting in `order`. The function `cut` has the rules."""
        slab = max(1, SLAB_ROWS // multiple) * multiple
        return [
            (first + start, first + stop)
            for first in range(0, max(1, len(self)), slab)
            for start, stop in cut(self.sizes(first, first + slab, order), target, multiple, strict=strict)
        ]

    @cached_property
    def _all_sizes(self) -> np.ndarray:
        rows = self._rows
        if self._positions is None:
            return rows.sizes(0, len(rows))
        # Measuring reads only offsets, but of every stored row: too many when few were selected.
        if 100 * len(self) < len(rows) and len(self) <= 10_000 and isinstance(rows, TableRows):
            return row_sizes(rows.gather(self._positions))
        return rows.sizes(0, len(rows))[self._positions]


def cut(sizes: np.ndarray, target: int, multiple: int = 1, *, strict: bool = False) -> list[Bounds]:
    """Runs of rows whose sizes add up to about `target`. There is always one, and a short last one joins its neighbour.

    Each run is a `multiple` of rows long, unless that makes it over eight times the target and `strict` is off.
    """
    ends = offsets_of(sizes)
    bounds = [0]
    while ends[-1] - ends[bounds[-1]] > 1.5 * target:
        start = bounds[-1]
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + target, side="right")) - 1)
        aligned = min(len(sizes), max(stop // multiple, start // multiple + 1) * multiple)
        stop = aligned if strict or ends[aligned] - ends[start] <= 8 * target else stop
        if stop == len(sizes):
            break
        bounds.append(stop)
    return list(pairwise([*bounds, len(sizes)]))


def row_sizes(table: pa.Table) -> np.ndarray:
    """About how many bytes each row holds, and at least one."""
    sizes = np.ones(len(table), np.int64)
    for column in table.columns:
        sizes += np.concatenate([np.empty(0, np.int64), *(_sizes(chunk) for chunk in column.chunks if len(chunk))])
    return sizes


def _sizes(array: pa.Array) -> np.ndarray:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _sizes(array.storage)
    if pa.types.is_dictionary(kind):
        return _sizes(array.dictionary_decode())
    if pa.types.is_struct(kind):
        return sum(map(_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        counts = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        if pa.types.is_primitive(kind.value_type):
            return counts * _width(kind.value_type)
        return np.diff(offsets_of(_sizes(items_of(array)))[offsets_of(counts)])
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return _sizes(array.cast(pa.large_binary()))
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    return np.full(len(array), _width(kind) if pa.types.is_primitive(kind) else 8, np.int64)


def _width(kind: pa.DataType) -> int:
    return max(1, kind.bit_width // 8)
