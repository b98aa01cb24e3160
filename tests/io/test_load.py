import copy
import datetime
import gc
import json
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Json, concatenate_datasets, load_from_disk

from arrowfeed.core.errors import DataError
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine import load, parsing
from arrowfeed.engine.load import load_data
from arrowfeed.io import json_files, origins, raw
from arrowfeed.io.files import is_path
from arrowfeed.io.listing import splits_of
from arrowfeed.io.origins import locate_row, skipped_lines
from arrowfeed.io.reader import DataFile, iter_batches
from tests.schema.forms import assistant, user, write_jsonl

SCALARS = [0.7, 1.5e-12, 2, 2.0, -0.0, 2**63, -(2**63) - 1, 10**30, float("inf"), float("nan"), True, None]
SCALARS += ["42", '{"ok": true}', "2024-01-02", "", "null", "é🙂", "\ud83d", "\0"]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(raw, "BLOCK_BYTES", 128)


@pytest.fixture
def spilling(monkeypatch, small_blocks):
    monkeypatch.setattr(load, "MEMORY_BYTES", 0)


@pytest.fixture(params=["small_blocks", "spilling"])
def either_way(request):
    request.getfixturevalue(request.param)


def numbered(path, count=40):
    """Each row holds its own place."""
    return write_jsonl(path, [{"nothing": None, "text": f"{path} line {line}"} for line in range(1, count + 1)])


def random_value(rng, depth):
    kind = rng.choice(["scalar", "list", "dict"]) if depth else "scalar"
    if kind == "list":
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 2))]
    if kind == "dict":
        return {key: random_value(rng, depth - 1) for key in rng.sample("ab", rng.randint(0, 2))}
    return rng.choice(SCALARS)


def test_no_value_changes_however_types_mix_within_and_between_blocks(either_way, tmp_path):
    rng = random.Random(0)
    for trial in range(60):
        rows = [{"a": value} for _ in range(3) for value in [random_value(rng, 3)] * rng.randint(1, 12)]
        path = write_jsonl(tmp_path / "a.json", rows)
        if trial % 2:
            path.write_text(json.dumps(rows))
        dataset = load_data(path)
        assert json.dumps(list(dataset)) == json.dumps(rows_from_table(dataset.data.table)) == json.dumps(rows)


def test_long_integers_are_exact_at_every_alignment(tmp_path):
    rows = [{"pad": " " * pad, "n": -(2**63) - 1} for pad in range(16)]
    assert json.dumps(list(load_data(write_jsonl(tmp_path / "a.jsonl", rows)))) == json.dumps(rows)


def test_ordinary_lines_take_the_fast_parser_and_get_arrow_types(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_read_line", lambda *_: pytest.fail("The slow path ran."))
    dataset = load_data(write_jsonl(tmp_path / "a.jsonl", [{"messages": [user("=" * 40), assistant("1")]}]))
    assert dataset.data.schema.types == [pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))]


def test_fields_that_first_appear_late_load(either_way, tmp_path):
    early = {"messages": [user("Hi"), assistant("Yo")]}
    late = {"messages": [assistant(None, tool_calls=[{"arguments": {"x": 0.7}}])], "tools": [{"name": "f"}]}
    dataset = load_data(write_jsonl(tmp_path / "a.jsonl", [early] * 30 + [late, early]))
    assert list(dataset) == [early | {"tools": None}] * 30 + [late, early | {"tools": None}]


def test_mixed_values_stay_exact_through_the_datasets_api(either_way, tmp_path):
    values = [0.7, "42", {"x": 1.5e-12}, 10**30]
    dataset = load_data(write_jsonl(tmp_path / "a.jsonl", [{"a": value} for value in values]))
    dataset.save_to_disk(tmp_path / "saved")
    copies = [pickle.loads(pickle.dumps(dataset)), dataset.filter(lambda row: True), dataset.to_iterable_dataset()]
    for each in (*copies, load_data(tmp_path / "saved")):
        assert list(each) == [{"a": value} for value in values]
    assert dataset["a"][:] == dataset[:]["a"] == values
    assert type(load_from_disk(tmp_path / "saved").features["a"]) is Json
    assert len(concatenate_datasets([dataset, load_from_disk(tmp_path / "saved")])) == 8


