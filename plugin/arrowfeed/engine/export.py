"""Prepared splits as a folder, local or at a URL. `load_from_disk` and `load_dataset` read it too.

FOLDER/SPLIT/DIGEST.arrow    a shard, named by its content
FOLDER/arrowfeed.json        the manifest: each split's shards and features, the tokenizer and the reports

The manifest is written last, and is all that arrowfeed trusts. So no kill and no second writer can leave a folder that
reads as other rows than one run made. Format 1 lists no shards, and is read as `datasets` saved it.
"""

import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features
from datasets.table import ConcatenationTable, MemoryMappedTable

from arrowfeed.core.errors import DataError
from arrowfeed.core.parallel import map_in_threads
from arrowfeed.engine.blobs import Blob
from arrowfeed.engine.disk import ABANDONED_AFTER_SECONDS, Lock, explaining_no_room, trying_lock
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.keys import key_of
from arrowfeed.engine.stored import ShardList, StoredDataset
from arrowfeed.io.compat import saved_state, shards_of
from arrowfeed.io.dataset_rows import DatasetRows, row_sizes
from arrowfeed.io.features import exact_features
from arrowfeed.io.files import RECORD_FILE, UNFINISHED, as_path, is_url, refuse_unfinished
from arrowfeed.io.objects import objects_under, read_object, remove_object, write_object
from arrowfeed.io.origins import first_file

FORMAT = 2
SHARD_BYTES = 32 * 2**20
"""Small data gets smaller shards, so that a run on it also starts after a small part."""

_SMALLEST_SHARD, _FEW_SHARDS, _MEASURED_ROWS = 2**15, 64, 16
_OWN_FILES = {RECORD_FILE, UNFINISHED, "README.md", "dataset_dict.json"}
_PROBE = "arrowfeed.probe"
_OF_A_SPLIT = re.compile(r"\w+/([0-9a-f]{32}\.arrow|data-\d+-of-\d+\.arrow|state\.json|dataset_info\.json)")

_CARD = """\
---
configs:
- config_name: default
  data_files:
{files}
---

Token ids prepared by arrowfeed. {record} names the tokenizer and holds the reports.

arrowfeed's trainers take such a folder with the config that prepared it. For stock TRL's SFTTrainer, set
`dataset_kwargs={{"skip_prepare_dataset": True}}` and turn `assistant_only_loss` off: the labels are already made, and
packing the rows a second time would lose the boundaries between documents.
"""

Change = Callable[[pa.Table], pa.Table]


def check_destination(folder: Path) -> None:
    if is_url(folder):
        write_object(folder / _PROBE, b"")  # So that a wrong bucket or permission is found before the work.
        remove_object(folder / _PROBE)
        names = objects_under(folder).keys() - {_PROBE}
        is_own, others = {RECORD_FILE, UNFINISHED} & names, {name for name in names if not _OF_A_SPLIT.fullmatch(name)}
    else:
        names = {folder.name} if folder.is_file() else {path.name for path in folder.glob("*")}
        is_own, others = {RECORD_FILE} & names, set(names) - set(read_record(folder).get("splits", ()))
    if names and not is_own:
        raise ValueError(
            f"{folder} already exists, and is not the output of `arrowfeed prepare`. Choose another folder."
        )
    if others := others - _OWN_FILES:
        raise ValueError(f"{folder} also holds {sorted(others)[:10]}, which would be lost. Choose another folder.")


def check_split_names(names: list[str]) -> None:
    """The first is that of the training set."""
    for number, name in enumerate(names[1:], 1):
        taken = sorted({"train", "all", *names[:number]})  # `datasets` keeps "all" for the union of splits.
        if name in taken or not re.fullmatch(r"\w+", name):
            raise ValueError(
                f"The evaluation set {name!r} cannot be a split of the prepared folder. Give it a name of letters, "
                f"digits and underscores, other than {' or '.join(taken)}."
            )


def export(
    splits: Mapping[str, Sequence[Dataset]], folder: Path, facts: Mapping[str, Any], executor: Executor, change: Change
) -> None:
    """Each split is its datasets, one after another, after `change`. It replaces only an earlier export."""
    check_destination(folder)
    if is_url(folder):
        return _export_to_url(splits, folder, facts, executor, change)
    fix = "choose another --output_dir, then run again: the prepared shards are kept in the cache"
    with explaining_no_room(str(local := folder.resolve()), fix), _scratch_beside(local) as scratch:
        record = _write_splits(splits, new := scratch / "new", executor, change) | dict(facts)
        write_object(new / RECORD_FILE, json.dumps(record).encode())
        if local.exists():
            shutil.move(local, scratch / "old")
        new.rename(local)


