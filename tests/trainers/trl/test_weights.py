"""In SFT, weights give the gradient of a plain loop, each example's loss is its own, and no weight is lost."""

import random

import numpy as np
import peft
import pytest
import torch
import trl
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening

import arrowfeed
from arrowfeed.core.errors import DataError
from arrowfeed.core.names import TRACE
from tests.images import image_chats
from tests.schema.forms import write_jsonl
from tests.support import skip_before, small_tokenizer
from tests.trainers.trl import both
from tests.trainers.trl.test_images import built
from tests.trainers.trl.test_own_loss import WAYS, package_with, passing_on
from tests.trainers.trl.test_planned_steps import on_the_left_and_longer
from tests.trainers.trl.weighted import (
    ACCUMULATED,
    LAYOUTS,
    SOURCES,
    alone,
    assert_as_the_loop,
    assert_close,
    chats,
    documents_of,
    mixture,
    on_a_mixture,
    plain_loop,
    recorded,
    token_losses,
    trainer_on,
    weights_as_said,
)
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import outcome

pytestmark = pytest.mark.filterwarnings("error:Batches are not folded", "error:The batches do not come")

WORTH = {"weight": "worth"}


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    arrowfeed.disable()


RARE = ("padding-free", "packed trees", "trees under a budget")


@pytest.mark.parametrize("layout", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARE)) for name in LAYOUTS])
def test_the_gradient_is_a_plain_loops_and_each_source_has_its_loss_alone(tmp_path, layout):
    trainer = on_a_mixture(tmp_path, **LAYOUTS[layout])
    log, examples = assert_as_the_loop(trainer), recorded(tmp_path)
    assert ("tree_ids" in trainer.train_dataset.column_names) == ("trees" in layout)
    assert layout != "folded" or log["computed_token_share"] < 0.9
    for alias in SOURCES:
        loss, expected = alone(alias, "trees" in layout)
        own = examples[examples["source"] == alias]
        assert log[f"{alias}_loss"] == pytest.approx(loss, abs=1e-4)
        assert own["line"].tolist() == [1, 2, 3, 4]
        np.testing.assert_allclose(own[["trained_tokens", "loss"]].to_numpy(float), expected, atol=1e-4)


