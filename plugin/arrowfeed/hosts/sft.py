"""TRL's supervised settings, as a job for the chain."""

from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from datasets import IterableDataset

from arrowfeed.chat.renderer import variables_read
from arrowfeed.core.errors import DataError, warn
from arrowfeed.engine.formatting import FormattedRows, FormattingFunc
from arrowfeed.engine.job import Run
from arrowfeed.engine.report import FAST, Report
from arrowfeed.engine.streams import Detect
from arrowfeed.hosts import compat
from arrowfeed.hosts.fallback import Clean
from arrowfeed.hosts.preparation import Adapter, AnyDataset, shuffled
from arrowfeed.hosts.sample_check import sample_rows
from arrowfeed.hosts.sft_check import check_sft
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.schema import repairs
from arrowfeed.schema.clean_rows import clean_rows
from arrowfeed.schema.shapes import ExampleShape, detect_shape
from arrowfeed.settings.options import IMPLY_ASSISTANT_ONLY, SFTOptions
from arrowfeed.tasks.sft import Lengths, SFTJob
from arrowfeed.tasks.sft_labels import Labeller, Loss

_FORMATTED = ExampleShape(kind="text", names={"text": "text"}, native=True)


class SFTAdapter(Adapter):
    parameters = ("dataset", "processing_class", "args", "packing", "formatting_func", "dataset_name")
    kind, options_type = "sft", SFTOptions

    def job_for(self, head: pa.Table) -> SFTJob:
        args, shape = self.args, self._shape_of(head)
        # An evaluation set of plain text beside chats has no turns, so all of it counts, as in TRL.
        if args.assistant_only_loss and shape.kind in ("text", "text_pairs") and self.name == "train":
            fix = (
                "set as_chat=True"
                if shape.kind == "text_pairs" and self.tokenizer.chat_template
                else "give the data as messages"
            )
            setting = next(
                (name for name in IMPLY_ASSISTANT_ONLY if getattr(self.options, name)), "assistant_only_loss"
            )
            raise DataError(
                f"`{setting}` needs conversations, but the {self.name} dataset gives plain text in "
                f"{list(shape.columns)}. Turn the setting off, or {fix}."
            )
        reports = self.trainer.prepare_reports
        is_open = not reports or any(report.sources for report in reports.values())
        if args.completion_only_loss is None and shape.kind.endswith("pairs") and is_open:
            # TRL decides this once, by the column names of the first training row. A mixture has no such row.
            self.trainer.completion_only_loss = True
        loss = Loss(
            completion_only=bool(self.trainer.completion_only_loss),
            assistant_only=args.assistant_only_loss,
            last_turn_only=self.options.last_turn_only,
            split_turns=self.options.split_turns,
        )
        already_packed = shape.kind == "tokenized" and "seq_lengths" in head.column_names
        lengths = Lengths(
            max_length=args.max_length,
            truncation_mode=args.truncation_mode,
            on_too_long=self.options.on_too_long,
            packing=args.packing_strategy if self.call["packing"] and not already_packed else None,
            seed=args.seed,
            max_images=self.options.max_images,
        )
        labeller = Labeller(self.tokenizer, shape, loss, self.trainer.chat_template, compat.RULES)
        labeller.tokenizing.refuse_token(None if shape.kind == "tokenized" else self.image_token)
        return SFTJob(shape, labeller, lengths, already_packed=already_packed, formatted=shape is _FORMATTED)

    def _detect(self) -> Detect:
        settings = self.shape_settings(
            text_field=self.args.dataset_text_field,
            completion_only_loss=self.args.completion_only_loss,
            template_variables=variables_read(self.tokenizer),
        )
        return partial(detect_shape, settings=settings)

    def detector(self, job: SFTJob) -> Detect | None:
        return None if job.formatted else self._detect()

    def _shape_of(self, head: pa.Table) -> ExampleShape:
        if self.call["formatting_func"] is None:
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
        return FormattedRows(self.dataset, self.call["formatting_func"]) if job.formatted else super().inputs(job)

    def sample(self, inputs: DatasetRows, job: SFTJob) -> pa.Table:
        return inputs.take(sample_rows(inputs.sizes())) if job.formatted else super().sample(inputs, job)

    def shuffle_seed(self, job: SFTJob) -> int | None:
        return self.args.seed if job.lengths.packing and self.args.shuffle_dataset else None

    def stream(self, job: SFTJob) -> IterableDataset:
        stream = self.dataset
        if job.formatted:
            stream = stream.map(partial(_formatted, self.call["formatting_func"]))
        return stream

    def check(self, sample: pa.Table, job: SFTJob, run: Run) -> str:
        sample = sample.select(["text"]) if job.formatted else sample
        return check_sft(sample, job, run, self.stock, self.call)

    def finish(self, prepared: AnyDataset, job: SFTJob, run: Run) -> AnyDataset:
        return shuffled(prepared, self.args.seed) if self.args.shuffle_dataset else prepared

    def clean(self, job: SFTJob) -> Clean | None:
        if job.formatted or job.already_packed:
            return None
        return partial(clean_rows, text_field=self.args.dataset_text_field, spell=job.labeller.tokenizing.spell)

    @property
    def uses_training_template(self) -> bool:
        """Whether the fast path renders with TRL's training template, in place of the model's own."""
        is_as_served = any(getattr(self.options, name) for name in IMPLY_ASSISTANT_ONLY)
        return self.trainer.chat_template is not None and not is_as_served

    def prepare(self) -> tuple[AnyDataset, Report]:
        prepared, report = super().prepare()
        is_swapped = self.trainer.chat_template is not None
        report.training_template = self.uses_training_template if report.path == FAST else is_swapped
        return prepared, report


def _formatted(function: FormattingFunc, example: dict[str, Any]) -> dict[str, str]:
    return {"text": function(example)}
