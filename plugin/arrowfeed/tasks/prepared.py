"""The settings that a prepared folder records, and what they mean for a config that trains on it.

A config that leaves a setting at its default takes the folder's. One that asks for other labels than the folder has is
refused, because ids cannot be labelled again. One that asks for other lengths or packing gets them where that is
possible, and otherwise a warning.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.core.errors import DataError, warn
from arrowfeed.engine.folders import PreparedSplit, is_untouched, prepared_splits, record_of, splits_at
from arrowfeed.engine.report import Report
from arrowfeed.io.compat import shards_of
from arrowfeed.tasks.options import IMPLY_ASSISTANT_ONLY, read_setting
from arrowfeed.tasks.prepared_tokens import check_template, check_tokenizer

ROW_SETTINGS = (
    *("max_length", "truncation_mode", "packing", "packing_strategy", "eval_packing"),
    *("split_long_texts", "join_temp_data_context_window"),
)
"""They say how examples become rows."""
LOSS_SETTINGS: dict[str, dict[str, Any]] = {
    "sft": {"last_turn_only": False, "split_turns": False, "assistant_only_loss": False, "completion_only_loss": None},
    "draft": {"train_only_last_turn": False},
}
"""They say together which tokens are trained. Each has its default here."""
_TEXT_SETTINGS = {"as_chat": False, "is_preformatted": False, "chat_template": None}
_FOR_CHATS = ("assistant_only_loss", *IMPLY_ASSISTANT_ONLY)


def recorded_settings(args: Any, kind: str) -> dict[str, Any]:
    rows = {name: getattr(args, name) for name in ROW_SETTINGS if hasattr(args, name)}
    return rows | _loss_of(args, kind) | _text_settings_of(args, kind)


def shuffle_seed(args: Any) -> int | None:
    """Return the seed with which the config shuffles the rows, or None if it does not."""
    return args.seed if getattr(args, "shuffle_dataset", False) else None


def _loss_of(args: Any, kind: str) -> dict[str, Any]:
    loss = {name: read_setting(args, name, default) for name, default in LOSS_SETTINGS.get(kind, {}).items()}
    if any(loss.get(name) for name in IMPLY_ASSISTANT_ONLY):
        loss["assistant_only_loss"] = True
    return loss


def _text_settings_of(args: Any, kind: str) -> dict[str, Any]:
    names = list(_TEXT_SETTINGS) if kind == "draft" else ["as_chat"]
    return {name: read_setting(args, name, _TEXT_SETTINGS[name]) for name in names}


def _chooses_a_loss(args: Any, kind: str, given: Collection[str] = ()) -> bool:
    """A default counts as a choice only where it is known to have been written."""
    defaults = LOSS_SETTINGS.get(kind, {})
    written = {*given, *(getattr(args, "dataset_kwargs", None) or ())}
    return _loss_of(args, kind) != defaults or not written.isdisjoint(defaults)


def settings_to_follow(data: Any, args: Any, kind: str, defaults: Any) -> dict[str, Any]:
    """Return the settings of the prepared folders behind `data` that the config has left at their `defaults`."""
    records = [split.record for split in prepared_splits(data) or splits_at(data)]
    if not records or any(record.get("kind", kind) != kind for record in records):
        return {}
    unset = {name: getattr(defaults, name) for name in ROW_SETTINGS if hasattr(defaults, name)}
    unset = {name: default for name, default in unset.items() if getattr(args, name, default) == default}
    if not _chooses_a_loss(args, kind):
        unset |= LOSS_SETTINGS.get(kind, {})
    followed = {}
    for name, default in unset.items():
        values = {_settings_in(record).get(name, default) for record in records}
        if len(values) == 1 and default not in values:
            followed[name] = values.pop()
    return followed


def _settings_in(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Release 0.1.0 recorded none, but its reports give the length of a packed row."""
    if "settings" in record:
        return record["settings"]
    capacity = record.get("reports", {}).get(record["splits"][0], {}).get("row_capacity")
    return {"max_length": capacity} if capacity else {}


def following(data: Any, args: Any, kind: str, defaults: Any) -> Any:
    """Return the config, or a copy of it that has taken settings from a prepared folder."""
    followed = settings_to_follow(data, args, kind, defaults)
    if followed and read_setting(args, "fast_prepare", True):
        args = copy.copy(args)
        vars(args).update(followed)
    return args


