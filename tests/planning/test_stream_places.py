"""A stream's examples lead back to their rows, and nothing else about the stream shows that."""

import gzip
import json
import pickle
from itertools import islice
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, IterableDataset, concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from arrowfeed.core.names import TRACE
from arrowfeed.engine import streams
from arrowfeed.engine.load import load_data, stream_data
from arrowfeed.io.files import without_secrets
from arrowfeed.io.provenance import Origin, has_changed, origins_in
from arrowfeed.planning import compat
from tests.planning.sources import prepare, rows, written
from tests.planning.test_origins import PACKED, check_places, examples
from tests.support import is_at_least, skip_before, without_trace

ROWS = [row | {"n": n} for n, row in enumerate(rows("text", 80))]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(streams, "TRL_BATCH_ROWS", 16)
    monkeypatch.setattr(streams, "PACKING_WINDOW_ROWS", 16)
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)


@pytest.fixture
def files(tmp_path):
    """Four files of each format, with 20 rows each."""
    found = {"json": [], "parquet": [], "text": []}
    for at in range(4):
        own = ROWS[20 * at :][:20]
        most_blank = 3 if is_at_least("datasets", 5, 2) else 1  # An earlier release refuses blank lines.
        lines = "".join(json.dumps(row) + "\n" * (1 + row["n"] % most_blank) for row in own).encode()
        (file := tmp_path / (f"{at}.jsonl" + ".gz" * (at == 3))).write_bytes(gzip.compress(lines) if at == 3 else lines)
        found["json"].append(str(file))
        pq.write_table(pa.Table.from_pylist(own), file := tmp_path / f"{at}.parquet", row_group_size=7)
        found["parquet"].append(str(file))
        (file := tmp_path / f"{at}.txt").write_text("".join(row["text"] + "\n" for row in own))
        found["text"].append(str(file))
    return found


def by_datasets(format, files, **options):
    return datasets.load_dataset(format, data_files=files, split="train", streaming=True, **options)


SOURCES = {
    "ours": lambda files: stream_data(files["json"][:2] + files["parquet"][2:], on_bad_row="error"),
    "parquet": lambda files: by_datasets("parquet", files["parquet"]),
    "json": lambda files: by_datasets("json", files["json"]),
    "stored": lambda files: load_data(files["json"]).shuffle(seed=0).to_iterable_dataset(4),
}


def exclaim(row):
    assert set(row) == {"text", "n"}
    return {"text": row["text"] + "!"}


def exclaim_all(batch):
    assert set(batch) == {"text", "n"}
    return {"text": [text + "!" for text in batch["text"]]}


def is_kept(row):
    assert set(row) == {"text", "n"}
    return row["n"] % 4 > 0


STEPS = {
    "map and filter": (lambda stream: stream.map(exclaim).filter(is_kept).shuffle(seed=1, buffer_size=9), 60),
    "batches": (lambda stream: stream.map(exclaim_all, batched=True, batch_size=7).skip(5).take(50), 50),
    "columns": (lambda stream: stream.rename_column("n", "m").select_columns(["text"]), 80),
    "joined": (lambda stream: concatenate_datasets([stream, stream.filter(is_kept)]), 140),
    "interleaved": (lambda stream: interleave_datasets([stream.take(30), stream.skip(50)]), 59),
}


@pytest.mark.slow(every=3)
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("source", SOURCES)
def test_places_pass_the_users_steps_unseen_and_change_no_row_or_position(source, steps, files, small, monkeypatch):
    change, count = STEPS[steps]

    def rows_and_position():
        dataset = prepare(change(SOURCES[source](files)), small).dataset
        return dataset, without_trace(islice(dataset, 40)), dataset.state_dict()

    dataset, *placed = rows_and_position()
    origins = check_places(dataset, small, count)
    assert {has_changed(origin) for origin in origins} == {False}
    assert all((origin.unit == "row") == origin.file.endswith("parquet") for origin in origins)
    monkeypatch.setattr(compat, "_CARRYING", set())
    dataset, *plain = rows_and_position()
    assert placed == plain and {origin for _, origin, _ in examples(dataset, small)} == {Origin("data")}


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("source", SOURCES)
def test_places_hold_under_packing_epochs_ranks_and_resuming(source, files, small):
    dataset = pickle.loads(pickle.dumps(prepare(SOURCES[source](files), small, **PACKED).dataset))
    dataset.set_epoch(1)
    check_places(dataset, small, 80)
    shares = [split_dataset_by_node(dataset, rank, 2) for rank in range(2)]
    assert [len(check_places(own, small, 40)) > 1 for own in shares] == [True, True]

    dataset = prepare(SOURCES[source](files), small).dataset
    assert len(list(islice(dataset, 37))) == 37
    dataset.load_state_dict(dataset.state_dict())
    check_places(dataset, small, 43)


def test_loader_workers_give_the_places_of_their_own_shards(files, small):
    dataset = prepare(SOURCES["ours"](files), small).dataset
    loaded = Dataset.from_list(list(DataLoader(dataset, batch_size=None, num_workers=2, timeout=120)))
    loaded.info.description = dataset.info.description
    assert len(check_places(loaded, small, 80)) == 4


