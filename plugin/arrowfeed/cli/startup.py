"""What a command does for a quick start when it has the process to itself, and is not called from other code."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from arrowfeed.core.compat import once_imported
from arrowfeed.engine.peers import Peers
from arrowfeed.tasks.trl import without_torch

_STATUS = {
    "cache": "reading the cache",
    "env": "reading versions and devices",
    "train-tokenizer": "loading libraries and reading the texts",
    **dict.fromkeys(("inspect", "prepare", "compare"), "loading libraries, the tokenizer and the data"),
}
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def is_the_program() -> bool:
    """Whether the process was started as `arrowfeed` or as `python -m arrowfeed`."""
    return Path(sys.argv[0].removesuffix("__main__.py")).stem == "arrowfeed"


def print_status(command: str) -> None:
    if Peers().rank == 0 and os.environ.get(without_torch.SWITCH) != without_torch.STARTED_AGAIN:
        status = _STATUS.get(command, "loading libraries, the data and the model")
        print(f"arrowfeed {command}: {status}", file=sys.stderr, flush=True)


@contextmanager
def few_imports() -> Iterator[None]:
    """For a command that prepares data and then ends."""
    # Imports make a million objects and little garbage. Collections would go through them many times, and at exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    without_torch.begin()
    try:
        with once_imported("transformers.utils.import_utils", _one_scan_of_the_models):
            yield
    except Exception as error:
        without_torch.start_again_unless_explained(error)
        raise
    finally:
        gc.freeze()


def _one_scan_of_the_models(module: Any) -> list[tuple[Any, str, Any]]:
    """transformers would read the source of all its models twice, because its cache holds too few of their folders."""
    name = "create_import_structure_from_path"
    return [(module, name, cache(getattr(module, name)))] if hasattr(module, name) else []
