"""Under `max_batch_tokens`, a step keeps stock TRL's examples, loss and gradient, and no pass is over the budget."""

import json
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset

import arrowfeed
from arrowfeed.cli.main import main
from arrowfeed.core.errors import DataError
from arrowfeed.rows.passes import Limits, PassLayout, Planner
from arrowfeed.trainers.trl.regrouping import obstacle_to_regrouping
from arrowfeed.training.examples import RememberingCollator
from arrowfeed.training.folding.guard import ADDS_A_LOSS
from arrowfeed.training.row_sizes import tokens_of_rows
from tests.images import image_chats
from tests.schema.forms import write_jsonl
from tests.trainers.trl import both
from tests.trainers.trl.both import assistant, user
from tests.trainers.trl.test_images import as_preferences, built
from tests.trainers.trl.test_own_loss import WAYS, package_with
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import Gradients, outcome, rows_for, trainer_of

pytestmark = pytest.mark.filterwarnings("error:Batches are not folded", "ignore:max_batch_tokens moves examples")

BUDGET = 256
KINDS = {"SFT": {}, "DPO": {}, "KTO": {"loss_type": "apo_zero_unpaired"}, "Reward": {}}
# An epoch of 20 rows ends with a short step, whose last micro-batch is short too.
STEPS = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4, "max_steps": 3, "learning_rate": 0.01}
EXACT_METRICS = ("num_tokens", "epoch", "rewards/margins", "logps/chosen", "accuracy", "margin", "mean_reward")


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    arrowfeed.disable()


def build(package, kind, tokenizer, folder, *, given=None, **settings):
    data = Dataset.from_list(rows_for(kind, 20))
    given = {"train_dataset": data, "eval_dataset": data} | (given or {})
    return trainer_of(package, kind, tokenizer, folder, given=given, **STEPS | KINDS[kind] | settings)


def planned(kind, tokenizer, folder, package=arrowfeed, **settings):
    return build(package, kind, tokenizer, folder, **{"max_batch_tokens": BUDGET} | settings)


def watch_tokens(model, *, with_gradients):
    """Return a list that gets the tokens that each pass computes."""
    tokens = []

    def count(module, inputs):
        if torch.is_grad_enabled() == with_gradients:
            tokens.append(inputs[0].numel())

    model.get_input_embeddings().register_forward_pre_hook(count)
    return tokens


def watch_passes(trainer):
    """Return a list that gets the step and the inputs of each pass that is run, tried ones included."""
    passes, prepare = [], trainer._prepare_inputs
    trainer._prepare_inputs = lambda inputs: passes.append((trainer.state.global_step, inputs)) or prepare(inputs)
    return passes


def assert_same(ours, stock):
    (logs, gradients), (their_logs, theirs) = ours, stock
    assert [entry["loss"] for entry in logs] == pytest.approx([entry["loss"] for entry in their_logs], abs=1e-4)
    assert ((gradients - theirs).norm(dim=1) < 1e-4 * theirs.norm(dim=1)).all()


