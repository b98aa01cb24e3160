"""The SFT trainer gives trees the loss, the gradient and the metrics that stock TRL gives their branches."""

import os

import peft
import pytest
import torch
import trl
from transformers import AutoConfig, AutoModelForImageTextToText
from trl.chat_template_utils import qwen3_chat_template

import arrowfeed
from arrowfeed.core.errors import DataError
from arrowfeed.core.names import TRACE
from tests.support import run_ranks, skip_before
from tests.trainers.trl.both import with_template
from tests.trainers.trl.tree_runs import USUAL, branches_of, chats, model_of, on_branches, on_trees
from tests.training.folding.models import WINDOW
from tests.training.folding.test_guard import leaking, with_a_loss_in_backward
from tests.training.folding.test_same_training import assert_same_outcome, outcome

METRICS = ("entropy", "mean_token_accuracy", "num_tokens", "aux_loss", "num_input_tokens_seen")


def assert_as_branches(folder, family="qwen3", *, own=None, **settings):
    ours = on_trees(folder, family, **settings | (own or {}))
    assert "tree_ids" in ours.train_dataset.column_names
    mine, theirs = outcome(ours), outcome(on_branches(ours.train_dataset, folder, family, **settings))
    assert_same_outcome(mine, theirs)
    for name in METRICS:
        assert mine[0][0].get(name) == pytest.approx(theirs[0][0].get(name), abs=1e-4), name
    return ours, mine[0][0]


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize("packs", [False, True])
def test_each_family(tmp_path, family, packs):
    own = {"packing": True, "tree_rows": True} if packs else {}
    trainer, log = assert_as_branches(tmp_path, family, own=own, gradient_checkpointing=packs)
    report = trainer.prepare_reports["train"]
    as_stored = report.tree_tokens / report.tokens_out  # Trees that are not packed also share their system prompt.
    assert log["computed_token_share"] == pytest.approx(as_stored) if packs else log["computed_token_share"] < as_stored
    assert report.folding == "on"


SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}
OWN_WAYS = {"opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "dropout": 0.0}, "gemma4_text": SHARED_KEYS}


@pytest.mark.parametrize("family", OWN_WAYS)
def test_a_head_that_calls_its_decoder_in_its_own_way(tmp_path, family):
    """With label smoothing TRL calls the model's own `forward`, and not the fused head's."""
    skip_before("transformers", 5, 27, because="OPT makes its own mask")
    assert_as_branches(tmp_path, family, model=OWN_WAYS[family], label_smoothing_factor=0.1)


@pytest.mark.parametrize(
    ("family", "text"), [("gemma3", "gemma3_text"), ("gemma4", "gemma4_text"), ("mistral3", "mistral")]
)
def test_a_model_that_takes_images_and_computes_its_own_loss(tmp_path, family, text):
    skip_before("transformers", 5, 27, because="Gemma 3 cannot train without token types")

    def image_model():
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        parts = {"text_config": model_of(text).config.to_dict()}
        config = AutoConfig.for_model(family, **parts, vision_config=None if family == "gemma4" else vision)
        return {"model": AutoModelForImageTextToText.from_config(config)}

    ours = on_trees(tmp_path, given=image_model(), trainer=OwnLoss, tree_rows=True)
    plain = on_trees(tmp_path, given=image_model(), trainer=OwnLoss, fold_batches=False)
    assert_same_outcome(outcome(ours), outcome(plain))


LORA = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "k_proj"], init_lora_weights=False)
SETTINGS = {
    "dft": {"loss_type": "dft"},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "the router's loss": {"family": "mixtral", "router_aux_loss_coef": 3.0},
    "LoRA": {"given": {"peft_config": LORA}, "gradient_checkpointing": True},
    "reentrant": {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    "tokens seen": {"include_num_input_tokens_seen": "non_padding"},
    "a loader's worker": {"dataloader_num_workers": 1},
    "a budget": {"own": {"max_batch_tokens": 400}},
    "all columns": {"remove_unused_columns": False},
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("case", SETTINGS)
def test_trls_other_settings(tmp_path, case):
    assert_as_branches(tmp_path, **SETTINGS[case])


def test_accumulation(tmp_path):
    ours = on_trees(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    assert_same_outcome(outcome(ours), outcome(on_branches(ours.train_dataset, tmp_path)))


def test_selective_checkpointing(tmp_path):
    skip_before("trl", 1, 21, because="it has no selective checkpointing")
    ours = on_trees(tmp_path, gradient_checkpointing=True, gradient_checkpointing_kwargs={"selective": True})
    assert_same_outcome(outcome(ours), outcome(on_branches(ours.train_dataset, tmp_path)))


@pytest.mark.parametrize("budget", [None, 400])
def test_evaluation_now_and_later(tmp_path, budget):
    ours = on_trees(tmp_path, given={"eval_dataset": chats(seed=1)}, max_batch_tokens=budget)
    stock = on_branches(ours.train_dataset, tmp_path, given={"eval_dataset": branches_of(ours.eval_dataset)})
    expected = stock.evaluate()
    for found in (ours.evaluate(), ours.evaluate(chats(seed=1))):
        for name in ("eval_loss", "eval_entropy", "eval_mean_token_accuracy"):
            assert found[name] == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_predictions_are_for_plain_rows(tmp_path):
    trainer = on_trees(tmp_path)
    assert len(trainer.predict(chats()).label_ids) == len(branches_of(trainer.train_dataset))


def test_a_stream_and_enable_give_the_same_step(tmp_path):
    expected = outcome(on_trees(tmp_path))
    streamed = on_trees(tmp_path, data=chats().to_iterable_dataset())
    assert "\n  trees " in str(streamed.prepare_reports["train"])
    assert_same_outcome(outcome(streamed), expected)
    arrowfeed.enable()
    try:
        assert_same_outcome(outcome(on_trees(tmp_path, trainer=trl.SFTTrainer)), expected)
    finally:
        arrowfeed.disable()


def test_a_model_that_is_given_by_name(tmp_path):
    model_of("qwen3").save_pretrained(tmp_path / "model")
    by_name = on_trees(tmp_path, given={"model": str(tmp_path / "model")})
    assert_same_outcome(outcome(by_name), outcome(on_trees(tmp_path)))


def test_a_resumed_run_takes_the_same_steps(tmp_path):
    settings = {"max_steps": 4, "per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 2}
    settings["model"] = {"attention_dropout": 0.1}
    whole = outcome(on_trees(tmp_path, **settings))[1]
    assert torch.equal(outcome(on_trees(tmp_path, **settings), str(tmp_path / "checkpoint-2"))[1], whole[2:])


class OwnLoss(arrowfeed.SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss


class OwnPreparation(arrowfeed.SFTTrainer):
    def _prepare_dataset(self, *args, **kwargs):
        return super()._prepare_dataset(*args, **kwargs).filter(lambda row: len(row["input_ids"]) > 3)


TUNING = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
OBSTACLES = {
    "fold_batches is False": {"fold_batches": False},
    "your collator": {"given": {"data_collator": trl.trainer.sft_trainer.DataCollatorForLanguageModeling(2)}},
    "virtual tokens": {"given": {"peft_config": TUNING}},
    "torch.compile": {"torch_compile": True, "torch_compile_backend": "eager"},
    "share its noise": {"family": "mixtral", "model": {"attention_dropout": 0.1}},
    "the model does not make its causal mask": {"family": "openai-gpt", "model": {"attn_implementation": "eager"}},
}
DOUBTS = {
    "your own loss": {"trainer": OwnLoss},
    "your _prepare_dataset": {"trainer": OwnPreparation},
    "compute_metrics": {"given": {"compute_metrics": lambda _: {}}},
    "NEFTune": {"neftune_noise_alpha": 5.0},
}


@pytest.mark.parametrize("reason", OBSTACLES | DOUBTS)
def test_otherwise_the_rows_are_plain_and_the_report_says_why(tmp_path, monkeypatch, reason):
    monkeypatch.setattr("os.environ", os.environ.copy())  # A config writes its compiler there.
    trainer = on_trees(tmp_path, **(OBSTACLES | DOUBTS)[reason])
    assert "input_ids" in trainer.train_dataset.column_names and reason in str(trainer.prepare_reports["train"])
    if reason in OBSTACLES:
        with pytest.raises(ValueError, match=f"tree_rows is True, but .*{reason}"):
            on_trees(tmp_path, tree_rows=True, **OBSTACLES[reason])


def test_a_loss_of_your_own_gets_trees_on_request(tmp_path):
    ours = on_trees(tmp_path, trainer=OwnLoss, tree_rows=True)
    assert_same_outcome(outcome(ours), outcome(on_branches(ours.train_dataset, tmp_path)))


def test_a_loss_that_is_set_later_gets_no_tree_unasked(tmp_path):
    trainer = on_trees(tmp_path)
    trainer.compute_loss = lambda model, inputs, **_: model(**inputs).loss
    with pytest.raises(ValueError, match="your own loss may expect a row"):
        trainer.train()


def test_a_model_that_fails_the_guard_gets_plain_rows_before_training(tmp_path, monkeypatch):
    holder = type("Holder", (), {"model": model_of("qwen3")})
    trainer = on_trees(tmp_path, given={"model": with_a_loss_in_backward(holder).model})
    assert "input_ids" in trainer.train_dataset.column_names and list(trainer.prepare_reports) == ["train"]
    assert "adds a loss of its own" in str(trainer.prepare_reports["train"])
    leaking(monkeypatch, 1e-6)
    with pytest.raises(ValueError, match=r"tree_rows is True, but .*one answer reaches another"):
        on_trees(tmp_path, tree_rows=True)


def test_trees_that_were_prepared_ahead(tmp_path):
    settings = {"split_turns": True, "tree_rows": True, "max_length": USUAL["max_length"]}
    trees = arrowfeed.prepare_dataset(chats(), with_template(qwen3_chat_template), **settings).dataset
    expected = outcome(on_branches(trees, tmp_path))
    assert_same_outcome(outcome(on_trees(tmp_path, data=trees)), expected)
    skipping = {"dataset_kwargs": {"skip_prepare_dataset": True}, "split_turns": False}
    assert_same_outcome(outcome(on_trees(tmp_path, data=trees, **skipping)), expected)
    with pytest.raises((DataError, ValueError), match=r"trees.*fold_batches is False"):
        on_trees(tmp_path, data=trees, fold_batches=False)


def test_a_batch_fails_in_a_loop_of_your_own_and_a_cut_row_is_refused(tmp_path):
    trainer = on_trees(tmp_path)
    with pytest.raises(AttributeError, match="This batch is a tree"):
        trainer.model(**next(iter(trainer.get_train_dataloader())))
    with pytest.raises(ValueError, match="cannot be cut"):
        trainer.data_collator(
            [{name: values[:5] for name, values in trainer.train_dataset[3].items() if name != TRACE}]
        )


def test_two_ranks(tmp_path):
    run_ranks(2, "-m", "tests.trainers.trl.tree_ranks_script", tmp_path, env={"ARROWFEED_CACHE": str(tmp_path)})
    assert [(tmp_path / f"{rank}.txt").read_text() for rank in range(2)] == ["done"] * 2
