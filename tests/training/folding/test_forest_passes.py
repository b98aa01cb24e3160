"""A forest that runs as one row gives the states and the gradients of its branches as plain rows."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from arrowfeed.rows.forest import Forest
from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.folding import Folding, FoldingRules, Passes
from arrowfeed.training.folding.guard import problem_with_trees
from tests.training.folding.gpu_kernels import KERNELS
from tests.training.folding.models import tiny
from tests.training.folding.test_guard import leaking

RULES = FoldingRules(is_required=False, is_sharded=False, checks_alone=True, rows_may_share_noise=True)


def random_forest(seed, branches=12, longest=9):
    rng, starts, lengths = np.random.default_rng(seed), [0], []
    for _ in range(branches):
        lengths.append(rng.integers(1, longest + 1))
        depth = starts[-1] + lengths[-1]
        starts.append(rng.choice([0, rng.integers(depth + 1), depth - 1, depth], p=[0.1, 0.2, 0.6, 0.1]))
    forest = Forest(np.array(starts[:-1]), np.array(lengths))
    return forest, torch.from_numpy(rng.integers(3, 2000, (1, forest.size)))


def as_tree(model, forest, ids, **options):
    with Folding(RULES, on_stop=print).active([model], Passes(0, forest=forest)):
        return model.base_model(input_ids=ids, **options).last_hidden_state[0]


def one_by_one(model, forest, ids):
    branches = zip(forest.paths(), forest.starts, strict=True)
    return torch.cat([model.base_model(ids[:, path]).last_hidden_state[0, start:] for path, start in branches])


def with_gradient(model, states):
    direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    model.zero_grad()
    states.backward(direction)
    return states, torch.cat([weight.grad.flatten() for weight in model.base_model.parameters()])


def assert_same(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gemma4_text", "gpt_oss", "gpt2", "deepseek_v3"])
@pytest.mark.parametrize("seed", range(4))
def test_random_forests(family, seed):
    model, (forest, ids) = tiny(family).train(), random_forest(seed)
    if seed % 2:
        model.gradient_checkpointing_enable({"use_reentrant": seed == 3})
    expected = with_gradient(model, one_by_one(model, forest, ids))
    assert_same(with_gradient(model, as_tree(model, forest, ids)), expected)


@pytest.mark.parametrize("seed", range(6))
def test_trees_that_begin_alike_compute_each_distinct_prefix_once(seed):
    model, (forest, ids) = tiny("gemma3_text").train(), random_forest(seed, branches=20, longest=3)
    ids, passes = 3 + (ids % 8 == 0).long(), Passes(0, forest=forest)
    expected = with_gradient(model, one_by_one(model, forest, ids))
    with Folding(RULES, on_stop=print).active([model], passes):
        assert_same(with_gradient(model, model.base_model(ids).last_hidden_state[0]), expected)
    prefixes = {tuple(ids[0, path[:stop]].tolist()) for path in forest.paths() for stop in range(1, len(path) + 1)}
    assert passes.computed == len(prefixes) < 0.9 * forest.size


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel_of_a_gpu(monkeypatch, kernel):
    model, (forest, ids), calls = tiny("gemma3_text").train(), random_forest(0, branches=30), []
    expected = with_gradient(model, one_by_one(model, forest, ids))
    with KERNELS[kernel](monkeypatch, calls) as model.config._attn_implementation:
        assert_same(with_gradient(model, as_tree(model, forest, ids)), expected)
    assert calls


def kept_for_backward(run):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().size()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = run()
    assert output.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize("kernel", [None, "torch_kernel"])
def test_a_deep_tree_keeps_no_more_than_a_plain_row_of_its_size(monkeypatch, kernel):
    model, forest = tiny("qwen3").train(), Forest(np.arange(100) * 3, np.full(100, 5))
    ids = torch.arange(3, 3 + forest.size)[None]
    assert forest.depths.sum() > 30 * forest.size
    plain = kept_for_backward(lambda: model.base_model(ids, use_cache=False).last_hidden_state)
    folding = Folding(RULES, on_stop=print)
    with (
        KERNELS[kernel](monkeypatch, []) if kernel else nullcontext(),
        folding.active([model], Passes(0, forest=forest)),
    ):
        model.base_model(ids)  # The guard runs in the first pass.
        assert kept_for_backward(lambda: model.base_model(ids).last_hidden_state) < 1.1 * plain


def test_a_tree_is_never_run_as_a_plain_row():
    model, (forest, ids) = tiny(), random_forest(1)
    expected, folding = one_by_one(model, forest, ids), Folding(RULES, on_stop=print)
    with folding.active([model], Passes(0)), folding.active([model], Passes(0, forest=forest)):
        torch.testing.assert_close(
            model.base_model(ids, use_cache=True).last_hidden_state[0], expected, atol=1e-4, rtol=0
        )
    calls = [{"inputs_embeds": torch.zeros(1, forest.size, 32)}, {"position_ids": torch.zeros_like(ids)}]
    for call in [{"ids": ids[:, :-1]}, {"ids": None} | calls[0], {"ids": ids} | calls[1]]:
        with pytest.raises(ValueError, match="The batch is a tree"):
            as_tree(model, forest, **call)


def test_a_call_that_goes_round_the_decoder_is_refused():
    model, (forest, ids) = tiny(), random_forest(1)
    with Folding(RULES, on_stop=print).active([model], Passes(0, forest=forest)):
        with pytest.raises(ValueError, match="without passing through"):
            type(model.model).forward(model.model, ids)
        model.generate(ids[:, :4], max_new_tokens=2)
    model(ids)


def test_a_failed_check_is_an_error_and_can_be_found_ahead(monkeypatch):
    model = tiny()
    assert problem_with_trees(Decoder(model), torch.device("cpu")) is None
    leaking(monkeypatch, 1e-6)
    assert "one answer reaches another" in problem_with_trees(Decoder(model), torch.device("cpu"))
    with pytest.raises(ValueError, match="cannot train on trees, because one answer"):
        as_tree(model, *random_forest(0))


def test_a_mask_of_another_kind_is_refused(monkeypatch):
    monkeypatch.setattr("arrowfeed.training.folding.masks._pattern", lambda *_: None)
    assert "needs whole rows" in problem_with_trees(Decoder(tiny()), torch.device("cpu"))


def test_branches_that_are_not_trees_are_refused():
    for starts, lengths in [([1], [2]), ([0, 3], [2, 1]), ([0, 1], [2, 0])]:
        with pytest.raises(ValueError, match="not trees"):
            Forest(np.array(starts), np.array(lengths))
