"""Folded batches give stock TRL's losses and gradients in float32."""

import random

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset

import arrowfeed
from arrowfeed.training.folding.cost import Estimate
from tests.support import sentence, skip_before
from tests.trainers.trl.both import QUIET, assistant, user
from tests.training.folding.models import FAMILIES, SIZES, WINDOW, tiny

pytestmark = pytest.mark.filterwarnings("error:Batches are not folded")

ANSWERS = {
    "SFT": ["completion"],
    "KTO": ["completion"],
    "DPO": ["chosen", "rejected"],
    "Reward": ["chosen", "rejected"],
}


def rows_for(kind, count=8):
    rng = random.Random(0)
    prompts = [[{"role": "system", "content": "Be brief."}, user(sentence(rng, 8))] for _ in range(count)]
    answers = ANSWERS.get(kind, [])
    rows = [{"prompt": prompt} | {name: [assistant(sentence(rng, 8))] for name in answers} for prompt in prompts]
    return [row | {"label": number % 3 > 0} for number, row in enumerate(rows)] if kind == "KTO" else rows


def by_length(completions, **_):
    return [float(len(str(completion)) % 7) for completion in completions]


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(
            torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
        )


def trainer_of(package, kind, tokenizer, folder, family="llama", *, model=None, given=None, **settings):
    given = dict(given or {})
    if kind in ("DPO", "KTO") and "peft_config" not in given:
        given["ref_model"] = tiny(family, seed=1, **model or {})
    usual = {"max_steps": 1, "per_device_train_batch_size": 4, "logging_steps": 1, "gradient_checkpointing": False}
    if kind in ("GRPO", "RLOO"):
        given["reward_funcs"], usual = by_length, usual | {"num_generations": 2, "max_completion_length": 6}
    if kind == "RLOO":
        usual["beta"] = 0.0  # A reference model would be loaded by name.
    if kind == "Distillation":
        given.setdefault("teacher_model", tiny(family, seed=1, **model or {}))
        usual["max_completion_length"] = 6
    args = getattr(package, f"{kind}Config")(
        str(folder), **QUIET | usual | {"max_grad_norm": 0, "optim": "sgd"} | settings
    )
    data, model = Dataset.from_list(rows_for(kind)), tiny(family, scores=kind == "Reward", **model or {})
    given = {"model": model, "train_dataset": data, "eval_dataset": data} | given
    return getattr(package, f"{kind}Trainer")(args=args, processing_class=tokenizer, callbacks=[Gradients()], **given)


def outcome(trainer, checkpoint=None):
    trainer.train(checkpoint)
    [gradients] = (each.steps for each in trainer.callback_handler.callbacks if isinstance(each, Gradients))
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    untimed = [{name: value for name, value in entry.items() if name != "data_wait"} for entry in logs]
    return untimed, torch.stack(gradients).cpu()


def assert_same_training(*args, folded=True, tolerance=1e-4, **settings):
    ours, stock = (outcome(trainer_of(side, *args, **settings)) for side in (arrowfeed, trl))
    assert_same_outcome(ours, stock, folded=folded, tolerance=tolerance)


def assert_same_outcome(ours, stock, *, folded=True, tolerance=1e-4):
    (logs, gradients), (their_logs, theirs) = ours, stock
    assert [entry["loss"] for entry in logs] == pytest.approx([entry["loss"] for entry in their_logs], abs=tolerance)
    assert (gradients - theirs).norm() < tolerance * theirs.norm()
    assert all((entry.get("computed_token_share", 1) < 0.9) == folded for entry in logs)


@pytest.fixture
def spreading(monkeypatch):
    """As on a GPU that has no kernel for variable lengths: attention sees the padded batch."""
    monkeypatch.setattr(Estimate, "by_segment", False)
    monkeypatch.setattr(Estimate, "pays", True)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "Reward", "GRPO"])
@pytest.mark.slow(every=5)
def test_each_family_in_each_trainer(small, tmp_path, kind, family):
    assert_same_training(kind, small, tmp_path, family)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])  # Padded on the right, and on both sides.
