"""Shards that say which process built them. Workers import this module, so it imports little."""

import os
import signal
import sys
import time
from pathlib import Path

import pyarrow as pa

from arrowfeed.engine.executor import Executor
from arrowfeed.engine.stage import Stage, Task

PORTABLE = Stage("rows", {}, start_seconds=0)


def pid_table(*_):
    return [pa.table({"pid": [os.getpid()]})]


def slow_pid_table(*_):
    time.sleep(0.05)
    return pid_table()


def waits_for(file):
    while not file.exists():
        time.sleep(0.01)


def heavy_imports():
    return sorted({"torch", "transformers", "datasets", "trl"} & sys.modules.keys())


def dies_in_a_worker(parent, *_):
    if os.getpid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)
    return pid_table()


def hangs(file, *_):
    Path(file).write_text(str(os.getpid()))
    time.sleep(60)


def builders(kind, build, count=4, stage=PORTABLE, threads=2):
    entries = Executor(kind=kind, threads=threads).run(stage, [1] * count, lambda at: Task(lambda: at, build))
    return [entry.read()["pid"][0].as_py() for entry in entries]
