"""Rows so large that one of TRL's batches outgrows a shard. The shards are made small instead of the rows large."""

import pytest

from tests.support import tiny_llama
from tests.trainers.trl.both import ours, stock

COLUMNS = ["prompt_ids", "completion_ids", "label", "KL_completion_ids"]
PAIRS = [{"prompt": f"{number}?", "chosen": f" a {number}", "rejected": f" b {number}"} for number in range(1100)]
LABELLED = [{"prompt": f"{number}?" * 40, "completion": f" {number}", "label": number % 2 == 0} for number in range(40)]


@pytest.mark.parametrize(("data", "shard_bytes"), [(PAIRS, 2048), (LABELLED, 128)], ids=["pairs", "neighbours"])
def test_kto_has_trls_order_and_kl_neighbours(small, monkeypatch, data, shard_bytes):
    monkeypatch.setattr("arrowfeed.engine.chain.SHARD_BYTES", shard_bytes)
    monkeypatch.setattr("arrowfeed.engine.job.CHUNK_BYTES", 4096)
    settings = {"kind": "KTO", "per_device_train_batch_size": 6, "given": {"ref_model": tiny_llama(small)}}
    mine, theirs = (side(data, small, **settings) for side in (ours, stock))
    assert mine.prepare_reports["train"].shards > 1
    assert mine.train_dataset.select_columns(COLUMNS)[:] == theirs.train_dataset.select_columns(COLUMNS)[:]
