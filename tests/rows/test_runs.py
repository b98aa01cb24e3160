"""The calls of a recurrence hold each token of a forest once, after the token that is before it in its branch."""

import numpy as np
import pytest

from arrowfeed.rows.forest import Forest
from arrowfeed.rows.runs import ABSENT, plan_calls, with_earlier_tokens


def random_forest(seed):
    rng, starts, lengths = np.random.default_rng(seed), [0], []
    for _ in range(rng.integers(1, 60)):
        lengths.append(rng.choice([1, 2, rng.integers(1, 200)]))
        depth = starts[-1] + lengths[-1]
        starts.append(rng.choice([0, rng.integers(depth + 1), starts[-1], depth - 1, depth]))
    return Forest(np.array(starts[:-1]), np.array(lengths))


@pytest.mark.parametrize("seed", range(30))
def test_each_token_follows_its_whole_path_and_there_is_little_padding(seed):
    forest, paths, seen = random_forest(seed), {ABSENT: []}, []
    calls = plan_calls(forest)
    for call in calls:
        own = [row[row != ABSENT].tolist() for row in call.tokens]
        ended = {run: paths[parent] + tokens for run, parent, tokens in zip(call.runs, call.parents, own, strict=True)}
        seen += [(path[-len(tokens) :], path) for path, tokens in zip(ended.values(), own, strict=True)]
        paths |= ended if call.has_children else {}
    assert sorted(token for tokens, _ in seen for token in tokens) == list(range(forest.size))
    path_to = {path[-1]: path for _, path in seen}
    assert all(path_to[path[-1]] == path.tolist() for path in forest.paths())
    assert sum(call.tokens.size for call in calls) <= 1.25 * forest.size
    assert max(len(call.runs) for call in calls) <= 16


def test_packed_conversations_share_their_calls():
    turns = 10
    forest = Forest(np.tile(np.arange(turns) * 50, 4), np.full(4 * turns, 80))
    assert [len(call.runs) for call in plan_calls(forest) if call.has_children] == [4] * (turns - 1)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_each_token_has_the_end_of_its_path_before_it(count):
    for forest in map(random_forest, range(10)):
        row, places = with_earlier_tokens(forest, count)
        assert len(row) == forest.size + count * len(forest.starts)
        for path in forest.paths():
            padded = np.append(np.full(count, ABSENT), path)
            for back in range(count + 1):
                assert (row[places[path] - back] == padded[count - back : len(padded) - back]).all()
