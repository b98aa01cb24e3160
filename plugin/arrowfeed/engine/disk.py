"""What the cache and an export both need of a file system: locks where it has them, and words for a failed write."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path

from filelock import FileLock, Timeout

from arrowfeed.core.errors import printable
from arrowfeed.io.files import as_path, is_url

ABANDONED_AFTER_SECONDS = 3600
"""Where no lock can show that a scratch folder's writer is dead, this age does."""


def local_cache() -> Path:
    """This machine's: at ARROWFEED_CACHE unless that is a URL, and else in the Hugging Face home."""
    from huggingface_hub.constants import HF_HOME

    places = (as_path(place) for place in (os.environ.get("ARROWFEED_CACHE"), f"{HF_HOME}/arrowfeed") if place)
    return next(place for place in places if not is_url(place)).absolute()


class Lock(Enum):
    HELD = auto()
    BUSY = auto()
    UNSUPPORTED = auto()
    """The file system has no locks, so others may be doing the same work."""


@contextmanager
def trying_lock(file: Path) -> Iterator[Lock]:
    """Never waits. The system frees the lock of a process that dies."""
    lock = FileLock(file, mode=0o666)
    try:
        lock.acquire(blocking=False)
        state = Lock.HELD
    except Timeout:
        state = Lock.BUSY
    except (NotImplementedError, OSError):
        state = Lock.UNSUPPORTED
    try:
        yield state
    finally:
        lock.release()


@contextmanager
def explaining_no_room(place: str, fix: str, *, free: str = "Free some") -> Iterator[None]:
    """`fix` is the other way out, besides making room."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EFBIG:
            problem = (
                f"{printable(str(place))} is out of space for one file, which has reached the limit on a file's size. "
            )
            raise OSError(error.errno, f"{problem}Raise the limit (`ulimit -f`) or {fix}") from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(error.errno, f"{printable(str(place))} is out of space. {free} or {fix}") from error
        raise
