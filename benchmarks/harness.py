"""Cold timings: each contestant runs in a new process with empty caches."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import chain
from multiprocessing import get_context
from typing import Any


def cold(function: Callable[..., Any], *args: Any, again: bool = False) -> Any:
    """Call a module-level function in a new process. It does its own timing, so that set-up stays out.

    With `again`, a second new process then finds the caches of the first, and both results come back.
    """
    with tempfile.TemporaryDirectory() as scratch:
        results = [_in_a_new_process(scratch, function, *args) for _ in range(1 + again)]
    return results if again else results[0]


def cold_module(module: str, **job: Any) -> Any:
    """Like `cold`, but the process imports nothing of its parent's. JSON goes in and comes out."""
    command = [sys.executable, "-m", module]
    return json.loads(
        subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def _in_a_new_process(scratch: str, function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_with_caches_in, scratch, function, *args).result()


def _with_caches_in(scratch: str, function: Callable[..., Any], *args: Any) -> Any:
    use_caches_in(scratch)
    return function(*args)


def use_caches_in(scratch: str) -> None:
    import datasets

    os.environ["ARROWFEED_CACHE"] = scratch
    datasets.config.HF_DATASETS_CACHE = scratch
    datasets.disable_caching()
    datasets.disable_progress_bars()


class Stopwatch:
    seconds = 0.0


@contextmanager
def stopwatch() -> Iterator[Stopwatch]:
    watch = Stopwatch()
    start = time.perf_counter()
    yield watch
    watch.seconds = time.perf_counter() - start


def counted(dataset: Any) -> tuple[int, int]:
    """All tokens and the trained ones. Counted through the dataset's filters, which leave the stored table whole."""
    import pyarrow.compute as pc

    tokens = trained = 0
    for batch in dataset.with_format("arrow").iter(1000):
        labels = pc.list_flatten(batch["labels" if "labels" in batch.column_names else "input_ids"])
        tokens += len(pc.list_flatten(batch["input_ids"]))
        trained += pc.sum(pc.not_equal(labels, -100)).as_py()
    return tokens, trained


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print Markdown, ready for the docs."""
    for row in chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(flush=True)
