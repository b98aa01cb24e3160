"""Encodes chats in which some spellings of added tokens are to stay text.

Such a spelling has `BREAK` after its first character, so that neither a template nor the tokenizer recognises it. A
copy of the tokenizer deletes the break after it has looked for added tokens, and so gives the ids of the spelling as
plain text. Rows without a break, which are nearly all, go to the usual engine.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
from tokenizers.models import WordLevel

from arrowfeed.chat.kernels import Column, contains
from arrowfeed.core.breaks import BREAK, broken
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.tokens.reference import Copy, Offsets
from arrowfeed.tokens.snapshot import Snapshot

_REASON = "reference: a marker in the data stays text"


class ChatEncoder(Encoder):
    def encode(self, texts: pa.LargeStringArray, notes: Notes, *, add_special_tokens: bool) -> Ragged:
        rows, others, reference = self._divided(texts, notes)
        if reference is None:
            return super().encode(texts, notes, add_special_tokens=add_special_tokens)
        with notes.of_pieces(others) as own:
            usual = super().encode(texts.take(others), own, add_special_tokens=add_special_tokens)
        literal = reference.encode(texts.take(rows), add_special_tokens=add_special_tokens)
        return _merged(literal, rows, usual, others)

    def encode_with_spans(self, texts: pa.LargeStringArray, spans: Spans, notes: Notes) -> tuple[Ragged, np.ndarray]:
        rows, others, reference = self._divided(texts, notes)
        if reference is None:
            return super().encode_with_spans(texts, spans, notes)
        with notes.of_pieces(others) as own:
            usual, usual_mask = super().encode_with_spans(texts.take(others), spans.of_rows(others), own)
        literal, literal_mask = reference.encode_with_spans(texts.take(rows), spans.of_rows(rows))
        mask = _merged(literal.with_values(literal_mask), rows, usual.with_values(usual_mask), others)
        return _merged(literal, rows, usual, others), mask.values

    def offsets(self, text: str) -> Offsets:
        if BREAK in text and (snapshot := self._snapshot()):
            return _deleting_breaks(snapshot).ids_and_offsets(text)[1]
        return super().offsets(text)

    def _divided(self, texts: pa.LargeStringArray, notes: Notes) -> tuple[np.ndarray, np.ndarray, Copy | None]:
        """The rows with a break, the others, and what encodes the first. Rejects those that cannot be encoded."""
        rows = np.flatnonzero(contains(Column.of(texts), BREAK))
        if len(rows) == 0:
            return rows, rows, None
        snapshot = self._snapshot()
        reference = _deleting_breaks(snapshot) if snapshot else None
        notes.reject(
            [row for row in rows.tolist() if reference is None or _finds_a_token(reference, texts[row].as_py())],
            column=None,
            cause="a message spells one of the chat template's markers, which this tokenizer cannot encode as text",
            fix="remove the marker, or spell it in another way",
        )
        notes.count("tokenizer", _REASON, len(rows) * (reference is not None))
        return rows, np.setdiff1d(np.arange(len(texts)), rows), reference


@lru_cache(maxsize=2)
def _deleting_breaks(snapshot: Snapshot) -> Copy:
    steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}, *snapshot.steps("normalizer")]
    pipeline = snapshot.pipeline | {"normalizer": {"type": "Sequence", "normalizers": steps}}
    # A normalized token is looked for after the break is gone. If normalizing leaves it as it is, it need not be.
    normalizer = snapshot.around(WordLevel({}, unk_token="")).normalizer
    added = [
        token | {"normalized": False}
        if normalizer is None or normalizer.normalize_str(token["content"]) == token["content"]
        else token
        for token in snapshot.pipeline["added_tokens"]
    ]
    return Copy(replace(snapshot, pipeline=pipeline).with_added(added))


def _finds_a_token(reference: Copy, text: str) -> bool:
    """Whether a broken spelling still becomes its token, as it does if the model's own vocabulary has it."""
    added = reference.load().get_added_tokens_decoder()
    ids, offsets = reference.ids_and_offsets(text)
    for token, (start, stop) in zip(ids, offsets, strict=True):
        if token in added and broken(added[token].content) in text[start:stop]:
            return True
    return False


def _merged(first: Ragged, first_rows: np.ndarray, second: Ragged, second_rows: np.ndarray) -> Ragged:
    return Ragged.concatenate([first, second]).take(np.argsort(np.concatenate([first_rows, second_rows])))
