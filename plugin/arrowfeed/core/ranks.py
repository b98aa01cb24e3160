"""Lets the ranks of a job agree on which of them shows a message, without any of them waiting for another."""

import os
import sys
from typing import Any

from xxhash import xxh3_128_hexdigest

from arrowfeed.core.compat import default_store

_has_parents_connection = False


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
