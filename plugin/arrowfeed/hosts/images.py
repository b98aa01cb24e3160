"""Data with images, which TRL leaves to its vision collators, as jobs for the chain. Those collators check a sample."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from arrowfeed.chat.batch import DERIVED
from arrowfeed.core import exact_json
from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.job import Job, Run
from arrowfeed.engine.report import Report
from arrowfeed.hosts import compat
from arrowfeed.hosts.preference import DPOHost
from arrowfeed.hosts.sample_check import Mismatch, NothingToCompare, Row, SampleCheck, TRLFails, calling_trl, sample_of
from arrowfeed.hosts.sft import SFTHost
from arrowfeed.hosts.trl import TRLHost
from arrowfeed.images.expansion import Expander, UnknownProcessor
from arrowfeed.images.files import load
from arrowfeed.images.pixels import image_inputs
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.files import as_path
from arrowfeed.io.origins import locate_row
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import Outcome
from arrowfeed.planning.stream_rows import undecoded
from arrowfeed.schema import repairs
from arrowfeed.schema.clean_rows import clean_rows
from arrowfeed.schema.images import IMAGE_PARTS, image_columns, other_media_columns
from arrowfeed.schema.repairs import SPLIT
from arrowfeed.schema.shapes import ShapeSettings
from arrowfeed.tasks.images.detection import first_image_row
from arrowfeed.tasks.images.encoding import ImageTokenizing, found_in
from arrowfeed.tasks.images.finding import Finder, ImageRows, data_folders
from arrowfeed.tasks.images.jobs import ImageDPOJob, ImageSFTJob
from arrowfeed.tasks.sft import Lengths

_STREAM_ROWS = 64


class LeftToTRL(DataError):
    """TRL prepares images only in its collator, so a trainer answers this by giving it the rows as they are."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(
            f"The {name} dataset has images that only TRL's collator can prepare ({reason}). "
            "Give a trainer all the data in TRL's layout, with an `images` column, and set fast_prepare=False."
        )
        self.reason = reason


