"""Whatever happens to the cache, the result is the right data or a clear error, and finished shards are kept."""

import errno
import json
import os
import pickle
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from datasets import Dataset

import arrowfeed
from arrowfeed.engine.formatting import FormattedRows
from arrowfeed.engine.store import Store, open_store
from arrowfeed.tasks.sft_labels import Loss
from tests.engine.jobs import SHARD_BYTES, prepared, texts
from tests.support import run_python, small_tokenizer

CHILD = """
import os, signal, sys
from pathlib import Path
from arrowfeed.engine import chain
from arrowfeed.engine import entry, store
from tests.engine.jobs import SHARD_BYTES, prepared, texts
from tests.support import small_tokenizer

chain.SHARD_BYTES = SHARD_BYTES
tokenizer, data = small_tokenizer(), texts()
STEPS = {"writing": (entry, "_write_rows"), "summing": (entry, "_checksum"), "renaming": (store, "commit_entry")}
for moment, (owner, name) in STEPS.items():
    if os.fork() == 0:  # Only to spare each victim the imports.
        original, calls = getattr(owner, name), []
        def fatal(*args):
            calls.extend([args] * (args[0].parent.name == "sft" or args[0].parent.parent.name == "sft"))
            if len(calls) == 3:
                if moment == "writing":
                    args[0].write_bytes(b"half a shard")
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args)
        setattr(owner, name, fatal)
        prepared(data, tokenizer, cache=Path(sys.argv[1], moment), threads=1)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("arrowfeed.engine.chain.SHARD_BYTES", SHARD_BYTES)
    monkeypatch.setattr("arrowfeed.engine.chain.PACKED_ROWS", 1)


@pytest.fixture(scope="module")
def right(small):
    return small([text + small.eos_token for text in texts()["text"]])["input_ids"]


def ids(dataset):
    return dataset.data["input_ids"].to_pylist()


def shards_in(folder):
    return sorted(file.parent for file in folder.glob("v1/sft/*/entry.json"))


def test_a_second_run_maps_the_shards_of_the_first(small, right):
    (cold, first), (warm, second) = prepared(texts(), small), prepared(texts(), small)
    assert ids(cold) == ids(warm) == right
    assert (first.shards_built, second.shards_built) == (first.shards, 0)
    assert first.shards > 3
    assert second.to_dict() | {"seconds": 0, "shards_built": 0} == first.to_dict() | {"seconds": 0, "shards_built": 0}
    assert len(pickle.dumps(warm)) < 20_000  # Workers get paths, not rows.


def test_after_a_kill_at_any_step_only_the_missing_shards_are_built(small, right, tmp_path):
    assert run_python("-c", CHILD, tmp_path).stdout.split() == [str(-signal.SIGKILL)] * 3
    for moment in ("writing", "summing", "renaming"):
        assert list(tmp_path.glob(f"{moment}/v1/sft/*.partial"))
        dataset, report = prepared(texts(), small, cache=tmp_path / moment)
        assert (ids(dataset), report.shards_built) == (right, report.shards - 2)
        assert not list(tmp_path.glob(f"{moment}/v1/sft/*.partial"))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def rewrite_record(folder, **changes):
    (folder / "entry.json").write_text(json.dumps(json.loads((folder / "entry.json").read_text()) | changes))


def swap_in(folder, other):
    for name in ("rows.arrow", "entry.json"):
        (folder / name).write_bytes((other / name).read_bytes())


DAMAGE = {
    "truncated": lambda folder, other: os.truncate(folder / "rows.arrow", 1000),
    "altered": lambda folder, other: flip_a_bit(folder / "rows.arrow"),
    "rows missing": lambda folder, other: (folder / "rows.arrow").unlink(),
    "record empty": lambda folder, other: (folder / "entry.json").write_text(""),
    "counts altered": lambda folder, other: rewrite_record(folder, facts={"counts": {}, "faults": []}),
    "another format": lambda folder, other: rewrite_record(folder, format=2),
    "another shard": swap_in,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_rebuilt_alone(small, right, cache_dir, damage):
    prepared(texts(), small)
    DAMAGE[damage](*shards_in(cache_dir)[:2])
    with pytest.warns(UserWarning, match="was damaged"):
        dataset, report = prepared(texts(), small)
    assert (ids(dataset), report.shards_built) == (right, 1)


def test_a_full_disk_is_explained_and_finished_shards_are_kept(small, right, cache_dir):
    prepared(texts(2000), small)
    finished, limits = shards_in(cache_dir), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, limits[1]))  # Writes now really fail.
    try:
        with pytest.raises(OSError, match=r"out of space.*finished shards are kept") as raised:
            prepared(texts(), small)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, shards_in(cache_dir)) == (errno.EFBIG, finished)
    assert not list(cache_dir.glob("v1/sft/*.partial"))
    dataset, report = prepared(texts(), small)
    assert ids(dataset) == right
    assert report.shards_built < report.shards


READ_ONLY = """
import os, sys, tempfile
from pathlib import Path
from arrowfeed.engine import chain
from tests.engine.jobs import SHARD_BYTES, prepared, texts
from tests.support import small_tokenizer

