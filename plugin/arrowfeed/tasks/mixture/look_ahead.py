"""The rows that are held out of streams.

A stream may have no end, so its evaluation set comes from its first rows, which are read before training starts. A
stream that ends among them is split exactly as stored rows are. Of a longer one, a share also keeps the same share of
all later rows out of training, so that a row's side does not depend on where in the stream it stands.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset

from arrowfeed.engine.streams import Batch
from arrowfeed.io.compat import is_split_between_ranks
from arrowfeed.rows.held_out import FEW_ROWS, cut_for, draws_of, held_out_draws
from arrowfeed.tasks.mixture.stream_rows import dataset_of

BATCH_ROWS = 1000
LEAST_ROWS, MOST_ROWS = 10_000, 100_000
"""How far a stream is read for a share. Between the two, as far as gives about `_WANTED_ROWS` to evaluate on."""

_WANTED_ROWS, _READ_FOR_EACH = 1000, 10

GistBatch = tuple[Batch, np.ndarray, np.ndarray]
"""Rows as the user gave them, their gists, and whether each may be evaluated on."""


@dataclass(frozen=True, kw_only=True)
class StreamSplit:
    seed: int
    draws: np.ndarray
    """Those of the evaluation rows of all sources."""
    cut: np.uint64
    evaluated: int
    """How many rows of this source are evaluated on."""

    def holds_out(self, gists: np.ndarray) -> np.ndarray:
        draws = draws_of(gists, self.seed)
        return (draws < self.cut) | np.isin(draws, self.draws)


def split_streams(
    streams: Sequence[IterableDataset], readers: Sequence[Iterable[GistBatch]], size: float, seed: int
) -> tuple[list[StreamSplit], list[Dataset | None]]:
    """Return each stream's split and its evaluation set. Each reader gives the batches of its stream."""
    if any(map(is_split_between_ranks, streams)):
        raise ValueError(
            "`test_split_size` needs the same first rows on every rank, but the stream is already split between "
            "them. Give the whole stream, which the trainer then splits."
        )
    openings = [_Opening(iter(reader), size, seed) for reader in readers]
    held = held_out_draws([opening.draws for opening in openings], size)
    splits, datasets = [], []
    for stream, opening in zip(streams, openings, strict=True):
        rows = opening.rows_with(held)
        cut = np.uint64(0) if opening.is_whole else cut_for(size)
        splits.append(StreamSplit(seed=seed, draws=held, cut=cut, evaluated=len(rows)))
        datasets.append(dataset_of(rows, stream) if rows else None)
    return splits, datasets


class _Opening:
    """The first rows of a stream. It keeps the draws of all of them, and only those rows that may be held out."""

    def __init__(self, batches: Iterator[GistBatch], size: float, seed: int) -> None:
        self.draws, self.is_whole = np.empty(0, np.uint64), True
        self._rows: list[tuple[np.uint64, dict[str, Any]]] = []
        wanted = _READ_FOR_EACH * size if size >= 1 else min(_WANTED_ROWS / size, MOST_ROWS)
        left, lowest = max(LEAST_ROWS, wanted), int(size) or FEW_ROWS
        for batch, gists, usable in batches:
            if left <= 0:
                self.is_whole = False
                break
            left -= len(gists)
            draws = draws_of(gists, seed)
            self.draws = np.append(self.draws, draws[usable])
            bound = np.unique(self.draws)[:lowest].max(initial=cut_for(size))
            self._rows = [(draw, row) for draw, row in self._rows if draw <= bound]
            for at in np.flatnonzero(usable & (draws <= bound)).tolist():
                self._rows.append((draws[at], {name: values[at] for name, values in batch.items()}))

    def rows_with(self, draws: np.ndarray) -> list[dict[str, Any]]:
        is_held = np.isin(np.array([draw for draw, _ in self._rows], np.uint64), draws)
        return [row for (_, row), flag in zip(self._rows, is_held, strict=True) if flag]
