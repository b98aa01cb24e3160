"""The evaluation sets, opened like sources of the training set, so that `dedup` can compare with their rows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import warn
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.load import sent_to_the_cluster
from arrowfeed.io.files import are_paths
from arrowfeed.planning.parts import MixedSource, SourceJob
from arrowfeed.planning.plan import naming_place
from arrowfeed.planning.screening import is_tokenized
from arrowfeed.planning.stream_rows import dataset_of, undecoded
from arrowfeed.route.kinds import Kind
from arrowfeed.route.mixtures import load_mixture
from arrowfeed.route.request import DataSplit

_STREAM_ROWS = 100_000


def parts_to_compare(splits: Sequence[DataSplit], kind: Kind, training: Sequence[SourceJob]) -> list[SourceJob]:
    """Return a part for each source of each set. A set that cannot be compared gets a warning instead."""
    parts = []
    for split in splits:
        for source in split.sources:
            alias = split.name if len(split.sources) == 1 else f"{split.name}_{source.alias}"
            if are_paths(source.dataset):  # MLM reads its files only when it prepares them.
                source = replace(
                    source, dataset=load_mixture([source.dataset], kind, split.settings).sources[0].dataset
                )
            if obstacle := _obstacle(source):
                _warn_of_no_comparison(alias, obstacle)
                continue
            with naming_place(f"the evaluation set {alias!r}, which `dedup` compares with"):
                part = _opened(split, source, alias, kind)
            if all(is_tokenized(part.job) != is_tokenized(each.job) for each in training):
                _warn_of_no_comparison(alias, "is tokenized" if is_tokenized(part.job) else "is not tokenized")
                continue
            parts.append(replace(part, run=replace(part.run, name=alias)))
    return parts


def _obstacle(source: MixedSource) -> str | None:
    if not isinstance(source.dataset, Dataset | IterableDataset):
        return f"is a {type(source.dataset).__name__}"
    if record_of(source.dataset):
        return "is a prepared folder"
    if isinstance(source.dataset, Dataset) and source.dataset.format["type"] == "custom":
        return "has a transform"
    return None


def _opened(split: DataSplit, source: MixedSource, alias: str, kind: Kind) -> SourceJob:
    settings, dataset = split.settings_of(source), source.dataset
    if isinstance(dataset, IterableDataset):
        rows = list(islice(undecoded(dataset), _STREAM_ROWS + 1))
        if len(rows) > _STREAM_ROWS:
            warn(f"`dedup` compares with only the first {_STREAM_ROWS:,} rows of the stream {alias!r}. Load it whole.")
        dataset = dataset_of(rows[:_STREAM_ROWS], dataset)
    loaded = replace(source, alias=alias, dataset=sent_to_the_cluster(dataset, settings.open_executor()))
    return kind.host_of(loaded, settings, split.processing_class, split.name).part()


def _warn_of_no_comparison(name: str, reason: str) -> None:
    warn(
        f"`dedup` cannot compare the training rows with the evaluation set {name!r}, because that {reason}. "
        "Give both in the same form, as a Dataset or a file, to have the rows that they share removed."
    )
