"""`pack_dataset` against TRL's, and `truncate_dataset` against slicing."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset, DatasetDict, IterableDataset, concatenate_datasets, load_from_disk

from arrowfeed import DataError, pack_dataset, truncate_dataset


def tokens(seed, rows=300):
    rng = np.random.default_rng(seed)
    ids = [rng.integers(0, 999, rng.integers(1, 50)).tolist() for _ in range(rows)]
    return Dataset.from_dict({"input_ids": ids, "mask": [[token % 2 == 0 for token in row] for row in ids]})


def documents(packed):
    return sorted(
        (row["input_ids"][start:stop], row["mask"][start:stop])
        for row in packed
        for start, stop in pairwise(accumulate(row["seq_lengths"], initial=0))
    )


VIEWS = {
    "plain": lambda data: data,
    "sliced": lambda data: data.select(range(11, 200)),
    "shuffled": lambda data: data.shuffle(seed=0),
    "chunked": lambda data: concatenate_datasets([data, data.select(range(5, 50))]),
    "streamed": lambda data: data.to_iterable_dataset(),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("strategy", ["bfd", "bfd_split"])
def test_best_fit_holds_trls_documents_in_no_more_rows(strategy, view):
    data = VIEWS[view](tokens(len(view)))
    ours, theirs = list(pack_dataset(data, 32, strategy)), list(trl.pack_dataset(data, 32, strategy))
    assert documents(ours) == documents(theirs)
    assert len(ours) <= len(theirs)
    assert max(len(row["input_ids"]) for row in ours) == 32


@pytest.mark.parametrize("view", VIEWS)
def test_wrapped_rows_are_the_tokens_in_order(view):
    data = VIEWS[view](tokens(0))
    flat = [token for row in data for token in row["input_ids"]]
    packed = [row["input_ids"] for row in pack_dataset(data, 32, "wrapped")]
    assert packed == [flat[start : start + 32] for start in range(0, len(flat), 32)]


def test_best_fit_looks_beyond_a_thousand_rows():
    data = Dataset.from_dict({"input_ids": [[1] * 7] * 1000 + [[2] * 3] * 1000})
    assert (len(pack_dataset(data, 10)), len(trl.pack_dataset(data, 10))) == (1000, 1334)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("mode", "kept"), [("keep_start", slice(9)), ("keep_end", slice(-9, None))])
def test_truncation_cuts_lists_and_keeps_other_columns(mode, kept, view):
    data = VIEWS[view](tokens(1).add_column("name", ["a long name, not a list"] * 300))
    expected = [row | {"input_ids": row["input_ids"][kept], "mask": row["mask"][kept]} for row in data]
    assert list(truncate_dataset(data, 9, mode=mode)) == expected


@pytest.mark.parametrize("view", ["plain", "sliced", "shuffled", "chunked"])
def test_a_result_with_the_same_columns_is_what_the_constructor_would_make(view, tmp_path):
    tokens(2).save_to_disk(tmp_path / "source")
    source = VIEWS[view](load_from_disk(tmp_path / "source"))
    rows = source.to_list()
    result = truncate_dataset(source, 9)
    constructed = Dataset(result.data.table, source.info, source.split, fingerprint=result._fingerprint)
    assert result.data.table.equals(constructed.data.table)
    compared_apart = {"_data": None, "_format_columns": None}
    assert (vars(result) | compared_apart, result.format) == (vars(constructed) | compared_apart, constructed.format)
    assert result._fingerprint != source._fingerprint

    result.save_to_disk(tmp_path / "result")
    assert load_from_disk(tmp_path / "result").to_list() == result.to_list()
    result.set_format("torch")
    result.info.description = "cut"
    del result.info.features["mask"]
    assert (source.to_list(), source.format["type"], source.description) == (rows, None, "")
    assert list(source.features) == ["input_ids", "mask"]


def test_each_kind_of_dataset_comes_back_as_that_kind():
    both = pack_dataset(DatasetDict(train=tokens(0), test=tokens(1).with_format("torch")), 64)
    assert (type(both), list(both)) == (DatasetDict, ["train", "test"])
    assert isinstance(both["test"][0]["seq_lengths"], torch.Tensor)
    assert isinstance(truncate_dataset(tokens(0).to_iterable_dataset(), 5), IterableDataset)


def test_a_large_dataset_on_disk_gets_its_result_on_disk(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr("arrowfeed.tasks.packing.PACKING_WINDOW_BYTES", 2**17)
    tokens(0, 4000).save_to_disk(tmp_path / "data")
    packed = pack_dataset(load_from_disk(tmp_path / "data"), 64)
    assert len(packed.cache_files) > 1
    assert all(file["filename"].startswith(str(cache_dir)) for file in packed.cache_files)
    assert documents(packed) == documents(trl.pack_dataset(tokens(0, 4000), 64))


def test_empty_rows_and_empty_datasets_pack_to_nothing():
    assert pack_dataset(Dataset.from_dict({"input_ids": [[], [1], None]}), 4)["seq_lengths"] == [[1]]
    assert len(pack_dataset(tokens(0).select([]), 4)) == len(truncate_dataset(tokens(0).select([]), 4)) == 0


def test_what_cannot_be_packed_is_explained():
    with pytest.raises(TypeError, match=r"\['name'\] are not"):
        pack_dataset(Dataset.from_dict({"input_ids": [[1]], "name": ["a"]}), 4)
    with pytest.raises(DataError, match="differ in length"):
        pack_dataset(Dataset.from_dict({"input_ids": [[1]], "labels": [[1, 2]]}), 4)
    with pytest.raises(ValueError, match="'ffd', but must be one of"):
        pack_dataset(tokens(0), 4, "ffd")
