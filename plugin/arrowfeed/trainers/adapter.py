"""One call of a TRL trainer's `_prepare_dataset`, answered by the pipeline where that is exact, else by TRL."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import fields
from itertools import chain, islice
from typing import Any, ClassVar, TypeAlias

import pyarrow as pa
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from arrowfeed.base.errors import DataError
from arrowfeed.base.forking import fork_safe
from arrowfeed.prepare.datasets import formatted_like
from arrowfeed.prepare.job import Job, Run
from arrowfeed.prepare.pipeline import prepare
from arrowfeed.prepare.report import Report
from arrowfeed.prepare.streams import Detect, prepare_stream, table_of_batch
from arrowfeed.sources.shards import Rows
from arrowfeed.trainers.fallback import Clean, repaired_for_the_host
from arrowfeed.trainers.options import HostOptions, options_of, run_for
from arrowfeed.trainers.sample_check import Mismatch, NothingToCompare, sample_of

AnyDataset: TypeAlias = Dataset | IterableDataset

HEAD_ROWS = 16
_NOT_ABOUT_ROWS = ("fast_prepare", "prepare_cache_dir", "print_report", "check_packing")


class Adapter(ABC):
    """`call` holds the arguments of `_prepare_dataset` by name, and `host` is TRL's own method."""

    parameters: ClassVar[tuple[str, ...]] = ("dataset", "processing_class", "args", "dataset_name")
    options_type: ClassVar[type[HostOptions]] = HostOptions

    def __init__(self, trainer: Any, host: Callable[..., Any], call: dict[str, Any]) -> None:
        self.trainer, self.host, self.call = trainer, host, call
        self.dataset, self.tokenizer, self.args = call["dataset"], call["processing_class"], call["args"]
        self.name = str(call["dataset_name"])
        self.options: Any = options_of(self.args, self.options_type)

    @abstractmethod
    def job_for(self, head: pa.Table) -> Job:
        """From the first rows. Called before any other step."""

    @abstractmethod
    def check(self, sample: pa.Table, job: Any, run: Run) -> str:
        """Compare a few rows with the host's result: say what was compared, or raise Mismatch."""

    @abstractmethod
    def clean(self, job: Any) -> Clean | None:
        """Writes the job's examples as the plain rows that the host reads. None if it needs the rows as they are."""

    @abstractmethod
    def detector(self, job: Any) -> Detect | None:
        """For a stream whose later rows have further columns. It is pickled, so it must not hold the trainer."""

    def rows(self, job: Any) -> Rows:
        return Rows(self.dataset)

    def stream(self, job: Any) -> IterableDataset:
        return self.dataset

    def finish(self, prepared: AnyDataset, job: Any, run: Run) -> AnyDataset:
        """Steps on the dataset as a whole, such as shuffling."""
        return prepared

    def prepare(self) -> tuple[AnyDataset, Report]:
        started = time.perf_counter()
        if reason := self._obstacle():
            prepared, report = self.on_the_host(self.dataset, reason)
        else:
            head = head_of(self.dataset, self.name)
            job = self.job_for(head)
            try:
                prepared, report = self._on_the_pipeline(head, job)
            except Mismatch as mismatch:
                warnings.warn(
                    f"arrowfeed and this release of TRL prepare a sample of the {self.name} dataset differently "
                    f"({mismatch}), so TRL's own, slower preparation is used. A newer arrowfeed may know this release.",
                    stacklevel=2,
                )
                clean = repaired_for_the_host(self.dataset, head, job, self.clean(job), self.options.on_bad_row)
                prepared, report = self.on_the_host(clean, "the sample check found a difference")
        report.seconds = time.perf_counter() - started
        return prepared, report

    def _obstacle(self) -> str | None:
        if not self.options.fast_prepare:
            return "fast_prepare=False"
        if not isinstance(self.tokenizer, PreTrainedTokenizerBase):
            return "a processor, not a tokenizer"
        if not isinstance(self.dataset, AnyDataset):
            return f"a {type(self.dataset).__name__}, not a Dataset"
        if isinstance(self.dataset, Dataset) and self.dataset.format["type"] == "custom":
            return "the dataset has a transform"
        if getattr(self.tokenizer, "sanitize_control_tokens", False):
            return "the tokenizer sanitizes control tokens"
        return None

    def _on_the_pipeline(self, head: pa.Table, job: Job) -> tuple[AnyDataset, Report]:
        run = run_for(self.args, self.name)
        source = self.stream(job) if isinstance(self.dataset, IterableDataset) else self.rows(job)
        if isinstance(source, Rows):
            with run.peers.together():
                check = self._checked(source, job, run)
                prepared, report = prepare(source, job, run)
                prepared = formatted_like(self.dataset, self.finish(prepared, job, run))
        else:
            head = head if source is self.dataset else head_of(source, self.name)
            check = self._checked(Rows(Dataset(head, fingerprint="head")), job, run)
            prepared, report = prepare_stream(source, head.column_names, job, run, self.detector(job))
            prepared = self.finish(prepared, job, run)
        report.check = check
        return prepared, report

    def _checked(self, rows: Rows, job: Job, run: Run) -> str:
        try:
            return self.check(sample_of(rows), job, run)
        except NothingToCompare as reason:
            return f"skipped, because {reason}"

    def on_the_host(self, dataset: AnyDataset, reason: str) -> tuple[AnyDataset, Report]:
        applied = (*_NOT_ABOUT_ROWS, *(() if dataset is self.dataset else ("dataset_columns", "on_bad_row")))
        settings = [item for item in fields(self.options) if item.name not in applied]
        if ignored := [item.name for item in settings if getattr(self.options, item.name) != item.default]:
            warnings.warn(
                f"TRL's own preparation is used ({reason}), and it ignores {', '.join(ignored)}.", stacklevel=2
            )
        with fork_safe(self.args.dataset_num_proc):
            prepared = self.host(**self.call | {"dataset": dataset})
        report = Report(name=self.name, path="host", reason=reason, streamed=isinstance(prepared, IterableDataset))
        if isinstance(prepared, Dataset):
            report.rows_in, report.rows_out = len(dataset), len(prepared)
        return prepared, report


def head_of(dataset: AnyDataset, name: str) -> pa.Table:
    if isinstance(dataset, Dataset):
        head = Rows(dataset).read(0, min(len(dataset), HEAD_ROWS))
    else:
        rows = list(islice(dataset.with_format(None), HEAD_ROWS))
        head, _ = table_of_batch({name: [row.get(name) for row in rows] for name in dict.fromkeys(chain(*rows))})
    if len(head) == 0:
        raise DataError(f"The {name} dataset has no rows. Check its path, its split and any filter.")
    return head


def shuffled(dataset: AnyDataset, seed: int) -> AnyDataset:
    # In memory, so that the cache holds nothing but its own entries.
    return dataset.shuffle(seed, keep_in_memory=True) if isinstance(dataset, Dataset) else dataset.shuffle(seed)
