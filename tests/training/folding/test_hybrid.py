"""Models with recurrent or convolution layers are folded, and get stock TRL's losses and gradients in float32."""

import copy
import json
import pickle
import sys

import peft
import pytest
import torch
import transformers
import trl
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import arrowfeed
from arrowfeed.rows.folding import plan_fold
from arrowfeed.trainers.trl.passes import most_padded_tokens
from arrowfeed.training.folding import mixers, mixers_on_rows
from arrowfeed.training.folding.cost import Estimate
from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.guard import problem_with
from tests.support import run_ranks
from tests.training.folding import test_same_training
from tests.training.folding.hybrids import HYBRIDS, needs_the_mixers_mask, qwen3_5_with_vision, tiny_hybrid
from tests.training.folding.test_same_training import assert_same_outcome, assert_same_training, outcome, trainer_of

pytestmark = [pytest.mark.filterwarnings("error:Batches are not folded"), needs_the_mixers_mask]

QWEN, LFM = "qwen3_5_text", "lfm2"


@pytest.fixture(autouse=True)
def hybrids(monkeypatch):
    monkeypatch.setattr(test_same_training, "tiny", tiny_hybrid)
    monkeypatch.setattr(Estimate, "pays", True)  # The copies cost more than such narrow layers do.


def batch(seed=0):
    """Two prompts with several answers, of which one has padding on its left, and a row that shares nothing."""
    ids = torch.randint(5, 2000, (6, 40), generator=torch.Generator().manual_seed(seed))
    ids[:3, :12], ids[4, :20] = ids[0, :12].clone(), ids[3, :20]
    firsts, stops = torch.tensor([[0, 0, 0, 5, 5, 9], [20, 40, 31, 25, 38, 15]])[..., None]
    mask = ((torch.arange(40) >= firsts) & (torch.arange(40) < stops)).long()
    return ids.where(mask == 1, 2), mask


def plain(model, ids, mask, **options):
    return model.base_model(input_ids=ids, attention_mask=mask, use_cache=False, **options)


def folded(model, ids, mask, shares=True, **options):
    fold = plan_fold(ids.numpy(), mask.numpy(), shares=shares)
    return Decoder(model).folded(model.base_model.forward, fold, ids, mask, **options)


def problem(model):
    ids, mask = batch()
    return problem_with(Decoder(model), model.base_model.forward, ids, mask, as_tree=False)


def loss_of(outputs, mask):
    states = outputs.last_hidden_state[mask == 1]
    return (states * torch.randn(states.shape, generator=torch.Generator().manual_seed(0))).sum()


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def assert_same_gradient(model, tolerance=1e-4, **folding):
    ids, mask = batch()
    found = gradient(model, loss_of(folded(model, ids, mask, **folding), mask))
    expected = gradient(model, loss_of(plain(model, ids, mask), mask))
    assert (found - expected).norm() < tolerance * expected.norm()


def checkpointed(model, reentrant=False):
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@pytest.mark.parametrize("family", HYBRIDS)
def test_each_family_with_padding_on_both_sides(family):
    model = checkpointed(tiny_hybrid(family))
    assert Decoder(model).obstacle() is None
    assert_same_gradient(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.slow(every=13)
def test_the_guard_raises_no_false_alarm(family, dtype):
    assert problem(tiny_hybrid(family).to(dtype).train()) is None


@pytest.mark.parametrize("family", [QWEN, LFM])
def test_rows_that_share_nothing(family):
    assert_same_gradient(tiny_hybrid(family), shares=False)


@pytest.mark.parametrize("conv_bias", [False, True])
def test_a_mixer_is_shown_padded_rows_only_if_padding_can_reach_its_state(conv_bias):
    model, shapes = tiny_hybrid(LFM, conv_bias=conv_bias), []
    with model.model.layers[0].conv.register_forward_hook(lambda *call: shapes.append(len(call[-1]))):
        folded(model, *batch())
    assert shapes == [6 if conv_bias else 1]
    assert most_padded_tokens(Decoder(model), 100) == (100 if conv_bias else 400)
    assert_same_gradient(model)
    assert problem(model) is None


@pytest.mark.parametrize("family", [QWEN, LFM, "qwen3_5_moe_text", "granitemoehybrid", "falcon_h1"])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "GRPO"])
@pytest.mark.slow(every=13)
def test_each_trainer(small, tmp_path, kind, family):
    assert_same_training(kind, small, tmp_path, family)


