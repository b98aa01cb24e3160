"""`keep_columns` reaches `compute_loss` for each example, says whose each token is, and never reaches the model."""

import pytest
import torch
from datasets import Dataset

import arrowfeed
from arrowfeed.core.errors import DataError
from tests.trainers.trl.both import assistant, user
from tests.trainers.trl.test_own_loss import WAYS, package_with
from tests.trainers.trl.test_planned_steps import on_the_left_and_longer
from tests.trainers.trl.weighted import LAYOUTS, assert_as_the_loop, on_a_mixture, tokenizer_for, trainer_on
from tests.training.folding.test_same_training import outcome, rows_for, trainer_of

NAMES = ["apple", "bread", "cheese", "dates", "eggs"]
KEPT = {"keep_columns": ["name", "size"]}


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    arrowfeed.disable()


def named_chats():
    def chat(name):
        return [user(f"Say {name}."), assistant(name, reasoning_content="Easy."), user("Again."), assistant(name)]

    return Dataset.from_list([{"messages": chat(name), "name": name, "size": len(name) / 2} for name in NAMES])


def watching(way, kind, seen):
    def compute_loss(self, model, inputs, *args, **kwargs):
        seen.append((self.model.training, dict(inputs)))
        own = next(base for base in type(self).__mro__ if base.__name__ == "Own")
        return super(own, self).compute_loss(model, inputs, *args, **kwargs)

    return package_with(way, kind, {"compute_loss": compute_loss})


def assert_each_example_has_its_values(trainer, seen):
    given = set()
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        model.base_model.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True)
    trainer.train()
    trainer.evaluate()
    assert given and given.isdisjoint({"name", "size", "example_index"})
    for mode in (True, False):
        assert {name for is_training, inputs in seen if is_training == mode for name in inputs["name"]} == set(NAMES)
    for _, inputs in seen:
        assert inputs["size"].tolist() == [len(name) / 2 for name in inputs["name"]]
        assert inputs["example_index"].max() == len(inputs["name"]) - 1
        for number, name in enumerate(inputs["name"]):
            text = trainer.processing_class.decode(inputs["input_ids"][inputs["example_index"] == number])
            assert [each for each in NAMES if each in text] == [name]
        assert set(inputs["input_ids"][inputs["example_index"] < 0].tolist()) <= {trainer.processing_class.pad_token_id}


@pytest.mark.filterwarnings("ignore:max_batch_tokens moves examples")
@pytest.mark.parametrize(
    ("layout", "way"),
    [("packed", "subclass"), ("packed trees", "behind the mixin"), ("budget", "enable")]
    + [pytest.param(layout, way, marks=pytest.mark.slow) for layout, way in zip(LAYOUTS, WAYS * 3, strict=False)],
)
def test_sft(tmp_path, layout, way):
    seen, data = [], named_chats()
    settings = KEPT | LAYOUTS[layout] | {"package": watching(way, "SFT", seen), "given": {"eval_dataset": data}}
    assert_each_example_has_its_values(trainer_on(data, tokenizer_for(True), tmp_path, **settings), seen)


@pytest.mark.parametrize("kind", ["DPO", "KTO", "Reward"])
@pytest.mark.slow(every=3)
def test_preferences(tmp_path, small, kind):
    seen, rows = [], rows_for(kind, len(NAMES))
    data = Dataset.from_list(
        [
            row | {"prompt": [user(f"Say {name}.")], "name": name, "size": len(name) / 2}
            for row, name in zip(rows, NAMES, strict=True)
        ]
    )
    settings = KEPT | {"per_device_train_batch_size": 5, "given": {"train_dataset": data, "eval_dataset": data}}
    trainer = trainer_of(watching("subclass", kind, seen), kind, small, tmp_path, **settings)
    assert_each_example_has_its_values(trainer, seen)


def test_a_column_that_was_changed_after_preparation_has_its_new_values(tmp_path):
    trainer = trainer_on(named_chats(), tokenizer_for(False), tmp_path, **KEPT)
    trainer.train_dataset = trainer.train_dataset.map(lambda row: {"size": 9})
    assert next(iter(trainer.get_train_dataloader()))["size"].tolist() == [9] * len(NAMES)


@pytest.mark.slow
def test_kept_columns_change_no_gradient(tmp_path):
    runs = (trainer_on(named_chats(), tokenizer_for(True), tmp_path, **settings) for settings in (KEPT, {}))
    assert torch.equal(*(outcome(trainer)[1] for trainer in runs))


def test_a_loss_that_asks_for_the_weights_applies_them_itself(tmp_path):
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        log_probs = model(**inputs, fused_lm_head=True).log_probs
        return -(log_probs * inputs["loss_weights"][:, 1:]).sum() / num_items_in_batch

    own = package_with("subclass", "SFT", {"compute_loss": compute_loss})
    for package in (own, arrowfeed):  # Without a loss of the user's, they must not be lost.
        assert_as_the_loop(on_a_mixture(tmp_path, package=package, keep_columns=["loss_weights"], **LAYOUTS["packed"]))


def half_trls(self, model, inputs, num_items_in_batch=None):
    own = -(model(**inputs, fused_lm_head=True).log_probs * inputs["loss_weights"][:, 1:]).sum() / num_items_in_batch
    return (own + arrowfeed.SFTTrainer.compute_loss(self, model, inputs, num_items_in_batch=num_items_in_batch)) / 2


def test_trls_loss_keeps_its_weights_beside_a_term_that_asks_for_them(tmp_path):
    settings = {
        "package": package_with("subclass", "SFT", {"compute_loss": half_trls}),
        "keep_columns": ["loss_weights"],
    }
    assert_as_the_loop(on_a_mixture(tmp_path, **settings))
    with pytest.raises(ValueError, match="'dft'"):
        on_a_mixture(tmp_path, loss_type="dft", **settings).train()


def test_columns_that_cannot_be_matched_to_the_examples_are_refused(tmp_path):
    trainer = trainer_on(named_chats(), tokenizer_for(True), tmp_path, tree_rows=False, **KEPT)
    whole, trainer.train_dataset = (
        trainer.train_dataset,
        trainer.train_dataset.select_columns(["input_ids", "labels", "name"]),
    )
    with pytest.raises(DataError, match="keep_columns names 'size'"):
        trainer.train()
    trainer.train_dataset, trainer.data_collator = whole, on_the_left_and_longer
    with pytest.raises(ValueError, match="your collator has moved or changed them"):
        trainer.train()
