"""An IterableDataset through a job, lazily, a batch at a time.

The work is a batched `map`, so the stream keeps its sharding between workers, its epochs and its `state_dict`.
"""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from datasets import IterableDataset

from arrowfeed.base.notes import Notes
from arrowfeed.prepare.job import Job, Run
from arrowfeed.prepare.report import Report
from arrowfeed.prepare.shard import describe, run_shard
from arrowfeed.rows.packing import TRL_BATCH_ROWS
from arrowfeed.sources.tables import rows_from_table, table_from_rows
from arrowfeed.store.peers import Peers

Batch = dict[str, list[Any]]

PACKING_WINDOW_ROWS = 4 * TRL_BATCH_ROWS
"""Larger windows fill rows better, but delay the first batch."""


def prepare_stream(stream: IterableDataset, columns: list[str], job: Job, run: Run) -> tuple[IterableDataset, Report]:
    """`columns` are those of the stream's first rows."""
    report = Report(name=run.name, streamed=True, row_capacity=job.row_capacity)
    window = (
        PACKING_WINDOW_ROWS if job.row_capacity else math.ceil(TRL_BATCH_ROWS / job.rows_together) * job.rows_together
    )
    # The step is pickled for workers, and a process group cannot be.
    step = _Step(columns, job, replace(run, peers=Peers()), report, window)
    options = {"batched": True, "batch_size": window, "with_indices": True, "remove_columns": columns}
    return stream.with_format(None).map(step, **options), report


def table_of_batch(batch: Batch) -> pa.Table:
    return table_from_rows([dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)])


@dataclass(frozen=True)
class _Step:
    columns: list[str]
    job: Job
    run: Run
    report: Report
    window: int

    def __call__(self, batch: Batch, numbers: list[int]) -> Batch:
        prepared = self._prepare(table_of_batch(batch), numbers[0])
        out = rows_from_table(prepared)
        # `map` was told to remove only the columns of the first rows, and wants a value for any that come later.
        names = [*prepared.column_names, *(name for name in batch if name not in self.columns)]
        result = {name: [row.get(name) for row in out] for name in names}
        return result | {alias: result[stored] for alias, stored in self.job.aliases.items()}

    def _prepare(self, table: pa.Table, first: int) -> pa.Table:
        def locate(row: int) -> str:
            return f"row {first + row} of the stream"

        started = time.perf_counter()
        notes = Notes()
        prepared = pa.concat_tables(run_shard(table, self.job, self.run, notes, locate))
        self.report.add(notes.counts)
        self.report.skipped += [describe(locate(row), fault) for row, fault in notes.faults.items()]
        self.report.seconds += time.perf_counter() - started
        # The first window speaks for the stream, unless a worker's share is so small that it may be untypical.
        if self.report.rows_in == len(table) and (len(table) == self.window or len(prepared)):
            self.job.review(self.report)
        return prepared