@pytest.mark.slow(every=5)
def test_each_family_with_attention_on_the_padded_batch(small, tmp_path, spreading, kind, family):
    assert_same_training(kind, small, tmp_path, family)


def test_a_model_that_takes_images_is_folded_on_text(small, tmp_path, monkeypatch):
    skip_before("transformers", 5, 27, because="Gemma 3 cannot train on text without token_type_ids")

    def gemma3(family, seed=0, **_):
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Gemma3Config(
            text_config=SIZES | WINDOW,
            vision_config=vision | {"image_size": 28, "patch_size": 14},
            mm_tokens_per_image=4,
        )
        torch.manual_seed(seed)
        return transformers.Gemma3ForConditionalGeneration(config)

    monkeypatch.setitem(globals(), "tiny", gemma3)
    assert_same_training("DPO", small, tmp_path)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_lora_with_gradient_checkpointing_over_several_steps(small, tmp_path, kind, reentrant):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    assert_same_training(kind, small, tmp_path, "gemma3_text", given={"peft_config": lora}, max_steps=3, **settings)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_the_routers_auxiliary_loss_counts_a_prompt_for_each_row(small, tmp_path, kind):
    assert_same_training(
        kind, small, tmp_path, "mixtral", model={"router_aux_loss_coef": 5.0, "output_router_logits": True}
    )


def test_precomputed_references_and_evaluation_are_folded_too(small, tmp_path, monkeypatch):
    def widths(module, inputs):
        seen.append(inputs[0].shape[0])

    seen, results = [], []
    for package in (trl, arrowfeed):
        seen.clear()
        with torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, inputs: widths(module, inputs) if isinstance(module, torch.nn.Embedding) else None
        ):
            trainer = trainer_of(package, "DPO", small, tmp_path, precompute_ref_log_probs=True)
        results.append((trainer.train_dataset["ref_chosen_logps"][:], trainer.evaluate(), seen[-1]))
    (theirs, their_metrics, their_rows), (mine, metrics, rows) = results
    assert mine == pytest.approx(theirs, rel=1e-5) and rows == 1 < their_rows
    assert metrics["eval_loss"] == pytest.approx(their_metrics["eval_loss"], abs=1e-4)
    assert metrics["eval_computed_token_share"] < 0.9


def left_padded(label_first_token):
    def collate(rows):
        ids = trl.trainer.utils.pad([torch.tensor(row["input_ids"]) for row in rows], -1, "left")
        mask = ids >= 0
        labelled = mask if label_first_token else mask & (mask.cumsum(1) > 1)
        return {"input_ids": ids.clamp(min=0), "attention_mask": mask.long(), "labels": ids.where(labelled, -100)}

    return {"data_collator": collate}


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@pytest.mark.parametrize("predicts_from_padding", [False, True])
def test_left_padding(small, tmp_path, family, predicts_from_padding):
    given = left_padded(predicts_from_padding)
    assert_same_training(
        "SFT", small, tmp_path, family, given=given, per_device_train_batch_size=8, folded=not predicts_from_padding
    )


def prompts_in_each_micro_batch(trainer):
    def count(module, args, kwargs):
        if torch.is_grad_enabled():
            prompts = kwargs["input_ids"].where((kwargs["labels"] == -100) & (kwargs["attention_mask"] == 1), -1)
            counts.append(len(prompts.unique(dim=0)))

    counts = []
    trainer.model.register_forward_pre_hook(count, with_kwargs=True)
    trainer.train()
    return counts


@pytest.mark.parametrize("loss_type", ["dapo", "bnpo"])
def test_grpo_puts_a_prompts_completions_together_where_the_loss_allows(small, tmp_path, loss_type):
    settings = {"num_generations": 4, "gradient_accumulation_steps": 4, "loss_type": loss_type, "max_steps": 2}
    assert_same_training("GRPO", small, tmp_path, **settings)
    prompts = prompts_in_each_micro_batch(trainer_of(arrowfeed, "GRPO", small, tmp_path, **settings))
    assert (set(prompts) == {1}) == (loss_type == "dapo")