def test_files_with_different_arrow_types_are_joined(either_way, tmp_path):
    first = {
        "n": pa.array([1], pa.int8()),
        "x": pa.array([1]),
        "s": pa.array(["a"]).dictionary_encode(),
        "m": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64())),
        "l": pa.array([None], pa.large_list(pa.struct({"k": pa.int32()}))),
        "d": [datetime.date(2024, 1, 2)],
    }
    second = {"n": [2**40], "x": [0.5], "s": pa.array(["b"], pa.large_string()), "l": [[{"k": 1}, None]]}
    for name, columns in (("a", first), ("b", second), ("c", {"d": ["soon"]})):
        pyarrow.parquet.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    dataset = load_data(tmp_path / "[ab].parquet")
    assert repr(dataset[:]) == repr(
        {
            "n": [1, 2**40],
            "x": [1, 0.5],
            "s": ["a", "b"],
            "m": [{"k": 1}, None],
            "l": [None, [{"k": 1}, None]],
            "d": [datetime.date(2024, 1, 2), None],
        }
    )
    assert locate_row(dataset, 1) == f"{tmp_path / 'b.parquet'} row 0"
    with pytest.raises(DataError, match="Column 'd' holds values of types that cannot be stored together"):
        load_data(tmp_path / "*.parquet")


def test_class_names_survive_parquet(either_way, tmp_path):
    labels = ClassLabel(names=["bad", "good"])
    Dataset.from_dict({"label": [1]}).cast_column("label", labels).to_parquet(tmp_path / "a.parquet")
    assert load_data(tmp_path / "a.parquet").features == {"label": labels}


def test_rows_are_traced_to_their_lines_through_views_of_the_dataset(either_way, tmp_path):
    dataset = load_data([numbered(tmp_path / "b.jsonl"), numbered(tmp_path / "a.jsonl")])
    views = [
        dataset,
        dataset.select(range(33, 55)).select(range(3, 15)).shuffle(seed=0),
        dataset.filter(lambda row: row["text"].endswith("7")).remove_columns("nothing"),
        copy.deepcopy(dataset).with_format("numpy"),
        concatenate_datasets([load_data(numbered(tmp_path / "c.jsonl")), dataset]),
        *dataset.train_test_split(0.3, seed=0).values(),
    ]
    del dataset
    gc.collect()
    for view in views:
        assert [locate_row(view, row) for row in range(len(view))] == list(view["text"])


def test_rows_that_were_copied_or_never_loaded_go_by_number(tmp_path):
    copied = load_data(numbered(tmp_path / "a.jsonl")).shuffle(seed=0).flatten_indices()
    for dataset in (copied, Dataset.from_dict({"text": list("abcd")})):
        assert (locate_row(dataset, 3), skipped_lines(dataset)) == ("row 3", [])


def test_nothing_is_kept_once_the_dataset_is_gone(tmp_path):
    gc.collect()
    before = set(origins._origins)
    dataset = load_data(numbered(tmp_path / "a.jsonl"))
    assert len(set(origins._origins) - before) == 1
    del dataset
    assert set(origins._origins) == before


def test_a_small_input_writes_nothing(tmp_path, cache_dir):
    assert not load_data(numbered(tmp_path / "a.jsonl")).cache_files
    assert not cache_dir.exists()


