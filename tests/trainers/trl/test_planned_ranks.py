"""`max_batch_tokens` and `balance_ranks` on two real processes, which run every case once."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import run_ranks
from tests.trainers.trl import weighted

RESUMED = ["DPO, budget", "SFT, both", "DPO, balance", "stream, both"]
SHARDED = ["FSDP2, SFT", "FSDP2, DPO with LoRA"]
CASES = [*RESUMED, "Reward, budget", "SFT, balance", "packed, balance", "uneven, budget", *SHARDED]
CASES += ["mean, balance", "mean, both"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(2, "-m", "tests.trainers.trl.planned_ranks_script", folder, env={"ARROWFEED_CACHE": str(folder)})
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_each_step_has_the_gradient_and_the_loss_of_stock_trl(ranks, case):
    for stock, planned in ((rank[case]["stock"], rank[case]["planned"]) for rank in ranks):
        errors = np.linalg.norm(np.subtract(planned["gradients"], stock["gradients"]), axis=1)
        assert (errors < 1e-4 * np.linalg.norm(stock["gradients"], axis=1)).all()
        assert planned["losses"] == pytest.approx(stock["losses"], abs=1e-4)
        assert planned["passes"] != stock["passes"]
        assert planned["is_sharded"] == (case in SHARDED)
    assert len({len(rank[case]["planned"]["passes"]) for rank in ranks}) == 1


@pytest.mark.parametrize("case", RESUMED)
def test_a_resumed_run_has_the_very_same_gradients(ranks, case):
    for planned, resumed in ((rank[case]["planned"], rank[case]["resumed"]) for rank in ranks):
        assert 0 < len(resumed["gradients"]) < len(planned["gradients"])
        assert resumed["gradients"] == planned["gradients"][-len(resumed["gradients"]) :]


def test_means_over_examples_are_stocks_when_the_ranks_passes_have_other_sizes(ranks):
    rows = [[count for count, _ in rank["DPO, budget"]["planned"]["passes"]] for rank in ranks]
    assert rows[0] != rows[1]
    stock, planned = (ranks[0]["DPO, budget"][run]["first"] for run in ("stock", "planned"))
    for name in ("num_tokens", "rewards/margins", "rewards/accuracies", "logps/chosen"):
        assert planned[name] == pytest.approx(stock[name], abs=1e-3)


def test_balanced_ranks_keep_their_batch_size_and_have_closer_work(ranks):
    stock, balanced = (
        np.array([rank["SFT, balance"][run]["passes"] for rank in ranks]) for run in ("stock", "planned")
    )
    assert (balanced[..., 0] == 3).all()
    assert np.ptp(balanced[..., 1], axis=0).sum() < np.ptp(stock[..., 1], axis=0).sum()


def test_all_ranks_name_an_example_that_one_of_them_meets(ranks):
    assert ranks[0]["too long"] == ranks[1]["too long"]
    assert "max_batch_tokens is 80" in ranks[0]["too long"]


@pytest.mark.parametrize("case", ["weights", "weights, both", "FSDP2, weights"])
def test_weights_give_the_gradient_of_a_plain_loop_and_each_source_has_its_loss_alone(ranks, small, tmp_path, case):
    rows = weighted.trainer_on(weighted.mixture(tmp_path), small, tmp_path).train_dataset
    _, expected = weighted.plain_loop(rows, weighted.weights_as_said(small), within="layers")
    for rank in ranks:
        weighted.assert_close(torch.tensor(rank[case]["gradient"]), expected)
    for alias in weighted.SOURCES:
        assert ranks[0][case]["log"][f"{alias}_loss"] == pytest.approx(weighted.alone(alias)[0], abs=1e-4)
    assert weighted.recorded(Path(ranks[0][case]["folder"]))["line"].tolist() == [1, 2, 3, 4] * 2
