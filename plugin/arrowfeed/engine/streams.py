"""An IterableDataset through a job, lazily, a batch at a time.

The work is a batched `map`, so the stream keeps its sharding between workers, its epochs and its `state_dict`.
"""

import copy
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from datasets import IterableDataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import PARTS
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import rows_from_table, table_from_rows
from arrowfeed.engine.job import Job, Run
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import Report
from arrowfeed.engine.shard import describe, run_shard
from arrowfeed.rows.packing import TRL_BATCH_ROWS

Batch = dict[str, list[Any]]

PACKING_WINDOW_ROWS = 4 * TRL_BATCH_ROWS
"""Larger windows fill rows better, but delay the first batch."""


Detect = Callable[[pa.Table], Any]
"""Finds the shape for a job that has one."""

# A stream may start with rows that are all dropped. After this many, it is taken to have no others.
_BARREN_ROWS = 100_000


def prepare_stream(
    stream: IterableDataset, columns: list[str], job: Job, run: Run, detect: Detect | None = None
) -> tuple[IterableDataset, Report]:
    """`columns` are those of the stream's first rows. `detect` is asked again about rows that bring others."""
    report = Report(name=run.name, streamed=True, row_capacity=job.row_capacity)
    whole_batches = math.ceil(TRL_BATCH_ROWS / job.rows_together) * job.rows_together
    window = PACKING_WINDOW_ROWS if job.row_capacity else whole_batches
    # The step is pickled for workers, and a process group cannot be.
    step = _Step(columns, job, replace(run, peers=Peers()), report, detect)
    options = {"batched": True, "batch_size": window, "with_indices": True, "remove_columns": columns}
    return stream.with_format(None).map(step, **options), report


def table_of_batch(batch: Batch) -> tuple[pa.Table, list[str]]:
    """The table, and the spare columns that Arrow cannot hold, such as images. Those hold row numbers instead."""
    columns, stand_ins = {}, []
    for name, values in batch.items():
        try:
            columns[name] = table_from_rows([{name: value} for value in values])[name]
        except DataError:
            if name in PARTS:
                raise
            columns[name] = pa.array(range(len(values)), pa.int64())
            stand_ins.append(name)
    return pa.table(columns), stand_ins


@dataclass(frozen=True)
class _Step:
    columns: list[str]
    job: Job
    run: Run
    report: Report
    detect: Detect | None

    def __call__(self, batch: Batch, numbers: list[int]) -> Batch:
        table, stand_ins = table_of_batch({name: [None] * len(numbers) for name in self.columns} | batch)
        prepared = self._prepare(table, numbers[0])
        out = rows_from_table(prepared)
        # `map` was told to remove only the columns of the first rows, and wants a value for any that come later.
        names = [*prepared.column_names, *(name for name in batch if name not in self.columns)]
        result = {name: [row.get(name) for row in out] for name in names}
        for name in set(stand_ins) & set(prepared.column_names):
            result[name] = [batch[name][row[name]] for row in out]
        return result | {alias: result[stored] for alias, stored in self.job.aliases.items()}

    def _prepare(self, table: pa.Table, first: int) -> pa.Table:
        def locate(row: int) -> str:
            return f"row {first + row} of the stream"

        started = time.perf_counter()
        notes = Notes()
        prepared = pa.concat_tables(run_shard(table, self._job_for(table, first), self.run, notes, locate))
        self.report.add(notes.counts)
        self.report.skipped += [describe(locate(row), fault) for row, fault in notes.faults.items()]
        self.report.seconds += time.perf_counter() - started
        self._review(is_first=self.report.rows_in == len(table))
        return prepared

    def _job_for(self, table: pa.Table, first: int) -> Job:
        if self.detect is None or table.num_columns == len(self.columns):
            return self.job
        job: Any = copy.copy(self.job)
        before, vars(job)["shape"] = job.shape, self.detect(table)
        if not before.names.items() <= job.shape.names.items():
            raise DataError(
                f"From row {first} on, the stream has rows with examples in {list(job.shape.columns)}, where its "
                f"first rows have them in {list(before.columns)}. Give all rows one shape, or set dataset_columns."
            )
        return job

    def _review(self, *, is_first: bool) -> None:
        """The first window speaks for the stream."""
        if self.report.tokens_trained == 0 and self.report.rows_in >= _BARREN_ROWS:
            self.job.review(self.report)
        elif is_first:
            try:
                self.job.review(self.report)
            except DataError as nothing_yet:
                warnings.warn(f"So far: {nothing_yet}", stacklevel=2)
