"""What cannot be folded exactly is trained as in stock TRL, and the report says why."""

import copy
import warnings

import peft
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM
from trl.models.activation_offloading import OffloadActivations

import arrowfeed
from arrowfeed.core.compat import uses_tf32
from arrowfeed.training.folding import attention, masks
from arrowfeed.training.folding.decoder import Decoder
from arrowfeed.training.folding.folding import on_the_cpu, remember_source
from arrowfeed.training.folding.guard import problem_with_trees
from arrowfeed.training.folding.on_device import SegmentKeys
from tests.support import skip_before
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import assert_same_training, outcome, trainer_of


def leaking(monkeypatch, amount):
    """Every folded token gets a little of the one before it, whichever row that is from."""
    attend = attention.FoldedMask.attend

    def leaky(*args, **kwargs):
        output = attend(*args, **kwargs)
        return output + amount * output.roll(1, dims=1)

    monkeypatch.setattr(attention.FoldedMask, "attend", leaky)


def test_a_leak_far_below_the_rounding_of_bf16_is_caught(small, tmp_path, monkeypatch):
    sound = trainer_of(arrowfeed, "DPO", small, tmp_path, bf16=True)
    assert outcome(sound)[0][0]["computed_token_share"] < 0.9
    leaking(monkeypatch, 1e-6)
    trainer = trainer_of(arrowfeed, "DPO", small, tmp_path, bf16=True, max_steps=3)
    with pytest.warns(UserWarning, match="one answer reaches another") as warned:
        logs, gradients = outcome(trainer)
    assert sum("not folded" in str(each.message) for each in warned) == 1
    assert trainer.prepare_reports["train"].folding.startswith("off, because one answer")
    assert torch.equal(gradients, outcome(trainer_of(trl, "DPO", small, tmp_path, bf16=True, max_steps=3))[1])
    assert all(entry.get("computed_token_share", 1) == 1 for entry in logs)


@pytest.mark.parametrize("place", ["model.embed_tokens", "model.layers.1.mlp", "model.norm"])
def test_a_leak_outside_attention_is_caught_wherever_it_is(small, tmp_path, place):
    def with_the_token_before(module, inputs, output):
        return output + 1e-6 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    trainer = trainer_of(arrowfeed, "Reward", small, tmp_path, bf16=True)
    following = "model.layers.0" if "embed" in place else None
    if following:  # The guard's own hook on the embeddings has to come first.
        trainer.model.get_submodule(following).register_forward_pre_hook(
            lambda module, inputs: (with_the_token_before(module, (), inputs[0]), *inputs[1:])
        )
    else:
        trainer.model.get_submodule(place).register_forward_hook(with_the_token_before)
    with pytest.warns(UserWarning, match="one answer reaches another"):
        trainer.train()


MANY_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "num_hidden_layers": 12, "norm_topk_prob": True}


