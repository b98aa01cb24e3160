"""Text to token ids, equal to the reference tokenizer's."""

import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.parallel import map_in_threads, thread_count
from arrowfeed.core.ragged import Ragged, Spans, common_lengths
from arrowfeed.tokens.buffers import after_bytes, from_lists, has_prefix, joined
from arrowfeed.tokens.engine import Engine, engine_for
from arrowfeed.tokens.prefixes import anchors_in, settled
from arrowfeed.tokens.reference import Offsets, Original, identity_of_original
from arrowfeed.tokens.snapshot import Snapshot, UnsupportedTokenizer

_SMALLEST_CHUNK, _LARGEST_CHUNK = 64 << 10, 2 << 20

# Locks and engines belong to one process: a forked child may inherit them held by a thread that it does not have.
_loading: dict[int, threading.Lock] = {}


@lru_cache(maxsize=4)
def _shared_engine(snapshot: Snapshot, process: int) -> Engine:
    return engine_for(snapshot)


class Encoded(NamedTuple):
    """Texts that as a rule start with their prompts, and the ids of those texts."""

    prompts: pa.LargeStringArray
    texts: pa.LargeStringArray
    ids: Ragged


class Encoder:
    """A tokenizer as it is when first used. Safe to call from several threads, to pickle, and after a fork.

    Texts must have no nulls. Ids are int32.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._source = tokenizer
        self._engines: dict[int, Engine] = {}
        self._reason = ""

    def __getstate__(self) -> dict[str, Any]:
        self._snapshot()
        return {**vars(self), "_engines": {}}

    @cached_property
    def identity(self) -> str:
        """Changes whenever the ids or masks could. Loads no engine."""
        snapshot = self._snapshot()
        return snapshot.identity if snapshot else identity_of_original(self._source)

    @property
    def own_code(self) -> str:
        """Why only the user's object can encode, if so. Then no worker process is trusted with it."""
        return "" if self._snapshot() else self._reason

    def load(self) -> None:
        """Load the engine now rather than on the first call."""
        self._engine()

    def encode(self, texts: pa.LargeStringArray, notes: Notes, *, add_special_tokens: bool) -> Ragged:
        if len(texts) == 0:
            return from_lists([])
        return self._engine().encode(texts, notes, add_special_tokens=add_special_tokens)

    def encode_with_spans(self, texts: pa.LargeStringArray, spans: Spans, notes: Notes) -> tuple[Ragged, np.ndarray]:
        """Ids without added special tokens, and for each of the flat ids the value of a span that it overlaps, or 0."""
        if len(texts) == 0:
            return from_lists([]), spans.values[:0]
        return self._engine().encode_with_spans(texts, spans, notes)

    def mask_where_known(self, texts: pa.LargeStringArray, ids: Ragged, spans: Spans) -> np.ndarray:
        """Return the mask of `encode_with_spans` for known ids. It is 0 in rows that only the reference could place."""
        if len(spans.rows) == 0:
            return np.zeros(len(ids.values), spans.values.dtype)
        return self._engine().mask_where_known(texts, ids, spans)

    def offsets(self, text: str) -> Offsets:
        """The characters that each token covers, at the reference's speed."""
        return self._engine().offsets(text)

    def shared_prefix(self, known: Encoded, notes: Notes, *, add_special_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
        """For each row, return how many leading ids its prompt alone shares with its text, and how many it has in all.

        Each row was counted when its text was encoded, under the same `add_special_tokens`.
        """
        size, count = self._settled(known, add_special_tokens)
        with notes.only_faults() as uncounted:
            tails = self.encode(after_bytes(known.prompts, size), uncounted, add_special_tokens=add_special_tokens)
        return count + common_lengths(tails, known.ids.slice_rows(count, count + tails.lengths)), count + tails.lengths

    def encode_like(
        self, texts: pa.LargeStringArray, known: Encoded, notes: Notes, *, add_special_tokens: bool
    ) -> Ragged:
        """The same as `encode`, reusing the known ids in rows where both texts start with the prompt."""
        size, count = self._settled(known, add_special_tokens)
        if not count.any():
            return self.encode(texts, notes, add_special_tokens=add_special_tokens)
        reusable = has_prefix(texts, known.prompts)
        tails = self.encode(after_bytes(texts, size * reusable), notes, add_special_tokens=add_special_tokens)
        return joined(known.ids.slice_rows(0, count * reusable), tails)

    def anchors(self, text: str) -> tuple[str, ...]:
        """Return the added tokens of this text at which the tokenizer is known to start anew."""
        snapshot = self._snapshot()
        return anchors_in(snapshot, text) if snapshot and snapshot.frame is not None else ()

    def _settled(self, known: Encoded, add_special_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
        snapshot, nothing = self._snapshot(), np.zeros(len(known.prompts), np.int64)
        # A tail encoded alone would get the text's opening tokens again.
        if snapshot is None or snapshot.frame is None or (add_special_tokens and any(snapshot.frame)):
            return nothing, nothing
        return settled(snapshot, *known)

    def _snapshot(self) -> Snapshot | None:
        """None for a tokenizer that only its own code can run."""
        with _process_lock():
            if not self._reason and not isinstance(self._source, Snapshot):
                try:
                    self._source = Snapshot.of(self._source)
                except UnsupportedTokenizer as reason:
                    self._reason = str(reason)
        return None if self._reason else self._source

    def _engine(self) -> Engine:
        process = os.getpid()
        if process not in self._engines:
            snapshot = self._snapshot()
            with _process_lock():
                engine = _shared_engine(snapshot, process) if snapshot else Engine(Original(self._source), self._reason)
                self._engines.setdefault(process, engine)
        return self._engines[process]


@contextmanager
def loading_meanwhile(tokenizer: Any) -> Iterator[None]:
    """The tokenizer's engine loads on another thread, and any `Encoder` of an equal tokenizer then finds it."""

    def load() -> None:
        with suppress(Exception):  # The encoder that needs the engine will meet the same error, and raise it.
            Encoder(tokenizer).load()

    with ThreadPoolExecutor(1, thread_name_prefix="arrowfeed") as thread:
        thread.submit(load)
        yield


def _process_lock() -> threading.Lock:
    return _loading.setdefault(os.getpid(), threading.Lock())


def encode(
    tokenizer: Any, texts: Iterable[str] | pa.Array | pa.ChunkedArray, add_special_tokens: bool = True
) -> pa.Array:
    """Tokenize many texts on all cores. The result equals `tokenizer(texts).input_ids`.

    Args:
        tokenizer: A transformers tokenizer, a `tokenizers.Tokenizer` or a `SentencePieceProcessor`.
        texts: Strings, or an Arrow array of them.
        add_special_tokens: Whether to add the tokens that the tokenizer puts around a text, such as BOS.

    Returns:
        An Arrow array with one list of int32 ids for each text.
    """
    encoder = Encoder(tokenizer)

    def encode_chunk(chunk: pa.LargeStringArray) -> Ragged:
        return encoder.encode(chunk, Notes(), add_special_tokens=add_special_tokens)

    chunks = list(_chunks(as_strings(texts)))
    parts = map_in_threads(encode_chunk, chunks, min(len(chunks), thread_count()))
    return Ragged.concatenate(list(parts)).to_arrow()


def _chunks(texts: pa.LargeStringArray) -> Iterator[pa.LargeStringArray]:
    """At least one."""
    offsets = Ragged.from_strings(texts).offsets
    size = np.clip(offsets[-1] // (4 * thread_count()), _SMALLEST_CHUNK, _LARGEST_CHUNK)
    cuts = np.flatnonzero(np.diff(offsets[:-1] // size)) + 1
    return (texts[start:stop] for start, stop in pairwise([0, *cuts.tolist(), len(texts)]))


def as_strings(texts: Any) -> pa.LargeStringArray:
    if isinstance(texts, str | bytes):
        raise DataError("`texts` must be a list of strings, not one string. Pass `[text]`.")
    array = texts if isinstance(texts, pa.Array | pa.ChunkedArray) else _from_python(list(texts))
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if kind not in (pa.string(), pa.large_string(), pa.string_view()):
        raise DataError(f"`texts` must hold strings, not {array.type}. Pass the column that has the text.")
    array = array.cast(pa.large_string())
    if array.null_count:
        row = array.is_null().to_numpy(zero_copy_only=False).argmax()
        raise DataError(f"Row {row} of `texts` is null. Remove it, or replace it with an empty string.")
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _from_python(texts: list[Any]) -> pa.Array:
    for row, text in enumerate(texts):
        if text is not None and not isinstance(text, str):
            raise DataError(f"Row {row} of `texts` has type {type(text).__name__}. Pass only strings.")
    try:
        return pa.array(texts, pa.large_string())
    except UnicodeEncodeError as error:
        row = texts.index(error.object)
        raise DataError(f"Row {row} of `texts` has half of a surrogate pair. Remove that character.") from error
