"""Arrow cannot build an empty array of a type with JSON inside, which its kernels do for runs of nulls."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from arrowfeed import load_data
from arrowfeed.core.tables import is_padded, plain, rows_from_table
from arrowfeed.engine.keys import table_key
from arrowfeed.io import raw
from arrowfeed.io.dataset_rows import DatasetRows, cut, row_sizes
from tests.trainers.trl.both import assistant, examples, ours, stock, user, with_template


def mixed(rng):
    return rng.choice([1, "one", {"a": 1}, {"b": [None]}, [1, "x"]])


def nested(rng, wrappers):
    if not wrappers:
        return mixed(rng)
    if wrappers[0] == "object":
        return {"id": rng.randrange(9), "inner": nested(rng, wrappers[1:])}
    return [nested(rng, wrappers[1:]) if rng.random() < 0.8 else None for _ in range(rng.randrange(3))]


def sparse_rows(rng, count=40):
    rows = [{"text": "x" * rng.randrange(60)} for _ in range(count)]
    for name in "abcd":
        wrappers = rng.choices(["list", "object"], k=rng.randrange(4))
        start, length = rng.randrange(count), rng.choice([0, 2, 5, count])
        for row in rows:
            row[name] = None
        for row in rows[start : start + length]:
            row[name] = nested(rng, wrappers)
    return rows


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow(every=3)
def test_any_part_of_rare_null_and_json_columns_is_read_sized_and_keyed(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(raw, "BLOCK_BYTES", rng.choice([300, 2**20]))
    monkeypatch.setattr("arrowfeed.engine.load.MEMORY_BYTES", rng.choice([0, 2**20]))
    rows = sparse_rows(rng)
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = load_data(tmp_path / "data.jsonl")
    whole, sizes, keys = DatasetRows(dataset), DatasetRows(dataset).sizes(), {}
    parts = [(whole.read(*shard), range(*shard)) for shard in [(7, 7), *cut(sizes, 150), *cut(sizes, 1)]]
    for count in (0, 1, 3, 20):
        picks = rng.sample(range(len(rows)), count)
        parts.append((whole.take(np.array(picks, int)), picks))
        parts.append((DatasetRows(dataset.select(picks, keep_in_memory=True)).read(0, count), picks))
    for table, picks in parts:
        expected = [rows[pick] for pick in picks]
        assert rows_from_table(table) == expected
        assert row_sizes(table).tolist() == sizes[list(picks)].tolist()
        assert not any(is_padded(plain(column)).any() for column in table.columns)
        rechunked = pa.Table.from_batches(table.to_batches(max_chunksize=1), table.schema)
        assert table_key(rechunked) == table_key(table)
        assert rows_from_table(pa.table({name: plain(rechunked[name]) for name in table.column_names})) == expected
        assert keys.setdefault(table_key(table), expected) == expected


@pytest.mark.filterwarnings("ignore:max_length=")
def test_long_chats_of_which_two_have_tools_are_prepared_as_by_trl(tmp_path):
    tokenizer = with_template(
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    )
    rows = [{"messages": [user(f"{number}? " * 400), assistant("yes " * 400)]} for number in range(50)]
    for row, parameters in ((3, {"city": {"type": "string"}}), (4, {"a": {"type": "integer"}, "b": {}})):
        rows[row]["tools"] = [{"type": "function", "function": {"name": f"tool{row}", "parameters": parameters}}]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trainer = ours(str(tmp_path / "chats.jsonl"), tokenizer, max_length=64, max_steps=1)
    reference = stock(load_data(tmp_path / "chats.jsonl"), tokenizer, max_length=64)
    assert examples(trainer.train_dataset) == examples(reference.train_dataset)
    assert "tool4" in tokenizer.decode(trainer.train_dataset[4]["input_ids"])
    assert trainer.train().training_loss > 0
