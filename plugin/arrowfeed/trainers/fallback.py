"""The dataset to give the host after a failed sample check: with the input's faults repaired, as on the fast path."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from datasets import Dataset

from arrowfeed.base.errors import DataError
from arrowfeed.base.notes import Notes
from arrowfeed.prepare.shard import CHUNK_BYTES, describe
from arrowfeed.prepare.streams import Batch, table_of_batch
from arrowfeed.sources.shards import Rows, cut

Clean = Callable[[Any], list[dict[str, Any]]]
"""From what a shape reads to one plain row for each input row."""


def repaired_for_the_host(dataset: Any, head: pa.Table, job: Any, clean: Clean | None, on_bad_row: str) -> Any:
    if clean is None or (job.shape.native and not _has_faults(dataset, head, job.shape)):
        return dataset
    options = {"batched": True, "with_indices": True, "remove_columns": head.column_names}
    return dataset.with_format(None).map(_Rewrite(job.shape, clean, on_bad_row), **options)


def _has_faults(dataset: Any, head: pa.Table, shape: Any) -> bool:
    """A stream is judged by its first rows."""
    notes = Notes()
    shape.read(head, notes)
    if isinstance(dataset, Dataset):
        rows = Rows(dataset, shape.columns)
        for bounds in cut(rows.sizes, CHUNK_BYTES):
            shape.read(rows.read(*bounds), notes)
    return bool(notes.faults or notes.counts["repaired"])


@dataclass(frozen=True)
class _Rewrite:
    shape: Any
    clean: Clean
    on_bad_row: str

    def __call__(self, batch: Batch, numbers: list[int]) -> Batch:
        notes = Notes()
        rows = self.clean(self.shape.read(table_of_batch(batch)[0], notes))
        if notes.faults and self.on_bad_row == "error":
            first = min(notes.faults)
            raise DataError(describe(f"row {numbers[first]}", notes.faults[first]))
        return {name: [row[name] for at, row in enumerate(rows) if at not in notes.faults] for name in rows[0]}
