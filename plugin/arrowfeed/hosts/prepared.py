"""The settings that a prepared folder records, and what they mean for a config that trains on it.

A setting that the user did not write is the folder's. A config that asks for other lengths or packing gets them where
that is possible, and otherwise a warning.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from datasets import IterableDataset

from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.core.errors import DataError, warn
from arrowfeed.engine.folders import is_untouched, splits_at
from arrowfeed.engine.report import TOKENS_OUT, TOO_LONG, Report
from arrowfeed.hosts.prepared_labels import check_labels, loss_in_words, loss_to_follow
from arrowfeed.hosts.prepared_tokens import check_template, check_tokenizer
from arrowfeed.io.compat import shards_of
from arrowfeed.io.prepared import PreparedSplit, prepared_splits
from arrowfeed.settings.written import written_in

_CUTTING = ("max_length", "truncation_mode")
ROW_SETTINGS = (
    *_CUTTING,
    *("packing", "packing_strategy", "eval_packing", "split_long_texts", "join_temp_data_context_window"),
)
"""They say how examples become rows."""


def recorded_settings(args: Any) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ROW_SETTINGS if hasattr(args, name)}


def shuffle_seed(args: Any) -> int | None:
    """Return the seed with which the config shuffles the rows, or None if it does not."""
    return args.seed if getattr(args, "shuffle_dataset", False) else None


def settings_to_follow(data: Any, args: Any, kind: str, defaults: Any) -> dict[str, Any]:
    """Return the settings of the prepared folders behind `data` that take the place of the config's `defaults`."""
    splits = prepared_splits(data) or splits_at(data)
    if not splits or any(split.record.get("kind", kind) != kind for split in splits):
        return {}
    followed: dict[str, Any] = loss_to_follow(splits, args, kind)
    for name, default in recorded_settings(defaults).items():
        saved, *others = {_settings_in(split.record).get(name, default) for split in splits}
        is_open = not others and getattr(args, name, default) == default != saved
        if is_open and _gives_way(args, name, saved, splits[0]):
            followed[name] = saved
    return followed


def _gives_way(args: Any, name: str, saved: Any, split: PreparedSplit) -> bool:
    """Return whether a setting that has its default value takes the folder's. It may have been written out."""
    written = written_in(args)
    if not hasattr(args, name) or (written is not None and name not in written):
        return True
    own, opening = getattr(args, name), f"{split.folder} was prepared with {name}={saved!r}"
    if name not in _CUTTING:
        if written is not None:
            warn(f"{opening}, which cannot be undone. For {name}={own!r}, prepare the source data again.")
        return True
    if written is None and name == "max_length" and (saved is None or saved > own):
        warn(f"{opening}, but the config has {own}, which applies. To keep every row whole, set {name}={saved}.")
    return False


