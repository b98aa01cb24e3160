"""Worker processes give the rows that threads give, and every way in which they can fail ends well."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import count

import psutil
import pyarrow as pa
import pytest
from datasets import Dataset

from arrowfeed import DataError, prepare_dataset
from arrowfeed.core import machine
from arrowfeed.core.mapped import backdate, mapped
from arrowfeed.engine import chain, executor, load, stage_run, workers
from arrowfeed.engine.stage import Stage
from tests.engine.builds import builders, dies_in_a_worker, heavy_imports, pid_table, slow_pid_table, waits_for
from tests.support import ROOT

EXAMPLES = ROOT / "examples" / "data"


@pytest.fixture
def built_here(monkeypatch):
    """Small shards, and the kinds of those that this process builds itself."""
    for module, name, size in (
        (chain, "SHARD_BYTES", 2**12),
        (load, "FILE_BYTES_PER_SHARD", 2**12),
        (load, "MEMORY_BYTES", 0),
    ):
        monkeypatch.setattr(module, name, size)
    kinds, write = set(), stage_run.StageRun._write_here
    monkeypatch.setattr(stage_run.StageRun, "_write_here", lambda *args: kinds.add(args[1].parent.name) or write(*args))
    return kinds


@pytest.mark.parametrize(
    ("kind", "file", "settings"),
    [
        ("sft", "chat.jsonl", {"packing": True, "shuffle_dataset": True, "assistant_only_loss": True}),
        ("sft", "chat.jsonl", {}),
        ("dpo", "preferences.jsonl", {}),
        ("kto", "kto.jsonl", {}),
        ("reward", "preferences.jsonl", {}),
        ("grpo", "chat.jsonl", {}),
        ("draft", "chat.jsonl", {}),
    ],
)
def test_workers_make_the_rows_and_the_report_of_threads(smollm, tmp_path, built_here, kind, file, settings):
    def prepared(executor):
        cache = str(tmp_path / executor)
        result = prepare_dataset(
            [EXAMPLES / file] * 3, smollm, kind, executor=executor, prepare_cache_dir=cache, **settings
        )
        return result.dataset.with_format(None).to_list(), result.report.to_dict() | {"seconds": 0}

    in_workers = prepared("processes")
    assert built_here.isdisjoint({"loaded", "tokens"})
    assert psutil.Process().children() == []
    assert in_workers == prepared("threads")
    assert {"loaded", "tokens"} <= built_here


@pytest.mark.parametrize("line", ["broken", '{"text": null}'])
def test_a_bad_row_in_a_worker_is_named_by_file_and_line(small, tmp_path, built_here, line):
    rows = [json.dumps({"text": f"row {number} " * 900}) for number in range(300)]
    (file := tmp_path / "a.jsonl").write_text("\n".join([*rows[:250], line, *rows[250:]]))
    with pytest.raises(DataError, match=f"{file} line 251"):
        prepare_dataset(str(file), small, executor="processes")
    assert psutil.Process().children() == []


def test_workers_are_other_processes_and_no_more_than_the_cores():
    pids = set(builders("processes", pid_table, count=6))
    assert os.getpid() not in pids and len(pids) <= workers.worker_count()


def test_the_work_of_a_killed_worker_goes_on_in_threads():
    with pytest.warns(UserWarning, match="goes on in threads.*status -9"):
        assert builders("processes", partial(dies_in_a_worker, os.getpid())) == [os.getpid()] * 4


def test_work_that_cannot_be_pickled_goes_on_in_threads():
    with pytest.warns(UserWarning, match="goes on in threads.*cannot be sent"):
        assert builders("processes", lambda *_: pid_table()) == [os.getpid()] * 4


def test_a_tokenizer_whose_class_was_patched_here_is_kept_from_workers(small, monkeypatch):
    encode = type(small)._encode_plus
    monkeypatch.setattr(
        type(small), "_encode_plus", lambda self, text, **options: encode(self, text.upper(), **options)
    )
    with pytest.warns(UserWarning, match="goes on in threads.*its own encoding code"):
        prepared = prepare_dataset(Dataset.from_dict({"text": ["hello"]}), small, executor="processes")
    assert small.decode(prepared.dataset[0]["input_ids"]).startswith("HELLO")


def test_what_python_prints_as_it_starts_does_not_disturb_a_worker(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('customized', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert builders("processes", pid_table, count=1) != [os.getpid()]


def test_a_mapped_table_reaches_a_worker_without_its_bytes(tmp_path):
    table = pa.table({"text": [[{"a": "x" * 1000}]] * 1000})
    with pa.ipc.new_stream(str(tmp_path / "rows"), table.schema) as writer:
        writer.write_table(table)
    backdate(tmp_path / "rows")
    sizes = []
    for part in (pa.ipc.open_stream(mapped(tmp_path / "rows")).read_all().slice(990), table.slice(990)):
        workers._Pickler(file := workers.io.BytesIO(), None).dump(part)
        assert workers.pickle.loads(file.getvalue()) == table.slice(990)
        sizes.append(len(file.getvalue()))
    assert sizes[0] < (2000 if sys.platform == "linux" else 20_000) and 10_000 < sizes[1] < 20_000


@pytest.fixture
def started(monkeypatch):
    """For each start of workers, how many were asked for. None is started, so the threads do all the work."""
    counts = []
    monkeypatch.setattr(workers.WORKERS, "start", lambda count, warm_up: counts.append(count))
    return counts


def with_cores(monkeypatch, cores):
    for module in (executor, stage_run):
        monkeypatch.setattr(module, "worker_count", lambda: cores)


@pytest.mark.parametrize(
    ("cpu_per_second", "start_seconds", "shards", "moves"),
    [(1, 2, 60, True), (7.5, 2, 60, False), (1, 2, 6, False), (1, 100, 60, False), (1, None, 60, False)],
)
def test_by_default_workers_start_only_where_they_would_finish_sooner(
    monkeypatch, started, cpu_per_second, start_seconds, shards, moves
):
    """Each shard takes the threads half a second by this clock, and there are eight cores."""
    built = []
    with_cores(monkeypatch, 8)
    clock = {"perf_counter": lambda: len(built) / 2, "process_time": lambda: len(built) / 2 * cpu_per_second}
    monkeypatch.setattr(stage_run, "time", type("Clock", (), clock))
    stage = Stage("rows", {}, start_seconds=start_seconds)
    builders("auto", lambda *_: built.append(1) or pid_table(), shards, stage, threads=1)
    assert len(built) == shards and started[:1] == [8] * moves


def test_with_many_threads_the_choice_is_made_after_four_shards(monkeypatch, started):
    with_cores(monkeypatch, 64)
    clocks = {"perf_counter": count().__next__, "process_time": count().__next__}
    monkeypatch.setattr(stage_run, "time", type("Clock", (), clocks))
    builders("auto", pid_table, 40, threads=16)
    assert started[0] >= 35


def test_this_process_builds_while_a_worker_starts_and_then_shares_the_shards_with_it(tmp_path):
    stage = Stage("rows", {}, start_seconds=0, holds_the_gil=True)
    with workers.WORKERS.kept():
        workers.WORKERS.start(1, partial(waits_for, tmp_path / "go"))
        deadline, pids = time.monotonic() + 60, builders("auto", pid_table, 1, stage)
        (tmp_path / "go").touch()
        while not workers.WORKERS.ready and time.monotonic() < deadline:
            time.sleep(0.01)
        later = builders("auto", slow_pid_table, 12, replace(stage, kind="later"))
    assert pids == [os.getpid()] and len(set(later)) == 2 and os.getpid() in later
    assert psutil.Process().children() == []


@pytest.mark.parametrize(("has_tools", "is_cached", "starts"), [(True, False, True), (True, True, False), (False,) * 3])
def test_workers_start_ahead_only_for_tool_calls_that_are_not_cached(
    smollm, tmp_path, monkeypatch, started, has_tools, is_cached, starts
):
    monkeypatch.setattr(chain, "WORTH_A_WORKER", 0)
    row = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    data = Dataset.from_list([row | {"tools": "[]"} if has_tools else row])
    if is_cached:
        prepare_dataset(data, smollm)
        started.clear()
    prepare_dataset(data, smollm)
    assert bool(started) == starts


def test_workers_of_an_earlier_stage_do_not_take_work_from_the_threads():
    with workers.WORKERS.kept():
        assert builders("processes", pid_table, 1) != [os.getpid()]
        assert builders("auto", pid_table, 12, Stage("later", {}, start_seconds=100)) == [os.getpid()] * 12


def test_a_worker_follows_a_rows_own_template_kwargs(smollm):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    data = Dataset.from_list([{"messages": chat, "chat_template_kwargs": {"continue_final_message": True}}])
    [row] = prepare_dataset(data, smollm, executor="processes").dataset
    assert smollm.decode(row["input_ids"]).endswith("assistant\na")


def test_a_worker_prepares_chats_without_importing_transformers_or_datasets(smollm, monkeypatch):
    imported, write = [], stage_run.StageRun._write_in_a_worker

    def watched(*args):
        facts = write(*args)
        imported.append(workers.WORKERS.call(heavy_imports, int))
        return facts

    monkeypatch.setattr(stage_run.StageRun, "_write_in_a_worker", watched)
    prepare_dataset(EXAMPLES / "chat.jsonl", smollm, executor="processes", assistant_only_loss=True)
    assert imported and not any(imported)


UNGUARDED = """
from functools import partial
from tests.engine.builds import builders, hangs
print("once", flush=True)
builders("processes", partial(hangs, {file!r}), count=1)
"""


def test_a_script_without_a_guard_runs_once_and_ctrl_c_leaves_no_worker(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED.format(file=str(pid := tmp_path / "pid")))
    command, environment = [sys.executable, tmp_path / "script.py"], os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as script:
        deadline = time.monotonic() + 60
        while not (pid.exists() and pid.read_text()) and time.monotonic() < deadline and script.poll() is None:
            time.sleep(0.05)
        script.send_signal(signal.SIGINT)
        output, errors = script.communicate(timeout=30)
    assert (output, errors.count("KeyboardInterrupt")) == ("once\n", 1)
    assert not psutil.pid_exists(int(pid.read_text()))


def test_a_worker_ends_when_its_parent_is_gone():
    worker = workers._Worker(0)
    worker._process.stdin.close()
    assert worker._process.wait(30) == 0
    worker.stop()


GIB = 2**30
VERSION_2 = {"membership": "0::/pod/own", "pod/cpu.max": "250000 100000", "pod/own/cpu.max": "max 100000"}
VERSION_1 = {
    "membership": "3:cpu,cpuacct:/own\n2:memory:/own",
    **{"cpu,cpuacct/cpu.cfs_quota_us": "1200000", "cpu,cpuacct/own/cpu.cfs_quota_us": "-1"},
    **dict.fromkeys(("cpu,cpuacct/cpu.cfs_period_us", "cpu,cpuacct/own/cpu.cfs_period_us"), "100000"),
}


@pytest.mark.parametrize(
    ("files", "ranks", "expected"),
    [
        ({}, 1, 200),
        ({"membership": "0::/", "cpu.max": "max 100000", "memory.max": "max", "memory.stat": "anon 1"}, 8, 25),
        (VERSION_2, 1, 3),
        ({"membership": "0::/", "memory.max": str(10 * GIB), "memory.stat": f"anon {GIB}\nfile {9 * GIB}"}, 2, 3),
        ({"membership": "0::/", "memory.max": str(GIB), "memory.stat": f"anon {GIB}"}, 1, 1),
        (VERSION_1, 1, 12),
        (VERSION_1 | {"memory/memory.limit_in_bytes": str(8 * GIB), "memory/memory.stat": f"total_rss {GIB}"}, 1, 4),
    ],
)
def test_the_number_of_workers_respects_the_limits_of_control_groups(tmp_path, monkeypatch, files, ranks, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(workers, "WORKER_BYTES", 3 * GIB // 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(200), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: type("Memory", (), {"available": 2**40}))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert workers.worker_count() == expected
