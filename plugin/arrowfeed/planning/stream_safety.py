"""How much of a stream's work may be done ahead, without changing what a user's code sees or does.

| The stream has | Then |
|---|---|
| Only readers and steps of `datasets` or arrowfeed | All of it runs in the background |
| A `map` or a filter | That may draw global random numbers, or belong to its thread, so it stays with the caller |
| A generator, or any unknown step | That may wait for the training itself, so it is read no earlier than it must be |
"""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from datasets import IterableDataset

from arrowfeed.engine.load import file_rows
from arrowfeed.io.compat import datasets_read_by, readers_of
from arrowfeed.io.files import format_of
from arrowfeed.planning.compat import CALLING_STEPS, KNOWN_STEPS, kinds_of_steps
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.stream_ahead import Ahead
from arrowfeed.planning.stream_places import file_builder_of, own_reader

_DEEPEST_PART = 4


def ahead_for(part: SourceJob) -> Ahead:
    """Finding an image's tokens calls the user's processor, which the collator calls too."""
    if part.job.runs_own_code or _has_own_code(part.job) or part.job.image_keys(part.head) is not None:
        return Ahead.NOTHING
    return ahead_in(part.inputs)


def ahead_in(stream: IterableDataset) -> Ahead:
    kinds = kinds_of_steps(stream)
    if not kinds <= KNOWN_STEPS or not all(_only_reads(own_reader(read), own) for read, own in readers_of(stream)):
        return Ahead.NOTHING
    return Ahead.MAKING if kinds & CALLING_STEPS else Ahead.ALL


def are_read_silently(files: Iterable[PurePath]) -> bool:
    """Our reader warns of odd lines in a CSV file, which a file without a known suffix may be."""
    return {"csv", "tsv", None}.isdisjoint(map(format_of, files))


def _only_reads(read: Any, kwargs: dict[str, Any]) -> bool:
    if read is file_rows:  # It warns of skipped lines, and has them counted, as soon as it meets them.
        return kwargs["on_bad_row"] == "error" and are_read_silently(map(PurePath, kwargs["files"]))
    return bool(file_builder_of(read) or datasets_read_by(read, kwargs))


def _has_own_code(value: Any, depth: int = 0) -> bool:
    """Return whether some part of a job must call an object of the user's, such as a tokenizer with its own methods."""
    if depth > _DEEPEST_PART or not type(value).__module__.startswith("arrowfeed."):
        return False
    parts = list(getattr(value, "__dict__", {}).values())
    return bool(getattr(value, "own_code", "")) or any(_has_own_code(part, depth + 1) for part in parts)
