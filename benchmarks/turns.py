"""Cold runs in turns, so that a slow minute of the machine falls on every contestant.

This process imports the libraries once and does no other work. Each run is a child of it, with empty caches.
"""

import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from multiprocessing import get_context
from typing import Any

from arrowfeed.tokens import native
from benchmarks.harness import use_caches_in

Figures = dict[str, float]


def medians(contestants: Mapping[str, Callable[[], Figures]], runs: int) -> dict[str, Figures]:
    """Return the median of each figure of each contestant."""
    results: dict[str, list[Figures]] = {name: [] for name in contestants}
    for _ in range(runs):
        for name, contestant in contestants.items():
            results[name].append(in_a_child(contestant))
    return {
        name: {figure: statistics.median(each[figure] for each in own) for figure in own[0]}
        for name, own in results.items()
    }


def in_a_child(function: Callable[[], Any], caches: str | None = None) -> Any:
    """Call the function with empty caches, or with those in this folder.

    The result must be small, because it waits in a pipe until the child has ended.
    """

    def run(scratch: str) -> None:
        if "gigatoken" not in sys.modules:  # Then the child may use its thread pool, as a new process would.
            native._FIRST_PROCESS = os.getpid()
        use_caches_in(scratch)
        warnings.simplefilter("ignore")
        results.put(function())

    context = get_context("fork")
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as scratch:
        (child := context.Process(target=run, args=(caches or scratch,))).start()
        child.join()
    if child.exitcode:
        raise RuntimeError(f"A run ended with status {child.exitcode}.")
    return results.get()
