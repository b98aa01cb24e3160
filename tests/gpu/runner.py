"""Runs cases in worker processes until a deadline, and outlives whatever happens to a worker.

Cases start in their order. Checks run side by side, since one small model leaves a GPU mostly idle. A case that is
timed runs alone. A worker that dies, hangs or can no longer use its device is replaced.
"""

import faulthandler
import gc
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol

PASSED, FAILED, SKIPPED, NOT_RUN = "ok", "FAILED", "skipped", "NOT RUN"


class Skipped(Exception):
    """The machine lacks something that the case needs."""


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[Any], str]
    """It gets the bench, and returns its figures or raises."""
    alone: bool = False
    is_extra: bool = False
    """It runs if time is left, and the suite passes without it."""


class Bench(Protocol):
    """What a worker's cases share."""

    def clean_up(self) -> None:
        """Free the device after a case. Raise if it can no longer be used."""


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    figures: str
    seconds: float = 0.0
    trace: str = ""


@dataclass
class _Worker:
    process: Any
    pipe: Connection
    case: Case | None = None
    started: float = field(default_factory=time.monotonic)

    def give(self, case: Case) -> None:
        self.case, self.started = case, time.monotonic()
        with suppress(OSError):  # If it has died, reading its answer says so.
            self.pipe.send(case)

    def end(self) -> None:
        """End its process group too, which has the loaders' workers and the compilers."""
        self.process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join(5)


def run_cases(
    cases: Sequence[Case], open_bench: Callable[[], Bench], *, lanes: int, seconds: float, patience: float, logs: Path
) -> Iterator[Outcome]:
    """Yield one outcome for each case, as it ends. A case gets `patience` seconds, and all together `seconds`."""
    deadline, waiting = time.monotonic() + seconds, deque(cases)
    workers = [_start(open_bench, logs) for _ in range(lanes)]
    try:
        while time.monotonic() < deadline:
            for worker in workers:
                if worker.case is None and waiting and _may_start(waiting[0], workers):
                    worker.give(waiting.popleft())
            busy = [worker for worker in workers if worker.case]
            if not busy:
                break
            wait([worker.pipe for worker in busy], timeout=0.2)
            for worker in busy:
                outcome, is_usable = _answer_of(worker, patience)
                if not is_usable:
                    worker.end()
                    workers.remove(worker)
                    workers.append(_start(open_bench, logs))  # The others are ready, and so are asked first.
                if outcome:
                    case, worker.case = worker.case, None
                    if lanes > 1 and not case.alone and "out of memory" in outcome.figures:
                        waiting.append(replace(case, alone=True))  # The cases beside it may have taken the memory.
                    else:
                        yield outcome
        for worker in workers:
            if worker.case:
                yield Outcome(worker.case.name, NOT_RUN, "the deadline came while it ran", _since(worker.started))
        for case in waiting:
            yield Outcome(case.name, NOT_RUN, "the deadline came first")
    finally:
        for worker in workers:
            worker.end()


def _may_start(case: Case, workers: list[_Worker]) -> bool:
    running = [worker.case for worker in workers if worker.case]
    return not running or not any(each.alone for each in (case, *running))


def _answer_of(worker: _Worker, patience: float) -> tuple[Outcome | None, bool]:
    """Return the outcome of its case if that has ended, and whether the worker can go on."""
    name, seconds = worker.case.name, _since(worker.started)
    with suppress(EOFError, OSError):
        if worker.pipe.poll():
            return worker.pipe.recv()
        if worker.process.is_alive():
            if seconds < patience:
                return None, True
            os.kill(worker.process.pid, signal.SIGUSR1)
            time.sleep(0.2)
            return Outcome(name, FAILED, "it did not end in time, and its log shows where it was", seconds), False
    worker.process.join(5)
    return Outcome(name, FAILED, f"its process died with status {worker.process.exitcode}", seconds), False


def _since(moment: float) -> float:
    return time.monotonic() - moment


def _start(open_bench: Callable[[], Bench], logs: Path) -> _Worker:
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, open_bench, logs))
    process.start()
    theirs.close()
    return _Worker(process, ours)


def _serve(pipe: Connection, open_bench: Callable[[], Bench], logs: Path) -> None:
    os.setsid()
    with (logs / f"worker-{os.getpid()}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    bench = open_bench()
    gc.freeze()  # A collection takes half a second if it has to look at all that is imported.
    while True:
        case = pipe.recv()
        print(f"\n===== {case.name}", flush=True)
        outcome = _outcome_of(case, bench)
        print(outcome.trace or outcome.figures, flush=True)
        try:
            bench.clean_up()
        except Exception:
            traceback.print_exc()
            pipe.send((outcome, False))
            return
        pipe.send((outcome, True))


def _outcome_of(case: Case, bench: Bench) -> Outcome:
    started = time.monotonic()
    try:
        return Outcome(case.name, PASSED, case.run(bench), _since(started))
    except Skipped as reason:
        return Outcome(case.name, SKIPPED, str(reason))
    except (Exception, SystemExit) as error:  # The commands exit on a user's mistake.
        message = " ".join(f"{type(error).__name__}: {error}".split())[:260]
        return Outcome(case.name, FAILED, message, _since(started), traceback.format_exc())
