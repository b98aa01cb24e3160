"""A model with recurrent or convolution layers runs a forest as its branches, from the states of their parents."""

import sys
from collections import Counter
from contextvars import ContextVar

import numpy as np
import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from arrowfeed.rows.forest import Forest
from arrowfeed.training.folding import mixers_on_runs
from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.guard import problem_with_trees
from tests.training.folding.hybrids import HYBRIDS, needs_the_mixers_mask, qwen3_5_with_vision, tiny_hybrid
from tests.training.folding.test_forest_passes import assert_same, kept_for_backward, random_forest

pytestmark = needs_the_mixers_mask

CPU = torch.device("cpu")
QWEN, LFM, MAMBA_2 = "qwen3_5_text", "lfm2", "bamba"
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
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


def with_gradient(model, states):
    model.zero_grad()
    states.backward(torch.randn(states.shape, generator=torch.Generator().manual_seed(0)))
    return states, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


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


def test_qwen3_5_with_its_vision_tower():
    model = qwen3_5_with_vision().train()
    assert Decoder(model).tree_obstacle() is None and problem_with_trees(Decoder(model), CPU) is None
    assert_as_rows(model, *random_forest(0, branches=6))


def test_a_mixer_in_a_checkpoint_of_its_own_as_accelerate_makes_for_fsdp2():
    model = remembering(QWEN)
    for layer in model.model.layers[::2]:
        layer.linear_attn = checkpoint_wrapper(layer.linear_attn)
    assert_as_rows(model, *random_forest(1, branches=6))


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_dropout_is_drawn_again_the_same_under_checkpointing(reentrant):
    def with_seed(seed):
        torch.manual_seed(seed)
        return with_gradient(model, as_tree(model, *random_forest(2, branches=6)))

    lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False)
    model = peft.inject_adapter_in_model(lora, remembering(QWEN)).train()
    expected = with_seed(0)
    assert not torch.equal(with_seed(1)[1], expected[1])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_same(with_seed(0), expected)


@pytest.mark.parametrize("family", [QWEN, LFM, MAMBA_2])
def test_each_module_is_called_as_often_as_for_a_plain_row_which_zero_3_needs(family):
    def calls(run):
        counts.clear()
        with_gradient(model, run(model, *random_forest(3, branches=6)))
        return dict(counts)

    model, counts = remembering(family), Counter()
    for name, module in model.base_model.layers.named_modules():
        module.register_forward_hook(lambda *_, name=name: counts.update([name]))
    assert calls(as_tree) == calls(as_rows) != {}


@pytest.mark.parametrize("family", [QWEN, LFM, MAMBA_2])
@pytest.mark.parametrize(("turns", "step", "length"), [(60, 4, 7), (12, 100, 160)], ids=["short turns", "long turns"])
def test_a_deep_tree_keeps_about_as_much_as_a_plain_row_of_its_size(family, turns, step, length):
    model, forest = remembering(family), Forest(np.arange(turns) * step, np.full(turns, length))
    ids = torch.arange(3, 3 + forest.size)[None]
    assert forest.depths.sum() > turns / 4 * forest.size
    plain = kept_for_backward(lambda: model.base_model(ids, use_cache=False).last_hidden_state)
    assert kept_for_backward(lambda: as_tree(model, forest, ids)) < 1.3 * plain


def test_a_recurrence_that_is_run_again_gets_the_same_kernel(monkeypatch):
    """The package `kernels` chooses a model's own kernels by a context variable."""

    def noting_the_kernel(*args, **kwargs):
        seen.append(kernel.get())
        return rule(*args, **kwargs)

    model, kernel, seen = remembering(QWEN), ContextVar("kernel", default="PyTorch"), []
    file = sys.modules[type(model).__module__]
    rule = file.torch_chunk_gated_delta_rule
    monkeypatch.setattr(file, "torch_chunk_gated_delta_rule", noting_the_kernel)
    chosen = kernel.set("hub")
    states = as_tree(model, *random_forest(0, branches=4))
    kernel.reset(chosen)
    forward_calls = len(seen)
    states.sum().backward()
    assert seen == ["hub"] * 2 * forward_calls


def test_a_fused_kernel_that_would_take_the_tree_for_one_row_is_passed_over(monkeypatch):
    model, (forest, ids) = remembering(MAMBA_2), random_forest(4, branches=6)
    expected = with_gradient(model, as_rows(model, forest, ids))
    monkeypatch.setattr(sys.modules[type(model).__module__], mixers_on_runs.FUSED_MAMBA_2, pytest.fail)
    assert_same(with_gradient(model, as_tree(model, forest, ids)), expected)


@pytest.mark.parametrize("family", [QWEN, MAMBA_2])
def test_mixers_that_hold_their_own_kernels_as_in_earlier_releases_are_named_ahead(family):
    model = tiny_hybrid(family)
    Decoder(model).mixers[0].causal_conv1d_fn = None
    assert Decoder(model).tree_obstacle() and Decoder(model).mixes_padded_rows


def test_a_mixer_that_a_kernel_replaces_as_a_whole_is_an_error():
    model = tiny_hybrid(LFM)
    model.model.layers[0].conv.forward = lambda hidden_states, **_: hidden_states.cumsum(dim=1)
    assert "Lfm2ShortConv does not run through" in problem_with_trees(Decoder(model), CPU)


@DTYPES
@pytest.mark.parametrize("family", WITH_TREES)
@pytest.mark.slow(every=7)
def test_the_guard_raises_no_false_alarm(family, dtype):
    assert problem_with_trees(Decoder(remembering(family).to(dtype)), CPU) is None


def _on_the_folded_row(mask, function, /, *args, **kwargs):
    mask._convolutions += 1
    return function(*args, **kwargs)


_initial_states = mixers_on_runs._initial_states
FAULTS = {
    "a convolution across branches": ("MixersOnRuns._convolution", _on_the_folded_row, "one answer reaches another"),
    "a recurrence across branches": ("MixersOnRuns._delta_rule", _on_the_folded_row, "one answer reaches another"),
    "no initial state": ("_initial_states", lambda *_: None, "that differ"),
    "no gradient for a parent": (
        "_initial_states",
        lambda *args: None if (states := _initial_states(*args)) is None else states.detach(),
        "gradients that differ",
    ),
}


@DTYPES
@pytest.mark.parametrize("fault", FAULTS)
def test_the_guard_catches(monkeypatch, fault, dtype):
    name, stand_in, problem = FAULTS[fault]
    monkeypatch.setattr(f"{mixers_on_runs.__name__}.{name}", stand_in)
    assert problem in problem_with_trees(Decoder(remembering(QWEN).to(dtype)), CPU)