@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
def test_the_pieces_of_an_example_keep_its_weight(tmp_path, small, strategy):
    if strategy == "wrapped":
        skip_before("transformers", 5, 27, because="Trainer also counts the first label of each row")
    rng = random.Random(0)  # A token's hundreds are its row's number.
    rows = [
        {"input_ids": [100 * number + rng.randrange(99) for _ in range(rng.randint(5, 50))], "worth": number / 4}
        for number in range(1, 8)
    ]
    settings = {"packing": True, "packing_strategy": strategy, "max_length": 24, "assistant_only_loss": False}
    trainer = trainer_on(Dataset.from_list(rows), small, tmp_path, dataset_columns=WORTH, **settings)
    assert_as_the_loop(trainer, lambda labels: [label // 100 / 4 for label in labels])


def test_each_part_has_the_mean_loss_of_its_tokens(tmp_path):
    trainer = on_a_mixture(tmp_path, **LAYOUTS["packed trees"])
    model, tokenizer, losses = tiny("llama"), trainer.processing_class, {}
    for row in trainer.train_dataset:
        parts = np.repeat(row[TRACE]["span_part"], row[TRACE]["span_length"])[np.array(row["labels"]) != -100]
        by_token = [token_losses(model, *each)[np.array(each[1][1:]) != -100] for each in documents_of([row])]
        for part, loss in zip(parts, torch.cat(by_token).tolist(), strict=True):
            losses.setdefault(part, []).append(loss)
    [log], _ = outcome(trainer)
    assert "<think>" in tokenizer.decode(row["tree_ids"]) and "loss/tool_calls" not in log
    assert (log["loss/answers"], log["loss/reasoning"]) == pytest.approx(
        (np.mean(losses[1]), np.mean(losses[2])), abs=1e-4
    )


def test_weights_of_1_leave_the_loss_and_the_gradient_bit_for_bit(tmp_path, small):
    data = Dataset.from_list([row | {"worth": 1.0} for row in both.rows_of("chat", 9)])
    ours = trainer_on(data, small, tmp_path, dataset_columns=WORTH, fold_batches=False, **ACCUMULATED)
    ([log], gradients), ([theirs], expected) = map(
        outcome, (ours, trainer_on(data, small, tmp_path, package=trl, **ACCUMULATED))
    )
    assert log["loss"] == theirs["loss"] and torch.equal(gradients, expected)


def test_evaluation_is_unweighted(tmp_path):
    trainer = on_a_mixture(tmp_path, per_device_eval_batch_size=16)
    tokens, losses = np.array([each for alias in SOURCES for each in alone(alias)[1]]).T
    expected = np.average(losses, weights=tokens)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(expected, abs=1e-4)


def test_a_budget_keeps_the_weights_where_the_loss_is_a_mean_over_each_micro_batch(tmp_path):
    plain, planned = (on_a_mixture(tmp_path, **ACCUMULATED, max_batch_tokens=budget) for budget in (None, 256))
    plain.model_accepts_loss_kwargs = planned.model_accepts_loss_kwargs = False
    plain.loss_is_scaled_for_ga = planned.loss_is_scaled_for_ga = None
    ([theirs], [expected]), ([log], [gradient]) = outcome(plain), outcome(planned)
    assert_close(gradient, expected)
    assert (log["loss"], log["first_loss"]) == pytest.approx((theirs["loss"], theirs["first_loss"]), abs=1e-3)


def test_a_stream_keeps_its_weights_through_a_worker(tmp_path, small):
    stream = Dataset.from_list(chats(0, count=6)).to_iterable_dataset()
    settings = {"dataset_columns": WORTH, "dataloader_num_workers": 1, "per_device_train_batch_size": 6}
    assert_as_the_loop(trainer_on(stream, small, tmp_path, **settings))


def test_a_loader_that_makes_a_streams_batches_anew_cannot_lose_their_weights(tmp_path, small):
    def loader(self):
        return map(dict, arrowfeed.SFTTrainer.get_train_dataloader(self))

    stream = Dataset.from_list(chats(0)).to_iterable_dataset()
    own = package_with("subclass", "SFT", {"get_train_dataloader": loader})
    with pytest.raises(ValueError, match="this batch has lost them"):
        trainer_on(stream, small, tmp_path, package=own, dataloader_num_workers=1, dataset_columns=WORTH).train()


@pytest.mark.slow
def test_virtual_tokens_do_not_shift_the_weights(tmp_path, small):
    def gradient_with(weight):
        rows = Dataset.from_list([row | {"worth": weight} for row in both.rows_of("chat", 3)])
        adapter = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
        settings = {"given": {"peft_config": adapter}, "dataset_columns": WORTH, "fold_batches": False}
        return outcome(trainer_on(rows, small, tmp_path, **settings))[1]

    assert_close(gradient_with(0.5), gradient_with(1.0) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"packing": True, "padding_free": True}], ids=["padded", "joined"])
def test_a_blank_image_does_not_shift_the_weights(tmp_path, settings):
    def batch_with(has_blank):
        rows = [row | {"worth": 1 + number} for number, row in enumerate(image_chats(tmp_path, 12)[2::4])]
        packing = settings and settings | {"max_length": 64, "per_device_train_batch_size": 8}
        trainer = built(both.ours, "smolvlm", rows, dataset_columns=WORTH, **packing)
        trainer.data_collator.always_has_image = has_blank
        trainer.args.train_sampling_strategy = "sequential"
        return next(iter(trainer.get_train_dataloader()))

    plain, blank = batch_with(False), batch_with(True)
    assert "pixel_values" in blank and len(set(blank.trace.rows)) > 1
    assert np.array_equal(*(batch.trace.weights[batch["labels"] != -100] for batch in (plain, blank)))


@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow(every=5)
def test_an_override_that_calls_super_keeps_the_weights(tmp_path, way, method):
    assert_as_the_loop(on_a_mixture(tmp_path, package=package_with(way, "SFT", passing_on("SFT", method))))


def on_copies(self, model, inputs, *args):
    copies = {name: tensor.clone() for name, tensor in inputs.items()}
    return arrowfeed.SFTTrainer.training_step(self, model, copies, *args)


def own_loader(self):
    rows = self.train_dataset.remove_columns(set(self.train_dataset.column_names) - {"input_ids", "labels", TRACE})
    return DataLoader(rows, batch_size=16, collate_fn=DataCollatorForSeq2Seq(self.processing_class))


@pytest.mark.parametrize(("name", "method"), [("training_step", on_copies), ("get_train_dataloader", own_loader)])
def test_copies_of_a_batch_and_a_users_loader_keep_the_weights(tmp_path, name, method):
    assert_as_the_loop(on_a_mixture(tmp_path, package=package_with("subclass", "SFT", {name: method})))


