"""The origins of prepared rows. A row holds an origin's number and a line, and its dataset names the origins."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from xxhash import xxh32_intdigest

from arrowfeed.core.errors import DataError
from arrowfeed.core.tables import rows_from_table
from arrowfeed.io.compat import datasets_read_by, files_read_by, mapped_files, positions_of, readers_of, shards_of
from arrowfeed.io.files import as_path, full_name, reaching
from arrowfeed.io.manifest import Record
from arrowfeed.io.origins import NO_FILE, InputFile, Places, in_order_of, places_of_rows
from arrowfeed.io.prepared import prepared_splits, splits_with
from arrowfeed.io.reader import DataFile
from arrowfeed.io.versions import is_other_version, version_by_date

if TYPE_CHECKING:
    from datasets import Dataset, DatasetInfo

_DESCRIPTION = "Origins of arrowfeed's rows: "


@dataclass(frozen=True)
class Origin:
    source: str
    """The alias."""
    file: str = ""
    """An absolute path or a URL. It is empty for rows that came from no file."""
    unit: str = ""
    """What a row's number counts: a "line" from 1, a "row" from 0, or a "chat at" one of those. It is empty if the
    place is unknown, and the number then means nothing."""
    version: str = ""
    """What the file held (`io/versions.py`). Joined datasets may have several, with spaces between them."""

    @property
    def number(self) -> int:
        """It follows from the names alone, so that separate preparations can be joined, and files can grow."""
        return xxh32_intdigest(json.dumps([self.source, self.file, self.unit]).encode())


Origins = Mapping[int, Origin]


@dataclass(frozen=True)
class RowOrigins:
    """Where some input rows are from. Both arrays are uint32, with a value for each row."""

    numbers: np.ndarray
    lines: np.ndarray

    def take(self, rows: np.ndarray) -> RowOrigins:
        return RowOrigins(self.numbers[rows], self.lines[rows])


class SourceOrigins(Protocol):
    def take(self, rows: np.ndarray) -> RowOrigins: ...


@dataclass(frozen=True)
class _OnTheCluster:
    """Reads the lines of a `StoredDataset` only where they are needed, so that the driver never holds them."""

    dataset: Dataset
    numbers: np.ndarray

    def take(self, rows: np.ndarray) -> RowOrigins:
        places = shards_of(self.dataset).places_at(self.dataset.positions_at(rows))
        return RowOrigins(self.numbers[places.owners], places.lines.astype(np.uint32))


def origins_of_rows(dataset: Dataset, alias: str, *, is_held_out: bool = False) -> tuple[list[Origin], SourceOrigins]:
    """Return where the input rows of a stored source are from."""

    def origins_of(files: Sequence[InputFile]) -> tuple[list[Origin], np.ndarray]:
        # Held-out rows are counted anew, so their numbers are not those in the user's dataset.
        units = ["held-out row" if is_held_out and file == NO_FILE else file.unit for file in files]
        origins = [Origin(alias, file.path, unit, file.version) for file, unit in zip(files, units, strict=True)]
        return origins, np.array([origin.number for origin in origins], np.uint32)

    if (shards := shards_of(dataset)) is not None and shards.contents.files:
        shards.measures  # noqa: B018  Workers read them, but cannot run the stage that makes them.
        origins, numbers = origins_of(shards.contents.listed)
        return origins, _OnTheCluster(dataset, numbers)
    places = _with_mapped_files(dataset)
    origins, numbers = origins_of(places.files)
    used = np.flatnonzero(np.bincount(places.owners)).tolist()
    return [origins[at] for at in used], RowOrigins(numbers[places.owners], places.lines)


def _with_mapped_files(dataset: Dataset) -> Places:
    """`datasets` forgets the files that it has loaded. Its own Arrow files at least show a row's text."""
    shards, positions = shards_of(dataset), positions_of(dataset)
    if shards is not None and shards.sent is not None:
        return in_order_of(dataset, _with_mapped_files(shards.sent))
    places = places_of_rows(dataset)
    untraced = np.flatnonzero(places.owners == 0)
    if shards is not None or not len(untraced) or not (blocks := mapped_files(dataset)):
        return places
    try:
        files = [InputFile("", "row", full_name(file), version_by_date(file)) for file, _, _ in blocks]
    except OSError:  # A file stays mapped after it has been removed.
        return places
    starts = np.cumsum([0, *(rows for _, _, rows in blocks)])
    stored = untraced if positions is None else positions[untraced]
    owners = np.searchsorted(starts, stored, "right") - 1
    places.owners[untraced] = len(places.files) + owners
    places.lines[untraced] = stored - starts[owners] + np.array([first for _, first, _ in blocks])[owners]
    return replace(places, files=[*places.files, *files])


