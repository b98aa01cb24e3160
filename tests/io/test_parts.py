"""Large files are read, keyed and restarted a part at a time, in batches that are bounded in bytes."""

import json
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from arrowfeed import DataError, load_data
from arrowfeed.core.tables import rows_from_table, table_from_rows
from arrowfeed.engine import load
from arrowfeed.io import reader
from arrowfeed.io.origins import locate_row, skipped_lines
from arrowfeed.io.raw import BadLines
from tests.schema.forms import write_jsonl


@pytest.fixture
def reads(monkeypatch):
    """Makes every file a large one, and lists the parts that are parsed."""
    for module, name, size in (
        (reader, "PART_BYTES", 100),
        (load, "FILE_BYTES_PER_SHARD", 300),
        (load, "MEMORY_BYTES", 0),
    ):
        monkeypatch.setattr(module, name, size)
    seen, read = [], reader.DataFile.read
    monkeypatch.setattr(reader.DataFile, "read", lambda file, bad, own: seen.append(own) or read(file, bad, own))
    return seen


def test_only_the_parts_that_are_missing_are_parsed_again(reads, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": f"line {line}"} for line in range(1, 201)])
    sound = file.read_text()
    file.write_text(sound + "broken\n")
    with pytest.raises(DataError, match="line 201"):
        load_data(file)
    assert len(reads) > 10
    reads.clear()
    file.write_text(sound + '{"text": "line 201", "late": 1}\n')
    dataset = load_data(file)
    assert len(reads) == 1
    assert [locate_row(dataset, row) for row in range(201)] == [f"{file} {text}" for text in dataset["text"]]
    assert dataset["late"][-2:] == [None, 1]


@pytest.mark.filterwarnings("ignore:Unreadable lines")
@pytest.mark.parametrize("seed", range(8))
def test_parts_give_what_the_whole_file_gives(seed, tmp_path, request):
    rng = random.Random(seed)
    values = [1, 2.5, "a", "long " * 90, None, [1], {"a": 1}]
    lines = [json.dumps({rng.choice("abc"): rng.choice(values)}) for _ in range(60)] + ["", "[1,", "{"] * 20
    rng.shuffle(lines)
    ending = rng.choice(["\n", "\r\n"])
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).write_bytes(ending.join(['{"a": 0}', *lines]).encode())

    def loaded():
        dataset = load_data(tmp_path / "*.jsonl", on_bad_row="skip")
        return json.dumps(list(dataset)), skipped_lines(dataset), [locate_row(dataset, row) for row in range(122)]

    whole = loaded()
    request.getfixturevalue("reads")
    assert loaded() == whole


def test_a_parquet_value_that_repeats_does_not_fill_a_batch(tmp_path):
    prompts = pa.DictionaryArray.from_arrays(pa.array([0] * 5000), ["a" * 20_000])
    pq.write_table(pa.table({"prompt": prompts}), tmp_path / "a.parquet", store_schema=False)
    sizes = [batch.table.nbytes for batch in reader.DataFile(tmp_path / "a.parquet").read(BadLines())]
    assert max(sizes) < 2**23 < 10**8 < sum(sizes)


def test_long_values_of_rare_keys_are_written_once():
    table = table_from_rows([{"text": "a", f"k{row % 100}": "x" * 1000} for row in range(1000)])
    assert len(pickle.dumps(table)) < 2 * 10**6


def test_lines_are_right_after_an_edit_that_moves_no_byte(reads, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}] * 200)
    load_data(file)
    file.write_text(file.read_text().replace('{"text": "a"}', '{"t":"a"}\n\n\n\n', 1))
    assert locate_row(load_data(file), 199) == f"{file} line 204"


@pytest.mark.parametrize("seed", range(6))
def test_rare_keys_keep_their_values(seed):
    rng = random.Random(seed)
    kinds = [lambda n: n, str, lambda n: [n] * (n % 3), lambda n: {"a": n}, lambda n: rng.choice([n, "x", None])]
    keys = [rng.sample(range(100), rng.randint(0, 3)) for _ in range(300)]
    rows = [{"text": "t"} | {f"k{key}": kinds[key % 5](number) for key in own} for number, own in enumerate(keys)]
    table = table_from_rows(rows)
    assert rows_from_table(table) == [dict.fromkeys(table.column_names) | row for row in rows]


def test_rare_keys_take_room_in_proportion_to_the_file(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", f"k{row % 500}": row} for row in range(20_000)])
    before = pa.total_allocated_bytes()
    dataset = load_data(file)
    assert pa.total_allocated_bytes() - before < 8 * file.stat().st_size and not dataset.cache_files
    assert {key: value for key, value in dataset[777].items() if value} == {"text": "a", "k277": 777}
    assert locate_row(dataset, 777) == f"{file} line 778"