def test_a_deep_mixture_of_experts_raises_no_false_alarm_in_bf16(small, tmp_path):
    trainer = trainer_of(arrowfeed, "Reward", small, tmp_path, "qwen3_moe", model=MANY_EXPERTS, bf16=True, max_steps=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Batches are not folded")
        assert all(entry["computed_token_share"] < 0.9 for entry in outcome(trainer)[0])


@pytest.mark.parametrize("spread", [0.2, 0.002])  # With small weights, attention hardly looks at positions.
def test_wrong_positions_are_caught_in_bf16_on_a_mixture_of_experts(small, tmp_path, spread):
    model = MANY_EXPERTS | {"initializer_range": spread}
    trainer = trainer_of(arrowfeed, "Reward", small, tmp_path, "qwen3_moe", model=model, bf16=True)
    rotary = trainer.model.model.rotary_emb
    rotary.forward = lambda states, *_, **__: type(rotary).forward(rotary, states, torch.arange(states.shape[1])[None])
    with pytest.warns(UserWarning, match="not folded, because .* that differ"):
        trainer.train()


class AddLoss(torch.autograd.Function):
    """Its output is its first input, and its backward pass also starts that of the second."""

    forward = staticmethod(lambda context, states, loss: states.view_as(states))
    backward = staticmethod(lambda context, gradient: (gradient, torch.ones(())))


def with_a_loss_in_backward(trainer, *, detached=False):
    def add(module, inputs, output):
        shares = module.router(inputs[0].detach() if detached else inputs[0]).softmax(-1).mean((0, 1))
        return AddLoss.apply(output, 1e-3 * shares.square().sum().float()) if module.training else output

    mlp = trainer.model.model.layers[1].mlp
    torch.manual_seed(0)
    mlp.router = torch.nn.Linear(32, 4)
    mlp.register_forward_hook(add)
    return trainer


@pytest.mark.parametrize(("bf16", "detached"), [(False, False), (True, False), (True, True)])
def test_a_loss_that_a_layer_adds_in_backward_is_caught(small, tmp_path, bf16, detached):
    ours, stock = (trainer_of(side, "SFT", small, tmp_path, bf16=bf16) for side in (arrowfeed, trl))
    with pytest.warns(UserWarning, match="a layer adds a loss of its own"):
        mine = outcome(with_a_loss_in_backward(ours, detached=detached))[1]
    assert torch.equal(mine, outcome(with_a_loss_in_backward(stock, detached=detached))[1])


def test_shared_keys_that_get_no_gradient_are_caught_in_bf16(small, tmp_path, monkeypatch):
    pick = SegmentKeys.pick
    monkeypatch.setattr(SegmentKeys, "pick", lambda keys, states: pick(keys, states.detach()))
    with pytest.warns(UserWarning, match="gradients that differ"):
        trainer_of(arrowfeed, "Reward", small, tmp_path, bf16=True).train()


class SquareInPlace(torch.autograd.Function):
    """Like Liger's kernels, its backward pass writes over what it has saved."""

    @staticmethod
    def forward(context, states):
        context.save_for_backward(states.clone())
        return states.square()

    @staticmethod
    def backward(context, gradient):
        return context.saved_tensors[0].data.mul_(2 * gradient).clone()


@pytest.mark.parametrize("kind", ["in place", "compiled"])
def test_a_kernel_whose_backward_pass_runs_only_once_raises_no_false_alarm(kind):
    """transformers compiles FlexAttention, and a compiled graph may use up its buffers."""
    activate = SquareInPlace.apply
    if kind == "compiled":
        activate = torch.compile(lambda states: states.softmax(-1) * states, backend="aot_eager", dynamic=True)
    model = tiny().train()
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = activate
    model(torch.arange(24).view(2, 12)).logits.sum().backward()  # The guard also runs after a real step.
    assert problem_with_trees(Decoder(model), torch.device("cpu")) is None


def test_the_check_stays_out_of_trls_activation_offloading(monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
        offloading = OffloadActivations(use_pin_memory=False, use_streams=False)
    monkeypatch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)  # It is made for accelerators.
    with offloading:
        assert problem_with_trees(Decoder(tiny().train()), torch.device("cpu")) is None
        assert not offloading.tracker


def test_tf32_is_seen_when_set_as_transformers_sets_it(monkeypatch):
    assert not uses_tf32(torch.device("cuda"))
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert uses_tf32(torch.device("cuda"))


@pytest.mark.parametrize("way", ["launcher", "one layer"])
def test_a_compiled_model_is_not_folded(small, tmp_path, monkeypatch, way):
    model = tiny()
    if way == "launcher":
        monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")
    else:
        model.model.layers[0].compile(backend="eager")
    trainer = trainer_of(arrowfeed, "SFT", small, tmp_path, given={"model": model})
    assert trainer.prepare_reports["train"].folding.startswith("off, because torch.compile")


def test_in_bf16_every_weight_gets_its_gradient(small, tmp_path):
    assert_same_training("Reward", small, tmp_path, bf16=True, tolerance=0.1)


def test_a_wrong_window_is_caught(small, tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "_pattern", lambda *_: attention.Causal(window=6))
    with pytest.warns(UserWarning, match="that differ"):
        assert_same_training("DPO", small, tmp_path, "mistral", folded=False)


@pytest.mark.parametrize("failing_call", [1, 9])  # In the first check, and after the last.
def test_an_exception_falls_back(small, tmp_path, monkeypatch, failing_call):
    calls, run = [], Decoder.run
    monkeypatch.setattr(
        Decoder,
        "run",
        lambda *args, **kwargs: 1 / (failing_call - len(calls.append(1) or calls)) and run(*args, **kwargs),
    )
    with pytest.warns(UserWarning, match="not folded, because .*ZeroDivisionError"):
        mine = outcome(trainer_of(arrowfeed, "Reward", small, tmp_path, max_steps=5))[1]
    torch.testing.assert_close(
        mine, outcome(trainer_of(trl, "Reward", small, tmp_path, max_steps=5))[1], atol=1e-4, rtol=1e-3
    )


def test_an_exception_in_the_check_of_a_sharded_model_is_raised(small, tmp_path, monkeypatch):
    """The other ranks would go on to a layer that this one never reaches."""
    monkeypatch.setattr("arrowfeed.trainers.trl.folding_choice.is_sharded", lambda _: True)
    monkeypatch.setattr(attention.FoldedMask, "attend", lambda *_, **__: 1 / 0)
    with pytest.raises(RuntimeError, match=r"sharded weights.*ZeroDivisionError.*fold_batches=False"):
        trainer_of(arrowfeed, "Reward", small, tmp_path).train()


def test_positions_that_follow_the_padding_are_caught_though_the_first_batches_have_none(small, tmp_path):
    skip_before("transformers", 5, 27, because="OPT makes its own mask, and is never folded")
    opt = {"ffn_dim": 32, "word_embed_proj_dim": 32, "dropout": 0.0, "init_std": 0.2}
    with pytest.warns(UserWarning, match="hidden states that differ"):
        sides = (trainer_of(side, "GRPO", small, tmp_path, "opt", model=opt) for side in (arrowfeed, trl))
        (_, mine), (_, theirs) = map(outcome, sides)
    assert (mine - theirs).norm() < 1e-4 * theirs.norm()


def test_when_folding_is_required_a_failed_check_is_an_error(small, tmp_path, monkeypatch):
    leaking(monkeypatch, 1e-6)
    with pytest.raises(ValueError, match="fold_batches is True, but one answer reaches another"):
        trainer_of(arrowfeed, "DPO", small, tmp_path, fold_batches=True).train()


TUNING = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
OBSTACLES = {
    "virtual tokens": {"given": {"peft_config": TUNING}},
    "packed rows": {"packing": True, "max_length": 128},
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_would_not_be_exact_is_named_and_trained_as_in_stock(small, tmp_path, reason):
    settings = OBSTACLES[reason]
    assert reason in trainer_of(arrowfeed, "SFT", small, tmp_path, **settings).prepare_reports["train"].folding
    with pytest.raises(ValueError, match=f"fold_batches is True, but .*{reason}"):
        trainer_of(arrowfeed, "SFT", small, tmp_path, fold_batches=True, **settings)
    if reason != "packed rows":  # Those come in another order.
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Batches are not folded")
            assert_same_training("SFT", small, tmp_path, folded=False, **settings)


def test_a_batch_that_would_save_little_runs_as_it_is(small, tmp_path):
    trainer = trainer_of(arrowfeed, "SFT", small, tmp_path, per_device_train_batch_size=1, pad_to_multiple_of=None)
    assert outcome(trainer)[0][0]["computed_token_share"] == 1


@pytest.mark.parametrize("setting", [False, "false"])
def test_it_can_be_turned_off(small, tmp_path, setting):
    assert (
        "computed_token_share" not in outcome(trainer_of(arrowfeed, "DPO", small, tmp_path, fold_batches=setting))[0][0]
    )
    with pytest.raises(ValueError, match="`fold_batches` is 'yes'"):
        arrowfeed.DPOConfig(tmp_path, use_cpu=True, bf16=False, fold_batches="yes")


def test_a_users_own_loss_is_folded_but_generation_is_not_and_the_model_keeps_no_trace(small, tmp_path):
    class Own(arrowfeed.SFTTrainer):
        def compute_loss(self, model, inputs, **_):
            with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: rows.append(len(given[0]))):
                for cached in (True, False):
                    model.generate(inputs["input_ids"][:, :4], max_new_tokens=2, do_sample=False, use_cache=cached)
                assert set(rows) == {4}
                return model(**inputs).loss

    package, rows = type("Package", (), {"SFTTrainer": Own, "SFTConfig": arrowfeed.SFTConfig}), []
    trainer = trainer_of(package, "SFT", small, tmp_path)
    config = copy.deepcopy(trainer.model.config)
    trainer.train()
    assert rows[-1] == 1 and "forward" not in vars(trainer.model.model)
    trainer.save_model(tmp_path / "saved")
    assert trainer.model.config._attn_implementation == config._attn_implementation
    assert "fold" not in (tmp_path / "saved/config.json").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "saved").config.model_type == "llama"


def test_a_backward_pass_outside_the_trainer_finds_the_plan(small, tmp_path):
    def gradient(package):
        trainer = trainer_of(package, "Reward", small, tmp_path)
        trainer.model.train().gradient_checkpointing_enable()
        trainer.compute_loss(trainer.model, trainer.data_collator(trainer.train_dataset.to_list())).backward()
        return trainer.model.get_input_embeddings().weight.grad

    torch.testing.assert_close(gradient(arrowfeed), gradient(trl), atol=1e-4, rtol=1e-3)


def test_planning_reads_the_collators_tensor_and_not_the_device(small, tmp_path):
    trainer = trainer_of(arrowfeed, "DPO", small, tmp_path)
    loader = trainer.get_train_dataloader()
    loader.device = torch.device("meta")  # It holds no values, so reading from it fails.
    [batch], _ = trainer.get_batch_samples(iter(loader), 1, loader.device)
    assert batch["input_ids"].is_meta and on_the_cpu(batch["input_ids"]).any()

    changed = remember_source({"ids": torch.ones(2, device="meta")}, {"ids": torch.ones(2)})["ids"].add_(1)
    with pytest.raises(NotImplementedError):
        on_the_cpu(changed)
