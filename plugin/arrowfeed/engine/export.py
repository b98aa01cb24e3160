"""Prepared splits as a folder, local or at a URL. `load_from_disk` and `load_dataset` read it too.

FOLDER/SPLIT/DIGEST.arrow    a shard, named by its content
FOLDER/arrowfeed.json        the manifest: each split's shards and features, the tokenizer and the reports

The manifest is written last, and is all that arrowfeed trusts. So no kill and no second writer can leave a folder that
reads as other rows than one run made. Format 1 lists no shards, and is read as `datasets` saved it.
"""

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import yaml
from datasets import Dataset

from arrowfeed.core.errors import DataError, printable
from arrowfeed.core.names import TREE_IDS
from arrowfeed.engine.blobs import Blob
from arrowfeed.engine.disk import ABANDONED_AFTER_SECONDS, Lock, explaining_no_room, trying_lock
from arrowfeed.engine.entry import as_stream
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.folders import description_of, highest_id
from arrowfeed.engine.keys import key_of
from arrowfeed.io.compat import saved_state
from arrowfeed.io.dataset_rows import DatasetRows, row_sizes
from arrowfeed.io.files import is_url
from arrowfeed.io.manifest import (
    FORMAT,
    OWN_FILES,
    OWN_FILES_OF_A_SPLIT,
    RECORD_FILE,
    SHARD_NAME,
    TREES_FORMAT,
    UNFINISHED,
    read_record,
    shard_names,
)
from arrowfeed.io.objects import create_object, objects_under, read_object, remove_object, write_object
from arrowfeed.io.provenance import named_origins

EXPORT_SHARD_BYTES = 32 * 2**20
"""Small data gets smaller shards, so that a run on it also starts after a small part."""

_SMALLEST_SHARD, _FEW_SHARDS, _MEASURED_ROWS = 2**15, 64, 16
_PROBE = "arrowfeed.probe"
_ONLY_BY_NAME = "these rows have weights, so open the folder with arrowfeed.load_data or name it to its trainer.arrow"

_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\n---\r?\n?", re.DOTALL)
_CARD = f"""
Token ids prepared by arrowfeed. {RECORD_FILE} names the tokenizer and holds the reports.

arrowfeed's trainers take this folder's name as `train_dataset`, as in `SFTTrainer(model, train_dataset="FOLDER")`, and
find its training and evaluation sets. Settings that you leave out of their config are the folder's.

For `load_dataset`, a split with other columns than the first is a config of its own. For stock TRL's SFTTrainer, set
`dataset_kwargs={{"skip_prepare_dataset": True}}` and turn `assistant_only_loss` off: the labels are already made, and
packing the rows a second time would lose the boundaries between documents. Rows that have `tree_ids` in the place
of `input_ids` are trees, which only arrowfeed's SFTTrainer takes. A training set with weights opens only in
arrowfeed, since any other trainer would lose them.
"""

Change = Callable[[pa.Table], pa.Table]


class _Written(NamedTuple):
    digest: str
    size: int
    rows: int
    highest_id: int


def names_in(folder: Path) -> set[str]:
    """Return what is already in the place to which an export goes."""
    if not is_url(folder):
        return {folder.name} if folder.is_file() else {path.name for path in folder.glob("*")}
    write_object(folder / _PROBE, b"")  # So that a wrong bucket or permission is found before the work.
    remove_object(folder / _PROBE)
    return objects_under(folder).keys() - {_PROBE}


def check_destination(folder: Path) -> None:
    names = names_in(folder)
    if names and not (read_record(folder) or UNFINISHED in names):
        raise ValueError(
            f"{printable(str(folder))} already exists, and is not the output of `arrowfeed prepare`. "
            "Choose another folder."
        )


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
    _refuse_other_datasets(folder, list(splits))
    if is_url(folder):
        return _export_to_url(splits, folder, facts, executor, change)
    fix = "choose another --output_dir, then run again: the prepared shards are kept in the cache"
    with explaining_no_room(str(local := folder.resolve()), fix), scratch_beside(local) as scratch:
        record = _write_splits(splits, new := scratch / "new", facts, executor, change)
        _write_for_datasets(record, new, _card_for(record, local, read_record(local)))
        write_object(new / RECORD_FILE, json.dumps(record).encode())
        if local.exists():
            _carry_over_other_files(local, new)
            shutil.move(local, scratch / "old")
        new.rename(local)


