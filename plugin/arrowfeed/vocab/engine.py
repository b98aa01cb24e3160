"""One incremental merge engine for all four algorithms, and for encoding.

Training asks it for the best candidate and merges that; encoding, and continuing from existing merges, replay a list.
A step costs a few calls into compiled code plus the slots it changes, whatever the size of the corpus. Everything that
allocates is here, and everything that loops over slots is in `index`.
"""

import numpy as np

from arrowfeed.core.ragged import Ragged
from arrowfeed.vocab import index
from arrowfeed.vocab.layout import NONE, WordSlots, check_addressable
from arrowfeed.vocab.vocabulary import Vocabulary

FIRST_CAPACITY = 1024


class Merger:
    def __init__(self, layout: WordSlots, longest_run: int, connected_from: int | None) -> None:
        """Runs across words count from step `connected_from` on; None is never."""
        slots, width = len(layout.slots), longest_run - 1
        check_addressable(slots * width)
        self._layout = layout
        self._connected_from = connected_from
        self._closed_from = len(layout.groups) if connected_from == 0 else layout.first_document
        self._index = index.Index(
            places=np.full(3 * slots * width, NONE, np.int32).view(index.OCCURRENCE),
            candidates=np.empty(FIRST_CAPACITY, index.CANDIDATE),
            table=np.full(2 * FIRST_CAPACITY, NONE, np.int32),
            heap=np.empty(FIRST_CAPACITY, index.ENTRY),
            sizes=np.zeros(1, index.SIZES),
            width=width,
        )
        self._tokens = np.empty(longest_run, np.int32)
        self._places = np.empty(slots, np.int32)
        self._changed = np.arange(slots, dtype=np.int32)
        self._add_runs(self._changed)

    def learn(self, vocabulary: Vocabulary) -> bool:
        """Merge the best candidate, and add it to a vocabulary whose merges are all applied. False if none is left."""
        self._reach(len(vocabulary.merges))
        length, places = index.best_candidate(self._layout, self._index, self._tokens, self._places)
        if places:
            self._replace(places, vocabulary.add(self._tokens[:length].tolist()))
        return places > 0

    def replay(self, merges: Ragged, results: list[int]) -> None:
        """Apply the first merges in order. Row `i` is the tokens that step `i` joins into token `results[i]`."""
        connection = len(merges) if self._connected_from is None else min(self._connected_from, len(merges))
        for step, stop in (0, connection), (connection, len(merges)):
            self._reach(step)
            while step < stop:
                skipped, places = index.next_present(
                    self._index, merges.values, merges.offsets[step : stop + 1], self._places
                )
                if not places:
                    break
                self._replace(places, results[step + skipped])
                step += skipped + 1

    def _reach(self, step: int) -> None:
        """Open the documents to merging when their step has come."""
        if step == self._connected_from and self._closed_from < len(self._layout.groups):
            self._closed_from = len(self._layout.groups)
            in_documents = self._layout.slots["group"] >= self._layout.first_document
            self._add_runs(np.arange(len(in_documents), dtype=np.int32)[in_documents])

    def _replace(self, count: int, token: int) -> None:
        places = self._places[:count]
        places.sort()
        changed = index.replace_runs(self._layout, self._index, places, token, self._changed)
        self._add_runs(self._changed[:changed])

    def _add_runs(self, slots: np.ndarray) -> None:
        while (done := index.add_runs(self._layout, self._index, slots, self._closed_from)) < len(slots):
            slots = slots[done:]
            self._grow()

    def _grow(self) -> None:
        old, sizes = self._index, self._index.sizes[0]
        capacity = 2 * len(old.candidates)
        check_addressable(capacity - 1)
        self._index = old._replace(
            candidates=_enlarged(old.candidates[: sizes["candidates"]], capacity),
            table=np.full(2 * capacity, NONE, np.int32),
            heap=_enlarged(old.heap[: sizes["entries"]], capacity),
        )
        index.fill_table(self._index)


def _enlarged(records: np.ndarray, capacity: int) -> np.ndarray:
    larger = np.empty(capacity, records.dtype)
    larger[: len(records)].view(np.uint8)[:] = records.view(np.uint8)  # numpy would copy records field by field
    return larger
