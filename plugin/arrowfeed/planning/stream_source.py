"""One streamed source, read a window at a time: tokenized, cut and screened."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
from datasets import IterableDataset
from packaging.version import Version

from arrowfeed.core.errors import DataError, warn_on_this_rank
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged
from arrowfeed.core.ranks import reading_own_rows
from arrowfeed.engine.job import Job, Selection
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import CONTAMINATED, CUT_TOTALS, UNREADABLE, Removal, Report, SourceReport
from arrowfeed.engine.steps import select, tokenize
from arrowfeed.engine.streams import Batch, table_of_batch, window_rows
from arrowfeed.engine.tracing import Tracing
from arrowfeed.engine.window import Shard, Window
from arrowfeed.io.compat import can_seek
from arrowfeed.io.provenance import Origin, RowOrigins
from arrowfeed.io.reader import LINES_SKIPPED_IN
from arrowfeed.planning.compat import BatchReader, undivided
from arrowfeed.planning.earlier_weights import weighted_in_table
from arrowfeed.planning.look_ahead import BATCH_ROWS, MarkedBatch
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.screening import Screen, task_columns
from arrowfeed.planning.stream_ahead import Ahead, made_ahead
from arrowfeed.planning.stream_places import taken_from
from arrowfeed.planning.stream_rows import undecoded
from arrowfeed.planning.stream_safety import ahead_for
from arrowfeed.rows.held_out import Split
from arrowfeed.rows.identity import task_hashes, with_added
from arrowfeed.schema.columns.unread import account_for_columns

NOT_EVALUATED = "held out, but beyond the rows that the evaluation set is taken from"

# A stream may start with rows that are all dropped. After this many, it is taken to have no others.
_BARREN_ROWS = 100_000
# In 4.7, a batch that spans shards leaves a state that loses rows. This is the first release that is known to be right.
_HAS_EXACT_STATES = Version(datasets.__version__).release >= (5, 2)


class Cursor(NamedTuple):
    """Where a window of a source begins, as JSON values."""

    owner: int
    repeat: int = 0
    row: int = 0
    state: Any = None
    """The stream's own `state_dict`, if it can seek."""
    drawn: float = 0.0
    """What the earlier windows count towards the source's share."""


@dataclass(frozen=True)
class WindowExamples:
    """Some examples of one window of a source."""

    start: Cursor
    selection: Selection
    objects: dict[str, dict[int, Any]]
    """The values that Arrow cannot hold, by column and by the `id` that stands in for them."""
    select_again: Callable[[np.ndarray, Notes], Selection] | None
    """Counts what is cut from some of the input rows. It is None if nothing is."""
    places: np.ndarray
    """Where each example lies on the mixture's scale."""

    def take(self, flags: np.ndarray) -> "WindowExamples":
        return replace(self, selection=self.selection.take(np.flatnonzero(flags)), places=self.places[flags])

    def cuts(self) -> dict[str, int]:
        notes = Notes()
        if self.select_again is not None:
            self.select_again(np.unique(self.selection.rows), notes)
        return {name: notes.counts["totals"].get(name, 0) for name in CUT_TOTALS}


@dataclass(frozen=True)
class _Rows:
    """Input rows, with the job that reads them."""

    table: pa.Table
    stand_ins: list[str]
    job: Job
    numbers: range
    places: RowOrigins


class _ReadWindow(NamedTuple):
    start: Cursor
    rows: _Rows
    objects: dict[str, list[Any]]
    """The columns that Arrow cannot hold."""


class _MadeWindow(NamedTuple):
    """It has not been counted yet."""

    rows: _Rows
    examples: WindowExamples
    notes: Notes
    marks: pa.Table | None


