"""Two real processes in one process group. They run every case once, and each test reads its part."""

import json

import pytest

from arrowfeed.core.parallel import thread_count
from tests.engine.jobs import SHARD_BYTES, texts
from tests.support import run_ranks
from tests.trainers.trl.both import ours


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(2, "-m", "tests.trainers.trl.ranks_script", folder, env={"ARROWFEED_CACHE": str(folder)})
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    return {case: (first[case], second[case]) for case in first}


@pytest.fixture
def alone(small, monkeypatch):
    monkeypatch.setattr("arrowfeed.engine.chain.SHARD_BYTES", SHARD_BYTES)
    monkeypatch.setattr("arrowfeed.engine.chain.PACKED_ROWS", 1)
    return ours(texts(), small, packing=True, max_length=128).train_dataset.to_list()


@pytest.mark.parametrize("case", ["shared", "separate", "slow"])
def test_every_rank_has_the_rows_of_a_single_process(ranks, alone, case):
    assert [seen["rows"] for seen in ranks[case]] == [alone, alone]


def test_ranks_that_share_a_cache_share_the_work(ranks):
    built = [seen["shards_built"] for seen in ranks["shared"]]
    assert min(built) > 0
    assert sum(built) == ranks["shared"][0]["shards"]
    tokenized = [seen["tokenized"] for seen in ranks["shared"]]
    assert (min(tokenized) > 0, sum(tokenized)) == (True, len(texts()))


def test_a_bad_row_ends_every_rank_with_its_error(ranks):
    assert all(error.startswith("DataError: row 3500, column 'text'") for error in ranks["bad row"])


def test_a_crash_on_one_rank_ends_the_other(ranks):
    assert ranks["crash"] == (
        "RankError: Rank 1 failed: ZeroDivisionError: division by zero",
        "ZeroDivisionError: division by zero",
    )


def test_each_rank_resumes_its_own_part_of_a_stream(ranks):
    for first, second in zip(*ranks["streams"], strict=True):
        assert (first["resumed"], second["resumed"]) == (first["whole"][9:], second["whole"][9:])
        assert not any(batch in second["whole"][:3] for batch in first["whole"][:3])


def test_ranks_on_one_node_divide_its_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(16), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert thread_count() == 2
