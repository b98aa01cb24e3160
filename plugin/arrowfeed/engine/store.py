"""Where the stages' results live: in a local folder, or at a URL.

Locks only save work. Whoever builds a key builds the same rows, in a scratch folder of its own, and the first rename
wins. A URL has neither locks nor renames, so an entry there is two objects:

URL/v1/KIND/KEY/DIGEST.arrow    the rows, named by their content, so that no writer changes another's
URL/v1/KIND/KEY/entry.json      names that file. It is written last, and is all that a reader trusts
"""

import atexit
import errno
import json
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from arrowfeed.core.errors import warn_on_this_rank
from arrowfeed.core.mapped import mapped
from arrowfeed.engine import seen
from arrowfeed.engine.blobs import Blob, DamagedShard
from arrowfeed.engine.disk import Lock, explaining_no_room, local_cache, trying_lock
from arrowfeed.engine.entry import (
    ENTRY_FILE,
    ENTRY_FORMAT,
    BuildEntry,
    Entry,
    Write,
    commit_entry,
    data_file,
    open_entry,
    removed_error,
    seal,
    write_entry,
)
from arrowfeed.engine.keys import key_of
from arrowfeed.io.files import as_path, is_url
from arrowfeed.io.objects import (
    check_bucket,
    objects_under,
    read_object,
    remove_object,
    size_of_object,
    time_of,
    write_object,
)

_OWN_FILE = re.compile(r"(?P<name>[^/]+/[0-9a-f]{32})/(?:[0-9a-f]{32}\.arrow|entry\.json)")
_OWN_NAME = re.compile(r"(?P<key>[0-9a-f]{32})(?P<partial>\..+\.partial)?")
_POLL_SECONDS = 0.02


@dataclass(frozen=True, kw_only=True)
class Stored:
    """An entry, or what a killed run left of one."""

    folder: Path
    name: str
    size: int
    last_used: float
    finished: bool


