"""DPO, KTO and reward training weight and record each example's loss as a loop over stock TRL's loss does."""

import re
import warnings
from functools import partial
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from datasets import Dataset

import arrowfeed
from arrowfeed.cli.main import main
from arrowfeed.engine.load import stream_data
from arrowfeed.trainers.trl.preference_losses import compute_preference_loss, obstacle_to_weighting_pairs
from tests.images import image_chats
from tests.schema.forms import write_jsonl
from tests.support import run_ranks
from tests.trainers.trl import both
from tests.trainers.trl.preference_runs import (
    STEPS,
    WEIGHTS,
    Loop,
    assert_same_examples,
    assert_same_steps,
    looped,
    looping,
    recorded,
    weighted,
    weighted_rows,
)
from tests.trainers.trl.test_images import as_preferences, built
from tests.trainers.trl.test_own_loss import WAYS, package_with
from tests.training.folding.test_same_training import Gradients, outcome

pytestmark = pytest.mark.filterwarnings("error:The loss of each source", "ignore:The data has")

KINDS = ("DPO", "KTO", "Reward")
NO_KL = {"loss_type": "apo_zero_unpaired"}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    arrowfeed.disable()


def first_batch(trainer):
    trainer.remember_rows()
    rows = [trainer.train_dataset[at] for at in range(4)]
    trainer.model.train()
    return rows, trainer.data_collator(rows)


def gradient_of(trainer, loss):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(trainer.model.parameters()))])


def followed(trainer, batch, weights):
    compute = partial(super(Loop, trainer).compute_loss, inputs=batch)
    return compute_preference_loss(trainer, compute, trainer.model, batch, examples=4, weights=weights)


def assert_same_batch(trainer):
    rows, batch = first_batch(trainer)
    weights = np.array([row["w"] for row in rows], np.float32)
    (loss, losses), expected = followed(trainer, batch, weights), trainer.compute_loss(trainer.model, batch)
    gradient, theirs = gradient_of(trainer, loss), gradient_of(trainer, expected)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert (gradient - theirs).norm() < 1e-4 * theirs.norm()
    assert losses.tolist() == pytest.approx([trainer.losses[1, row["line"]][0] for row in rows], 1e-4, 1e-5)


def test_every_dpo_loss_that_trl_lists_is_weighted_or_refused(small, tmp_path):
    trainer = looped("DPO", small, tmp_path, weighted_rows("DPO", 4), label_smoothing=0.1, use_weighting=True)
    trainer.use_weighting = False  # The model's head still gives what that setting needs.
    _, batch = first_batch(trainer)
    with mock.patch.object(trainer, "loss_types", ["?"]), pytest.raises(ValueError, match="Should be one of") as listed:
        trainer.compute_loss(trainer.model, batch)
    changes = [{"loss_types": [name]} for name in re.findall(r"'(\w+)'", str(listed.value))]
    changes += [{"f_divergence_type": name} for name in ("forward_kl", "js_divergence", "alpha_divergence")]
    changes += [{"ld_alpha": 0.3}, {"use_weighting": True}, {"use_weighting": True, "loss_types": ["sft"]}]
    changes += [{"loss_types": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]}]
    refused = []
    for change in changes:
        with mock.patch.multiple(trainer, **change):
            if obstacle := obstacle_to_weighting_pairs(trainer):
                refused += trainer.loss_types
                assert followed(trainer, batch, None)[1] is None
                with pytest.raises(ValueError, match=obstacle):
                    followed(trainer, batch, np.full(4, 2.0))
            else:
                assert_same_batch(trainer)
    assert len(changes) > 20 and refused == ["aot", "aot_unpaired", "sft"]


@pytest.mark.parametrize("labels", ["0110", "1111", "0000"])
def test_ktos_examples_keep_their_weights_when_it_sorts_them_by_label(small, tmp_path, labels):
    rows = [row | {"label": label == "1"} for row, label in zip(weighted_rows("KTO", 4), labels, strict=True)]
    trainer = looped("KTO", small, tmp_path, rows, desirable_weight=1.3, per_device_train_batch_size=4)
    assert_same_batch(trainer)
    trainer.loss_type, trainer.calculate_KL = "apo_zero_unpaired", False
    assert_same_batch(trainer)


