import gzip
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict

from arrowfeed import DataError, load_data, train_tokenizer
from arrowfeed.vocab import sampling, texts
from arrowfeed.vocab.texts import text_batches

TEXTS = ["one", "", "two\nlines ", '"é"', "日本語" * 20]
TABLE = pa.table({"id": range(5), "body": TEXTS})


def read(source, *options):
    return [text for batch in text_batches(source, *options) for text in batch.to_pylist()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


SOURCES = {
    "strings": lambda: iter(TEXTS),
    "rows": TABLE.to_pylist,
    "table": lambda: TABLE,
    "record batches": lambda: TABLE.to_reader(2),
    "chunked array": lambda: pa.chunked_array([TEXTS[:2], TEXTS[2:]]),
    "sliced array": lambda: pa.array(["x", *TEXTS, "y"], pa.large_string())[1:-1],
    "dictionary": lambda: pa.array(TEXTS).dictionary_encode(),
    "string view": lambda: pa.array(TEXTS, pa.string_view()),
    "strings and arrays": lambda: [TEXTS[0], pa.array(TEXTS[1:3]), *TEXTS[3:]],
    "data frame": lambda: pd.DataFrame(TABLE.to_pydict()),
    "dataset": lambda: Dataset(TABLE),
    "column": lambda: Dataset(TABLE)["body"],
    "selected rows": lambda: Dataset.from_dict({"body": TEXTS[::-1]}).select([4, 3, 2, 1, 0]),
    "transform": lambda: Dataset(TABLE).with_transform(lambda rows: {"body": [TEXTS[each] for each in rows["id"]]}),
    "stream": lambda: Dataset(TABLE).to_iterable_dataset(),
}


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("batch_bytes", [8, texts.BATCH_BYTES])
def test_every_source_gives_the_same_texts_in_order(name, batch_bytes, monkeypatch):
    monkeypatch.setattr(texts, "BATCH_BYTES", batch_bytes)
    assert read(SOURCES[name](), "body") == TEXTS


def test_files_are_read_in_the_order_given(tmp_path):
    lines = write_lines(tmp_path / "a.jsonl", TABLE.to_pylist())
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'{"body": "packed"}\n'))
    pq.write_table(TABLE, tmp_path / "c.parquet")
    assert read([tmp_path / "b.jsonl.gz", tmp_path / "c.parquet", lines], "body") == ["packed", *TEXTS, *TEXTS]
    assert read(str(tmp_path / "*.jsonl"), "body") == TEXTS


@pytest.mark.parametrize(("value", "fault"), [(None, "is null"), (5, "is a number"), ("a\ud800", "lone surrogate")])
def test_a_row_without_text_is_located_or_skipped_with_a_count(value, fault, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text(f'{{"text": "a"}}\n\n{json.dumps({"text": value})}\n{{"text": "b"}}\n{{"id": 1}}\n')
    rows = [{"text": "a"}, {"text": value}, {"text": "b"}, {"id": 1}]
    for source, place in (file, "rows.jsonl line 3"), (load_data(file), "rows.jsonl line 3"), (rows, "row 1"):
        with pytest.raises(DataError, match=f"{place}: .*{fault}"):
            read(source)
        with pytest.warns(UserWarning, match=f"skipped: 2. The first is .*{place}"):
            assert read(source, "text", "skip") == ["a", "b"]


def test_skipped_rows_are_reported_when_reading_stops_early():
    batches = text_batches([None, "a", "b"], "text", "skip")
    next(batches)
    with pytest.warns(UserWarning, match="skipped: 1"):
        batches.close()


@pytest.mark.parametrize("name", ["rows", "table", "data frame", "dataset", "stream"])
def test_a_missing_column_lists_those_there_are(name):
    with pytest.raises(DataError, match=r"no column 'text', only \['id', 'body'\]"):
        read(SOURCES[name]())


def test_a_missing_column_names_its_file(tmp_path):
    files = [write_lines(tmp_path / "a.jsonl", [{"text": "a"}]), write_lines(tmp_path / "b.jsonl", [{"body": "b"}])]
    with pytest.raises(DataError, match=r"b\.jsonl line 1: there is no column 'text'"):
        read(files)


def test_names_are_never_mistaken_for_the_texts(tmp_path):
    with pytest.raises(DataError, match=r"keys \['train'\]. Pass one of its values"):
        read(DatasetDict(train=Dataset(TABLE)))
    with pytest.raises(DataError, match=r"Pass them as pathlib\.Path"):
        train_tokenizer([str(write_lines(tmp_path / "a.jsonl", [{"text": "a"}]))], num_merges=1)


def test_arrow_strings_that_are_not_utf8_never_reach_the_kernels():
    with pytest.raises(DataError, match="not sound Arrow strings"):
        read(pa.array([b"\xf7\xbf"]).view(pa.string()))


@pytest.mark.parametrize("batch_rows", [1, 4, 30])
def test_the_rows_held_out_do_not_depend_on_batching(batch_rows, monkeypatch):
    monkeypatch.setattr(sampling, "MOST_HELD_OUT_BYTES", 7)
    rows = [f"{number:02}" for number in range(30)]
    batches = (pa.array(rows[start : start + batch_rows], pa.large_string()) for start in range(0, 30, batch_rows))
    split = sampling.HoldOut(every=3)
    trained = read(split.training_batches(sampling.first_rows(batches, 21)))
    assert read(split.held_out) == ["02", "05", "08", "11"]
    assert trained == [row for row in rows[:21] if row not in read(split.held_out)]
    assert (split.trained_rows, split.trained_bytes) == (17, 34)
