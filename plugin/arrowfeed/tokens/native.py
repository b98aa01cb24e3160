"""Calls into gigatoken: from Arrow buffers, from many threads, in bounded memory and safe after a fork."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import pyarrow as pa

from arrowfeed.core.parallel import thread_count
from arrowfeed.core.ragged import Ragged
from arrowfeed.tokens.snapshot import UnsupportedTokenizer

# gigatoken remembers every word it sees, and only a new instance forgets. Prose adds little, and random text ten times
# its own size, so the process's growth decides. The limit on text is for memory that was freed and is used again.
GROWTH_PER_INSTANCE = 128 << 20
BYTES_PER_INSTANCE = 2 << 30
# Each thread also takes buffers and a worker of its own, whatever the text.
GROWTH_PER_THREAD = 64 << 20
# So do the reference and the tables of a large vocabulary, which is also the dearest to load again.
GROWTH_PER_JSON_BYTE = 40

# gigatoken's thread pool is certain to work only in the process that loaded the library.
_FIRST_PROCESS = None if "gigatoken" in sys.modules else os.getpid()


class Native:
    def __init__(self, tokenizer_json: bytes, *, byte_level: bool) -> None:
        self._json = tokenizer_json
        # Only the byte-level backend keeps state between calls.
        self._stateful = byte_level
        self._serial_worker = threading.Lock()
        self._borrowers, self._returned = 0, threading.Condition()
        self._instance: Any = None
        self._start()

    def encode(self, texts: pa.LargeStringArray) -> Ragged:
        data = Ragged.from_strings(texts)
        ids = self._encode_batch(as_awkward(data), len(data.values)).layout
        return Ragged(np.asarray(ids.content.data).view(np.int32), np.asarray(ids.offsets.data, np.int64))

    def _encode_batch(self, batch: Any, size: int) -> Any:
        if not self._stateful:
            return self._instance.encode_batch(batch, parallel=False)
        with self._borrowed(size) as instance:
            if not self._serial_worker.acquire(blocking=False):
                # An instance has one serial worker. Its pool has more, and starts only when threads would queue.
                return instance.encode_batch(batch, parallel=os.getpid() == _FIRST_PROCESS or None)
            try:
                return instance.encode_batch(batch, parallel=False)
            finally:
                self._serial_worker.release()

    @contextmanager
    def _borrowed(self, size: int) -> Iterator[Any]:
        with self._returned:
            # An old instance that is still at work would count as part of what the new one starts from.
            self._returned.wait_for(lambda: not self._borrowers or not self._is_spent())
            if not self._borrowers and self._is_spent():
                self._instance = None
                _return_freed_memory()
                self._start()
            self._bytes_seen += size
            self._borrowers += 1
        try:
            yield self._instance
        finally:
            with self._returned:
                self._borrowers -= 1
                self._returned.notify_all()

    def _is_spent(self) -> bool:
        return self._bytes_seen >= BYTES_PER_INSTANCE or _own_memory() >= self._memory_limit

    def _start(self) -> None:
        self._instance, self._bytes_seen = _load(self._json), 0
        self._memory_limit = _own_memory() + GROWTH_PER_INSTANCE + GROWTH_PER_THREAD * thread_count()
        self._memory_limit += GROWTH_PER_JSON_BYTE * len(self._json)


def _return_freed_memory() -> None:
    """Allocators keep it for later, so each limit would build on what the last one left."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _own_memory() -> int:
    """Resident bytes, less those of mapped files where the system tells them apart."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def as_awkward(data: Ragged) -> Any:
    """Built by hand, because an Arrow validity bitmap makes gigatoken panic even where there is no null."""
    import awkward as ak

    characters = ak.contents.NumpyArray(data.values, parameters={"__array__": "char"})
    offsets = ak.index.Index64(data.offsets)
    return ak.Array(ak.contents.ListOffsetArray(offsets, characters, parameters={"__array__": "string"}))


def _load(tokenizer_json: bytes) -> Any:
    try:
        import awkward  # noqa: F401 - gigatoken's array library, so that loading leaves nothing to the first call
        import gigatoken
    except ImportError as error:
        raise UnsupportedTokenizer("gigatoken is not installed") from error
    try:
        return gigatoken.Tokenizer.from_json(tokenizer_json)
    except RuntimeError as error:
        raise UnsupportedTokenizer("gigatoken does not support the pipeline") from error
