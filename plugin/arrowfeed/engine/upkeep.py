"""Listing and pruning the cache. Only names that arrowfeed itself makes are seen, and links are never followed."""

import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from arrowfeed.engine.disk import ABANDONED_AFTER_SECONDS, Lock
from arrowfeed.engine.store import FORMAT, PARTIAL_SUFFIX, Cache

_OWN_NAME = re.compile(rf"(?P<key>[0-9a-f]{{32}})(?P<partial>\..+{re.escape(PARTIAL_SUFFIX)})?")


@dataclass(frozen=True, kw_only=True)
class Stored:
    folder: Path
    key: str
    size: int
    last_used: float
    finished: bool

    @property
    def kind(self) -> str:
        return self.folder.parent.name


def stored_in(root: Path) -> list[Stored]:
    """Least recently used first."""
    return sorted(_scan(root), key=lambda item: item.last_used)


def _scan(root: Path) -> Iterator[Stored]:
    for folder in root.glob(f"v{FORMAT}/*/*"):
        name = _OWN_NAME.fullmatch(folder.name)
        if name is None or not folder.is_dir() or folder.is_symlink() or folder.parent.is_symlink():
            continue
        with suppress(FileNotFoundError):  # Another process has just renamed or pruned it.
            files = [file.lstat() for file in folder.iterdir()]
            last_used = max(status.st_mtime for status in files or [folder.stat()])
            size = sum(status.st_size for status in files)
            yield Stored(folder=folder, key=name["key"], size=size, last_used=last_used, finished=not name["partial"])


def to_prune(stored: list[Stored], *, older_than: float | None = None, max_size: int | None = None) -> list[Stored]:
    """What killed runs left, what has been unused for `older_than` seconds, and the oldest beyond `max_size`."""
    chosen, size, now = [], sum(item.size for item in stored), time.time()
    for item in stored:
        age = now - item.last_used
        unwanted = (older_than is not None and age >= older_than) or (max_size is not None and size > max_size)
        # A builder that gave up waiting for a lock holds none, so age has to show that its scratch folder is dead.
        if unwanted if item.finished else age > ABANDONED_AFTER_SECONDS:
            chosen.append(item)
            size -= item.size
    return chosen


def remove(item: Stored) -> bool:
    """False if a process is building it."""
    cache = Cache(item.kind, item.folder.parents[2])
    with cache.lock(item.key) as lock:
        if lock is not Lock.BUSY:
            # Renamed first, so that no reader finds half an entry.
            doomed = item.folder.with_name(f"{item.key}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
            with suppress(FileNotFoundError):
                shutil.rmtree(item.folder.rename(doomed))
            cache.lock_file(item.key).unlink(missing_ok=True)
    return lock is not Lock.BUSY