@pytest.mark.parametrize("folds", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_each_step_has_the_loss_the_gradient_and_the_figures_of_stock_trl(small, tmp_path, kind, folds):
    counting = {"include_num_input_tokens_seen": "all"}
    stock, ours = (
        build(trl, kind, small, tmp_path, **counting),
        planned(kind, small, tmp_path, fold_batches=folds, **counting),
    )
    stock_tokens, tokens = (watch_tokens(each.model, with_gradients=True) for each in (stock, ours))
    expected, got = outcome(stock), outcome(ours)
    assert_same(got, expected)
    assert BUDGET / 2 < max(tokens) <= BUDGET < max(stock_tokens) * (2 if kind in ("SFT", "KTO") else 1)
    for entry, theirs in zip(got[0], expected[0], strict=True):
        assert entry.keys() - {"loss/answers"} == {*theirs, "computed_token_share"}
        # KTO's are means over each micro-batch's chosen rows, of which the micro-batches have different numbers.
        exact = theirs.keys() & EXACT_METRICS[: 2 if kind == "KTO" else None]
        assert {name: entry[name] for name in exact} == pytest.approx({name: theirs[name] for name in exact}, abs=1e-3)
    for name in ("num_input_tokens_seen", "total_flos"):
        assert getattr(ours.state, name) == getattr(stock.state, name)


def test_the_share_is_of_what_stock_trl_computes_in_its_own_micro_batches(small, tmp_path):
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 12, "max_steps": 1}
    stock, ours = build(trl, "SFT", small, tmp_path, **settings), planned("SFT", small, tmp_path, **settings)
    stock_tokens, passes = watch_tokens(stock.model, with_gradients=True), watch_passes(ours)
    tokens = watch_tokens(ours.model, with_gradients=True)
    outcome(stock)
    [log], _ = outcome(ours)
    trained = len(passes) - 2  # Two were only tried.
    assert trained < 6
    assert log["computed_token_share"] == pytest.approx(sum(tokens[-trained:]) / sum(stock_tokens))
    assert log["computed_token_share"] < 0.8


def test_token_metrics_are_means_over_the_steps_trained_tokens(small, tmp_path):
    whole = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1, "max_steps": 1}
    [theirs], _ = outcome(build(trl, "SFT", small, tmp_path, **whole))
    [ours], _ = outcome(planned("SFT", small, tmp_path, max_steps=1))
    assert ours["entropy"] == pytest.approx(theirs["entropy"], abs=1e-4)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_lora_with_gradient_checkpointing(small, tmp_path, kind):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    settings = {"given": {"peft_config": lora}, "gradient_checkpointing": True}
    assert_same(
        outcome(planned(kind, small, tmp_path, **settings)), outcome(build(trl, kind, small, tmp_path, **settings))
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"packing": True, "max_length": 128},
        {"packing": True, "packing_strategy": "wrapped", "max_length": 100},
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 48},
        {"pad_to_multiple_of": 48, "loss_type": "dft"},
    ],
    ids=["packed", "wrapped", "padding-free", "rounded"],
)
def test_other_layouts_of_a_batch(small, tmp_path, settings):
    ours = planned("SFT", small, tmp_path, **settings)
    tokens = watch_tokens(ours.model, with_gradients=True)
    assert_same(outcome(ours), outcome(build(arrowfeed, "SFT", small, tmp_path, fold_batches=False, **settings)))
    assert BUDGET / 2 < max(tokens) <= BUDGET


@pytest.mark.parametrize(
    "settings",
    [{}, {"padding_free": True, "max_length": None, "pad_to_multiple_of": 48}, {"gradient_checkpointing": True}],
    ids=["padded", "padding-free", "checkpointed"],
)
def test_micro_batches_are_joined_also_where_the_loss_is_a_mean_over_each(small, tmp_path, settings):
    """That is the loss of Qwen3.5 and Gemma 4 when they are loaded with their vision towers."""
    settings = settings | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 12, "max_steps": 2}
    stock, ours = build(trl, "SFT", small, tmp_path, **settings), planned("SFT", small, tmp_path, **settings)
    stock.model_accepts_loss_kwargs = ours.model_accepts_loss_kwargs = False
    passes = watch_passes(ours)
    assert_same(outcome(ours), outcome(stock))
    assert sum(step == 1 for step, _ in passes) <= 3  # Stock TRL makes 8.


def test_another_loss_that_is_a_mean_over_each_micro_batch_has_those_divided(small, tmp_path):
    settings = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "loss_type": "dft"}
    stock, ours = build(trl, "SFT", small, tmp_path, **settings), planned("SFT", small, tmp_path, **settings)
    stock.model_accepts_loss_kwargs = ours.model_accepts_loss_kwargs = False
    tokens = watch_tokens(ours.model, with_gradients=True)
    assert_same(outcome(ours), outcome(stock))
    assert max(tokens) <= BUDGET


