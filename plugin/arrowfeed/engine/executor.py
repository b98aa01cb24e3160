"""Where work runs: on this process's threads, and on any other process that shares the store.

Each process first builds the shards that nobody else holds, then waits for the rest. So ranks and unrelated jobs share
work without talking, memory is bounded by a few shards, and a killed run loses only the shards in flight.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
from datasets.utils import are_progress_bars_disabled
from tqdm.auto import tqdm

from arrowfeed.core.parallel import map_in_threads, thread_count
from arrowfeed.engine.entry import Build, Entry, Facts
from arrowfeed.engine.keys import code_key, key_of, table_key
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.store import Store, open_store

Advance = Callable[[int], None]
"""Says that so many more rows are done. It raises once the run has failed elsewhere."""

# While one shard is written on one thread, the next keeps the other cores busy.
_SHARDS_IN_FLIGHT = 2


@dataclass(frozen=True)
class Stage:
    """A step whose results are stored, a shard at a time."""

    kind: str
    settings: Mapping[str, Any]
    """All that changes the result, besides the parents and arrowfeed's own code. They are JSON values."""
    runs_own_code: bool = False
    """Whether it calls a user's function, which no setting describes. Then its result is part of its key."""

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

    def run(self, stage: Stage, rows: Sequence[int], task_of: Callable[[int], Task], label: str = "") -> list[Entry]:
        """An entry for each shard. `rows` and `label` are for the progress bar, and `task_of` runs on this thread."""
        abandoned, lock = threading.Event(), threading.Lock()
        hidden = not label or are_progress_bars_disabled()

        def advance(done: int = 0) -> None:
            if abandoned.is_set():
                raise CancelledError
            self.peers.raise_if_one_failed()
            with lock:
                progress.update(done)

        def get(item: tuple[int, Task], wait: bool = False) -> Entry | None:
            advance()
            name, build = _named(stage, item[1], advance)
            entry = self.store.get(name, build, advance) if wait else self.store.try_get(name, build)
            advance(rows[item[0]] if entry and not entry.built_here else 0)
            return entry

        order = self.peers.rotated(len(rows))
        threads = min(_SHARDS_IN_FLIGHT, len(rows), self.threads)
        with tqdm(total=sum(rows), desc=label, unit=" rows", delay=0.5, disable=hidden) as progress:
            tasks = ((index, task_of(index)) for index in order)
            entries = dict(zip(order, map_in_threads(get, tasks, threads, stop=abandoned), strict=True))
            return [entries[index] or get((index, task_of(index)), wait=True) for index in range(len(rows))]  # type: ignore[misc]

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """For the chunks of one shard."""
        return map_in_threads(function, items, min(len(items), self.threads))


def _named(stage: Stage, task: Task, advance: Advance) -> tuple[str, Build]:
    if not stage.runs_own_code:
        return stage.name_for(task.parents()), lambda facts: task.build(facts, advance)
    known: Facts = {}
    tables = list(task.build(known, advance))

    def built(facts: Facts) -> list[pa.Table]:
        facts.update(known)
        return tables

    return stage.name_for(task.parents(), list(map(table_key, tables)), known), built
