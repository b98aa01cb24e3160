"""What the chain does to one shard, here or in a worker: input rows to tokens, and a window on tokens to rows."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Locate, Notes
from arrowfeed.core.tables import JSON
from arrowfeed.engine.entry import Facts
from arrowfeed.engine.job import Job, Run, Selection
from arrowfeed.engine.keys import table_key
from arrowfeed.engine.stage import Advance, Task
from arrowfeed.engine.tracing import EmptyCell
from arrowfeed.engine.window import Shard, Tokens, Window, as_shard, narrowed
from arrowfeed.engine.workers import Lazy
from arrowfeed.io.dataset_rows import Bounds

_VARIED_TYPE = re.compile(rf"{re.escape(str(JSON))}|\btool_calls:")

Select = Callable[[Notes], Selection]
"""Drops and cuts the examples of a window, and counts that in the notes."""


def tokenizing(
    job: Job, run: Run, read: Callable[[], pa.Table], locate: Locate | None, key: Callable[[], str] | None = None
) -> Task:
    """Return the task that makes a shard of tokens. Without `locate`, every bad row is skipped.

    `key` is a quicker way to the `table_key` of what is read.
    """
    content = Lazy(key or (lambda: table_key(read())))
    return Task(content, partial(_build_tokens, job, run, read, content, locate))


def _build_tokens(
    job: Job,
    run: Run,
    read: Callable[[], pa.Table],
    content: Lazy[str],
    locate: Locate | None,
    facts: Facts,
    advance: Advance,
) -> list[pa.Table]:
    tokens = tokenize(read(), job, run, notes := Notes(), locate, advance)
    faults = [(row, asdict(fault)) for row, fault in notes.faults.items()]
    facts.update(input=content(), counts=notes.counts, faults=faults)
    return [tokens]


def has_varied_values(fields: Iterable[pa.Field]) -> bool:
    """Return whether these columns have JSON values or tool calls, which are read and rendered in Python."""
    return any(field.name == "tools" or _VARIED_TYPE.search(str(field.type)) for field in fields)


def import_for_chats() -> None:
    """Have a worker import what it will need, before the job is known."""
    for module in ("arrowfeed.chat.renderer", "arrowfeed.schema.shapes", "arrowfeed.tokens.literal", "awkward"):
        import_module(module)


def warm_up(job: Job, read: Callable[[], pa.Table]) -> None:
    """Have a worker load the tokenizer's engine and study the template."""
    job.tokenize(read(), Notes())


def assembling(job: Job, select: Select, rows: int, parents: Callable[[], Any]) -> Task:
    """Return the task that makes training rows of a window on so many input rows."""
    return Task(parents, partial(_build_rows, job, select, rows))


def _build_rows(job: Job, select: Select, rows: int, facts: Facts, advance: Advance) -> Iterator[pa.Table]:
    selected, arranged = Notes(), Notes()
    for table in arrange(select(selected), job, arranged):
        advance(0)
        yield table
    advance(rows)
    facts.update(selected=selected.counts, counts=arranged.counts)


def select_from(window: Callable[[], Window], job: Job, locate: Locate | None, notes: Notes) -> Selection:
    return select(window(), job, notes, locate)


def tokenize(
    table: pa.Table, job: Job, run: Run, notes: Notes, locate: Locate | None, advance: Advance = lambda rows: None
) -> pa.Table:
    """Return a shard of tokens. Afterwards `notes` holds the counts, and the faults of the rows that were skipped."""

    def convert(bounds: Bounds) -> tuple[Tokens, Notes]:
        chunk = table.slice(bounds[0], bounds[1] - bounds[0])
        job.drop_unwanted(chunk, own := Notes())
        rows, tokens = job.tokenize(chunk, own)
        return narrowed(rows + bounds[0], tokens, own.usable(len(chunk))[rows]), own

    chunks, converted = job.chunks(table), []
    for (start, stop), (tokens, own) in zip(chunks, run.executor.map(convert, chunks), strict=True):
        notes.add_counts(own.counts)
        for row, fault in sorted(own.faults.items()):
            if locate is not None and not fault.is_wanted and (run.on_bad_row == "error" or not fault.skippable):
                raise fault.error(locate(start + row))
            notes.faults[start + row] = fault
        converted.append(tokens)
        advance(stop - start)
    notes.count("totals", "rows_in", len(table))
    notes.count_faults()
    return as_shard(converted)


def assemble(window: Window, job: Job, notes: Notes, locate: Locate | None) -> Iterator[pa.Table]:
    return arrange(select(window, job, notes, locate), job, notes)


def select(window: Window, job: Job, notes: Notes, locate: Locate | None) -> Selection:
    try:
        selection = job.select(window, own := Notes())
    except EmptyCell as cell:
        raise cell.fault.error((locate or str)(cell.row)) from None
    if own.faults and locate is not None:
        raise own.faults[min(own.faults)].error(locate(min(own.faults)))
    notes.add_counts(own.counts)
    selection.count(notes)
    return selection


def arrange(selection: Selection, job: Job, notes: Notes) -> Iterator[pa.Table]:
    for table in job.arrange(selection, notes):
        notes.count("totals", "rows_out", len(table))
        yield table


def whole_window(tokens: pa.Table, rows: int, source: pa.Table | None = None) -> Window:
    """Return a window on all of one shard. `rows` is the number of input rows that the shard was made from."""
    return Window([Shard(tokens)], np.zeros(rows, np.int64), np.arange(rows), lambda: source)
