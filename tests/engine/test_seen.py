"""A warm start reads no byte of an unchanged file, and notices every change."""

import json
import os
import sys

import pytest
from datasets import load_from_disk

from arrowfeed import load_data
from arrowfeed.cli.main import main
from arrowfeed.core import mapped
from arrowfeed.engine import chain, entry, load, seen
from arrowfeed.io import raw
from tests.engine.jobs import SHARD_BYTES, prepared, texts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's memory maps")


@pytest.fixture
def reads(monkeypatch):
    """What is read or hashed."""
    found = set()
    for module, name, size in (
        (chain, "SHARD_BYTES", SHARD_BYTES),
        (load, "MEMORY_BYTES", 0),
        (seen, "WORTH_BYTES", 0),
    ):
        monkeypatch.setattr(module, name, size)
    for module, name, label in ((raw, "open_bytes", "file"), (seen, "table_key", "rows"), (entry, "xxh3_128", "shard")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real, label=label: found.add(label) or real(*args))
    return found


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(row | {"id": 1}) + "\n" for row in texts(1500)))
    mapped.backdate(path)
    return path


def rows_of(dataset, tokenizer):
    return prepared(dataset, tokenizer, columns=["text"])[0].to_dict()


@pytest.mark.parametrize("view", [lambda rows: rows, lambda rows: rows.shuffle(0, keep_in_memory=True)])
def test_a_warm_start_reads_nothing_unless_a_full_check_is_asked_for(small, file, reads, monkeypatch, view):
    cold = rows_of(view(load_data(file)), small)
    reads.clear()
    assert rows_of(view(load_data(file)), small) == cold
    assert reads == set()
    monkeypatch.setenv("ARROWFEED_FULL_CHECK", "1")
    assert rows_of(view(load_data(file)), small) == cold
    assert reads == {"file", "rows", "shard"}


def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(small, file, reads):
    rows_of(load_data(file), small)
    before, text = file.stat(), file.read_text()
    with file.open("r+") as opened:
        opened.write(text[:10] + "###")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rows_of(load_data(file), small)["text"][0].startswith("###")


def test_other_views_of_a_mapped_file_are_not_taken_for_it(small, tmp_path, reads):
    texts(1500).save_to_disk(tmp_path / "saved")
    mapped.backdate(next((tmp_path / "saved").glob("*.arrow")))
    dataset = load_from_disk(tmp_path / "saved")
    views = [dataset.select(rows, keep_in_memory=True) for rows in (range(700), range(1, 701), range(0, 1400, 2))]
    for view in views:
        assert rows_of(view, small)["text"] == view["text"][:]
    reads.clear()
    rows_of(load_from_disk(tmp_path / "saved").select(range(700)), small)
    assert reads == set()


def test_rows_that_stay_mapped_from_a_replaced_file_are_not_taken_for_the_new_one(small, tmp_path, reads):
    for name, letter in (("old", "a"), ("new", "b")):
        texts(500).map(lambda _, letter=letter: {"text": letter * 50}).save_to_disk(tmp_path / name)
    old, (path, other) = (
        load_from_disk(tmp_path / "old"),
        (next((tmp_path / own).glob("*.arrow")) for own in ("old", "new")),
    )
    mapped.backdate(other.replace(path))
    assert rows_of(old, small)["input_ids"] != rows_of(load_from_disk(tmp_path / "old"), small)["input_ids"]


def test_a_file_that_could_change_again_within_its_clocks_tick_has_no_stamp(file, monkeypatch):
    for modified, age, is_trusted in ((10**18 + 1, 1e6, False), (10**18 + 1, 1e9, True), (10**18, 1e9, False)):
        os.utime(file, ns=(modified, modified))
        monkeypatch.setattr(mapped.time, "time_ns", lambda now=modified + int(age): now)
        assert (mapped.stamp_of(file) is not None) == is_trusted


def test_shards_are_read_again_after_a_boot_or_a_write(small, file, reads, cache_dir, monkeypatch):
    cold = rows_of(load_data(file), small)
    reads.clear()
    monkeypatch.setattr(entry.psutil, "boot_time", lambda: 1.0)
    assert (rows_of(load_data(file), small), reads) == (cold, {"shard"})
    with next(cache_dir.glob("v1/sft/*/rows.arrow")).open("r+b") as shard:
        shard.seek(-100, os.SEEK_END)
        shard.write(b"damage")
    with pytest.warns(UserWarning, match="was damaged"):
        assert rows_of(load_data(file), small) == cold


def test_damaged_records_cost_only_the_reading_and_pruning_removes_them(small, file, reads, cache_dir):
    cold = rows_of(load_data(file), small)
    for number, record in enumerate(records := list(cache_dir.glob("v1/seen/*"))):
        record.write_text(["", '["other", "0"]', "1", record.read_text()[:9]][number % 4])
    assert len(records) > 4
    assert rows_of(load_data(file), small) == cold
    main(["cache", "prune", "--all"])
    assert list(cache_dir.glob("v1/seen/*")) == []


def test_another_name_for_a_file_may_have_another_format(tmp_path, monkeypatch, reads):
    monkeypatch.setattr("arrowfeed.io.reader.PART_BYTES", 100)
    (tmp_path / "a.csv").write_text("text\n" + "a line\n" * 200)
    (tmp_path / "a.txt").symlink_to("a.csv")
    mapped.backdate(tmp_path / "a.csv")
    assert [len(load_data(tmp_path / name)) for name in ("a.csv", "a.txt")] == [200, 201]
