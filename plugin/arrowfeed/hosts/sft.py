"""TRL's supervised settings, as a job for the chain."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
from datasets import IterableDataset

from arrowfeed.chat.renderer import may_drop_reasoning, variables_read
from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import TREE_IDS
from arrowfeed.engine.formatting import FormattedRows, FormattingFunc
from arrowfeed.engine.job import Run
from arrowfeed.engine.report import Report
from arrowfeed.engine.streams import Detect
from arrowfeed.hosts import compat
from arrowfeed.hosts.fallback import Clean
from arrowfeed.hosts.prepared import needs_no_change, taken_as_prepared
from arrowfeed.hosts.sample_check import sample_of
from arrowfeed.hosts.sft_check import check_sft
from arrowfeed.hosts.tokenizer import training_template
from arrowfeed.hosts.trl import TRLHost, shuffled_as_trl, unreadable_as_arrow
from arrowfeed.io.compat import shards_of
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import Outcome
from arrowfeed.schema import repairs
from arrowfeed.schema.clean_rows import clean_rows
from arrowfeed.schema.shapes import ExampleShape, detect_shape, with_weight_apart
from arrowfeed.settings.options import IMPLY_ASSISTANT_ONLY, is_on
from arrowfeed.tasks.sft import Lengths, SFTJob
from arrowfeed.tasks.sft_labels import Labeller, Loss

_FORMATTED = ExampleShape(kind="text", names={"text": "text"}, native=True)


class SFTHost(TRLHost):
    kind, trainer_name = "sft", "SFTTrainer"

    @property
    def holds_trees(self) -> bool:
        is_unknown = getattr(self.dataset, "column_names", ()) is None  # A stream need not know its columns.
        return TREE_IDS in self.head.column_names if is_unknown and self.settings.fast_prepare else super().holds_trees

    def ready(self) -> Outcome | None:
        if not self.holds_trees:
            return super().ready()
        if self.weighs_prepared_rows:
            raise DataError(
                "The train dataset holds tree rows, which cannot be given weights afterwards. Give the source data "
                "instead, or take the weight out of dataset_columns."
            )
        dataset, report = taken_as_prepared(self.dataset, self.settings.config, self.name)
        report.tree_rows = True
        return Outcome(dataset=dataset, report=report)

    def tree_obstacle(self) -> str | None:
        if self.settings.tree_rows is False:
            return "tree_rows=False"
        if self.holds_trees:
            return self.settings.tree_obstacle
        if self.settings.packs(self.name) and self.settings.packing_strategy == "wrapped":
            return 'wrapped packing cuts across examples, which packing_strategy="bfd" does not'
        if {"input_ids", "seq_lengths"} <= set(self.head.column_names):
            return "the rows are already packed"
        return self.settings.tree_obstacle

    def prepares_again(self) -> bool:
        if self.settings.tree_rows is True:
            return True
        return shards_of(self.dataset) is None and not needs_no_change(self.dataset, self.settings.config)

    def job_for(self, head: pa.Table) -> SFTJob:
        settings, shape = self.settings, self._shape_of(head)
        if formatted := shape is _FORMATTED:
            weight = with_weight_apart(self.shape_settings(), head).weight
            shape = replace(shape, weight=weight, weighs=weight is not None)
        self.shape_kind = shape.kind
        # An evaluation set of plain text beside chats has no turns, so all of it counts, as in TRL.
        if settings.assistant_only_loss and shape.kind in ("text", "text_pairs") and self.name == "train":
            raise self._needs_conversations(shape)
        self.completion_only = self._trains_completions_only(has_pairs=shape.kind.endswith("pairs"))
        loss = Loss(
            completion_only=self.completion_only,
            assistant_only=settings.assistant_only_loss,
            last_turn_only=settings.last_turn_only,
            split_turns=self._split_turns(shape),
        )
        self.uses_training_template = self.template is not None and not loss.as_served
        already_packed = shape.kind == "tokenized" and "seq_lengths" in head.column_names
        lengths = Lengths(
            max_length=settings.max_length,
            truncation_mode=settings.truncation_mode,
            on_too_long=settings.on_too_long,
            packing=settings.packing_strategy if settings.packs(self.name) and not already_packed else None,
            seed=settings.seed,
            max_images=settings.max_images,
        )
        spare = training_template(self.processing_class) if loss.split_turns == "auto" else None
        labeller = Labeller(self.processing_class, shape, loss, self.template, compat.RULES, spare)
        labeller.tokenizing.refuse_token(None if shape.kind == "tokenized" else self.image_token)
        return SFTJob(shape, labeller, lengths, already_packed=already_packed, formatted=formatted)

    def _split_turns(self, shape: ExampleShape) -> bool | str:
        """Where "auto" can split nothing it is False, so the job is the one that earlier checkpoints have recorded."""
        if (asked := self.settings.split_turns) != "auto":
            return asked
        if not shape.is_conversational or self.settings.last_turn_only or not may_drop_reasoning(self.processing_class):
            return False
        # A template that an override has chosen is not one that TRL has put in the place of the model's own.
        return "auto" if self.template is None or self.template == training_template(self.processing_class) else False

    def _needs_conversations(self, shape: ExampleShape) -> DataError:
        fix = "give the data as messages"
        if shape.kind == "text_pairs" and self.processing_class.chat_template:
            fix = "set as_chat=True"
        setting = next(
            name for name in (*IMPLY_ASSISTANT_ONLY, "assistant_only_loss") if is_on(getattr(self.settings, name))
        )
        return DataError(
            f"`{setting}` needs conversations, but the {self.name} dataset gives plain text in "
            f"{list(shape.columns)}. Turn the setting off, or {fix}."
        )

    def _trains_completions_only(self, *, has_pairs: bool) -> bool:
        settings = self.settings
        by_override = settings.trainer_attributes.get("completion_only_loss")
        for choice in (by_override, settings.completion_only_loss, settings.trains_completions_only):
            if choice is not None:
                return choice
        return has_pairs or {"prompt", "completion"} <= set(self.head.column_names)

    @cached_property
    def template(self) -> str | None:
        """The chat template that marks the answers, or None for the model's own."""
        if "chat_template" in self.settings.trainer_attributes:
            return self.settings.trainer_attributes["chat_template"]
        return training_template(self.processing_class) if self.settings.assistant_only_loss else None

    def trainer_attributes(self) -> dict[str, Any]:
        if self.completion_only is None:
            is_readable = unreadable_as_arrow(self.dataset) is None
            self.completion_only = is_readable and self._trains_completions_only(has_pairs=False)
        return {"chat_template": self.template, "completion_only_loss": self.completion_only}

    def _detect(self) -> Detect:
        settings = self.shape_settings(
            text_field=self.settings.dataset_text_field,
            completion_only_loss=self.settings.completion_only_loss,
            template_variables=variables_read(self.processing_class),
        )
        return partial(detect_shape, settings=settings)

    def detector(self, job: SFTJob) -> Detect | None:
        return None if job.formatted else self._detect()

    def _shape_of(self, head: pa.Table) -> ExampleShape:
        if self.settings.formatting_func is None:
            return self._detect()(head)
        try:
            shape = self._detect()(head)
        except DataError:
            return _FORMATTED
        if not shape.native or shape.names == _FORMATTED.names:
            return _FORMATTED
        warn(
            f"`formatting_func` has no effect, because TRL reads {list(shape.columns)} of the {self.name} dataset "
            "instead of its result. Rename those columns to train on what the function returns."
        )
        if shape.kind == "text_pairs":  # TRL gives the EOS to the formatted text, which it then does not read.
            return replace(shape, native=False, repairs=(repairs.SPARE_COLUMN,))
        return shape

    def inputs(self, job: SFTJob) -> DatasetRows:
        function = self.settings.formatting_func
        return (
            FormattedRows(self.dataset, function, job.shape.applied)
            if job.formatted and function
            else super().inputs(job)
        )

    def stream(self, job: SFTJob) -> IterableDataset:
        function = self.settings.formatting_func
        return self.dataset.map(partial(_formatted, function)) if job.formatted and function else self.dataset

    def sample(self, part: SourceJob) -> pa.Table:
        return sample_of(part) if isinstance(part.inputs, FormattedRows) else super().sample(part)

    def compare(self, sample: pa.Table, job: SFTJob, run: Run) -> str:
        sample = sample.select(job.inputs) if job.formatted else sample
        return check_sft(sample, job, run, self.stock, self.stock_call())

    def last_steps(self, prepared: Any, run: Run) -> Any:
        return shuffled_as_trl(prepared, self.settings.seed) if self.settings.shuffle_dataset else prepared

    def clean(self, job: SFTJob) -> Clean | None:
        if job.formatted or job.already_packed:
            return None
        return partial(clean_rows, text_field=self.settings.dataset_text_field, spell=job.labeller.tokenizing.spell)

    def fall_back(self, report: Report, part: SourceJob | None = None) -> Any:
        report.training_template = self.template is not None
        may_split = part.job.labeller.may_split if part else may_drop_reasoning(self.processing_class)  # type: ignore[attr-defined]
        if may_split and self.settings.split_turns == "auto" and self.settings.fast_prepare:
            warn(
                f"TRL's own preparation is used ({report.reason}), and it splits no conversation. Earlier reasoning is "
                "then left out, or stays in the context of later answers. split_turns=False accepts that."
            )
            self.settings = self.settings.changed(split_turns=False)  # The rows that are repaired for TRL stay whole.
            part = part and self.part()
        return super().fall_back(report, part)


def _formatted(function: FormattingFunc, example: dict[str, Any]) -> dict[str, str]:
    return {"text": function(example)}