def _settings_in(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Release 0.1.0 recorded none, but its reports give the length of a packed row."""
    if "settings" in record:
        return record["settings"]
    capacity = record.get("reports", {}).get(record["splits"][0], {}).get("row_capacity")
    return {"max_length": capacity} if capacity else {}


def check_prepared(
    data: Any, processing_class: Any, args: Any, kind: str, *, source_settings: Mapping[str, Any] | None = None
) -> None:
    """Refuse rows of a prepared folder that are not what this tokenizer and config would make.

    `source_settings` are those of the data's entry, if it is a source of a mixture.
    """
    splits = prepared_splits(data)
    for split in splits:
        # A draft can learn from the labels that were made for SFT.
        is_lent = kind == "draft" and split.record.get("kind", "sft") == "sft"
        if not is_lent:
            _check_kind(split, kind)
        check_tokenizer(split, tokenizer_of(processing_class))
        check_template(split, processing_class)
        _warn_of_earlier_cuts(split, getattr(args, "max_length", None))
    check_labels(splits, args, kind, source_settings)


def _warn_of_earlier_cuts(split: PreparedSplit, max_length: int | None) -> None:
    saved = _settings_in(split.record).get("max_length")
    is_cut = split.report.get("tokens_cut") or split.report.get("trained_cut")
    has_lost = is_cut or TOO_LONG in (split.report.get("dropped") or ())
    if has_lost and saved is not None and (max_length is None or max_length > saved):
        warn(
            f"{split.folder} was prepared with max_length={saved}, and max_length={max_length} cannot bring back what "
            "was cut or dropped then. For longer rows, prepare the source data again."
        )


def _check_kind(split: PreparedSplit, kind: str) -> None:
    """Release 0.1.0 did not record it."""
    if (saved := split.record.get("kind", kind)) != kind:
        raise DataError(
            f"{split.folder} was prepared for {saved}, not {kind}. Give the source data instead. "
            f"To inspect it, add --format {saved}."
        )


def needs_no_change(dataset: Any, args: Any) -> bool:
    """Return whether this is a split of a local folder whose rows are cut, packed and ordered as the config asks."""
    splits = prepared_splits(dataset)
    if len(splits) != 1 or not is_untouched(dataset, splits[0]):
        return False
    record = splits[0].record
    # Earlier releases did not record the order, and their checkpoints were trained on rows that were arranged again.
    if "shuffle_seed" not in record or shuffle_seed(args) not in (None, record["shuffle_seed"]):
        return False
    return not _other_row_settings(record, args)


def _other_row_settings(record: Mapping[str, Any], args: Any) -> list[str]:
    saved = {name: value for name, value in record.get("settings", {}).items() if name in ROW_SETTINGS}
    return [f"{name}={value!r}" for name, value in saved.items() if getattr(args, name, value) != value]


def taken_as_prepared(dataset: Any, args: Any, name: str) -> tuple[Any, Report]:
    """Only the rows for training stay in their bucket."""
    splits = prepared_splits(dataset)
    for split in splits:
        if changed := _other_row_settings(split.record, args):
            is_cut_later = split.record.get("kind") in ("dpo", "kto") and getattr(args, "max_length", None)
            later = f", though the trainer cuts each batch to {args.max_length} tokens" if is_cut_later else ""
            warn(
                f"The {name} dataset was prepared with {' and '.join(changed)}, and is used as it is{later}. "
                "For other settings, prepare the source data again."
            )
    report = _earlier_report(splits, name)
    if isinstance(dataset, IterableDataset):
        report.streamed = True
    else:
        report.rows_out = len(dataset)
    return dataset if name == "train" or shards_of(dataset) is None else dataset.downloaded, report


def add_earlier_report(report: Report, dataset: Any) -> None:
    """Make the report of prepared rows that were cut or packed again start from their source data."""
    if not (splits := prepared_splits(dataset)):
        return
    earlier = _earlier_report(splits, report.name)
    report.reason = report.reason or earlier.reason
    report.sources, report.share_of, report.mixing = earlier.sources, earlier.share_of, earlier.mixing
    report.check = earlier.check or report.check  # That one compared the source data.
    weighted = max(report.weighted, earlier.weighted)
    # The earlier counts do not hold for a part of the rows.
    if report.rows_in == sum(split.report.get("rows_out", 0) for split in splits):
        rows_cut = max(report.rows_cut, earlier.rows_cut)  # A lower limit cuts the same rows again.
        report.add_source(earlier)
        report.rows_in, report.tokens_in, report.rows_cut = earlier.rows_in, earlier.tokens_in, rows_cut
    report.weighted = weighted


def _earlier_report(splits: Sequence[PreparedSplit], name: str) -> Report:
    """It names the loss that the rows have, since the config need not."""
    if not splits:
        return Report.from_dict({}, name)
    report = Report.from_dict(splits[0].report, name)
    for other in (Report.from_dict(split.report, name) for split in splits[1:]):
        report.add_source(other)
        report.add({"totals": {name: getattr(other, name) for name in TOKENS_OUT}})
    report.mixing = splits[0].record.get("mixing", {})
    if loss := loss_in_words(splits, splits[0].record.get("kind", "sft")):
        report.reason = f"{report.reason}, with {loss}"
    return report
