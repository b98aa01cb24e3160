"""The stored steps that the driver and MLM's builder share: input rows to shards of tokens, and windows on those.

A shard of tokens is keyed by its input and by how that is tokenized.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.notes import Fault, Notes
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.entry import TOKENS, Entry
from arrowfeed.engine.job import Job, Run
from arrowfeed.engine.keys import key_of
from arrowfeed.engine.report import Lineage, Report
from arrowfeed.engine.seen import RowKeys
from arrowfeed.engine.stage import Stage, Task
from arrowfeed.engine.steps import assemble, has_varied_values, tokenizing, warm_up, whole_window
from arrowfeed.engine.window import StoredTokens
from arrowfeed.engine.workers import WORTH_A_WORKER, Lazy
from arrowfeed.io.dataset_rows import Bounds, DatasetRows
from arrowfeed.io.origins import locate_row
from arrowfeed.rows.best_fit import fill_of
from arrowfeed.rows.packing import TRL_BATCH_ROWS

SHARD_BYTES = 16 * 2**20
"""How much input one shard of tokens is made from."""
PACKED_ROWS = 400
"""A window fills at least this many packed rows, so that its last one, which is seldom full, costs little."""
START_SECONDS = 0.8
"""A worker imports its few libraries, and loads the tokenizer's engine."""

_WARM_UP_ROWS = 2
_FULL_ENOUGH, _MOST_EXAMPLES = 0.997, 256_000
_FEW_SHARDS, _MOST_SHARDS = 16, 16_384


@dataclass(frozen=True)
class RowPlaces:
    """Says where each of these rows of a dataset came from."""

    dataset: Dataset
    rows: range | np.ndarray

    def __call__(self, row: int) -> str:
        return locate_row(self.dataset, self.rows[row])

    def __reduce__(self) -> tuple[Any, ...]:
        """A local worker's error is never shown, because the parent builds that shard again."""
        return partial, (str,)


def tokenized(inputs: DatasetRows, job: Job, run: Run, report: Report, *, scattered: bool) -> StoredTokens:
    """Store the tokens of all rows, and count them in the report.

    `scattered` says that the rows will be read in another order.
    """
    shards, locate = _token_shards(inputs, job), partial(locate_row, inputs.dataset)
    keys = RowKeys(inputs, run.executor.store.seen)

    def task_of(index: int) -> Task:
        read, rows = Lazy(partial(inputs.read, *shards[index])), range(*shards[index])
        if not keys.are_remembered:
            read()  # On this thread, because it may run a user's function.
        return tokenizing(job, run, read, RowPlaces(inputs.dataset, rows), partial(keys.of, rows, read))

    first_rows = Lazy(partial(_first_rows, inputs))
    if inputs.table_and_positions() is None and not run.executor.is_remote:
        first_rows()  # For the same reason.
    stage = replace(
        token_stage(job, run),
        start_seconds=START_SECONDS,
        warm_up=partial(warm_up, job, first_rows),
        holds_the_gil=_holds_the_gil(inputs, job),
    )
    entries = run.executor.run(stage, counts(shards), task_of, run.label("Tokenizing"))
    for (start, _), entry in zip(shards, entries, strict=True):
        report.add(entry.facts["counts"])
        faults = [(row, Fault(**fault)) for row, fault in entry.facts["faults"]]
        report.skipped += [fault.describe(locate(start + row)) for row, fault in faults if not fault.is_wanted]
    return StoredTokens(entries, shards, keeps_open=scattered)


def start_workers(inputs: DatasetRows, job: Job, run: Run) -> None:
    """Start workers that `tokenized` is sure to need, so that they load the tokenizer while this process does."""
    if run.executor.is_remote or job.runs_own_code or not _holds_the_gil(inputs, job) or inputs.size < WORTH_A_WORKER:
        return
    shards, store = _token_shards(inputs, job), run.executor.store
    key = RowKeys(inputs, store.seen).of(range(*shards[-1]), partial(inputs.read, *shards[-1]))
    if store.find(token_stage(job, run).name_for(key)) is None:
        run.executor.start_workers(len(shards), partial(warm_up, job, Lazy(partial(_first_rows, inputs))))


def _first_rows(inputs: DatasetRows) -> pa.Table:
    return inputs.read(0, min(len(inputs), _WARM_UP_ROWS))


def _holds_the_gil(inputs: DatasetRows, job: Job) -> bool:
    features = inputs.dataset.features.arrow_schema
    return has_varied_values(field for field in features if field.name in job.inputs)


def _token_shards(inputs: DatasetRows, job: Job) -> list[Bounds]:
    if _holds_the_gil(inputs, job) and inputs.size < _FEW_SHARDS * SHARD_BYTES:
        return inputs.cut(SHARD_BYTES // 6, 1)  # Processes share the work evenly only if it has many pieces.
    return inputs.cut(_shard_bytes(inputs.size), TRL_BATCH_ROWS)


def token_stage(job: Job, run: Run, kind: str = TOKENS) -> Stage:
    settings = {"job": job.kind, "on_bad_row": run.on_bad_row, **job.token_settings()}
    return Stage(kind, settings, job.runs_own_code)


def lineage_of(job: Job, tokens: Sequence[Entry]) -> Lineage:
    return Lineage(key_of([entry.facts["input"] for entry in tokens]), job.token_settings() | job.row_settings())


def prepare_sample(table: pa.Table, job: Any, run: Run) -> tuple[list[dict[str, Any]], Report, np.ndarray]:
    """Return a few prepared rows as Python values, their report, and which of the input rows were usable.

    Their tokens are cached, so a warm start loads no engine.
    """
    # A row that stops the run is left for the run itself, which can say where it came from.
    task = tokenizing(job, run, lambda: table.select(list(dict.fromkeys(job.inputs))), locate=None)
    here = replace(run.executor, kind="threads") if run.executor.is_remote else run.executor
    entry = here.run_one(token_stage(job, run, "sample"), task)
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
    """Divide the input rows into windows. For packing they are whole batches of TRL's, and grow as needed.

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

    if job.packing in ("wrapped", None) or job.sorts_tokens or len(windows) == 1 or fill(windows[0]) >= _FULL_ENOUGH:
        return windows
    # Long examples fit together only if there are many to choose from, and some lengths never do.
    goal = min(_FULL_ENOUGH, fill((0, min(windows[-1][1], _MOST_EXAMPLES))) - 0.0005)
    while len(windows) > 1 and windows[1][1] <= _MOST_EXAMPLES and fill(*windows[:4]) < goal:
        ends = [stop for _, stop in windows]
        windows = list(pairwise([0, *ends[1:-1:2], ends[-1]]))
    return windows