def test_a_layer_that_adds_a_loss_for_each_batch_stops_the_run_before_its_first_step(small, tmp_path, monkeypatch):
    monkeypatch.setattr("arrowfeed.training.folding.folding.problem_with", lambda *_, **__: ADDS_A_LOSS)
    trainer = planned("SFT", small, tmp_path)
    with pytest.warns(UserWarning, match="not folded"), pytest.raises(ValueError, match="adds a loss of its own"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_passes_are_planned_as_padded_once_folding_has_stopped(small, tmp_path, monkeypatch):
    monkeypatch.setattr("arrowfeed.training.folding.folding.problem_with", lambda *_, **__: "it was told to")
    ours = planned("DPO", small, tmp_path)
    tokens = watch_tokens(ours.model, with_gradients=True)
    with pytest.warns(UserWarning, match="not folded"):
        assert_same(outcome(ours), outcome(build(trl, "DPO", small, tmp_path)))
    assert max(tokens[2:]) <= BUDGET  # Two passes were only tried.


def test_an_example_may_be_exactly_as_long_as_the_budget(small, tmp_path):
    ours = planned("SFT", small, tmp_path, max_batch_tokens=56, max_length=56, max_steps=1)
    tokens = watch_tokens(ours.model, with_gradients=True)
    outcome(ours)
    assert max(tokens) == 56


@pytest.mark.parametrize("source", ["rows", "stream", "packed stream", "folder"])
def test_a_resumed_run_ends_with_the_same_weights_even_under_dropout(small, tmp_path, source):
    def run(checkpoint=None):
        data = Dataset.from_list(rows_for("SFT", 40))
        if source == "folder":
            if checkpoint is None:
                arrowfeed.prepare_dataset(data, small, max_batch_tokens=BUDGET).save(tmp_path / "ready")
            data = str(tmp_path / "ready")
        settings = {"packing": True, "max_length": 128} if source == "packed stream" else {}
        settings |= {"model": {"attention_dropout": 0.1}, "save_strategy": "steps", "save_steps": 1}
        given = {"train_dataset": data.to_iterable_dataset() if "stream" in source else data, "eval_dataset": None}
        trainer = planned("SFT", small, tmp_path, given=given, optim="adamw_torch", **settings)
        trainer.train(checkpoint)
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters())

    assert torch.equal(run(), run(str(tmp_path / "checkpoint-1")))


def test_the_trial_leaves_no_trace_and_is_made_again_once_the_optimizer_has_its_state(small, tmp_path, monkeypatch):
    def run():
        trainer = planned("SFT", small, tmp_path, optim="adamw_torch", model={"attention_dropout": 0.1})
        passes = watch_passes(trainer)
        return *outcome(trainer), np.bincount([step for step, _ in passes])

    logs, gradients, passes = run()
    monkeypatch.setattr("arrowfeed.trainers.trl.passes.MemoryTrial.is_due", lambda *_: False)
    untried_logs, untried_gradients, untried_passes = run()
    assert logs == untried_logs and torch.equal(gradients, untried_gradients)
    assert (passes - untried_passes).tolist() == [2, 2, 0]


def long_row(kind):
    row = rows_for(kind, 1)[0]
    return row | {
        "prompt": [user("many words " * 60)],
        "completion" if "completion" in row else "chosen": [assistant("The end")],
    }


