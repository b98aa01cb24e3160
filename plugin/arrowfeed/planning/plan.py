"""What the two drivers are given, and what they give back. A single dataset is a plan with one source."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from arrowfeed.core.errors import DataError
from arrowfeed.engine.entry import Entry
from arrowfeed.engine.job import Run
from arrowfeed.engine.peers import PeerDataError
from arrowfeed.engine.report import Report
from arrowfeed.planning.parts import SourceJob
from arrowfeed.settings.options import MixOptions


@dataclass(frozen=True, kw_only=True)
class SplitPlan:
    parts: Sequence[SourceJob]
    run: Run
    options: MixOptions = field(default_factory=MixOptions)
    seed: int = 0
    """Decides which rows are held out and drawn."""
    shuffle_seed: int | None = None
    """If it is set, the input rows are shuffled with it before they are packed."""
    evaluated: Sequence[SourceJob] = ()
    """The evaluation sets whose rows `dedup` keeps out of training."""
    tree_rows: bool | str = False
    tree_obstacle: str | None = None
    """Why the rows cannot be trees, if they cannot."""

    @property
    def takes_one_source_whole(self) -> bool:
        return len(self.parts) == 1 and self.parts[0].source.is_as_given and not self.options.change_rows


@dataclass(frozen=True, kw_only=True)
class Outcome:
    dataset: Any
    """A Dataset, or a stream."""
    report: Report
    held_out: dict[int, Dataset] = field(default_factory=dict)
    """The input rows that were held out, by the number of their part."""
    entries: Sequence[Entry] = ()
    """The stored shards of the dataset."""
    locate: Callable[[int], str] | None = None
    """Gives the file and line of a row, if each row is from one line and has no trace that says so."""


@contextmanager
def naming_place(place: str) -> Iterator[None]:
    """Inside the block, an error in the data says where it is. One that another rank has found says so already."""
    try:
        yield
    except PeerDataError:
        raise
    except DataError as error:
        raise DataError(f"In {place}: {error}") from None


def naming_source(alias: str, sources: int) -> AbstractContextManager[None]:
    return naming_place(f"the source {alias!r}") if sources > 1 else nullcontext()
