"""The manifest of a prepared folder, which alone says which files hold its rows."""

import json
import re
from pathlib import Path
from typing import Any

from arrowfeed.core.errors import DataError
from arrowfeed.io.objects import read_object

FORMAT, TREES_FORMAT = 2, 3
"""Only a folder of tree rows or with weights has the later one, for which earlier releases refuse it."""
RECORD_FILE = "arrowfeed.json"
UNFINISHED = "arrowfeed.unfinished"
"""Stands in a folder at a URL while it is written."""

OWN_FILES = {RECORD_FILE, UNFINISHED, "README.md", "dataset_dict.json"}
OWN_FILES_OF_A_SPLIT = {"state.json", "dataset_info.json"}
SHARD_NAME = re.compile(r"([0-9a-f]{32}|data-\d+-of-\d+)\.arrow")
"""Format 2 names a shard by its content, and format 1 as `datasets` does."""

Record = dict[str, Any]


def read_record(folder: Path) -> Record:
    """Return the folder's manifest, or an empty one if it has none. Any path may be asked, such as a file's parent."""
    file = folder / RECORD_FILE
    if not file.is_file() or (text := read_object(file)) is None:
        return {}
    try:
        record = json.loads(text)
    except ValueError:
        record = None
    if isinstance(record, dict) and isinstance(record.get("format"), int) and record["format"] > TREES_FORMAT:
        raise DataError(f"{folder} was prepared by a later release of arrowfeed. Upgrade, or prepare it again.")
    if not _is_sound(record):
        raise DataError(f"{folder / RECORD_FILE} is damaged. Remove the folder, and prepare it again.")
    return record


def shard_names(record: Record, split: str) -> list[str] | None:
    """Return the files of a split in their order, or None for format 1, which does not list them."""
    if "shards" not in record:
        return None
    return [f"{digest}.arrow" for digest, _, _ in record["shards"].get(split, ())]


def _is_sound(record: Any) -> bool:
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        return False
    splits = record.get("splits")
    if not (isinstance(splits, list) and splits and all(isinstance(name, str) for name in splits)):
        return False
    sections = ("shards", "features", "reports", "settings", "labels", "mixing", "tokens", "vocabulary", "origins")
    if not all(isinstance(record.get(name, {}), dict) for name in sections):
        return False
    return record["format"] == 1 or all(_lists_split(record, name) for name in splits)


def _lists_split(record: Record, name: str) -> bool:
    shards = record.get("shards", {}).get(name)
    if not (isinstance(shards, list) and shards and isinstance(record.get("features", {}).get(name), dict)):
        return False
    return all(isinstance(shard, list) and list(map(type, shard)) == [str, int, int] for shard in shards)
