"""The other ranks of a job.

Ranks divide work through the cache's locks. All they tell each other is "I am working", "I failed" and "I am done",
through the process group's key-value store, so no rank waits in a collective and no timeout runs while work goes on.
"""

from __future__ import annotations

import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from arrowfeed.base.errors import DataError

_POLL_SECONDS = 0.02
_PULSE_SECONDS = 0.25
_FAREWELL_SECONDS = 10.0
_meetings = itertools.count()


class Peers:
    """`Peers()` waits for nobody, and is right wherever only some ranks may be making the call."""

    def __init__(
        self, board: Any = None, rank: int | None = None, size: int | None = None, patience: float = 0
    ) -> None:
        self._board, self._patience = board, patience
        self.rank = _from_launcher("RANK", "SLURM_PROCID", default=0) if rank is None else rank
        self.size = _from_launcher("WORLD_SIZE", "SLURM_NTASKS", default=1) if size is None else size

    @classmethod
    def of_process_group(cls) -> Peers:
        """Every rank must make this call, equally often."""
        distributed = sys.modules.get("torch.distributed")
        if distributed is None or not distributed.is_available() or not distributed.is_initialized():
            return cls()
        # An elastic restart keeps the store, with the last attempt's failure on it.
        prefix = f"arrowfeed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
        store = distributed.distributed_c10d._get_default_store()
        board = distributed.PrefixStore(prefix, store)
        return cls(board, distributed.get_rank(), distributed.get_world_size(), store.timeout.total_seconds())

    def rotated(self, count: int) -> list[int]:
        """`range(count)` from this rank's own starting point, so that ranks seldom want the same shard."""
        start = count * self.rank // self.size % max(count, 1)
        return [*range(start, count), *range(start)]

    def raise_if_one_failed(self) -> None:
        if self._board is not None and self._board.check(["failure"]):
            failure = json.loads(self._board.get("failure"))
            raise (DataError if failure["bad_data"] else RuntimeError)(failure["message"])

    @contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block when every rank has finished it, or with the error of the first that fails."""
        if self._board is None:
            yield
            return
        try:
            with self._pulsing():
                yield
            self._wait_for_the_others()
        except Exception as error:
            self._announce(error)
            raise

    @contextmanager
    def _pulsing(self) -> Iterator[None]:
        done = threading.Event()

        def pulse() -> None:
            while not done.wait(_PULSE_SECONDS):
                self._board.add("pulse", 1)

        thread = threading.Thread(target=pulse, name="arrowfeed-pulse", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _wait_for_the_others(self) -> None:
        """A rank that is killed reports nothing, so the group's timeout runs while no rank shows a sign of life."""
        self._board.add("finished", 1)
        signs, since = (0, 0), time.monotonic()
        while (finished := self._board.add("finished", 0)) < self.size:
            self.raise_if_one_failed()
            if signs != (signs := (finished, self._board.add("pulse", 0))):
                since = time.monotonic()
            elif time.monotonic() - since > self._patience:
                raise TimeoutError(
                    f"{self.size - finished} of {self.size} ranks have been silent for {self._patience:.0f} s during "
                    "data preparation. Look for a process that was killed, for instance for lack of memory."
                )
            time.sleep(_POLL_SECONDS)

    def _announce(self, error: Exception) -> None:
        bad_data = isinstance(error, DataError)
        message = str(error) if bad_data else f"Rank {self.rank} failed: {type(error).__name__}: {error}"
        self._board.compare_set("failure", "", json.dumps({"bad_data": bad_data, "message": message}))
        # The store may live in this process, so stay until the others have read it.
        informed = self._board.add("informed", 1)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self.rank == 0 and informed < self.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            informed = self._board.add("informed", 0)


def _from_launcher(*names: str, default: int) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)
