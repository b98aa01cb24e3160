"""Lets the ranks of a job agree on which of them shows a message, without waiting for each other, and end cleanly."""

import gc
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
    if _has_parents_connection or (store := _store()) is None:
        return True
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # An elastic restart keeps the store.
    digest = xxh3_128_hexdigest(message.encode(errors="replace"))
    try:
        return store.add(f"arrowfeed/{attempt}/said/{digest}", 1) == 1
    except RuntimeError:  # The rank that holds the store has ended.
        return True


def leave_the_group() -> None:
    """End this rank's part in its process group, if it has one.

    torch asks for this before a process ends, which the group's threads may otherwise abort.
    """
    if _store() is not None:
        gc.collect()  # A DDP model that outlives the group can hang as it frees it.
        sys.modules["torch.distributed"].destroy_process_group()


def _store() -> Any:
    """Return the key-value store of the process group, or None if there is no group."""
    distributed = sys.modules.get("torch.distributed")
    # A build without distribution lacks the function.
    is_in_a_group = getattr(distributed, "is_initialized", lambda: False)()
    return default_store(distributed) if is_in_a_group else None


def _after_fork() -> None:
    """A loader's worker must not talk on the connection that it shares with its rank."""
    global _has_parents_connection
    _has_parents_connection = _store() is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
