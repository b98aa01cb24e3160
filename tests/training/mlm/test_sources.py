"""Every kind of source gives the same rows, and a bad one says where it is bad."""

import gzip
import json

import datasets
import pyarrow.parquet as pq
import pytest
import torch
from datasets.distributed import split_dataset_by_node

from arrowfeed import DataError, StreamingMLMDataset, load_data
from tests.training.mlm.tiny import rows_of, table, texts, write_jsonl, write_parquet

TEXTS = texts(60)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("arrowfeed.io.reader.PART_BYTES", 100)
    for module in ("corpus", "remote"):
        monkeypatch.setattr(f"arrowfeed.tasks.mlm.{module}.PART_ROWS", 7)


def written(path, content):
    path.write_bytes(content)
    return str(path)


def saved(dataset, folder):
    dataset.save_to_disk(folder / "saved")
    return folder / "saved"


class TorchTexts(torch.utils.data.Dataset):
    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, row):
        return TEXTS[row]


SOURCES = {
    "parquet": lambda folder: write_parquet(folder / "a.parquet", TEXTS),
    "jsonl": lambda folder: write_jsonl(folder / "a.jsonl", TEXTS),
    "gzip": lambda folder: written(folder / "a.jsonl.gz", gzip.compress(write_jsonl(folder / "b", TEXTS).read_bytes())),
    "json": lambda folder: written(
        folder / "a.json", json.dumps([{"text": text} for text in TEXTS], indent=1).encode()
    ),
    "text": lambda folder: written(folder / "a.txt", "\r\n\r\n".join(TEXTS).encode()),
    "long lines": lambda folder: written(folder / "a.txt", f"\n{' ' * 333}".join(TEXTS).encode()),
    "utf-16": lambda folder: written(folder / "a.txt", "\n".join(TEXTS).encode("utf-16")),
    "csv": lambda folder: written(folder / "a.csv", "\n".join(["text", *TEXTS]).encode()),
    "paths": lambda folder: [
        write_jsonl(folder / "b.jsonl", TEXTS[:9]),
        write_parquet(folder / "a.parquet", TEXTS[9:]),
    ],
    "splits": lambda folder: (
        [write_jsonl(folder / "test.jsonl", texts(3)), write_jsonl(folder / "train.jsonl", TEXTS)][0].parent
    ),
    "saved": lambda folder: saved(datasets.DatasetDict(test=table(texts(3)), train=table(TEXTS)), folder),
    "selected": lambda folder: table(TEXTS[::-1]).select(range(59, -1, -1)).with_format("torch"),
    "transformed": lambda folder: (
        table(TEXTS).rename_column("text", "a").with_transform(lambda rows: {"text": rows["a"]})
    ),
    "dict": lambda folder: datasets.DatasetDict(train=table(TEXTS)),
    "stream": lambda folder: table(TEXTS).to_iterable_dataset(4),
    "cut stream": lambda folder: table(texts(90)).to_iterable_dataset(4).take(60),
    "torch": lambda folder: TorchTexts(),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_source_gives_its_texts_in_order(tokenizer, tmp_path, kind):
    (folder := tmp_path / "data").mkdir()
    dataset = StreamingMLMDataset(tokenizer, 32, batch_size=11, dataset=SOURCES[kind](folder))
    assert rows_of(dataset) == tokenizer(TEXTS).input_ids


@pytest.mark.parametrize("incrementally", [True, False])
def test_local_parquet_is_searched_recursively_in_sorted_order(tokenizer, tmp_path, monkeypatch, incrementally):
    for name, share in (("z.parquet", TEXTS[40:]), ("a/train.parquet", TEXTS[20:40]), ("a/test/x.parquet", TEXTS[:20])):
        write_parquet(tmp_path / "data" / name, share)
    monkeypatch.delattr(pq.ParquetFile, "read" if incrementally else "iter_batches")
    dataset = StreamingMLMDataset(
        tokenizer, 32, local_parquet_dir=tmp_path / "data", stream_local_parquet=incrementally
    )
    assert rows_of(dataset) == tokenizer(TEXTS).input_ids


def test_prefer_local_cache_chooses_between_two_sources(tokenizer, tmp_path):
    both = {
        "local_parquet_dir": write_parquet(tmp_path / "data" / "a.parquet", texts(5)).parent,
        "dataset": table(TEXTS),
    }
    assert len(StreamingMLMDataset(tokenizer, **both)) == 5
    assert len(StreamingMLMDataset(tokenizer, prefer_local_cache=False, **both)) == 60


def test_a_mistyped_or_unsound_source_is_an_error(tokenizer, tmp_path):
    sound = write_parquet(tmp_path / "data" / "a.parquet", TEXTS)
    (tmp_path / "empty").mkdir()
    cases = {
        "is not a folder": {"local_parquet_dir": tmp_path / "dta", "dataset": table(TEXTS)},
        "holds no .parquet file": {"local_parquet_dir": tmp_path / "empty"},
        "No file or folder matches": {"dataset": str(tmp_path / "a.jsonl")},
        "cut.parquet is not a sound Parquet": {"dataset": written(tmp_path / "cut.parquet", sound.read_bytes()[:-20])},
        "has no split 'test'": {"dataset": datasets.DatasetDict(train=table(TEXTS)), "split": "test"},
    }
    for message, source in cases.items():
        with pytest.raises(DataError, match=message):
            StreamingMLMDataset(tokenizer, **source)
    for source in (sound, write_jsonl(tmp_path / "b.jsonl", TEXTS), table(TEXTS), table(TEXTS).to_iterable_dataset()):
        with pytest.raises(DataError, match=r"has no column 'body', only \['text'\]"):
            StreamingMLMDataset(tokenizer, dataset=source, dataset_text_field="body")
    with pytest.raises(ValueError, match="already split between ranks"):
        StreamingMLMDataset(tokenizer, dataset=split_dataset_by_node(table(TEXTS).to_iterable_dataset(2), 0, 2))


@pytest.mark.parametrize("line", ['{"text": 12345678901}', '{"text": "no end', '{"text": "half a pair \\ud83d here"}'])
@pytest.mark.parametrize("loaded", [False, True])
def test_a_bad_line_deep_in_a_file_is_named_or_skipped_and_listed(tokenizer, tmp_path, monkeypatch, line, loaded):
    lines = write_jsonl(file := tmp_path / "a.jsonl", TEXTS).read_text().splitlines()
    monkeypatch.setattr("arrowfeed.io.raw.BLOCK_BYTES", 256)
    file.write_text("\n".join([*lines[:41], line, *lines[41:]]))

    def build(policy):
        source = load_data(file, on_bad_row=policy) if loaded else file
        return StreamingMLMDataset(tokenizer, 32, dataset=source, on_bad_row=policy)

    with pytest.raises(DataError, match=r"a\.jsonl line 42\b"):
        build("error")
    for _ in ("cold", "from the cache"):
        with pytest.warns(UserWarning, match="skipped: 1"):
            dataset = build("skip")
        assert rows_of(dataset) == tokenizer(TEXTS).input_ids
        assert [problem.count("a.jsonl line 42") for problem in dataset.report.skipped] == [1]


def test_a_run_of_rows_without_the_key_is_dropped_and_counted(tokenizer, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    file.write_text(file.read_text() + '{"title": "no text here"}\n' * 20)
    dataset = StreamingMLMDataset(tokenizer, 32, dataset=file)
    assert (len(dataset), dataset.report.dropped) == (60, {"no text": 20})
