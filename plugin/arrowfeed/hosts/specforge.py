"""SpecForge's dataset builder on the driver for stored data: one pass, no fork, and no torch until a row is read."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.utils import are_progress_bars_disabled

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.ragged import Ragged
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.job import Run
from arrowfeed.engine.report import Report, warn_of_losses
from arrowfeed.engine.store import open_store
from arrowfeed.hosts.draft_check import check_draft
from arrowfeed.hosts.sample_check import Mismatch
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.planning.parts import MixedSource, SourceJob
from arrowfeed.planning.plan import SplitPlan
from arrowfeed.planning.stored import run_stored
from arrowfeed.schema.columns.unread import unread_columns
from arrowfeed.schema.shapes import ExampleShape
from arrowfeed.tasks.draft.job import DraftJob, DraftSettings, unnested

_ROWS_PER_BATCH = 1000


def build_eagle3_dataset(
    dataset: Dataset,
    tokenizer: Any,
    chat_template: str | None = None,
    max_length: int | None = 2048,
    shuffle_seed: int | None = 42,
    num_proc: int | None = 8,
    cache_dir: str | None = None,
    cache_key: str | None = None,
    is_preformatted: bool | None = False,
    train_only_last_turn: bool | None = False,
    minimum_valid_tokens: int | None = None,
    loss_mask_filter: Callable[[Any], bool] | None = None,
) -> Dataset:
    """Shuffled rows of `input_ids`, `loss_mask` and `attention_mask`, each read as a tensor of shape [1, n].

    `dataset` has the column `conversations`, or with `is_preformatted` the column `text`. `chat_template` is a name in
    SpecForge's registry, or None for the tokenizer's own template. `num_proc` and `cache_key` have no effect: work
    runs on threads, and the cache is keyed by content. A row that cannot be read is left out with a warning.
    """
    if loss_mask_filter is not None and not callable(loss_mask_filter):
        raise TypeError(f"loss_mask_filter is {loss_mask_filter!r}, but must be a function or None.")
    settings = DraftSettings(
        chat_template=chat_template,
        max_length=tokenizer.model_max_length
        if max_length is None and tokenizer.model_max_length < 2**31
        else max_length,
        is_preformatted=bool(is_preformatted),
        train_only_last_turn=bool(train_only_last_turn),
        minimum_valid_tokens=minimum_valid_tokens or 0,
    )
    job = _SpecForgeJob(tokenizer, _specforge_shape(dataset, settings), settings)
    run = Run(on_bad_row="skip", executor=Executor(open_store(cache_dir)))
    source = MixedSource(alias=run.name, dataset=dataset)
    part = SourceJob(source=source, job=job, run=run, inputs=job.rows_of(dataset), head=DatasetRows(dataset).read(0, 0))
    # Without a seed the order follows numpy's global one, so that ranks agree.
    seed = np.random.randint(2**31) if shuffle_seed is None else shuffle_seed
    outcome = run_stored(SplitPlan(parts=[part], run=run, shuffle_seed=seed))
    # The check comes second, so that the rows are rendered while the tokenizer's engine loads.
    try:
        check = check_draft(part)
    except Mismatch as mismatch:
        warn(
            f"arrowfeed and this release of SpecForge prepare a sample differently ({mismatch}), so SpecForge's own, "
            "slower parser is used. A newer arrowfeed may know this release."
        )
        check, part = None, replace(part, job=job.by_specforge("the sample check found a difference"))
        outcome = run_stored(SplitPlan(parts=[part], run=run, shuffle_seed=seed))
    prepared, report = outcome.dataset, outcome.report
    report.check = check
    if loss_mask_filter is not None:
        prepared = _filtered(prepared, loss_mask_filter, report)
    _tell(report)
    prepared.set_format("torch")  # In place, because `with_format` copies the dataset.
    return prepared


def masked_batches(dataset: Dataset) -> Iterator[tuple[Ragged, np.ndarray]]:
    """Yield the ids of prepared rows, in either shape, with the loss mask of their values."""
    rows = DatasetRows(dataset, ["input_ids", "loss_mask"])
    for start in range(0, len(rows), _ROWS_PER_BATCH):
        ids, mask = map(Ragged.from_arrow, unnested(rows.read(start, min(start + _ROWS_PER_BATCH, len(rows)))).columns)
        yield ids, mask.values == 1


class _SpecForgeJob(DraftJob):
    kind = "specforge"

    def table(self, columns: dict[str, pa.Array]) -> pa.Table:
        ids, one_each = columns["input_ids"], np.arange(len(columns["input_ids"]) + 1, dtype=np.int32)
        ones = type(ids).from_arrays(ids.offsets, np.ones(len(ids.values), np.int8))
        flat = {"input_ids": ids, "loss_mask": columns["loss_mask"].cast(pa.list_(pa.int64())), "attention_mask": ones}
        return pa.table({name: pa.ListArray.from_arrays(one_each, lists) for name, lists in flat.items()})


def _specforge_shape(dataset: Dataset, settings: DraftSettings) -> ExampleShape:
    if not isinstance(dataset, Dataset):
        raise TypeError(f"The dataset is a {type(dataset).__name__}, but must be a datasets.Dataset. Give one split.")
    column = "text" if settings.is_preformatted else "conversations"
    if column not in dataset.column_names:
        raise DataError(
            f"With is_preformatted={settings.is_preformatted} the column {column!r} is read, but the columns are "
            f"{dataset.column_names}. Rename yours with `rename_column`."
        )
    if settings.is_preformatted:
        return ExampleShape(kind="text", names={"text": "text"}, native=True)
    names = {name: name for name in (column, "tools") if name in dataset.features}
    unread = unread_columns(dataset.column_names, list(names))
    return ExampleShape(kind="chat", names=names, native=True, unread=unread)


def _filtered(dataset: Dataset, keep: Callable[[Any], bool], report: Report) -> Dataset:
    masks = (ids.with_values(mask.view(np.int8)) for ids, mask in masked_batches(dataset))
    kept = np.flatnonzero([keep([batch[row].tolist()]) for batch in masks for row in range(len(batch))])
    if len(kept) == len(dataset):
        return dataset
    report.dropped["loss_mask_filter"], report.rows_out = len(dataset) - len(kept), len(kept)
    return dataset.select(kept, keep_in_memory=True)


def _tell(report: Report) -> None:
    if report.skipped and not report.rows_out:
        raise DataError(f"No row can be used. The first fault is at {report.skipped[0]}")
    if report.skipped:
        warn(f"{len(report.skipped):,} bad rows were left out. One is at {report.skipped[0]}")
    warn_of_losses(report)
    if not are_progress_bars_disabled():
        print(report, file=sys.stderr)
