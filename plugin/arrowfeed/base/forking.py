"""Makes other people's forks safe. arrowfeed itself never forks.

A forked child inherits the bookkeeping of its parent's thread pools but none of their threads, so it waits for ever
on its first parallel call. With the tokenizer's pool and torch's pool switched off, it makes no such call.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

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
