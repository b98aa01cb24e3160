"""Hashes of what a cell gave, which are equal only if the ids and labels are."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

_NUMBERS = ("labels", "label", "loss_mask", "seq_lengths", "branch_starts", "branch_lengths")


def _values(row: Mapping[str, Any]) -> list[bytes]:
    names = sorted(name for name in row if name.endswith("_ids") or name in _NUMBERS)
    if names in ([], ["prompt_ids"]):  # A trainer that generates tokenizes each prompt when it is drawn.
        return [json.dumps(row["prompt"]).encode()]
    return [np.asarray(row[name], np.int64).tobytes() for name in names]


def digest_of_rows(rows: Iterable[Mapping[str, Any]]) -> str:
    if isinstance(rows, Dataset) and "prompt" not in rows.column_names:
        rows = rows.with_format("numpy")
    digest, size = hashlib.sha256(), 0
    for row in rows:
        for value in _values(row):
            digest.update(len(value).to_bytes(8, "little") + value)
            size += len(value)
    if not size:
        raise RuntimeError("The cell gave no rows.")
    return digest.hexdigest()[:12]


def digest_of_file(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:12]
