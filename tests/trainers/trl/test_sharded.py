"""Models on two real processes: FSDP2 with the weights loaded on rank 0 only, and a cache folder for each rank."""

import json
import re

import numpy as np
import pytest

from tests.support import is_at_least, run_ranks
from tests.trainers.trl.both import stock
from tests.trainers.trl.test_reference_logps import precomputed


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    run_ranks(2, "-m", "tests.trainers.trl.sharded_script", folder, env={"ARROWFEED_CACHE": str(folder)})
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    return {case: (first[case], second[case]) for case in first}


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_reference_log_probabilities_need_no_shared_folder(ranks, small, kind):
    expected, _ = precomputed(small, kind, side=stock)
    for runs in ranks[kind]:
        assert [ran for _, ran in runs] == [True, False, False]
        for values, _ in runs:
            np.testing.assert_allclose(values, expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["jamba", "rwkv", "recurrent_gemma"])
def test_every_rank_refuses_a_sharded_model_that_leaks(ranks, name):
    assert all(re.match(f"{name} models (let packed|cannot run packed)", str(error)) for error in ranks[name])


def test_the_probe_does_not_change_how_a_sharded_model_trains(ranks):
    assert ranks["qwen3"] == ranks["unchecked"]
    assert min(ranks["qwen3"]) > 0


@pytest.mark.parametrize(("name", "first_position"), [("electra", 0), ("camembert", 2)])
def test_an_encoder_packs_on_ranks_that_start_without_weights(ranks, name, first_position):
    assert [(loss > 0, position) for loss, position in ranks[name]] == [(True, first_position)] * 2


def test_every_rank_refuses_a_sharded_encoder_that_leaks(ranks):
    # Earlier releases of transformers fail on the mask, so the model is refused before it can leak.
    reason = (
        "one document changes the states of another" if is_at_least("transformers", 5, 27) else "cannot be isolated"
    )
    assert all(reason in error for error, _ in ranks["convbert"])
