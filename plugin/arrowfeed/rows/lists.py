"""Labels, and list columns of any item type, cut and regrouped without touching Python objects."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import IGNORED
from arrowfeed.core.ragged import INT32_MAX, Ragged, offsets_of, ranges


@dataclass(frozen=True)
class Items:
    """The items of a list column, with the row boundaries taken away."""

    items: pa.Array
    large: bool = False

    @classmethod
    def of(cls, column: pa.Array | pa.ChunkedArray) -> Items:
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        flat = [chunk.flatten() for chunk in chunks] or [pa.array([], column.type.value_type)]
        return cls(flat[0] if len(flat) == 1 else pa.concat_arrays(flat), pa.types.is_large_list(column.type))

    def gather(self, starts: np.ndarray, stops: np.ndarray) -> Items:
        kind = self.items.type
        if (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not self.items.null_count:
            whole = Ragged(self.items.to_numpy(), np.array([0, len(self.items)]))
            return Items(pa.array(whole.gather(starts, stops).values), self.large)
        return Items(self.items.take(ranges(starts, stops - starts)), self.large)

    def in_rows(self, lengths: np.ndarray) -> pa.Array:
        offsets = offsets_of(lengths)
        if self.large or offsets[-1] > INT32_MAX:
            return pa.LargeListArray.from_arrays(offsets, self.items)
        return pa.ListArray.from_arrays(offsets.astype(np.int32), self.items)


def labels_from(ids: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return the ids, with `IGNORED` where the boolean `trained` is false. This is faster than `np.where`."""
    labels = np.full(len(ids), IGNORED, ids.dtype)
    np.copyto(labels, ids, where=trained)
    return labels


def after_prefix(rows: Ragged, prefix_lengths: np.ndarray) -> np.ndarray:
    """A flat mask that is false on the first `prefix_lengths[i]` values of row `i`."""
    runs = np.column_stack([prefix_lengths, rows.lengths - prefix_lengths]).ravel()
    return np.repeat(np.tile([False, True], len(rows)), runs)