class _ImageHost(TRLHost):
    image_columns = frozenset()
    masks_differ = False
    """Whether the labels of the sample differ from TRL's on purpose."""

    def tree_obstacle(self) -> str | None:
        return "the data has images"

    def shape_settings(self, **settings: Any) -> ShapeSettings:
        given = super().shape_settings(**settings)
        return replace(
            given, columns={key: name for key, name in (given.columns or {}).items() if key not in IMAGE_PARTS}
        )

    def job_for(self, head: pa.Table) -> Any:
        names, mapping = head.column_names, self.settings.columns or {}
        for name in (mapping[part] for part in IMAGE_PARTS if part in mapping and self.name == "train"):
            if name not in names and isinstance(self.dataset, Dataset):
                raise DataError(f"dataset_columns takes the images from {name!r}, but the columns are {names}.")
        try:
            expander = Expander(self.processing_class)
            expander.layout  # noqa: B018
        except UnknownProcessor as error:
            raise LeftToTRL(
                self.name, f"arrowfeed cannot size the images of a {type(self.processing_class).__name__}: {error}"
            ) from None
        media = [*image_columns(names, mapping), *other_media_columns(names)]
        job = self._with_images(super().job_for(head.drop_columns(media)), expander)  # type: ignore[safe-super]
        features = [(self.dataset.features or {}).get(name) for name in media]
        has_mode = any(getattr(getattr(each, "feature", each), "mode", None) for each in features)
        self._finder = Finder(
            shape=job.shape,
            mapping=mapping,
            folders=(_absolute(self.settings.image_dir),) if self.settings.image_dir else data_folders(self.dataset),
            fetches=self.settings.fetch_images,
            keeps_alpha=not has_mode and bool(getattr(self.processing_class.image_processor, "do_convert_rgb", False)),
            seen=self.settings.open_executor().store.seen,
        )
        return job

    @abstractmethod
    def _with_images(self, job: Any, expander: Expander) -> Job: ...

    def inputs(self, job: Job) -> DatasetRows:
        return ImageRows(self.dataset, job.inputs, self._finder, starts_at_files=not self.settings.image_dir)

    def sample(self, part: SourceJob) -> pa.Table:
        """Few rows, since their images are processed twice."""
        if not isinstance(part.inputs, DatasetRows):
            return sample_of(part)
        return part.inputs.take(np.unique([first_image_row(self.dataset, self.settings), len(part.inputs) - 1]))

    def stream(self, job: Job) -> IterableDataset:
        stream = undecoded(super().stream(job))
        media = self._finder.media_columns(
            stream.column_names or [*IMAGE_PARTS, *(self.settings.columns or {}).values()]
        )
        return stream.map(self._finder, batched=True, batch_size=_STREAM_ROWS, remove_columns=media)

    def ready(self) -> Outcome | None:
        """Pairs that `prepare_dataset` has made have lost the columns from which they could be made again."""
        if {"chosen_ids", IMAGE_REFS} <= set(self.dataset.column_names or ()) and not record_of(self.dataset):
            report = Report(name=self.name, reason="the rows were prepared already")
            return Outcome(dataset=self.dataset, report=report)
        return super().ready()

    def check(self, part: SourceJob) -> str:
        try:
            return super().check(part)
        except Mismatch as mismatch:
            raise LeftToTRL(
                self.name, f"arrowfeed and TRL's collator prepare a sample differently: {mismatch}"
            ) from None

    def differences(self, most_rows: int) -> tuple[int, list[str]]:
        """The sample check on rows spread over the dataset: how many were compared, and a line for each difference."""
        job, run = self.job_for(self.head), self.settings.run(self.name)
        inputs, compared, lines = self.inputs(job), 0, []
        for row in np.unique(np.linspace(0, len(inputs) - 1, most_rows).astype(np.int64)):
            try:
                self.compare(inputs.take(np.array([row])), job, run)
            except NothingToCompare:
                continue
            except (Mismatch, TRLFails) as error:
                lines.append(
                    f"{locate_row(self.dataset, row)}: {'TRL fails with ' * isinstance(error, TRLFails)}{error}"
                )
            compared += 1
        return compared, lines

    def fall_back(self, report: Report, part: SourceJob | None = None) -> Any:
        raise LeftToTRL(self.name, str(report.reason))

    def _pairs(self, sample: pa.Table, job: Any, run: Run) -> Iterator[tuple[Row, Row, Any]]:
        """Our row, the same as TRL's collator takes it, and the processor to give that collator."""
        found = found_in(sample)
        sample = sample.take(sorted(range(len(sample)), key=lambda row: not found[row][1])[:2])
        self.compared = 0
        for row in (sample.slice(at, 1) for at in range(len(sample))):
            try:
                check = SampleCheck(row, job, run, self.clean(job), always_clean=True)  # type: ignore[arg-type]
            except NothingToCompare:
                continue
            if len(ours := check.through(job)) == 1 == len(check.given) and SPLIT not in check.report.repaired:
                self.masks_differ |= bool(check.report.repaired.keys() & {repairs.WEIGHT, DERIVED})
                given = check.given[0] | {"images": list(map(load, ours[0][IMAGE_REFS]))}
                self.compared += 1
                yield ours[0], given, _with_template_inputs(self.processing_class, given)
        if not self.compared:
            raise NothingToCompare("TRL's collator has no result for the sampled rows")

    def _compare(self, job: Any, ours: Row, collator: Any, given: Row, expected: Row, copies: int = 1) -> None:
        """`expected` has the lists of each row of the batch, by name."""
        import torch

        with calling_trl():
            theirs = dict(collator([given]))
        is_token = theirs.pop("attention_mask").bool()
        for name, rows in expected.items():
            if [own[mask].tolist() for own, mask in zip(theirs[name], is_token, strict=True)] != rows:
                raise Mismatch(f"the {name} differ")
        mine = image_inputs(job.tokenizing.expander, [ours[IMAGE_REFS]], theirs["input_ids"], copies)
        for name in theirs.keys() - {"input_ids", "labels", "completion_mask"}:
            if name not in mine or not torch.equal(torch.as_tensor(mine[name]), torch.as_tensor(theirs[name])):
                raise Mismatch(f"the {name} differ")