def test_a_large_input_is_parsed_once_and_pickled_by_path(spilling, tmp_path, cache_dir, monkeypatch):
    path = numbered(tmp_path / "a.jsonl", 400)
    path.write_bytes(path.read_bytes() + b"broken\n")
    with pytest.raises(DataError, match="line 401"):
        load_data(path)
    assert not list(cache_dir.glob("v1/loaded/*/"))
    with pytest.warns(UserWarning, match="line 401"):
        first = load_data(path, on_bad_row="skip")
        monkeypatch.setattr(DataFile, "read", lambda *_: pytest.fail("It was parsed again."))
        second = load_data(path, on_bad_row="skip")
    (rows_file,) = cache_dir.glob(f"v1/loaded/{'[0-9a-f]' * 32}/rows.arrow")
    assert second.cache_files == [{"filename": str(rows_file)}]
    assert list(first) == list(pickle.loads(pickle.dumps(second)))
    assert len(pickle.dumps(second)) < 3000
    assert (locate_row(second, 9), len(skipped_lines(second))) == (f"{path} line 10", 1)


def test_memory_does_not_grow_with_a_large_input(tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "BLOCK_BYTES", 2**14)
    monkeypatch.setattr(load, "MEMORY_BYTES", 2**17)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a" * 1000}] * 8000 + [{"text": "b", "late": 1}])
    conform, sizes = parsing.conform, [pa.total_allocated_bytes()]
    monkeypatch.setattr(
        "arrowfeed.engine.parsing.conform", lambda *args: sizes.append(pa.total_allocated_bytes()) or conform(*args)
    )
    dataset = load_data(path)
    assert len(dataset) == 8001
    assert len(sizes) > 200
    assert max(*sizes, pa.total_allocated_bytes()) - sizes[0] < 2**20


