"""Which rows of a stream to train on, and which to keep back for measuring."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import Ragged
from arrowfeed.vocab.texts import byte_count

# Enough for three digits of bytes per token, and little enough to hold in memory.
MOST_HELD_OUT_BYTES = 10_000_000


def first_rows(batches: Iterable[pa.LargeStringArray], rows: int | None) -> Iterator[pa.LargeStringArray]:
    """Reads no further than needed. None is all rows."""
    for batch in batches:
        yield batch[:rows]
        if rows is not None and (rows := rows - len(batch)) <= 0:
            return


class HoldOut:
    """Keeps back every `every`-th row, until it has enough. 0 keeps none."""

    def __init__(self, every: int) -> None:
        self._every = every
        self.held_out: list[pa.LargeStringArray] = []
        self.held_out_bytes = self.trained_rows = self.trained_bytes = 0

    def training_batches(self, batches: Iterable[pa.LargeStringArray]) -> Iterator[pa.LargeStringArray]:
        read = 0
        for batch in batches:
            kept = self._kept_back(batch, read)
            read += len(batch)
            if kept.any():
                self.held_out.append(batch.filter(kept))
                self.held_out_bytes += byte_count(self.held_out[-1])
                batch = batch.filter(~kept)
            self.trained_rows += len(batch)
            self.trained_bytes += byte_count(batch)
            yield batch

    def _kept_back(self, batch: pa.LargeStringArray, read: int) -> np.ndarray:
        """Decided row by row, so that the same rows give the same merges in any file format."""
        if not self._every:
            return np.zeros(len(batch), bool)
        due = (read + 1 + np.arange(len(batch))) % self._every == 0
        sizes = due * Ragged.from_strings(batch).lengths
        return due & (self.held_out_bytes + np.cumsum(sizes) - sizes < MOST_HELD_OUT_BYTES)