def test_a_pass_that_would_run_out_of_memory_late_does_so_at_the_start(small, tmp_path):
    data = Dataset.from_list([*rows_for("SFT", 40), long_row("SFT")])
    trainer = planned("SFT", small, tmp_path, given={"train_dataset": data}, max_steps=1, gradient_accumulation_steps=1)
    longest = max(map(len, trainer.train_dataset["input_ids"]))
    prepare = trainer._prepare_inputs

    def with_little_memory(inputs):
        if inputs["input_ids"].shape[1] == longest and len(inputs["input_ids"]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return prepare(inputs)

    trainer._prepare_inputs = with_little_memory
    with pytest.raises(torch.OutOfMemoryError, match="Lower max_batch_tokens"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
@pytest.mark.filterwarnings("ignore")
def test_an_example_over_the_budget_is_named_by_its_file_and_line_before_training(small, tmp_path, kind, mixed):
    rows = rows_for(kind, 9)
    rows[2] |= {"prompt": [user("too long " * 200)]}  # It is dropped, so the rows after it move up.
    rows[6] = long_row(kind)
    file = write_jsonl(tmp_path / "long.jsonl", rows)
    data = [{"path": str(write_jsonl(tmp_path / "a.jsonl", rows[:2]))}, {"path": str(file)}] if mixed else str(file)
    trainer = planned(kind, small, tmp_path, given={"train_dataset": data}, max_batch_tokens=120, max_length=300)
    passes = watch_passes(trainer)
    with pytest.raises(
        DataError, match=r"long.jsonl line 7, computes \d+ tokens.*The end.*at least \d+, or .* lower max"
    ):
        trainer.train()
    assert passes == []

    trainer.train_dataset = trainer.train_dataset.select(range(len(trainer.train_dataset))[::-1])
    with pytest.raises(DataError, match=r"long.jsonl line 7, computes"):
        trainer.train()


def test_in_a_stream_it_is_named_when_it_is_met(small, tmp_path):
    stream = Dataset.from_list([*rows_for("SFT", 14), long_row("SFT")]).to_iterable_dataset()
    trainer = planned(
        "SFT", small, tmp_path, given={"train_dataset": stream, "eval_dataset": None}, max_batch_tokens=120
    )
    with pytest.raises(DataError, match=r"An example of the train data computes .*The end"):
        trainer.train()
    assert trainer.state.global_step == 1


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DPO", {"max_length": 64}),
        ("DPO", {"max_length": 64, "truncation_mode": "keep_end"}),
        ("Reward", {}),
        ("KTO", {}),
    ],
)
def test_the_sizes_that_are_read_ahead_are_those_of_the_collated_rows(small, tmp_path, kind, settings):

    trainer = build(arrowfeed, kind, small, tmp_path, **settings)
    batch = RememberingCollator(trainer.data_collator)(trainer.train_dataset.to_list())
    for layout, padding in ((PassLayout.PADDED, 0), (PassLayout.FOLDED, 1), (PassLayout.SHARED, 1)):
        sizes = Planner([each.example for each in batch.drawn], Limits(layout=layout)).sizes
        assert (tokens_of_rows(trainer.train_dataset, layout, trainer.args) + padding).tolist() == sizes.tolist()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [*((kind, {}) for kind in KINDS), ("SFT", {"padding_free": True, "max_length": None})],
)
@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_evaluation_stays_within_the_budget_and_gives_the_results_of_whole_batches(small, tmp_path, kind, settings):
    settings = settings | {"per_device_eval_batch_size": 12}
    stock, ours = (
        build(trl, kind, small, tmp_path, **settings),
        planned(kind, small, tmp_path, fold_batches=False, **settings),
    )
    tokens = watch_tokens(ours.model, with_gradients=False)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], abs=1e-4)
    got, expected = (each.predict(each.eval_dataset) for each in (ours, stock))
    assert max(tokens) <= BUDGET
    if kind == "Reward":
        np.testing.assert_allclose(got.predictions, expected.predictions, atol=1e-3)
        return
    is_token = (expected.label_ids != -100) & (expected.label_ids != small.pad_token_id)
    assert (got.label_ids == expected.label_ids)[is_token].all()
    np.testing.assert_allclose(got.predictions[is_token], expected.predictions[is_token], atol=1e-3)


def test_the_reference_is_precomputed_within_the_budget(small, tmp_path):

    settings = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 16, "max_steps": 1}
    reference = tiny(seed=1)
    tokens = watch_tokens(reference, with_gradients=False)
    args = arrowfeed.DPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, max_batch_tokens=BUDGET, fold_batches=False, **settings
    )
    data = Dataset.from_list(rows_for("DPO", 20))
    ours = arrowfeed.DPOTrainer(tiny(), reference, args, train_dataset=data, processing_class=small)
    assert max(tokens) <= BUDGET
    expected = build(trl, "DPO", small, tmp_path, **settings).train_dataset["ref_chosen_logps"]
    assert list(ours.train_dataset["ref_chosen_logps"]) == pytest.approx(list(expected), abs=1e-3)