class StreamSource:
    def __init__(self, part: SourceJob, screen: Screen, report: Report, *, is_alone: bool = True) -> None:
        """`report` is that of all sources together."""
        # The source is pickled for loader workers, and a process group cannot be.
        self.part = replace(part, run=replace(part.run, executor=replace(part.run.executor, peers=Peers())))
        self.split: Split | None = None
        self.evaluated = 0
        """How many of its held-out rows are in the evaluation set."""
        self._screen, self._report, self._size = screen, report, window_rows(part.head, part.job)
        self._ahead = ahead_for(part)
        self._warned: set[str] | None = None
        self._tracing, earlier = part.tracing(is_alone=is_alone) if part.job.has_trace else (Tracing(), [])
        self.origins = [*part.origins, *earlier]
        self._unknown = next(iter(part.origins), Origin(""))
        self.start_counting()

    def start_counting(self) -> None:
        self.counts = SourceReport(share_asked=self.part.source.share, held_out=self.evaluated)
        self._own = Report(name=self.part.run.name, streamed=True, row_capacity=self.part.job.row_capacity)
        self._evaluated_to_come = self.evaluated
        self._unreadable: set[str] = set()

    def is_whole(self, stream: IterableDataset) -> bool:
        """Return whether the stream is all of this source, and not some of its shards."""
        return stream.num_shards >= self.part.inputs.num_shards

    def windows(self, stream: IterableDataset, start: Cursor) -> Iterator[WindowExamples]:
        """Yield the windows of one pass, whose examples have no places yet. Only the first pass is counted."""
        is_counted = start.repeat == 0
        for rows, examples, notes, marks in made_ahead(self._made, self._read(stream, start), self._ahead):
            if is_counted:
                self._count_unreadable()
                self._count(rows, notes)
            if marks is not None:
                kept = self._screened(rows, examples.selection, marks, counts=is_counted)
                examples = replace(examples, selection=kept)
            yield examples
        self._count_unreadable()

    def _read(self, stream: IterableDataset, start: Cursor) -> Iterator[_ReadWindow]:
        """This and `_made` may run ahead of the training, so they neither count nor warn."""
        reader, seeks = BatchReader(stream, start.state, self.part.head.schema), _HAS_EXACT_STATES and can_seek(stream)
        batches = reader.batches(self._size)
        if self.is_whole(stream) and self._ahead is not Ahead.ALL:
            batches = undivided(batches)
        for batch in islice(batches, 0 if start.state else start.row // self._size, None):
            after = start._replace(row=start.row + self._size, state=reader.state_dict() if seeks else None)
            rows = self._rows_of(batch, range(start.row, after.row))
            yield _ReadWindow(start, rows, {name: batch[name] for name in rows.stand_ins})
            start = after

    def _made(self, window: _ReadWindow) -> _MadeWindow:
        rows, table, objects, notes = window.rows, window.rows.table, {}, Notes()
        for name, values in window.objects.items():
            objects[name] = {id(value): value for value in values}
            table = table.set_column(table.column_names.index(name), name, [list(map(id, values))])
        select_from = self._tokenized(replace(rows, table=table), notes)
        selection = select_from(np.arange(len(table)), notes)
        is_cut = any(notes.counts["totals"].get(name) for name in CUT_TOTALS)
        examples = WindowExamples(window.start, selection, objects, select_from if is_cut else None, np.empty(0))
        marks = self._screen.marks(rows.table, rows.job) if self._screen.is_needed else None
        return _MadeWindow(rows, examples, notes, marks)

    def first_examples(self) -> Selection:
        """Return the examples of the first rows, which show the source's columns. They are not counted."""
        nowhere = np.zeros(len(self.part.head), np.uint32)
        rows = _Rows(self.part.head, [], self.part.job, range(len(nowhere)), RowOrigins(nowhere, nowhere))
        return self._tokenized(rows, Notes())(np.arange(len(rows.table)), Notes())

    def marked_batches(self) -> Iterator[MarkedBatch]:
        """Read the source from its start, to decide which rows are held out."""
        given, read, size = self.part.source.dataset, self.part.inputs, min(BATCH_ROWS, self._size)
        # The job may read other values than the user gave: formatted rows, or the images that were found.
        for_the_job = None if read is given else read.with_format(None).iter(size)
        for first, batch in zip(count(0, size), undecoded(given).iter(size)):
            rows = self._rows_of(batch if for_the_job is None else next(for_the_job), range(first, first + size))
            marks = self._screen.marks(rows.table, rows.job, notes := Notes())
            usable = notes.usable(len(rows.table))
            if self._screen.benchmarks:
                usable &= marks["question"].to_numpy() < 0
            yield batch, _openings(rows, marks), usable

    def refuse_as_empty(self, unit: str) -> None:
        self.part.job.review(self._own)
        raise DataError(f"The source {self.part.source.alias!r} gives no {unit.replace('_', ' ')}. Remove it.")

    def _rows_of(self, batch: Batch, numbers: range) -> _Rows:
        """Give the batch all the columns of the first rows. If it has further ones, find its shape again."""
        places = taken_from(batch, self._unknown)
        part, nulls = self.part, [None] * len(places.lines)
        table, stand_ins = table_of_batch(dict.fromkeys(part.head.column_names, nulls) | batch)
        if unusable := self._tracing.columns_in(stand_ins):
            raise DataError(
                f"The stream's column {unusable[0]!r} holds Python objects, which cannot be a weight or be kept. "
                "Give it numbers, text or lists."
            )
        job: Any = part.job
        if part.detect is not None and table.num_columns > part.head.num_columns:
            job = copy.copy(job)
            vars(job)["shape"] = part.detect(table)
            if not part.job.shape.names.items() <= job.shape.names.items():
                raise DataError(
                    f"From row {numbers[0]} on, the stream has rows with examples in {list(job.shape.columns)}, where "
                    f"its first rows have them in {list(part.job.shape.columns)}. Give all rows one shape, or set "
                    "dataset_columns."
                )
        return _Rows(table, stand_ins, job, numbers, places)

    def _tokenized(self, rows: _Rows, notes: Notes) -> Callable[[np.ndarray, Notes], Selection]:
        """Return a function that drops and cuts the examples of some of these rows."""

        def locate(row: int) -> str:
            return self.part.locate(rows.numbers[row])

        def select_from(at: np.ndarray, notes: Notes) -> Selection:
            def source() -> pa.Table:
                return rows.table if len(at) == len(rows.table) else rows.table.take(at)

            tracer = partial(self._tracing.trace, source, rows.places.take(at)) if rows.job.has_trace else None
            return select(Window([tokens], np.zeros_like(at), at, source, tracer), rows.job, notes, locate)

        tokens = Shard(tokenize(rows.table, rows.job, self.part.run, notes, locate))
        return select_from

    def _count_unreadable(self) -> None:
        """Count the lines that have been skipped in the stream's files since the last call."""
        files = self.part.inputs.info.download_checksums or ()
        lines = [line for file in files for line in LINES_SKIPPED_IN.get(file, ()) if line not in self._unreadable]
        if lines:
            self._unreadable.update(lines)
            for report in (self._own, self._report):
                report.skipped += lines
                report.add({"dropped": {UNREADABLE: len(lines)}})

    @reading_own_rows()
    def _count(self, rows: _Rows, notes: Notes) -> None:
        """The first window speaks for the stream. After it, only what is noticed for the first time is warned of."""
        if rows.job.unread:
            account_for_columns(rows.table, rows.job.shape, notes, is_trained=self._report.name == "train")
        skipped = [fault.describe(self.part.locate(rows.numbers[row])) for row, fault in notes.bad_rows().items()]
        window, own = Report(name=self._own.name, skipped=skipped), self._own
        window.add(notes.counts)
        if self.part.source.loss_weight != 1:
            window.weighted = len(rows.table)
        elif rows.job.has_trace:
            window.weighted = max(window.weighted, weighted_in_table(rows.table))
        vars(window).update(dict.fromkeys(CUT_TOTALS, 0))  # Cuts are counted later, on the rows that are drawn.
        self._report.add_source(window)
        own.add(notes.counts)
        own.skipped += skipped
        self.counts.rows_in += len(rows.table)
        if own.tokens_trained == 0 and own.rows_in >= _BARREN_ROWS:
            self.part.job.review(own)
        elif self._warned is None:
            try:
                self.part.job.review(own)
            except DataError as nothing_yet:
                warn_on_this_rank(f"So far: {nothing_yet}")
        else:
            for label in own.noticed.keys() - self._warned:
                warn_on_this_rank(own.warning_of(label))
        self._warned = {*(self._warned or ()), *own.noticed}

    def _screened(self, rows: _Rows, selection: Selection, marks: pa.Table, *, counts: bool) -> Selection:
        """Take out the rows that contain a test question, and those that are held out."""
        notes = Notes()
        if benchmarks := self._screen.benchmarks:
            questions = marks["question"].to_numpy()
            selection = selection.take(np.flatnonzero(questions[selection.rows] < 0))
            for row in np.flatnonzero(questions >= 0).tolist() if counts else ():
                place, matched = self.part.locate(rows.numbers[row]), benchmarks.locate(questions[row])
                self._report.removed.append(Removal(self.part.source.alias, place, CONTAMINATED, matched))  # type: ignore[attr-defined]
                self.counts.contaminated += 1
                notes.dropped(CONTAMINATED, 1)
        if self.split is not None:
            is_held = self.split.holds_out(_openings(rows, marks))[selection.rows]
            held = len(np.unique(selection.rows[is_held])) if counts else 0
            selection = selection.take(np.flatnonzero(~is_held))
            notes.dropped(NOT_EVALUATED, max(0, held - self._evaluated_to_come))
            self._evaluated_to_come = max(0, self._evaluated_to_come - held)
        self._report.add(notes.counts)
        return selection


def _openings(rows: _Rows, marks: pa.Table) -> Ragged:
    """They equal those that the rows have when stored. A stand-in only numbers its row, so it does not count."""
    names = [name for name in task_columns(rows.job, rows.table.column_names) if name not in rows.stand_ins]
    hashes = task_hashes({name: rows.table[name] for name in names}, len(rows.table))
    return with_added(Ragged.from_arrow(marks["openings"]), hashes)
