"""Branches give back the plain examples that they were made of."""

import numpy as np
import pytest

from arrowfeed.core.ragged import Ragged
from arrowfeed.rows.branches import Branches, shareable
from arrowfeed.rows.packing import Pieces


@pytest.mark.parametrize("seed", range(20))
def test_any_piece_of_a_branch_is_that_of_its_plain_example(seed):
    rng, rows = np.random.default_rng(seed), [np.empty(0, np.int32)]
    for _ in range(40):
        start = rows[-1][: rng.integers(len(rows[-1]) // 2, len(rows[-1]) + 1)]
        rows.append(np.append(start, rng.integers(0, 3, rng.integers(0, 12))).astype(np.int32))
    ids = Ragged.from_lengths(np.concatenate(rows), np.array(list(map(len, rows))))
    trained, owners = rng.random(len(ids.values)) < 0.03, np.cumsum(rng.random(len(ids)) < 0.1)
    shared = shareable(ids, trained, owners)
    assert shared.any()
    assert not shared[np.diff(owners, prepend=-1) > 0].any()
    examples = rng.integers(0, len(ids), 100)
    starts, stops = np.sort(rng.integers(0, ids.lengths[examples] + 1, (2, 100)), axis=0)
    for whole, read in ((ids, Branches(shared).ids), (ids.with_values(trained), Branches(shared).flags)):
        found = read(whole.slice_rows(shared, ids.lengths), Pieces(examples, starts, stops))
        expected = whole.take(examples).slice_rows(starts, stops)
        assert (found.values.tolist(), found.offsets.tolist()) == (expected.values.tolist(), expected.offsets.tolist())
