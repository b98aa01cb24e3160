"""The host of draft training. Its rows have `input_ids` and `loss_mask`, from data of any supervised shape."""

from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import DataError
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.report import Report, review_outcome
from arrowfeed.hosts.draft_check import check_draft
from arrowfeed.hosts.host import Host
from arrowfeed.hosts.prepared import taken_as_prepared
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan
from arrowfeed.planning.stored import run_stored
from arrowfeed.planning.streams import run_streamed
from arrowfeed.schema.shapes import ExampleShape, ShapeSettings, detect_shape
from arrowfeed.tasks.draft.job import DraftJob, DraftSettings, unnested


class DraftHost(Host):
    kind, library = "draft", "SpecForge"

    def ready(self) -> Outcome | None:
        if record_of(self.dataset).get("kind") != "draft":
            return None
        dataset, report = taken_as_prepared(self.dataset, self.settings.config, self.name)
        return Outcome(dataset=dataset, report=report)

    def part(self) -> SourceJob:
        dataset, settings, tokenizer = self.dataset, self.settings, self.processing_class
        if not isinstance(dataset, Dataset | IterableDataset):
            raise DataError(
                f"The {self.name} dataset is a {type(dataset).__name__}, but must be a Dataset or an IterableDataset. "
                "Give one split."
            )
        if "seq_lengths" in self.head.column_names:
            raise DataError(f"The {self.name} dataset is already packed. Give its examples one to a row.")
        reading = ShapeSettings(
            columns=settings.columns,
            is_evaluation=self.name != "train",
            as_chat=settings.as_chat,
            has_chat_template=bool(tokenizer.chat_template),
        )
        drafting = DraftSettings(
            chat_template=settings.chat_template,
            max_length=settings.max_length,
            is_preformatted=settings.is_preformatted,
            train_only_last_turn=settings.train_only_last_turn,
            minimum_valid_tokens=1,
            packing=settings.packing and self.name == "train",  # Evaluation decodes the prompt of each row.
        )
        detect, run = partial(_shape_of, reading), settings.run(self.name)
        job = _ReviewedJob(tokenizer, detect(self.head), drafting)
        if isinstance(dataset, Dataset):
            return SourceJob(
                source=self.source, job=job, run=run, inputs=job.rows_of(dataset), head=unnested(self.head)
            )
        job.take_variables(self.head.column_names)
        return SourceJob(source=self.source, job=job, run=run, inputs=dataset, head=self.head, detect=detect)

    def check(self, part: SourceJob) -> str:
        return check_draft(part)

    def fall_back(self, report: Report, part: SourceJob | None = None) -> Any:
        """SpecForge's parser makes the ids and the masks, which are then cut and packed as usual."""
        part = part or self.part()
        assert isinstance(part.job, DraftJob)
        is_named = part.job.is_named  # In a mixture, the source that differed may be another one.
        plan = SplitPlan(
            parts=[replace(part, job=part.job.by_specforge(str(report.reason))) if is_named else part], run=part.run
        )
        outcome = run_stored(plan) if isinstance(self.dataset, Dataset) else run_streamed(plan)
        vars(report).update(vars(outcome.report), path=report.path, reason=report.reason)
        return outcome.dataset


def _shape_of(reading: ShapeSettings, head: pa.Table) -> ExampleShape:
    return detect_shape(unnested(head), reading)


class _ReviewedJob(DraftJob):
    def review(self, report: Report) -> None:
        super().review(report)
        review_outcome(report, self.settings.max_length, "Raise `max_length` to train on them")
