import numpy as np
import pytest

from arrowfeed.rows.folding import plan_fold
from arrowfeed.rows.passes import Example, Limits, PassLayout, Planner


def example_of(*sequences, **others):
    return Example([np.array(each) for each in sequences], (max(map(len, sequences)),), **others)


def padded(examples):
    rows = [sequence for example in examples for sequence in example.sequences]
    ids = np.full((len(rows), max(map(len, rows))), -1)
    for row, sequence in zip(ids, rows, strict=True):
        row[: len(sequence)] = sequence
    return ids


def computed(examples, layout):
    ids = padded(examples)
    real = int((ids >= 0).sum())
    shared = len(plan_fold(ids, ids >= 0).sources)
    return {
        PassLayout.PADDED: ids.size,
        PassLayout.JOINED: real,
        PassLayout.FOLDED: real + 1,
        PassLayout.SHARED: shared,
    }[layout]


@pytest.mark.parametrize("layout", PassLayout)
@pytest.mark.parametrize("seed", range(15))
def test_every_example_is_in_one_pass_and_no_pass_is_empty_or_over_a_limit(seed, layout):
    rng = np.random.default_rng(seed)
    examples = [
        example_of(*(rng.integers(0, 2, rng.integers(1, 9)) * 256 for _ in range(1 + seed % 2)), weight=rng.integers(2))
        for _ in range(rng.integers(1, 25))
    ]
    planner = Planner(examples, Limits(layout=layout, tokens=24, padded_tokens=48, examples=5, break_even=10))
    assert planner.sizes.tolist() == [computed([example], layout) for example in examples]
    for count in (planner.fewest, planner.fewest + 2):
        plan = planner.plan(count, even=seed % 3 == 0)
        assert len(plan) == min(count, len(examples))
        assert sorted(np.concatenate(plan)) == list(range(len(examples)))
        for members in (*plan, *planner.fullest()):
            chosen = [examples[number] for number in members]
            assert planner.tokens_of(members) == computed(chosen, layout) <= 24
            assert layout is PassLayout.JOINED or padded(chosen).size <= 48
            assert len(chosen) <= 5 and len({example.weight for example in chosen}) == 1


def test_examples_that_share_a_start_stay_together():
    examples = [example_of([prompt] * 20 + [10 + answer] * 2) for answer in range(4) for prompt in range(2)]
    planner = Planner(examples, Limits(layout=PassLayout.SHARED, tokens=52))
    assert sorted(each.tolist() for each in planner.plan(planner.fewest)) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_rows_that_start_in_other_columns_share_nothing():
    examples = [example_of([1, 2, 3], first_column=column) for column in (0, 0, -1)]
    planner = Planner(examples, Limits(layout=PassLayout.SHARED))
    assert (planner.tokens_of([0, 1]), planner.tokens_of([0, 2])) == (4, 7)


def test_each_part_of_a_row_is_padded_by_itself():
    examples = [Example([np.arange(6)], widths) for widths in ((5, 1), (2, 4))]
    assert Planner(examples, Limits(layout=PassLayout.PADDED)).tokens_of([0, 1]) == 2 * (5 + 4)


def test_short_examples_fill_the_room_that_long_ones_leave():
    planner = Planner([example_of([0] * size) for size in (3, 4, 6, 7)], Limits(layout=PassLayout.JOINED, tokens=10))
    assert sorted(each.tolist() for each in planner.plan(planner.fewest)) == [[0, 3], [1, 2]]


def test_passes_are_even_when_other_ranks_wait_for_them():
    planner = Planner([example_of([0] * 10)] * 12, Limits(layout=PassLayout.JOINED, tokens=100))
    assert [len(each) for each in planner.plan(3, even=True)] == [4, 4, 4]


def test_an_example_over_the_limit_is_alone():
    planner = Planner([example_of([0] * size) for size in (2, 30, 2)], Limits(layout=PassLayout.SHARED, tokens=10))
    assert [each.tolist() for each in planner.plan(planner.fewest)] == [[1], [0, 2]]


def test_the_fullest_passes_have_the_most_rows_and_the_most_tokens():
    examples = [example_of([0] * size) for size in (1, 1, 1, 8, 12)]
    widest, largest = Planner(examples, Limits(layout=PassLayout.FOLDED, tokens=21)).fullest()
    assert (widest.tolist(), largest.tolist()) == ([0, 1, 2, 4], [3, 4])


@pytest.mark.parametrize("layout", PassLayout)
def test_no_examples_need_no_pass(layout):
    planner = Planner([], Limits(layout=layout, tokens=8))
    assert (planner.fewest, planner.plan(2), planner.sizes.tolist()) == (0, [], [])


def test_work_counts_a_shared_prompt_once_and_each_document_of_a_packed_row_alone():
    pair = example_of([0] * 10 + [1] * 20, [0] * 10 + [2] * 10)
    packed = example_of([0] * 30, documents=[10, 20])
    work = Planner([pair, packed], Limits(layout=PassLayout.SHARED, break_even=100)).work
    assert work.tolist() == [40 + (900 + 400 - 100) / 100, 30 + (100 + 400) / 100]
