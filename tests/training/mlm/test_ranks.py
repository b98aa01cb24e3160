"""Two real processes."""

import json

import pytest

from tests.support import ROOT, run_ranks
from tests.training.mlm.ranks_script import run


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(2, ROOT / "tests/training/mlm/ranks_script.py", folder, env={"ARROWFEED_CACHE": str(folder / "cache")})
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("kind", ["streaming_mlm", "iterable_mlm"])
def test_ranks_train_on_rows_of_their_own_and_resume_exactly(ranks, kind):
    assert len({tuple(row) for rank in ranks for row in rank[kind][0]["seen"]}) == 20
    for whole, resumed in (rank[kind] for rank in ranks):
        assert resumed["seen"] == whole["seen"][4:]
        assert resumed["weights"] == whole["weights"] == ranks[0][kind][0]["weights"]


def test_two_ranks_give_the_weights_and_metrics_of_one_with_twice_the_batch(ranks, tmp_path):
    one, two = run(tmp_path, per_device_train_batch_size=4), ranks[0]["streaming_mlm"][0]
    assert two["weights"] == pytest.approx(one["weights"], abs=1e-4)
    assert two["accuracies"] == one["accuracies"]
    for name in ("eval_loss", "eval_masked_accuracy"):
        assert two["metrics"][name] == pytest.approx(one["metrics"][name], abs=1e-4)
