"""MLMTrainer's loss, metrics, batches and resume."""

import pytest
import torch
from torch.utils.data import Subset, default_collate

import arrowfeed
from arrowfeed import IterableMLMDataset, MLMConfig, MLMTrainer, StreamingMLMDataset
from tests.training.mlm.tiny import SIZES, plain, table, texts, wordpiece

BERT = {"model_type": "bert", **SIZES, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODERNBERT = {"model_type": "modernbert", **SIZES}
DATA = table(texts(24, most_words=20))


class Recording(MLMTrainer):
    def training_step(self, model, inputs, *args):
        self.seen = [*getattr(self, "seen", []), *plain([inputs])]
        return super().training_step(model, inputs, *args)


@pytest.fixture
def make(tokenizer, tmp_path):
    def make(model=BERT, data=DATA, test=None, tokenizer=tokenizer, **settings):
        quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "print_report": False}
        own = {"use_cpu": True, "max_length": 48, "per_device_train_batch_size": 4, "learning_rate": 0.01}
        args = MLMConfig(output_dir=str(tmp_path / "out"), **quiet | own | settings)
        return Recording(model, args, train_dataset=data, eval_dataset=test, processing_class=tokenizer)

    return make


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def weights(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize(
    ("model", "settings"),
    [(BERT, {}), (MODERNBERT, {"packing": True}), (BERT | {"model_type": "roberta"}, {"dataset_type": "iterable_mlm"})],
)
def test_gradient_accumulation_equals_the_large_batch(make, model, settings):
    # Plain SGD, because Adam and clipping would hide a gradient of the wrong size.
    settings = settings | {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.5, "max_steps": 3, "logging_steps": 1}
    large = make(model, per_device_train_batch_size=8, **settings)
    before = weights(large)
    small = trained(make(model, per_device_train_batch_size=2, gradient_accumulation_steps=4, **settings))
    assert (weights(trained(large)) - before).abs().max() > 0.01
    torch.testing.assert_close(weights(small), weights(large), atol=1e-5, rtol=0)
    assert logged(small, "loss") == pytest.approx(logged(large, "loss"), abs=1e-3)
    assert logged(small, "masked_accuracy") == logged(large, "masked_accuracy")


def test_metrics_are_the_models_own_over_all_masked_tokens(make):
    trainer = trained(make(test=table(texts(23, seed=1)), per_device_eval_batch_size=5, max_steps=12, logging_steps=6))
    batch = default_collate(list(trainer.eval_dataset))
    output, chosen = trainer.model.eval()(**batch), batch["labels"] != -100
    accuracy = (output.logits.argmax(dim=-1) == batch["labels"])[chosen].float().mean().item()
    for _ in range(2):
        metrics = trainer.evaluate()
        assert metrics["eval_loss"] == pytest.approx(output.loss.item(), abs=1e-5)
        assert metrics["eval_masked_accuracy"] == pytest.approx(accuracy) and accuracy > 0
    assert len(logged(trainer, "masked_accuracy")) == 2
    assert trainer.evaluate({"a": table(texts(23, seed=1))})["eval_a_loss"] == metrics["eval_loss"]
    assert trainer.predict(table(texts(23, seed=1))).metrics["test_loss"] == metrics["eval_loss"]


def test_the_trainer_isolates_packed_documents(make):
    trainer = make(BERT | {"initializer_range": 0.5}, test=DATA, packing=True, mlm_probability=0.5)
    losses = [
        torch.nn.functional.cross_entropy(
            trainer.model.eval()(item["input_ids"][own][None]).logits[0], item["labels"][own], reduction="none"
        )[item["labels"][own] != -100]
        for item in trainer.eval_dataset
        for own in (item["document_ids"] == number for number in range(1, item["document_ids"].max() + 1))
    ]
    assert len(losses) == 24 > len(trainer.eval_dataset)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)


def test_a_batch_with_nothing_masked_has_no_loss_and_breaks_no_weight(make):
    trainer = trained(make(mlm_probability=0.0, max_steps=1, logging_steps=1, logging_nan_inf_filter=False))
    assert logged(trainer, "loss") == [0.0] and weights(trainer).isfinite().all()


@pytest.mark.parametrize("subset", [False, True])
@pytest.mark.slow(every=2)
def test_masks_are_fresh_in_each_epoch_and_batches_are_trimmed(make, tokenizer, subset):
    dataset = StreamingMLMDataset(tokenizer, 200, 0.5, dataset=table(["the cat sat on a mat " * 3]))
    data = Subset(dataset, [0]) if subset else dataset
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = trained(make(data=data, test=data, num_train_epochs=3, **workers))
    for epoch, batch in enumerate(trainer.seen):
        dataset.set_epoch(epoch)
        assert batch["labels"] == [dataset[0]["labels"][:24].tolist()]
    assert len({str(batch) for batch in trainer.seen}) == 3
    assert trainer.eval_dataset[0]["labels"][:24].tolist() == trainer.seen[0]["labels"][0]