def check_prepared(
    data: Any, processing_class: Any, args: Any, kind: str, *, source_settings: Mapping[str, Any] | None = None
) -> None:
    """Refuse rows of a prepared folder that are not what this tokenizer and config would make.

    `source_settings` are those of the data's entry, if it is a source of a mixture.
    """
    for split in prepared_splits(data):
        # A draft can learn from the labels that were made for SFT.
        is_lent = kind == "draft" and split.record.get("kind", "sft") == "sft"
        if not is_lent:
            _check_kind(split, kind)
        check_tokenizer(split, tokenizer_of(processing_class))
        check_template(split, processing_class)
        # The top level of a mixture has settings for chats that do not apply to its other sources.
        is_exempt = source_settings is not None and not holds_chats(split)
        if _chooses_a_loss(args, kind, source_settings or ()):
            loss = _loss_of(args, kind)
            _check_loss(split, {name: loss[name] for name in loss if not (is_exempt and name in _FOR_CHATS)})
        for name, value in _text_settings_of(args, kind).items():
            saved = split.record.get("settings", {}).get(name, value)
            if value != _TEXT_SETTINGS[name] and value != saved and not is_exempt:
                raise _other_setting(split, name, saved, value)


def holds_chats(split: PreparedSplit) -> bool:
    return any(report.get("template") for report in split.record.get("reports", {}).values())


def _check_kind(split: PreparedSplit, kind: str) -> None:
    """Release 0.1.0 did not record it."""
    if (saved := split.record.get("kind", kind)) != kind:
        raise DataError(
            f"{split.folder} was prepared for {saved}, not {kind}. Give the source data instead. "
            f"To inspect it, add --format {saved}."
        )


def _check_loss(split: PreparedSplit, asked: Mapping[str, Any]) -> None:
    """Where an earlier release did not record a setting, the share of trained tokens may still show it."""
    saved, trains_all = split.record.get("settings", {}), split.report.get("share_trained") == 1
    unknown = []
    for name, value in asked.items():
        if name == "completion_only_loss":
            # Left at None, it is on wherever there is a completion.
            agrees = (value is False) == (saved.get(name, value) is False) or (value is False and trains_all)
            if not agrees:
                raise _other_setting(split, name, saved[name], value)
        elif name in saved:
            if saved[name] != value:
                raise _other_setting(split, name, saved[name], value)
        elif value and (trains_all or (saved.get("assistant_only_loss") is False and name in _FOR_CHATS)):
            raise _other_setting(split, name, False, value)
        elif value:
            unknown.append(name)
    if unknown:
        warn(
            f"{split.folder} does not record whether it was prepared with {' and '.join(unknown)}, and its labels "
            "are trained as they are. To be sure of them, prepare the source data again."
        )


def _other_setting(split: PreparedSplit, name: str, saved: Any, asked: Any) -> DataError:
    return DataError(
        f"{split.folder} was prepared with {name}={saved!r}, but this run has {name}={asked!r}, which cannot be "
        f"applied to token ids. Set {name}={saved!r}, or prepare the source data again."
    )


def loss_of_sources(entries: Any, kind: str) -> list[dict[str, Any]]:
    """Return the settings for the loss that each entry of a recipe's `datasets` has of its own."""
    names = LOSS_SETTINGS.get(kind, {})
    written = [entry if isinstance(entry, Mapping) else {} for entry in entries or ()]
    return [{name: entry[name] for name in names if entry.get(name) is not None} for entry in written]


def check_sources(data: Any, entries: Sequence[Any], kind: str) -> None:
    """For a recipe that names a prepared folder in the place of its `datasets`, which are then not read."""
    asked = loss_of_sources(entries, kind)
    for split in prepared_splits(data):
        pairs = zip(split.record.get("sources", ()), asked, strict=False)
        for number, (saved, own) in enumerate(pairs, 1):
            for name in LOSS_SETTINGS.get(kind, {}):
                if saved.get(name) != own.get(name):
                    raise DataError(
                        f"Entry {number} of `datasets` has {name}={own.get(name)!r}, but {split.folder} was prepared "
                        f"with {name}={saved.get(name)!r} there. Change it back, or prepare the source data again."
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
            warn(
                f"The {name} dataset was prepared with {' and '.join(changed)}, and is used as it is. "
                "For other settings, prepare the source data again."
            )
    report = Report.from_dict(splits[0].report if splits else {}, name)
    for other in (Report.from_dict(split.report, name) for split in splits[1:]):
        report.add_source(other)
        report.add({"totals": {"tokens_out": other.tokens_out, "tokens_trained": other.tokens_trained}})
    report.rows_out, report.reason = len(dataset), _origin_of(record_of(dataset))
    return dataset if name == "train" or shards_of(dataset) is None else dataset.downloaded, report


def _origin_of(record: Mapping[str, Any]) -> str:
    """The report names the loss that the rows have, since the config need not."""
    saved, defaults = record.get("settings", {}), LOSS_SETTINGS.get(record.get("kind", ""), {})
    chosen = [f"{name}={saved[name]!r}" for name, default in defaults.items() if saved.get(name, default) != default]
    return f"prepared earlier, with {' and '.join(chosen)}" if chosen else "prepared earlier"
