"""The rows that are held out of streams.

A stream may have no end, so its evaluation set comes from its first rows, which are read before training starts. A
stream that ends among them is split exactly as stored rows are. Of a longer one, a share also keeps the same share of
all later rows out of training, so that a row's side does not depend on where in the stream it stands.

The first rows are read twice, to decide the split and then to collect its rows, so that no others stay in memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset

from arrowfeed.core.ragged import Ragged
from arrowfeed.engine.streams import Batch
from arrowfeed.io.compat import is_split_between_ranks
from arrowfeed.planning.stream_rows import dataset_of
from arrowfeed.rows.held_out import Split, cut_for, split_of

BATCH_ROWS = 1000
LEAST_ROWS, MOST_ROWS = 10_000, 100_000
"""How far a stream is read for a share. Between the two, as far as gives about `_WANTED_ROWS` to evaluate on."""

_WANTED_ROWS, _READ_FOR_EACH = 1000, 10

MarkedBatch = tuple[Batch, Ragged, np.ndarray]
"""Rows as the user gave them, their openings, and whether each may be evaluated on."""
Reader = Callable[[], Iterator[MarkedBatch]]


def split_streams(
    streams: Sequence[IterableDataset], readers: Mapping[str, Reader], size: float, seed: int
) -> list[tuple[Split, Dataset | None]]:
    """Return each stream's split and its evaluation set. `readers` has one for each stream, under its alias."""
    if any(map(is_split_between_ranks, streams)):
        raise ValueError(
            "`test_split_size` needs the same first rows on every rank, but the stream is already split between "
            "them. Give the whole stream, which the trainer then splits."
        )
    starts = {alias: _Start(reader, size) for alias, reader in readers.items()}
    split, found = split_of({alias: start.openings for alias, start in starts.items()}, size, seed), []
    for stream, (alias, start) in zip(streams, starts.items(), strict=True):
        own = split if start.is_whole else replace(split, cut=cut_for(size))
        rows = start.held_out_rows(own)
        if not rows and split.holds_out(start.openings).any():
            raise ValueError(
                f"`test_split_size` cannot hold out rows of the stream {alias!r}, because that gives other rows each "
                "time it is read. Give its generator a fixed seed, or give an eval_dataset."
            )
        found.append((own, dataset_of(rows, stream) if rows else None))
    return found


class _Start:
    """The first rows of a stream."""

    def __init__(self, reader: Reader, size: float) -> None:
        wanted = _READ_FOR_EACH * size if size >= 1 else min(_WANTED_ROWS / size, MOST_ROWS)
        left, batches, self.is_whole = max(LEAST_ROWS, wanted), [], True
        for _, openings, usable in reader():
            if left <= 0:
                self.is_whole = False
                break
            left -= len(openings)
            batches.append(openings.take(np.flatnonzero(usable)))
        self.openings, self._reader, self._batches = Ragged.concatenate(batches), reader, len(batches)

    def held_out_rows(self, split: Split) -> list[dict[str, Any]]:
        rows = []
        for batch, openings, usable in islice(self._reader(), self._batches):
            for at in np.flatnonzero(usable & split.holds_out(openings)).tolist():
                rows.append({name: values[at] for name, values in batch.items()})
        return rows
