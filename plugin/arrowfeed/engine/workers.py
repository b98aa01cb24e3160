"""Worker processes, for work that one interpreter cannot spread over all the cores.

Each is a new `python` that runs only this module: nothing is forked, and the user's script or notebook is never
imported. A worker takes one call at a time through a pipe, and ends when that closes, so none is left behind.
"""

from __future__ import annotations

import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import PathFinder
from typing import IO, Any, Generic, TypeVar

import pyarrow as pa

from arrowfeed.chat.compat import import_template_utils_alone
from arrowfeed.core import parallel
from arrowfeed.core.machine import core_count, free_memory
from arrowfeed.core.mapped import reference_to
from arrowfeed.engine.entry import as_stream, from_stream

_Value = TypeVar("_Value")

WORKER_BYTES = 3 * 2**29
"""The memory set aside for each. It covers the largest vocabularies, and text in which every word is new."""
WORTH_A_WORKER = 12 * 2**20
"""Work in Python on less data than this is done before a worker could help."""

_START = "import sys; sys.path[:] = sys.argv[2:]; from arrowfeed.engine.workers import serve; serve(sys.argv[1])"
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1"),
    "CUDA_VISIBLE_DEVICES": "",
    "TRANSFORMERS_VERBOSITY": "error",
}
# Libraries import these if they can, at a cost of seconds and hundreds of megabytes to each worker. Work that does need
# one, as a processor may, gets workers that hide less.
_HIDDEN = ("torch pandas", "torch", "")
_READY = b"arrowfeed's worker is ready\n"
_MOST_SHARED = 2
_POLL_SECONDS = 0.1


