"""Opens a prepared folder, and finds the splits that a folder's name stands for."""

import glob
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, DatasetInfo, Features
from datasets.table import ConcatenationTable, MemoryMappedTable

from arrowfeed.core.errors import DataError
from arrowfeed.core.parallel import map_in_threads
from arrowfeed.core.tables import is_list
from arrowfeed.engine.blobs import Blob
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.keys import key_of
from arrowfeed.engine.stored import ShardList, StoredDataset
from arrowfeed.io.compat import positions_of
from arrowfeed.io.features import exact_features
from arrowfeed.io.files import are_paths, as_path, format_of, is_path, is_url, listed, reaching
from arrowfeed.io.listing import refuse_unfinished
from arrowfeed.io.manifest import RECORD_FILE, Record, read_record, shard_names
from arrowfeed.io.prepared import CARD_LINE, ID_COLUMNS, PreparedSplit, prepared_splits
from arrowfeed.io.provenance import name_origins, numbers_by_source, origins_of_split


def highest_id(table: pa.Table) -> int:
    """Return -1 for a table without ids."""
    columns = [table[name] for name in ID_COLUMNS if name in table.column_names and is_list(table[name].type)]
    highest = (pc.max(pc.list_flatten(column)).as_py() for column in columns)
    return max((own for own in highest if own is not None), default=-1)


def record_of(dataset: Any) -> Record:
    """Return the manifest of the first of its `prepared_splits`, unless it is a stream or has other files too."""
    if not isinstance(dataset, Dataset):
        return {}
    splits = prepared_splits(dataset)
    has_other_files = not all(name.endswith(".arrow") for name in dataset.info.download_checksums or ())
    return splits[0].record if splits and not has_other_files else {}


def description_of(record: Record) -> str:
    """Return a line for the folder's card. `load_dataset` makes it the description of its copy of the rows."""
    facts = {name: value for name, value in record.items() if name not in ("shards", "features", "token_counts")}
    if origins := facts.pop("origins", None):  # A card is published, so it gets no paths.
        facts["sources"] = numbers_by_source(origins)
    facts["reports"] = {
        split: {name: report[name] for name in ("tokenizer", "template", "share_trained", "tokens_cut")}
        for split, report in record.get("reports", {}).items()
    }
    return CARD_LINE + json.dumps(facts)


def is_untouched(dataset: Any, split: PreparedSplit) -> bool:
    """Return whether the dataset is this split of a local folder, with all its rows and columns in their order."""
    if not isinstance(dataset, Dataset) or positions_of(dataset) is not None or "shards" not in split.record:
        return False
    return (
        [Path(file["filename"]).name for file in dataset.cache_files] == shard_names(split.record, split.name)
        and len(dataset) == sum(rows for _, _, rows in split.record["shards"][split.name])
        and dataset.column_names == list(split.record["features"][split.name])
    )


def named_splits(train: Any, evaluation: Any) -> tuple[Any, Any]:
    """Return what to train and evaluate on, with the name of a prepared folder replaced by those of its splits.

    A folder brings its own evaluation sets unless others are given. A list of folders gives only their training sets.
    """
    if isinstance(train, list | tuple):
        train = [_training_set(item) for item in train] if are_paths(train) else train
    else:
        own = _evaluation_sets(train) if evaluation is None else None
        train = _training_set(train)
        if own is not None:
            return train, own
    return train, _evaluation_sets(evaluation) or evaluation


def _training_set(data: Any) -> Any:
    folder, record = _folder_named(data)
    return folder / record["splits"][0] if record else data


def _evaluation_sets(data: Any) -> Any:
    """A single set that is called "test" has no name in a trainer."""
    folder, record = _folder_named(data)
    names = [name for name in record.get("splits", [])[1:] if name in record.get("reports", {})]
    if names == ["test"]:
        return folder / "test"
    return {name: folder / name for name in names} or None


def _folder_named(data: Any) -> tuple[Any, Record]:
    paths = [] if isinstance(data, list | tuple) else _possible_folders(data)
    with reaching(paths):
        return (paths[0], read_record(paths[0])) if paths else (None, {})


def splits_at(data: Any) -> list[PreparedSplit]:
    """As `prepared_splits`, for the paths of splits, which have not been opened yet."""
    with reaching(paths := _possible_folders(data)):
        found = [PreparedSplit(path.parent, path.name, read_record(path.parent)) for path in paths]
    return [split for split in found if split.name in split.record.get("splits", ())]


def _possible_folders(data: Any) -> list[Path]:
    """The name of a data file costs no request."""
    if not are_paths(data):
        return []
    names = data if isinstance(data, list | tuple) else [data]
    return [path for path in listed([name for name in names if is_path(name)]) if format_of(path) is None]


def is_prepared_folder(name: str) -> bool:
    return (as_path(name) / RECORD_FILE).is_file()


def open_prepared(path: Path, executor: Executor) -> Dataset | None:
    """A split of a prepared folder, or a folder with only one. At a URL, no shard is read yet."""
    if glob.has_magic(path.name) and not path.is_dir():
        return None
    for folder in (path, path.parent) * (not path.suffix or path.is_dir()):
        if "shards" in (record := read_record(folder)):
            names = record["splits"] if folder is path else [path.name]
            if len(names) == 1 and names[0] in record["splits"]:
                return _open_split(folder, names[0], record, executor)
            if folder is not path:
                raise DataError(f"{folder} has no split {path.name!r}, only {record['splits']}. Name one of those.")
        refuse_unfinished(folder)
    return None


def listing_of(files: Sequence[Path]) -> dict[str, Any]:
    """For the field in which a Dataset names its files. It outlives a `map`, and images' paths start beside them."""
    return {str(file.absolute()): {"num_bytes": None, "checksum": None} for file in files}


def _open_split(folder: Path, name: str, record: dict[str, Any], executor: Executor) -> Dataset:
    listed = record["shards"][name]
    blobs = [Blob(folder.absolute() / name, digest, size) for digest, size, _ in listed]
    features = exact_features(Features.from_dict(record["features"][name]))
    # The name of one shard leads from any copy of the rows to the manifest.
    info = DatasetInfo(features=features, download_checksums=listing_of([blobs[0].path]))
    name_origins(info, origins_of_split(record, name))
    fingerprint = key_of(listed)[:16]
    if is_url(folder):
        here = Executor(executor.store, kind="threads")  # A trainer reads them, whoever has prepared them.
        shards = ShardList(blobs, [rows for _, _, rows in listed], here, record=record | {"split": name})
        return StoredDataset(shards, info, fingerprint)
    tables = list(map_in_threads(lambda blob: MemoryMappedTable(blob.tables()[0], str(blob.path)), blobs))
    return Dataset(ConcatenationTable.from_blocks(tables) if tables[1:] else tables[0], info, fingerprint=fingerprint)
