"""What the hosts share whose reference is `_prepare_dataset` of a TRL trainer: SFT, DPO, KTO and reward training."""

import sys
from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from arrowfeed.chat.compat import image_token_of, takes_images, tokenizer_of
from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import IMAGE_REFS, LOSS_WEIGHTS, TRACE
from arrowfeed.core.parallel import fork_safe
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.job import Job, Run
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import Report, warn_of_losses
from arrowfeed.engine.streams import Detect, head_of
from arrowfeed.hosts import compat
from arrowfeed.hosts.fallback import Clean, prepared_by_trl, repaired_for_trl, warn_of_ignored
from arrowfeed.hosts.host import Host
from arrowfeed.hosts.prepared import taken_as_prepared
from arrowfeed.hosts.prepared_labels import check_weights_of
from arrowfeed.hosts.sample_check import outcome_of, sample_of
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import skipped_lines
from arrowfeed.io.prepared import prepared_splits
from arrowfeed.planning.earlier_weights import weighted_in_dataset
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan
from arrowfeed.schema.shapes import ShapeSettings
from arrowfeed.settings.options import with_settings
from arrowfeed.tasks.images.detection import warn_of_unread_images
from arrowfeed.tasks.packing import formatted_like

TRL_IMAGE_COLUMNS = frozenset({"image", "images"})
"""TRL leaves a dataset that has one of them to its vision collator."""

_RUN_BYTES, _FEW_RUNS, _RUNS_TOGETHER = 32 * 2**20, 256, 8