def worker_count() -> int:
    return max(1, min(core_count(), free_memory() // WORKER_BYTES))


class Shared:
    """Large, unchanging and used by many calls, so a worker is sent it once and keeps it."""


class Lazy(Generic[_Value]):
    """A value that is computed once, and only if it is needed. A worker is sent the result."""

    def __init__(self, compute: Callable[[], _Value]) -> None:
        self._compute = compute
        self._computed: list[_Value] = []

    def __call__(self) -> _Value:
        self._computed = self._computed or [self._compute()]
        return self._computed[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, (None,), {"_computed": [self()]}


class WorkerError(Exception):
    """A call could not be made in a worker, or raised there. The message says which."""


class Workers:
    """Workers start when they are needed or a little before, and last while some caller is inside `kept`."""

    def __init__(self) -> None:
        self._lock, self._users = threading.RLock(), 0
        self._all: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._pickles: dict[int, tuple[Shared, str, bytes]] = {}
        self._level = 0

    def __len__(self) -> int:
        return len(self._all)

    @property
    def ready(self) -> int:
        """How many have finished starting, whether or not they are at work."""
        return sum(worker.is_ready for worker in self._all)

    @contextmanager
    def kept(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    while self._idle:
                        self._stop(self._idle.pop())
                    self._pickles, self._level = {}, 0

    def start(self, count: int, warm_up: Callable[[], Any]) -> None:
        """Have so many workers, and return while each is still importing and running `warm_up`.

        Outside `kept` nothing starts. Whatever goes wrong here is left for the first `call` to find.
        """
        with self._lock, suppress(WorkerError):
            if self._users and count > 0:
                request = self._request(partial(_without_result, warm_up))
                while len(self._all) < count:
                    self._idle.append(self._new())
                for worker in self._idle:
                    worker.warm_up(*request)

    def call(self, function: Callable[[], _Value], on_wait: Callable[[], None]) -> _Value:
        """From as many threads as there should be workers. If `on_wait` raises, the worker is stopped."""
        request = self._request(function)
        while True:
            with self._lock:
                self._idle.sort(key=lambda worker: worker.is_ready)
                worker = self._idle.pop() if self._idle else self._new()
            try:
                outcome, value = worker.call(*request, on_wait)
            except BaseException:
                self._stop(worker)
                raise
            if outcome != "not loaded":
                break
            self._stop(worker)
            if not _HIDDEN[worker.level]:
                raise WorkerError(f"a new process cannot load the tokenizer or the settings ({value})")
            self._level = max(self._level, worker.level + 1)
        with self._lock:
            self._idle.append(worker)
        if outcome == "failed":
            raise WorkerError(f"it fails only there, with {value}")
        return value

    def _new(self) -> _Worker:
        self._all.append(_Worker(self._level))
        return self._all[-1]

    def _stop(self, worker: _Worker) -> None:
        with self._lock:
            self._all.remove(worker)
        worker.stop()

    def _request(self, function: Callable[[], Any]) -> tuple[bytes, dict[str, bytes]]:
        try:
            (pickler := _Pickler(file := io.BytesIO(), self._pickled)).dump(function)
        except Exception as error:  # Pickling can raise anything.
            raise WorkerError(f"it cannot be sent to one ({error})") from error
        return file.getvalue(), pickler.shared

    def _pickled(self, shared: Shared) -> tuple[str, bytes]:
        with self._lock:
            if id(shared) not in self._pickles:
                _WithoutOwnCode(file := io.BytesIO()).dump(shared)
                self._pickles[id(shared)] = shared, uuid.uuid4().hex, file.getvalue()
            return self._pickles[id(shared)][1:]


WORKERS = Workers()


class _WithoutOwnCode(pickle.Pickler):
    """A pickle only names code. A worker would import it anew, without any change that this process has made to it."""

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "own_code") and value.own_code:
            raise pickle.PicklingError(value.own_code)
        return value.reduce_for_a_worker() if hasattr(type(value), "reduce_for_a_worker") else NotImplemented


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, pickled: Callable[[Shared], tuple[str, bytes]]) -> None:
        super().__init__(file)
        self._pickled = pickled
        self.shared: dict[str, bytes] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Shared):
            name, self.shared[name] = self._pickled(value)
            return _kept_object, (name,)
        if not isinstance(value, pa.Table):
            return NotImplemented
        if (reference := reference_to(value)) is not None:
            return pickle.loads, (reference,)
        return from_stream, (as_stream(value),)


class _Worker:
    def __init__(self, level: int) -> None:
        self.level, self._has_greeted = level, False
        self._known: list[str] = []
        self._warming: Future[Any] | None = None
        command = [sys.executable, "-c", _START, _HIDDEN[level], *map(str, sys.path)]
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | _ENVIRONMENT
            )
        except OSError as error:
            raise WorkerError(f"no process can be started: {error}") from error
        self._pipes = ThreadPoolExecutor(1, thread_name_prefix="arrowfeed-worker")

    @property
    def is_ready(self) -> bool:
        return self._warming is None or self._warming.done()

    def warm_up(self, function: bytes, shared: dict[str, bytes]) -> None:
        self._warming = self._submit(function, shared)

    def call(self, function: bytes, shared: dict[str, bytes], on_wait: Callable[[], None]) -> tuple[str, Any]:
        reply = self._submit(function, shared)
        while not wait([reply], _POLL_SECONDS).done:
            on_wait()
        return reply.result()

    def _submit(self, function: bytes, shared: dict[str, bytes]) -> Future[tuple[str, Any]]:
        new = {name: data for name, data in shared.items() if name not in self._known}
        self._known = [*[name for name in self._known if name not in shared][-_MOST_SHARED:], *shared]
        return self._pipes.submit(self._exchange, (function, new, self._known))

    def _exchange(self, request: Any) -> tuple[str, Any]:
        assert self._process.stdin and self._process.stdout
        try:
            while not self._has_greeted:  # Python's start-up files and imports may have printed something first.
                self._has_greeted = next(self._process.stdout).endswith(_READY)
            _send(request, self._process.stdin)
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, StopIteration, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_SECONDS)
            raise WorkerError(
                f"a worker ended with status {self._process.returncode}, perhaps for lack of memory"
            ) from None

    def stop(self) -> None:
        self._process.kill()
        self._pipes.shutdown()
        with suppress(OSError), self._process:  # Closes the pipes, and waits.
            pass


_kept: dict[str, Any] = {}


def _kept_object(name: str) -> Any:
    return _kept[name]


def _without_result(function: Callable[[], Any]) -> None:
    function()


def _send(value: Any, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def serve(hidden: str) -> None:
    """A worker's whole life."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the replies.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    _hide(hidden.split())
    import_template_utils_alone()
    parallel.MOST_THREADS = 1
    with suppress(EOFError, OSError, pickle.UnpicklingError), replies, parallel.cheap_allocation():
        replies.write(_READY)
        replies.flush()
        while True:
            _send(_answer(*pickle.load(sys.stdin.buffer)), replies)


def _hide(packages: list[str]) -> None:
    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
            return None if name in packages else super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder


def _answer(function: bytes, new: dict[str, bytes], known: list[str]) -> tuple[str, Any]:
    for name in _kept.keys() - known:
        del _kept[name]
    outcome = "not loaded"
    try:
        _kept.update({name: pickle.loads(data) for name, data in new.items()})
        call, outcome = pickle.loads(function), "failed"
        return "done", call()
    except Exception as error:
        return "not loaded" if isinstance(error, ImportError) else outcome, f"{type(error).__name__}: {error}"