class Store:
    """A local folder. An entry's name is "KIND/KEY"."""

    patience_seconds = 120.0
    """How long to wait for a lock before taking its holder for stuck, and building the entry as well."""

    def __init__(self, root: Path) -> None:
        self.location = self._root = root
        self.seen = seen.Seen(self._folder(seen.FOLDER))
        self._scratch_folders: dict[Path, list[Path]] = {}

    def for_a_cluster(self) -> "Store":
        return self

    def find(self, name: str) -> Entry | None:
        """Return the entry, unless it is missing or damaged."""
        return open_entry(self._folder(name))

    def get(
        self, name: str, build: BuildEntry, on_wait: Callable[[], None] = lambda: None, write: Write = write_entry
    ) -> Entry:
        """Find the entry, wait for whoever is building it, or build it."""
        deadline = time.monotonic() + self.patience_seconds
        while (entry := self.try_get(name, build, write)) is None:
            if time.monotonic() > deadline:
                return self._commit(name, build, write, locked=False)
            on_wait()
            time.sleep(_POLL_SECONDS)
        return entry

    def try_get(self, name: str, build: BuildEntry, write: Write = write_entry) -> Entry | None:
        """Find or build the entry, but return None while another process is building it."""
        if entry := self.find(name):
            return entry
        if not self._is_writable(self._folder(name).parent):
            return Store(_stand_in_for(self._root)).try_get(name, build, write)
        with self.lock(name) as lock:
            if lock is Lock.BUSY:
                return None
            return self.find(name) or self._commit(name, build, write, locked=lock is Lock.HELD)

    def has_any(self, kind: str) -> bool:
        """Return whether this machine has an entry of this kind."""
        return any(self._folder(kind).glob(f"*/{ENTRY_FILE}"))

    def lock(self, name: str) -> AbstractContextManager[Lock]:
        return trying_lock(self._folder(f"{name}.lock"))

    def stored(self) -> list[Stored]:
        """List the entries, the least recently used first. Links and names that are not arrowfeed's are left out."""
        found = []
        for folder in self.location.glob(f"v{ENTRY_FORMAT}/*/*"):
            name = _OWN_NAME.fullmatch(folder.name)
            if name is None or not folder.is_dir() or folder.is_symlink() or folder.parent.is_symlink():
                continue
            with suppress(FileNotFoundError):  # Another process has just renamed or pruned it.
                files = [file.stat() for file in folder.iterdir() if not file.is_symlink()]
                size, used = (
                    sum(file.st_size for file in files),
                    max(file.st_mtime for file in files or [folder.stat()]),
                )
                own = f"{folder.parent.name}/{name['key']}"
                found.append(Stored(folder=folder, name=own, size=size, last_used=used, finished=not name["partial"]))
        return sorted(found, key=lambda item: item.last_used)

    def remove(self, item: Stored) -> bool:
        """Remove the entry and return True, unless a process is building it."""
        with self.lock(item.name) as lock:
            if lock is not Lock.BUSY:
                with suppress(FileNotFoundError):  # Renamed first, so that no reader finds half an entry.
                    shutil.rmtree(item.folder.rename(self._folder(f"{item.name}.{uuid.uuid4().hex}.partial")))
                self._folder(f"{item.name}.lock").unlink(missing_ok=True)
                self.seen.clear()
        return lock is not Lock.BUSY

    def _folder(self, name: str) -> Path:
        return self._root / f"v{ENTRY_FORMAT}" / name

    def _is_writable(self, folder: Path) -> bool:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                problem = f"The cache at {self._root} cannot be made ({error.strerror})"
                raise OSError(error.errno, f"{problem}. Set ARROWFEED_CACHE to a writable folder with room") from error
            return False
        return os.access(folder, os.W_OK, effective_ids=os.access in os.supports_effective_ids)

    def _commit(self, name: str, build: BuildEntry, write: Write, *, locked: bool) -> Entry:
        with self._scratch(name, locked=locked) as scratch:
            facts = write(scratch, build)
            return commit_entry(scratch, self._folder(name)) or Entry(self._folder(name), facts, built_here=True)

    @contextmanager
    def _scratch(self, name: str, *, locked: bool) -> Iterator[Path]:
        folder = self._folder(name)
        # The lock shows that its earlier holders are dead, but on some file systems only those of this host.
        owner = f"{folder.name}.{socket.gethostname()}." if locked else f"{folder.name}."
        if folder.parent not in self._scratch_folders:  # Listed once, because there may be many thousands of entries.
            self._scratch_folders[folder.parent] = list(folder.parent.glob("*.partial"))
        for other in self._scratch_folders[folder.parent]:
            if locked and other.name.startswith(owner):
                shutil.rmtree(other, ignore_errors=True)
        scratch = folder.with_name(f"{owner}{uuid.uuid4().hex}.partial")
        fix = "set ARROWFEED_CACHE to a larger disk, then run again: finished shards are kept"
        try:
            with explaining_no_room(f"The cache at {self._root}", fix, free="Free some (`arrowfeed cache prune`)"):
                scratch.mkdir(parents=True)
                yield scratch
        except FileNotFoundError as error:
            if scratch.exists():
                raise
            raise removed_error(scratch) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@dataclass(frozen=True)
class UrlEntry(Entry):
    """Its rows are downloaded when they are read, by the machine that reads them."""

    blob: Blob
    outline: tuple[int, list[str]]

    @property
    def file(self) -> Path:
        return self.blob.file()

    @property
    def rows(self) -> int:
        return self.outline[0]

    @property
    def schemas(self) -> list[pa.Schema]:
        return list(map(_schema_of, self.outline[1]))

    def tables(self) -> list[pa.Table]:
        try:
            return self.blob.tables()
        except DamagedShard:
            remove_object(self.folder / ENTRY_FILE)
            raise DamagedShard(f"The cached shard {self.folder} is damaged. Run again to build it anew.") from None


