"""One call of a TRL trainer's `_prepare_dataset`, answered by the chain where that is exact, else by TRL."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import fields
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.core.errors import warn
from arrowfeed.core.parallel import fork_safe
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.job import Job, Run
from arrowfeed.engine.report import Report, warn_of_losses
from arrowfeed.engine.streams import Detect, head_of
from arrowfeed.hosts.fallback import Clean, repaired_for_trl
from arrowfeed.hosts.prepared import add_earlier_report, check_prepared, needs_no_change, taken_as_prepared
from arrowfeed.hosts.sample_check import Mismatch, NothingToCompare, TRLFails, sample_rows
from arrowfeed.hosts.unreadable import prepared_by_trl
from arrowfeed.io.compat import shards_of
from arrowfeed.io.dataset_rows import DatasetRows, row_sizes
from arrowfeed.io.origins import skipped_lines
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import SplitPlan
from arrowfeed.planning.sources import MixedSource
from arrowfeed.planning.stored import run_stored
from arrowfeed.planning.streams import run_streamed
from arrowfeed.schema.shapes import ShapeSettings
from arrowfeed.settings.options import NO_MIXING, TRLOptions, options_of, run_for
from arrowfeed.tasks.images.detection import warn_of_unread_images
from arrowfeed.tasks.packing import formatted_like

AnyDataset: TypeAlias = Dataset | IterableDataset

_RUN_BYTES, _FEW_RUNS, _RUNS_TOGETHER = 32 * 2**20, 256, 8
_NOT_ABOUT_ROWS = (
    "fast_prepare",
    "prepare_cache_dir",
    "executor",
    "print_report",
    "check_packing",
    "fold_batches",
    "balance_ranks",
    *NO_MIXING,
)


class LeftToTRL(Exception):
    """Says why arrowfeed does not prepare the data."""


class Adapter(ABC):
    """`call` holds the arguments of `_prepare_dataset` by name, and `stock` is TRL's own method."""

    kind: ClassVar[str]
    parameters: ClassVar[tuple[str, ...]] = ("dataset", "processing_class", "args", "dataset_name")
    options_type: ClassVar[type[TRLOptions]] = TRLOptions
    checks = True
    """Whether a sample is compared with TRL's result."""
    image_token: int | None = None
    """The model's, if text must not hold it."""
    job: Any = None
    """The one that `prepare` has made, if any."""

    def __init__(self, trainer: Any, stock: Callable[..., Any], call: dict[str, Any]) -> None:
        self.trainer, self.stock, self.call = trainer, stock, call
        self.dataset, self.tokenizer, self.args = call["dataset"], call["processing_class"], call["args"]
        self.name = str(call["dataset_name"])
        self.options: Any = options_of(self.args, self.options_type)
        # The recipe that prepared a folder also trains on it, and its mapping was for the source's columns.
        mapped = set((self.options.columns or {}).values())
        if record_of(self.dataset) and not mapped <= set(self.dataset.column_names):
            self.options.dataset_columns = None

    @abstractmethod
    def job_for(self, head: pa.Table) -> Job:
        """From the first rows. Called before any other step."""

    @abstractmethod
    def check(self, sample: pa.Table, job: Any, run: Run) -> str:
        """Compare a few rows with TRL's result: say what was compared, or raise Mismatch."""

    @abstractmethod
    def clean(self, job: Any) -> Clean | None:
        """Writes the job's examples as the plain rows that TRL reads. None if it needs the rows as they are."""

    @abstractmethod
    def detector(self, job: Any) -> Detect | None:
        """For a stream whose later rows have further columns. It is pickled, so it must not hold the trainer."""

    def shape_settings(self, **settings: Any) -> ShapeSettings:
        return ShapeSettings(
            columns=self.options.columns,
            is_evaluation=self.name != "train" or "train" in self.trainer.prepare_reports,
            as_chat=self.options.as_chat,
            has_chat_template=bool(self.tokenizer.chat_template),
            **settings,
        )

    def inputs(self, job: Any) -> DatasetRows:
        return DatasetRows(self.dataset, [name for name in self.dataset.column_names if name in job.inputs])

    def sample(self, inputs: DatasetRows, job: Any) -> pa.Table:
        """With the user's other columns where they are kept, because those may change what TRL does."""
        return (DatasetRows(self.dataset) if job.keeps_columns else inputs).take(sample_rows(inputs.sizes()))

    def shuffle_seed(self, job: Any) -> int | None:
        return None

    def stream(self, job: Any) -> IterableDataset:
        return self.dataset

    def finish(self, prepared: AnyDataset, job: Any, run: Run) -> AnyDataset:
        """Steps on the dataset as a whole, such as shuffling."""
        return prepared

    def prepare(self) -> tuple[AnyDataset, Report]:
        started = time.perf_counter()
        check_prepared(self.dataset, self.tokenizer, self.args, self.kind)
        if self._takes_rows_as_they_are():
            return taken_as_prepared(self.dataset, self.args, self.name)
        if reason := self.obstacle():
            report = Report(name=self.name, path="host", reason=reason)
            prepared = self._on_trl(self.dataset, report)
        else:
            head = self._head()
            job = self.job = self.job_for(head)
            try:
                prepared, report = self._on_the_chain(head, job)
            except Mismatch as mismatch:
                warn(
                    f"arrowfeed and this release of TRL prepare a sample of the {self.name} dataset differently "
                    f"({mismatch}), so TRL's own, slower preparation is used. A newer arrowfeed may know this release."
                )
                report = Report(name=self.name, path="host", reason="the sample check found a difference")
                clean = repaired_for_trl(self.dataset, head, job, self.clean(job), self.options.on_bad_row, report)
                prepared = self._on_trl(clean, report)
        add_earlier_report(report, self.dataset)
        report.seconds = time.perf_counter() - started
        return prepared, report

    def _takes_rows_as_they_are(self) -> bool:
        """The rows of a local folder for SFT or a reward model can still be cut and packed."""
        if not record_of(self.dataset):
            return False
        if shards_of(self.dataset) is not None or self.kind in ("dpo", "kto"):
            return True
        return needs_no_change(self.dataset, self.args)

    def obstacle(self) -> str | None:
        """Why the preparation is left to TRL, if it is."""
        if not self.options.fast_prepare:
            return "fast_prepare=False"
        if not isinstance(tokenizer_of(self.tokenizer), PreTrainedTokenizerBase):
            return f"a {type(self.tokenizer).__name__}, not a tokenizer"
        if not isinstance(self.dataset, AnyDataset):
            return f"a {type(self.dataset).__name__}, not a Dataset"
        if isinstance(self.dataset, Dataset) and self.dataset.format["type"] == "custom":
            return "the dataset has a transform"
        if getattr(tokenizer_of(self.tokenizer), "sanitize_control_tokens", False):
            return "the tokenizer sanitizes control tokens"
        return None

    def part(self, source: MixedSource) -> SourceJob:
        """For a mixture. Raises Mismatch."""
        if self.checks:  # A look at a source's shape has other settings than its preparation.
            check_prepared(self.dataset, self.tokenizer, self.args, self.kind, source_settings=source.settings)
        head = self._head()
        return self._part(source, head, self.job_for(head))

    def _head(self) -> pa.Table:
        if self.image_token is not None:
            warn_of_unread_images(self.dataset, self.options.columns, self.name)
        return head_of(self.dataset, self.name)

    def _part(self, source: MixedSource, head: pa.Table, job: Job) -> SourceJob:
        run = run_for(self.args, self.name)
        if isinstance(self.dataset, Dataset):
            sample = self.sample(inputs := self.inputs(job), job)
        else:
            head = head if (inputs := self.stream(job)) is self.dataset else head_of(inputs, self.name)
            sample = head.take(sample_rows(row_sizes(head)))
        check = self._checked(sample, job, run) if self.checks else None
        return SourceJob(
            source=source, job=job, run=run, inputs=inputs, head=head, check=check, detect=self.detector(job)
        )

    def _on_the_chain(self, head: pa.Table, job: Job) -> tuple[AnyDataset, Report]:
        part = self._part(MixedSource(alias=self.name, dataset=self.dataset), head, job)
        plan = SplitPlan(parts=[part], run=part.run, shuffle_seed=self.shuffle_seed(job))
        outcome = run_stored(plan) if isinstance(self.dataset, Dataset) else run_streamed(plan)
        prepared, report = self.finish(outcome.dataset, job, part.run), outcome.report
        if isinstance(self.dataset, Dataset):
            prepared = formatted_like(self.dataset, prepared)
        report.check = part.check
        return prepared, report

    def _checked(self, sample: pa.Table, job: Job, run: Run) -> str:
        try:
            return self.check(sample, job, run)
        except NothingToCompare as reason:
            return f"skipped, because {reason}"
        except TRLFails as error:
            warn(
                f"TRL fails on a sample of the {self.name} dataset ({error}), so arrowfeed's result could not be "
                "compared with TRL's. `arrowfeed inspect` shows what will be trained."
            )
            return f"skipped, because TRL fails on the sample: {error}"

    def _on_trl(self, dataset: AnyDataset, report: Report) -> AnyDataset:
        applied = () if dataset is self.dataset else ("dataset_columns", "on_bad_row", "as_chat")
        warn_of_ignored(self.options, str(report.reason), applied)
        with fork_safe(self.args.dataset_num_proc):
            prepared = prepared_by_trl(self.stock, self.call | {"dataset": dataset}, str(report.reason))
        report.streamed = isinstance(prepared, IterableDataset)
        if isinstance(prepared, Dataset):
            report.rows_in, report.rows_out = len(self.dataset), len(prepared)
            report.list_unreadable(skipped_lines(self.dataset))
            if not self.call.get("packing") and len(prepared) < len(dataset):
                report.dropped["dropped by TRL"] = len(dataset) - len(prepared)
            warn_of_losses(report)
        return prepared


def warn_of_ignored(options: TRLOptions, reason: str, applied: tuple[str, ...] = ()) -> None:
    settings = [item for item in fields(options) if item.name not in (*_NOT_ABOUT_ROWS, *applied)]
    if ignored := [item.name for item in settings if getattr(options, item.name) != item.default]:
        warn(f"TRL's own preparation is used ({reason}), and it ignores {', '.join(ignored)}.")


def shuffled(dataset: AnyDataset, seed: int) -> AnyDataset:
    """As TRL does it, up to a size. Beyond it, whoever reads some neighbouring rows need not fetch every shard."""
    if not isinstance(dataset, Dataset):
        return dataset.shuffle(seed)
    # In memory, so that the cache holds nothing but its own entries.
    if len(runs := DatasetRows(dataset).cut(_RUN_BYTES, 1)) <= _FEW_RUNS:
        return dataset.shuffle(seed, keep_in_memory=True)
    rng = np.random.default_rng(seed)
    blocks = np.array_split(rng.permutation(runs), -(-len(runs) // _RUNS_TOGETHER))
    order = [rng.permutation(np.concatenate([np.arange(*run) for run in block])) for block in blocks]
    return dataset.select(np.concatenate(order), keep_in_memory=True)
