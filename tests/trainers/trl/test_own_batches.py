"""Following the batches changes nothing for a user who has no weights, whatever their own code does with them."""

import copy
import inspect
import warnings
from contextlib import ExitStack

import pandas as pd
import pytest
import torch
import trl
from transformers import BatchEncoding, BatchFeature

import arrowfeed
from arrowfeed.engine.load import stream_data
from arrowfeed.trainers.trl.traced_steps import following
from tests.schema.forms import write_jsonl
from tests.trainers.trl.both import rows_of
from tests.trainers.trl.preference_runs import weighted, weighted_rows
from tests.trainers.trl.test_own_loss import package_with
from tests.trainers.trl.weighted import recorded, trainer_on
from tests.training.folding.test_same_training import outcome, trainer_of


def with_methods(kind, **methods):
    return package_with("subclass", kind, methods)


@pytest.mark.parametrize("batch_type", [dict, BatchEncoding, BatchFeature])
def test_a_loss_gets_a_batch_of_the_collators_class(small, tmp_path, batch_type):
    def compute_loss(self, model, inputs, **options):
        assert type(inputs) is batch_type
        return arrowfeed.SFTTrainer.compute_loss(self, model, inputs, **options)

    trainer = trainer_of(with_methods("SFT", compute_loss=compute_loss), "SFT", small, tmp_path)
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: batch_type(collate(rows))
    trainer.train()
    assert pd.read_parquet(tmp_path / "examples")["loss"].count() == 4


@pytest.mark.parametrize("records", [True, False])
def test_batches_that_are_no_dicts_are_trained_with_a_warning_that_can_be_turned_off(small, tmp_path, records):
    def compute_loss(self, model, inputs, **_):
        ids, labels = inputs[0].values()
        return model(ids, labels=labels).loss

    trainer = trainer_of(
        with_methods("SFT", compute_loss=compute_loss), "SFT", small, tmp_path, record_examples=records
    )
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: [{name: collate(rows)[name] for name in ("input_ids", "labels")}]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert trainer.train().training_loss > 0
    assert any("no examples are recorded" in str(each.message) for each in caught) == records


@pytest.mark.parametrize("folds", [False, True])
def test_a_loss_may_copy_the_model_and_the_copy_is_not_followed(small, tmp_path, folds):
    def compute_loss(self, model, inputs, **options):
        teacher = copy.deepcopy(model)
        torch.nn.init.zeros_(teacher.lm_head.weight)
        teacher(**inputs, fused_lm_head=True)
        return arrowfeed.SFTTrainer.compute_loss(self, model, inputs, **options)

    losses = []
    for package in (with_methods("SFT", compute_loss=compute_loss), arrowfeed):
        trainer_of(package, "SFT", small, tmp_path, fold_batches=folds).train()
        losses.append(pd.read_parquet(tmp_path / "examples")["loss"].tolist())
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("kind", ["SFT", "Reward"])
def test_trls_loss_without_a_gradient_is_neither_recorded_nor_refused(small, tmp_path, kind):
    def compute_loss(self, model, inputs, **options):
        trls = getattr(arrowfeed, f"{kind}Trainer").compute_loss
        with torch.no_grad(), model.base_model.norm.register_forward_hook(lambda *call: call[2] * 0):
            trls(self, model, inputs, **options)
        return trls(self, model, inputs, **options)

    results = []
    for package in (with_methods(kind, compute_loss=compute_loss), arrowfeed):
        trainer = weighted(kind, small, tmp_path, weighted_rows(kind, 6), package=package, fold_batches=False)
        results.append((outcome(trainer)[1], pd.read_parquet(tmp_path / "examples")["loss"].tolist()))
    assert torch.equal(results[0][0], results[1][0]) and results[0][1] == results[1][1]


def test_the_overlapping_steps_of_two_trainers_do_not_wrap_trls_loss_ever_deeper(small, tmp_path):
    trainers = [trainer_of(arrowfeed, "SFT", small, tmp_path) for _ in range(2)]
    batch, original = next(iter(trainers[0].get_train_dataloader())), trl.SFTTrainer.compute_loss
    with ExitStack() as first, ExitStack() as second:
        for trainer, step in [*zip(trainers, (first, second), strict=True)] * 3:  # As on two threads.
            step.close()
            step.enter_context(following(trainer, "training_step", trainer.model, batch))
            assert trl.SFTTrainer.compute_loss.__wrapped__ is original
    assert inspect.getattr_static(trl.SFTTrainer, "compute_loss") is original


def test_a_plain_stream_is_recorded_under_the_default_settings(small, tmp_path):
    stream = stream_data(str(write_jsonl(tmp_path / "rows.jsonl", rows_of("chat", 6))), on_bad_row="error")
    trainer_on(stream, small, tmp_path, per_device_train_batch_size=2, max_steps=2).train()
    assert recorded(tmp_path).dropna(subset="loss")[["step", "line"]].values.tolist() == [
        [1, 1],
        [1, 2],
        [2, 3],
        [2, 4],
    ]
