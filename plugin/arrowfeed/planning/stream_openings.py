"""The openings of a streamed source, as its job reads the rows. They equal those that the rows have when stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged
from arrowfeed.engine.job import Job
from arrowfeed.engine.streams import Batch, StreamStep, window_rows
from arrowfeed.planning.look_ahead import BATCH_ROWS, MarkedBatch
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.screening import Screen, task_columns
from arrowfeed.planning.stream_rows import undecoded
from arrowfeed.rows.held_out import Split
from arrowfeed.rows.identity import task_hashes, with_added


@dataclass(frozen=True)
class HeldOutRows:
    split: Split
    evaluated: int
    """How many rows of this source are evaluated on."""

    def among(self, table: pa.Table, job: Job) -> np.ndarray:
        return self.split.holds_out(_openings(table, Screen(holds_out=True).marks(table, job), job))


def marked_batches(part: SourceJob, screen: Screen) -> Iterator[MarkedBatch]:
    """Read the source from its start."""
    step = StreamStep.of(part.head, part.job, part.run, part.detect)
    rows = min(BATCH_ROWS, window_rows(part.head, part.job))
    for first, (given, read) in zip(count(0, rows), _batches(part, rows)):
        table, notes = step.table_of(read)[0], Notes()
        job = step.job_for(table, first)
        marks = screen.marks(table, job, notes)
        usable = notes.usable(len(table))
        if screen.benchmarks:
            usable &= marks["question"].to_numpy() < 0
        yield given, _openings(table, marks, job), usable


def _openings(table: pa.Table, marks: pa.Table, job: Job) -> Ragged:
    columns = {name: table[name] for name in task_columns(job, table.column_names)}
    return with_added(Ragged.from_arrow(marks["openings"]), task_hashes(columns, len(table)))


def _batches(part: SourceJob, rows: int) -> Iterator[tuple[Batch, Batch]]:
    """Yield each batch as the user gave it, and as the job reads it: formatted, or with its images found."""
    given, read = part.source.dataset, part.inputs
    batches = undecoded(given).iter(rows)
    if read is given:
        return ((batch, batch) for batch in batches)
    return zip(batches, read.with_format(None).iter(rows), strict=True)
