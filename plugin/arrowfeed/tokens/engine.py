"""A loaded tokenizer: the fastest exact engine for each row, and the reference for the rest."""

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans
from arrowfeed.tokens.bpe import Bpe
from arrowfeed.tokens.buffers import Doubts, framed, replaced
from arrowfeed.tokens.reference import Copy, Offsets, Reference
from arrowfeed.tokens.snapshot import Snapshot, UnsupportedTokenizer
from arrowfeed.tokens.words import WordCache, splits_on_whitespace


class Engine:
    """Sends every text to the reference, for the reason given."""

    def __init__(self, reference: Reference, reason: str) -> None:
        self._reference, self._reason = reference, reason

    def encode(self, texts: pa.LargeStringArray, notes: Notes, *, add_special_tokens: bool) -> Ragged:
        notes.count("tokenizer", f"reference: {self._reason}", len(texts))
        return self._reference.encode(texts, add_special_tokens=add_special_tokens)

    def encode_with_spans(self, texts: pa.LargeStringArray, spans: Spans, notes: Notes) -> tuple[Ragged, np.ndarray]:
        notes.count("tokenizer", f"reference: {self._reason}", len(texts))
        return self._reference.encode_with_spans(texts, spans)

    def offsets(self, text: str) -> Offsets:
        return self._reference.ids_and_offsets(text)[1]


class FastEngine(Engine):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(Copy(snapshot), "the word cache has no token offsets")
        if snapshot.frame is None:
            raise UnsupportedTokenizer("an unusual post-processor")
        self._frame = snapshot.frame
        is_bpe = snapshot.model["type"] == "BPE" and not splits_on_whitespace(snapshot)
        self._fast = Bpe(snapshot) if is_bpe else WordCache(snapshot)

    def encode(self, texts: pa.LargeStringArray, notes: Notes, *, add_special_tokens: bool) -> Ragged:
        ids, doubts = self._fast.encode(texts)
        rows = np.flatnonzero(self._count(doubts, len(texts), notes))
        if len(rows):
            ids = replaced(ids, rows, self._reference.encode(texts.take(rows)))
        return framed(ids, *self._frame) if add_special_tokens else ids

    def encode_with_spans(self, texts: pa.LargeStringArray, spans: Spans, notes: Notes) -> tuple[Ragged, np.ndarray]:
        if not isinstance(self._fast, Bpe):
            return super().encode_with_spans(texts, spans, notes)
        ids, mask, doubts = self._fast.encode_with_spans(texts, spans)
        doubted = self._count(doubts, len(texts), notes)
        if not doubted.any():
            return ids, mask
        rows, own = np.flatnonzero(doubted), doubted[spans.rows]
        own_spans = Spans(np.searchsorted(rows, spans.rows[own]), spans.starts[own], spans.stops[own])
        new_ids, new_mask = self._reference.encode_with_spans(texts.take(rows), own_spans)
        return replaced(ids, rows, new_ids), replaced(ids.with_values(mask), rows, new_ids.with_values(new_mask)).values

    def _count(self, doubts: Doubts, size: int, notes: Notes) -> np.ndarray:
        """Count each row once, and return whether each is in doubt."""
        doubted = np.zeros(size, bool)
        for reason, rows in doubts.items():
            before = np.count_nonzero(doubted)
            doubted[rows] = True
            notes.count("tokenizer", f"reference: {reason}", np.count_nonzero(doubted) - before)
        notes.count("tokenizer", self._fast.label, size - np.count_nonzero(doubted))
        return doubted


def engine_for(snapshot: Snapshot) -> Engine:
    try:
        return FastEngine(snapshot)
    except UnsupportedTokenizer as reason:
        return Engine(Copy(snapshot), str(reason))
