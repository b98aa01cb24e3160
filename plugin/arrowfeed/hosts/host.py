"""What the route asks about one source of one kind of training."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import TREE_IDS
from arrowfeed.engine.report import Report
from arrowfeed.engine.streams import head_of
from arrowfeed.hosts.prepared import check_prepared
from arrowfeed.hosts.prepared_labels import describe_source
from arrowfeed.planning.parts import MixedSource, SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan
from arrowfeed.settings.resolved import Settings

_NOT_AGAIN = "they cannot be mixed, held out or screened again"


class Host(ABC):
    """One source, as the library that trains on it would read it. That is TRL, SpecForge or transformers.

    A host builds the job that gives the library's result, compares a sample with the library, and leaves the source to
    the library where the job cannot be used. The route calls the methods in the order in which they stand here.
    """

    kind: ClassVar[str]
    """Names the rows in the cache and in a prepared folder."""
    library = "TRL"
    has_trace = False
    """Whether the trainer follows each example to its loss, and so takes weights and `keep_columns`."""
    shape_kind: str | None = None
    """What the rows hold, if that decides which settings apply to them. `part` finds it."""
    uses_training_template = False
    """Whether chats are rendered with TRL's training template, in place of the model's own."""
    completion_only: bool | None = None
    """Whether only completions are trained, once `part` has decided it."""

    def __init__(self, source: MixedSource, settings: Settings, processing_class: Any, name: str) -> None:
        """`settings` has the source's own, and `name` is that of the split."""
        self.source, self.settings, self.processing_class, self.name = source, settings, processing_class, name

    @property
    def dataset(self) -> Any:
        return self.source.dataset

    @cached_property
    def head(self) -> pa.Table:
        return head_of(self.dataset, self.name)

    @property
    def holds_trees(self) -> bool:
        return TREE_IDS in (getattr(self.dataset, "column_names", None) or ())

    def check_folder(self, *, is_mixed: bool) -> None:
        """Refuse the rows of a prepared folder if these settings would have made others."""
        if self.holds_trees and (reason := _NOT_AGAIN if is_mixed else self.tree_obstacle()):
            raise DataError(
                f"The {self.name} dataset holds tree rows, which cannot be used here: {reason}. "
                "Give the source data instead, or prepare it again with tree_rows=False."
            )
        entry = self.source.settings if is_mixed else None
        check_prepared(self.dataset, self.processing_class, self.settings.config, self.kind, source_settings=entry)

    def ready(self) -> Outcome | None:
        """Return the result if a split that takes all of this source needs no driver, as when it is prepared."""
        return None

    def obstacle(self) -> str | None:
        """Return why the source has to be left to the library, or None if it need not be."""
        return None

    def tree_obstacle(self) -> str | None:
        """Return why the source's rows cannot be trees, or None if they can."""
        return "only SFT has trees"

    @abstractmethod
    def part(self) -> SourceJob:
        """Return the source with the job that prepares it."""

    def check(self, part: SourceJob) -> str | None:
        """Give the library a sample. Return what was compared, or raise `Mismatch`."""
        return None

    def finish(self, outcome: Outcome, plan: SplitPlan) -> Outcome:
        """Take the steps on a split as a whole, such as shuffling. The host of its first source does this."""
        return outcome

    def fall_back(self, report: Report, part: SourceJob | None = None) -> Any:
        """Return the library's own result, and count it in `report`. Given the `part`, the rows are repaired first."""
        return self.dataset

    def labels(self, alias: str | None) -> list[dict[str, Any]]:
        """Return what a prepared folder records of the settings that made the labels."""
        return describe_source(self.dataset, self.settings.config, self.kind, self.shape_kind, alias)
