"""The origins of prepared rows. A row holds an origin's number and a line, and its dataset names the origins."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from xxhash import xxh32_intdigest

from arrowfeed.io.origins import places_of_rows

_DESCRIPTION = "Origins of arrowfeed's rows: "


@dataclass(frozen=True)
class Origin:
    source: str
    """The alias."""
    file: str
    """It is empty for rows that came from no file."""
    unit: str
    """Whether the file has a "line" or a "row" for a place."""

    @property
    def number(self) -> int:
        """It follows from the names alone, so the rows of separate preparations can be joined."""
        return xxh32_intdigest(json.dumps([self.source, self.file, self.unit]).encode())


Origins = Mapping[int, Origin]


@dataclass(frozen=True)
class RowOrigins:
    """Where some input rows are from. Both arrays are uint32, with a value for each row."""

    numbers: np.ndarray
    lines: np.ndarray

    def take(self, rows: np.ndarray) -> "RowOrigins":
        return RowOrigins(self.numbers[rows], self.lines[rows])


def origins_of_rows(dataset: Dataset, alias: str) -> tuple[Origins, RowOrigins]:
    """Return where the input rows of a stored source are from."""
    files, owners, lines = places_of_rows(dataset)
    origins = [Origin(alias, name, unit) for name, unit in files]
    numbers = np.array([origin.number for origin in origins], np.uint32)
    used = {origins[at].number: origins[at] for at in np.flatnonzero(np.bincount(owners)).tolist()}
    return used, RowOrigins(numbers[owners], lines.astype(np.uint32))


def name_origins(dataset: Any, origins: Origins) -> None:
    """Keep them in the dataset's description, which outlives `map`, `select`, joining and `save_to_disk`."""
    dataset.info.description = _DESCRIPTION + json.dumps([asdict(origin) for origin in origins.values()])


def origins_in(dataset: Any) -> Origins:
    """Return what the origins' numbers in these prepared rows mean."""
    lines = (getattr(getattr(dataset, "info", None), "description", None) or "").splitlines()
    named = (json.loads(line.removeprefix(_DESCRIPTION)) for line in lines if line.startswith(_DESCRIPTION))
    origins = (Origin(**fields) for own in named for fields in own)
    return {origin.number: origin for origin in origins}
