"""`pack_dataset` and `truncate_dataset`: the operations of `rows/` on every kind of dataset."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict
from datasets.table import InMemoryTable

from arrowfeed.core.names import TRACE
from arrowfeed.core.parallel import map_in_threads
from arrowfeed.core.tables import lengths_of
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.load import Operation, open_dataset, store_tables
from arrowfeed.engine.stage import Stage
from arrowfeed.io.compat import fingerprint_of, format_type_of
from arrowfeed.io.dataset_rows import Bounds, DatasetRows
from arrowfeed.io.features import features_of
from arrowfeed.io.provenance import name_origins, named_origins
from arrowfeed.rows.packing import TRL_BATCH_ROWS, Pieces, check_packing, pack_table, token_counts
from arrowfeed.rows.trace import Trace
from arrowfeed.rows.truncation import check_truncation, kept_range, truncate_table

_Datasets = TypeVar("_Datasets", Dataset, DatasetDict, IterableDataset, IterableDatasetDict)

PACKING_WINDOW_BYTES = 128 * 2**20
"""Rows are packed within windows of this size. An on-disk dataset that needs several gets an on-disk result."""
STREAM_WINDOW_ROWS = 16 * TRL_BATCH_ROWS

_WINDOWS_IN_FLIGHT = 2


def pack_dataset(
    dataset: _Datasets, seq_length: int, strategy: str = "bfd", map_kwargs: dict[str, Any] | None = None
) -> _Datasets:
    """Pack rows into rows of `seq_length` tokens, with the strategies and columns of TRL's `pack_dataset`.

    "bfd" cuts a longer row and "bfd_split" splits it; both add `seq_lengths`. "wrapped" joins all rows and cuts
    anywhere. Best fit is planned over very many rows at once, and rows come in a fixed pseudo-random order.

    Of `map_kwargs`, `batch_size` sets the rows per window and `keep_in_memory` keeps the result out of the cache.
    The others tune `Dataset.map`, which is not used.
    """
    check_packing(seq_length, strategy)
    operation = partial(_packed, seq_length=seq_length, strategy=strategy)
    return _apply(dataset, operation, Stage("pack", operation.keywords), map_kwargs or {}, STREAM_WINDOW_ROWS)


def truncate_dataset(
    dataset: _Datasets, max_length: int, map_kwargs: dict[str, Any] | None = None, *, mode: str = "keep_start"
) -> _Datasets:
    """Cut every list column to its first `max_length` values, or with "keep_end" its last. Other columns stay.

    `map_kwargs` is read as by `pack_dataset`.
    """
    check_truncation(max_length, mode)
    operation = partial(_truncated, max_length=max_length, mode=mode)
    return _apply(dataset, operation, Stage("truncate", operation.keywords), map_kwargs or {}, TRL_BATCH_ROWS)


def _packed(table: pa.Table, seq_length: int, strategy: str) -> Iterable[pa.Table]:
    if TRACE not in table.column_names:
        return pack_table(table, seq_length, strategy)
    lists = table.drop_columns(TRACE)
    trace = Trace.from_arrow(table[TRACE]).fitted(token_counts(lists))
    return pack_table(lists, seq_length, strategy, lambda pieces: {TRACE: trace.cut(pieces)})


def _truncated(table: pa.Table, max_length: int, mode: str) -> list[pa.Table]:
    if {TRACE, "input_ids"} <= set(table.column_names):  # The trace of a pair does not count tokens.
        lengths = lengths_of(table["input_ids"])
        kept = Pieces(np.arange(len(table)), *kept_range(lengths, max_length, mode))
        trace = Trace.from_arrow(table[TRACE]).fitted(lengths).cut(kept)
        table = table.set_column(table.column_names.index(TRACE), TRACE, trace.to_arrow())
    return [truncate_table(table, max_length, mode)]


def _apply(dataset: Any, operation: Operation, stage: Stage, options: dict[str, Any], stream_rows: int) -> Any:
    if isinstance(dataset, DatasetDict | IterableDatasetDict):
        splits = {name: _apply(split, operation, stage, options, stream_rows) for name, split in dataset.items()}
        return type(dataset)(splits)
    if isinstance(dataset, IterableDataset):
        return _on_stream(dataset, operation, options.get("batch_size") or stream_rows)
    if not isinstance(dataset, Dataset):
        raise TypeError(f"Expected a Dataset, DatasetDict or IterableDataset, but got a {type(dataset).__name__}.")
    return formatted_like(dataset, _on_dataset(dataset, operation, stage, options))


def _on_stream(stream: IterableDataset, operation: Operation, window_rows: int) -> IterableDataset:
    mapped = stream.with_format("arrow").map(partial(_one_table, operation), batched=True, batch_size=window_rows)
    return mapped.with_format(format_type_of(stream))


def _one_table(operation: Operation, table: pa.Table) -> pa.Table:
    return pa.concat_tables(operation(table))


def _on_dataset(dataset: Dataset, operation: Operation, stage: Stage, options: dict[str, Any]) -> Dataset:
    rows = DatasetRows(dataset)
    windows = _windows(rows, options.get("batch_size"))
    if len(windows) > 1 and dataset.cache_files and not options.get("keep_in_memory") and _is_large(dataset):
        return map_windows(rows, windows, operation, stage, Executor())
    threads = min(len(windows), _WINDOWS_IN_FLIGHT)
    table = pa.concat_tables(map_in_threads(lambda at: _one_table(operation, rows.read(*at)), windows, threads))
    info, fingerprint = copy.copy(dataset.info), stage.name_for(windows, fingerprint_of(dataset))[-16:]
    info.features = features_of(table.schema, info.features)
    return Dataset(InMemoryTable(table), info, dataset.split, fingerprint=fingerprint)


def map_windows(rows: DatasetRows, windows: list[Bounds], operation: Operation, stage: Stage, on: Executor) -> Dataset:
    """Apply the operation to each window of the rows. Each result is a shard in the store."""
    entries = store_tables(on, stage, [partial(rows.read, *window) for window in windows], operation)
    mapped = open_dataset(entries, rows.dataset.features, executor=on)
    name_origins(mapped.info, named_origins(rows.dataset))
    return mapped


def _is_large(dataset: Dataset) -> bool:
    return dataset.data.table.get_total_buffer_size() > PACKING_WINDOW_BYTES


def _windows(rows: DatasetRows, window_rows: int | None) -> list[Bounds]:
    if window_rows is not None and window_rows > 0:
        return [(start, min(start + window_rows, len(rows))) for start in range(0, max(len(rows), 1), window_rows)]
    if not _is_large(rows.dataset) and len(rows) <= len(rows.dataset.data):
        return [(0, len(rows))]
    return rows.cut(PACKING_WINDOW_BYTES, TRL_BATCH_ROWS)


def formatted_like(source: Dataset, result: Dataset) -> Dataset:
    """Give the result the source's format, which then also shows the columns that are new."""
    layout = source.format
    if layout["type"] is not None or layout["columns"] != source.column_names:
        shown = [name for name in result.column_names if name in layout["columns"] or name not in source.column_names]
        result.set_format(layout["type"], shown, layout["output_all_columns"], **layout["format_kwargs"])
    return result
