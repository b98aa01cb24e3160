"""Paths, URLs, glob patterns and folders to a list of data files."""

import glob
import json
import os
import re
from collections.abc import Iterable
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from arrowfeed.core.errors import DataError
from arrowfeed.io.files import FORMAT_OF_SUFFIX, Paths, as_path, format_of, is_path, is_url, listed, reaching
from arrowfeed.io.manifest import (
    OWN_FILES,
    OWN_FILES_OF_A_SPLIT,
    RECORD_FILE,
    SHARD_NAME,
    UNFINISHED,
    Record,
    read_record,
    shard_names,
)
from arrowfeed.io.refusals import refusal
from arrowfeed.io.split_names import splits_by_name

_NOT_DATA = re.compile(
    r"[._].*|(readme|licen[cs]e|notice|changelog|requirements)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE
)


def find_files(paths: Paths) -> list[Path]:
    """Return the data files in the order given, and by name within a folder or a pattern."""
    files = [file for name in listed(paths) for file in _files_named(name)]
    if not files:
        raise DataError("No data file was given. Pass a file, a folder or a glob pattern.")
    return files


def is_read_here(name: str, config: str | None) -> bool:
    """Return whether `load_data` reads this dataset. `datasets` reads the Hub, and folders of images or audio."""
    if not is_path(name):
        return False
    folder = as_path(name)
    with reaching([folder]):
        was_saved = is_saved_dataset(folder) or any(
            (folder / own).is_file() for own in (RECORD_FILE, "dataset_dict.json")
        )
    splits = None if was_saved else _splits_on_card(folder, config)
    return config is None if splits is None else all(map(format_of, chain(*splits.values())))


def is_saved_dataset(path: Path) -> bool:
    """Return whether `Dataset.save_to_disk` wrote this folder."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def refuse_unfinished(folder: Path) -> None:
    if (folder / UNFINISHED).is_file() and not (folder / RECORD_FILE).is_file():
        raise DataError(f"{folder} is the output of a preparation that has not finished. Wait for it, or run it again.")


def splits_of(folder: Path, config: str | None = None) -> dict[str, list[Path]]:
    """Return a folder's data by split, as its manifest, its card or else the names of its files say."""
    if record := read_record(folder):
        return {split: [folder / split] for split in record["splits"]}
    refuse_unfinished(folder)
    if is_saved_dataset(folder) or folder.name in read_record(folder.parent).get("splits", ()):
        return {"train": [folder]}
    if (folder / "dataset_dict.json").is_file():
        return {split: [folder / split] for split in _listed_in(folder / "dataset_dict.json", "splits")}
    if (on_card := _splits_on_card(folder, config)) is not None:
        return on_card
    paths = _data_under(folder)
    if not paths:
        raise DataError(f"The folder {folder} holds no data file. Their names end in {', '.join(FORMAT_OF_SUFFIX)}.")
    return splits_by_name(folder, paths)


def _splits_on_card(folder: Path, config: str | None) -> dict[str, list[Path]] | None:
    if not (card := folder / "README.md").is_file():
        return None
    from arrowfeed.io.cards import splits_on_card  # It imports datasets, which is slow.

    return splits_on_card(card, config)


def _files_named(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if shards := shard_names(read_record(path.parent), path.name):
        return [path / name for name in shards]
    if is_saved_dataset(path):
        return [path / file["filename"] for file in _listed_in(path / "state.json", "_data_files")]
    if path.is_dir():
        return _files_of_folder(path)
    if os.path.lexists(str(path)):
        raise DataError(f"{path} is a pipe, a device or a broken link. Save the data to a file first.")
    matches = _as_manifests_list(sorted(_matching(path)))
    # `**` finds a folder's files by itself, and a wildcard also finds what lies beside the data.
    matches = [match for match in matches if not (match.is_dir() and "**" in str(path))]
    matches = [match for match in matches if not _NOT_DATA.fullmatch(match.name)] or matches
    if not matches and is_url(path):
        _check_access(path)
    if not matches:
        fix = "URL" if is_url(path) else f"path, which starts from {Path.cwd()}"
        raise DataError(f"No file or folder matches {path}. Check the {fix}.")
    return find_files(matches)


def _as_manifests_list(matches: list[Path]) -> list[Path]:
    """Of what lies in a prepared folder, keep the splits and shards that its manifest lists, in that order.

    A folder at a URL keeps the shards of earlier preparations, and `datasets` writes its own files beside shards.
    """
    cached_record = cache(read_record)
    kept: list[Path] = []
    for folder, group in groupby(matches, lambda match: match.parent):
        own = list(group)
        # Only such names can be a prepared folder's, which spares a request for each folder of other data.
        if any(match.name in OWN_FILES or not match.suffix for match in own) and (record := cached_record(folder)):
            kept += [match for match in own if match.name in record["splits"]]
        elif any(match.suffix == ".arrow" or match.name in OWN_FILES_OF_A_SPLIT for match in own):
            refuse_unfinished(folder.parent)
            kept += _listed_shards(folder, cached_record(folder.parent), own)
        else:
            kept += own
    return kept


def _listed_shards(folder: Path, record: Record, matches: list[Path]) -> list[Path]:
    if not record:
        return matches
    names = shard_names(record, folder.name)
    if names is None:
        return [match for match in matches if SHARD_NAME.fullmatch(match.name)]
    matched = {match.name for match in matches}
    return [folder / name for name in names if name in matched]


def _check_access(url: Any) -> None:
    """A file system says that nothing is there where it may not look."""
    try:
        url.fs.ls(url.path.partition("*")[0].rpartition("/")[0])
    except Exception as error:
        if refused := refusal(error, url):
            raise refused from None
        if not isinstance(error, OSError):
            raise


def _matching(pattern: Any) -> Iterable[Path]:
    if is_url(pattern):
        return (pattern.with_segments(pattern.fs.unstrip_protocol(name)) for name in pattern.fs.glob(pattern.path))
    return map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207


def _files_of_folder(folder: Path) -> list[Path]:
    splits = splits_of(folder)
    if len(splits) > 1:
        firsts = ", ".join(f"{split} ({paths[0]})" for split, paths in splits.items())
        raise DataError(f"The folder {folder} holds several splits: {firsts}. Name the files of one, or a pattern.")
    files = find_files(*splits.values())
    formats = {format_of(file): file.name for file in files}
    stems = {file.parent / file.name.partition(".")[0] for file in files}
    if len(formats) > 1 and ("text" in formats or len(stems) < len(files)):
        raise DataError(
            f"The folder {folder} holds files of several formats ({', '.join(formats.values())}), which may be copies "
            f"or notes. Name the files to read, or a pattern such as {folder / f'*{files[0].suffix}'}."
        )
    return files


def _data_under(folder: Path) -> list[Path]:
    found = []
    for path in sorted(folder.iterdir()):
        if _NOT_DATA.fullmatch(path.name):
            continue
        if not path.is_dir():
            found += [path] if format_of(path) else []
        elif record := read_record(path):
            found += [path / split for split in record["splits"]]
        elif is_saved_dataset(path):
            found.append(path)
        elif not folder.resolve().is_relative_to(path.resolve()):  # A link back up would never end.
            found += _data_under(path)
    return found


def _listed_in(file: Path, key: str) -> list:
    try:
        return json.loads(file.read_bytes())[key]
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{file} is damaged. Save the dataset again.") from None
