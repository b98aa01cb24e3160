"""Makes a stream's next window on a thread while the current one is used.

Each window has a thread of its own, which ends with it. So at most one window is held ahead, and an iterator that is
no longer read leaves nothing running. What runs ahead must change nothing that others can see. Its result, or its
error, is handed over only when it is asked for.
"""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import copy_context
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Made = TypeVar("_Made")

# A read may hang for ever, so only the reader of the stream waits without a limit.
_SECONDS_AT_CLOSE, _SECONDS_AT_EXIT, _SECONDS_AT_FORK = 1, 5, 60


class Ahead(Enum):
    """Which work on the next window is done in the background."""

    NOTHING = "nothing, and it is not read before it is asked for"
    MAKING = "it is read early on the caller's thread, always at the same point, and then made in the background"
    ALL = "it is read and made in the background"


def made_ahead(make: Callable[[_Item], _Made], items: Iterator[_Item], ahead: Ahead) -> Iterator[_Made]:
    """Work like `map`. The first result never waits for the second item."""
    if ahead is not Ahead.ALL:
        yield from map(make, items if ahead is Ahead.NOTHING else islice(items, 1))
    made = list(map(make, islice(items, 1)))
    while made:
        thread = _WindowThread(make, islice(items, 1) if ahead is Ahead.ALL else _read_now(items))
        thread.start()
        try:
            yield made.pop()
            made = thread.made.result()
        finally:
            thread.is_wanted = False
            thread.wait(_SECONDS_AT_CLOSE)


def _read_now(items: Iterator[_Item]) -> Iterator[_Item]:
    """Read one item, and return an iterator that gives it, or raises what reading it has raised."""

    def failing(error: Exception) -> Iterator[_Item]:
        yield from ()
        raise error

    try:
        return iter(list(islice(items, 1)))
    except Exception as error:
        return failing(error)


class _WindowThread(threading.Thread):
    def __init__(self, make: Callable[[Any], Any], items: Iterator[Any]) -> None:
        super().__init__(target=copy_context().run, args=(self._work, make, items), name="arrowfeed-ahead", daemon=True)
        self.made: Future[list[Any]] = Future()
        self.is_wanted = True

    def _work(self, make: Callable[[Any], Any], items: Iterator[Any]) -> None:
        try:
            self.made.set_result([make(item) for item in items if self.is_wanted])
        except BaseException as error:
            self.made.set_exception(error)

    def wait(self, seconds: float) -> None:
        # The garbage collector can close an iterator on any thread, and also once Python has begun to shut down.
        if self.is_alive() and self is not threading.current_thread():
            self.join(seconds)


def _wait_for_threads(seconds: float) -> None:
    for thread in threading.enumerate():
        if isinstance(thread, _WindowThread) and thread.is_alive():
            thread.wait(seconds)


# Python can abort if it ends while a thread is inside a kernel.
atexit.register(_wait_for_threads, _SECONDS_AT_EXIT)
if hasattr(os, "register_at_fork"):
    # A loader's worker would inherit the locks that a thread holds, and nobody to release them.
    os.register_at_fork(before=partial(_wait_for_threads, _SECONDS_AT_FORK))
