"""A Dataset through a job, shard by shard, into the cache.

A shard's key is the job's identity plus the shard's content. Each process first builds the shards that nobody else
holds, then waits for the rest, so ranks and unrelated jobs share work without talking, whether or not they share
a cache folder. Memory is bounded by a few shards, and a killed run loses only the shards in flight.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.utils import are_progress_bars_disabled
from tqdm.auto import tqdm

from arrowfeed.core.notes import Fault, Notes
from arrowfeed.core.parallel import map_in_threads, thread_count
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.job import Job, Run
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.load import locate_row, skipped_lines
from arrowfeed.engine.mapped import open_dataset
from arrowfeed.engine.report import Report
from arrowfeed.engine.shard import describe, run_shard
from arrowfeed.engine.store import Build, Cache, Entry, Facts
from arrowfeed.io.dataset_rows import DatasetRows, cut
from arrowfeed.rows.packing import TRL_BATCH_ROWS

SHARD_BYTES = 16 * 2**20
"""Of input. A shard is also the window within which rows are packed."""

_FEW_SHARDS, _MOST_SHARDS = 16, 16_384
# While one shard is packed and written on one thread, the next keeps the other cores busy.
_SHARDS_IN_FLIGHT = 2


def prepare(rows: DatasetRows, job: Job, run: Run) -> tuple[Dataset, Report]:
    """The prepared rows, memory-mapped from the cache, and the report."""
    started = time.perf_counter()
    report = Report(name=run.name, row_capacity=job.row_capacity)
    report.list_unreadable(skipped_lines(rows.dataset))
    multiple = TRL_BATCH_ROWS if job.row_capacity else job.rows_together
    # Any window can be packed, but a job that works on batches gives other rows if a batch is split.
    shards = cut(rows.sizes, _shard_bytes(int(rows.sizes.sum())), multiple, strict=not job.row_capacity)
    entries = _Builder(rows, shards, job, run).entries()
    for (start, _), entry in zip(shards, entries, strict=True):
        report.add(entry.facts["counts"])
        report.skipped += [describe(_locate(rows, start, row), Fault(**fault)) for row, fault in entry.facts["faults"]]
    dataset = open_dataset(entries, rows.dataset.features, job.aliases)
    report.shards, report.shards_built = len(entries), sum(entry.built_here for entry in entries)
    report.seconds = time.perf_counter() - started
    job.review(report)
    return dataset, report


def _shard_bytes(total: int) -> int:
    # Finer shards let a small input's stages overlap and reuse memory: touching new pages costs as much as tokenizing.
    if total < _FEW_SHARDS * SHARD_BYTES:
        return SHARD_BYTES // 2
    return max(SHARD_BYTES, total // _MOST_SHARDS)  # Each shard takes one of a process's 65,530 memory maps.


def prepare_sample(table: pa.Table, job: Job, run: Run) -> tuple[list[dict[str, Any]], Report, np.ndarray]:
    """A few rows as Python values, their report, and which were usable. Cached, so a warm start loads no engine."""

    def build(facts: Facts) -> Iterator[pa.Table]:
        notes = Notes()
        # A row that stops the run is left for the run itself, which can say where it came from.
        yield from run_shard(table, job, run, notes, locate=None)
        facts.update(counts=notes.counts, usable=notes.usable(len(table)).tolist())

    cache, key = Cache("sample", run.cache_dir), key_of(job.kind, job.identity(), table_key(table))
    entry = _keyed_by_result(cache, key, build) if job.runs_own_code else cache.get(key, build)
    report = Report(name="sample")
    report.add(entry.facts["counts"])
    rows = [row | {alias: row[name] for alias, name in job.aliases.items()} for row in rows_from_table(entry.read())]
    return rows, report, np.array(entry.facts["usable"])


def _keyed_by_result(cache: Cache, key: str, build: Build) -> Entry:
    """Always builds. The entry is reused only if it holds what was built."""
    facts: Facts = {}
    tables = list(build(facts))

    def built(stored: Facts) -> list[pa.Table]:
        stored.update(facts)
        return tables

    return cache.get(key_of(key, list(map(table_key, tables)), facts), built)


class _Builder:
    def __init__(self, rows: DatasetRows, shards: list[tuple[int, int]], job: Job, run: Run) -> None:
        self._rows, self._shards, self._job, self._run = rows, shards, job, run
        self._cache = Cache(job.kind, run.cache_dir)
        self._identity = key_of(job.identity(), run.on_bad_row)
        self._abandoned = threading.Event()
        self._progress_lock = threading.Lock()
        hidden = not run.progress or are_progress_bars_disabled()
        self._progress = tqdm(total=len(rows), desc=f"Preparing {run.name}", unit=" rows", delay=0.5, disable=hidden)

    def entries(self) -> list[Entry]:
        order = self._run.peers.rotated(len(self._shards))
        threads = min(_SHARDS_IN_FLIGHT, len(order), self._run.threads or thread_count())
        # Reading stays on this thread, because it may call the user's formatting function.
        tables = ((index, self._read(index)) for index in order)
        attempts = map_in_threads(self._attempt, tables, threads, stop=self._abandoned)
        with self._progress:
            outcomes = dict(zip(order, attempts, strict=True))
            return [self._wait_for(index, outcomes[index]) for index in range(len(order))]

    def _read(self, index: int) -> pa.Table:
        return self._rows.read(*self._shards[index])

    def _key(self, table: pa.Table) -> str:
        return key_of(self._identity, table_key(table))

    def _attempt(self, shard: tuple[int, pa.Table]) -> Entry | str:
        """The shard's entry, or its key if another process is building it."""
        index, table = shard
        self._stop_if_failed()
        key, build = self._key(table), partial(self._build, index, lambda: table)
        if self._job.runs_own_code:
            return _keyed_by_result(self._cache, key, build)
        entry = self._cache.try_get(key, build)
        return key if entry is None else self._counted(entry, index)

    def _wait_for(self, index: int, outcome: Entry | str) -> Entry:
        if isinstance(outcome, Entry):
            return outcome
        build = partial(self._build, index, partial(self._read_again, index, outcome))
        return self._counted(self._cache.get(outcome, build, on_wait=self._stop_if_failed), index)

    def _read_again(self, index: int, key: str) -> pa.Table:
        table = self._read(index)
        if self._key(table) != key:
            raise RuntimeError("The rows changed during preparation. A formatting function must be deterministic.")
        return table

    def _build(self, index: int, read: Callable[[], pa.Table], facts: Facts) -> Iterator[pa.Table]:
        notes = Notes()
        locate = partial(_locate, self._rows, self._shards[index][0])
        yield from run_shard(read(), self._job, self._run, notes, locate, self._advance)
        facts.update(counts=notes.counts, faults=[(row, asdict(fault)) for row, fault in notes.faults.items()])

    def _counted(self, entry: Entry, index: int) -> Entry:
        start, stop = self._shards[index]
        self._advance(0 if entry.built_here else stop - start)
        return entry

    def _advance(self, rows: int) -> None:
        self._stop_if_failed()
        with self._progress_lock:
            self._progress.update(rows)

    def _stop_if_failed(self) -> None:
        if self._abandoned.is_set():
            raise CancelledError
        self._run.peers.raise_if_one_failed()


def _locate(rows: DatasetRows, start: int, row: int) -> str:
    return locate_row(rows.dataset, rows.dataset_row(start + row))
