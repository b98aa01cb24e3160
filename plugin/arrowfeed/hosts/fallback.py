"""The dataset to give TRL after a failed sample check: with the input's faults repaired, as on the fast path."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.notes import Notes
from arrowfeed.engine.job import CHUNK_BYTES
from arrowfeed.engine.report import Report
from arrowfeed.engine.streams import Batch, table_of_batch
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import locate_row
from arrowfeed.schema.columns.unread import account_for_columns

Clean = Callable[[Any], list[dict[str, Any]]]
"""From what a job reads to one plain row for each input row."""


def repaired_for_trl(
    dataset: Any, head: pa.Table, job: Any, clean: Clean | None, on_bad_row: str, report: Report
) -> Any:
    """Counts in `report` what is repaired and skipped: for a Dataset at once, and for a stream as it is read."""
    if clean is None:
        return dataset
    if isinstance(dataset, Dataset):
        rows = DatasetRows(dataset)
        for start, stop in rows.cut(CHUNK_BYTES, 1):
            _read(job, rows.read(start, stop), notes := Notes(), report.name)
            _record(notes, {row: locate_row(dataset, start + row) for row in notes.faults}, on_bad_row, report)
        is_sound = not (report.dropped or report.repaired)
    else:  # A stream is judged by its first rows, unless its bad rows are to be skipped.
        _read(job, head, notes := Notes(), report.name)
        is_sound = not (notes.faults or notes.counts["repaired"] or on_bad_row == "skip")
    if job.shape.native and is_sound:
        return dataset
    rewrite = _Rewrite(job, clean, on_bad_row, None if isinstance(dataset, Dataset) else report)
    options = {"batched": True, "with_indices": True, "remove_columns": head.column_names}
    return dataset.with_format(None).map(rewrite, **options)


def _read(job: Any, table: pa.Table, notes: Notes, name: str | None) -> Any:
    account_for_columns(table, job.shape, notes, is_trained=name == "train")
    job.drop_unwanted(table, notes)
    return job.read(table, notes)


def _record(notes: Notes, places: dict[int, str], on_bad_row: str, report: Report) -> None:
    for row, fault in notes.bad_rows().items():
        if on_bad_row == "error":
            raise fault.error(places[row])
        report.skipped.append(fault.describe(places[row]))
    notes.count_faults()
    report.add(notes.counts)


@dataclass(frozen=True)
class _Rewrite:
    job: Any
    clean: Clean
    on_bad_row: str
    report: Report | None
    counted: set[int] = field(default_factory=set)
    """The first rows of the batches so far, since a stream is read many times."""

    def __call__(self, batch: Batch, numbers: list[int]) -> Batch:
        notes = Notes()
        rows = self.clean(_read(self.job, table_of_batch(batch)[0], notes, self.report.name if self.report else None))
        if self.report is not None and numbers[0] not in self.counted:
            places = {row: f"row {numbers[row]} of the stream" for row in notes.faults}
            _record(notes, places, self.on_bad_row, self.report)
            self.counted.add(numbers[0])
        return {name: [row[name] for at, row in enumerate(rows) if at not in notes.faults] for name in rows[0]}