def name_origins(info: DatasetInfo, origins: Iterable[Origin]) -> None:
    """Keep them in a dataset's description, which outlives `map`, `select`, joining and `save_to_disk`."""
    if entries := [asdict(origin) for origin in dict.fromkeys(origins)]:
        others = [line for line in (info.description or "").splitlines() if not line.startswith(_DESCRIPTION)]
        info.description = "\n".join([*others, _DESCRIPTION + json.dumps(entries)])


def named_origins(dataset: Any) -> list[Origin]:
    """Return the origins that these prepared rows name, themselves or in the manifests of their folders."""
    lines = (getattr(getattr(dataset, "info", None), "description", None) or "").splitlines()
    named = (json.loads(line.removeprefix(_DESCRIPTION)) for line in lines if line.startswith(_DESCRIPTION))
    origins, splits = [Origin(**entry) for own in named for entry in own], prepared_splits(dataset)
    for read, kwargs in readers_of(dataset):
        splits += splits_with(files_read_by(kwargs))
        origins += [origin for shard in datasets_read_by(read, kwargs)[:1] for origin in named_origins(shard)]
    origins += [origin for split in splits for origin in origins_of_split(split.record, split.name)]
    return list(dict.fromkeys(origins))


def origins_in(dataset: Any) -> Origins:
    """Return what the origins' numbers in these prepared rows mean."""
    # A copy that `load_dataset` has made knows only the folder's card.
    cards = (split.record.get("sources", {}) for split in prepared_splits(dataset))
    sources = {number: Origin(alias) for card in cards for alias, numbers in card.items() for number in numbers}
    return sources | _by_number(named_origins(dataset))


def _by_number(origins: Iterable[Origin]) -> dict[int, Origin]:
    """Where two origins have one number by chance, their rows are of an unknown place."""
    groups: dict[int, list[Origin]] = {}
    for origin in origins:
        groups.setdefault(origin.number, []).append(origin)
    found = {}
    for number, own in groups.items():
        if len({(origin.source, origin.file, origin.unit) for origin in own}) == 1:
            found[number] = replace(own[0], version=" ".join(origin.version for origin in own).strip())
        elif len({origin.source for origin in own}) == 1:
            found[number] = Origin(own[0].source)
    return found


def origins_of_split(record: Record, split: str) -> list[Origin]:
    return [Origin(**entry) for entry in record.get("origins", {}).get(split, ())]


def numbers_by_source(splits: Mapping[str, list[dict[str, str]]]) -> dict[str, list[int]]:
    """Return the numbers of each source, from the origins in a manifest."""
    numbers: dict[str, list[int]] = {}
    for number, origin in _by_number(Origin(**entry) for own in splits.values() for entry in own).items():
        numbers.setdefault(origin.source, []).append(number)
    return numbers


def has_changed(origin: Origin) -> bool | None:
    """Return whether the file differs from what was read, or None if that cannot be told, as when it is gone."""
    try:
        changes = {is_other_version(as_path(origin.file), version) for version in origin.version.split()}
    except Exception:  # Each kind of URL fails with errors of its own.
        return None
    if True in changes:
        return True
    return False if changes == {False} else None


def read_rows(origin: Origin, lines: Sequence[int]) -> list[dict[str, Any] | None]:
    """Return the row that is now at each of these places, or None unless there is just one. A chat gives its first.

    Raises:
        OSError: If the file cannot be opened.
    """
    if not (origin.file and origin.unit and len(lines)):
        return [None] * len(lines)
    file, wanted, unit = DataFile(as_path(origin.file)), np.unique(lines), origin.unit.split()[-1]
    found: dict[int, list[dict[str, Any]]] = {}
    with reaching([file.path]), suppress(DataError):  # The rows before a damaged place are still found.
        for table, places in file.read_around(wanted, unit):
            at = np.flatnonzero(np.isin(places, wanted))
            for place, row in zip(places[at].tolist(), rows_from_table(table.take(at)), strict=True):
                found.setdefault(place, []).append(row)
    return [found[line][0] if len(found.get(line, ())) == 1 else None for line in map(int, lines)]