def _export_to_url(
    splits: Mapping[str, Sequence[Dataset]], url: Path, facts: Mapping[str, Any], executor: Executor, change: Change
) -> None:
    """The shards of an earlier export stay, since a run may be training on them."""
    earlier = read_record(url)
    write_object(url / UNFINISHED, b"")
    record = _write_splits(splits, url, executor, change) | dict(facts)
    with suppress(FileExistsError):
        if read_record(url).get("shards") == earlier.get("shards"):
            write_object(url / RECORD_FILE, json.dumps(record).encode(), mode="overwrite" if earlier else "create")
    committed = read_record(url)
    _write_for_datasets(committed, url)
    remove_object(url / UNFINISHED)
    if committed["shards"] != record["shards"]:
        raise FileExistsError(
            f"Another run has meanwhile written other data to {url}, which stays. Choose another folder."
        )


def _write_splits(
    splits: Mapping[str, Sequence[Dataset]], folder: Path, executor: Executor, change: Change
) -> dict[str, Any]:
    record: dict[str, Any] = {"format": FORMAT, "splits": list(splits), "shards": {}, "features": {}}
    for name, parts in splits.items():
        record["shards"][name] = [
            each for part in parts for each in _write_shards(part, folder / name, executor, change)
        ]
        record["features"][name] = parts[0].features.to_dict()
    if not is_url(folder):
        if not all((folder / name / f"{own[0][0]}.arrow").exists() for name, own in record["shards"].items()):
            raise ValueError(f"Ray's workers do not share the folder {folder.parents[1]}. Set output_dir to a URL.")
        _write_for_datasets(record, folder)
    return record


def _write_shards(dataset: Dataset, folder: Path, executor: Executor, change: Change) -> list[list[Any]]:
    """The digest, the bytes and the rows of each. Its rows do not depend on where the dataset lies."""
    rows, metadata = DatasetRows(dataset), dataset.features.arrow_schema.metadata
    measured = np.unique(np.linspace(0, len(rows) - 1, _MEASURED_ROWS).astype(np.int64))
    size = executor.call(lambda: row_sizes(change(rows.take(measured))).mean())
    step = max(1, int(np.clip(size * len(rows) / _FEW_SHARDS, _SMALLEST_SHARD, SHARD_BYTES) / size))

    def write(start: int) -> list[Any]:
        table = change(rows.read(start, min(start + step, len(rows)))).replace_schema_metadata(metadata)
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            # A copy, so that the bytes hold nothing of what the rows were cut from.
            writer.write_table(table.combine_chunks().take(np.arange(len(table))))
        blob = Blob.put(sink.getvalue(), folder)
        return [blob.digest, blob.size, len(table)]

    return executor.gather(write, range(0, len(rows), step), "Writing")


def _write_for_datasets(record: Mapping[str, Any], folder: Path) -> None:
    lines = []
    for name, shards in record["shards"].items():
        files = [f"{digest}.arrow" for digest, _, _ in shards]
        write_object(folder / name / "state.json", json.dumps(saved_state(files, key_of(files)[:16])).encode())
        write_object(folder / name / "dataset_info.json", json.dumps({"features": record["features"][name]}).encode())
        lines += [f"  - split: {json.dumps(name)}", f"    path: {json.dumps([f'{name}/{file}' for file in files])}"]
    write_object(folder / "README.md", _CARD.format(files="\n".join(lines), record=RECORD_FILE).encode())
    write_object(folder / "dataset_dict.json", json.dumps({"splits": record["splits"]}).encode())


@contextmanager
def _scratch_beside(folder: Path) -> Iterator[Path]:
    """A hidden folder that is locked while in use, so that the next export can tell when its writer was killed."""
    prefix = f".{folder.name}-"
    folder.parent.mkdir(parents=True, exist_ok=True)
    for other in list(folder.parent.iterdir()):
        with suppress(OSError):  # Another user's, or just removed.
            if re.fullmatch(rf"{re.escape(prefix)}\w{{8}}", other.name) and _is_abandoned(other):
                shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent, ignore_cleanup_errors=True) as scratch,
        trying_lock(Path(scratch, "lock")),
    ):
        yield Path(scratch)


