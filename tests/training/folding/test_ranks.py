"""Folding and balancing on two real processes, which run every case once."""

import json

import numpy as np
import pytest
from accelerate.data_loader import BatchSamplerShard
from datasets import Dataset
from torch.utils.data import BatchSampler

import arrowfeed
from arrowfeed.training.balancing import BalancedBatches, break_even, example_costs
from tests.support import run_ranks
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import trainer_of


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(2, "-m", "tests.training.folding.ranks_script", folder, env={"ARROWFEED_CACHE": str(folder)})
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", ["DPO", "SFT", "packed"])
def test_balanced_ranks_reach_the_weights_of_unbalanced_ones_and_resume_exactly(ranks, case):
    for plain, balanced, resumed in (rank[case].values() for rank in ranks):
        assert balanced["weights"] == pytest.approx(plain["weights"], abs=1e-5)
        assert balanced["tokens"] != plain["tokens"]
        assert resumed["weights"] == balanced["weights"]
        assert resumed["tokens"] == balanced["tokens"][-len(resumed["tokens"]) :]


def test_the_ranks_work_is_closer_when_balanced(ranks):
    def gap(run):
        return np.abs(np.subtract(*(rank["SFT"][run]["tokens"] for rank in ranks))).sum()

    assert gap("balanced") < gap("plain")


def test_a_leak_on_one_rank_stops_folding_on_all(ranks):
    assert all(rank["leak"]["folding"].startswith("off, because one answer") for rank in ranks)


def test_a_model_sharded_with_fsdp2_gets_stocks_gradients(ranks):
    for folded, plain in (rank["sharded"] for rank in ranks):
        assert folded["gradients"] == pytest.approx(plain["gradients"], abs=1e-4)
        assert max(folded["shares"]) < 0.9


@pytest.mark.parametrize("examples", [3, 23, 24, 29, 41])
@pytest.mark.parametrize(("drop_last", "pads"), [(False, True), (True, True), (False, False)])
def test_every_step_has_the_examples_that_accelerate_would_give_it(examples, drop_last, pads):
    def steps(sampler):
        shards = [list(BatchSamplerShard(sampler, 3, rank, even_batches=pads)) for rank in range(3)]
        return [sorted(row for own in shards for batch in own[at : at + 2] for row in batch) for at in range(0, 10, 2)]

    rng = np.random.default_rng(0)
    plain = BatchSampler(rng.permutation(examples).tolist(), 2, drop_last)
    assert steps(BalancedBatches(plain, rng.random(examples).take, 3, 2, pads=pads)) == steps(plain)


def test_costs_follow_documents_shared_prompts_and_the_models_sizes():
    config = tiny().config
    assert break_even(config) == 32 * (2 * 8 * 6 + 3 * 32) / 32
    packed = Dataset.from_dict({"input_ids": [[0] * 96] * 2, "seq_lengths": [[96], [48, 48]]})
    assert example_costs(packed, config, None)(np.arange(2)).tolist() == [96 + 48, 96 + 24]
    pairs = Dataset.from_dict({"chosen_ids": [[1] * 48 + [2] * 48], "rejected_ids": [[1] * 48 + [3] * 48]})
    assert example_costs(pairs, config, None)(np.arange(1)).tolist() == [2 * (96 + 48) - (48 + 12)]


REFUSED = {
    "KL term": ("KTO", {}),
    "'aot'": ("DPO", {"loss_type": ["aot"]}),
    "'sft'": ("DPO", {"loss_type": ["sigmoid", "sft"]}),
    "auxiliary loss": ("DPO", {"family": "mixtral"}),
    "not known ahead": ("GRPO", {}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_loss_that_depends_on_who_shares_a_batch_is_refused(small, tmp_path, reason):
    kind, settings = REFUSED[reason]
    with pytest.raises(ValueError, match=f"balance_ranks cannot be used here: .*{reason}"):
        trainer_of(arrowfeed, kind, small, tmp_path, balance_ranks=True, **settings)
