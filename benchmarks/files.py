"""Large JSON Lines files, from the path to a built trainer: on one core, on two, in workers, and warm. Needs Linux.

The files hold the usual conversations over and over, each time in another order.
"""

import os
import random
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import arrowfeed
from benchmarks import workloads
from benchmarks.harness import cold, print_table, stopwatch
from benchmarks.trainers import preparation, tokenizer_with

RUNS = 3
CORES = sorted(os.sched_getaffinity(0))


class Case(NamedTuple):
    file: Callable[[], Path]
    megabytes: int
    template: str | None
    max_length: int


CASES = {
    "chats": Case(workloads.chat_file, 1000, None, 2048),
    "tool calls": Case(workloads.agent_file, 380, "qwen3", 8192),
}


class Timing(NamedTuple):
    seconds: float
    cpu: float
    main_thread: float
    parent: float
    worker_megabytes: float


def write(case: Case, file: Path) -> None:
    lines = case.file().read_bytes().splitlines(keepends=True)
    with file.open("wb") as output:
        while output.tell() < (case.megabytes - 5) * 10**6:
            random.Random(output.tell()).shuffle(lines)
            output.writelines(lines)


def run(case: Case, file: Path, cores: list[int], executor: str) -> Timing:
    os.sched_setaffinity(0, cores)
    tokenizer, sizes, done = tokenizer_with(case.template), [0], threading.Event()
    settings = {"packing": True, "check_packing": False, "assistant_only_loss": True, "executor": executor}
    arrowfeed.SFTTrainer  # noqa: B018

    def watch() -> None:
        while not done.wait(0.5):
            with suppress(psutil.Error):
                sizes.extend((own := child.memory_info()).rss - own.shared for child in psutil.Process().children())

    def clocks() -> list[float]:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return [time.process_time() + children.ru_utime + children.ru_stime, time.thread_time(), time.process_time()]

    threading.Thread(target=watch, daemon=True).start()
    before = clocks()
    with stopwatch() as watch_all:
        preparation(arrowfeed, "SFT", str(file), tokenizer, max_length=case.max_length, **settings)
    done.set()
    return Timing(watch_all.seconds, *(new - old for new, old in zip(clocks(), before, strict=True)), max(sizes) / 1e6)


def measure(case: Case, file: Path) -> dict[str, Timing]:
    def side_by_side() -> Timing:
        with ThreadPoolExecutor(2) as pool:
            return max(pool.map(lambda core: cold(run, case, file, [core], "threads"), CORES[:2]))

    rounds = []
    for _ in range(RUNS):  # In turns, so that a slow minute of the machine falls on all.
        default, warm = cold(run, case, file, CORES, "auto", again=True)
        rounds.append(
            {
                "one core": cold(run, case, file, CORES[:1], "threads"),
                "two such runs at once": side_by_side(),
                "all cores, by default": default,
                "all cores, processes": cold(run, case, file, CORES, "processes"),
                "warm": warm,
            }
        )
    return {way: Timing(*map(statistics.median, zip(*(own[way] for own in rounds), strict=True))) for way in rounds[0]}


def main() -> None:
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(case, file := Path(folder, "rows.jsonl"))
            timings, size = measure(case, file), file.stat().st_size
        alone, rows = timings["one core"].seconds, []
        for way, own in timings.items():
            gain = "" if way == "warm" else f"{alone / own.seconds * (2 if 'at once' in way else 1):.2f}x"
            shares = [f"{part / own.cpu:.1%}" for part in (own.main_thread, own.parent)]
            in_workers = [*shares, f"{own.worker_megabytes:.0f} MB"] if own.worker_megabytes else [""] * 3
            rows.append([way, own.seconds, own.cpu, gain, *in_workers])
        header = ["seconds", "CPU seconds", "throughput", "main thread", "whole parent", "largest worker"]
        print_table([f"{size / 1e6:,.0f} MB of {name}", *header], rows)


if __name__ == "__main__":
    main()
