"""Parallel work without forking: the kernels release the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Beyond this the Python between the kernels is the limit, and each thread holds a chunk in memory.
MOST_THREADS = 16


def thread_count() -> int:
    """This process's share of the cores it may use, given the other ranks on its node."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(MOST_THREADS, cores // max(1, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))))


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None, stop: Event | None = None
) -> Iterator[Result]:
    """Like `map`, a few items ahead. The threads end with the iterator, so a later fork inherits none.

    On an error or Ctrl-C, `stop` is set before the calls still running are waited for, so that long ones can give up.
    """
    threads = threads or thread_count()
    if threads == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="arrowfeed")
    try:
        pending: deque[Future[Result]] = deque()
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
