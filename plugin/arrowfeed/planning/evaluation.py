"""The evaluation sets that a trainer was given, opened like sources, so that `dedup` can compare with their rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import DataError, warn
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.load import sent_to_the_cluster
from arrowfeed.io.files import are_paths
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.screening import is_tokenized
from arrowfeed.planning.sources import MixedSource, Mixture, is_entry_list
from arrowfeed.planning.stream_rows import dataset_of, undecoded
from arrowfeed.settings.options import column_mapping, executor_for, read_setting

_STREAM_ROWS = 100_000


def evaluation_parts(
    given: Any, training: Sequence[SourceJob], open_part: Callable[[MixedSource, Any], SourceJob], args: Any
) -> list[SourceJob]:
    """Return a part for each source of each set. A set that cannot be compared gets a warning instead."""
    parts = []
    for name, mixture in _mixtures(given, training[0].job.kind, args):
        for source in mixture.sources:
            alias = f"{name}_{source.alias}" if mixture.sources[1:] else name
            if record_of(source.dataset):
                _warn_of_no_comparison(alias, "is a prepared folder")
                continue
            dataset = source.dataset if isinstance(source.dataset, Dataset) else _loaded(source.dataset, alias)
            if dataset.format["type"] == "custom":
                _warn_of_no_comparison(alias, "has a transform")
                continue
            loaded = replace(source, alias=alias, dataset=sent_to_the_cluster(dataset, executor_for(args)))
            try:
                part = _opened(loaded, mixture, open_part, args)
            except DataError as error:
                raise DataError(f"In the evaluation set {alias!r}, which `dedup` compares with: {error}") from None
            if all(is_tokenized(part.job) != is_tokenized(each.job) for each in training):
                _warn_of_no_comparison(alias, "is tokenized" if is_tokenized(part.job) else "is not tokenized")
                continue
            parts.append(replace(part, run=replace(part.run, name=alias)))
    return parts


def _mixtures(given: Any, kind: str, args: Any) -> Iterator[tuple[str, Mixture]]:
    for name, data in (given if isinstance(given, Mapping) else {"eval": given}).items():
        if isinstance(data, Mixture):
            yield name, data
        elif isinstance(data, Dataset | IterableDataset):
            yield name, Mixture([MixedSource(alias=name, dataset=data)])
        elif is_entry_list(data, args):
            yield name, Mixture.of(data, kind, args)
        elif are_paths(data):
            yield name, Mixture.of([data], kind, args)
        elif data is not None:
            _warn_of_no_comparison(name, f"is a {type(data).__name__}")


def _loaded(stream: IterableDataset, name: str) -> Dataset:
    rows = list(islice(undecoded(stream), _STREAM_ROWS + 1))
    if len(rows) > _STREAM_ROWS:
        warn(f"`dedup` compares with only the first {_STREAM_ROWS:,} rows of the stream {name!r}. Load it whole.")
    return dataset_of(rows[:_STREAM_ROWS], stream)


def _opened(
    source: MixedSource, mixture: Mixture, open_part: Callable[[MixedSource, Any], SourceJob], args: Any
) -> SourceJob:
    """`dataset_columns` was written for the training set, and applies only as far as this set has those columns."""
    mapping = column_mapping(source.settings.get("dataset_columns", read_setting(args, "dataset_columns", None))) or {}
    fitting = {part: name for part, name in mapping.items() if name in source.dataset.column_names}

    def under(columns: dict[str, str] | None) -> SourceJob:
        own = replace(source, settings={**source.settings, "dataset_columns": columns})
        return open_part(own, mixture.args_of(own, args))

    if fitting:
        with suppress(DataError):
            return under(fitting)
    return under(None)


def _warn_of_no_comparison(name: str, reason: str) -> None:
    warn(
        f"`dedup` cannot compare the training rows with the evaluation set {name!r}, because that {reason}. "
        "Give both in the same form, as a Dataset or a file, to have the rows that they share removed."
    )
