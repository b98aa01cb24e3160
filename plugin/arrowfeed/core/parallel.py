"""Parallel work on threads, and a guard that makes other people's forks safe.

arrowfeed itself never forks, because its kernels release the GIL. A forked child inherits the bookkeeping of its
parent's thread pools but none of their threads, so it waits for ever on its first parallel call.
"""

import gc
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event
from typing import TypeVar

import numpy as np

from arrowfeed.core.machine import core_count

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Beyond this the Python between the kernels is the limit, and each thread holds a chunk in memory.
MOST_THREADS = 16
_OBJECTS_PER_COLLECTION, _LARGEST_KEPT_BLOCK = 200_000, 30 * 2**20
_TURN_SECONDS = 0.0005


def thread_count() -> int:
    return min(MOST_THREADS, core_count())


@contextmanager
def cheap_allocation() -> Iterator[None]:
    """Speed up work that makes and frees the same buffers and objects again and again."""
    # glibc keeps freed memory up to twice the largest block that it has seen freed, and pages the rest in anew.
    np.empty(_LARGEST_KEPT_BLOCK, np.uint8)
    # Parsed JSON is many objects without a cycle, and looking for cycles among them would take a fifth of the time.
    young, *older = gc.get_threshold()
    with ExitStack() as restore:
        if 0 < young < _OBJECTS_PER_COLLECTION:
            restore.callback(gc.set_threshold, young, *older)
            gc.set_threshold(_OBJECTS_PER_COLLECTION, *older)
        yield


@contextmanager
def quick_turns() -> Iterator[None]:
    """Let a thread that only passes work on have the GIL soon, while another runs Python without a pause."""
    before = sys.getswitchinterval()
    with ExitStack() as restore:
        if before > 2 * _TURN_SECONDS:  # Otherwise another block may have shortened it, and will restore it.
            restore.callback(sys.setswitchinterval, before)
            sys.setswitchinterval(_TURN_SECONDS)
        yield


def map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int | None = None, stop: Event | None = None
) -> Iterator[_Result]:
    """Work like `map`, a few items ahead. The threads end with the iterator, so a later fork inherits none.

    On an error or Ctrl-C, `stop` is set before the calls still running are waited for, so that long ones can give up.
    """
    threads = threads or thread_count()
    if threads == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="arrowfeed")
    try:
        pending: deque[Future[_Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BaseException:
        if stop is not None:
            stop.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


_PARALLELISM = "TOKENIZERS_PARALLELISM"


@contextmanager
def fork_safe(num_proc: int | None) -> Iterator[None]:
    """Make `dataset.map(..., num_proc=num_proc)` inside the block safe from fork deadlocks.

    Both settings are restored on exit. With None or 0 nothing forks, so nothing is changed. 1 does fork.
    """
    with ExitStack() as restore:
        if num_proc:
            restore.callback(_set_parallelism, os.environ.get(_PARALLELISM))
            _set_parallelism("false")
            # A process that has not imported torch has no pool to inherit.
            if (torch := sys.modules.get("torch")) is not None:
                restore.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
        yield


def _set_parallelism(value: str | None) -> None:
    if value is None:
        os.environ.pop(_PARALLELISM, None)
    else:
        os.environ[_PARALLELISM] = value