def test_the_routers_loss_has_no_weight_and_is_no_examples_own(small, tmp_path):
    trainer = looped("DPO", small, tmp_path, weighted_rows("DPO", 4), family="mixtral", router_aux_loss_coef=0.5)
    assert trainer.aux_loss_enabled
    assert_same_batch(trainer)


def lora():
    return {"peft_config": peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DPO", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        ("DPO", {"max_batch_tokens": 256}),
        ("KTO", {"undesirable_weight": 2}),
        ("Reward", {"center_rewards_coefficient": 0.1}),
        *(slow(kind, {"fold_batches": False}) for kind in KINDS),
        *(slow(kind, {"precompute_ref_log_probs": True}) for kind in ("DPO", "KTO")),
        *(slow(kind, {"gradient_checkpointing": True}) for kind in KINDS),
        slow("DPO", {"dataloader_num_workers": 1, "remove_unused_columns": True}),
        slow("KTO", NO_KL | {"max_batch_tokens": 128}),
        slow("Reward", {"max_batch_tokens": 256}),
    ],
)
def test_training_has_the_gradients_and_the_losses_of_a_loop(small, tmp_path, kind, settings):
    rows = weighted_rows(kind)
    if kind == "Reward":
        rows = [row | {"margin": row["line"] / 10} for row in rows]
    ours, loop = (make(kind, small, tmp_path, rows, **settings) for make in (weighted, looped))
    assert_same_steps(ours, loop)
    assert_same_examples(recorded(tmp_path), loop.losses)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_a_reference_that_shares_the_model_is_not_weighted(small, tmp_path, kind):
    ours, loop = (make(kind, small, tmp_path, weighted_rows(kind), given=lora()) for make in (weighted, looped))
    assert_same_steps(ours, loop)
    assert_same_examples(recorded(tmp_path), loop.losses)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_is_weighted_and_recorded(small, tmp_path, kind):
    rows = weighted_rows(kind, 12)
    stream = stream_data(str(write_jsonl(tmp_path / "rows.jsonl", rows)), on_bad_row="error")
    ours = weighted(kind, small, tmp_path, rows, given={"train_dataset": stream})
    loop = looped(kind, small, tmp_path, rows, given={"train_dataset": Dataset.from_list(rows).to_iterable_dataset()})
    assert_same_steps(ours, loop)
    assert_same_examples(recorded(tmp_path), loop.losses)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_prepared_folder_is_weighted_and_recorded(small, tmp_path, kind):
    rows, folder = weighted_rows(kind), str(tmp_path / "prepared")
    small.save_pretrained(tmp_path / "tokenizer")
    flags = ["--dataset_name", write_jsonl(tmp_path / "rows.jsonl", rows), "--dataset_columns", '{"weight": "w"}']
    flags += ["--model_name_or_path", tmp_path / "tokenizer", "--per_device_train_batch_size", 3]
    main(["prepare", "--format", kind.lower(), "--output_dir", folder, *map(str, flags)])
    ours = weighted(kind, small, tmp_path, rows, given={"train_dataset": folder}, dataset_columns=None)
    loop = looped(kind, small, tmp_path, rows)
    assert_same_steps(ours, loop)
    assert_same_examples(recorded(tmp_path), loop.losses)


@pytest.mark.slow
def test_both_answers_of_a_pair_have_its_weight_in_kto(small, tmp_path):
    ours, loop = (make("KTO", small, tmp_path, weighted_rows("DPO", 6)) for make in (weighted, looped))
    assert_same_steps(ours, loop)
    assert_same_examples(recorded(tmp_path), loop.losses)