def test_a_reward_model(small, tmp_path):
    assert_same_training("Reward", small, tmp_path, QWEN)


@pytest.mark.parametrize(("kind", "family", "reentrant"), [("DPO", QWEN, False), ("SFT", LFM, True)])
def test_lora_with_gradient_checkpointing_over_several_steps(small, tmp_path, kind, family, reentrant):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    assert_same_training(kind, small, tmp_path, family, given={"peft_config": lora}, max_steps=3, **settings)


def test_the_routers_auxiliary_loss_counts_a_prompt_for_each_row(small, tmp_path):
    model = {"router_aux_loss_coef": 5.0, "output_router_logits": True}
    assert_same_training("SFT", small, tmp_path, "qwen3_next", model=model)


def test_qwen3_5_with_its_vision_tower_is_folded_on_text(small, tmp_path, monkeypatch):
    monkeypatch.setattr(test_same_training, "tiny", lambda family, seed=0, **_: qwen3_5_with_vision(seed))
    assert_same_training("DPO", small, tmp_path)


def test_each_layers_hidden_states_come_in_the_batchs_shape():
    model, (ids, mask) = tiny_hybrid(), batch()
    found, expected = (run(model, ids, mask, output_hidden_states=True).hidden_states for run in (folded, plain))
    torch.testing.assert_close(*(torch.stack(each)[:, mask == 1] for each in (found, expected)), atol=1e-3, rtol=1e-3)


def test_the_linear_layers_inside_a_mixer_see_each_token_once():
    model, (ids, mask), tokens = tiny_hybrid(LFM), batch(), []
    linear = model.model.layers[0].conv.in_proj
    linear.forward = lambda states: tokens.append(states.shape[:2].numel()) or type(linear).forward(linear, states)
    folded(model, ids, mask)
    distinct, columns_of_left_padding = int(mask.sum()) - 2 * 12 - 15, 9
    assert tokens == [distinct + columns_of_left_padding]


@pytest.mark.parametrize("reentrant", [False, True])
def test_folded_and_plain_passes_and_generation_may_come_between_a_pass_and_its_backward_pass(reentrant):
    def gradient_and_text(runs):
        losses = [loss_of(run(model, *batch(seed)), batch(seed)[1]) for seed, run in enumerate(runs)]
        text = model.eval().generate(batch()[0][:1, :8], max_new_tokens=3, do_sample=False)
        return gradient(model.train(), sum(losses)), text

    model = checkpointed(tiny_hybrid(), reentrant)
    (found, text), (expected, their_text) = map(gradient_and_text, ([folded, plain, folded], [plain] * 3))
    assert (found - expected).norm() < 1e-4 * expected.norm() and torch.equal(text, their_text)


def test_a_mixer_in_a_checkpoint_of_its_own_as_accelerate_makes_for_fsdp2():
    model = tiny_hybrid().train()
    for layer in model.model.layers[::2]:
        layer.linear_attn = checkpoint_wrapper(layer.linear_attn)
    assert_same_gradient(model)
    assert problem(model) is None


def test_a_copy_made_before_the_backward_pass_keeps_no_trace_and_the_patch_ends_with_the_pass():
    model = tiny_hybrid(LFM)
    kind = type(model.model.layers[0].conv)
    outputs = folded(checkpointed(model), *batch())
    assert "__call__" in vars(kind)
    assert b"arrowfeed" not in pickle.dumps(copy.deepcopy(model.model.layers))
    del outputs
    assert "__call__" not in vars(kind)


