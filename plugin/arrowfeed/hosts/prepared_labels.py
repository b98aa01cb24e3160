"""The settings that made the ids and labels of each source in a prepared folder, which cannot be applied again.

A source records the settings that applied to it, whether they came from the config or from its entry of a mixture.
Those that mean nothing for its shape are left out, and one that an earlier release did not record is None.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import TRACE
from arrowfeed.io.prepared import PreparedSplit, prepared_splits
from arrowfeed.schema.repairs import SPLIT
from arrowfeed.settings.options import (
    IMPLY_ASSISTANT_ONLY,
    check_switch,
    column_mapping,
    entry_settings,
    is_on,
    read_setting,
    with_settings,
)
from arrowfeed.settings.written import RECIPE_ENTRIES, written_in

_ASSISTANT_ONLY, _COMPLETION_ONLY, _SPLIT_TURNS = "assistant_only_loss", "completion_only_loss", "split_turns"
_FOR_CHATS = (*IMPLY_ASSISTANT_ONLY, _ASSISTANT_ONLY)
_LOSS_SETTINGS = {"sft": (*_FOR_CHATS, _COMPLETION_ONLY), "draft": ("train_only_last_turn",)}
_TEXT_SETTINGS = {"as_chat": False, "is_preformatted": False, "chat_template": None}
_FOR_SHAPE = {
    "text": (),
    "text_pairs": (_COMPLETION_ONLY, "as_chat"),
    "chat": _FOR_CHATS,
    "chat_pairs": (*_FOR_CHATS, _COMPLETION_ONLY),
}

LabelSettings = dict[str, Any]


def describe_source(dataset: Any, args: Any, kind: str, shape: str | None, alias: str | None) -> list[LabelSettings]:
    """Return the record of a source, whose alias is None outside a mixture. A prepared one may have several."""
    settings = _loss_of(args, kind) | _text_settings_of(args, kind)
    settings = {name: settings[name] for name in _FOR_SHAPE.get(shape or "", settings)}
    weight = {"weight_column": name} if (name := _weight_column_of(args)) else {}
    # Rows that were prepared before keep their labels, whatever this config says.
    earlier = [source for split in prepared_splits(dataset) for source in sources_of(split, kind)]
    return [source | weight | {"alias": alias or source.get("alias")} for source in earlier or [settings]]


def _weight_column_of(args: Any) -> str | None:
    return (column_mapping(read_setting(args, "dataset_columns", None)) or {}).get("weight")


def check_weights_of(splits: Sequence[PreparedSplit], columns: Collection[str], args: Any, kind: str) -> None:
    """Refuse training rows that have lost their weights, or the column of a weight that they were not given."""
    name = _weight_column_of(args)
    for split in splits:
        if split.report.get("weighted") and TRACE not in columns:
            raise DataError(
                f"{split.folder} was prepared with weights, but the rows have lost their column {TRACE!r}. Keep it, "
                "or prepare the source data without weights."
            )
        is_applied = any(source.get("weight_column") == name for source in sources_of(split, kind))
        if name and name not in columns and not is_applied:
            raise DataError(
                f"{split.folder} was prepared without the weights in {name!r}, and does not have that column. "
                "Prepare the source data again, or take the weight out of dataset_columns."
            )


def sources_of(split: PreparedSplit, kind: str) -> list[LabelSettings]:
    sources = split.record.get("labels", {}).get(split.name) or [_as_earlier_releases_tell(split)]
    if kind == "draft" and split.record.get("kind", "sft") == "sft":
        return [{"train_only_last_turn": source.get("last_turn_only", False)} | source for source in sources]
    return sources


def _as_earlier_releases_tell(split: PreparedSplit) -> LabelSettings:
    """They recorded at most some of the config's settings, which the entries of a mixture may have overridden."""
    record, report = split.record, split.report
    is_mixed = any(len(own.get("sources", ())) > 1 for own in record.get("reports", {}).values())
    saved = {} if is_mixed else record.get("settings", {})
    source = {name: saved.get(name) for name in _LOSS_SETTINGS.get(record.get("kind", "sft"), ())}
    if _COMPLETION_ONLY in saved:
        source[_COMPLETION_ONLY] = saved[_COMPLETION_ONLY] is not False
    if report.get("tokenizer") and not report.get("template") and _ASSISTANT_ONLY in source:  # It is plain text.
        return {_COMPLETION_ONLY: source[_COMPLETION_ONLY]}
    if _ASSISTANT_ONLY in source and (saved.get(_ASSISTANT_ONLY) is False or report.get("share_trained") == 1):
        source |= dict.fromkeys(_FOR_CHATS, False)
    return source


