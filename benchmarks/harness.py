"""Cold timings: each contestant runs in a new process with empty caches."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import Any, TypeVar

Result = TypeVar("Result")


def cold(function: Callable[..., Result], *args: Any) -> Result:
    """Call a module-level function in a new process. It does its own timing, so that set-up stays out."""
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_with_empty_caches, scratch, function, *args).result()


def _with_empty_caches(scratch: str, function: Callable[..., Result], *args: Any) -> Result:
    import datasets

    os.environ["ARROWFEED_CACHE"] = scratch
    datasets.disable_caching()
    datasets.disable_progress_bars()
    return function(*args)


class Stopwatch:
    seconds = 0.0


@contextmanager
def stopwatch() -> Iterator[Stopwatch]:
    watch = Stopwatch()
    start = time.perf_counter()
    yield watch
    watch.seconds = time.perf_counter() - start


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print Markdown, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print(flush=True)