class ImageSFTHost(_ImageHost, SFTHost):
    def _with_images(self, job: Any, expander: Expander) -> Job:
        return ImageSFTJob(job, expander)

    def job_for(self, head: pa.Table) -> Any:
        if self.settings.formatting_func is not None:
            warn("`formatting_func` has no effect on data with images, as in TRL.")
            self.settings = self.settings.changed(formatting_func=None)
        return super().job_for(head)

    def clean(self, job: Any) -> Any:
        return lambda examples: clean_rows(examples, spell=job.tokenizing.spell)

    def compare(self, sample: pa.Table, job: Any, run: Run) -> str:
        from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling as Collator

        loss, is_pair = job.labeller.loss, job.shape.kind.endswith("pairs")
        if job.shape.kind == "tokenized" or loss.as_served or (is_pair and loss.assistant_only):
            raise NothingToCompare("TRL's collator does not take such rows")
        job = job.with_lengths(Lengths())
        for ours, given, processor in self._pairs(sample, job, run):
            options: dict[str, Any] = {"completion_only_loss": is_pair and loss.completion_only}
            self.masks_differ |= loss.assistant_only and not compat.MASKS_BESIDE_IMAGES
            if loss.assistant_only and not self.masks_differ:
                options["assistant_only_loss"] = True
            processor.chat_template = self.template or processor.chat_template
            names = ["input_ids"] if self.masks_differ else ["input_ids", "labels"]
            self._compare(job, ours, Collator(processor, **options), given, {name: [ours[name]] for name in names})
        what = "ids and pixels" if self.masks_differ else "ids, labels and pixels"
        return f"same {what} as TRL on a sample of {self.compared}"


class ImageDPOHost(_ImageHost, DPOHost):
    def _with_images(self, job: Any, expander: Expander) -> Job:
        if self.settings.config.precompute_ref_log_probs:
            raise ValueError("precompute_ref_log_probs does not work with images, as in TRL. Turn it off.")
        return ImageDPOJob(job.shape, ImageTokenizing(job.tokenizing, expander), job.limit)

    def compare(self, sample: pa.Table, job: Any, run: Run) -> str:
        from trl.trainer.dpo_trainer import DataCollatorForVisionPreference as Collator

        job = job.without_limit()
        for ours, given, processor in self._pairs(sample, job, run):
            prompt, answers = ours["prompt_ids"], [ours["chosen_ids"], ours["rejected_ids"]]
            expected = {
                "input_ids": [prompt + answer for answer in answers],
                "completion_mask": [[0] * len(prompt) + [1] * len(answer) for answer in answers],
            }
            self._compare(job, ours, Collator(processor), given, expected, copies=2)
        return f"same ids and pixels as TRL on a sample of {self.compared}"


def _absolute(folder: str) -> str:
    return folder.rstrip("/") if "://" in folder else str(as_path(folder).absolute())


def _with_template_inputs(processor: Any, row: Row) -> Any:
    """A copy whose template gets the row's tools and variables, which TRL's collators before 1.21 do not pass on."""
    inputs = row.pop("chat_template_kwargs", {})
    inputs |= {"tools": exact_json.loads(tools)} if (tools := row.pop("tools", None)) else {}
    own = copy.copy(processor)
    if inputs:
        own.apply_chat_template = lambda *args, **options: type(own).apply_chat_template(own, *args, **options | inputs)
    return own
