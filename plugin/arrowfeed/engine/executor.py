"""Where work runs: on this process's threads, in its workers or on Ray, and in any process that shares the store.

Each process first builds the shards that nobody else holds, then waits for the rest. So ranks and unrelated jobs share
work without talking, memory is bounded by a few shards for each core, and a killed run loses only the shards in flight.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from arrowfeed.core.errors import warn_on_this_rank
from arrowfeed.core.parallel import cheap_allocation, map_in_threads, quick_turns, thread_count
from arrowfeed.engine.entry import BuildEntry, Entry, Facts, as_stream, from_stream, write_entry
from arrowfeed.engine.keys import code_key, key_of, table_key
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.store import Store, open_store
from arrowfeed.engine.workers import WORKERS, WorkerError, worker_count
from arrowfeed.io.files import is_url

EXECUTORS = ("auto", "threads", "processes", "ray")

Advance = Callable[[int], None]
"""Says that so many more rows are done. It raises once the run has failed elsewhere."""

# How long the threads are watched before they are compared with processes, and by how much those must then win.
_WATCHED_SECONDS, _MARGIN = 0.25, 0.85
_FEW_WORKERS, _READY_POLL_SECONDS = 3, 0.01


@dataclass(frozen=True)
class Stage:
    """A step whose results are stored, a shard at a time."""

    kind: str
    settings: Mapping[str, Any]
    """All that changes the result, besides the parents and arrowfeed's own code. They are JSON values."""
    runs_own_code: bool = False
    """Whether it calls a user's function, which no setting describes. Then its result is part of its key."""
    start_seconds: float | None = None
    """If each task's `build` can be pickled, about how long a new worker needs before it can start on one."""
    warm_up: Callable[[], Any] = int
    """What a new worker does before it is given a shard, such as loading the tokenizer."""
    holds_the_gil: bool = False
    """Whether it is known to, so that workers help with even a few shards."""

    def name_for(self, *parents: Any) -> str:
        return f"{self.kind}/{key_of(code_key(), self.kind, self.settings, parents)}"


class Task(NamedTuple):
    """One shard of a stage. Both functions may run on any thread."""

    parents: Callable[[], Any]
    """The keys of what the shard is made from."""
    build: Callable[[Facts, Advance], Iterable[pa.Table]]


@dataclass(frozen=True)
class Executor:
    store: Store = field(default_factory=open_store)
    threads: int = field(default_factory=thread_count)
    peers: Peers = field(default_factory=Peers.current)
    kind: str = "auto"
    """One of `EXECUTORS`."""
    # By process, because a forked child may inherit one that is held by threads that it does not have.
    _cores: dict[int, threading.Semaphore] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.kind not in EXECUTORS:
            raise ValueError(f"`executor` is {self.kind!r}, but must be one of {EXECUTORS}.")

    def __reduce__(self) -> tuple[Any, ...]:
        """In another process it works alone, with no more threads than that process may have."""
        return _alone, (self.store.for_a_cluster() if self.is_remote else self.store, self.threads)

    @property
    def is_remote(self) -> bool:
        """On Ray, functions are pickled with all that they hold, and this process reads no more than it must."""
        return self.kind == "ray"

    def gather(self, function: Callable[[Any], Any], items: Sequence[Any], label: str = "") -> list[Any]:
        """Apply the function to each item, for small results that are not stored."""
        if not self.is_remote:
            return list(map_in_threads(function, items, min(len(items), self.threads)))
        with progress_bar(len(items), label, " parts") as progress:
            return self._on_ray(function, items, lambda at: progress.update(1))

    def call(self, function: Callable[[], Any]) -> Any:
        """Call the function where the shards are."""
        return self.gather(lambda _: _compact(function()), [None])[0] if self.is_remote else function()

    def _on_ray(self, function: Callable[[Any], Any], items: Sequence[Any], on_done: Callable[[int], Any]) -> list[Any]:
        from arrowfeed.engine.cluster import map_on_ray

        results, shared = [None] * len(items), None if is_url(self.store.location) else self.store.seen.folder
        for at, results[at] in map_on_ray(function, items, self.peers.raise_if_one_failed, shared):
            on_done(at)
        return results

    def run(self, stage: Stage, rows: Sequence[int], task_of: Callable[[int], Task], label: str = "") -> list[Entry]:
        """Return an entry for each shard. `rows` and `label` are for the progress bar.

        `task_of` runs on this thread, and on Ray in the workers.
        """
        with progress_bar(sum(rows), label, " rows") as progress, cheap_allocation(), WORKERS.kept():
            if self.is_remote:
                build = partial(_stored_by_a_worker, self.store.for_a_cluster(), stage, task_of)
                return self._on_ray(build, range(len(rows)), lambda at: progress.update(rows[at]))
            return _Pass(self, stage, rows, task_of, lambda done: done and progress.update(done)).entries()

    def start_workers(self, shards: int, warm_up: Callable[[], Any]) -> None:
        """Start the workers for so many shards, and do not wait for them. A few share the cores with this process."""
        if self.kind in ("auto", "processes"):
            most = worker_count()
            WORKERS.start(min(shards // self.peers.size - 1, most - (most <= _FEW_WORKERS + 1)), warm_up)

    def run_one(self, stage: Stage, task: Task) -> Entry:
        return self.run(stage, [0], lambda _: task)[0]

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Apply the function to the chunks of one shard. The shards in flight share the threads."""

        def on_a_core(item: Any) -> Any:
            with self._cores.setdefault(os.getpid(), threading.Semaphore(self.threads)):
                return function(item)

        return map_in_threads(on_a_core, items, min(len(items), self.threads))


def progress_bar(total: int | None, label: str, unit: str) -> Any:
    from datasets.utils import are_progress_bars_disabled  # Workers seldom come here, and so need not import it.
    from tqdm.auto import tqdm

    return tqdm(total=total, desc=label, unit=unit, delay=0.5, disable=not label or are_progress_bars_disabled())


def _stored_by_a_worker(store: Store, stage: Stage, task_of: Callable[[int], Task], index: int) -> Entry:
    return store.get(*_named(stage, task_of(index), lambda rows: None))


def _compact(result: Any) -> Any:
    has_columns = isinstance(result, pa.Table) and result.num_columns
    return from_stream(as_stream(result)) if has_columns else result


def _alone(store: Store, threads: int) -> Executor:
    return Executor(store, min(threads, thread_count()), Peers(), "threads")


class _Pass:
    """One stage over its shards. Each is built here or, if one is free and ready, in a worker.

    Workers may have been started ahead of the stage. Otherwise they start as soon as they would finish it sooner, and
    this process goes on building while they do.
    """

    def __init__(
        self,
        executor: Executor,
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
        elif self._can_move and (stage.holds_the_gil or len(rows) > 2 * self._in_flight + len(WORKERS)):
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
        store, (name, build) = self._executor.store, _named(self._stage, task, self._advance)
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
        return self._busy_here == 0 and WORKERS.ready <= _FEW_WORKERS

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


def _named(stage: Stage, task: Task, advance: Advance) -> tuple[str, BuildEntry]:
    if not stage.runs_own_code:
        return stage.name_for(task.parents()), lambda facts: task.build(facts, advance)
    known: Facts = {}
    tables = list(task.build(known, advance))

    def built(facts: Facts) -> list[pa.Table]:
        facts.update(known)
        return tables

    return stage.name_for(task.parents(), list(map(table_key, tables)), known), built