def without_the_last_label(self, model, inputs, *args):
    inputs["completion_mask"][torch.arange(len(inputs["input_ids"])), inputs["attention_mask"].sum(1) - 1] = 0
    own = next(base for base in type(self).__mro__ if base.__name__ == "Own")
    return super(own, self).training_step(model, inputs, *args)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow(every=2)
def test_a_users_training_step_gets_each_pass(small, tmp_path, way):
    methods = {"training_step": without_the_last_label}
    stock = outcome(build(package_with("stock", "DPO", methods), "DPO", small, tmp_path))
    with pytest.warns(UserWarning, match="max_batch_tokens moves examples"):
        ours = planned("DPO", small, tmp_path, package_with(way, "DPO", methods))
    assert_same(outcome(ours), stock)
    assert "training_step" not in vars(ours)


def over_the_step(self, model, inputs, num_items_in_batch=None, **_):
    return model(**inputs, num_items_in_batch=num_items_in_batch).loss


def over_the_batch(self, model, inputs, **_):
    return model(**inputs).loss


def summed_scores(self, model, inputs, **_):
    return model(**inputs).logits.square().sum()


def own_backward(self, model, inputs, *_):
    loss = self.compute_loss(model, inputs) / self.current_gradient_accumulation_steps
    loss.backward()
    return loss.detach()


def test_a_users_loss_over_the_steps_tokens_is_kept(small, tmp_path):
    stock, ours = (package_with(way, "SFT", {"compute_loss": over_the_step}) for way in ("stock", "subclass"))
    assert_same(outcome(planned("SFT", small, tmp_path, ours)), outcome(build(stock, "SFT", small, tmp_path)))


@pytest.mark.parametrize(
    ("kind", "methods", "message"),
    [
        ("SFT", {"compute_loss": over_the_batch}, "your own loss is a mean over each batch"),
        ("Reward", {"compute_loss": summed_scores}, "your own loss is a sum over each batch"),
        ("Reward", {"training_step": own_backward}, r"does not call `self.accelerator.backward\(loss\)`"),
        (
            "SFT",
            {"get_train_dataloader": lambda self: [self.data_collator([row]) for row in self.train_dataset]},
            "do not come straight from the trainer's own loader",
        ),
    ],
)
def test_a_users_code_that_passes_would_mislead_is_refused_before_any_step(small, tmp_path, kind, methods, message):
    trainer = planned(kind, small, tmp_path, package_with("subclass", kind, methods))
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def on_the_left_and_longer(rows):
    """Reverse the rows, repeat each one's tokens, and pad on the left."""
    ids = [torch.tensor(row["input_ids"] * 2) for row in reversed(rows)]
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-1, padding_side="left")
    labels = ids.masked_fill((ids < 0) | (ids.roll(1, 1) < 0), -100)
    positions = ((ids >= 0).cumsum(1) - 1).clamp(min=0)
    labels = labels.masked_fill(positions == 0, -100)
    return {
        "input_ids": ids.clamp(min=0),
        "attention_mask": (ids >= 0).long(),
        "position_ids": positions,
        "labels": labels,
    }


def test_a_users_collator_is_measured_by_what_it_makes(small, tmp_path):
    given = {"data_collator": on_the_left_and_longer}
    ours = planned("SFT", small, tmp_path, given=given, max_batch_tokens=400)
    tokens = watch_tokens(ours.model, with_gradients=True)
    assert_same(outcome(ours), outcome(build(trl, "SFT", small, tmp_path, given=given)))
    assert 200 < max(tokens) <= 400


