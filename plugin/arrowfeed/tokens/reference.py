"""The tokenizer's own answers, which every other engine must equal."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from arrowfeed.core.errors import DataError
from arrowfeed.core.ragged import Ragged, Spans, ranges
from arrowfeed.tokens.buffers import from_lists
from arrowfeed.tokens.snapshot import Snapshot

Offsets = list[tuple[int, int]]


class Reference:
    """Subclasses say how to encode one text."""

    def load(self) -> Any:
        """Get ready for a batch of texts."""

    def ids(self, text: str, add_special_tokens: bool) -> list[int]:
        raise NotImplementedError

    def ids_and_offsets(self, text: str) -> tuple[list[int], Offsets]:
        raise NotImplementedError

    def encode(self, texts: pa.LargeStringArray, *, add_special_tokens: bool = False) -> Ragged:
        self.load()
        return from_lists([self.ids(text, add_special_tokens) for text in texts.to_pylist()])

    def encode_with_spans(self, texts: pa.LargeStringArray, spans: Spans) -> tuple[Ragged, np.ndarray]:
        self.load()
        data, bounds = Ragged.from_strings(texts), np.stack([spans.starts, spans.stops], axis=1)
        first_span = np.searchsorted(spans.rows, np.arange(len(texts) + 1))
        values = spans.values
        rows, masks = [], [values[:0]]
        for row, text in enumerate(texts.to_pylist()):
            ids, offsets = self.ids_and_offsets(text)
            character_starts = np.flatnonzero((data[row] & 0xC0) != 0x80)
            own = slice(*first_span[row : row + 2])
            rows.append(ids)
            masks.append(_overlapping(offsets, np.searchsorted(character_starts, bounds[own]), values[own]))
        return from_lists(rows), np.concatenate(masks)


def _overlapping(offsets: Offsets, spans: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the largest value of the spans that each token reaches into, from the first that none so far is beyond."""
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    following = np.maximum.accumulate(np.searchsorted(spans[:, 1], starts, "right"))
    counts = np.maximum(np.searchsorted(spans[:, 0], stops) - following, 0)
    mask = np.zeros(len(starts), values.dtype)
    np.maximum.at(mask, np.repeat(np.arange(len(starts)), counts), values[ranges(following, counts)])
    return mask


class Copy(Reference):
    """A Rust tokenizer as it was at its snapshot, built when first needed.

    Each text is a batch of one. That releases the GIL, so the callers' threads run in parallel, yet it never waits for
    tokenizers' thread pool, whose threads a forked child lacks.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._lock = threading.Lock()
        self._backend: Any = None
        self._shares_model = False

    def load(self) -> Any:
        with self._lock:
            if self._backend is None or (self._shares_model and not self._snapshot.model_is_unchanged()):
                shared = self._snapshot.sharing_the_model()
                self._backend, self._shares_model = shared or self._snapshot.build(), shared is not None
            return self._backend

    def ids(self, text: str, add_special_tokens: bool) -> list[int]:
        return (self._backend or self.load()).encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def ids_and_offsets(self, text: str) -> tuple[list[int], Offsets]:
        (encoding,) = (self._backend or self.load()).encode_batch([text], add_special_tokens=False)
        return encoding.ids, encoding.offsets


class Original(Reference):
    """The user's own object, when its behaviour cannot be captured in a snapshot."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()

    def ids(self, text: str, add_special_tokens: bool) -> list[int]:
        if _is_sentencepiece(self._tokenizer):
            bare = {} if add_special_tokens else {"add_bos": False, "add_eos": False}
            return self._tokenizer.encode(text, out_type=int, **bare)
        with self._borrowed() as tokenizer:
            return tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def ids_and_offsets(self, text: str) -> tuple[list[int], Offsets]:
        if not getattr(self._tokenizer, "is_fast", False):
            raise DataError(
                f"{type(self._tokenizer).__name__} does not say where its tokens lie in the text, so it cannot mask "
                "the loss by turn. Use a tokenizer backed by the `tokenizers` library."
            )
        with self._borrowed() as tokenizer:
            encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], encoded["offset_mapping"]

    @contextmanager
    def _borrowed(self) -> Iterator[Any]:
        """One thread at a time, putting back the truncation and padding that a call clears."""
        with self._lock:
            backend: Any = getattr(self._tokenizer, "backend_tokenizer", None)
            truncation, padding = getattr(backend, "truncation", None), getattr(backend, "padding", None)
            try:
                yield self._tokenizer
            finally:
                if truncation:
                    backend.enable_truncation(**truncation)
                if padding:
                    backend.enable_padding(**padding)


def identity_of_original(tokenizer: Any) -> str:
    if _is_sentencepiece(tokenizer):
        options = sorted(item for item in vars(tokenizer).items() if isinstance(item[1], bool | int | float))
        # Extra options cannot be read back, but they show in the ids of an empty text.
        settings = repr([options, tokenizer.encode("", out_type=int)])
        return xxh3_128_hexdigest(settings.encode() + tokenizer.serialized_model_proto())
    from datasets.fingerprint import Hasher

    try:
        return Hasher.hash(tokenizer)
    except Exception:  # Pickling can raise anything. With no way to recognise it again, nothing cached may be reused.
        return uuid.uuid4().hex


def _is_sentencepiece(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "serialized_model_proto")
