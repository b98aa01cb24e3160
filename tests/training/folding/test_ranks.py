"""Folding on two real processes, which run every case once."""

import json

import pytest

from tests.support import run_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(2, "-m", "tests.training.folding.ranks_script", folder, env={"ARROWFEED_CACHE": str(folder)})
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_a_leak_on_one_rank_stops_folding_on_all(ranks):
    assert all(rank["leak"]["folding"].startswith("off, because one answer") for rank in ranks)


def test_a_model_sharded_with_fsdp2_gets_stocks_gradients(ranks):
    for folded, plain in (rank["sharded"] for rank in ranks):
        assert folded["gradients"] == pytest.approx(plain["gradients"], abs=1e-4)
        assert max(folded["shares"]) < 0.9
