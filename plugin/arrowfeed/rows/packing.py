"""TRL's three packing strategies. Rows are planned over lengths alone, and then gathered a block at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.ragged import offsets_of, ranges
from arrowfeed.core.tables import is_list, lengths_of
from arrowfeed.rows.best_fit import plan_best_fit
from arrowfeed.rows.lists import Items
from arrowfeed.rows.truncation import kept_range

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


@dataclass(frozen=True)
class Pieces:
    """Piece `i` is values `starts[i]` up to `stops[i]` of list `rows[i]`."""

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def whole(cls, lengths: np.ndarray) -> "Pieces":
        return cls(np.arange(len(lengths)), np.zeros_like(lengths), lengths)

    @classmethod
    def limited(
        cls, lengths: np.ndarray, max_length: int | None, packing: str | None, mode: str = "keep_start"
    ) -> "Pieces":
        """What fits of lists of these lengths, if packed with this strategy or else truncated in this mode."""
        if max_length is None or packing == "wrapped":
            return cls.whole(lengths)
        if packing != "bfd_split":  # TRL's best fit keeps the start, whatever the truncation mode.
            return cls(np.arange(len(lengths)), *kept_range(lengths, max_length, "keep_start" if packing else mode))
        counts = np.maximum(1, -(-lengths // max_length))
        rows, starts = np.repeat(np.arange(len(lengths)), counts), max_length * ranges(np.zeros_like(counts), counts)
        return cls(rows, starts, np.minimum(starts + max_length, lengths[rows]))

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def take(self, picks: np.ndarray | slice) -> "Pieces":
        return Pieces(self.rows[picks], self.starts[picks], self.stops[picks])


class Packable(Protocol):
    def in_rows(self, lengths: np.ndarray) -> pa.Array: ...


Gather = Callable[[Pieces], Mapping[str, Packable]]
"""The values of some pieces, end to end, for each column."""


def pack(
    pieces: Pieces, gather: Gather, seq_length: int, strategy: str, seed: int = 0, source_rows: np.ndarray | None = None
) -> Iterator[pa.Table]:
    """Yield the packed rows, as one table or more. The best-fit strategies add the column `seq_lengths`.

    `source_rows` gives each list's number in the input, where rows have been dropped or split since.
    """
    pieces = pieces.take(pieces.lengths > 0)
    if strategy == "wrapped":
        ends = offsets_of(pieces.lengths)
        for first, last in row_blocks(-(-int(ends[-1]) // seq_length), seq_length):
            bounds = np.minimum(np.arange(first, last + 1) * seq_length, ends[-1])
            at = np.arange(np.searchsorted(ends[1:], bounds[0], side="right"), np.searchsorted(ends, bounds[-1]))
            before, beyond = np.maximum(bounds[0] - ends[at], 0), np.maximum(ends[at + 1] - bounds[-1], 0)
            columns = gather(Pieces(pieces.rows[at], pieces.starts[at] + before, pieces.stops[at] - beyond))
            yield pa.table({name: items.in_rows(np.diff(bounds)) for name, items in columns.items()})
        return
    batches = (pieces.rows if source_rows is None else source_rows[pieces.rows]) // TRL_BATCH_ROWS
    plan = plan_best_fit(pieces.lengths, seq_length, seed, batches)
    for first, last in row_blocks(len(plan), seq_length):
        block = plan.take(np.arange(first, last))
        documents = pieces.take(block.values)
        row_lengths = np.diff(offsets_of(documents.lengths)[block.offsets])
        packed = {name: items.in_rows(row_lengths) for name, items in gather(documents).items()}
        yield pa.table({**packed, "seq_lengths": block.with_values(documents.lengths.astype(np.int32)).to_arrow()})


def pack_table(table: pa.Table, seq_length: int, strategy: str, others: Gather | None = None) -> Iterator[pa.Table]:
    """`others` gives further columns, which are not lists."""
    lengths = token_counts(table)
    # Wrapping ignores where lists end, so it takes them as one.
    lengths = lengths.sum(keepdims=True) if strategy == "wrapped" and others is None else lengths
    columns, offsets = {name: Items.of(table[name]) for name in table.column_names}, offsets_of(lengths)

    def gather(pieces: Pieces) -> dict[str, Packable]:
        starts, stops = offsets[pieces.rows] + pieces.starts, offsets[pieces.rows] + pieces.stops
        lists = {name: items.gather(starts, stops) for name, items in columns.items()}
        return {**lists, **({} if others is None else others(pieces))}

    return pack(Pieces.limited(lengths, seq_length, strategy), gather, seq_length, strategy)


def row_blocks(rows: int, seq_length: int) -> Iterator[tuple[int, int]]:
    """At least one block, so that an empty result still has its columns."""
    step = max(1, _TOKENS_PER_TABLE // seq_length)
    return ((first, min(first + step, rows)) for first in range(0, max(rows, 1), step))


def token_counts(table: pa.Table) -> np.ndarray:
    """Return the length of each row, which must be the same in all columns."""
    if others := [field.name for field in table.schema if not is_list(field.type)]:
        raise TypeError(f"Only list columns can be packed, and {others} are not. Remove them with `remove_columns`.")
    first, *rest = table.column_names
    lengths = lengths_of(table[first])
    for name in rest:
        if not np.array_equal(lengths_of(table[name]), lengths):
            raise DataError(
                f"Columns {first!r} and {name!r} differ in length in some rows, so they cannot be packed together. "
                "Keep only columns with one value per token."
            )
    return lengths
