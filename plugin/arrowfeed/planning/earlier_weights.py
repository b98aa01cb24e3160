"""Counts the weights of input rows that arrowfeed has prepared before, so that no later step loses them unseen."""

from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.names import TRACE
from arrowfeed.io.compat import shards_of
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.prepared import prepared_splits
from arrowfeed.rows.trace import Trace

_ROWS_AT_ONCE = 2**16


def weighted_in_table(table: pa.Table) -> int:
    """Return how many of the rows have weights."""
    return int(np.count_nonzero(Trace.from_arrow(table[TRACE]).has_weights)) if TRACE in table.column_names else 0


def weighted_in_dataset(dataset: Any) -> int:
    """Return how many of the rows have weights. For a stream, or a folder at a URL, the folder's report is asked."""
    is_at_hand = isinstance(dataset, Dataset) and not getattr(shards_of(dataset), "record", None)
    if not is_at_hand or TRACE not in dataset.column_names:
        return sum(split.report.get("weighted", 0) for split in prepared_splits(dataset))
    rows = DatasetRows(dataset, [TRACE])
    bounds = [(start, min(start + _ROWS_AT_ONCE, len(rows))) for start in range(0, len(rows), _ROWS_AT_ONCE)]
    return sum(rows.each(lambda own: weighted_in_table(rows.read(*own)), bounds))
