"""A process that imports everything once, and then forks a child with empty caches for each job that it is sent."""

import gc
import json
import os
import pkgutil
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import datasets

import arrowfeed
from arrowfeed.tokens import native
from benchmarks.cross.features import FEATURES
from benchmarks.cross.interfaces import Cell, measure, run_earlier
from benchmarks.cross.models import save_model
from benchmarks.harness import use_caches_in


def _work(scratch: str, *, feature: str, interface: str | None, folder: str, **inputs: Any) -> Any:
    """Without an interface, make what the feature's cells need besides their data."""
    os.chdir(folder)
    cell = Cell(feature=FEATURES[feature], output=f"{scratch}/output", **inputs)
    if interface is not None:
        return measure(cell, interface)
    if not Path(cell.model).exists():
        save_model(cell.feature.model, Path(cell.model))
    return run_earlier(cell)


def _in_the_child(job: dict[str, Any], parent: Connection) -> None:
    known = set(sys.modules)
    native._FIRST_PROCESS = os.getpid()  # The parent encodes nothing, so the child may start gigatoken's threads.
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        use_caches_in(f"{scratch}/cache")
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        try:
            answer = {"result": _work(scratch, **job)}
        except (Exception, SystemExit):
            answer = {"error": Path(log.name).read_text()[-2000:] + traceback.format_exc()}
    parent.send((answer, [name for name in sys.modules if name not in known]))


def _answer(job: dict[str, Any]) -> dict[str, Any]:
    """A child that had to import something is timed again, once this process has imported that too."""
    context = get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (child := context.Process(target=_in_the_child, args=(job, sender))).start()
    sender.close()
    answer, modules = receiver.recv()
    child.join()
    return _answer(job) if _imported(modules) and job["interface"] and "result" in answer else answer


def _imported(modules: list[str]) -> bool:
    """Import those that can be, and return whether any was new."""
    before = len(sys.modules)
    for name in modules:
        with suppress(ImportError):
            import_module(name)
    gc.freeze()  # A child's collections would otherwise copy every page that holds an imported object.
    return len(sys.modules) > before


def serve() -> None:
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # `load_dataset` would wait for the network.
    modules = pkgutil.walk_packages(arrowfeed.__path__, "arrowfeed.")
    _imported([module.name for module in modules if not module.name.endswith("__main__")])
    for line in sys.stdin:
        print(json.dumps(_answer(json.loads(line))), flush=True)


if __name__ == "__main__":
    serve()
