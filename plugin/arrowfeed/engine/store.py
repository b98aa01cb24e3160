"""The cache: one folder per key, which appears by rename and is checked each time it is opened.

    CACHE/v1/KIND/KEY/rows.arrow    an Arrow IPC stream, memory-mapped by readers
    CACHE/v1/KIND/KEY/entry.json    the format version, a checksum of everything, and the builder's own facts

Locks only save work. Whoever builds a key builds the same rows, in a scratch folder of its own, and the first rename
wins.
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
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128

from arrowfeed.engine.disk import Lock, explaining_no_room, trying_lock

FORMAT = 1
ROWS_FILE = "rows.arrow"
ENTRY_FILE = "entry.json"
PARTIAL_SUFFIX = ".partial"

_POLL_SECONDS = 0.02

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
        """Ask for it just before opening it: nothing keeps an entry from being pruned."""
        if not (file := self.folder / ROWS_FILE).exists():
            raise _removed(self.folder)
        return file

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
                return self._commit(key, build, locked=False)
            on_wait()
            time.sleep(_POLL_SECONDS)
        return entry

    def try_get(self, key: str, build: Build) -> Entry | None:
        """Like `get`, but None while another process is building the entry."""
        if entry := self.find(key):
            return entry
        if not self._is_writable():
            return type(self)(self.folder.name, _stand_in_for(self.root)).try_get(key, build)
        with self.lock(key) as lock:
            return None if lock is Lock.BUSY else self.find(key) or self._commit(key, build, locked=lock is Lock.HELD)

    def lock_file(self, key: str) -> Path:
        return self.folder / f"{key}.lock"

    def lock(self, key: str) -> AbstractContextManager[Lock]:
        return trying_lock(self.lock_file(key))

    def _is_writable(self) -> bool:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                problem = f"The cache at {self.root} cannot be made ({error.strerror})"
                raise OSError(error.errno, f"{problem}. Set ARROWFEED_CACHE to a writable folder with room") from error
            return False
        return os.access(self.folder, os.W_OK, effective_ids=os.access in os.supports_effective_ids)

    def _commit(self, key: str, build: Build, *, locked: bool) -> Entry:
        # The lock shows that its earlier holders are dead, but on some file systems only those of this host.
        owner = f"{key}.{socket.gethostname()}." if locked else f"{key}."
        for name in self._scratch_names if locked else ():
            if name.startswith(owner):
                shutil.rmtree(self.folder / name, ignore_errors=True)
        scratch = self.folder / f"{owner}{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        fix = "set ARROWFEED_CACHE to a larger disk, then run again: finished shards are kept"
        try:
            with explaining_no_room(f"The cache at {self.root}", fix, free="Free some (`arrowfeed cache prune`)"):
                scratch.mkdir()
                facts = self._fill(scratch, build)
                return self._publish(scratch, key) or Entry(self.folder / key, facts, built_here=True)
        except FileNotFoundError as error:
            if scratch.exists():
                raise
            raise _removed(scratch) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    @cached_property
    def _scratch_names(self) -> list[str]:
        """Listed once, because the folder may hold many thousands of entries."""
        return [path.name for path in self.folder.glob(f"*{PARTIAL_SUFFIX}")]

    def _fill(self, scratch: Path, build: Build) -> Facts:
        facts: Facts = {}
        lengths = []

        def counted() -> Iterator[pa.Table]:
            for table in build(facts):
                lengths.append(len(table))
                yield table

        self._write_rows(scratch / ROWS_FILE, counted())
        # The checksum is taken from the file, so it would vouch for a file that lost rows.
        with pa.memory_map(str(scratch / ROWS_FILE)) as file:
            stored = sum(map(len, pa.ipc.open_stream(file)))
        if stored != sum(lengths):
            raise OSError(
                f"{scratch / ROWS_FILE} holds {stored:,} rows, but {sum(lengths):,} were written, so it is not used. "
                "Run again, and if this recurs set ARROWFEED_CACHE to a folder on another file system."
            )
        facts = json.loads(json.dumps(facts))  # As every later reader will see them.
        record = {"format": FORMAT, "checksum": _checksum(scratch, facts), "facts": facts}
        (scratch / ENTRY_FILE).write_text(json.dumps(record), encoding="utf-8")
        return facts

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
def writing(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatchStreamWriter]:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        yield writer


def _removed(folder: Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"{folder} was removed from the cache while this run needed it, by `arrowfeed cache prune` or another cleanup. "
        "Run again to build it anew, and prune only while no job uses the cache."
    )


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


def cache_root(override: str | os.PathLike[str] | None = None) -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(override or os.environ.get("ARROWFEED_CACHE") or Path(HF_HOME, "arrowfeed")).expanduser().absolute()
