"""An IterableDataset through a job, lazily, a window at a time.

The work is a batched `map`, so the stream keeps its sharding between workers, its epochs and its `state_dict`.
"""

import copy
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import DataError, warn_on_this_rank
from arrowfeed.core.names import PART_COLUMNS
from arrowfeed.core.notes import Locate, Notes
from arrowfeed.core.ranks import reading_own_rows
from arrowfeed.core.tables import table_from_rows, values_of
from arrowfeed.engine.job import CHUNK_BYTES, Job, Run, Selection
from arrowfeed.engine.keys import table_key
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import Lineage, Report
from arrowfeed.engine.steps import arrange, select, tokenize, whole_window
from arrowfeed.io.dataset_rows import DatasetRows, cut, row_sizes
from arrowfeed.rows.packing import TRL_BATCH_ROWS
from arrowfeed.schema.columns.unread import account_for_columns

Batch = dict[str, list[Any]]

PACKING_WINDOW_ROWS = 4 * TRL_BATCH_ROWS
"""Larger windows fill rows better, but delay the first batch."""
HEAD_ROWS = 16
WINDOW_BYTES = 32 * 2**20
"""Of input. A window has fewer rows where the stream's first rows are long."""

Detect = Callable[[pa.Table], Any]
"""Finds the shape for a job that has one."""

# A stream may start with rows that are all dropped. After this many, it is taken to have no others.
_BARREN_ROWS = 100_000


def prepare_stream(
    stream: IterableDataset, head: pa.Table, job: Job, run: Run, detect: Detect | None = None
) -> tuple[IterableDataset, Report]:
    """`head` holds the stream's first rows. `detect` is asked again about rows that bring other columns."""
    step, window = StreamStep.of(head, job, run, detect), window_rows(head, job)
    step.report.lineage = Lineage(table_key(head), job.token_settings() | job.row_settings())
    options = {"batched": True, "batch_size": window, "with_indices": True, "remove_columns": head.column_names}
    return stream.with_format(None).map(step, **options), step.report


def head_of(dataset: Dataset | IterableDataset, name: str) -> pa.Table:
    if isinstance(dataset, Dataset):
        head = DatasetRows(dataset).read(0, min(len(dataset), HEAD_ROWS))
    else:
        rows = list(islice(dataset.with_format(None), HEAD_ROWS))
        head, _ = table_of_batch({name: [row.get(name) for row in rows] for name in dict.fromkeys(chain(*rows))})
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
            columns[name] = table_from_rows([{name: value} for value in values])[name]
        except DataError:
            if name in PART_COLUMNS:
                raise
            columns[name] = pa.array(range(len(values)), pa.int64())
            stand_ins.append(name)
    return pa.table(columns), stand_ins


class _LazyColumn:
    """Becomes Python values a block at a time, since a list of ids takes ten times the room of their buffer."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._column, self._start = column, 0
        self._ends = [stop for _, stop in cut(row_sizes(pa.table([column], ["values"])), CHUNK_BYTES)]
        self._values: list[Any] = []

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, row: int) -> Any:
        if not 0 <= row - self._start < len(self._values):
            self._start, self._values = row, values_of(self._column[row : self._ends[bisect_right(self._ends, row)]])
        return self._values[row - self._start]


@dataclass(frozen=True)
class StreamStep:
    columns: list[str]
    job: Job
    run: Run
    report: Report
    detect: Detect | None
    warned: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, head: pa.Table, job: Job, run: Run, detect: Detect | None) -> "StreamStep":
        report = Report(name=run.name, streamed=True, row_capacity=job.row_capacity)
        # The step is pickled for workers, and a process group cannot be.
        return cls(head.column_names, job, replace(run, executor=replace(run.executor, peers=Peers())), report, detect)

    def table_of(self, batch: Batch) -> tuple[pa.Table, list[str]]:
        """As `table_of_batch`, with all the columns of the first rows."""
        return table_of_batch({name: [None] * len(next(iter(batch.values()))) for name in self.columns} | batch)

    def __call__(self, batch: Batch, numbers: list[int]) -> dict[str, Any]:
        started, (table, stand_ins) = time.perf_counter(), self.table_of(batch)
        selection = self.select(table, numbers[0], in_stream)
        prepared = pa.concat_tables(arrange(selection, self.job, notes := Notes()))
        self.report.add(notes.counts)
        self.report.seconds += time.perf_counter() - started
        self.review(len(table))
        result: dict[str, Any] = {name: _LazyColumn(prepared[name]) for name in prepared.column_names}
        # `map` was told to remove only the columns of the first rows, and wants a value for any that come later.
        result |= {name: [None] * len(prepared) for name in batch if name not in (*self.columns, *result)}
        for name in set(stand_ins) & set(prepared.column_names):
            result[name] = [batch[name][row] for row in prepared[name].to_pylist()]
        return result | {alias: result[stored] for alias, stored in self.job.aliases.items()}

    def select(self, table: pa.Table, first: int, locate_in_stream: Locate) -> Selection:
        """`first` is the number of the table's first row in the stream."""

        def locate(row: int) -> str:
            return locate_in_stream(first + row)

        job, notes = self.job_for(table, first), Notes()
        window = whole_window(tokenize(table, job, self.run, notes, locate), len(table), table)
        selection = select(window, job, notes, locate)
        if job.unread:
            account_for_columns(table, job.shape, notes, is_trained=self.run.name == "train")
        self.report.add(notes.counts)
        self.report.skipped += [fault.describe(locate(row)) for row, fault in notes.bad_rows().items()]
        return selection

    def job_for(self, table: pa.Table, first: int) -> Job:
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

    @reading_own_rows()
    def review(self, rows: int) -> None:
        """Call it after each window of so many rows. The first one speaks for the stream.

        After that, only what is noticed for the first time is warned of.
        """
        if self.report.tokens_trained == 0 and self.report.rows_in >= _BARREN_ROWS:
            self.job.review(self.report)
        elif self.report.rows_in == rows:
            try:
                self.job.review(self.report)
            except DataError as nothing_yet:
                warn_on_this_rank(f"So far: {nothing_yet}")
        else:
            for label in (label for label in self.report.noticed if label not in self.warned):
                warn_on_this_rank(self.report.warning_of(label))
        self.warned.update(self.report.noticed)
