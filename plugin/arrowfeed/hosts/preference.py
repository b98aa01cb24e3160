"""The settings of TRL's DPO, KTO and reward trainers, as jobs for the chain."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from arrowfeed.chat.renderer import variables_read
from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import TRACE
from arrowfeed.engine import chain
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.job import Run
from arrowfeed.engine.stage import Stage
from arrowfeed.engine.streams import Detect
from arrowfeed.hosts import compat
from arrowfeed.hosts.fallback import Clean
from arrowfeed.hosts.prepared import needs_no_change
from arrowfeed.hosts.sample_check import Row, SampleCheck, require_equal, with_single_ends
from arrowfeed.hosts.trl import TRLHost, shuffled_as_trl
from arrowfeed.io.compat import shards_of
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.planning.plan import Outcome
from arrowfeed.rows.trace import Trace
from arrowfeed.schema.clean_rows import clean_preferences
from arrowfeed.schema.preference_shapes import detect_preferences
from arrowfeed.tasks.packing import map_windows
from arrowfeed.tasks.preference import DPOJob, KTOJob, Limit, PreferenceJob, RewardJob
from arrowfeed.tasks.tokenizing import Tokenizing

_TEXT_COLUMNS = ("prompt", "completion", "KL_completion_ids")
# The KTO paper's range for the total weight of desirable examples over that of undesirable ones.
_BALANCED = (1, 4 / 3)


class _PreferenceHost(TRLHost):
    job_type: ClassVar[Any]
    columns: ClassVar[tuple[str, ...]]

    def detector(self, job: PreferenceJob | None = None) -> Detect:
        settings = self.shape_settings(template_variables=variables_read(self.processing_class))
        return partial(detect_preferences, settings=settings, method=self.job_type.kind)

    def job_for(self, head: pa.Table) -> PreferenceJob:
        shape = self.detector()(head)
        limit = Limit(self.settings.max_length, self.settings.truncation_mode)
        tokenizing = Tokenizing(self.processing_class, shape.sides[0], rules=compat.RULES)
        tokenizing.refuse_token(self.image_token)
        return self.job_type(shape, tokenizing, limit)

    def clean(self, job: PreferenceJob) -> Clean:
        return partial(clean_preferences, spell=job.tokenizing.spell)

    def compare(self, sample: pa.Table, job: PreferenceJob, run: Run) -> str:
        check = SampleCheck(sample, job, run, self.clean(job))
        settings: dict[str, Any] = {}
        if check.tokens_repaired:
            job, settings = job.without_limit(), {"max_length": None}
        theirs = check.through_trl(self.stock, self.stock_call(), [*self.columns, *_TEXT_COLUMNS], **settings)
        ours, theirs = check.through(job), self._kept_by_us(theirs, job.limit)
        if check.tokens_repaired:
            ours, theirs = (with_single_ends(rows, self.processing_class) for rows in (ours, theirs))
        require_equal(ours, theirs, self.columns)
        return check.passed("ids")

    def _kept_by_us(self, rows: list[Row], limit: Limit) -> list[Row]:
        return rows


class DPOHost(_PreferenceHost):
    kind, trainer_name, job_type = "dpo", "DPOTrainer", DPOJob
    columns = ("prompt_ids", "chosen_ids", "rejected_ids")

    def _kept_by_us(self, rows: list[Row], limit: Limit) -> list[Row]:
        def seen(row: Row, side: str) -> Sequence[int]:
            ids, length = [*row.get("prompt_ids", ()), *row.get(side, ())], limit.max_length
            return ids[-length:] if length and limit.truncation_mode == "keep_end" else ids[:length]

        return [row for row in rows if seen(row, "chosen_ids") != seen(row, "rejected_ids")]


class RewardHost(_PreferenceHost):
    kind, trainer_name, job_type = "reward", "RewardTrainer", RewardJob
    columns = ("chosen_ids", "rejected_ids")
    image_columns = frozenset()

    def prepares_again(self) -> bool:
        return shards_of(self.dataset) is None and not needs_no_change(self.dataset, self.settings.config)


class KTOHost(_PreferenceHost):
    kind, trainer_name, job_type = "kto", "KTOTrainer", KTOJob
    columns = ("prompt_ids", "completion_ids", "label")

    @property
    def has_kl_term(self) -> bool:
        return self.settings.config.loss_type != "apo_zero_unpaired"

    def trainer_attributes(self) -> dict[str, Any]:
        weights = {name: getattr(self.settings.config, name) for name in ("desirable_weight", "undesirable_weight")}
        return weights | {"calculate_KL": self.has_kl_term}

    def ready(self) -> Outcome | None:
        if record_of(self.dataset) and self.has_kl_term and "KL_completion_ids" not in self.dataset.features:
            raise DataError("This loss_type has a KL term, which the folder was prepared without. Prepare it again.")
        return super().ready()

    def last_steps(self, prepared: Any, run: Run) -> Any:
        if self.name == "train" and isinstance(prepared, Dataset):
            self._warn_if_unbalanced(prepared)
            prepared = shuffled_as_trl(prepared, self.settings.seed)
        batch_size = self.settings.config.per_device_train_batch_size
        return _with_kl_completions(prepared, batch_size, run) if self.has_kl_term else prepared

    def _warn_if_unbalanced(self, dataset: Dataset) -> None:
        config, shards = self.settings.config, shards_of(dataset)
        rows = DatasetRows(dataset, [name for name in ("label", TRACE) if name in dataset.column_names])
        bounds = list(pairwise(shards.starts.tolist())) if shards else [(0, len(dataset))]
        counts, weights = np.sum(list(rows.each(lambda own: _totals_by_label(rows.read(*own)), bounds)), axis=0)
        bad, good = weights
        ratio = (good or 1) * config.desirable_weight / ((bad or 1) * config.undesirable_weight)
        if good != bad and not _BALANCED[0] <= round(ratio, 2) <= _BALANCED[1]:
            low, high = (config.desirable_weight * bound / ratio for bound in _BALANCED)
            weighted = f", whose weights add up to {good:,g} and {bad:,g}" if (weights != counts).any() else ""
            warn(
                f"The data has {counts[1]:,.0f} desirable and {counts[0]:,.0f} undesirable examples{weighted}. "
                f"To balance them, set desirable_weight between {low:.2f} and {high:.2f}."
            )


def _totals_by_label(rows: pa.Table) -> list[np.ndarray]:
    """Return how many undesirable and desirable rows there are, and the total weight of each."""
    labels, weights = rows["label"].to_numpy().astype(np.int64), None
    if TRACE in rows.column_names:
        spans = Trace.from_arrow(rows[TRACE]).spans.field("weight")
        weights = spans.values[spans.offsets[1:] - 1]
    return [np.bincount(labels, minlength=2), np.bincount(labels, weights, minlength=2)]


def _with_kl_completions(dataset: Any, batch_size: int, run: Run) -> Any:
    """Gives each KTO row the completion of the row before it in its batch, from which the KL term is estimated."""
    if isinstance(dataset, IterableDataset):
        return dataset.map(_rotated, batched=True, batch_size=batch_size, input_columns="completion_ids")

    def mismatched(table: pa.Table) -> list[pa.Table]:
        rows = np.arange(len(table))
        before = np.where(rows % batch_size, rows, np.minimum(rows + batch_size, len(rows))) - 1
        table = table.drop_columns([name for name in table.column_names if name == "KL_completion_ids"])
        return [table.append_column("KL_completion_ids", table["completion_ids"].take(before))]

    source, stage = DatasetRows(dataset), Stage("kto", {"KL batch": batch_size})
    return map_windows(source, source.cut(chain.SHARD_BYTES, batch_size, strict=True), mismatched, stage, run.executor)


def _rotated(completions: list[list[int]]) -> dict[str, list[list[int]]]:
    return {"KL_completion_ids": completions[-1:] + completions[:-1]}