class UrlStore(Store):
    """Entries are built in this machine's cache, and mapped from there."""

    def __init__(self, url: Path) -> None:
        super().__init__(local_cache())
        self.location = url

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location,)

    def for_a_cluster(self) -> Store:
        return _ClusterStore(self.location)

    def find(self, name: str) -> Entry | None:
        if (remote := self._find_there(name)) is None:
            return None
        if entry := super().find(name):
            return entry
        if xxh3_128_hexdigest(data := read_object(remote.blob.path) or b"") != remote.blob.digest:
            return None
        with self._scratch(name, locked=False) as scratch:
            data_file(scratch).write_bytes(data)
            seal(scratch, remote.facts)
            commit_entry(scratch, self._folder(name))
        return super().find(name)

    def stored(self) -> list[Stored]:
        files = defaultdict(dict)  # type: ignore[var-annotated]
        for path, info in objects_under(self.location / f"v{ENTRY_FORMAT}").items():
            if own := _OWN_FILE.fullmatch(path):
                files[own["name"]][path.rpartition("/")[2]] = info
        if not files:
            check_bucket(self.location)
        found = [
            Stored(
                folder=self._there(name),
                name=name,
                size=sum(info["size"] for info in own.values()),
                last_used=max(time_of(info) for info in own.values()),
                finished=ENTRY_FILE in own,
            )
            for name, own in files.items()
        ]
        return sorted(found, key=lambda item: item.last_used)

    def remove(self, item: Stored) -> bool:
        for name in [ENTRY_FILE, *objects_under(item.folder)]:
            if _OWN_FILE.fullmatch(f"{item.name}/{name}"):
                remove_object(item.folder / name)
        return True

    def _there(self, name: str) -> Path:
        return self.location / f"v{ENTRY_FORMAT}" / name

    def _find_there(self, name: str) -> UrlEntry | None:
        text = read_object(self._there(name) / ENTRY_FILE)
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(text or b"")
            if record.pop("checksum") == key_of(name, record) and record["format"] == ENTRY_FORMAT:
                blob = Blob(self._there(name), record["digest"], record["size"])
                if size_of_object(blob.path) == blob.size:
                    return UrlEntry(blob.folder, record["facts"], False, blob, record["outline"])
        return None

    def _commit(self, name: str, build: BuildEntry, write: Write, *, locked: bool) -> Entry:
        entry = super()._commit(name, build, write, locked=locked)
        self._upload(name, entry)
        return Entry(entry.folder, entry.facts, built_here=True)

    def _upload(self, name: str, entry: Entry) -> UrlEntry:
        blob = Blob.put(mapped(entry.file), self._there(name))
        outline = entry.rows, [schema.serialize().hex().decode() for schema in entry.schemas]
        record = {
            "format": ENTRY_FORMAT,
            "digest": blob.digest,
            "size": blob.size,
            "outline": outline,
            "facts": entry.facts,
        }
        write_object(blob.folder / ENTRY_FILE, json.dumps(record | {"checksum": key_of(name, record)}).encode())
        return UrlEntry(blob.folder, entry.facts, True, blob, outline)


class _ClusterStore(UrlStore):
    """A machine keeps only its bounded folder of downloads, however many shards pass through it."""

    def find(self, name: str) -> Entry | None:
        return self._find_there(name)

    def try_get(self, name: str, build: BuildEntry, write: Write = write_entry) -> Entry | None:
        if entry := self.find(name):
            return entry
        with self._scratch(name, locked=False) as scratch:
            uploaded = self._upload(name, built := Entry(scratch, write(scratch, build), built_here=True))
            uploaded.blob.keep(mapped(built.file))
        return uploaded


@lru_cache(maxsize=64)
def _schema_of(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text)))


def open_store(location: Any = None) -> Store:
    """Return the store at `location`, else at ARROWFEED_CACHE, else in the Hugging Face home."""
    place = as_path(location or os.environ.get("ARROWFEED_CACHE") or local_cache())
    return UrlStore(place) if is_url(place) else Store(place.absolute())


@cache
def _stand_in_for(root: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="arrowfeed-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    warn_on_this_rank(
        f"The cache at {root} is read-only, so new shards go to {folder} and last only for this run. "
        "Set ARROWFEED_CACHE to a writable folder to keep them."
    )
    return folder
