"""Finds the splits of prepared folders behind any dataset that was read from them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from arrowfeed.core.names import TREE_IDS
from arrowfeed.io.compat import shards_of
from arrowfeed.io.files import as_path
from arrowfeed.io.manifest import SHARD_NAME, Record, read_record, shard_names

ID_COLUMNS = ("input_ids", TREE_IDS, "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids")
CARD_LINE = "Prepared by arrowfeed: "


class PreparedSplit(NamedTuple):
    folder: Path
    name: str
    record: Record

    @property
    def report(self) -> dict[str, Any]:
        """The split that joins the held-out rows of a mixture has none."""
        return self.record.get("reports", {}).get(self.name, {})


def has_ids(dataset: Any) -> bool:
    """Rows whose ids were removed are source data again. The columns of a stream may be unknown."""
    return dataset.column_names is None or not set(dataset.column_names).isdisjoint(ID_COLUMNS)


def prepared_splits(dataset: Any) -> list[PreparedSplit]:
    """Return each split that the rows came from, whether they are mapped, copied or streamed from it."""
    from datasets import Dataset, IterableDataset  # A worker process never imports it.

    if not isinstance(dataset, Dataset | IterableDataset) or not has_ids(dataset):
        return []
    if (shards := shards_of(dataset)) is not None and shards.record:
        return [PreparedSplit(shards.shards[0].folder.parent, shards.record["split"], shards.record)]
    splits = (*_mapped_from(dataset), *splits_with(dataset.info.download_checksums or ()))
    found = {(split.folder.absolute(), split.name): split for split in splits}
    return [*found.values(), *_described(dataset)]


def _mapped_from(dataset: Any) -> Iterator[PreparedSplit]:
    """`datasets` writes what `map` makes beside the shards, so any file of the split's folder counts."""
    files = getattr(dataset, "cache_files", ())
    for place in dict.fromkeys(Path(file["filename"]).parent for file in files):
        record = read_record(place.parent)
        if place.name in record.get("splits", ()):
            yield PreparedSplit(place.parent, place.name, record)


def splits_with(files: Iterable[str]) -> Iterator[PreparedSplit]:
    """Yield the splits that have these shards. A folder may have been prepared again since they were read."""
    shards = {}
    for file in files:
        place, _, name = file.replace("\\", "/").rpartition("/")
        # A copy from the Hub must open without a connection.
        if SHARD_NAME.fullmatch(name) and not place.startswith(("hf://", "http://", "https://")):
            shards[place] = name
    for place, name in shards.items():
        path = as_path(place)
        record = read_record(path.parent)
        names = shard_names(record, path.name)
        if path.name in record.get("splits", ()) and (names is None or name in names):
            yield PreparedSplit(path.parent, path.name, record)


def _described(dataset: Any) -> Iterator[PreparedSplit]:
    """Joining datasets joins the lines of their descriptions."""
    for line in (dataset.info.description or "").splitlines():
        if line.startswith(CARD_LINE):
            record = json.loads(line.removeprefix(CARD_LINE))
            yield PreparedSplit(Path(dataset.info.dataset_name or "The dataset"), record["splits"][0], record)
