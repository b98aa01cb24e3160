"""Cutting rows to a length."""

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.core.tables import is_list, lengths_of
from arrowfeed.rows.lists import Items

MODES = ("keep_start", "keep_end")


def check_truncation(max_length: int, mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"The truncation mode is {mode!r}, but must be one of {MODES}.")
    if max_length < 1:
        raise ValueError(f"The maximum length is {max_length}, but must be at least 1.")


def truncate(rows: Ragged, max_length: int, mode: str = "keep_start") -> Ragged:
    return rows.slice_rows(*kept_range(rows.lengths, max_length, mode))


def truncate_table(table: pa.Table, max_length: int, mode: str = "keep_start") -> pa.Table:
    """Cut every list column. A chunk with nothing to cut is not copied."""
    columns = [
        pa.chunked_array([_truncate_chunk(chunk, max_length, mode) for chunk in column.chunks or [pa.array([], kind)]])
        if is_list(kind := column.type)
        else column
        for column in table.columns
    ]
    return pa.table(columns, names=table.column_names)


def _truncate_chunk(chunk: pa.Array, max_length: int, mode: str) -> pa.Array:
    lengths = lengths_of(chunk)
    fixed = pa.types.is_fixed_size_list(chunk.type)
    if (chunk.type.list_size if fixed else lengths.max(initial=0)) <= max_length:
        return chunk
    # What lies between two cuts moves in one piece, however many rows it spans.
    offsets, long = offsets_of(lengths), np.flatnonzero(lengths > max_length)
    cut_starts = offsets[long] + (0 if mode == "keep_end" else max_length)
    cut_stops = cut_starts + lengths[long] - max_length
    kept = Items.of(chunk).gather(np.append(0, cut_stops), np.append(cut_starts, offsets[-1]))
    cut = kept.in_rows(np.minimum(lengths, max_length))
    if chunk.null_count:
        cut = type(cut).from_arrays(cut.offsets, cut.values, mask=chunk.is_null())
    return cut if fixed else cut.cast(chunk.type)


def kept_range(lengths: np.ndarray, max_length: int, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """Where the kept part starts and stops within each row."""
    if mode == "keep_end":
        return np.maximum(lengths - max_length, 0), lengths
    return np.zeros_like(lengths), np.minimum(lengths, max_length)