@pytest.mark.parametrize("length", [{"num_train_epochs": 2}, {"max_steps": 4, "dataset_type": "iterable_mlm"}])
@pytest.mark.slow(every=2)
def test_the_mask_rate_reaches_its_final_value_at_the_end_of_training(make, length):
    rates = {"mlm_probability": 0.9, "final_mlm_probability": 0.1, "per_device_train_batch_size": 50}
    trainer = trained(make(data=table([f"{row} " + "cat " * 50 for row in range(100)]), **rates, **length))
    shares = [(torch.tensor(batch["labels"])[:, 1:-1] != -100).float().mean().item() for batch in trainer.seen]
    assert shares == pytest.approx([0.8, 0.6, 0.4, 0.2], abs=0.04)


STREAM = {"dataset_type": "iterable_mlm", "dataset_kwargs": {"shuffle_buffer": 7}}


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"final_mlm_probability": 0.5}, range(1, 8)),
        (STREAM | {"packing": True, "final_mlm_probability": 0.5}, range(1, 8)),
        (STREAM | {"dataloader_num_workers": 2, "gradient_accumulation_steps": 3}, (1, 4)),
    ],
)
@pytest.mark.slow(every=2)
def test_resuming_from_every_step_gives_the_same_batches_and_weights(make, tmp_path, settings, steps):
    model = BERT | {"hidden_dropout_prob": 0.1}
    settings = {"max_steps": 8, "gradient_accumulation_steps": 2} | settings
    whole = trained(make(model, save_strategy="steps", save_steps=1, **settings))
    for step in steps:
        resumed = trained(make(model, **settings), resume_from_checkpoint=str(tmp_path / "out" / f"checkpoint-{step}"))
        assert resumed.seen == whole.seen[step * settings["gradient_accumulation_steps"] :]
        assert torch.equal(weights(resumed), weights(whole))


def test_a_checkpoint_brings_its_weights_and_its_tokenizer(make, tmp_path, capsys):
    first = make()
    first.save_model(tmp_path / "encoder")
    assert "arrowfeed: train" not in capsys.readouterr().err
    second = make(str(tmp_path / "encoder"), tokenizer=None, print_report=True, seed=1)
    assert torch.equal(weights(second), weights(first)) and not torch.equal(weights(make(seed=1)), weights(first))
    assert str(second.prepare_reports["train"]) in capsys.readouterr().err
    assert second.prepare_reports["train"].rows_out == 24


def test_a_registered_dataset_type_builds_each_dataset(make, monkeypatch):
    monkeypatch.setattr("arrowfeed.training.mlm.config._types", dict(arrowfeed.training.mlm.config._types))

    def first_rows(data, tokenizer, args, training):
        return StreamingMLMDataset(tokenizer, args.max_length, max_samples=5 if training else 2, dataset=data)

    with pytest.raises(ValueError, match=r"must be one of \['streaming_mlm', 'iterable_mlm'\]"):
        make(dataset_type="first_rows")
    arrowfeed.register_mlm_dataset("first_rows", first_rows)
    trainer = make(test=DATA, dataset_type="first_rows")
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (5, 2)
    with pytest.raises(ValueError, match="arrowfeed's own"):
        arrowfeed.register_mlm_dataset("streaming_mlm", first_rows)


def test_what_cannot_work_is_refused_before_training(make, tokenizer):
    with pytest.raises(ValueError, match="Rows have 48 tokens, but the model has positions for 47"):
        make(BERT | {"model_type": "roberta", "max_position_embeddings": 49})
    with pytest.raises(ValueError, match="The tokenizer has 38 tokens, but the model only 37"):
        make(make().model, tokenizer=wordpiece(["more"]))
    with pytest.raises(ValueError, match="no setting 'hiden_size'"):
        make(BERT | {"hiden_size": 8})
    with pytest.raises(ValueError, match="Evaluation needs fixed rows"):
        make(test=IterableMLMDataset(tokenizer, dataset=DATA))
    with pytest.raises(ValueError, match="max_steps"):
        make(dataset_type="iterable_mlm")


def test_lora_trains_on_packed_rows_in_mixed_precision(make):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(make(MODERNBERT).model, peft.LoraConfig(target_modules=["Wqkv"]))
    trainer = make(model, test=DATA, packing=True, bf16=True, max_steps=2)
    before = weights(trainer)
    assert not torch.equal(weights(trained(trainer)), before)
    assert 0 < trainer.evaluate()["eval_loss"] < 4
