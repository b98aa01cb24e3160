"""A loss of the user's own is seen as theirs by every way in, and folding and balancing allow for it."""

import functools
import warnings
from types import SimpleNamespace

import pytest
import trl

import arrowfeed
from tests.training.folding.test_same_training import (
    assert_same_outcome,
    outcome,
    prompts_in_each_micro_batch,
    trainer_of,
)

WAYS = ["subclass", "before the mixin", "behind the mixin", "enable"]


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    arrowfeed.disable()


def package_with(way, kind, methods):
    """Return what `trainer_of` takes for a package, with a trainer that has these methods."""
    stock, mixin = getattr(trl, f"{kind}Trainer"), arrowfeed.FastPrepareMixin
    if way == "subclass":
        trainer = type("Own", (getattr(arrowfeed, f"{kind}Trainer"),), methods)
    elif way == "before the mixin":
        trainer = type("Own", (mixin, stock), methods)
    elif way == "behind the mixin":
        trainer = type("Fast", (mixin, type("Own", (stock,), methods)), {})
    else:
        trainer = type("Own", (stock,), methods)
    if way == "enable":
        arrowfeed.enable()
    config = getattr(trl if way == "stock" else arrowfeed, f"{kind}Config")
    return SimpleNamespace(**{f"{kind}Trainer": trainer, f"{kind}Config": config})


def passing_on(kind, name):
    """Return an override that changes nothing, and that looks like TRL's method."""

    @functools.wraps(getattr(getattr(trl, f"{kind}Trainer"), name))
    def method(self, *args, **kwargs):
        own = next(base for base in type(self).__mro__ if base.__name__ == "Own")
        return getattr(super(own, self), name)(*args, **kwargs)

    return {name: method}


def loss_with_hidden_states(self, model, inputs, **_):
    outputs = model(**inputs, output_hidden_states=True)
    return outputs.loss + (outputs.hidden_states[1].mean(-1) * inputs["attention_mask"]).mean()


def loss_with_a_hook(self, model, inputs, **_):
    outputs = []
    with model.model.layers[0].mlp.register_forward_hook(lambda *call: outputs.append(call[2])):
        loss = model(**inputs).loss
    [output] = outputs
    return loss + (output.mean(-1) * inputs["attention_mask"]).mean()


@pytest.mark.parametrize("way", WAYS)
def test_it_is_folded_and_gives_the_gradient_that_it_gives_in_trl(small, tmp_path, way):
    stock, ours = (
        outcome(
            trainer_of(package_with(side, "SFT", {"compute_loss": loss_with_hidden_states}), "SFT", small, tmp_path)
        )
        for side in ("stock", way)
    )
    assert_same_outcome(ours, stock)


@pytest.mark.parametrize("way", WAYS)
def test_a_hook_that_it_reads_stops_folding(small, tmp_path, way):
    methods = {"compute_loss": loss_with_a_hook}
    stock = outcome(trainer_of(package_with("stock", "SFT", methods), "SFT", small, tmp_path))
    trainer = trainer_of(package_with(way, "SFT", methods), "SFT", small, tmp_path)
    with pytest.warns(UserWarning, match="a layer has a forward hook"):
        assert_same_outcome(outcome(trainer), stock, folded=False)
    assert trainer.prepare_reports["train"].folding.startswith("off, because a layer has a forward hook")


@pytest.mark.parametrize("name", ["compute_loss", "training_step", "_compute_loss"])
@pytest.mark.parametrize("way", WAYS)
def test_balancing_warns_of_it(small, tmp_path, way, name):
    with pytest.warns(UserWarning, match="balance_ranks moves examples"):
        trainer_of(package_with(way, "DPO", passing_on("DPO", name)), "DPO", small, tmp_path, balance_ranks=True)


@pytest.mark.parametrize("way", WAYS)
def test_a_class_without_one_gets_no_warning(small, tmp_path, way):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "balance_ranks")
        trainer = trainer_of(package_with(way, "DPO", {}), "DPO", small, tmp_path, balance_ranks=True)
    assert trainer.prepare_reports["train"].folding == "on"


@pytest.mark.parametrize("way", WAYS)
def test_it_gets_the_micro_batches_that_trl_deals(small, tmp_path, way):
    def prompts(side):
        package = package_with(side, "GRPO", passing_on("GRPO", "compute_loss"))
        settings = {"num_generations": 4, "gradient_accumulation_steps": 4}
        return prompts_in_each_micro_batch(trainer_of(package, "GRPO", small, tmp_path, **settings))

    stock = prompts("stock")
    assert max(stock) > 1 and prompts(way) == stock


def test_one_that_is_assigned_to_the_trainer_is_seen_too(small, tmp_path):
    trainer = trainer_of(arrowfeed, "SFT", small, tmp_path)
    trainer.compute_loss = functools.partial(loss_with_a_hook, trainer)
    with pytest.warns(UserWarning, match="a layer has a forward hook"):
        trainer.train()