def test_lora_dropout_is_drawn_once_for_a_token_and_again_the_same_under_checkpointing():
    def with_seed(seed):
        torch.manual_seed(seed)
        return gradient(model, loss_of(folded(model, ids, mask), mask))

    lora = peft.LoraConfig(target_modules=["in_proj"], lora_dropout=0.5, init_lora_weights=False)
    model, (ids, mask), projected = peft.inject_adapter_in_model(lora, tiny_hybrid(LFM)).train(), batch(), []
    with model.model.layers[0].conv.in_proj.register_forward_hook(lambda *call: projected.extend(call[-1])):
        expected = with_seed(0)
    # These are the first prompt's three rows.
    assert sum(torch.equal(row[:12], projected[0][:12]) for row in projected) == 3
    assert not torch.equal(with_seed(1), expected)
    checkpointed(model)
    torch.testing.assert_close(with_seed(0), expected)


def test_quantized_linear_layers_with_adapters(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_hybrid(LFM, hidden_size=64, conv_bias=False).save_pretrained(tmp_path)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=four_bits, device_map="cpu")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["in_proj"], init_lora_weights=False), model)
    mixer = model.model.layers[0].conv
    assert list(mixers_on_rows._linear_layers(mixer)) == [mixer.in_proj, mixer.out_proj]
    assert mixer.out_proj.weight.dtype == torch.uint8
    assert_same_gradient(model.train())


def test_a_fused_kernel_may_read_a_linear_layers_weight_and_never_call_it(monkeypatch):
    def fused(projected, *args, outproj_weight, outproj_bias, **options):
        calls.append(len(projected))
        return torch.nn.functional.linear(projected[..., :64].tanh().cumsum(1), outproj_weight, outproj_bias)

    model, calls = tiny_hybrid("bamba").train(), []
    monkeypatch.setattr(sys.modules[type(model).__module__], "mamba2_split_conv1d_scan_combined", fused)
    assert_same_gradient(model)
    assert calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", [QWEN, LFM])
def test_a_mixer_that_reads_the_padding_of_a_single_row_is_caught(monkeypatch, family, dtype):
    """Some releases of transformers do so."""
    model = tiny_hybrid(family).to(dtype)
    file = sys.modules[type(model).__module__]
    masked = file.apply_mask_to_padding_states
    monkeypatch.setattr(
        file, "apply_mask_to_padding_states", lambda states, mask: masked(states, mask) if len(states) > 1 else states
    )
    assert "that differ" in problem(model)


@pytest.mark.parametrize("fault", ["gets no mask", "is not found"])
def test_a_mixer_that_is_missed_stops_folding(small, tmp_path, monkeypatch, fault):
    def without_the_mask(layer, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    def trainer_with_the_fault(package):
        trainer = trainer_of(package, "SFT", small, tmp_path, LFM)
        if fault == "gets no mask":
            layer = trainer.model.model.layers[-1]
            layer.register_forward_pre_hook(without_the_mask, with_kwargs=True)
        return trainer

    if fault == "is not found":
        monkeypatch.setattr(mixers, "_may_be_mixer", lambda module: type(module).__name__.endswith("Attention"))
        monkeypatch.setattr("arrowfeed.training.folding.decoder.has_stray_convolution", lambda *_: False)
    with pytest.warns(UserWarning, match="Batches are not folded"):
        ours = outcome(trainer_with_the_fault(arrowfeed))
    assert_same_outcome(ours, outcome(trainer_with_the_fault(trl)), folded=False)


def test_two_ranks_under_fsdp2_get_stocks_gradients(tmp_path):
    run_ranks(2, "-m", "tests.training.folding.hybrid_ranks_script", tmp_path, env={"ARROWFEED_CACHE": str(tmp_path)})
    for rank in range(2):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(seen) == 2
        assert all(error < 1e-4 and share < 0.9 for error, share in seen.values())
