"""The attention paths of a GPU, run on a CPU, give the gradients of stock TRL with SDPA or eager attention."""

import gc

import numpy as np
import pytest
import torch
import trl
from torch.overrides import TorchFunctionMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import arrowfeed
from arrowfeed.rows.folding import plan_fold
from arrowfeed.training.folding.attention import Causal, FoldedMask
from arrowfeed.training.folding.block_mask import block_mask_of
from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.on_device import FoldOnDevice
from tests.training.folding.gpu_kernels import KERNELS, pairs_of
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import assert_same_outcome, outcome, trainer_of

pytestmark = pytest.mark.filterwarnings("error:Batches are not folded")


def with_back_end(trainer, implementation):
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        model.config._attn_implementation = implementation
    return trainer


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("kind", "family"), [("DPO", "gemma3_text"), ("SFT", "qwen3"), ("Reward", "mistral")])
def test_each_kernel_gives_stocks_gradients(small, tmp_path, monkeypatch, kernel, kind, family):
    settings, calls = {"gradient_checkpointing": True}, []
    stock = outcome(trainer_of(trl, kind, small, tmp_path, family, **settings))
    with KERNELS[kernel](monkeypatch, calls) as implementation:
        trainer = trainer_of(arrowfeed, kind, small, tmp_path, family, fold_batches=True, **settings)
        assert_same_outcome(outcome(with_back_end(trainer, implementation)), stock)
    assert calls


@pytest.mark.parametrize("kernel", KERNELS)
def test_no_kernel_raises_a_false_alarm_in_bf16(small, tmp_path, monkeypatch, kernel):
    with KERNELS[kernel](monkeypatch, []) as implementation:
        trainer = trainer_of(arrowfeed, "DPO", small, tmp_path, "qwen3_moe", bf16=True, fold_batches=True)
        assert outcome(with_back_end(trainer, implementation))[0][0]["computed_token_share"] < 0.9


def random_batch(seed, rows, width, *, pads_left=True):
    """Rows copy starts of any length from each other."""
    rng = np.random.default_rng(seed)
    ids, columns = rng.integers(3, 99, (rows, width)), np.arange(width)
    for row in range(1, rows):
        shared = rng.integers(width)
        ids[row, :shared] = ids[rng.integers(row), :shared]
    firsts = rng.choice([0, 0, 3 * pads_left], (rows, 1))
    return ids, (columns >= firsts) & (columns < rng.integers(width // 2, width + 1, (rows, 1)))


class Largest(TorchFunctionMode):
    """Keeps the size of the largest tensor of booleans, or of masks that reach SDPA."""

    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        mask = (kwargs or {}).get("attn_mask")
        if mask is not None:
            self.size = max(self.size, mask.untyped_storage().size() // mask.element_size())
        if torch.is_tensor(result) and result.dtype == torch.bool:
            self.size = max(self.size, result.numel())
        return result


def run_folded(model, ids, mask):
    fold, ids, mask = plan_fold(ids, mask), torch.from_numpy(ids), torch.from_numpy(mask).long()
    return Decoder(model).folded(model.model.forward, fold, ids, mask).last_hidden_state[mask != 0]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_layer_makes_one_call_for_any_number_of_rows(monkeypatch, kernel, family):
    model, calls = tiny(family), []
    ids, mask = random_batch(0, 16, 60)
    expected = model.model(torch.from_numpy(ids), torch.from_numpy(mask).long()).last_hidden_state[mask]
    with KERNELS[kernel](monkeypatch, calls) as model.config._attn_implementation:
        torch.testing.assert_close(run_folded(model, ids, mask), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == model.config.num_hidden_layers


@pytest.mark.parametrize("kernel", [None, "padded_batch"])
def test_a_plain_causal_model_gets_no_dense_mask(monkeypatch, kernel):
    model, batch = tiny("qwen3"), random_batch(1, 4, 200)
    if kernel:
        monkeypatch.setattr("arrowfeed.training.folding.cost.Estimate.by_segment", False)
    with Largest() as largest:
        run_folded(model, *batch)
    assert 0 < largest.size <= 4 * 200


@pytest.mark.parametrize("as_tree", [False, True])
def test_a_device_without_the_flash_kernel_gets_no_grouped_heads(monkeypatch, as_tree):
    """A GPU would then hold all scores, where stock's padded batch gets the efficient kernel."""
    sdpa, heads = torch.nn.functional.scaled_dot_product_attention, set()

    def watched(query, key, *args, **options):
        heads.add((query.shape[1], key.shape[1]))
        return sdpa(query, key, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # It does not know the meta device.
    model, (ids, mask) = tiny("qwen3").to("meta"), random_batch(1, 4, 20)
    decoder = Decoder(model)
    plan = decoder.plan(plan_fold(ids, mask), model.device, as_tree=as_tree)
    query, key = (torch.empty(1, count, plan.forest.size, 8, device="meta") for count in (4, 2))
    with torch.no_grad():
        FoldedMask(plan, None, Causal()).attend(sdpa_attention_forward, decoder.layers[0].self_attn, query, key, key)
    assert (4, 4) in heads and (4, 2) not in heads


@pytest.mark.parametrize("window", [None, 1, 7, 300])
@pytest.mark.parametrize("seed", range(4))
def test_the_block_mask_lets_each_token_see_just_its_own_row(seed, window):
    ids, mask = random_batch(seed, 5, 700)
    fold = plan_fold(ids, mask)
    expected = np.eye(len(fold.sources), dtype=bool)
    for places, real in zip(fold.places, mask, strict=True):
        back = np.subtract.outer(*[np.arange(real.sum())] * 2)
        expected[np.ix_(places[real], places[real])] = (back >= 0) & (back < (window or 700))
    block_mask = block_mask_of(FoldOnDevice(fold, torch.device("cpu"), "flex_attention", False), window)
    assert (pairs_of(block_mask)[0].numpy() == expected).all()
    assert block_mask.sparsity() > 50 and (window is not None or block_mask.full_kv_num_blocks.any())


@pytest.mark.slow
def test_the_compiled_flex_kernel_takes_the_block_mask():
    """On a CPU it has only a forward pass, and takes half a minute to compile."""
    model, (ids, mask) = tiny("gemma3_text", head_dim=16), random_batch(2, 4, 300)
    with torch.no_grad():
        expected = model.model(torch.from_numpy(ids), torch.from_numpy(mask).long()).last_hidden_state[mask]
        model.config._attn_implementation = "flex_attention"
        torch.testing.assert_close(run_folded(model, ids, mask), expected, atol=1e-4, rtol=1e-4)


def test_flex_may_compile_more_versions_while_the_decoder_lives():
    gc.collect()
    model, usual = tiny(), torch._dynamo.config.recompile_limit
    model.config._attn_implementation = "flex_attention"
    decoder = Decoder(model)
    decoder.plan(plan_fold(*random_batch(0, 2, 9)), torch.device("cpu"))
    assert torch._dynamo.config.recompile_limit > 4 * usual
    del decoder
    gc.collect()
    assert torch._dynamo.config.recompile_limit == usual
