"""Batches of text -> distinct words with counts, and documents as arrays of word ids.

Each batch is split and dictionary-encoded on a thread. The batches' dictionaries are folded into the common one
whenever together they outgrow it, which keeps the work linear and the memory in proportion to the distinct words.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from arrowfeed.core.parallel import map_in_threads
from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.vocab.splitting import Splitting

FEWEST_WORDS_TO_FOLD = 1_000_000


@dataclass(frozen=True)
class WordCounts:
    words: pa.LargeStringArray  # distinct, in the order first met
    counts: np.ndarray
    documents: list[Ragged]  # of word ids, in batches; none where only the counts are needed

    @classmethod
    def from_texts(cls, texts: pa.LargeStringArray, splitting: Splitting, keep_documents: bool = True) -> WordCounts:
        words, lengths = splitting.words(texts)
        distinct, ids = number_distinct(words)
        documents = [Ragged.from_lengths(ids, lengths)] if keep_documents else []
        return cls(distinct, np.bincount(ids, minlength=len(distinct)), documents)

    @classmethod
    def from_batches(
        cls, batches: Iterable[pa.LargeStringArray], splitting: Splitting, keep_documents: bool
    ) -> WordCounts:
        whole = cls(pa.array([], pa.large_string()), np.zeros(0, np.int64), [])
        waiting: list[WordCounts] = []
        waiting_words = 0
        read = partial(cls.from_texts, splitting=splitting, keep_documents=keep_documents)
        # A user's function may not be safe on threads, and would hold the GIL anyway.
        for part in map_in_threads(read, batches, 1 if callable(splitting.pre_tokenizer) else None):
            waiting.append(part)
            waiting_words += len(part.words)
            if waiting_words > max(len(whole.words), FEWEST_WORDS_TO_FOLD):
                whole, waiting, waiting_words = whole.followed_by(waiting), [], 0
        return whole.followed_by(waiting)

    def followed_by(self, others: Sequence[WordCounts]) -> WordCounts:
        """This corpus's words keep their ids."""
        parts = [self, *others]
        words, ids = number_distinct(pa.concat_arrays([part.words for part in parts]))
        counts = sum_by_id(ids, np.concatenate([part.counts for part in parts]), len(words))
        starts = offsets_of(np.array([len(part.words) for part in parts]))
        renumbered = [
            batch.with_values(ids[start:].take(batch.values))
            for other, start in zip(others, starts[1:], strict=False)
            for batch in other.documents
        ]
        return WordCounts(words, counts, self.documents + renumbered)


def number_distinct(strings: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
    """The distinct strings in the order first met, and each string's int32 index among them."""
    encoded = strings.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def sum_by_id(ids: np.ndarray, amounts: np.ndarray, size: int) -> np.ndarray:
    sums = np.zeros(size, np.int64)
    np.add.at(sums, ids, amounts)
    return sums