@pytest.mark.slow
def test_pairs_with_images_are_weighted(tmp_path):
    rows = as_preferences(image_chats(tmp_path))
    rows = [row | {"w": WEIGHTS[at % len(WEIGHTS)], "line": at + 1} for at, row in enumerate(rows)]
    usual = STEPS | {"logging_steps": 1, "max_grad_norm": 0, "optim": "sgd", "output_dir": str(tmp_path)}
    ours = built(both.ours, "qwen2_5_vl", rows, "DPO", dataset_columns={"weight": "w"}, **usual)
    # The pixels of a batch cannot be divided by its rows, so the loop's batches have one pair.
    alone = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6, "trainer": looping("DPO")}
    loop = built(both.stock, "qwen2_5_vl", rows, "DPO", **usual | alone | {"max_steps": 1})
    ours.args.max_steps = 1
    for trainer in (ours, loop):
        trainer.add_callback(Gradients())
    assert_same_steps(ours, loop)
    expected = sorted(loss for [loss] in loop.losses.values())
    assert sorted(each["loss"] for each in recorded(tmp_path)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ["DPO", slow("KTO"), slow("Reward")])
def test_weights_of_one_leave_trls_loss_and_gradient_bit_for_bit(small, tmp_path, kind):
    rows = [row | {"w": 1.0} for row in weighted_rows(kind)]
    stock = looped(kind, small, tmp_path, rows)
    stock.compute_loss = super(Loop, stock).compute_loss
    (logs, gradients), (their_logs, theirs) = (
        outcome(weighted(kind, small, tmp_path, rows, fold_batches=False)),
        outcome(stock),
    )
    assert logs == their_logs and torch.equal(gradients, theirs)


@pytest.mark.parametrize("kind", ["DPO", slow("KTO"), slow("Reward")])
def test_a_sources_loss_is_stock_trls_on_that_source_alone_whatever_its_weights(small, tmp_path, kind):
    rows = weighted_rows(kind, 8)
    sources, factors = {"a": rows[:3], "b": rows[3:]}, {"a": 4, "b": 0.5}
    mixture = [
        {"path": str(write_jsonl(tmp_path / f"{alias}.jsonl", own)), "loss_weight": factors[alias]}
        for alias, own in sources.items()
    ]
    settings = {"per_device_train_batch_size": 4, "max_steps": 1, "learning_rate": 0} | (NO_KL if kind == "KTO" else {})
    ours = weighted(kind, small, tmp_path, rows, given={"train_dataset": mixture}, **settings)
    [log], gradient = outcome(ours)
    products = [row | {"w": row["w"] * factors[alias]} for alias, own in sources.items() for row in own]
    loop = looped(kind, small, tmp_path, products, **settings)
    theirs = outcome(loop)[1]
    assert (gradient - theirs).norm() < 1e-4 * theirs.norm()
    for alias, own in sources.items():
        stock_loss = loop.evaluate(Dataset.from_list(own))["eval_loss"]
        assert log[f"{alias}_loss"] == pytest.approx(stock_loss, rel=1e-4)
        assert ours.evaluate(Dataset.from_list(own))["eval_loss"] == pytest.approx(stock_loss, rel=1e-4)


def test_a_loss_that_sorts_the_batch_refuses_weights_before_training(small, tmp_path):
    with pytest.raises(ValueError, match="'aot' sorts each batch"):
        weighted("DPO", small, tmp_path, weighted_rows("DPO"), loss_type=["sigmoid", "aot"])