def _is_abandoned(scratch: Path) -> bool:
    # A writer takes the lock before it makes anything else. A folder with other names in it is not ours.
    names = {path.name for path in scratch.iterdir()} - {"lock"}
    if not names or not names <= {"new", "old"}:
        return False
    with trying_lock(scratch / "lock") as lock:
        if lock is not Lock.UNSUPPORTED:
            return lock is Lock.HELD
    written = max(path.lstat().st_mtime for name in names for path in [scratch / name, *(scratch / name).rglob("*")])
    return time.time() - written > ABANDONED_AFTER_SECONDS


def is_prepared_folder(name: str) -> bool:
    return (as_path(name) / RECORD_FILE).is_file()


def read_record(folder: Path) -> dict[str, Any]:
    """Empty if the folder has no manifest."""
    try:
        record = json.loads(read_object(folder / RECORD_FILE) or b"{}")
    except ValueError:
        raise DataError(f"{folder / RECORD_FILE} is damaged. Remove the folder, and prepare it again.") from None
    if record.get("format", FORMAT) > FORMAT:
        raise DataError(f"{folder} was prepared by a later release of arrowfeed. Upgrade, or prepare it again.")
    return record


def record_of(dataset: Any) -> dict[str, Any]:
    """That of the prepared folder in which the dataset lies, if any."""
    if (shards := shards_of(dataset)) is not None:
        return shards.record
    file = first_file(dataset) if isinstance(dataset, Dataset) else None
    return read_record(as_path(file).parent.parent) if file and file.endswith(".arrow") else {}


def open_prepared(path: Path, executor: Executor) -> Dataset | None:
    """A split of a prepared folder, or a folder with only one. At a URL, no shard is read yet."""
    for folder in (path, path.parent) * (not path.suffix or path.is_dir()):
        if (folder / RECORD_FILE).is_file() and "shards" in (record := read_record(folder)):
            names = record["splits"] if folder is path else [path.name]
            if len(names) == 1 and names[0] in record["splits"]:
                return _open_split(folder, names[0], record, executor)
            if folder is not path:
                raise DataError(f"{folder} has no split {path.name!r}, only {record['splits']}. Name one of those.")
        refuse_unfinished(folder)
    return None


def _open_split(folder: Path, name: str, record: dict[str, Any], executor: Executor) -> Dataset:
    listed = record["shards"][name]
    blobs = [Blob(folder.absolute() / name, digest, size) for digest, size, _ in listed]
    info, fingerprint = (
        DatasetInfo(features=exact_features(Features.from_dict(record["features"][name]))),
        key_of(listed)[:16],
    )
    if is_url(folder):
        here = Executor(executor.store, kind="threads")  # A trainer reads them, whoever has prepared them.
        shards = ShardList(blobs, [rows for _, _, rows in listed], here, record=record | {"split": name})
        return StoredDataset(shards, info, fingerprint)
    tables = list(map_in_threads(lambda blob: MemoryMappedTable(blob.tables()[0], str(blob.path)), blobs))
    return Dataset(ConcatenationTable.from_blocks(tables) if tables[1:] else tables[0], info, fingerprint=fingerprint)


def some_tokens(tokenizer: Any) -> dict[str, Any]:
    """Enough of a vocabulary to tell it from another. Tokens that are added later do not change them."""
    size = getattr(tokenizer, "vocab_size", 0) if hasattr(tokenizer, "convert_ids_to_tokens") else 0
    return {str(id): tokenizer.convert_ids_to_tokens(id) for id in range(size // 17, size, max(1, size // 17))}


def check_record(record: dict[str, Any], kind: str, tokenizer: Any, name: str) -> None:
    """Folders of release 0.1.0 name neither their kind nor their tokens."""
    if record.get("kind", kind) != kind:
        raise DataError(
            f"The {name} dataset was prepared for {record['kind']}, not {kind}. Give the source data instead. "
            f"To inspect it, add --format {record['kind']}."
        )
    if any(
        tokenizer.convert_ids_to_tokens(int(id)) != token
        for id, token in record.get("tokens", {}).items()
        if int(id) < len(tokenizer)
    ):
        raise DataError(
            f"The {name} dataset holds the ids of the tokenizer {record['tokenizer']!r}, which mean other tokens in "
            "this one. Use that tokenizer, or prepare the source data again."
        )