@pytest.mark.parametrize("shares", [(None, None, None), (1, 1, 1)])
def test_each_source_of_a_mixture_keeps_its_alias(shares, files, small):
    first = stream_data(files["json"][0], on_bad_row="error")
    sources = {"a": first, "b": stream_data(files["json"][1], on_bad_row="error"), "again": first}
    if shares[0]:
        sources["b"] = load_data(files["json"][1])
    entries = [{"path": path, "alias": alias, "share": shares[0]} for alias, path in sources.items()]
    dataset = prepare(entries, small, share_of="rows").dataset
    found = {(origin.source, origin.file) for origin in check_places(dataset, small, 60)}
    assert found == {("a", files["json"][0]), ("b", files["json"][1]), ("again", files["json"][0])}


def test_rows_without_a_file_are_numbered_only_where_that_is_exact(files, small):
    def numbered(data):
        found = [each for each in examples(prepare(data, small).dataset, small) if not each[1].file]
        assert found and all(tag == f"<text-{line}>" for tag, origin, line in found if origin.unit)
        return {origin.unit for _, origin, _ in found}

    def generate(shards):
        for shard in shards:
            yield from ROWS[40 * shard :][:40]

    assert numbered(IterableDataset.from_generator(generate, gen_kwargs={"shards": (0, 1)}).shuffle(seed=0)) == {"row"}
    assert numbered(IterableDataset.from_generator(generate, gen_kwargs={"shards": [0, 1]})) == {""}
    assert numbered(Dataset.from_list(ROWS).to_iterable_dataset(2)) == {""}
    stored_and_streamed = Dataset.from_list(ROWS), SOURCES["ours"](files)
    assert numbered([{"path": path, "share": 1} for path in stored_and_streamed]) == {"row"}


UNKNOWN = {
    "other rows": lambda files: SOURCES["ours"](files).map(
        lambda batch: {"text": batch["text"][::-1] * 2}, batched=True, remove_columns="n"
    ),
    "tables": lambda files: SOURCES["parquet"](files).with_format("arrow").map(lambda table: table, batched=True),
    "filters": lambda files: by_datasets("parquet", files["parquet"], filters=[("n", ">", 3)]),
    "documents": lambda files: by_datasets("text", files["text"], sample_by="paragraph").map(
        lambda row: {"text": row["text"].splitlines()[0]}
    ),
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_a_place_that_cannot_be_known_is_unknown(case, files, small):
    found = examples(prepare(UNKNOWN[case](files), small).dataset, small)
    assert {(origin.source, origin.unit) for _, origin, _ in found} == {("data", "")}


def test_text_has_lines_and_json_has_them_while_they_are_plain(files, small, tmp_path):
    dataset = prepare(by_datasets("text", files["text"]), small, formatting_func=lambda row: row["text"] + "!").dataset
    assert {origin.unit for origin in check_places(dataset, small, 80)} == {"line"}

    (array := tmp_path / "array.json").write_text(json.dumps(ROWS, indent=1))
    assert {
        origin.unit for origin in check_places(prepare(by_datasets("json", str(array)), small).dataset, small, 80)
    } == {"row"}


def test_json_with_two_objects_on_a_line_has_rows_in_the_place_of_lines(small, tmp_path, monkeypatch):
    skip_before("datasets", 5, 2, because="it refuses such a file")
    joined = Path(written(tmp_path / "joined.jsonl", ROWS))
    joined.write_text(joined.read_text().replace("\n", "", 1))
    found = examples(prepare(by_datasets("json", str(joined)), small).dataset, small)
    assert [(tag, origin.unit) for tag, origin, _ in found] == [(f"<text-{line}>", "row") for _, _, line in found]

    monkeypatch.setattr("arrowfeed.io.raw.BLOCK_BYTES", 1000)
    Path(written(joined, ROWS[:40])).write_text(joined.read_text() + "".join(map(json.dumps, ROWS[40:])))
    found = examples(prepare(by_datasets("json", str(joined)), small).dataset, small)
    assert {origin.unit for _, origin, _ in found} == {"line", ""}
    assert all(tag == f"<text-{line - 1}>" for tag, origin, line in found if origin.unit)


def test_a_streamed_file_is_judged_by_its_size_and_date(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(file := tmp_path / "a.jsonl", ROWS)
    dataset = prepare(stream_data("a.jsonl", on_bad_row="error"), small).dataset
    origin = origins_in(dataset)[next(iter(dataset))[TRACE]["origin"][0]]
    assert (origin.file, has_changed(origin)) == (str(file), False)
    written(file, ROWS[::-1])
    assert has_changed(origin) is None
    written(file, ROWS[1:])
    assert has_changed(origin) is True


@pytest.mark.parametrize(
    ("url", "stored"),
    [
        ("https://me:secret@example.com/a.jsonl?X-Amz-Signature=1", "https://example.com/a.jsonl"),
        ("https://secret@example.com:8080/a.jsonl?auth=1", "https://example.com:8080/a.jsonl"),
        ("zip://a.jsonl::ftp://me:se/cret@example.com/a.zip", "zip://a.jsonl::ftp://example.com/a.zip"),
        ("hf://datasets/me/data@main/a.parquet", None),
        ("abfs://container@account.example.com/why?.jsonl", None),
    ],
)
def test_no_secret_of_a_url_is_stored(url, stored):
    assert without_secrets(url) == (stored or url)
