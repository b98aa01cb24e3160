import numpy as np
import pytest

from arrowfeed.rows.best_fit import plan_best_fit


def one_at_a_time(lengths, capacity):
    """The textbook algorithm. Returns how full each row is."""
    rows = []
    for length in sorted(lengths, reverse=True):
        fitting = [row for row, used in enumerate(rows) if used + length <= capacity]
        if fitting:
            rows[max(fitting, key=rows.__getitem__)] += length
        else:
            rows.append(length)
    return sorted(rows)


@pytest.mark.parametrize("seed", range(40))
def test_the_plan_is_best_fit_decreasing(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.integers(1, 60))
    lengths = rng.integers(1, rng.integers(1, capacity + 1) + 1, rng.integers(1, 200))
    plan = plan_best_fit(lengths, capacity, seed)
    assert sorted(plan.values) == list(range(len(lengths)))
    assert sorted(lengths[plan[row]].sum() for row in range(len(plan))) == one_at_a_time(lengths, capacity)


def test_a_case_where_parts_pack_better_than_the_whole_gets_the_parts():
    lengths = np.array([4, 3, 3, 4, 3, 3])
    assert len(plan_best_fit(lengths, 10, 0)) == 3
    assert len(plan_best_fit(lengths, 10, 0, batches=np.array([0, 0, 0, 1, 1, 1]))) == 2


def test_the_order_follows_the_seed_and_not_the_lengths():
    lengths = np.random.default_rng(0).integers(1, 100, 5000)
    first, again, other = (plan_best_fit(lengths, 100, seed) for seed in (1, 1, 2))
    assert first.values.tolist() == again.values.tolist() != other.values.tolist()
    longest = lengths[first.values[first.offsets[:-1]]]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.1
