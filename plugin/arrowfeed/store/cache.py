"""The cache: one folder per key, which appears by rename and is checked each time it is opened.

    CACHE/v1/KIND/KEY/rows.arrow    an Arrow IPC stream, memory-mapped by readers
    CACHE/v1/KIND/KEY/entry.json    the format version, a checksum of everything, and the builder's own facts

Locks only save work. Whoever builds a key builds the same rows, and the first rename wins.
"""

from __future__ import annotations

import atexit
import errno
import json
import os
import shutil
import socket
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout
from xxhash import xxh3_128

from arrowfeed.base.folders import cache_root

FORMAT = 1
ROWS_FILE = "rows.arrow"
ENTRY_FILE = "entry.json"
PARTIAL_SUFFIX = ".partial"

_POLL_SECONDS = 0.02
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Facts = dict[str, Any]
Build = Callable[[Facts], Iterable[pa.Table]]
"""Yields at least one table, and by its end has put what is worth keeping beside the rows into the dict."""


@dataclass(frozen=True)
class Entry:
    folder: Path
    facts: Facts
    built_here: bool

    @property
    def rows_file(self) -> Path:
        return self.folder / ROWS_FILE

    def read(self) -> pa.Table:
        return pa.ipc.open_stream(pa.memory_map(str(self.rows_file))).read_all()


class Cache:
    """The entries of one kind, such as "sft"."""

    patience_seconds = 120.0
    """How long to wait for a lock before taking its holder for stuck, and building the entry as well."""

    def __init__(self, kind: str, root: str | os.PathLike[str] | None = None) -> None:
        self.root = cache_root(root)
        self.folder = self.root / f"v{FORMAT}" / kind

    def find(self, key: str) -> Entry | None:
        """The entry, unless it is missing or damaged."""
        folder = self.folder / key
        try:
            record = json.loads((folder / ENTRY_FILE).read_bytes())
            if record["format"] != FORMAT or record["checksum"] != _checksum(folder, record["facts"]):
                return None
        except (OSError, ValueError, KeyError, TypeError):
            return None
        with suppress(OSError):  # The date of last use, for pruning. A read-only cache goes without.
            os.utime(folder / ENTRY_FILE)
        return Entry(folder, record["facts"], built_here=False)

    def get(self, key: str, build: Build, on_wait: Callable[[], None] = lambda: None) -> Entry:
        """Find the entry, wait for whoever is building it, or build it."""
        deadline = time.monotonic() + self.patience_seconds
        while (entry := self.try_get(key, build)) is None:
            if time.monotonic() > deadline:
                return self._commit(key, build, owner=uuid.uuid4().hex)
            on_wait()
            time.sleep(_POLL_SECONDS)
        return entry

    def try_get(self, key: str, build: Build) -> Entry | None:
        """Like `get`, but None while another process is building the entry."""
        if entry := self.find(key):
            return entry
        if not self._is_writable():
            return type(self)(self.folder.name, _stand_in_for(self.root)).try_get(key, build)
        with self.lock(key) as held:
            # Named after the host, so that a rerun clears what a killed run left.
            return (self.find(key) or self._commit(key, build, owner=socket.gethostname())) if held else None

    def lock_file(self, key: str) -> Path:
        return self.folder / f"{key}.lock"

    @contextmanager
    def lock(self, key: str) -> Iterator[bool]:
        """Yields False when another process holds the key. The system frees the lock of a process that dies."""
        lock = FileLock(self.lock_file(key), mode=0o666)
        try:
            lock.acquire(blocking=False)
            free = True
        except Timeout:
            free = False
        except (NotImplementedError, OSError):  # A file system without locks.
            free = True
        try:
            yield free
        finally:
            lock.release()

    def _is_writable(self) -> bool:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                problem = f"The cache at {self.root} cannot be made ({error.strerror})"
                raise OSError(error.errno, f"{problem}. Set ARROWFEED_CACHE to a writable folder with room") from error
            return False
        return os.access(self.folder, os.W_OK, effective_ids=os.access in os.supports_effective_ids)

    def _commit(self, key: str, build: Build, owner: str) -> Entry:
        scratch = self.folder / f"{key}.{owner}{PARTIAL_SUFFIX}"
        shutil.rmtree(scratch, ignore_errors=True)
        facts: Facts = {}
        try:
            with self._explaining_a_full_disk():
                scratch.mkdir()
                self._write_rows(scratch / ROWS_FILE, build(facts))
                facts = json.loads(json.dumps(facts))  # As every later reader will see them.
                record = {"format": FORMAT, "checksum": _checksum(scratch, facts), "facts": facts}
                (scratch / ENTRY_FILE).write_text(json.dumps(record), encoding="utf-8")
                return self._publish(scratch, key) or Entry(self.folder / key, facts, built_here=True)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _write_rows(self, path: Path, tables: Iterable[pa.Table]) -> None:
        remaining = iter(tables)
        first = next(remaining)
        with writing(path, first.schema) as writer:
            for table in chain([first], remaining):
                writer.write_table(table)

    def _publish(self, scratch: Path, key: str) -> Entry | None:
        """Rename the scratch folder into place, or return the sound entry that got there first."""
        folder = self.folder / key
        try:
            scratch.rename(folder)
        except OSError:
            if not folder.exists():
                raise
            if entry := self.find(key):
                return entry
            warnings.warn(f"The cached shard {folder} was damaged, and has been rebuilt.", stacklevel=2)
            # File by file, because the folder may also hold what `datasets` has derived from the rows.
            for name in (ROWS_FILE, ENTRY_FILE):
                (scratch / name).replace(folder / name)
        return None

    @contextmanager
    def _explaining_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_SPACE:
                raise
            raise OSError(
                error.errno,
                f"The cache at {self.root} is out of space. Free some (`arrowfeed cache prune`) or set "
                "ARROWFEED_CACHE to a larger disk, then run again: finished shards are kept",
            ) from error


@contextmanager
def writing(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatchStreamWriter]:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        yield writer


def _checksum(folder: Path, facts: Facts) -> str:
    """Also what catches a file that a power cut left incomplete, which is why commits need no fsync."""
    checksum = xxh3_128(json.dumps([folder.name.partition(".")[0], facts], sort_keys=True).encode())
    block = memoryview(bytearray(2**18))
    with (folder / ROWS_FILE).open("rb", buffering=0) as file:
        while size := file.readinto(block):
            checksum.update(block[:size])
    return checksum.hexdigest()


@cache
def _stand_in_for(root: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="arrowfeed-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    warnings.warn(
        f"The cache at {root} is read-only, so new shards go to {folder} and last only for this run. "
        "Set ARROWFEED_CACHE to a writable folder to keep them.",
        stacklevel=2,
    )
    return folder
