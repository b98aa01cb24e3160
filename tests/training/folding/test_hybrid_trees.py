"""A model with recurrent or convolution layers runs a forest as its branches, from the states of their parents."""

import pytest
import torch

from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.guard import problem_with_trees
from tests.training.folding.hybrids import HYBRIDS, needs_the_mixers_mask, tiny_hybrid
from tests.training.folding.test_forest_passes import assert_same, random_forest, with_gradient

pytestmark = needs_the_mixers_mask

CPU = torch.device("cpu")
WITHOUT_TREES = ["minimax", "jamba", "zamba", "zaya", "mamba", "falcon_mamba"]
WITH_TREES = [family for family in HYBRIDS if family not in WITHOUT_TREES]


def remembering(family, **changes):
    """A new model forgets within a few tokens, which would hide a wrong state."""
    model = tiny_hybrid(family, **changes).train()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(weight, -5, -2)
    return model


def as_tree(model, forest, ids):
    return Decoder(model).as_tree(model.base_model.forward, forest, ids).last_hidden_state[0]


def as_rows(model, forest, ids):
    rows = torch.nn.utils.rnn.pad_sequence([ids[0, path] for path in forest.paths()], batch_first=True)
    states = model.base_model(rows, use_cache=False).last_hidden_state
    return torch.cat([row[start:stop] for row, start, stop in zip(states, forest.starts, forest.depths, strict=True)])


def assert_as_rows(model, forest, ids):
    assert_same(*(with_gradient(model, run(model, forest, ids)) for run in (as_tree, as_rows)))


@pytest.mark.parametrize("family", WITH_TREES)
def test_random_forests(family):
    model = remembering(family)
    assert Decoder(model).tree_obstacle() is None
    for seed, (branches, longest) in enumerate([(10, 3), (6, 9), (4, 90)]):
        if seed:
            model.gradient_checkpointing_enable({"use_reentrant": seed == 1})
        assert_as_rows(model, *random_forest(3 * WITH_TREES.index(family) + seed, branches, longest))


@pytest.mark.parametrize("family", WITHOUT_TREES)
def test_other_recurrences_are_named_ahead(family):
    assert "cannot start a branch from its parent's state" in Decoder(tiny_hybrid(family)).tree_obstacle()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", WITH_TREES)
def test_the_guard_raises_no_false_alarm(family, dtype):
    assert problem_with_trees(Decoder(remembering(family).to(dtype)), CPU) is None
