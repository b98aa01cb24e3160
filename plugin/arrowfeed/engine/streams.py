"""The first rows of a stream, the size of its windows, and its batches as Arrow tables."""

from collections.abc import Callable
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import PART_COLUMNS
from arrowfeed.core.tables import table_from_rows
from arrowfeed.engine.job import Job
from arrowfeed.io.dataset_rows import DatasetRows, cut, row_sizes
from arrowfeed.io.origins import PLACE
from arrowfeed.rows.packing import TRL_BATCH_ROWS

Batch = dict[str, Any]
"""Each column is a list, or else an Arrow array."""

PACKING_WINDOW_ROWS = 4 * TRL_BATCH_ROWS
"""Larger windows fill rows better, but delay the first batch."""
HEAD_ROWS = 16
WINDOW_BYTES = 32 * 2**20
"""Of input. A window has fewer rows where the stream's first rows are long."""

Detect = Callable[[pa.Table], Any]
"""Finds the shape for a job that has one."""


def head_of(dataset: Dataset | IterableDataset, name: str) -> pa.Table:
    if isinstance(dataset, Dataset):
        head = DatasetRows(dataset).read(0, min(len(dataset), HEAD_ROWS))
    else:
        rows = list(islice(dataset.with_format(None), HEAD_ROWS))
        names = [name for name in dict.fromkeys(chain(*rows)) if name != PLACE]
        head, _ = table_of_batch({name: [row.get(name) for row in rows] for name in names})
    if len(head) == 0:
        raise DataError(f"The {name} dataset has no rows. Check its path, its split and any filter.")
    return head


def in_stream(row: int, name: str | None = None) -> str:
    return f"row {row} of the stream" + f" {name!r}" * bool(name)


def window_rows(head: pa.Table, job: Job) -> int:
    most = PACKING_WINDOW_ROWS if job.row_capacity else TRL_BATCH_ROWS
    sizes = np.full(2 * most, row_sizes(head).mean(), np.int64)
    return min(most, cut(sizes, WINDOW_BYTES, TRL_BATCH_ROWS, strict=job.rows_together > 1)[0][1])


def table_of_batch(batch: Batch) -> tuple[pa.Table, list[str]]:
    """The table, and the spare columns that Arrow cannot hold, such as images. Those hold row numbers instead."""
    columns, stand_ins = {}, []
    for name, values in batch.items():
        try:
            is_arrow = isinstance(values, pa.Array)
            columns[name] = values if is_arrow else table_from_rows([{name: value} for value in values])[name]
        except DataError:
            if name in PART_COLUMNS:
                raise
            columns[name] = pa.array(range(len(values)), pa.int64())
            stand_ins.append(name)
    return pa.table(columns), stand_ins
