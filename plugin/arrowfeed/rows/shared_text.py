"""The runs of words that many rows share, such as an instruction, a template for the answer or a licence.

The count is exact, at the cost of two sorts of all the runs. Beyond a few million, they wait in a temporary file and
are counted a range of hashes at a time, so memory does not grow with the text.
"""

from collections.abc import Iterable
from tempfile import SpooledTemporaryFile

import numpy as np

from arrowfeed.core.ragged import Ragged, offsets_of

MANY_ROWS = 16

RUNS_AT_ONCE = 2**23
_LEAST_BITS = 16


def distinct_runs(rows: Ragged) -> np.ndarray:
    """Return the runs of these rows in ascending order, each once for every row that has it."""
    keys = rows.values.astype(np.uint64)
    keys <<= 32
    keys |= np.repeat(np.arange(len(rows), dtype=np.uint32), rows.lengths)
    keys.sort()
    is_new = np.ones(len(keys), bool)
    is_new[1:] = keys[1:] != keys[:-1]
    return (keys[is_new] >> 32).astype(np.uint32)


def shared_runs(batches: Iterable[np.ndarray], total: int) -> np.ndarray:
    """Return the runs that many rows have. Each batch is from `distinct_runs`, and `total` is about their size."""
    ranges = total // RUNS_AT_ONCE + 1
    edges = (np.arange(1, ranges) * 2**32 // ranges).astype(np.uint32)
    places, shared = [], []
    with SpooledTemporaryFile(4 * RUNS_AT_ONCE) as file:
        for runs in batches:
            places.append(file.tell() + runs.itemsize * np.r_[0, np.searchsorted(runs, edges), len(runs)])
            file.write(runs.data)
        for at in range(ranges):
            data = bytearray()
            for own in places:
                file.seek(own[at])
                data += file.read(own[at + 1] - own[at])
            runs = np.frombuffer(data, np.uint32)
            runs.sort()
            later = runs[MANY_ROWS - 1 :]
            shared.append(np.unique(later[later == runs[: len(later)]]))
    return np.concatenate(shared)


class SharedText:
    """A set of runs. They are hashes, so their first bits say where in the sorted list to look for one."""

    def __init__(self, runs: np.ndarray) -> None:
        """`runs` ascends."""
        bits = min(32, max(_LEAST_BITS, len(runs).bit_length()))
        self._shift, self._is_empty = 32 - bits, len(runs) == 0
        self._firsts = offsets_of(np.bincount(runs >> self._shift, minlength=2**bits)).astype(np.uint32)
        self._runs = np.append(runs.astype(np.int64), 2**32)  # No run is as large, so every search ends.

    def has(self, runs: np.ndarray) -> np.ndarray:
        if self._is_empty:
            return np.zeros(len(runs), bool)
        places = self._firsts.take(runs >> self._shift)
        met = self._runs.take(places)
        searching = np.flatnonzero(met < runs)
        while len(searching):
            places[searching] += 1
            met[searching] = self._runs.take(places[searching])
            searching = searching[met[searching] < runs[searching]]
        return met == runs
