"""Prepared splits as a folder that `load_from_disk`, `load_dataset` and `load_data` all read."""

import json
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

from arrowfeed.core.errors import DataError
from arrowfeed.engine.disk import ABANDONED_AFTER_SECONDS, Lock, explaining_no_room, trying_lock
from arrowfeed.io.files import as_path, is_url
from arrowfeed.io.origins import first_file

FORMAT = 1
RECORD_FILE = "arrowfeed.json"

_CARD = """\
---
configs:
- config_name: default
  data_files:
{files}
---

Token ids prepared by arrowfeed. {record} names the tokenizer and holds the reports.

arrowfeed's SFT and reward trainers take such a folder with the config that prepared it. For stock TRL, set
`dataset_kwargs={{"skip_prepare_dataset": True}}` and turn `assistant_only_loss` off: the labels are already made, and
packing the rows a second time would lose the boundaries between documents.
"""


def check_destination(folder: Path) -> None:
    if folder.exists() and not (folder / RECORD_FILE).exists() and (folder.is_file() or any(folder.iterdir())):
        raise ValueError(
            f"{folder} already exists, and is not the output of `arrowfeed prepare`. Choose another folder."
        )
    if folder.exists() and (others := {path.name for path in folder.iterdir()} - _own_names(folder)):
        raise ValueError(f"{folder} also holds {sorted(others)}, which would be lost. Choose another folder.")


def check_split_names(names: list[str]) -> None:
    """The first is that of the training set."""
    for number, name in enumerate(names[1:], 1):
        taken = sorted({"train", "all", *names[:number]})  # `datasets` keeps "all" for the union of splits.
        if name in taken or not re.fullmatch(r"\w+", name):
            raise ValueError(
                f"The evaluation set {name!r} cannot be a split of the prepared folder. Give it a name of letters, "
                f"digits and underscores, other than {' or '.join(taken)}."
            )


def _own_names(folder: Path) -> set[str]:
    record = folder / RECORD_FILE
    splits = json.loads(record.read_bytes())["splits"] if record.exists() else []
    return {RECORD_FILE, "README.md", "dataset_dict.json", *splits}


def export(splits: Mapping[str, Dataset], folder: Path, facts: Mapping[str, Any]) -> None:
    """It replaces only an earlier export. A local folder appears whole, and one at a URL loads only once it is."""
    check_destination(folder)
    local = Path(tempfile.gettempdir(), "arrowfeed") if is_url(folder) else folder.resolve()
    fix = "choose another --output_dir, then run again: the prepared shards are kept in the cache"
    with explaining_no_room(str(local), fix), _scratch_beside(local) as scratch:
        new = scratch / "new"
        DatasetDict(splits).save_to_disk(new)
        files = "\n".join(
            f"  - split: {json.dumps(name)}\n    path: {json.dumps(f'{name}/*.arrow')}" for name in splits
        )
        (new / "README.md").write_text(_CARD.format(files=files, record=RECORD_FILE), encoding="utf-8")
        record = {"format": FORMAT, "splits": list(splits), **facts}
        (new / RECORD_FILE).write_text(json.dumps(record, indent=2), encoding="utf-8")
        if is_url(folder):
            return _upload(new, folder)
        if local.exists():
            shutil.move(local, scratch / "old")
        new.rename(local)


def _upload(new: Path, url: Any) -> None:
    """Nothing is renamed at a URL. The record goes first, so that the next export may replace half of one."""
    if url.exists():
        url.fs.rm(url.path, recursive=True)
    url.mkdir(parents=True, exist_ok=True)
    names = sorted(new.iterdir(), key=lambda path: (path.name != RECORD_FILE, path.is_file(), path.name))
    for path in names:  # dataset_dict.json, without which the folder does not load, comes last.
        url.fs.put(str(path), (url / path.name).path, recursive=True)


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


def record_of(dataset: Any) -> dict[str, Any]:
    """That of the prepared folder in which the dataset lies, if any."""
    file = first_file(dataset) if isinstance(dataset, Dataset) else None
    if (
        file is None
        or not file.endswith(".arrow")
        or not (record := as_path(file).parent.parent / RECORD_FILE).is_file()
    ):
        return {}
    return json.loads(record.read_bytes())


def some_tokens(tokenizer: Any) -> dict[str, Any]:
    """Enough of a vocabulary to tell it from another. Tokens that are added later do not change them."""
    size = getattr(tokenizer, "vocab_size", 0) if hasattr(tokenizer, "convert_ids_to_tokens") else 0
    return {str(id): tokenizer.convert_ids_to_tokens(id) for id in range(size // 17, size, max(1, size // 17))}


def check_record(record: dict[str, Any], kind: str, tokenizer: Any, name: str) -> None:
    """Folders of release 0.1.0 name neither their kind nor their tokens."""
    if record.get("kind", kind) != kind:
        raise DataError(
            f"The {name} dataset was prepared for {record['kind']}, not {kind}. Give the source data instead."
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
