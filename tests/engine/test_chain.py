"""Tokens are stored before they are cut and packed, and packing sees as many of them as it needs."""

import numpy as np
import pyarrow as pa
import pytest
import trl
from datasets import Dataset

import arrowfeed
from arrowfeed.core.ragged import offsets_of
from arrowfeed.engine import chain, keys
from arrowfeed.io import dataset_rows
from arrowfeed.io.compat import stream_of
from arrowfeed.tokens.encoder import Encoder
from tests.engine.jobs import SHARD_BYTES, prepared, texts
from tests.trainers.trl.both import documents, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:max_length=", "ignore:.*are dropped", "ignore:For .* rows")

PAIRS = [{"prompt": f"{number}? " * number, "chosen": " yes", "rejected": " no no"} for number in range(1, 30)]
CHANGES = {
    "sft": (rows_of("chat"), {"assistant_only_loss": True}, {"max_length": 48}),
    "sft packing": (rows_of("chat"), {}, {"packing": True, "max_length": 96}),
    "sft seed": (rows_of("text"), {"packing": True, "max_length": 96}, {"seed": 1, "shuffle_dataset": True}),
    "sft policy": (rows_of("text_pairs"), {"max_length": 24}, {"on_too_long": "drop"}),
    "dpo": (PAIRS, {}, {"max_length": 32}),
    "kto": (PAIRS, {}, {"max_length": 32}),
    "reward": (PAIRS, {}, {"max_length": 32}),
    "draft": (rows_of("chat"), {}, {"max_length": 64, "packing": False}),
    "mlm": (rows_of("text"), {"dataset_kwargs": {"apply_mlm_mask": False}}, {"max_length": 32, "packing": True}),
}


@pytest.mark.parametrize("case", CHANGES)
def test_another_length_packing_or_seed_tokenizes_nothing(small, monkeypatch, tmp_path, case):
    def rows(**settings):
        made = arrowfeed.prepare_dataset(Dataset.from_list(data), small, case.split()[0], **usual | settings)
        return str(list(made.dataset)), made.report

    data, usual, change = CHANGES[case]
    before, expected = rows()[0], rows(**change, prepare_cache_dir=str(tmp_path / "empty"))[0]
    monkeypatch.setattr(Encoder, "_engine", property(lambda self: pytest.fail("Something was tokenized.")))
    after, report = rows(**change)
    assert after == expected != before
    assert "tokens from the cache" in str(report)


def test_a_change_to_the_code_reaches_what_is_cached(small, monkeypatch, tmp_path):
    (file := tmp_path / "arrowfeed/chat/renderer.py").parent.mkdir(parents=True)
    monkeypatch.setattr(arrowfeed, "__file__", str(tmp_path / "arrowfeed/__init__.py"))
    monkeypatch.setattr("arrowfeed.engine.stage.code_key", keys.code_key.__wrapped__)
    seen = []
    for code in ("wrong", "wrong", "right"):
        file.write_text(code)
        seen.append("cache" in str(prepared(texts(10), small)[1]))
    assert seen == [False, True, False]


def tokenized(lengths):
    offsets = offsets_of(lengths).astype(np.int32)
    return Dataset(pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))}))


@pytest.mark.parametrize("typical", [0.01, 0.2])
@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_rows_are_full_though_a_shard_holds_few_of_them(small, monkeypatch, cache_dir, typical, strategy):
    monkeypatch.setattr(chain, "SHARD_BYTES", 2**14)
    lengths = np.random.default_rng(0).lognormal(np.log(typical * 512), 0.8, round(600 / typical)).astype(int) + 1
    rows, report = prepared(tokenized(lengths), small, max_length=512, packing=strategy)
    assert len(rows) <= len(trl.pack_dataset(tokenized(lengths), 512, strategy))
    assert report.fill > 0.995
    assert len(list(cache_dir.glob("v1/tokens/*/"))) > 2


def test_windows_grow_until_long_examples_fit_together_and_no_further(small, monkeypatch):
    monkeypatch.setattr(chain, "SHARD_BYTES", 2**14)
    even = tokenized(np.random.default_rng(0).permutation(np.arange(20_000) % 127 + 1))
    assert prepared(even, small, max_length=128, packing="bfd")[1].fill > 0.995
    assert prepared(tokenized(np.full(20_000, 80)), small, max_length=128, packing="bfd")[1].shards > 10


@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_window_over_many_shards_gives_the_rows_of_one_shard(small, monkeypatch, tmp_path, strategy, shuffle):
    data = Dataset.from_list(rows_of("text_pairs", 3500))
    settings = {"packing": True, "packing_strategy": strategy, "max_length": 400, "shuffle_dataset": shuffle}
    whole = arrowfeed.prepare_dataset(data, small, **settings, prepare_cache_dir=str(tmp_path / "whole"))
    monkeypatch.setattr(chain, "SHARD_BYTES", SHARD_BYTES)
    sharded = arrowfeed.prepare_dataset(data, small, **settings, prepare_cache_dir=str(tmp_path / "sharded"))
    assert len(list(tmp_path.glob("sharded/v1/tokens/*/"))) > 2
    assert sharded.dataset.to_list() == whole.dataset.to_list()


def test_rows_that_are_measured_a_slab_at_a_time_are_all_there(small, monkeypatch, cache_dir):
    expected = documents(prepared(texts(), small, max_length=64, packing="bfd")[0])
    monkeypatch.setattr(dataset_rows, "SLAB_ROWS", 1000)
    rows, report = prepared(texts(), small, max_length=64, packing="bfd")
    assert (documents(rows), report.rows_in) == (expected, 4000)
    assert len(list(cache_dir.glob("v1/tokens/*/"))) == 1 + 4


def test_ids_beyond_two_bytes_survive_beside_small_ones(small, monkeypatch):
    monkeypatch.setattr("arrowfeed.engine.job.CHUNK_BYTES", 16)
    ids = [[1, 2, 65_535], [3, 4], [65_536, 2**31 - 1], [5]] * 3
    assert prepared(Dataset.from_dict({"input_ids": ids}), small)[0]["labels"][:] == ids


def test_a_users_column_is_part_of_the_rows_but_not_of_the_tokens(small):
    for source in ("web", "books"):
        rows, report = prepared(texts(5).add_column("source", [source] * 5), small, columns=["text"])
        assert set(rows["source"]) == {source}
    assert "tokens from the cache" in str(report)


@pytest.mark.parametrize(("characters", "window"), [(100, 4000), (1000, 1000), (20_000, 52)])
def test_a_stream_of_long_texts_is_read_in_smaller_windows(small, monkeypatch, characters, window):
    def rows():
        while True:
            read.append(1)
            yield {"text": "a" * characters}

    monkeypatch.setattr("arrowfeed.engine.streams.WINDOW_BYTES", 2**20)
    read = []
    stream = stream_of(lambda: enumerate(rows()))
    made = arrowfeed.prepare_dataset(stream, small, packing=True, packing_strategy="bfd_split")
    read.clear()
    next(iter(made.dataset))
    assert len(read) == window
