"""BPE through gigatoken, with the rows that it may have got wrong."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import Ragged, Spans
from arrowfeed.tokens.buffers import Doubts, row_maxima, rows_of
from arrowfeed.tokens.guards import BYTE_ALPHABET, objections, rows_not_nfc, rows_with_unsafe_characters
from arrowfeed.tokens.masks import SpanMasker
from arrowfeed.tokens.native import Native
from arrowfeed.tokens.snapshot import Snapshot, UnsupportedTokenizer

_NOT_NFC = "text is not NFC"


class Bpe:
    label = "gigatoken"

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._vocabulary = snapshot, snapshot.bpe_vocabulary()
        if reason := next(objections(snapshot, self._vocabulary), None):
            raise UnsupportedTokenizer(reason)
        added = snapshot.added
        self._byte_level = not snapshot.model["byte_fallback"]
        self._nfc = self._byte_level and bool(snapshot.steps("normalizer"))
        # Normalizing can spell an added token that the text does not.
        self._needs_nfc = self._nfc and any(token["normalized"] or token["content"].isalpha() for token in added)
        self._left_stripping = [token["id"] for token in added if token["lstrip"] and not token["normalized"]]
        self._strippable = [token["id"] for token in added if token["normalized"] and token["content"][-1].isspace()]

        # gigatoken insists on a token for every byte. Those that are missing get ids above all real ones.
        self._size = 1 + max([*self._vocabulary.values(), *(token["id"] for token in added)], default=0)
        missing = sorted(BYTE_ALPHABET.difference(self._vocabulary)) if self._byte_level else []
        self._placeholders = {character: self._size + index for index, character in enumerate(missing)}
        completed = snapshot.with_added(added).with_vocabulary(self._placeholders)
        self._native = Native(completed.to_json(), byte_level=self._byte_level)

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, Doubts]:
        ids = self._native.encode(texts)
        doubts: Doubts = {}
        if not self._byte_level:
            return ids, doubts
        doubts["character new to Unicode"] = rows_with_unsafe_characters(texts, nfc=self._nfc)
        if self._needs_nfc:
            doubts[_NOT_NFC] = rows_not_nfc(texts)
        if self._placeholders:
            doubts["byte missing from the vocabulary"] = np.flatnonzero(row_maxima(ids) >= self._size)
        if self._left_stripping and self._strippable:
            doubts["whitespace token before a stripping token"] = self._rows_not_stripped(ids)
        return ids, doubts

    def encode_with_spans(self, texts: pa.LargeStringArray, spans: Spans) -> tuple[Ragged, np.ndarray, Doubts]:
        ids, doubts = self.encode(texts)
        if self._nfc and not self._needs_nfc:
            doubts[_NOT_NFC] = rows_not_nfc(texts)
        mask, doubts["token offsets are irregular"] = self._masker.mask(texts, ids, spans)
        return ids, mask, doubts

    def mask_where_known(self, texts: pa.LargeStringArray, ids: Ragged, spans: Spans) -> np.ndarray:
        return self._masker.mask(texts, ids, spans)[0]

    @cached_property
    def _masker(self) -> SpanMasker:
        return SpanMasker(self._snapshot, self._vocabulary, self._size + len(self._placeholders))

    def _rows_not_stripped(self, ids: Ragged) -> np.ndarray:
        """The reference strips whitespace before it looks for normalized tokens. gigatoken finds those first."""
        before_stripping = np.flatnonzero(np.isin(ids.values[1:], self._left_stripping, kind="sort"))
        return rows_of(before_stripping[np.isin(ids.values[before_stripping], self._strippable)], ids)