def _refuse_other_datasets(folder: Path, names: list[str]) -> None:
    """Nothing of the user's may lie where a split's own files are written or removed."""
    if not (earlier := read_record(folder)):
        return
    for name in dict.fromkeys([*names, *earlier["splits"]]):
        place, was_ours = folder / name, name in earlier["splits"]
        files = objects_under(place).keys() if is_url(place) else {path.name for path in place.glob("*")}
        is_saved = any(file.startswith("data-") and SHARD_NAME.fullmatch(file) for file in files)
        if was_ours:
            is_taken = is_saved and earlier["format"] > 1
        elif is_url(place):  # It keeps the splits of all earlier exports.
            is_taken = is_saved
        else:
            is_taken = place.is_file() or place.is_symlink() or bool(files & OWN_FILES_OF_A_SPLIT)
        if is_taken:
            raise FileExistsError(
                f"{printable(str(place))} is in the place of the split {name!r}, but arrowfeed did not write it there. "
                "Move it, or choose another folder."
            )


def _carry_over_other_files(earlier: Path, new: Path) -> None:
    """What a user has put into an earlier export stays there. Links make that free, whatever its size."""
    splits = [earlier / name for name in read_record(earlier).get("splits", ())]

    def own_files(folder: str, names: list[str]) -> list[str]:
        if Path(folder) == earlier:
            return [*OWN_FILES]
        if Path(folder) in splits:
            return [name for name in names if name in OWN_FILES_OF_A_SPLIT or SHARD_NAME.fullmatch(name)]
        return []

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except FileExistsError:
            raise
        except OSError:  # The file system has no links.
            shutil.copy2(source, target)

    shutil.copytree(earlier, new, symlinks=True, ignore=own_files, copy_function=link, dirs_exist_ok=True)
    for split in splits:
        with suppress(OSError):  # It goes only if the new export has no such split, and the user no file in it.
            (new / split.name).rmdir()


def _export_to_url(
    splits: Mapping[str, Sequence[Dataset]], url: Path, facts: Mapping[str, Any], executor: Executor, change: Change
) -> None:
    """The shards of an earlier export stay, since a run may be training on them."""
    earlier = read_record(url)
    write_object(url / UNFINISHED, b"")
    record = _write_splits(splits, url, facts, executor, change)
    with suppress(FileExistsError):
        if read_record(url).get("shards") == earlier.get("shards"):
            commit = write_object if earlier else create_object
            commit(url / RECORD_FILE, json.dumps(record).encode())
    committed = read_record(url)
    _write_for_datasets(committed, url, _card_for(committed, url, earlier))
    remove_object(url / UNFINISHED)
    if committed["shards"] != record["shards"]:
        raise FileExistsError(
            f"Another run has meanwhile written other data to {printable(str(url))}, which stays. "
            "Choose another folder."
        )


def _write_splits(
    splits: Mapping[str, Sequence[Dataset]], folder: Path, facts: Mapping[str, Any], executor: Executor, change: Change
) -> dict[str, Any]:
    record: dict[str, Any] = {"format": FORMAT, "splits": list(splits), "shards": {}, "features": {}, **facts}
    for name, parts in splits.items():
        written = [shard for part in parts for shard in _write_shards(part, folder / name, executor, change)]
        record["shards"][name] = [[shard.digest, shard.size, shard.rows] for shard in written]
        record["highest_id"] = max(record.get("highest_id", -1), *(shard.highest_id for shard in written))
        record["features"][name] = parts[0].features.to_dict()
        if origins := dict.fromkeys(origin for part in parts for origin in named_origins(part)):
            record.setdefault("origins", {})[name] = list(map(asdict, origins))
        if TREE_IDS in parts[0].features or _has_weights(record, name):
            record["format"] = TREES_FORMAT
        if not is_url(folder) and not (folder / name / f"{written[0].digest}.arrow").exists():
            raise DataError(f"Ray's workers do not share the folder {folder.parents[1]}. Set output_dir to a URL.")
    return record


