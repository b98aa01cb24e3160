import numpy as np
import pytest

from arrowfeed.rows.best_fit import plan_best_fit
from arrowfeed.rows.images import pieces_between, plan_with_images

IMAGES = [(2, 6), (6, 10), (14, 18)]


@pytest.mark.parametrize(
    ("max_length", "max_images", "mode", "expected"),
    [
        (5, None, "keep_start", []),
        (6, None, "keep_start", [(0, 6)]),
        (9, None, "keep_start", [(0, 6)]),
        (13, None, "keep_start", [(0, 13)]),
        (None, 2, "keep_start", [(0, 14)]),
        (13, None, "keep_end", [(10, 20)]),
        (5, None, "keep_end", []),
        (7, None, "split", [(0, 6), (6, 13), (13, 20)]),
        (20, 1, "split", [(0, 6), (6, 14), (14, 20)]),
        (3, None, "split", []),
    ],
)
def test_a_cut_falls_between_images(max_length, max_images, mode, expected):
    assert pieces_between(20, IMAGES, max_length, max_images, mode) == expected


@pytest.mark.parametrize("seed", range(30))
def test_each_example_is_in_one_row_within_both_budgets(seed):
    rng = np.random.default_rng(seed)
    count, capacity, most = rng.integers(1, 200), int(rng.integers(8, 300)), [None, 1, 3, 8][seed % 4]
    lengths, images = rng.integers(1, rng.integers(2, capacity + 2), count), rng.integers(0, (most or 5) + 1, count)
    plan = plan_with_images(lengths, images, capacity, most, seed)
    assert sorted(plan.values) == list(range(count))
    for row in range(len(plan)):
        assert 0 < lengths[plan[row]].sum() <= capacity
        assert most is None or images[plan[row]].sum() <= most
    assert most or len(plan) <= len(plan_best_fit(lengths, capacity, seed))


def test_rows_are_full_where_best_fit_leaves_gaps():
    lengths = np.random.default_rng(0).integers(880, 1300, 3000)
    fills = [
        lengths.sum() / 8192 / len(plan)
        for plan in (plan_best_fit(lengths, 8192, 0), plan_with_images(lengths, lengths * 0 + 1, 8192, None, 0))
    ]
    assert fills[0] < 0.96 < 0.985 < fills[1]


@pytest.mark.parametrize("most", [2, 6])
def test_text_fills_the_room_that_the_budget_of_images_leaves(most):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 2, 3000)
    lengths = np.where(images, rng.integers(70, 120, 3000), rng.integers(20, 900, 3000))
    fewest = max(lengths.sum() / 2048, images.sum() / most)
    assert len(plan_with_images(lengths, images, 2048, most, 0)) < 1.03 * fewest


@pytest.mark.parametrize("most", [None, 64, 600])
def test_long_rows_of_short_examples_reach_one_of_the_budgets(most):
    lengths = np.random.default_rng(0).integers(100, 300, 20_000)
    fewest = max(lengths.sum() / 32_768, len(lengths) / (most or np.inf))
    assert len(plan_with_images(lengths, np.ones_like(lengths), 32_768, most, 0)) < 1.02 * fewest + 1
