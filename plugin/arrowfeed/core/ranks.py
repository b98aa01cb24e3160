"""Lets the ranks of a job agree on which of them shows a message, without waiting for each other."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from xxhash import xxh3_128_hexdigest

from arrowfeed.core.compat import default_store

_has_parents_connection = False
_reads_own_rows = ContextVar("reads_own_rows", default=False)


@contextmanager
def reading_own_rows() -> Iterator[None]:
    """Inside the block, a warning cannot count on the first rank to find the same."""
    token = _reads_own_rows.set(True)
    try:
        yield
    finally:
        _reads_own_rows.reset(token)


def speaks_for_all(message: str) -> bool:
    """Return whether this rank is the one to show something that all ranks usually find alike."""
    if _reads_own_rows.get():
        return is_first_to_say(message)
    return os.environ.get("RANK", "0") in ("0", "-1")


def is_first_to_say(message: str) -> bool:
    """Return False if a rank has said this already. A process that cannot ask the others counts as the first."""
    if _has_parents_connection or (distributed := distributed_if_in_a_group()) is None:
        return True
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # An elastic restart keeps the store.
    digest = xxh3_128_hexdigest(message.encode(errors="replace"))
    try:
        return default_store(distributed).add(f"arrowfeed/{attempt}/said/{digest}", 1) == 1
    except RuntimeError:  # The rank that holds the store has ended.
        return True


def distributed_if_in_a_group() -> Any:
    """Return `torch.distributed` if this process is in a group, and otherwise None. It never imports torch."""
    module = sys.modules.get("torch.distributed")
    # A module whose import Ctrl-C broke off, or a build without distribution, lacks the function.
    return module if getattr(module, "is_initialized", lambda: False)() else None


def _after_fork() -> None:
    """A loader's worker must not talk on the connection that it shares with its rank."""
    global _has_parents_connection
    _has_parents_connection = distributed_if_in_a_group() is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