chain.SHARD_BYTES = SHARD_BYTES
tokenizer, data, user = small_tokenizer(), texts(), os.geteuid()
with tempfile.TemporaryDirectory() as folder:
    prepared(texts(2000), tokenizer, cache=folder)
    before = sorted([Path(folder), *Path(folder).rglob("*")])
    for path in before:
        path.chmod(0o555)
    os.seteuid(user or 65534)  # Permissions do not bind root.
    dataset, report = prepared(data, tokenizer, cache=folder)
    os.seteuid(user)
    assert sorted([Path(folder), *Path(folder).rglob("*")]) == before
    assert 0 < report.shards_built < report.shards
    print(dataset.data["input_ids"].to_pylist())
"""


def test_a_read_only_cache_is_read_and_the_rest_goes_elsewhere(right):
    result = run_python("-c", READ_ONLY)
    assert json.loads(result.stdout) == right
    assert "is read-only" in result.stderr


def test_two_jobs_on_one_cache_build_each_shard_once(small, right):
    with ThreadPoolExecutor(2) as pool:
        (first, one), (second, other) = pool.map(lambda _: prepared(texts(), small), range(2))
    assert ids(first) == ids(second) == right
    assert one.shards_built + other.shards_built == one.shards


def test_a_lock_whose_holder_is_stuck_only_delays(small, right, cache_dir, tmp_path, monkeypatch):
    prepared(texts(), small, cache=tmp_path / "other")
    monkeypatch.setattr(Store, "patience_seconds", 0.1)
    (cache_dir / "v1/sft").mkdir(parents=True)
    stuck, dead = (folder.name for folder in shards_in(tmp_path / "other")[:2])
    (cache_dir / f"v1/sft/{dead}.lock").write_text("left by a killed run")
    with open_store().lock(f"sft/{stuck}"):
        assert ids(prepared(texts(), small)[0]) == right


def with_token(text):
    tokenizer = small_tokenizer()
    tokenizer.add_tokens([text])
    return tokenizer


def changed(**attributes):
    tokenizer = small_tokenizer()
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    return tokenizer


CHAT = [{"messages": [{"role": "user", "content": "the model"}, {"role": "assistant", "content": "learns"}]}]
CHANGES = {
    "token added": lambda: {"tokenizer": with_token("the model")},
    "template": lambda: {"tokenizer": changed(chat_template="{{ messages[0].content }}{{ messages[1].content }}")},
    "special tokens split": lambda: {"tokenizer": changed(split_special_tokens=True)},
    "one character": lambda: {"data": Dataset.from_list(json.loads(json.dumps(CHAT).replace("learns", "learnt")))},
    "max_length": lambda: {"max_length": 5},
    "loss": lambda: {"loss": Loss(assistant_only=True)},
    "packing": lambda: {"max_length": 512, "packing": "bfd"},
}


@pytest.mark.filterwarnings("ignore:max_length=")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_never_gets_a_stale_hit(small, tmp_path, change):
    usual = {"data": Dataset.from_list(CHAT), "tokenizer": small}
    before = prepared(**usual)[0].to_list()
    after = prepared(**usual | CHANGES[change]())[0].to_list()
    assert after != before
    assert after == prepared(**usual | CHANGES[change](), cache=tmp_path / "empty")[0].to_list()


def test_a_formatting_function_is_keyed_by_what_it_returns(small):
    style = {"prefix": "A"}
    rows = partial(FormattedRows, function=lambda row: style["prefix"] + row["text"])
    for style["prefix"] in "AB":
        assert small.decode(prepared(texts(3), small, rows=rows)[0][0]["input_ids"]).startswith(style["prefix"])


def test_a_file_rewritten_with_the_same_size_and_date_is_read_again(small, tmp_path):
    file = tmp_path / "data.jsonl"
    for word in ("one", "two"):
        file.write_text(json.dumps({"text": word}))
        os.utime(file, (0, 0))
        assert small.decode(prepared(arrowfeed.load_data(file), small)[0][0]["input_ids"]).startswith(word)


@pytest.mark.parametrize("packing", [None, "bfd"])
def test_the_result_does_not_depend_on_threads_or_on_arrow_chunks(small, tmp_path, packing):
    settings = {"max_length": 128, "packing": packing}
    one, _ = prepared(texts(), small, threads=1, **settings)
    many, _ = prepared(texts(), small, threads=4, cache=tmp_path / "other", **settings)
    rechunked, report = prepared(texts().map(lambda row: row, writer_batch_size=77), small, **settings)
    assert one.to_list() == many.to_list() == rechunked.to_list()
    assert report.shards_built == 0
