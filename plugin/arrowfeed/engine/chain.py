"""The chain: input rows to stored tokens, and those to stored training rows.

A shard of tokens is keyed by its input and by how that is tokenized. A shard of rows is made from a window on the
tokens, and is keyed by their keys and by how they are cut and packed. So another length tokenizes nothing again.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.notes import Fault, Notes
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.entry import TOKENS, Entry, Facts
from arrowfeed.engine.executor import Advance, Stage, Task
from arrowfeed.engine.job import Job, Run, Selection
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.load import open_dataset
from arrowfeed.engine.report import Lineage, Report
from arrowfeed.engine.window import Shard, StoredTokens, Tokens, Window, as_shard, narrowed
from arrowfeed.io.dataset_rows import SLAB_ROWS, Bounds, DatasetRows
from arrowfeed.io.origins import locate_row, skipped_lines
from arrowfeed.rows.best_fit import fill_of
from arrowfeed.rows.packing import TRL_BATCH_ROWS, Pieces

SHARD_BYTES = 16 * 2**20
"""How much input one shard of tokens is made from."""
PACKED_ROWS = 400
"""A window fills at least this many packed rows, so that its last one, which is seldom full, costs little."""

_FULL_ENOUGH, _MOST_EXAMPLES = 0.997, 256_000
_FEW_SHARDS, _MOST_SHARDS = 16, 16_384

Locate = Callable[[int], str]
"""Says where a row of a shard or a window came from."""


def prepare(inputs: DatasetRows, job: Job, run: Run, order: np.ndarray | None = None) -> tuple[Dataset, Report]:
    """The prepared rows, memory-mapped from the store, and the report. `inputs` has the columns that the job reads."""
    started, dataset = time.perf_counter(), inputs.dataset
    report = Report(name=run.name, row_capacity=job.row_capacity)
    tokens = tokenized(inputs, job, run, report, scattered=order is not None)
    others = DatasetRows(dataset, [name for name in dataset.column_names if name not in inputs.columns])
    source = DatasetRows(dataset) if job.keeps_columns and others.columns else inputs

    def rows_of(bounds: Bounds) -> np.ndarray:
        return np.arange(*bounds) if order is None else order[slice(*bounds)]

    def lengths(bounds: Bounds) -> np.ndarray:
        whole = tokens.window(rows_of(bounds)).numbers("input_ids")
        return Pieces.limited(whole[whole > 0], job.row_capacity, job.packing).lengths

    windows = plan_windows(job, partial(source.cut, order=order), source.size, report.tokens_in, lengths)

    def task_of(index: int) -> Task:
        rows = rows_of(windows[index])

        def parents() -> Any:
            return [tokens.key(rows), None if source is inputs else [source.columns, table_key(others.take(rows))]]

        window = partial(tokens.window, rows, partial(source.take, rows))
        return assembling(job, window, parents, lambda row: locate_row(dataset, rows[row]))

    entries = run.executor.run(Stage(job.kind, job.row_settings()), counts(windows), task_of, run.label("Arranging"))
    prepared = open_dataset(entries, dataset.features, job.aliases)
    report.add_shards(entries, tokens.entries)
    # Release 0.1.0 packed each shard of the input alone.
    same = len(source) <= SLAB_ROWS and windows == source.cut(_shard_bytes(source.size), TRL_BATCH_ROWS, order)
    report.lineage = lineage_of(job, tokens.entries, reordered=bool(job.row_capacity) and not same)
    report.seconds = time.perf_counter() - started
    job.review(report)
    return prepared, report


def tokenized(inputs: DatasetRows, job: Job, run: Run, report: Report, *, scattered: bool) -> StoredTokens:
    """`scattered` says that the rows will be read in another order."""
    shards, locate = inputs.cut(_shard_bytes(inputs.size), TRL_BATCH_ROWS), partial(locate_row, inputs.dataset)

    def task_of(index: int) -> Task:
        table, start = inputs.read(*shards[index]), shards[index][0]
        return tokenizing(job, run, lambda: table, lambda row: locate(start + row))

    entries = run.executor.run(token_stage(job, run), counts(shards), task_of, run.label("Tokenizing"))
    report.list_unreadable(skipped_lines(inputs.dataset))
    for (start, _), entry in zip(shards, entries, strict=True):
        report.add(entry.facts["counts"])
        report.skipped += [Fault(**fault).describe(locate(start + row)) for row, fault in entry.facts["faults"]]
    return StoredTokens(entries, shards, keeps_open=scattered)


def token_stage(job: Job, run: Run, kind: str = TOKENS) -> Stage:
    return Stage(kind, {"job": job.kind, "on_bad_row": run.on_bad_row, **job.token_settings()}, job.runs_own_code)


def lineage_of(job: Job, tokens: Sequence[Entry], *, reordered: bool = False) -> Lineage:
    return Lineage(
        key_of([entry.facts["input"] for entry in tokens]), job.token_settings() | job.row_settings(), reordered
    )


def tokenizing(job: Job, run: Run, read: Callable[[], pa.Table], locate: Locate | None) -> Task:
    """Without `locate`, every bad row is skipped."""
    content = cache(lambda: table_key(read()))

    def build(facts: Facts, advance: Advance) -> list[pa.Table]:
        tokens = tokenize(read(), job, run, notes := Notes(), locate, advance)
        faults = [(row, asdict(fault)) for row, fault in notes.faults.items()]
        facts.update(input=content(), counts=notes.counts, faults=faults)
        return [tokens]

    return Task(content, build)


def assembling(job: Job, window: Callable[[], Window], parents: Callable[[], Any], locate: Locate | None) -> Task:
    def build(facts: Facts, advance: Advance) -> Iterator[pa.Table]:
        opened, notes = window(), Notes()
        for table in assemble(opened, job, notes, locate):
            advance(0)
            yield table
        advance(opened.input_rows)
        facts.update(counts=notes.counts)

    return Task(parents, build)


def tokenize(
    table: pa.Table, job: Job, run: Run, notes: Notes, locate: Locate | None, advance: Advance = lambda rows: None
) -> pa.Table:
    """A shard of tokens. Afterwards `notes` holds the counts, and the faults of the rows that were skipped."""

    def convert(bounds: Bounds) -> tuple[Tokens, Notes]:
        chunk = table.slice(bounds[0], bounds[1] - bounds[0])
        rows, tokens = job.tokenize(chunk, own := Notes())
        return narrowed(rows + bounds[0], tokens, own.usable(len(chunk))[rows]), own

    chunks, converted = job.chunks(table), []
    for (start, stop), (tokens, own) in zip(chunks, run.executor.map(convert, chunks), strict=True):
        notes.add_counts(own.counts)
        for row, fault in sorted(own.faults.items()):
            if locate is not None and (run.on_bad_row == "error" or not fault.skippable):
                raise fault.error(locate(start + row))
            notes.faults[start + row] = fault
        converted.append(tokens)
        advance(stop - start)
    notes.count("totals", "rows_in", len(table))
    notes.dropped("bad row", len(notes.faults))
    return as_shard(converted)


def assemble(window: Window, job: Job, notes: Notes, locate: Locate | None) -> Iterator[pa.Table]:
    return arrange(select(window, job, notes, locate), job, notes)


def select(window: Window, job: Job, notes: Notes, locate: Locate | None) -> Selection:
    selection = job.select(window, own := Notes())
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
    """A window on all of one shard. `rows` is the number of input rows that the shard was made from."""
    return Window([Shard(tokens)], np.zeros(rows, np.int64), np.arange(rows), lambda: source)


def prepare_sample(table: pa.Table, job: Any, run: Run) -> tuple[list[dict[str, Any]], Report, np.ndarray]:
    """A few rows as Python values, their report, and which were usable. Cached, so a warm start loads no engine."""
    # A row that stops the run is left for the run itself, which can say where it came from.
    task = tokenizing(job, run, lambda: table.select(list(dict.fromkeys(job.inputs))), locate=None)
    [entry] = run.executor.run(token_stage(job, run, "sample"), [len(table)], lambda index: task)
    tables = list(assemble(whole_window(entry.read(), len(table), table), job, notes := Notes(), locate=None))
    report = Report(name="sample")
    report.add(entry.facts["counts"])
    report.add(notes.counts)
    aliased = [
        row | {alias: row[name] for alias, name in job.aliases.items()}
        for row in rows_from_table(pa.concat_tables(tables))
    ]
    return aliased, report, ~np.isin(np.arange(len(table)), [row for row, _ in entry.facts["faults"]])


def counts(bounds: Sequence[Bounds]) -> list[int]:
    return [stop - start for start, stop in bounds]


def _shard_bytes(total: int) -> int:
    # Finer shards let a small input's work overlap and reuse memory: touching new pages costs as much as tokenizing.
    if total < _FEW_SHARDS * SHARD_BYTES:
        return SHARD_BYTES // 2
    return max(SHARD_BYTES, total // _MOST_SHARDS)  # Each shard takes one of a process's 65,530 memory maps.


def plan_windows(
    job: Job, cut: Callable[..., list[Bounds]], total_bytes: int, tokens: int, lengths: Callable[[Bounds], np.ndarray]
) -> list[Bounds]:
    """Runs of input rows. For packing they are whole batches of TRL's, and grow as needed.

    `cut` is as that of `DatasetRows`, and `lengths` gives those of a run's examples, as they are cut.
    """
    size = _shard_bytes(total_bytes)
    if (capacity := job.row_capacity) is None:
        return cut(size, math.lcm(job.rows_together, TRL_BATCH_ROWS), strict=job.rows_together > 1)
    # Doubling keeps the windows, and so their keys, as they were when rows are added.
    while size * max(1, tokens) < PACKED_ROWS * capacity * total_bytes:
        size *= 2
    windows = cut(size, TRL_BATCH_ROWS, strict=True)

    def fill(*parts: Bounds) -> float:
        return fill_of([lengths(bounds) for bounds in parts], capacity)

    if job.packing in ("wrapped", None) or len(windows) == 1 or fill(windows[0]) >= _FULL_ENOUGH:
        return windows
    # Long examples fit together only if there are many to choose from, and some lengths never do.
    goal = min(_FULL_ENOUGH, fill((0, min(windows[-1][1], _MOST_EXAMPLES))) - 0.0005)
    while len(windows) > 1 and windows[1][1] <= _MOST_EXAMPLES and fill(*windows[:4]) < goal:
        ends = [stop for _, stop in windows]
        windows = list(pairwise([0, *ends[1:-1:2], ends[-1]]))
    return windows