def test_a_users_function_of_the_log_probabilities_gets_the_true_ones(tmp_path):
    def squared(self, model, inputs, num_items_in_batch=None):
        return model(**inputs, fused_lm_head=True).log_probs.square().sum() / num_items_in_batch

    trainer = on_a_mixture(tmp_path, package=package_with("subclass", "SFT", {"compute_loss": squared}))
    _, expected = plain_loop(trainer.train_dataset, weights_as_said(trainer.processing_class), torch.square)
    assert_close(outcome(trainer)[1][0], expected)


def test_a_loop_around_compute_loss_gets_the_weights_or_an_error(tmp_path):
    trainer = on_a_mixture(tmp_path)
    loss, _ = plain_loop(trainer.train_dataset, weights_as_said(trainer.processing_class))
    batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    assert batch.keys() == {"input_ids", "labels", "attention_mask"}
    assert trainer.compute_loss(trainer.model.train(), batch).item() == pytest.approx(loss, abs=1e-3)
    with pytest.raises(ValueError, match="this batch has lost them"):
        trainer.compute_loss(trainer.model, trainer.data_collator(trainer.train_dataset.to_list()))


@pytest.mark.parametrize("form", ["on the left", "joined"])
@pytest.mark.slow(every=2)
def test_the_tokens_of_a_users_collator_are_found(tmp_path, form):
    tokenizer = small_tokenizer()
    tokenizer.padding_side = "left"
    collator = DataCollatorWithFlattening() if form == "joined" else DataCollatorForSeq2Seq(tokenizer)
    assert_as_the_loop(on_a_mixture(tmp_path, given={"data_collator": collator}))


def from_logits(self, model, inputs, **_):
    return model(**inputs).loss


def in_reverse(self, model, inputs, **options):
    reversed_rows = {name: tensor.flip(0) for name, tensor in inputs.items()}
    return arrowfeed.SFTTrainer.compute_loss(self, model, reversed_rows, **options)


def test_a_loss_that_calls_trls_only_for_its_metrics_is_refused(tmp_path):
    def compute_loss(self, model, inputs, **options):
        arrowfeed.SFTTrainer.compute_loss(self, model, inputs, **options)
        return model(**inputs).loss

    trainer = on_a_mixture(tmp_path, package=package_with("subclass", "SFT", {"compute_loss": compute_loss}))
    with pytest.raises(ValueError, match="your own loss does not come from TRL's"):
        trainer.train()


UNKNOWN = {
    "your own loss does not come": {"package": package_with("subclass", "SFT", {"compute_loss": from_logits})},
    "on the whole batch": {"package": package_with("subclass", "SFT", {"compute_loss": in_reverse})},
    "your collator moves or changes": {"given": {"data_collator": on_the_left_and_longer}},
}


@pytest.mark.parametrize("reason", UNKNOWN)
def test_where_the_tokens_cannot_be_followed_weights_are_refused_and_losses_unknown(tmp_path, small, reason):
    trainer = on_a_mixture(tmp_path, **UNKNOWN[reason])
    with pytest.raises(ValueError, match=reason):
        trainer.train()
    assert trainer.state.global_step == 0
    path = write_jsonl(tmp_path / "plain.jsonl", both.rows_of("chat", 3))
    trainer_on(str(path), small, tmp_path, **UNKNOWN[reason]).train()
    examples = recorded(tmp_path)
    assert examples["line"].tolist() == [1, 2, 3] and examples["loss"].isna().all()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"loss_type": "dft"}, "'dft'"),
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ({"given": {"compute_loss_func": print}, "keep_columns": ["loss_weights"]}, "compute_loss_func"),
    ],
)
def test_a_loss_that_cannot_honour_weights_is_refused_by_the_constructor(tmp_path, settings, reason):
    with pytest.raises(ValueError, match=f"The rows have weights, but .*{reason}"):
        on_a_mixture(tmp_path, **settings)


def test_rows_that_were_changed_after_preparation_do_not_lose_their_weights_silently(tmp_path):
    trainer = on_a_mixture(tmp_path)
    whole = trainer.train_dataset
    trainer.train_dataset = whole.map(lambda row: {name: row[name][1:] for name in ("input_ids", "labels")})
    with pytest.raises(DataError, match="its weights were prepared for"):
        trainer.train()
    trainer.train_dataset = whole.remove_columns(TRACE)
    with pytest.raises(DataError, match="have lost their column"):
        trainer.train()


def test_the_collator_for_a_plain_loop_refuses_weights(tmp_path, small):
    made = arrowfeed.prepare_dataset(mixture(tmp_path), small, assistant_only_loss=True)
    with pytest.raises(ValueError, match="would ignore"):
        made.collator(made.dataset.to_list())