def test_a_release_of_trl_that_mixes_examples_refuses_weights_and_records_no_loss(small, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "logsigmoid", lambda margins: margins.softmax(0).log())
    rows = weighted_rows("Reward")
    with pytest.raises(ValueError, match="this release of TRL computes its loss in a way"):
        weighted("Reward", small, tmp_path, rows).train()
    with pytest.warns(UserWarning, match="The loss of each source and example is not recorded"):
        weighted("Reward", small, tmp_path, [row | {"w": 1} for row in rows]).train()
    assert [each["loss"] for each in recorded(tmp_path)] == [None] * len(rows)


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("way", WAYS)
def test_an_own_loss_that_mixes_examples_refuses_weights(small, tmp_path, way):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).logits.log_softmax(0)[: len(inputs["input_ids"]) // 2].mean()

    package = package_with(way, "Reward", {"compute_loss": compute_loss})
    with pytest.raises(ValueError, match="weights"):
        weighted("Reward", small, tmp_path, weighted_rows("Reward"), package=package).train()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_own_collator_is_weighted_only_if_it_keeps_the_order(small, tmp_path, kind):
    rows = weighted_rows(kind)
    loop = looped(kind, small, tmp_path, rows)
    in_order = {"data_collator": lambda rows: loop.data_collator(rows)}
    assert_same_steps(weighted(kind, small, tmp_path, rows, given=in_order), loop)
    assert_same_examples(recorded(tmp_path), loop.losses)
    with pytest.raises(ValueError, match="The rows have weights"):
        weighted(
            kind, small, tmp_path, rows, given={"data_collator": lambda rows: loop.data_collator(rows[::-1])}
        ).train()


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("way", WAYS)
def test_a_term_that_the_user_adds_has_no_weight(small, tmp_path, way):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super(own, self).compute_loss(model, inputs, return_outputs=True)
        assert type(loss) is type(outputs.logits) is torch.Tensor
        return loss + outputs.logits.var()

    package, rows = package_with(way, "Reward", {"compute_loss": compute_loss}), weighted_rows("Reward")
    own = next(base for base in package.RewardTrainer.__mro__ if base.__name__ == "Own")
    loop = looped("Reward", small, tmp_path, rows)
    weighted_loss = loop.compute_loss
    loop.compute_loss = lambda model, inputs, **_: weighted_loss(model, inputs) + model(**inputs).logits.var()
    assert_same_steps(weighted("Reward", small, tmp_path, rows, package=package), loop)
    assert_same_examples(recorded(tmp_path), loop.losses)


@pytest.mark.parametrize("columns", [None, ["loss_weights"]])
@pytest.mark.parametrize(("kind", "way"), [("DPO", "subclass"), slow("KTO", "enable"), slow("DPO", "behind the mixin")])
def test_an_override_of_the_inner_loss_gets_the_model_and_trls_weighted_loss(small, tmp_path, kind, way, columns):
    def inner(self, model, inputs, return_outputs):
        loss = super(own, self)._compute_loss(model, inputs, return_outputs)
        assert model is self.model and type(loss) is torch.Tensor
        return loss + 0 * loss.square()

    package, rows = package_with(way, kind, {"_compute_loss": inner}), weighted_rows(kind, 6)
    own = next(base for base in getattr(package, f"{kind}Trainer").__mro__ if base.__name__ == "Own")
    loop = looped(kind, small, tmp_path, rows, max_steps=1)
    assert_same_steps(weighted(kind, small, tmp_path, rows, package=package, keep_columns=columns, max_steps=1), loop)
    assert_same_examples(recorded(tmp_path), loop.losses)


@pytest.mark.slow
def test_two_ranks_have_the_gradients_and_the_losses_of_a_loop(tmp_path):
    script = "tests.trainers.trl.preference_ranks_script"
    assert run_ranks(2, "-m", script, tmp_path, timeout=500).stdout.count("cases agree") == 2


def test_ktos_balance_is_judged_by_the_weights(small, tmp_path):
    rows = weighted_rows("KTO", 6)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The data has")
        weighted("KTO", small, tmp_path, [row | {"w": 1 if row["label"] else 2} for row in rows])
    advice = r"4 desirable and 2 undesirable examples, whose weights add up to 2 and 4\. .* between 2\.00 and 2\.67"
    with pytest.warns(UserWarning, match=advice):
        weighted("KTO", small, tmp_path, [row | {"w": 0.5 if row["label"] else 2} for row in rows])
    with pytest.warns(UserWarning, match=r"4 desirable and 2 undesirable examples\. .* between 0\.50 and 0\.67"):
        weighted("KTO", small, tmp_path, [row | {"w": 1} for row in rows])