class TRLHost(Host):
    has_trace = True
    trainer_name: ClassVar[str]
    image_columns: ClassVar[frozenset[str]] = TRL_IMAGE_COLUMNS | {IMAGE_REFS}
    """A job for text would train rows that have one of these without their images."""

    @abstractmethod
    def job_for(self, head: pa.Table) -> Job: ...

    @abstractmethod
    def compare(self, sample: pa.Table, job: Any, run: Run) -> str:
        """Compare a few rows with TRL's result. Return what was compared, or raise `Mismatch`."""

    @abstractmethod
    def clean(self, job: Any) -> Clean | None:
        """Return what writes the job's examples as plain rows for TRL, or None if TRL needs the rows as they are."""

    @abstractmethod
    def detector(self, job: Any) -> Detect | None:
        """Return what finds the shape of a stream's later rows. It is pickled, so it must not hold the host."""

    def trainer_attributes(self) -> dict[str, Any]:
        """Return what TRL's constructor sets on the trainer for `_prepare_dataset` to read."""
        return {}

    def stock_call(self) -> dict[str, Any]:
        """Return the arguments of `_prepare_dataset`, by name."""
        config = with_settings(self.settings.config, {"assistant_only_loss": self.settings.assistant_only_loss})
        signature = compat.signature_of_prepare(self.trainer_name)
        call = compat.call_of_prepare(signature, self.dataset, self.processing_class, self.settings, self.name)
        return call | {"args": config}

    @property
    def stock(self) -> Callable[..., Any]:
        """TRL's own `_prepare_dataset`, which runs without a trainer or a model."""
        tokenizer = tokenizer_of(self.processing_class)
        return compat.stock_method(self.trainer_name, compat.PREPARE, tokenizer, self.trainer_attributes())

    @property
    def image_token(self) -> int | None:
        """The model's, if text must not hold it."""
        is_for_images = self.kind in ("sft", "dpo") and not self.settings.has_own_collator
        return image_token_of(self.processing_class) if is_for_images and takes_images(self.processing_class) else None

    def shape_settings(self, **settings: Any) -> ShapeSettings:
        columns = self.settings.columns
        # The recipe that prepared a folder also trains on it, and its mapping was for the source's columns.
        if columns and self.is_prepared and not set(columns.values()) <= set(self.head.column_names):
            columns = self._mapping_of_prepared(columns)
        return ShapeSettings(
            columns=columns,
            is_evaluation=self.name != "train",
            as_chat=self.settings.as_chat,
            kept=self.kept,
            has_chat_template=bool(self.processing_class.chat_template),
            **settings,
        )

    @property
    def is_prepared(self) -> bool:
        return bool(record_of(self.dataset)) or TRACE in self.head.column_names

    def _mapping_of_prepared(self, columns: dict[str, str]) -> dict[str, str] | None:
        """Prepared rows lack the column of their weights. Only pairs are read from their text again."""
        parts = {key: name for key, name in columns.items() if key != "weight"}
        return parts if self.kind != "sft" and set(parts.values()) <= set(self.head.column_names) else None

    @property
    def weighs_prepared_rows(self) -> bool:
        """Whether the mapping names a weight that the rows of a prepared folder have not been given yet."""
        name = (self.settings.columns or {}).get("weight")
        return self.name == "train" and name is not None and name in self.column_names

    @property
    def column_names(self) -> list[str]:
        """A stream may not know them, and the first rows of a folder at a URL would have to be fetched."""
        return self.dataset.column_names or self.head.column_names

    def check_folder(self, *, is_mixed: bool) -> None:
        super().check_folder(is_mixed=is_mixed)
        if self.name == "train" and (splits := prepared_splits(self.dataset)):
            check_weights_of(splits, self.column_names, self.settings.config, self.kind)

    @property
    def kept(self) -> tuple[str, ...]:
        return tuple(name for name in self.settings.keep_columns or () if name != LOSS_WEIGHTS)

    def inputs(self, job: Any) -> DatasetRows:
        return DatasetRows(self.dataset, [name for name in self.dataset.column_names if name in job.inputs])

    def stream(self, job: Any) -> IterableDataset:
        return self.dataset

    def sample(self, part: SourceJob) -> pa.Table:
        """The user's other columns are included where they are kept, because they may change what TRL does."""
        return sample_of(part, with_other_columns=part.job.keeps_columns)

    def ready(self) -> Outcome | None:
        if not record_of(self.dataset) or self.prepares_again() or self.weighs_prepared_rows:
            return None
        dataset, report = taken_as_prepared(self.dataset, self.settings.config, self.name)
        return Outcome(dataset=dataset, report=report)

    def prepares_again(self) -> bool:
        """Return whether the rows of a prepared folder are to be cut or packed under these settings."""
        return False

    def obstacle(self) -> str | None:
        tokenizer = tokenizer_of(self.processing_class)
        if not self.settings.fast_prepare:
            return "fast_prepare=False"
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            return f"a {type(self.processing_class).__name__}, not a tokenizer"
        if getattr(tokenizer, "sanitize_control_tokens", False):
            return "the tokenizer sanitizes control tokens"
        return unreadable_as_arrow(self.dataset)

    def part(self) -> SourceJob:
        self._check_images()
        self._check_kept()
        self._warn_of_unapplied_weight()
        job, head = self.job_for(self.head), self.head
        inputs = self.inputs(job) if isinstance(self.dataset, Dataset) else self.stream(job)
        if isinstance(inputs, IterableDataset) and inputs is not self.dataset:
            head = head_of(inputs, self.name)
        run = self.settings.run(self.name)
        return SourceJob(
            source=self.source, job=job, run=run, inputs=inputs, head=head, detect=self.detector(job), kept=self.kept
        )

    def _check_kept(self) -> None:
        columns = self.head.column_names
        for name in self.kept if TRACE not in columns else ():  # A trace may hold them.
            if name not in columns:
                raise DataError(f"keep_columns has {name!r}, but the columns of the {self.name} dataset are {columns}.")

    def _warn_of_unapplied_weight(self) -> None:
        """Only a folder records which column gave its weights. Those of other prepared rows may all have been 1."""
        name, columns = (self.settings.columns or {}).get("weight"), self.head.column_names
        if name is None or name in columns or TRACE not in columns or self.name != "train":
            return
        is_stored = isinstance(self.dataset, Dataset)
        if is_stored and not prepared_splits(self.dataset) and not weighted_in_dataset(self.dataset):
            warn(
                f"dataset_columns maps 'weight' to {name!r}, but the rows were prepared before, and have neither that "
                "column nor any weight. Give the source data instead."
            )

    def _check_images(self) -> None:
        found = self.image_columns.intersection(self.head.column_names)
        if found and not self.settings.has_own_collator:
            raise DataError(
                f"The {self.name} dataset has the column {min(found)!r}, but images are prepared only for SFT and DPO, "
                "and need the model's processor. To prepare the text alone, remove that column."
            )
        if self.image_token is not None:
            warn_of_unread_images(self.dataset, self.settings.columns, self.name)

    def check(self, part: SourceJob) -> str:
        sample = self.sample(part)
        return outcome_of(lambda: self.compare(sample, part.job, part.run), self.name)

    def finish(self, outcome: Outcome, plan: SplitPlan) -> Outcome:
        dataset = self.last_steps(outcome.dataset, plan.run)
        if plan.takes_one_source_whole and isinstance(dataset, Dataset):
            dataset = formatted_like(self.dataset, dataset)
        return replace(outcome, dataset=dataset)

    def last_steps(self, prepared: Any, run: Run) -> Any:
        return prepared

    def fall_back(self, report: Report, part: SourceJob | None = None) -> Any:
        dataset, settings, reason = self.dataset, self.settings, str(report.reason)
        self._refuse_what_trl_would_lose(reason)
        if part is not None:
            dataset = repaired_for_trl(
                dataset, self.head, part.job, self.clean(part.job), settings.on_bad_row, report, self.kept
            )
        warn_of_ignored(
            settings, reason, () if dataset is self.dataset else ("dataset_columns", "on_bad_row", "as_chat")
        )
        stock, call = self.stock, self.stock_call() | {"dataset": dataset}
        # TRL's barriers would hang a rank that is the only one to make this call.
        barriers = nullcontext() if Peers.current().are_waited_for else compat.alone(sys.modules[stock.__module__])
        with barriers, fork_safe(settings.config.dataset_num_proc):
            prepared = prepared_by_trl(stock, call, reason)
        report.streamed = isinstance(prepared, IterableDataset)
        if isinstance(prepared, Dataset):
            report.rows_in, report.rows_out = len(self.dataset), len(prepared)
            report.list_unreadable([] if self.source.is_held_out else skipped_lines(self.dataset))
            if not call.get("packing") and len(prepared) < len(dataset):
                report.dropped["dropped by TRL"] = len(dataset) - len(prepared)
            warn_of_losses(report)
        return prepared

    def _refuse_what_trl_would_lose(self, reason: str) -> None:
        if self.name == "train" and "weight" in (self.settings.columns or {}):
            lost = "the weight in dataset_columns"
        elif self.kept and self.settings.packs(self.name):
            lost = "keep_columns under packing"
        else:
            return
        raise ValueError(f"Only arrowfeed's own preparation applies {lost}, and it is not used here ({reason}).")


def unreadable_as_arrow(dataset: Any) -> str | None:
    """Return why no job can read these rows, or None if one can."""
    if not isinstance(dataset, Dataset | IterableDataset):
        return f"a {type(dataset).__name__}, not a Dataset"
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        return "the dataset has a transform"
    return None


def shuffled_as_trl(dataset: Any, seed: int) -> Any:
    """Shuffle as TRL does, up to a size. Beyond it, whoever reads some neighbouring rows need not fetch every shard."""
    if not isinstance(dataset, Dataset):
        return dataset.shuffle(seed)
    # In memory, so that the cache holds nothing but its own entries.
    if len(runs := DatasetRows(dataset).cut(_RUN_BYTES, 1)) <= _FEW_RUNS:
        return dataset.shuffle(seed, keep_in_memory=True)
    rng = np.random.default_rng(seed)
    blocks = np.array_split(rng.permutation(runs), -(-len(runs) // _RUNS_TOGETHER))
    order = [rng.permutation(np.concatenate([np.arange(*run) for run in block])) for block in blocks]
    return dataset.select(np.concatenate(order), keep_in_memory=True)
