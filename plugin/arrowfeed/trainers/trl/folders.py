"""What a TRL trainer's constructor does for a prepared folder: it takes its splits and settings, and checks it."""

import copy
from collections.abc import Mapping
from typing import Any

from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.engine.folders import named_splits, prepared_splits
from arrowfeed.hosts.prepared import check_prepared, settings_to_follow
from arrowfeed.hosts.prepared_labels import has_chats, sources_of
from arrowfeed.hosts.prepared_tokens import check_highest_id
from arrowfeed.hosts.standalone import NAMES
from arrowfeed.planning.sources import Mixture
from arrowfeed.settings.options import read_setting
from arrowfeed.trainers.trl import configs
from arrowfeed.training.prepare import with_defaults


def with_splits_and_settings(call: dict[str, Any], kind: str) -> dict[str, Any]:
    """`call` has the constructor's arguments by name, before any data is loaded."""
    train, evaluation = named_splits(call.get("train_dataset"), call.get("eval_dataset"))
    given = {"train_dataset": train, "eval_dataset": evaluation}
    call = call | {name: data for name, data in given.items() if data is not None}
    args = call.get("args")
    prepares = read_setting(args, "fast_prepare", True) and not read_setting(args, "skip_prepare_dataset", False)
    return _with_settings(call, kind) if args is not None and prepares and kind in NAMES else call


def _with_settings(call: dict[str, Any], kind: str) -> dict[str, Any]:
    """The collator and the check of packing follow the config, so it has to say what the rows are."""
    followed = settings_to_follow(call.get("train_dataset"), call.get("args"), kind, with_defaults(kind, {}))
    if call.get("data_collator") is not None:  # TRL refuses to pack for a collator of the user's.
        followed.pop("packing", None)
    if not followed:
        return call
    args = _own_config(call["args"], NAMES[kind])
    vars(args).update(followed)
    return call | {"args": args}


def _own_config(args: Any, name: str) -> Any:
    """Return a copy of the user's config, or the one that TRL would make of plain `TrainingArguments`."""
    if not hasattr(args, "model_init_kwargs"):
        return getattr(configs, f"{name}Config")(**args.to_dict() | {"hub_token": args.hub_token})
    return copy.copy(args)


def holds_chats(data: Any) -> bool:
    return any(has_chats(sources_of(split, "sft")) for split in prepared_splits(data))


def check(trainer: Any, kind: str, data: Any) -> None:
    """Check a dataset, a mixture or a dict of those against a trainer, also if that has skipped the preparation."""
    if isinstance(data, Mapping):
        for part in data.values():
            check(trainer, kind, part)
    elif isinstance(data, Mixture):  # Its sources are checked under their own settings when they are opened.
        for source in data.sources:
            _check_embeddings(trainer.model, source.dataset)
    elif kind in NAMES:
        check_prepared(data, trainer.processing_class, trainer.args, kind)
        _check_embeddings(trainer.model, data)


def _check_embeddings(model: Any, dataset: Any) -> None:
    """Some models keep the id of their image token outside the embeddings."""
    splits = prepared_splits(dataset)
    if not splits or IMAGE_REFS in (dataset.column_names or ()):
        return
    size = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if size is None:
        return
    problem = (
        f"the model has embeddings for only {size:,} tokens. If tokens were added to the tokenizer, call "
        "`model.resize_token_embeddings(len(tokenizer))`."
    )
    for split in splits:
        check_highest_id(split, size, problem)
