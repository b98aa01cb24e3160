"""The rows that a recurrent layer sees hold each folded token after its own prefix, in its own column."""

import numpy as np
import pytest

from arrowfeed.rows.folding import plan_fold
from arrowfeed.rows.mixer_rows import plan_mixer_rows


def random_batch(rng):
    """Rows of few kinds of token share much, and some are empty, repeated or the start of another."""
    rows, columns = rng.integers(1, 9), np.arange(600)
    ids = rng.integers(0, 2, (rows, 3)).repeat(200, axis=1)
    firsts, stops = rng.choice([0, 0, 7, 120], (rows, 1)), rng.choice([7, 20, 150, 210, 290, 450, 600], (rows, 1))
    stops[0] = 210
    return ids, (columns >= firsts) & (columns < stops)


@pytest.mark.parametrize("most_groups", [1, 4])
def test_a_running_sum_over_the_groups_equals_that_over_the_padded_batch(most_groups):
    rng, counts = np.random.default_rng(0), set()
    for _ in range(200):
        ids, real = random_batch(rng)
        fold = plan_fold(ids, real)
        groups, order = plan_mixer_rows(fold, most_groups)
        folded, projected, mixed = ids.ravel()[fold.sources], np.empty(0), []
        for group in groups:
            masked = folded[group.inputs] * (group.mask if group.mask.size else 1)
            projected = np.append(projected, 3 * masked.ravel()[group.new] + 1)  # A linear layer with a bias.
            mixed.extend(projected[group.places].cumsum(axis=1).ravel()[group.new])
        found = np.append(mixed, 0)[order][fold.places]
        assert (found == (3 * ids * real + 1).cumsum(axis=1) * real).all()
        assert len(projected) <= len(fold.sources) + real.argmax(axis=1).max()
        assert all(len(group.new) for group in groups)
        counts.add(len(groups))
    assert min(counts) == 1 and max(counts) == most_groups


@pytest.mark.parametrize(
    ("lengths", "shapes"),
    [([1000, 90, 100, 980, 500], [(2, 100), (1, 500), (2, 1000)]), ([100, 90, 80], [(3, 100)])],
)
def test_rows_of_like_length_form_a_group_where_that_saves_enough(lengths, shapes):
    real = np.arange(1024) < np.array(lengths)[:, None]
    groups, _ = plan_mixer_rows(plan_fold(np.indices(real.shape)[0], real), most_groups=4)
    assert [group.places.shape for group in groups] == shapes