def test_examples_come_whole_from_a_loaders_worker(small, tmp_path):
    trainer = planned("SFT", small, tmp_path, dataloader_num_workers=1)
    drawn = [each for batch in trainer.get_train_dataloader() for each in batch.drawn]
    assert [each.example.sequences[0].tolist() for each in drawn] == [each.row["input_ids"] for each in drawn]
    assert len(drawn) == 20


def test_only_a_steps_last_pass_is_marked_as_its_end(small, tmp_path, monkeypatch):
    """DeepSpeed makes its optimizer step inside the backward pass that has this mark."""
    monkeypatch.setattr("arrowfeed.trainers.trl.passes.MemoryTrial.is_due", lambda *_: False)
    trainer, marks = planned("DPO", small, tmp_path, max_steps=1), []
    backward = trainer.accelerator.backward
    trainer.accelerator.backward = lambda loss: marks.append(trainer.accelerator.sync_gradients) or backward(loss)
    trainer.train()
    assert len(marks) > 1 and marks == [False] * (len(marks) - 1) + [True]


@pytest.mark.parametrize(("stage", "accumulation", "is_refused"), [(2, 1, True), (2, 2, False), (3, 1, False)])
def test_an_offloaded_optimizer_needs_accumulation_below_zero_3(small, tmp_path, stage, accumulation, is_refused):
    trainer = planned("SFT", small, tmp_path, gradient_accumulation_steps=accumulation)
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu"}}
    trainer.args.deepspeed_plugin = SimpleNamespace(deepspeed_config={"zero_optimization": zero})
    assert ("offloaded optimizer" in (obstacle_to_regrouping(trainer) or "")) == is_refused


@pytest.mark.parametrize(("conv_bias", "least", "most"), [(True, 200, 400), (False, 400, 1600)])
def test_padded_rows_stay_within_the_budget_only_if_a_mixer_runs_on_them(small, tmp_path, conv_bias, least, most):
    model = {"layer_types": ["conv", "full_attention"], "conv_bias": conv_bias}
    settings = {"family": "lfm2", "model": model, "max_steps": 2}
    ours = planned("DPO", small, tmp_path, max_batch_tokens=400, **settings)
    passes = watch_passes(ours)
    assert_same(outcome(ours), outcome(build(trl, "DPO", small, tmp_path, **settings)))
    assert least < max(inputs["input_ids"].numel() for _, inputs in passes) <= most
    assert ours.prepare_reports["train"].folding.startswith("on")


def test_callbacks_see_the_events_of_stock_trl(small, tmp_path):
    class Events(transformers.TrainerCallback):
        def __init__(self):
            self.seen = []
            for name in ("on_step_begin", "on_substep_end", "on_optimizer_step", "on_step_end", "on_epoch_end"):
                setattr(self, name, lambda args, state, *_, name=name, **__: self.seen.append((name, state.epoch)))

    def events(trainer):
        trainer.add_callback(callback := Events())
        trainer.train()
        return callback.seen

    assert events(planned("SFT", small, tmp_path)) == events(build(trl, "SFT", small, tmp_path))


