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
from arrowfeed.engine import chain
from arrowfeed.engine.store import Store, open_store
from arrowfeed.planning import stored
from tests.engine.jobs import SHARD_BYTES, prepared, texts

KEY = "a" * 32
NAME = f"rows/{KEY}"
HALVES = [pa.table({"row": [0, 1]}), pa.table({"row": [2, 3]})]


def scratch_folders():
    return list(open_store().location.glob("v1/rows/*.partial"))


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_two_builders_without_locks_both_get_every_row(code, monkeypatch):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    def build(facts):
        yield HALVES[0]
        midway.wait()
        yield HALVES[1]

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(Store, "patience_seconds", 0.1)  # Early releases of filelock take these errors for a holder.
    scratches = []
    midway = threading.Barrier(2, lambda: scratches.extend(scratch_folders()), timeout=20)
    with ThreadPoolExecutor(2) as pool:
        entries = list(pool.map(lambda _: open_store().get(NAME, build), range(2)))
    assert [entry.read()["row"].to_pylist() for entry in entries] == [[0, 1, 2, 3]] * 2
    assert [scratch.exists() for scratch in scratches] == [False, False]


def test_a_file_that_lost_rows_is_not_committed():
    def build(facts):
        yield from HALVES
        (file := scratch_folders()[0] / "rows.arrow").unlink()
        with pa.ipc.new_stream(str(file), HALVES[0].schema) as writer:
            writer.write_table(HALVES[0])

    with pytest.raises(OSError, match="holds 2 rows, but 4 were written"):
        open_store().get(NAME, build)
    assert open_store().find(NAME) is None


def test_a_locks_holder_clears_only_the_scratch_of_its_dead_predecessors(cache_dir):
    host = socket.gethostname()
    dead = [f"{KEY}.{host}.partial", f"{KEY}.{host}.{'1' * 32}.partial"]
    alive = [f"{KEY}.{'2' * 32}.partial", f"{KEY}.other-{host}.{'3' * 32}.partial", f"{'b' * 32}.{host}.partial"]
    for name in dead + alive:
        (cache_dir / "v1/rows" / name).mkdir(parents=True)
    open_store().get(NAME, lambda facts: HALVES)
    assert {path.name for path in scratch_folders()} == set(alive)


def test_pruning_during_a_run_is_named_as_the_cause(small, cache_dir, monkeypatch):
    def pruning_first(*args):
        main(["cache", "prune", "--all"])
        return open_dataset(*args)

    open_dataset = stored.open_dataset
    monkeypatch.setattr(chain, "SHARD_BYTES", SHARD_BYTES)
    monkeypatch.setattr(stored, "open_dataset", pruning_first)
    with pytest.raises(FileNotFoundError, match=rf"{cache_dir}/v1/sft/\w+ was removed .* cache prune.* Run again"):
        prepared(texts(2000), small)


def test_deleting_the_cache_during_a_build_is_named_as_the_cause(cache_dir):
    def build(facts):
        yield from HALVES
        shutil.rmtree(cache_dir)

    with pytest.raises(FileNotFoundError, match="was removed from the cache"):
        open_store().get(NAME, build)