def has_chats(sources: Sequence[LabelSettings]) -> bool:
    """Return whether any of these sources for SFT may be conversations."""
    return any(_ASSISTANT_ONLY in source for source in sources)


def _loss_of(args: Any, kind: str) -> dict[str, Any]:
    loss: dict[str, Any] = {name: bool(read_setting(args, name, False)) for name in _LOSS_SETTINGS.get(kind, ())}
    if kind == "sft":
        loss[_SPLIT_TURNS] = check_switch(_SPLIT_TURNS, read_setting(args, _SPLIT_TURNS, "auto"))
        loss[_ASSISTANT_ONLY] = any(is_on(loss[name]) for name in _FOR_CHATS)
        # Left at None, it is on wherever there is a completion.
        loss[_COMPLETION_ONLY] = read_setting(args, _COMPLETION_ONLY, None) is not False
    return loss


def _text_settings_of(args: Any, kind: str) -> dict[str, Any]:
    names = list(_TEXT_SETTINGS) if kind == "draft" else ["as_chat"]
    return {name: read_setting(args, name, _TEXT_SETTINGS[name]) for name in names}


def _chooses_a_loss(args: Any, kind: str, entry: Collection[str] = ()) -> bool:
    """A default counts as a choice only where it is known to have been written."""
    names = _LOSS_SETTINGS.get(kind, ())
    if not set(entry).union(*_entries_of(args).values()).isdisjoint(names):
        return True
    written = {_COMPLETION_ONLY, *(getattr(args, "dataset_kwargs", None) or ())}  # The default of that one is None.
    if not read_setting(args, "skip_prepare_dataset", False):  # With that, TRL needs `assistant_only_loss` off.
        written.update(written_in(args) or ())
    values = {name: read_setting(args, name, None) for name in names}
    return any(is_on(value) or (value is False and name in written) for name, value in values.items())


def _entries_of(args: Any) -> dict[str, dict[str, Any]]:
    return getattr(args, RECIPE_ENTRIES, None) or {}


def note_entries(args: Any, entries: Mapping[str, Mapping[str, Any]], kind: str) -> None:
    """For a recipe that names a prepared folder in the place of its `datasets`, which are then not read."""
    names = (*_LOSS_SETTINGS.get(kind, ()), *_TEXT_SETTINGS)
    vars(args)[RECIPE_ENTRIES] = {
        alias: {name: entry[name] for name in names if entry.get(name) is not None} for alias, entry in entries.items()
    }


def _unusual(source: LabelSettings, kind: str) -> dict[str, bool]:
    """Return the source's settings of the loss that are not those of a config at its defaults."""
    usual = _loss_of(None, kind)
    unusual = {name: source[name] for name in usual if source.get(name) not in (None, usual[name])}
    # Earlier releases recorded False for their default.
    return {name: value for name, value in unusual.items() if name != _SPLIT_TURNS or value}


def loss_in_words(splits: Sequence[PreparedSplit], kind: str) -> str:
    """Return an empty text if every source has the default loss."""
    sources = [source for split in splits for source in sources_of(split, kind)]
    phrases = []
    for source in sources:
        if settings := " and ".join(f"{name}={value}" for name, value in _unusual(source, kind).items()):
            phrases.append(f"{settings} for {source['alias']}" if sources[1:] and source.get("alias") else settings)
    return ", ".join(dict.fromkeys(phrases))


