"""A URL works wherever a path does. `memory://` stands for any of fsspec's schemes."""

import gzip
import json
import shutil
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, load_from_disk

import arrowfeed
from arrowfeed.cli.main import main
from arrowfeed.io.origins import locate_row
from tests.support import without_trace
from tests.trainers.trl.both import ours, rows_of

ROWS = rows_of("text")
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"memory://{uuid.uuid4().hex}"
    MEMORY.pipe(f"{url}/data/train.jsonl", LINES)
    yield url
    MEMORY.rm(url, recursive=True)
    assert not list(tmp_path.glob("memory*"))


def parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), sink := pa.BufferOutputStream(), row_group_size=7)
    return sink.getvalue().to_pybytes()


FILES = {
    "a.jsonl": LINES,
    "a.jsonl.gz": gzip.compress(LINES),
    "a.json": json.dumps({"data": ROWS}, indent=1).encode("utf-16"),
    "a.parquet": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("large", [False, True])
def test_a_file_a_folder_and_a_pattern_are_read(bucket, monkeypatch, name, large):
    if large:
        for setting in ("io.reader.PART_BYTES", "engine.load.FILE_BYTES_PER_SHARD", "engine.load.MEMORY_BYTES"):
            monkeypatch.setattr(f"arrowfeed.{setting}", 500)
    MEMORY.pipe(f"{bucket}/set/{name}", FILES[name])
    for url in (f"{bucket}/set/{name}", f"{bucket}/set", f"{bucket}/s*/a.*"):
        assert arrowfeed.load_data(url).to_list() == ROWS


def test_errors_name_the_url(bucket):
    assert locate_row(arrowfeed.load_data(f"{bucket}/data"), 3) == f"{bucket}/data/train.jsonl line 4"
    with pytest.raises(arrowfeed.DataError, match=f"No file or folder matches {bucket}/typo.jsonl. Check the URL"):
        arrowfeed.load_data(f"{bucket}/typo.jsonl")
    with pytest.raises(ValueError, match="nowhere"):
        arrowfeed.load_data("nowhere://a/b.jsonl")


def test_a_file_url_is_a_local_path(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    assert arrowfeed.load_data((tmp_path / "a.jsonl").as_uri()).to_list() == ROWS


def test_trainers_mlm_and_tokenizer_training_read_it(bucket, small, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)

    def results(path):
        masked = arrowfeed.StreamingMLMDataset(small, 64, apply_mlm_mask=False, dataset=path)
        merges = arrowfeed.train_tokenizer(path, num_merges=20).merges
        return without_trace(ours(path, small).train_dataset), [row["input_ids"].tolist() for row in masked], merges

    assert results(f"{bucket}/data/train.jsonl") == results(str(tmp_path / "a.jsonl"))


def test_a_cache_at_a_url_serves_another_machine_and_mends_itself(bucket, small, cache_dir, capsys):
    def prepare():
        shutil.rmtree(cache_dir, ignore_errors=True)
        made = arrowfeed.prepare_dataset(f"{bucket}/data", small, prepare_cache_dir=f"{bucket}/cache")
        return made.dataset.to_list(), made.report.shards_built

    rows, built = prepare()
    assert (built, prepare()) == (1, (rows, 0))
    [file] = MEMORY.glob(f"{bucket}/cache/v1/sft/*/*.arrow")
    MEMORY.pipe(file, MEMORY.cat(file)[:-100])
    assert (prepare(), prepare()) == ((rows, 1), (rows, 0))

    MEMORY.pipe(f"{bucket}/cache/notes.txt", b"mine")
    main(["cache", "--cache_dir", f"{bucket}/cache"])
    assert "in 3 entries" in capsys.readouterr().out
    main(["cache", "prune", "--all", "--cache_dir", f"{bucket}/cache"])
    assert [name.rpartition("/")[2] for name in MEMORY.find(f"{bucket}/cache")] == ["notes.txt"]


def test_prepared_rows_are_saved_there_and_trained_on(bucket, small):
    for max_length in (512, 256):  # The second replaces the first.
        made = arrowfeed.prepare_dataset(f"{bucket}/data", small, packing=True, max_length=max_length)
        made.save(f"{bucket}/ready")
    assert load_from_disk(f"{bucket}/ready")["train"].to_list() == made.dataset.to_list()
    trained = ours(f"{bucket}/ready", small, packing=True, max_length=256).train_dataset
    assert trained.to_list() == made.dataset.to_list()
    with pytest.raises(ValueError, match="already exists, and is not the output"):
        made.save(f"{bucket}/data")


def test_output_that_must_be_local_is_refused_at_a_url(bucket, model_folder, tmp_path):
    data = ["--dataset_name", f"{bucket}/data"]
    model = [*data, "--model_name_or_path", model_folder]
    commands = [["sft", *model], ["train-tokenizer", *data], ["prepare", "--format", "specforge", *model]]
    for command in (*([*each, "--output_dir"] for each in commands), ["inspect", *model, "--html"]):
        with pytest.raises(SystemExit, match="must be a local path"):
            main([*command, f"{bucket}/out"])
    with pytest.raises(ValueError, match="must be a local path"):
        arrowfeed.train_tokenizer(["a b"], num_merges=1).save_pretrained(f"{bucket}/out")
    assert arrowfeed.MLMConfig((tmp_path / "out").as_uri(), use_cpu=True).output_dir == str(tmp_path / "out")


@pytest.mark.parametrize("name", ["out/ready/train/*.arrow", "out/ready/*/*", "out/**/*.arrow", "out/ready/*", "out"])
def test_the_manifest_decides_what_a_pattern_finds_in_a_folder_that_was_prepared_twice(
    bucket, small, name, monkeypatch
):
    monkeypatch.setattr("arrowfeed.engine.export._SMALLEST_SHARD", 1)
    arrowfeed.prepare_dataset(f"{bucket}/data", small, eval_dataset=f"{bucket}/data").save(f"{bucket}/out/ready")
    made = arrowfeed.prepare_dataset(Dataset.from_list(rows_of("text", seed=1)), small)
    made.save(f"{bucket}/out/ready")
    assert arrowfeed.load_data(f"{bucket}/{name}").to_list() == made.dataset.to_list()
