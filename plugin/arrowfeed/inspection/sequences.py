"""The token sequences in the prepared rows of any trainer."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from datasets import Dataset

from arrowfeed.core.names import IGNORED

_ANSWERS = ("chosen_ids", "rejected_ids", "completion_ids")
_COLUMNS = ("input_ids", "labels", "seq_lengths", "prompt_ids", *_ANSWERS, "label")


@dataclass(frozen=True)
class TokenSequence:
    """What the model reads in one piece: an example, a document of a packed row, or one side of a pair."""

    row: int
    title: str
    ids: np.ndarray
    labels: np.ndarray


def sequences_of(dataset: Dataset) -> Iterator[TokenSequence]:
    tokens = dataset.select_columns([name for name in _COLUMNS if name in dataset.column_names])
    for number, row in enumerate(tokens.with_format("numpy")):
        yield from _documents(number, row) if "input_ids" in row else _answers(number, row)


def _documents(number: int, row: dict[str, Any]) -> Iterator[TokenSequence]:
    ids, labels = row["input_ids"], row.get("labels", row["input_ids"])
    lengths = row.get("seq_lengths", [len(ids)])
    for position, (start, stop) in enumerate(pairwise(accumulate(lengths, initial=0)), start=1):
        title = f"document {position} of {len(lengths)}" if "seq_lengths" in row else ""
        yield TokenSequence(number, title, ids[start:stop], labels[start:stop])


def _answers(number: int, row: dict[str, Any]) -> Iterator[TokenSequence]:
    prompt = np.asarray(row.get("prompt_ids", []), np.int64)
    for name in _ANSWERS:
        if name in row:
            answer = np.asarray(row[name], np.int64)
            title = name.removesuffix("_ids") if name != "completion_ids" else "good" if row["label"] else "bad"
            ignored = np.full(len(prompt), IGNORED)
            yield TokenSequence(number, title, np.concatenate([prompt, answer]), np.concatenate([ignored, answer]))
