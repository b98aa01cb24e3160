"""Prepared rows of any kind, as the sequences of tokens that a model reads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from datasets import Dataset

from arrowfeed.core.names import BRANCH_LENGTHS, BRANCH_STARTS, IGNORED, TRACE, TREE_IDS
from arrowfeed.inspection.limits import ANSWER_COLUMNS
from arrowfeed.rows.forest import Forest
from arrowfeed.rows.trees import TREE_COLUMNS, forest_of, plain_rows

_COLUMNS = ("input_ids", "loss_mask", "seq_lengths", "prompt_ids", *ANSWER_COLUMNS, "label", *TREE_COLUMNS, TRACE)


@dataclass(frozen=True)
class TokenSequence:
    """What the model reads in one piece: an example, a document of a packed row, a tree, or one side of a pair."""

    row: int
    title: str
    ids: np.ndarray
    labels: np.ndarray
    tree: Forest | None = None
    """The branches that the tokens belong to, if there are several."""
    weights: np.ndarray | None = None
    """The weight of each token, unless all of its row's are 1."""


def sequences_of(dataset: Dataset) -> Iterator[TokenSequence]:
    tokens = dataset.select_columns([name for name in _COLUMNS if name in dataset.column_names])
    for number, row in enumerate(tokens.with_format("numpy")):
        if TREE_IDS in row:
            yield from _trees(number, row)
        elif "input_ids" in row:
            yield from _documents(number, row)
        else:
            yield from _answers(number, row)


def untangled(items: Iterable[TokenSequence]) -> Iterator[TokenSequence]:
    """Yield each branch of a tree as its plain row, and other sequences as they are."""
    for item in items:
        if item.tree is None:
            yield item
            continue
        shape = {BRANCH_STARTS: item.tree.starts, BRANCH_LENGTHS: item.tree.lengths}
        for row in plain_rows({TREE_IDS: item.ids, "labels": item.labels, **shape}):
            yield TokenSequence(item.row, item.title, row["input_ids"], row["labels"])


def _trees(number: int, row: dict[str, Any]) -> Iterator[TokenSequence]:
    forest = forest_of(row)
    roots = np.flatnonzero(forest.starts == 0).tolist()
    for position, (first, stop) in enumerate(pairwise([*roots, len(forest.starts)]), start=1):
        title = f"document {position} of {len(roots)}" if len(roots) > 1 else ""
        tree = Forest(forest.starts[first:stop], forest.lengths[first:stop]) if stop - first > 1 else None
        own = slice(forest.offsets[first], forest.offsets[stop])
        yield TokenSequence(number, title, row[TREE_IDS][own], row["labels"][own], tree, _weights_in(row, own))


def _documents(number: int, row: dict[str, Any]) -> Iterator[TokenSequence]:
    ids, labels = row["input_ids"], row.get("labels", row["input_ids"])
    labels = np.where(row["loss_mask"], ids, IGNORED) if "loss_mask" in row and "labels" not in row else labels
    lengths = row.get("seq_lengths", [len(ids)])
    for position, (start, stop) in enumerate(pairwise(accumulate(lengths, initial=0)), start=1):
        title = f"document {position} of {len(lengths)}" if "seq_lengths" in row else ""
        yield TokenSequence(
            number, title, ids[start:stop], labels[start:stop], None, _weights_in(row, slice(start, stop))
        )


def _answers(number: int, row: dict[str, Any]) -> Iterator[TokenSequence]:
    prompt = np.asarray(row.get("prompt_ids", []), np.int64)
    if row.keys().isdisjoint(ANSWER_COLUMNS):
        yield TokenSequence(number, "prompt", prompt, np.full(len(prompt), IGNORED))
    for name in ANSWER_COLUMNS:
        if name in row:
            answer = np.asarray(row[name], np.int64)
            title = name.removesuffix("_ids") if name != "completion_ids" else "good" if row["label"] else "bad"
            ignored = np.full(len(prompt), IGNORED)
            ids, weight = np.concatenate([prompt, answer]), _weights_in(row, slice(1))
            weights = None if weight is None else weight.repeat(len(ids))
            yield TokenSequence(number, title, ids, np.concatenate([ignored, answer]), None, weights)


def _weights_in(row: dict[str, Any], tokens: slice) -> np.ndarray | None:
    if not (trace := row.get(TRACE)) or len(trace["span_weight"]) == 0:
        return None
    return np.repeat(trace["span_weight"], trace["span_length"])[tokens]
