"""One stage on this machine: which shard is built next, and whether on a thread or in a worker."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from arrowfeed.core.errors import warn_on_this_rank
from arrowfeed.core.parallel import map_in_threads, quick_turns
from arrowfeed.engine.entry import BuildEntry, Entry, Facts, write_entry
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.stage import Advance, Stage, Task, name_and_build
from arrowfeed.engine.store import Store
from arrowfeed.engine.workers import WORKERS, WorkerError, worker_count

FEW_WORKERS = 3
"""Up to this many share the cores with the process that started them."""

# How long the threads are watched before they are compared with processes, and by how much those must then win.
_WATCHED_SECONDS, _MARGIN = 0.25, 0.85
_READY_POLL_SECONDS = 0.01


class Resources(Protocol):
    """What a stage needs of its executor."""

    @property
    def store(self) -> Store: ...
    @property
    def threads(self) -> int: ...
    @property
    def peers(self) -> Peers: ...
    @property
    def kind(self) -> str: ...
    def start_workers(self, shards: int, warm_up: Callable[[], Any]) -> None: ...


class StageRun:
    """One stage over its shards. Each is built here or, if one is free and ready, in a worker.

    Workers may have been started ahead of a stage that holds the GIL. Otherwise they start as soon as they would finish
    it sooner, and this process goes on building while they do.
    """

    def __init__(
        self,
        executor: Resources,
        stage: Stage,
        rows: Sequence[int],
        task_of: Callable[[int], Task],
        on_progress: Callable[[int], Any],
    ) -> None:
        self._executor, self._stage, self._rows, self._task_of = executor, stage, rows, task_of
        self._on_progress, self._abandoned, self._lock = on_progress, threading.Event(), threading.Condition()
        # While one shard is written on one thread, the next keeps the other cores busy.
        self._in_flight = min(executor.threads, max(2, executor.threads // 2))
        self._can_move = stage.start_seconds is not None and not stage.runs_own_code and executor.kind != "threads"
        self._workers = 0
        if self._can_move and executor.kind == "processes":
            self._workers = worker_count()
        elif self._can_move and stage.holds_the_gil:  # Other work may well be quicker on threads.
            self._workers = len(WORKERS)
        self._waiting = dict.fromkeys(executor.peers.rotated(len(rows)))
        self._retrying = threading.Lock()
        self._at_once, self._busy_here, self._busy_workers = 1, 0, 0
        self._clocks: list[tuple[float, float]] = []

    def entries(self) -> list[Entry]:
        found: dict[int, Entry | None] = {}
        if self._can_move and not self._workers and 2 < self._in_flight < len(self._waiting):
            # Many shards that take turns with the GIL would all end late, and so would the watching.
            found |= self._until_moved(list(self._waiting)[:4], 2)
        while self._waiting:
            # With workers, one more shard stands by for whoever is free next.
            found |= self._until_moved(list(self._waiting), self._workers + 2 if self._workers else self._in_flight)
        return [found[at] or self._get(at, self._task_of(at), wait=True) for at in range(len(self._rows))]  # type: ignore[misc]

    def _until_moved(self, shards: list[int], at_once: int) -> dict[int, Entry | None]:
        def get(item: tuple[int, Task]) -> dict[int, Entry | None]:
            if self._workers != workers:
                return {}
            del self._waiting[item[0]]
            return {item[0]: self._get(*item)}

        workers, self._at_once, self._clocks = self._workers, min(at_once, len(shards)), []
        tasks = ((index, self._task_of(index)) for index in shards if self._workers == workers)
        with quick_turns() if workers else nullcontext():
            found = map_in_threads(get, tasks, self._at_once, self._abandoned)
            return {at: entry for own in found for at, entry in own.items()}

    def _get(self, index: int, task: Task, *, wait: bool = False) -> Entry | None:
        self._advance()
        store, (name, build) = self._executor.store, name_and_build(self._stage, task, self._advance)
        write = partial(self._write, task, self._rows[index])
        entry = store.get(name, build, self._advance, write) if wait else store.try_get(name, build, write)
        self._advance(self._rows[index] if entry and not entry.built_here else 0)
        return entry

    def _advance(self, done: int = 0) -> None:
        if self._abandoned.is_set():
            raise CancelledError
        self._executor.peers.raise_if_one_failed()
        with self._lock:
            self._on_progress(done)

    def _write(self, task: Task, rows: int, scratch: Path, build: BuildEntry) -> Facts:
        with self._lock:
            while not (in_worker := self._has_a_free_worker()) and not self._has_room_here():
                self._lock.wait(_READY_POLL_SECONDS)
            self._busy_workers, self._busy_here = self._busy_workers + in_worker, self._busy_here + (not in_worker)
        try:
            return (
                self._write_in_a_worker(task, rows, scratch, build) if in_worker else self._write_here(scratch, build)
            )
        finally:
            with self._lock:
                self._busy_workers, self._busy_here = self._busy_workers - in_worker, self._busy_here - (not in_worker)
                self._lock.notify_all()

    def _has_a_free_worker(self) -> bool:
        usable = self._workers if self._executor.kind == "processes" else min(self._workers, WORKERS.ready)
        return self._busy_workers < usable

    def _has_room_here(self) -> bool:
        if not self._workers:
            return True
        if self._executor.kind == "processes":
            return False
        # Holding the GIL here delays every worker's next shard, which costs more than it gains if they are many.
        return self._busy_here == 0 and WORKERS.ready <= FEW_WORKERS

    def _write_here(self, scratch: Path, build: BuildEntry) -> Facts:
        facts = write_entry(scratch, build)
        with self._lock:
            self._clocks.append((time.perf_counter(), time.process_time()))
            if self._can_move and not self._workers and self._workers_would_win():
                self._executor.start_workers(len(self._waiting), self._stage.warm_up)
                self._workers = len(WORKERS)
        return facts

    def _workers_would_win(self) -> bool:
        """Judge by the time that the shards have taken, without the first, which also loaded the tokenizer."""
        # Shards that run side by side also end together, so whole rounds are compared.
        if (shards := (len(self._clocks) - 1) // self._at_once * self._at_once) == 0:
            return False
        wall, cpu = (last - first for first, last in zip(self._clocks[-1 - shards], self._clocks[-1], strict=True))
        if wall < _WATCHED_SECONDS:
            return False
        left = len(self._waiting) / self._executor.peers.size
        in_workers = (self._stage.start_seconds or 0) + math.ceil(left / worker_count()) * cpu / shards
        return in_workers < _MARGIN * left * wall / shards

    def _write_in_a_worker(self, task: Task, rows: int, scratch: Path, build: BuildEntry) -> Facts:
        try:
            facts = WORKERS.call(partial(write_entry, scratch, partial(_unwatched, task.build)), self._advance)
            self._advance(rows)
            return facts
        except WorkerError as error:
            reason = str(error)
        # A bad row fails here too, with its file and line. One at a time, since every worker may have failed at once.
        with self._retrying:
            self._advance()
            facts = write_entry(scratch, build)
        with self._lock:
            is_first, self._can_move, self._workers = self._can_move, False, 0
        if is_first:
            warn_on_this_rank(f"The preparation goes on in threads, without worker processes: {reason}.")
        return facts


def _unwatched(build: Callable[[Facts, Advance], Iterable[pa.Table]], facts: Facts) -> Iterable[pa.Table]:
    return build(facts, lambda rows: None)
