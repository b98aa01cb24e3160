"""Random trees, cut and packed in every way: the branches of the rows are the plain examples."""

from collections import Counter

import numpy as np
import pytest

from arrowfeed.core.names import BRANCH_STARTS, IGNORED, TREE_IDS
from arrowfeed.core.ragged import Ragged
from arrowfeed.rows.best_fit import plan_best_fit
from arrowfeed.rows.packing import Pieces
from arrowfeed.rows.tree_packing import FittedTrees
from arrowfeed.rows.trees import ExampleTrees, forest_of, plain_rows


def random_examples(rng):
    """Return ids, labels, and what each example shares with the one before. Three ids make common starts likely."""
    ids, labels, shared = [], [], []
    opening = rng.integers(3, size=rng.integers(12))
    most_branches = rng.choice([1, 7])
    for _ in range(rng.integers(1, 80 // most_branches)):
        path = opening
        for branch in range(rng.integers(most_branches) + 1):
            kept = rng.integers(len(path) // 2, len(path) + 1) if branch else len(path)
            path = np.append(path[:kept], rng.integers(3, size=rng.integers(1, 12)))
            is_trained = (rng.random(len(path)) < 0.4) & (np.arange(len(path)) >= kept)
            ids.append(path)
            labels.append(np.where(is_trained, path + 10, IGNORED))
            shared.append(kept if branch else 0)
    lengths = np.array([len(path) for path in ids])
    ids, labels = (Ragged.from_lengths(np.concatenate(own).astype(np.int32), lengths) for own in (ids, labels))
    return ids, labels, np.array(shared)


def trees_of(ids, labels, shared, pieces):
    def tails(at, starts):
        firsts = ids.offsets[pieces.rows[at]]
        bounds = firsts + pieces.starts[at] + starts, firsts + pieces.stops[at]
        return ids.gather(*bounds), labels.gather(*bounds).values

    return ExampleTrees.of(pieces, shared, tails)


def rows_of(trees, layout):
    return trees.table(layout.rows, layout.starts[layout.rows.values]).to_pylist()


@pytest.mark.parametrize("layout", ["one_to_a_row", "packed", "packed_with_shared_starts"])
@pytest.mark.parametrize(("packing", "mode"), [(None, "keep_start"), (None, "keep_end"), ("bfd_split", "keep_start")])
def test_the_branches_are_the_plain_examples_and_no_row_is_too_large(layout, packing, mode):
    saved = 0
    for seed in range(120):
        rng = np.random.default_rng(seed)
        ids, labels, shared = random_examples(rng)
        capacity = int(rng.integers(1, 70))
        pieces = Pieces.limited(ids.lengths, capacity, packing, mode)
        pieces = pieces.take(rng.random(len(pieces.rows)) < 0.9)
        kept = np.flatnonzero(rng.random(len(pieces.rows)) < 0.9)
        trees = trees_of(ids, labels, shared, pieces).take(kept)
        fitted = FittedTrees(trees, capacity)
        arguments = () if layout == "one_to_a_row" else (seed, np.zeros(len(fitted.sizes), int))
        rows = rows_of(trees, getattr(fitted, layout)(*arguments))

        expected = Counter()
        for row, start, stop in zip(*(own[kept] for own in (pieces.rows, pieces.starts, pieces.stops)), strict=True):
            expected[tuple(ids[row][start:stop]), (IGNORED, *labels[row][start + 1 : stop])] += 1
        branches = [branch for row in rows for branch in plain_rows(row)]
        assert Counter((tuple(own["input_ids"]), tuple(own["labels"])) for own in branches) == expected
        for row in rows:
            assert 0 < len(row[TREE_IDS]) <= capacity
            assert {row["labels"][first] for first in forest_of(row).offsets[:-1]} == {IGNORED}
        if arguments:
            assert len(rows) <= len(plan_best_fit(fitted.sizes, capacity, seed))
        saved += pieces.lengths[kept].sum() - sum(len(row[TREE_IDS]) for row in rows)
    assert saved > 1000


def unsplit(examples):
    """Only the last token of each example is trained."""
    ids = Ragged.from_lengths(np.concatenate(examples).astype(np.int32), np.array([len(own) for own in examples]))
    labels = np.full(len(ids.values), IGNORED)
    labels[ids.offsets[1:] - 1] = 1
    return trees_of(ids, ids.with_values(labels), np.zeros(len(ids), int), Pieces.whole(ids.lengths))


def test_scattered_rollouts_of_a_task_share_a_row_and_its_prompt():
    trees = unsplit([[*[task] * 20, 100 + rollout, 1] for rollout in range(4) for task in range(10)])
    fitted = FittedTrees(trees, 28)
    rows, again, other = (rows_of(trees, fitted.packed_with_shared_starts(seed, np.zeros(40))) for seed in (0, 0, 1))
    assert [row[BRANCH_STARTS] for row in rows] == [[0, 20, 20, 20]] * 10
    assert rows == again != other
    assert fitted.share_of_common_starts() == 600 / 880


def test_examples_with_one_system_prompt_fill_their_rows():
    rng = np.random.default_rng(0)
    trees = unsplit([[*range(300), *rng.integers(10**6, size=rng.integers(50, 500))] for _ in range(500)])
    rows = rows_of(trees, FittedTrees(trees, 1024).packed_with_shared_starts(0, np.zeros(500)))
    sizes = [len(row[TREE_IDS]) for row in rows]
    assert sum(sizes) == trees.depths.sum() - 300 * (500 - len(rows))
    assert 0.98 * 1024 < np.mean(sizes) < max(sizes) <= 1024


def test_a_large_tree_is_divided_where_the_least_is_repeated():
    examples = [[*range(10 * turns), 99, 1] for turns in range(1, 7)]
    plain = unsplit(examples)
    trees = ExampleTrees(np.arange(0, 60, 10), plain.depths, plain.examples, plain.tails)
    assert FittedTrees(trees, 68).sizes.tolist() == [24, 68]