def test_steps_are_whole_again_after_a_callback_has_ended_an_epoch_within_one(small, tmp_path):
    class EndsTheEpoch(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_epoch_stop, self.has_ended = not hasattr(self, "has_ended"), True

    def gradients(trainer):
        trainer.add_callback(EndsTheEpoch())
        return outcome(trainer)[1]

    settings = {"max_steps": 8, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    ours = gradients(planned("Reward", small, tmp_path, **settings))
    theirs = gradients(build(trl, "Reward", small, tmp_path, **settings))
    assert ((ours - theirs).norm(dim=1) < 1e-4 * theirs.norm(dim=1)).all()


def test_without_the_settings_nothing_is_planned(small, tmp_path):
    trainer = build(arrowfeed, "SFT", small, tmp_path, max_steps=1, balance_ranks=True)  # One rank needs no balance.
    passes = watch_passes(trainer)
    trainer.train()
    assert [len(inputs["input_ids"]) for _, inputs in passes] == [3] * 4
    assert {batch.drawn for batch in trainer.get_train_dataloader()} == {()}


REFUSED = {
    "KL term": ("KTO", {"loss_type": "kto"}),
    "'aot'": ("DPO", {"loss_type": ["aot"]}),
    "'sft'": ("DPO", {"loss_type": ["sigmoid", "sft"]}),
    "auxiliary loss": ("DPO", {"family": "mixtral"}),
    "neftune_noise_alpha": ("SFT", {"neftune_noise_alpha": 5.0}),
    "over 48 tokens": ("SFT", {"family": "phi3"}),
    "LOMO": ("SFT", {"optim": "lomo"}),
}


@pytest.mark.parametrize("setting", [{"balance_ranks": True}, {"max_batch_tokens": BUDGET}], ids=["balance", "budget"])
@pytest.mark.parametrize("reason", REFUSED)
def test_a_gradient_that_depends_on_who_shares_a_batch_is_refused(small, tmp_path, reason, setting):
    kind, settings = REFUSED[reason]
    with pytest.raises(ValueError, match=f"{next(iter(setting))} cannot be used here: .*{reason}"):
        build(arrowfeed, kind, small, tmp_path, **settings | setting)


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "many"])
def test_a_budget_that_is_no_count_is_refused(tmp_path, value):
    with pytest.raises(ValueError, match=r"`max_batch_tokens` is .* a positive whole number of tokens"):
        arrowfeed.SFTConfig(str(tmp_path), use_cpu=True, max_batch_tokens=value)


def test_the_budget_goes_in_dataset_kwargs_and_is_no_part_of_a_cache_key(small, tmp_path, cache_dir):
    build(arrowfeed, "SFT", small, tmp_path)
    stored = set(cache_dir.rglob("rows.arrow"))
    package = type("Package", (), {"SFTTrainer": arrowfeed.SFTTrainer, "SFTConfig": trl.SFTConfig})
    trainer = build(package, "SFT", small, tmp_path, dataset_kwargs={"max_batch_tokens": 100}, max_steps=1)
    tokens = watch_tokens(trainer.model, with_gradients=True)
    trainer.train()
    assert max(tokens) <= 100 and stored and set(cache_dir.rglob("rows.arrow")) == stored


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_inspect_predicts_the_share_under_a_budget(small, model_folder, tmp_path, capsys, kind):
    # One step holds all rows, each in a batch of its own, so their order has no part.
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 20, "max_batch_tokens": 600}
    file, page = write_jsonl(tmp_path / "a.jsonl", rows_for(kind, 20)), tmp_path / "page.html"
    flags = settings | {"format": kind.lower(), "dataset_name": file, "model_name_or_path": model_folder, "html": page}
    main(["inspect", "--json", *(text for name, value in flags.items() for text in (f"--{name}", str(value)))])
    predicted = json.loads(capsys.readouterr().out)["folding"]["computed_token_share"]
    [log], _ = outcome(planned(kind, small, tmp_path, max_steps=1, **settings))
    assert log["computed_token_share"] == pytest.approx(predicted, abs=0.02) and predicted < 0.8
    assert "and passes of up to 600 tokens" in page.read_text()


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
@pytest.mark.filterwarnings("ignore:For .* rows")
def test_rows_with_images_keep_their_pixels(tmp_path, kind):
    rows = image_chats(tmp_path, 6)
    rows = as_preferences(rows) if kind == "DPO" else rows

    def run(**settings):
        settings |= {"per_device_train_batch_size": 6, "max_steps": 1, "logging_steps": 1, "optim": "sgd"}
        trainer = built(both.ours, "qwen2_5_vl", rows, kind, given={"callbacks": [Gradients()]}, **settings)
        return watch_passes(trainer), outcome(trainer)

    [(_, whole)], expected = run()
    passes, got = run(max_batch_tokens=whole["input_ids"].numel() // 2)
    assert_same(got, expected)
    assert len(passes) >= 2 + 2
