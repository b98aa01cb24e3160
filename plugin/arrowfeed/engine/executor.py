"""Where work runs: on this process's threads, in its workers or on Ray, and in any process that shares the store.

Each process first builds the shards that nobody else holds, then waits for the rest. So ranks and unrelated jobs share
work without talking, memory is bounded by a few shards for each core, and a killed run loses only the shards in flight.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from arrowfeed.core.parallel import cheap_allocation, map_in_threads, thread_count
from arrowfeed.engine.entry import Entry, as_stream, from_stream
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.stage import Stage, Task, name_and_build
from arrowfeed.engine.stage_run import FEW_WORKERS, StageRun
from arrowfeed.engine.store import Store, open_store
from arrowfeed.engine.workers import WORKERS, worker_count
from arrowfeed.io.files import is_url

EXECUTORS = ("auto", "threads", "processes", "ray")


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
            return StageRun(self, stage, rows, task_of, lambda done: done and progress.update(done)).entries()

    def start_workers(self, shards: int, warm_up: Callable[[], Any]) -> None:
        """Start the workers for so many shards, and do not wait for them."""
        if self.kind not in ("auto", "processes"):
            return
        most = worker_count()
        if most <= FEW_WORKERS + 1:  # This process goes on building, and so needs a core.
            most -= 1
        later_shards = shards // self.peers.size - 1  # The first is built here while they start.
        WORKERS.start(min(later_shards, most), warm_up)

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
    return store.get(*name_and_build(stage, task_of(index), lambda rows: None))


def _compact(result: Any) -> Any:
    has_columns = isinstance(result, pa.Table) and result.num_columns
    return from_stream(as_stream(result)) if has_columns else result


def _alone(store: Store, threads: int) -> Executor:
    return Executor(store, min(threads, thread_count()), Peers(), "threads")
