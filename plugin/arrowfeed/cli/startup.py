"""What a command does for a quick start when it has the process to itself, and is not called from other code."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from arrowfeed.core.compat import once_imported
from arrowfeed.engine.peers import Peers
from arrowfeed.hosts import without_torch

_STATUS = {
    "cache": "reading the cache",
    "env": "reading versions and devices",
    "regenerate": "loading libraries and the data",
    "train-tokenizer": "loading libraries and reading the texts",
    **dict.fromkeys(("inspect", "prepare", "compare"), "loading libraries, the tokenizer and the data"),
}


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
    without_torch.begin()
    try:
        # Imports make many objects and little garbage, so collections are kept away from them.
        gc.disable()
        with once_imported("transformers.utils.import_utils", _quicker_scan):
            import_module("arrowfeed.cli.recipe")
            gc.freeze()
            gc.enable()
            yield
    except Exception as error:
        without_torch.start_again_unless_explained(error)
        raise
    finally:
        gc.freeze()  # Spares the collection at exit.


def parse_first(command: str, argv: list[str]) -> None:
    """Raises for a wrong setting seconds sooner than the command would. If there is none, the process starts again."""
    if without_torch.is_possible():
        with few_imports():
            from arrowfeed.cli.recipe import read_recipe

            read_recipe(argv, command, kind=None if command == "compare" else command)
        without_torch.start_again(f"`arrowfeed {command}`")


def _quicker_scan(module: Any) -> list[tuple[Any, str, Any]]:
    """On import, transformers lists its models' names from their source, line by line.

    It does so twice, because its cache holds too few folders.
    """
    wrappers: dict[str, Any] = {
        "create_import_structure_from_path": cache,
        "fetch__all__": lambda fetch: partial(from_the_exports_on, fetch),
    }
    return [(module, name, wrap(getattr(module, name))) for name, wrap in wrappers.items() if hasattr(module, name)]


def from_the_exports_on(fetch: Callable[[str], list[str]], source: str) -> list[str]:
    """`__all__` stands at the end of a model's file, so this leaves out nearly all lines."""
    return fetch(source if source.startswith("__all__") else source[source.find("\n__all__") + 1 :])
