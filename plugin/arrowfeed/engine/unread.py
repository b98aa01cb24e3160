"""The stage that accounts for the columns that a job does not read.

It is apart from the tokens, so that a change to such a column does not have the data tokenized again.
"""

from dataclasses import asdict
from functools import partial
from typing import Any

import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.notes import Notes
from arrowfeed.engine.entry import Facts
from arrowfeed.engine.job import Job, Run
from arrowfeed.engine.report import Report
from arrowfeed.engine.seen import RowKeys
from arrowfeed.engine.stage import Advance, Stage, Task
from arrowfeed.engine.workers import Lazy
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.schema.columns.unread import account_for_columns

_SHARD_BYTES = 64 * 2**20


def account_for_unread(dataset: Dataset, job: Job, run: Run, report: Report, *, is_trained: bool) -> None:
    if not job.unread:
        return
    shape = job.shape
    rows = DatasetRows(dataset, [name for name in dataset.column_names if name in (*shape.columns, *job.unread)])
    shards, keys = rows.cut(_SHARD_BYTES, 1), RowKeys(rows, run.executor.store.seen)

    def task_of(index: int) -> Task:
        read = Lazy(partial(rows.read, *shards[index]))
        return Task(partial(keys.of, range(*shards[index]), read), partial(_build, read, shape, is_trained))

    stage = Stage("unread", {"shape": asdict(shape), "is trained": is_trained})
    for entry in run.executor.run(stage, [stop - start for start, stop in shards], task_of):
        report.add(entry.facts["counts"])


def _build(read: Lazy[pa.Table], shape: Any, is_trained: bool, facts: Facts, advance: Advance) -> list[pa.Table]:
    account_for_columns(read(), shape, notes := Notes(), is_trained=is_trained)
    facts.update(counts=notes.counts)
    return [pa.table({})]
