"""A row's origin leads back to that row in its file, and says whether the file has changed."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, concatenate_datasets

from arrowfeed import DataError, load_data
from arrowfeed.engine import load
from arrowfeed.io import raw, reader
from arrowfeed.io.origins import locate_row
from arrowfeed.io.provenance import Origin, has_changed, name_origins, origins_in, origins_of_rows, read_rows

ROWS = [{"text": f"row number {number}"} for number in range(60)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), ["text", "note"])
    writer.writeheader()
    writer.writerows(row | {"note": "two\nlines"} for row in rows)
    return text.getvalue().encode()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=7)
    return file.getvalue()


def as_arrow(rows):
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 7)
    return file.getvalue()


# Each file's bytes, its unit, the place of its first row, and how far apart its rows are.
FILES = {
    "plain.jsonl": (LINES.encode(), "line", 1, 1),
    "blank lines.jsonl": (LINES.replace("\n", "\r\n\r\n").encode(), "line", 1, 2),
    "wide.jsonl": (LINES.encode("utf-16"), "line", 1, 1),
    "a.jsonl.gz": (gzip.compress(LINES.encode()), "line", 1, 1),
    "a.jsonl.xz": (lzma.compress(LINES.encode()), "line", 1, 1),
    "a.jsonl.bz2": (bz2.compress(LINES.encode()), "line", 1, 1),
    "indented.json": (json.dumps(ROWS, indent=2).encode(), "line", 2, 3),
    "one line.json": (json.dumps(ROWS).encode() + b"\n", "row", 0, 1),
    "returns.json": (json.dumps(ROWS, indent=2).replace("\n", "\r").encode(), "row", 0, 1),
    "under a key.json": (json.dumps({"data": ROWS}).encode(), "row", 0, 1),
    "a.csv": (as_csv(ROWS), "line", 2, 2),
    "a.parquet": (as_parquet(ROWS), "row", 0, 1),
    "a.arrow": (as_arrow(ROWS), "row", 0, 1),
    "mixed endings.txt": (
        "".join(row["text"] + ("\n", "\r", "\r\n")[at % 3] for at, row in enumerate(ROWS)).encode(),
        *("line", 1, 1),
    ),
}


@pytest.fixture
def in_parts(monkeypatch):
    """Makes every file a large one."""
    monkeypatch.setattr(reader, "PART_BYTES", 100)
    monkeypatch.setattr(raw, "BLOCK_BYTES", 64)
    monkeypatch.setattr(load, "FILE_BYTES_PER_SHARD", 300)
    monkeypatch.setattr(load, "MEMORY_BYTES", 0)


def places(dataset):
    origins, found = origins_of_rows(dataset, "data")
    own, by_number = found.take(np.arange(len(dataset))), {origin.number: origin for origin in origins}
    return [(by_number[number], line) for number, line in zip(own.numbers.tolist(), own.lines.tolist(), strict=True)]


def texts_at(found):
    return [read_rows(origin, [line])[0]["text"] for origin, line in found]


@pytest.mark.parametrize("is_large", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_places_that_lead_back_to_the_rows(name, is_large, tmp_path, request):
    if is_large:
        request.getfixturevalue("in_parts")
    content, unit, first, step = FILES[name]
    (file := tmp_path / name).write_bytes(content)
    found = places(load_data(file))
    [origin] = {origin for origin, _ in found}
    assert (origin.file, origin.unit, has_changed(origin)) == (str(file), unit, False)
    assert [line for _, line in found] == [first + step * row for row in range(60)]
    assert [row["text"] for row in read_rows(origin, [line for _, line in found])] == [row["text"] for row in ROWS]
    assert texts_at(found[7:14:3]) == [row["text"] for row in ROWS[7:14:3]]
    last, beyond, again = read_rows(origin, [found[-1][1], 10**6, found[-1][1]])
    assert (last["text"], beyond, again) == (ROWS[-1]["text"], None, last)


def test_places_outlast_selecting_joining_and_another_directory(tmp_path, monkeypatch, in_parts):
    (tmp_path / "run").mkdir()
    for number in range(3):
        (tmp_path / f"{number}.jsonl").write_text(LINES.replace("row", f"file {number}"))
    monkeypatch.chdir(tmp_path / "run")
    both = concatenate_datasets([load_data("../[01].jsonl").select(range(5, 100)), load_data("../2.jsonl")])
    chosen = both.shuffle(seed=0).filter(lambda row: row["text"].endswith(("1", "7")))
    monkeypatch.chdir("/")
    (tmp_path / "run").rmdir()
    assert texts_at(places(chosen)) == list(chosen["text"]) and len(chosen) == 31


def test_a_file_at_a_url_is_read_again_from_there(in_parts, tmp_path):
    with fsspec.open(url := f"memory://{tmp_path.name}/a.jsonl", "w") as file:
        file.write(LINES)
    found = places(load_data(url))
    assert texts_at(found[40:42]) == ["row number 40", "row number 41"]
    assert (found[0][0].file, has_changed(found[0][0])) == (url, False)


def test_rows_that_datasets_has_loaded_lead_to_its_own_files(tmp_path):
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=3)
    dataset = Dataset.load_from_disk(tmp_path / "saved").select(range(25, 55)).select(range(2, 28)).shuffle(seed=0)
    assert texts_at(found := places(dataset)) == list(dataset["text"])
    assert {has_changed(origin) for origin, _ in found} == {False}
    assert locate_row(dataset, 3) == "row 3"


def test_rows_from_no_file_are_numbered_as_they_were_given():
    assert places(Dataset.from_list(ROWS[:3]).shuffle(seed=0)) == [(Origin("data", "", "row"), row) for row in range(3)]


@pytest.mark.parametrize("name", ["plain.jsonl", "a.jsonl.gz"])
def test_any_change_of_the_content_is_noticed_and_a_new_date_is_not(name, tmp_path, in_parts):
    def write(text):
        (tmp_path / name).write_bytes(gzip.compress(text.encode(), 0, mtime=0) if "gz" in name else text.encode())

    (tmp_path / "first.jsonl").write_text(LINES[: LINES.index("\n", 150) + 1])  # It moves the ends of the shards.
    write(LINES)
    origin, _ = places(load_data([tmp_path / "first.jsonl", tmp_path / name]))[-1]
    os.utime(tmp_path / name, (0, 0))
    assert has_changed(origin) is False
    for changed in (LINES.replace("r 0", "r x"), LINES.replace("r 33", "r xx"), LINES.replace("59", "xx"), LINES * 2):
        write(changed)
        assert has_changed(origin) is True
    assert places(load_data(tmp_path / name))[0][0].number == origin.number
    (tmp_path / name).unlink()
    assert has_changed(origin) is None
    with pytest.raises(OSError, match=name):
        read_rows(origin, [1])


def test_a_version_that_was_stored_keeps_its_meaning(tmp_path):
    (file := tmp_path / "a.jsonl").write_text(LINES * 2000)
    origin = Origin("data", str(file), "line", "3100000/3/aeaed1489bde211bfa0fe726c209bdeb")
    assert has_changed(origin) is False
    assert Origin("data", "/a.jsonl", "line").number == 1205123791


def test_a_place_that_is_damaged_or_shared_gives_no_row(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"text": "a"}\nbroken\n{"text": "c"}\n')
    assert read_rows(Origin("data", str(file), "line"), [1, 2, 3]) == [{"text": "a"}, None, {"text": "c"}]
    assert read_rows(Origin("data", str(file), "row"), [1]) == [None]
    (file := tmp_path / "a.json").write_text('[\n{"text": "a"}, {"text": "b"},\n{"text": "c"}]')
    assert read_rows(Origin("data", str(file), "line"), [2, 3]) == [None, {"text": "c"}]


def test_a_bad_row_of_a_document_on_one_line_is_named_by_its_number(tmp_path):
    (file := tmp_path / "a.json").write_text('[{"text": "a"}, 5, {"text": "c"}]')
    with pytest.raises(DataError, match=r"a\.json row 1: the row is a number"):
        load_data(file)
    with pytest.warns(UserWarning, match="Unreadable"):
        found = places(load_data(file, on_bad_row="skip"))
    assert [line for _, line in found] == [0, 2] and texts_at(found) == ["a", "c"]


def test_origins_with_one_number_are_unknown_places():
    one_source = [Origin("data", file, "line") for file in ("/490526617.jsonl", "/1932536922.jsonl")]
    two_sources = [Origin(alias, "/a.jsonl", "line") for alias in ("data_680337128", "data_808957526")]
    parts = [Dataset.from_list(ROWS[:1]) for _ in range(2)]
    for part, *origins in zip(parts, one_source, two_sources, strict=True):
        name_origins(part.info, origins)
    assert origins_in(concatenate_datasets(parts)) == {one_source[0].number: Origin("data")}
