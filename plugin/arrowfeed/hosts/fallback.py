"""Leaving rows to TRL's own preparation: the repairs that they get first, and the errors if it cannot read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import pyarrow as pa
from datasets import Dataset, IterableDataset
from jinja2 import UndefinedError

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.notes import Notes
from arrowfeed.engine.job import CHUNK_BYTES
from arrowfeed.engine.report import Report
from arrowfeed.engine.streams import Batch, table_of_batch
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import locate_row
from arrowfeed.schema import repairs
from arrowfeed.schema.columns.unread import account_for_columns
from arrowfeed.settings.options import NO_MIXING, SFTOptions

Clean = Callable[[Any], list[dict[str, Any]]]
"""From what a job reads to one plain row for each input row."""


_OF_ANOTHER_LAYOUT = (KeyError, AttributeError, TypeError, UndefinedError)
_NOT_ABOUT_ROWS = (
    *("fast_prepare", "prepare_cache_dir", "executor", "print_report", "record_examples", "keep_columns"),
    *("check_packing", "fold_batches", "balance_ranks", "max_batch_tokens", "tree_rows", *NO_MIXING),
)


def warn_of_ignored(options: SFTOptions, reason: str, applied: tuple[str, ...] = ()) -> None:
    applied += ("split_turns",) * (options.split_turns is False)
    settings = [item for item in fields(SFTOptions) if item.name not in (*_NOT_ABOUT_ROWS, *applied)]
    if ignored := [item.name for item in settings if getattr(options, item.name) != item.default]:
        warn(f"TRL's own preparation is used ({reason}), and it ignores {', '.join(ignored)}.")


def refuse_weights(name: str, reason: str) -> None:
    """Raise for rows with weights that are left to TRL. Evaluation does not use weights."""
    if name == "train":
        raise DataError(
            f"TRL's own preparation is used ({reason}), and it would lose the weights in the data. "
            "Only arrowfeed's preparation applies them. To train without them, remove them from the data."
        )


def prepared_by_trl(stock: Callable[..., Any], call: dict[str, Any], reason: str) -> Any:
    """Call TRL's `_prepare_dataset`, and explain a failure to read the rows."""
    if call.get("formatting_func") is not None:  # The error may be that function's own.
        return stock(**call)
    try:
        prepared = stock(**call)
        if isinstance(prepared, IterableDataset):  # It would otherwise fail only at the first step.
            next(iter(prepared), None)
    except _OF_ANOTHER_LAYOUT as error:
        columns = getattr(call["dataset"], "column_names", None)
        raise unreadable_for_trl(str(call["dataset_name"]), columns, reason, error) from error
    return prepared


def unreadable_for_trl(name: str, columns: list[str] | None, reason: str, error: Exception) -> DataError:
    problem = f"{type(error).__name__}: {error}"
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
        problem = f"it looks for {error.args[0]!r}"
    found = f", whose columns are {columns}" if columns else ""
    fix = "Leave fast_prepare on, or write" if reason == "fast_prepare=False" else "Write"
    return DataError(
        f"TRL's own preparation is used ({reason}), and it cannot read the {name} dataset{found}: {problem}. "
        f"Only arrowfeed's preparation reads other layouts, such as Alpaca's. {fix} the rows in one of TRL's layouts."
    )


def repaired_for_trl(
    dataset: Any, head: pa.Table, job: Any, clean: Clean | None, on_bad_row: str, report: Report, kept: Sequence[str]
) -> Any:
    """Counts in `report` what is repaired and skipped: for a Dataset at once, and for a stream as it is read."""
    if clean is None:
        return dataset
    if isinstance(dataset, Dataset):
        rows = DatasetRows(dataset)
        for start, stop in rows.cut(CHUNK_BYTES, 1):
            _read(job, rows.read(start, stop), notes := Notes(), report.name)
            _record(notes, {row: locate_row(dataset, start + row) for row in notes.faults}, on_bad_row, report)
        is_sound = not (report.dropped or report.repaired)
    else:  # A stream is judged by its first rows, unless its bad rows are to be skipped.
        _read(job, head, notes := Notes(), report.name)
        _refuse_weights_in(notes, report)
        is_sound = not (notes.faults or notes.counts["repaired"] or on_bad_row == "skip")
    if job.shape.native and is_sound:
        return dataset
    rewrite = _Rewrite(job, clean, on_bad_row, None if isinstance(dataset, Dataset) else report, kept)
    options = {"batched": True, "with_indices": True, "remove_columns": head.column_names}
    return dataset.with_format(None).map(rewrite, **options)


def _read(job: Any, table: pa.Table, notes: Notes, name: str | None) -> Any:
    account_for_columns(table, job.shape, notes, is_trained=name == "train")
    job.drop_unwanted(table, notes)
    return job.read(table, notes)


def _record(notes: Notes, places: dict[int, str], on_bad_row: str, report: Report) -> None:
    for row, fault in notes.bad_rows().items():
        if on_bad_row == "error":
            raise fault.error(places[row])
        report.skipped.append(fault.describe(places[row]))
    notes.count_faults()
    report.add(notes.counts)
    _refuse_weights_in(notes, report)


def _refuse_weights_in(notes: Notes, report: Report) -> None:
    """TRL would also train the messages that have the weight 0."""
    if notes.counts["totals"].get("weighted") or notes.counts["repaired"].get(repairs.WEIGHT):
        refuse_weights(report.name, str(report.reason))


@dataclass(frozen=True)
class _Rewrite:
    job: Any
    clean: Clean
    on_bad_row: str
    report: Report | None
    kept: Sequence[str]
    counted: set[int] = field(default_factory=set)
    """The first rows of the batches so far, since a stream is read many times."""

    def __call__(self, batch: Batch, numbers: list[int]) -> Batch:
        notes = Notes()
        rows = self.clean(_read(self.job, table_of_batch(batch)[0], notes, self.report.name if self.report else None))
        if self.report is not None and numbers[0] not in self.counted:
            places = {row: f"row {numbers[row]} of the stream" for row in notes.faults}
            _record(notes, places, self.on_bad_row, self.report)
            self.counted.add(numbers[0])
        columns = {name: batch[name] for name in self.kept if name in batch}
        columns |= {name: [row[name] for row in rows] for name in rows[0]}
        usable = [at for at in range(len(rows)) if at not in notes.faults]
        return {name: [values[at] for at in usable] for name, values in columns.items()}