def loss_to_follow(splits: Sequence[PreparedSplit], args: Any, kind: str) -> dict[str, bool]:
    """Return the loss that all splits have, if the config has chosen none. Other evaluation sets then get it too."""
    if _chooses_a_loss(args, kind):
        return {}
    is_unsure = written_in(args) is None and any(hasattr(args, name) for name in _LOSS_SETTINGS.get(kind, ()))
    if is_unsure and (loss := loss_in_words(splits, kind)):
        warn(
            f"{splits[0].folder} was prepared with {loss}, which the config does not have, and its labels are "
            "trained as they are. For another loss, prepare the source data again."
        )
    whole = [split._replace(name=name) for split in splits for name in split.record["splits"]]
    sources = [source for split in whole for source in sources_of(split, kind)]
    followed = {name: value for source in sources for name, value in _unusual(source, kind).items()}
    agree = all(source.get(name) in (None, value) for source in sources for name, value in followed.items())
    return followed if agree else {}


def check_labels(splits: Sequence[PreparedSplit], args: Any, kind: str, entry: Mapping[str, Any] | None) -> None:
    """Refuse a source that the config would have labelled otherwise. `entry` is the data's, in a mixture."""
    chooses = _chooses_a_loss(args, kind, entry or ())
    holds_chats = any(has_chats(sources_of(split, kind)) for split in splits)
    for split in splits:
        is_training = split.name == split.record["splits"][0]
        # As for source data, a loss for chats is a mistake only if there is no chat at all to train on.
        if kind == "sft" and is_training and entry is None and not holds_chats:
            _check_source(split, dict.fromkeys(_FOR_CHATS, False), [_loss_of(args, kind)])
        for source in sources_of(split, kind):
            choices = []
            for own in _configs_for(source.get("alias"), args, is_training=is_training):
                texts = {name: value for name, value in _text_settings_of(own, kind).items() if value}
                choices.append((_loss_of(own, kind) if chooses else {}) | texts)
            _check_source(split, source, choices)


def _configs_for(alias: str | None, args: Any, *, is_training: bool) -> list[Any]:
    """Return the config under the recipe's entry for this source, or under each entry if none has its alias."""
    by_alias = _entries_of(args)
    if not by_alias or (alias is None and not is_training):
        return [args]
    fitting = [by_alias[alias]] if alias in by_alias else by_alias.values()
    return [with_settings(args, entry_settings(own, args)) for own in fitting]


def _check_source(split: PreparedSplit, source: LabelSettings, choices: Sequence[Mapping[str, Any]]) -> None:
    """The source has to agree with one of the `choices`."""
    where = f"The source {source['alias']!r} of {split.folder}" if source.get("alias") else split.folder
    asked = min(choices, key=lambda choice: len(_differences(split, source, choice)))
    for name in _differences(split, source, asked):
        raise DataError(
            f"{where} was prepared with {name}={source[name]!r}, but this run has {name}={asked[name]!r}, which "
            "cannot be applied to token ids. Leave such settings out to train the folder as it is, or prepare the "
            "source data again."
        )
    unknown = [
        name for name in asked if is_on(asked[name]) and name != _COMPLETION_ONLY and source.get(name, False) is None
    ]
    if unknown:
        warn(
            f"{where} does not record whether it was prepared with {' and '.join(unknown)}, and its labels are "
            "trained as they are. To be sure of them, prepare the source data again."
        )


def _differences(split: PreparedSplit, source: LabelSettings, asked: Mapping[str, Any]) -> list[str]:
    known = [name for name in asked if name in source and (source[name] is not None or name in _TEXT_SETTINGS)]
    if split.report.get("share_trained") == 1 and asked.get(_COMPLETION_ONLY) is False:
        known = [name for name in known if name != _COMPLETION_ONLY]
    # "auto" asks for no other loss than False does, and gives the same rows unless it has split some.
    if not is_on(source.get(_SPLIT_TURNS)) and not is_on(asked.get(_SPLIT_TURNS)):
        was_split = source.get(_SPLIT_TURNS) == "auto" and SPLIT in split.report.get("repaired", ())
        known = [name for name in known if name != _SPLIT_TURNS or was_split]
    return [name for name in known if source[name] != asked[name]]
