import numpy as np
import pytest

from arrowfeed.rows.balancing import deal
from arrowfeed.rows.folding import plan_fold


@pytest.mark.parametrize("seed", range(40))
def test_each_distinct_prefix_is_one_token_and_spreads_back_to_its_rows(seed):
    rng = np.random.default_rng(seed)
    ids, columns = rng.integers(0, 2, (9, 7)) * 256, np.arange(7)
    mask = (columns >= rng.integers(0, 2, (9, 1))) & (columns < rng.integers(0, 8, (9, 1)))
    fold = plan_fold(ids, mask)
    prefixes = {}
    for row, column in np.argwhere(mask):
        prefix = tuple(np.where(mask, ids, -1)[row, : column + 1])
        assert prefixes.setdefault(prefix, fold.places[row, column]) == fold.places[row, column]
    assert sorted(prefixes.values()) == list(range(len(fold.sources) - 1))
    assert (ids.ravel()[fold.sources][fold.places] == ids)[mask].all()
    assert ((fold.sources % 7)[fold.places] == columns)[mask].all()


def test_a_hole_in_a_row_or_an_empty_batch_is_not_folded():
    assert plan_fold(np.ones((2, 3)), np.array([[1, 0, 1], [1, 1, 1]])) is None
    assert plan_fold(np.ones((2, 3)), np.zeros((2, 3))) is None


@pytest.mark.parametrize("batches", [8, 64])
def test_dealing_keeps_every_example_and_evens_the_batches(batches):
    rng, ratios = np.random.default_rng(0), []
    for _ in range(20):
        costs = np.minimum(rng.lognormal(5.8, 0.7, 4 * batches), 1024)
        dealt = deal(costs, batches)
        assert dealt.shape == (batches, 4) and sorted(dealt.ravel()) == list(range(4 * batches))
        ratios.append([totals.max() / totals.mean() for totals in (costs[dealt].sum(1), costs.reshape(-1, 4).sum(1))])
    after, before = np.mean(ratios, axis=0)
    assert after < 1.05 < 1.3 < before


@pytest.mark.parametrize("seed", range(10))
def test_without_sharing_each_real_token_is_its_own(seed):
    rng = np.random.default_rng(seed)
    mask = np.arange(7) < rng.integers(1, 8, (9, 1))
    fold = plan_fold(np.ones((9, 7), int), mask, shares=False)
    assert sorted(fold.places[mask]) == list(range(fold.padding_token))
