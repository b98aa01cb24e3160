"""Turns the data and the config that a user gives, in any form, into a `Request`. Files are loaded, and no more."""

from collections.abc import Mapping
from typing import Any

from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import warn
from arrowfeed.engine.folders import named_splits, open_prepared, record_of
from arrowfeed.engine.load import loaded_if_paths
from arrowfeed.hosts.prepared import settings_to_follow
from arrowfeed.io.files import are_paths, listed
from arrowfeed.io.origins import first_file
from arrowfeed.planning.entries import unused_alias
from arrowfeed.planning.parts import MixedSource
from arrowfeed.route.configs import with_defaults
from arrowfeed.route.kinds import Kind
from arrowfeed.route.mixtures import is_entry_list, load_mixture
from arrowfeed.route.request import DataSplit, Mixture, Request
from arrowfeed.settings.resolved import Settings


def resolve(kind: Kind, train: Any, evaluation: Any, settings: Settings, *, name: str = "eval") -> Request:
    """Return the request. Its settings have taken from a prepared folder what the user did not write.

    Args:
        kind: The kind of training.
        train: A dataset, paths, a prepared folder, the entries of a mixture, or None.
        evaluation: The same, or a dict of those.
        settings: The config's.
        name: What a single evaluation set is called.
    """
    train, evaluation = named_splits(train, evaluation)
    if kind.task_columns:
        settings = settings.changed(task_columns=settings.task_columns.union(kind.task_columns))
    settings = _following_a_folder(train, kind, settings)
    training = None if train is None else split_of_data(train, kind, settings, "train")
    if not isinstance(evaluation, Mapping):
        holds_out = training is not None and training.settings.test_split_size
        evaluation = {"test" if holds_out else None: evaluation}
    splits = {}
    for key, data in evaluation.items():
        if data is not None:
            own_name = {None: name, "train": "eval_train"}.get(key, key)
            splits[key] = split_of_data(data, kind, settings.without_mixing(), own_name)
    return Request(kind=kind, settings=settings, train=training, evaluation=splits)


def split_of_data(data: Any, kind: Kind, settings: Settings, name: str) -> DataSplit:
    mixture = data if isinstance(data, Mixture) else _mixture_of(data, kind, settings, name)
    if not mixture.is_listed and (record := record_of(mixture.sources[0].dataset)):
        _warn_of_unapplied_mixing(record, settings)
        settings = settings.without_mixing()
    return DataSplit(
        sources=mixture.sources, fractions=mixture.fractions, is_listed=mixture.is_listed, name=name, settings=settings
    )


def _mixture_of(data: Any, kind: Kind, settings: Settings, name: str) -> Mixture:
    if not kind.reads_files:
        data = loaded_if_paths(data, settings.loader())
    elif are_paths(data) and len(paths := listed(data)) == 1:
        prepared = open_prepared(paths[0], settings.open_executor())
        data = data if prepared is None else prepared
    is_lazy = name == "train" and getattr(settings.config, "dataset_type", None) == "iterable_mlm"
    streaming = is_lazy and not settings.need_all_rows
    if is_entry_list(data, settings):
        return load_mixture(data, kind, settings, streaming=streaming)
    if settings.change_rows and are_paths(data):
        return load_mixture([data], kind, settings, streaming=streaming)
    if settings.change_rows and not isinstance(data, Dataset | IterableDataset):
        raise TypeError(
            f"The train dataset is a {type(data).__name__}, from which no rows can be held out or removed. Give a "
            "Dataset or a path, or leave out test_split_size, total_tokens, dedup and decontaminate."
        )
    file = first_file(data) if isinstance(data, Dataset) else None
    return Mixture(sources=(MixedSource(alias=unused_alias(file or "", set()), dataset=data),), is_listed=False)


def _following_a_folder(data: Any, kind: Kind, settings: Settings) -> Settings:
    """The trainer's collator and its check of packing follow the config, so that has to say what the rows are."""
    if not settings.fast_prepare or settings.skip_prepare_dataset:
        return settings
    followed = settings_to_follow(data, settings.config, kind.name, with_defaults(kind, {}))
    if settings.has_own_collator:  # TRL refuses to pack for a collator of the user's.
        followed.pop("packing", None)
    return settings.changed(**followed)


def _warn_of_unapplied_mixing(record: Mapping[str, Any], settings: Settings) -> None:
    applied = record.get("mixing", {})
    if ignored := [name for name, value in settings.asked().items() if applied.get(name) != value]:
        warn(
            f"The train dataset is a prepared folder, whose rows were not chosen with this {', '.join(ignored)}, "
            "and it is used as it is. Prepare the source data again."
        )
