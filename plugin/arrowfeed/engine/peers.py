"""The other ranks of a job.

Ranks divide work through the cache's locks. All they tell each other is "I am working", "I failed" and "I am done",
through the process group's key-value store, so no rank waits in a collective and no timeout runs while work goes on.
"""

from __future__ import annotations

import itertools
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from arrowfeed.core.compat import default_store
from arrowfeed.core.errors import DataError
from arrowfeed.core.ranks import distributed_if_in_a_group

_POLL_SECONDS = 0.02
_HEARTBEAT_SECONDS = 0.25
_LEAVING_SECONDS = 10.0
_FOUND_BY = "(Found by rank"
_block_numbers = itertools.count()
_current: ContextVar[Peers | None] = ContextVar("peers", default=None)


class RankError(RuntimeError):
    """Another rank has failed, or can no longer be reached."""


class PeerDataError(DataError):
    """Bad input that another rank has found. Its message already says where."""


class _SharedKeys:
    """Some keys of the store, which lives in rank 0 or its launcher."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._lost = False

    def add(self, key: str, amount: int) -> int:
        return self._call("add", key, amount)

    def post_failure(self, failure: dict[str, Any]) -> None:
        """Tell the other ranks of a failure, unless one has been posted already."""
        self._call("compare_set", "failure", "", json.dumps(failure))

    def raise_failure(self) -> None:
        if self._call("check", ["failure"]):
            failure = json.loads(self._call("get", "failure"))
            raise (PeerDataError if failure["bad_data"] else RankError)(failure["message"])

    def _call(self, method: str, *args: Any) -> Any:
        if not self._lost:  # Each call on a broken connection logs a C++ stack.
            with suppress(RuntimeError):
                return getattr(self._store, method)(*args)
        self._lost = True
        raise RankError(
            "The connection to rank 0 was lost during data preparation. Read its output, and if that ends with no "
            "error, look for a process that was killed, for instance for lack of memory. Finished shards are kept."
        )


class Peers:
    """`Peers()` waits for nobody, and is right wherever only some ranks may be making the call."""

    def __init__(
        self, keys: Any = None, rank: int | None = None, size: int | None = None, patience: float = 0, job: Any = None
    ) -> None:
        """`keys` holds the keys of one `together` block, and `job` those of ranks that ended outside any."""
        self._keys: Any = None if keys is None else _SharedKeys(keys)
        self._job = None if job is None else _SharedKeys(job)
        self._patience = patience
        self.rank = _from_launcher("RANK", "SLURM_PROCID", default=0) if rank is None else rank
        self.size = _from_launcher("WORLD_SIZE", "SLURM_NTASKS", default=1) if size is None else size

    @classmethod
    def of_process_group(cls) -> Peers:
        """Every rank must make this call, equally often."""
        if (distributed := distributed_if_in_a_group()) is None:
            return cls()
        job, patience = _job_store(distributed), default_store(distributed).timeout.total_seconds()
        keys = distributed.PrefixStore(str(next(_block_numbers)), job)
        return cls(keys, distributed.get_rank(), distributed.get_world_size(), patience, job)

    @classmethod
    def current(cls) -> Peers:
        """Return the peers of the `together` block that the caller is in, if any."""
        return _current.get() or cls()

    @property
    def are_waited_for(self) -> bool:
        """Whether all ranks are known to be making the same calls."""
        return self._keys is not None

    def rotated(self, count: int) -> list[int]:
        """Return `range(count)` from this rank's own starting point, so that ranks seldom want the same shard."""
        start = count * self.rank // self.size % max(count, 1)
        return [*range(start, count), *range(start)]

    def raise_if_one_failed(self) -> None:
        for keys in filter(None, (self._keys, self._job)):
            keys.raise_failure()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block when every rank has finished it, or with the error of the first that fails."""
        if self._keys is None:
            yield
            return
        outer = _current.set(self)
        try:
            with self._sending_heartbeats():
                yield
            self._wait_for_the_others()
        except BaseException as error:
            _announce(error, self.rank, self._keys)
            raise
        finally:
            _current.reset(outer)
            with suppress(RankError):
                self._leave()

    @contextmanager
    def _sending_heartbeats(self) -> Iterator[None]:
        done = threading.Event()

        def heartbeat() -> None:
            with suppress(RankError):  # The working thread gets it too, at its next call.
                while not done.wait(_HEARTBEAT_SECONDS):
                    self._keys.add("heartbeat", 1)

        thread = threading.Thread(target=heartbeat, name="arrowfeed-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _wait_for_the_others(self) -> None:
        """A rank that is killed reports nothing, so the group's timeout runs while no rank shows a sign of life."""
        self._keys.add("finished", 1)
        signs, since = (0, 0), time.monotonic()
        while (finished := self._keys.add("finished", 0)) < self.size:
            self.raise_if_one_failed()
            if signs != (signs := (finished, self._keys.add("heartbeat", 0))):
                since = time.monotonic()
            elif time.monotonic() - since > self._patience:
                raise TimeoutError(
                    f"{self.size - finished} of {self.size} ranks have been silent for {self._patience:.0f} s during "
                    "data preparation. Look for a process that was killed, for instance for lack of memory."
                )
            time.sleep(_POLL_SECONDS)

    def _leave(self) -> None:
        """The store may live in rank 0, which therefore stays until the others have read how things ended."""
        self._keys.add("left", 1)
        deadline = time.monotonic() + min(_LEAVING_SECONDS, self._patience)
        while self.rank == 0 and time.monotonic() < deadline:
            if sum(keys.add("left", 0) for keys in filter(None, (self._keys, self._job))) >= self.size:
                return
            time.sleep(_POLL_SECONDS)


@contextmanager
def announcing_failure() -> Iterator[None]:
    """For a whole program: an error outside `together` also ends the ranks that are waiting there, or will be."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if (distributed := distributed_if_in_a_group()) is not None and not hasattr(error, "announced"):
            job = _SharedKeys(_job_store(distributed))
            _announce(error, distributed.get_rank(), job)
            with suppress(RankError):
                job.add("left", 1)
        raise


def set_patience(seconds: float) -> None:
    """Set how long ranks wait for a silent one. transformers passes `ddp_timeout` on only for accelerators."""
    if (distributed := distributed_if_in_a_group()) is not None:
        default_store(distributed).set_timeout(timedelta(seconds=seconds))


def _announce(error: BaseException, rank: int, keys: _SharedKeys) -> None:
    if isinstance(error, KeyboardInterrupt):
        message = f"Rank {rank} was interrupted. Finished shards are kept."
    elif isinstance(error, DataError):
        message = str(error) if _FOUND_BY in str(error) else f"{error} {_FOUND_BY} {rank}.)"
    else:
        message = str(error) if isinstance(error, RankError) else f"Rank {rank} failed: {type(error).__name__}: {error}"
    vars(error)["announced"] = True
    with suppress(RankError):  # This rank's own error says more than that the store is gone.
        keys.post_failure({"bad_data": isinstance(error, DataError), "message": message})


def _job_store(distributed: Any) -> Any:
    # An elastic restart keeps the store, with the last attempt's failure on it.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return distributed.PrefixStore(f"arrowfeed/{attempt}", default_store(distributed))


def _from_launcher(*names: str, default: int) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)