def _write_shards(dataset: Dataset, folder: Path, executor: Executor, change: Change) -> list[_Written]:
    """The rows of each shard do not depend on where the dataset lies."""
    rows, metadata = DatasetRows(dataset), dataset.features.arrow_schema.metadata
    measured = np.unique(np.linspace(0, len(rows) - 1, _MEASURED_ROWS).astype(np.int64))
    size = executor.call(lambda: row_sizes(change(rows.take(measured))).mean())
    step = max(1, int(np.clip(size * len(rows) / _FEW_SHARDS, _SMALLEST_SHARD, EXPORT_SHARD_BYTES) / size))

    def write(start: int) -> _Written:
        table = change(rows.read(start, min(start + step, len(rows)))).replace_schema_metadata(metadata)
        # A copy, so that the bytes do not depend on how the rows were chunked or sliced.
        blob = Blob.put(as_stream(table.combine_chunks().take(np.arange(len(table)))), folder)
        return _Written(blob.digest, blob.size, len(table), highest_id(table))

    return executor.gather(write, range(0, len(rows), step), "Writing")


def _write_for_datasets(record: dict[str, Any], folder: Path, card: bytes) -> None:
    for name, features in record["features"].items():
        files = _files_for_datasets(record, name)
        write_object(folder / name / "state.json", json.dumps(saved_state(files, key_of(files)[:16])).encode())
        write_object(folder / name / "dataset_info.json", json.dumps({"features": features}).encode())
    write_object(folder / "README.md", card)
    write_object(folder / "dataset_dict.json", json.dumps({"splits": record["splits"]}).encode())


def _card_for(record: dict[str, Any], folder: Path, earlier: dict[str, Any]) -> bytes:
    configs: dict[str, list[dict[str, Any]]] = {}
    for name, features in record["features"].items():
        # `load_dataset` gives all splits of a config the same columns.
        config = "default" if features == record["features"][record["splits"][0]] else name
        paths = [f"{name}/{file}" for file in _files_for_datasets(record, name)]
        configs.setdefault(config, []).append({"split": name, "path": paths})
    sections: dict[str, list[dict[str, Any]]] = {
        "configs": [{"config_name": name, "data_files": files} for name, files in configs.items()],
        "dataset_info": [{"config_name": name, "description": description_of(record)} for name in configs],
    }
    return card_with(folder, sections, ["default", *record["splits"], *earlier.get("splits", ())], _CARD)


def _files_for_datasets(record: dict[str, Any], split: str) -> list[str]:
    """Any other trainer would lose the weights, so `datasets` is told of a missing file whose name says why."""
    return [_ONLY_BY_NAME] if _has_weights(record, split) else shard_names(record, split) or []


def _has_weights(record: Mapping[str, Any], split: str) -> bool:
    """Evaluation does not use them."""
    return split == record["splits"][0] and bool(record.get("reports", {}).get(split, {}).get("weighted"))


def read_card(folder: Path, default: str = "") -> tuple[dict[str, Any], str, str]:
    """Return the header of the folder's README.md, the comments in that, and its text."""
    text = (read_object(folder / "README.md") or default.encode()).decode(errors="surrogateescape")
    if match := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError, TypeError, ValueError):  # A header that cannot be read stays as text.
            comments = re.findall(r"^#.*\n", f"{match[1]}\n", re.MULTILINE)
            return dict(yaml.safe_load(match[1])), "".join(comments), text[match.end() :]
    return {}, "", text


def card_with(folder: Path, sections: Mapping[str, list[dict[str, Any]]], earlier: list[Any], default: str) -> bytes:
    """Return the folder's README.md with these entries in the place of those of the `earlier` configs.

    All the rest may be the user's, and stays.
    """
    header, comments, text = read_card(folder, default)
    for key, own in sections.items():
        ours = [*earlier, *(entry["config_name"] for entry in own)]
        before = header[key] if isinstance(header.get(key), list) else []
        header[key] = own + [each for each in before if isinstance(each, dict) and each.get("config_name") not in ours]
    listing = yaml.safe_dump(header, sort_keys=False, allow_unicode=True, width=2**30)
    return f"---\n{comments}{listing}---\n{text}".encode(errors="surrogateescape")


@contextmanager
def scratch_beside(folder: Path) -> Iterator[Path]:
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
