"""Arrow files that are named by their content, and this machine's copies of those that lie at a URL.

CACHE/v1/downloads/DIGEST/rows.arrow    appears by rename, once its digest has been checked

The processes of a machine share the copies through locks, so each is downloaded once. The least recently used go when
the limit is passed. That is safe at any time, since a mapped file outlives its name.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import humanfriendly
import pyarrow as pa
from filelock import FileLock
from xxhash import xxh3_128_hexdigest

from arrowfeed.core.errors import DataError
from arrowfeed.core.mapped import mapped, stamp_of
from arrowfeed.engine import seen
from arrowfeed.engine.disk import explaining_no_room, local_cache
from arrowfeed.engine.entry import ENTRY_FORMAT, read_tables
from arrowfeed.io.files import is_url
from arrowfeed.io.objects import read_object, write_object

KEPT_SHARDS = 18
"""So many copies stay whatever the limit: those that training draws from, the next, and those of a look at a row."""
_LIMIT, _FILE = "ARROWFEED_DOWNLOAD_LIMIT", "rows.arrow"


class DamagedShard(DataError):
    """A shard is not what its manifest says."""


@dataclass(frozen=True)
class Blob:
    folder: Path
    digest: str
    size: int

    @classmethod
    def put(cls, data: pa.Buffer, folder: Path) -> "Blob":
        blob = cls(folder, xxh3_128_hexdigest(memoryview(data)), data.size)
        write_object(blob.path, memoryview(data))
        return blob

    @property
    def path(self) -> Path:
        return self.folder / f"{self.digest}.arrow"

    @property
    def name(self) -> str:
        return self.digest

    def tables(self) -> list[pa.Table]:
        """Return its tables, memory-mapped."""
        while True:
            file = self.file()
            with suppress(FileNotFoundError):  # Another process has just made room.
                return read_tables(file)

    def file(self) -> Path:
        """Return a file on this machine whose content has been checked."""
        if not is_url(self.folder):
            return self._checked_here()
        if not self._is_at(file := _downloads() / self.digest / _FILE):
            _downloads().mkdir(parents=True, exist_ok=True)
            # A few hundred locks serve all shards, so that none has to be removed.
            with FileLock(_downloads() / f"{self.digest[:2]}.lock", mode=0o666):
                if not self._is_at(file):
                    self.keep(self._download())
        return file

    def keep(self, data: bytes | pa.Buffer) -> None:
        """Keep these bytes as this machine's copy."""
        _make_room(self.size)
        with explaining_no_room(f"The cache at {local_cache()}", f"lower {_LIMIT}"), suppress(FileNotFoundError):
            write_object(_downloads() / self.digest / _FILE, memoryview(data))

    def _is_at(self, file: Path) -> bool:
        with suppress(FileNotFoundError):
            os.utime(file)
            return file.stat().st_size == self.size and xxh3_128_hexdigest(memoryview(mapped(file))) == self.digest
        return False

    def _download(self) -> bytes:
        for _ in range(2):  # The fault may be the transfer's.
            if (data := read_object(self.path)) is not None and xxh3_128_hexdigest(data) == self.digest:
                return data
        raise self._damaged(None if data is None else len(data))

    def _checked_here(self) -> Path:
        if not (file := self.path).is_file():
            raise self._damaged(None)
        stamp, known = stamp_of(file), seen.Seen(local_cache() / f"v{ENTRY_FORMAT}" / seen.FOLDER)
        identity = [str(file), stamp] if stamp and stamp.size >= seen.WORTH_BYTES else None
        if known.get(identity, lambda: xxh3_128_hexdigest(memoryview(mapped(file)))) != self.digest:
            raise self._damaged(file.stat().st_size)
        return file

    def _damaged(self, size: int | None) -> DamagedShard:
        state = "is missing" if size is None else "has been changed"
        state = f"is cut short, to {size:,} of {self.size:,} bytes" if size is not None and size < self.size else state
        return DamagedShard(f"The shard {self.path} {state}. Prepare the data again, which writes it anew.")


def _downloads() -> Path:
    return local_cache() / f"v{ENTRY_FORMAT}" / "downloads"


def _make_room(needed: int) -> None:
    try:
        limit = humanfriendly.parse_size(given := os.environ.get(_LIMIT) or "10GB")
    except humanfriendly.InvalidSize:
        raise ValueError(f"{_LIMIT} is {given!r}, but must be a size such as 50GB.") from None
    copies = []
    for folder, _, names in os.walk(_downloads()):  # Also what a killed download left.
        for name in (name for name in names if not name.endswith(".lock")):
            with suppress(FileNotFoundError):
                copies.append(((status := Path(folder, name).stat()).st_mtime_ns, status.st_size, folder))
    held = needed + sum(size for _, size, _ in copies)
    for _, size, folder in sorted(copies)[: 1 - KEPT_SHARDS]:
        if held > limit:
            shutil.rmtree(folder, ignore_errors=True)
            held -= size
