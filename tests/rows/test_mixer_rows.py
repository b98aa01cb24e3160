"""The rows that a recurrent layer sees hold each folded token after its own prefix, in its own column."""

import numpy as np

from arrowfeed.rows.folding import plan_fold
from arrowfeed.rows.mixer_rows import plan_mixer_rows


def random_batch(rng):
    """Rows of few kinds of token share much, and some are empty, repeated or the start of another."""
    rows, columns = rng.integers(1, 9), np.arange(600)
    ids = rng.integers(0, 2, (rows, 3)).repeat(200, axis=1)
    firsts, stops = rng.choice([0, 0, 7, 120], (rows, 1)), rng.choice([7, 20, 150, 210, 290, 450, 600], (rows, 1))
    stops[0] = 210
    return ids, (columns >= firsts) & (columns < stops)


def test_a_running_sum_over_the_rows_equals_that_over_the_padded_batch():
    rng = np.random.default_rng(0)
    for _ in range(200):
        ids, real = random_batch(rng)
        fold = plan_fold(ids, real)
        rows = plan_mixer_rows(fold)
        masked = ids.ravel()[fold.sources][rows.inputs] * (rows.mask if rows.mask.size else 1)
        projected = 3 * masked.ravel()[rows.firsts] + 1  # A linear layer with a bias.
        mixed = projected[rows.places].cumsum(axis=1).ravel()[rows.firsts]
        found = np.append(mixed[: fold.padding_token], 0)[fold.places]
        assert (found == (3 * ids * real + 1).cumsum(axis=1) * real).all()
        assert len(projected) <= len(fold.sources) + real.argmax(axis=1).max()
