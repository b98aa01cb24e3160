"""A step whose results are stored, and the tasks that make its shards."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from arrowfeed.engine.entry import BuildEntry, Facts
from arrowfeed.engine.keys import code_key, key_of, table_key

Advance = Callable[[int], None]
"""Says that so many more rows are done. It raises once the run has failed elsewhere."""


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


def name_and_build(stage: Stage, task: Task, advance: Advance) -> tuple[str, BuildEntry]:
    if not stage.runs_own_code:
        return stage.name_for(task.parents()), lambda facts: task.build(facts, advance)
    known: Facts = {}
    tables = list(task.build(known, advance))

    def built(facts: Facts) -> list[pa.Table]:
        facts.update(known)
        return tables

    return stage.name_for(task.parents(), list(map(table_key, tables)), known), built
