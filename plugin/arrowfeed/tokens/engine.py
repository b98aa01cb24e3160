"""A loaded tokenizer: the fastest exact engine for each row, and the reference for the rest."""

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans
from arrowfeed.tokens.bpe import Bpe
from arrowfeed.tokens.buffers import Doubts, framed, with_rows_replaced
from arrowfeed.tokens.cuts import cut_texts, separators, spans_of_pieces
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

    def mask_where_known(self, texts: pa.LargeStringArray, ids: Ragged, spans: Spans) -> np.ndarray:
        return np.zeros(len(ids.values), spans.values.dtype)

    def offsets(self, text: str) -> Offsets:
        self._reference.load()
        return self._reference.ids_and_offsets(text)[1]


class FastEngine(Engine):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(Copy(snapshot), "the word cache has no token offsets")
        if snapshot.frame is None:
            raise UnsupportedTokenizer("an unusual post-processor")
        self._frame = snapshot.frame
        is_bpe = snapshot.model["type"] == "BPE" and not splits_on_whitespace(snapshot)
        self._fast = Bpe(snapshot) if is_bpe else WordCache(snapshot)
        self._separators, self._mask_separators = (separators(snapshot, masks=masks) for masks in (False, True))

    def encode(self, texts: pa.LargeStringArray, notes: Notes, *, add_special_tokens: bool) -> Ragged:
        ids, doubts = self._fast.encode(texts)
        rows = np.flatnonzero(self._count(doubts, len(texts), notes))
        if len(rows):
            ids = with_rows_replaced(ids, rows, self._in_pieces(texts.take(rows)))
        return framed(ids, *self._frame) if add_special_tokens else ids

    def encode_with_spans(self, texts: pa.LargeStringArray, spans: Spans, notes: Notes) -> tuple[Ragged, np.ndarray]:
        if not isinstance(self._fast, Bpe):
            notes.count("tokenizer", f"reference: {self._reason}", len(texts))
            return self._in_pieces_with_spans(texts, spans)
        ids, mask, doubts = self._fast.encode_with_spans(texts, spans)
        doubted = self._count(doubts, len(texts), notes)
        if not doubted.any():
            return ids, mask
        rows = np.flatnonzero(doubted)
        new_ids, new_mask = self._in_pieces_with_spans(texts.take(rows), spans.of_rows(rows))
        return with_rows_replaced(ids, rows, new_ids), with_rows_replaced(
            ids.with_values(mask), rows, new_ids.with_values(new_mask)
        ).values

    def mask_where_known(self, texts: pa.LargeStringArray, ids: Ragged, spans: Spans) -> np.ndarray:
        if isinstance(self._fast, Bpe):
            return self._fast.mask_where_known(texts, ids, spans)
        return super().mask_where_known(texts, ids, spans)

    def _in_pieces(self, texts: pa.LargeStringArray) -> Ragged:
        """Texts that are in doubt. Of a long one, the reference gets only the pieces that are in doubt themselves."""
        pieces, firsts = cut_texts(texts, self._separators)
        if len(pieces) == len(texts):
            return self._reference.encode(texts)
        ids = self.encode(pieces, Notes(), add_special_tokens=False)
        return Ragged(ids.values, ids.offsets[firsts])

    def _in_pieces_with_spans(self, texts: pa.LargeStringArray, spans: Spans) -> tuple[Ragged, np.ndarray]:
        pieces, firsts = cut_texts(texts, self._mask_separators)
        if len(pieces) == len(texts):
            return self._reference.encode_with_spans(texts, spans)
        ids, mask = self.encode_with_spans(pieces, spans_of_pieces(spans, pieces, firsts), Notes())
        return Ragged(ids.values, ids.offsets[firsts]), mask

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
