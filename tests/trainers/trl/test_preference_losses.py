"""DPO, KTO and reward training weight and record each example's loss as a loop over stock TRL's loss does."""

import warnings

import pytest

from tests.trainers.trl.preference_runs import weighted, weighted_rows


def test_ktos_balance_is_judged_by_the_weights(small, tmp_path):
    rows = weighted_rows("KTO", 6)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The data has")
        weighted("KTO", small, tmp_path, [row | {"w": 1 if row["label"] else 2} for row in rows])
    advice = r"4 desirable and 2 undesirable examples, whose weights add up to 2 and 4\. .* between 2\.00 and 2\.67"
    with pytest.warns(UserWarning, match=advice):
        weighted("KTO", small, tmp_path, [row | {"w": 0.5 if row["label"] else 2} for row in rows])
    with pytest.warns(UserWarning, match=r"4 desirable and 2 undesirable examples\. .* between 0\.50 and 0\.67"):
        weighted("KTO", small, tmp_path, [row | {"w": 1} for row in rows])