def test_an_edit_that_keeps_size_and_date_is_seen(spilling, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "old"}])
    status = path.stat()
    load_data(path)
    os.utime(write_jsonl(path, [{"text": "new"}]), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_data(path)[0] == {"text": "new"}


def test_a_file_that_changes_while_it_is_read_is_not_cached(spilling, tmp_path, cache_dir, monkeypatch):
    path, read = numbered(tmp_path / "a.jsonl"), DataFile.read
    monkeypatch.setattr(DataFile, "read", lambda *args: numbered(path, 41) and read(*args))
    with pytest.raises(DataError, match="changed while it was being read"):
        load_data(path)
    assert not list(cache_dir.rglob("*.arrow"))


@pytest.mark.parametrize("name", ["rows.arrow", "entry.json"])
def test_an_entry_that_was_cut_short_is_written_again(name, spilling, tmp_path, cache_dir):
    rows = list(load_data(numbered(tmp_path / "a.jsonl")))
    (file,) = cache_dir.rglob(name)
    os.truncate(file, file.stat().st_size // 2)
    assert list(load_data(tmp_path / "a.jsonl")) == rows


def test_an_entry_with_one_altered_letter_is_written_again(spilling, tmp_path, cache_dir):
    file = tmp_path / "data.txt"
    file.write_text("needle\n" * 5000)
    load_data(file)
    (rows,) = cache_dir.glob("v1/loaded/*/rows.arrow")
    rows.write_bytes(rows.read_bytes().replace(b"needle", b"noodle", 1))
    with pytest.warns(UserWarning, match="damaged"):
        assert set(load_data(file)["text"]) == {"needle"}


def test_loads_side_by_side_share_one_entry(spilling, tmp_path, cache_dir):
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(load_data, [numbered(tmp_path / "a.jsonl", 200)] * 3))
    assert [len(dataset) for dataset in datasets] == [200] * 3
    assert len(list(cache_dir.glob("v1/loaded/*/"))) == 1


def test_a_cache_that_cannot_be_written_names_the_setting(spilling, tmp_path, cache_dir):
    cache_dir.touch()
    with pytest.raises(OSError, match="Set ARROWFEED_CACHE"):
        load_data(numbered(tmp_path / "a.jsonl"))


def test_tables_are_read_lazily(small_blocks, tmp_path):
    path = numbered(tmp_path / "a.jsonl")
    path.write_bytes(path.read_bytes() + b"broken\n")
    assert next(iter_batches(path))[1].table["text"][0].as_py() == f"{path} line 1"
    with pytest.warns(UserWarning, match="line 41"):
        sizes = [len(batch.table) for _, batch in iter_batches(path, on_bad_row="skip")]
    assert sum(sizes) == 40
    path.write_bytes(b"broken\n" + path.read_bytes())
    with pytest.warns(UserWarning, match="line 1"):
        next(iter_batches(path, on_bad_row="skip"))
    assert max(sizes) < 4


def tree(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, [{"text": name}])
    return folder


@pytest.mark.parametrize("pattern", ["", "*", "**/*.jsonl", "**"])
def test_a_folder_gives_its_data_by_name_and_not_what_lies_beside_it(pattern, tmp_path):
    beside = ["README.md", "LICENSE.txt", "dataset_infos.json", ".cache/x.jsonl", "data/._a.jsonl", "_SUCCESS"]
    folder = tree(tmp_path / "set", "data/b.jsonl", "data/a.jsonl", *beside)
    assert load_data(folder / pattern)["text"][:] == ["data/a.jsonl", "data/b.jsonl"]


def test_splits_are_never_mixed_unasked(tmp_path):
    folder = tree(tmp_path / "set", "train-0.jsonl", "latest.jsonl", "test/0.jsonl", "x_val.jsonl")
    names = {split: [path.name for path in paths] for split, paths in splits_of(folder).items()}
    assert names == {"train": ["latest.jsonl", "train-0.jsonl"], "test": ["0.jsonl"], "validation": ["x_val.jsonl"]}
    with pytest.raises(DataError, match="several splits"):
        load_data(folder)
    assert len(load_data(folder / "**/*.jsonl")) == 4


def test_saved_datasets_load_in_place(tmp_path):
    dataset = Dataset.from_dict({"text": list("abc")})
    DatasetDict(train=dataset, holdout=dataset).save_to_disk(tmp_path / "both", num_shards={"train": 2, "holdout": 1})
    DatasetDict(train=dataset).save_to_disk(tmp_path / "one")
    assert len(load_data(tmp_path / "both" / "train").cache_files) == 2
    assert load_data([tmp_path / "both" / "train", tmp_path / "one"])["text"][:] == list("abcabc")
    with pytest.raises(DataError, match=r"several splits: train .* holdout"):
        load_data(tmp_path / "both")


def test_paths_that_give_no_data_say_why(tmp_path):
    tree(tmp_path, "notes/README.md", "copies/a.jsonl", "copies/a.csv")
    os.mkfifo(tmp_path / "pipe.jsonl")
    causes = {
        "notes": "no data file",
        "copies": "several formats",
        "pipe.jsonl": "is a pipe",
        "x*": "No file or folder",
    }
    for name, cause in causes.items():
        with pytest.raises(DataError, match=cause):
            load_data(tmp_path / name)
    with pytest.raises(DataError, match="No data file was given"):
        load_data([])
    with pytest.raises(ValueError, match="must be 'error' or 'skip'"):
        load_data(tmp_path, on_bad_row="ignore")


def test_a_mistyped_path_is_not_taken_for_a_hub_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tree(tmp_path, "mine/a.jsonl"))
    assert all(map(is_path, ["mine", "data/typo.jsonl.gz", "./typo", "~/typo", "data/*", "a/b/c", "s3://a/b"]))
    assert not any(map(is_path, ["trl-lib/Capybara", "imdb", "org/name-v1.5"]))


def test_small_files_share_their_batches_and_keep_their_names(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    rows = [{"text": f"{number} " * 1500, "note": "late" if number > 290 else None} for number in range(300)]
    for number, row in enumerate(rows):
        (folder / f"{number:03}.json").write_text(json.dumps(row))
    loaded = load_data(folder)
    assert loaded.to_list() == rows and loaded.data["text"].num_chunks <= 3
    assert locate_row(loaded, 299) == f"{folder / '299.json'} line 1"
