"""TRL's three packing strategies on one table. Each token is copied at most twice, a whole document at a time."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.ragged import Ragged, offsets_of, ranges
from arrowfeed.core.tables import is_list
from arrowfeed.rows.best_fit import plan_best_fit
from arrowfeed.rows.lists import Items, list_lengths

STRATEGIES = ("bfd", "bfd_split", "wrapped")
TRL_BATCH_ROWS = 1000
"""TRL packs this many rows at a time. Windows made of whole such batches never need more rows than it does."""

# Small enough for 32-bit offsets, and for the allocator to hand out the same memory again.
_TOKENS_PER_TABLE = 2**20


def check_packing(seq_length: int | None, strategy: str) -> None:
    if strategy not in STRATEGIES:
        raise ValueError(f"The packing strategy is {strategy!r}, but must be one of {STRATEGIES}.")
    if seq_length is None or seq_length < 1:
        raise ValueError(f"Packing needs a maximum length of at least 1, but it is {seq_length}.")


def pack_table(
    table: pa.Table, seq_length: int, strategy: str, seed: int = 0, source_rows: np.ndarray | None = None
) -> Iterator[pa.Table]:
    """Yield the packed rows, as one table or more. The best-fit strategies add the column `seq_lengths`.

    `source_rows` gives each row's number in the input, where rows have been dropped or split since.
    """
    lengths = _common_lengths(table)
    columns = {name: Items.of(table[name]) for name in table.column_names}
    if strategy == "wrapped":
        yield from _wrap(columns, int(lengths.sum()), seq_length)
        return
    rows, starts, stops = _pieces(lengths, seq_length, strategy)
    batches = (rows if source_rows is None else source_rows[rows]) // TRL_BATCH_ROWS
    plan = plan_best_fit(stops - starts, seq_length, seed, batches)
    for first, last in _row_blocks(len(plan), seq_length):
        block = plan.take(np.arange(first, last))
        yield _gather(columns, block.with_values(starts[block.values]), stops[block.values])


def split_ranges(lengths: np.ndarray, seq_length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows cut into pieces of at most `seq_length`: each piece's row, and where in it the piece starts and stops."""
    counts = np.maximum(1, -(-lengths // seq_length))
    rows = np.repeat(np.arange(len(lengths)), counts)
    starts = seq_length * ranges(np.zeros_like(counts), counts)
    return rows, starts, np.minimum(starts + seq_length, lengths[rows])


def _pieces(lengths: np.ndarray, seq_length: int, strategy: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, flat start and flat stop of each piece that is not empty."""
    rows, starts, stops = np.arange(len(lengths)), np.zeros_like(lengths), np.minimum(lengths, seq_length)
    if strategy == "bfd_split":
        rows, starts, stops = split_ranges(lengths, seq_length)
    filled = stops > starts
    row_starts = offsets_of(lengths)[rows]
    return rows[filled], (row_starts + starts)[filled], (row_starts + stops)[filled]


def _gather(columns: dict[str, Items], starts: Ragged, stops: np.ndarray) -> pa.Table:
    piece_lengths = stops - starts.values
    row_lengths = np.diff(offsets_of(piece_lengths)[starts.offsets])
    packed = {name: items.gather(starts.values, stops).in_rows(row_lengths) for name, items in columns.items()}
    return pa.table({**packed, "seq_lengths": starts.with_values(piece_lengths.astype(np.int32)).to_arrow()})


def _wrap(columns: dict[str, Items], tokens: int, seq_length: int) -> Iterator[pa.Table]:
    for first, last in _row_blocks(-(-tokens // seq_length), seq_length):
        bounds = np.minimum(np.arange(first, last + 1) * seq_length, tokens)
        start, stop, lengths = bounds[0], bounds[-1], np.diff(bounds)
        yield pa.table({name: items.slice(start, stop).in_rows(lengths) for name, items in columns.items()})


def _row_blocks(rows: int, seq_length: int) -> Iterator[tuple[int, int]]:
    """At least one block, so that an empty result still has its columns."""
    step = max(1, _TOKENS_PER_TABLE // seq_length)
    return ((first, min(first + step, rows)) for first in range(0, max(rows, 1), step))


def _common_lengths(table: pa.Table) -> np.ndarray:
    if others := [field.name for field in table.schema if not is_list(field.type)]:
        raise TypeError(f"Only list columns can be packed, and {others} are not. Remove them with `remove_columns`.")
    first, *rest = table.column_names
    lengths = list_lengths(table[first])
    for name in rest:
        if not np.array_equal(list_lengths(table[name]), lengths):
            raise DataError(
                f"Columns {first!r} and {name!r} differ in length in some rows, so they cannot be packed together. "
                "Keep only columns with one value per token."
            )
    return lengths
