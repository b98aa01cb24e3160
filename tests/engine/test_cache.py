import errno
import fcntl
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from arrowfeed.cli.main import main
from arrowfeed.engine import pipeline
from arrowfeed.engine.spill import Spill
from arrowfeed.engine.store import Cache
from tests.engine.jobs import SHARD_BYTES, prepared, texts

KEY = "a" * 32
HALVES = [pa.table({"row": [0, 1]}), pa.table({"row": [2, 3]})]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.parametrize("store", [Cache, Spill])
def test_two_builders_without_locks_both_get_every_row(store, code, monkeypatch):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    def build(facts):
        yield HALVES[0]
        midway.wait()
        yield HALVES[1]

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(store, "patience_seconds", 0.1)  # Early releases of filelock take these errors for a holder.
    scratches = []
    midway = threading.Barrier(2, lambda: scratches.extend(store("rows").folder.glob("*.partial")), timeout=20)
    with ThreadPoolExecutor(2) as pool:
        entries = list(pool.map(lambda _: store("rows").get(KEY, build), range(2)))
    assert [entry.read()["row"].to_pylist() for entry in entries] == [[0, 1, 2, 3]] * 2
    assert [scratch.exists() for scratch in scratches] == [False, False]


def test_a_file_that_lost_rows_is_not_committed():
    cache = Cache("rows")

    def build(facts):
        yield from HALVES
        [file] = cache.folder.glob("*.partial/rows.arrow")
        file.unlink()
        with pa.ipc.new_stream(str(file), HALVES[0].schema) as writer:
            writer.write_table(HALVES[0])

    with pytest.raises(OSError, match="holds 2 rows, but 4 were written"):
        cache.get(KEY, build)
    assert cache.find(KEY) is None


def test_a_locks_holder_clears_only_the_scratch_of_its_dead_predecessors():
    cache, host = Cache("rows"), socket.gethostname()
    dead = [f"{KEY}.{host}.partial", f"{KEY}.{host}.{'1' * 32}.partial"]
    alive = [f"{KEY}.{'2' * 32}.partial", f"{KEY}.other-{host}.{'3' * 32}.partial", f"{'b' * 32}.{host}.partial"]
    for name in dead + alive:
        (cache.folder / name).mkdir(parents=True)
    cache.get(KEY, lambda facts: HALVES)
    assert {path.name for path in cache.folder.glob("*.partial")} == set(alive)


def test_pruning_during_a_run_is_named_as_the_cause(small, cache_dir, monkeypatch):
    def pruning_first(*args):
        main(["cache", "prune", "--all"])
        return open_dataset(*args)

    open_dataset = pipeline.open_dataset
    monkeypatch.setattr(pipeline, "SHARD_BYTES", SHARD_BYTES)
    monkeypatch.setattr(pipeline, "open_dataset", pruning_first)
    with pytest.raises(FileNotFoundError, match=rf"{cache_dir}/v1/sft/\w+ was removed .* cache prune.* Run again"):
        prepared(texts(2000), small)


def test_deleting_the_cache_during_a_build_is_named_as_the_cause(cache_dir):
    def build(facts):
        yield from HALVES
        shutil.rmtree(cache_dir)

    with pytest.raises(FileNotFoundError, match="was removed from the cache"):
        Cache("rows").get(KEY, build)
