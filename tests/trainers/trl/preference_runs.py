"""Weighted preference training, and its reference: a loop that gives stock TRL's loss one example at a time."""

from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pyarrow.dataset
import pytest
import torch
import trl
from datasets import Dataset

import arrowfeed
from tests.schema.forms import write_jsonl
from tests.training.folding.test_same_training import outcome, rows_for, trainer_of

WEIGHTS = (0.25, 3.0, 1.0, 1e-4, 1.5)
STEPS = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 2, "learning_rate": 0.01}
OURS_ONLY = ("fold_batches", "max_batch_tokens", "balance_ranks")


class Loop:
    """Goes before a trainer of TRL. It knows an example by its ids, and its weight by the dataset's columns."""

    def remember_rows(self):
        self.rows = {_key(self.data_collator([row])): row for row in self.train_dataset}
        self.losses = defaultdict(list)

    def train(self, *args):
        self.remember_rows()
        return super().train(*args)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if not model.training:
            return super().compute_loss(model, inputs, return_outputs)
        count = len(inputs["label"]) if "label" in inputs else len(inputs["input_ids"]) // 2
        total = 0
        for at in range(count):
            # KTO's KL term stays that of the whole batch.
            alone = {name: value if "KL_" in name else value[at::count] for name, value in inputs.items()}
            row, own = self.rows[_key(alone)], 0
            for loss_type, loss in self._terms(model, alone):
                share = 1 / count
                if loss_type == "sft":  # It is a mean over the tokens of the chosen answers.
                    share = alone["completion_mask"][0].sum() / inputs["completion_mask"][:count].sum()
                total, own = total + row["w"] * share * loss, own + loss.item()
            self.losses[self.state.global_step + 1, row["line"]].append(own)
        if getattr(self, "aux_loss_enabled", False):
            with mock.patch.object(self, "loss_weights", [0]):
                total = total + super().compute_loss(model, inputs)
        return total

    def _terms(self, model, inputs):
        if not isinstance(self, trl.DPOTrainer):
            yield None, super().compute_loss(model, inputs)
            return
        for loss_type, factor in zip(self.loss_types, self.loss_weights, strict=True):
            with mock.patch.multiple(self, loss_types=[loss_type], loss_weights=[factor], aux_loss_enabled=False):
                yield loss_type, super().compute_loss(model, inputs)


def _key(batch):
    return tuple(batch["input_ids"][batch["attention_mask"].bool()].tolist())


def looping(kind):
    return type("Looping", (Loop, getattr(trl, f"{kind}Trainer")), {})


def weighted_rows(kind, count=11):
    return [row | {"w": WEIGHTS[at % len(WEIGHTS)], "line": at + 1} for at, row in enumerate(rows_for(kind, count))]


def weighted(kind, tokenizer, folder, rows, *, package=arrowfeed, given=None, **settings):
    given = {"eval_dataset": None} | (given or {})
    if "train_dataset" not in given:
        given["train_dataset"] = str(write_jsonl(folder / "rows.jsonl", rows))
    settings = STEPS | {"dataset_columns": {"weight": "w"}} | settings
    return trainer_of(package, kind, tokenizer, folder, given=given, **settings)


def looped(kind, tokenizer, folder, rows, *, given=None, **settings):
    package = SimpleNamespace(**{f"{kind}Trainer": looping(kind), f"{kind}Config": getattr(trl, f"{kind}Config")})
    given = {"train_dataset": Dataset.from_list(rows), "eval_dataset": None} | (given or {})
    settings = {name: value for name, value in (STEPS | settings).items() if name not in OURS_ONLY}
    return trainer_of(package, kind, tokenizer, folder, given=given, **settings)


def recorded(folder):
    return pyarrow.dataset.dataset(folder / "examples").to_table().to_pylist()


def assert_same_steps(ours, loop):
    (logs, gradients), (their_logs, theirs) = outcome(ours), outcome(loop)
    assert [entry["loss"] for entry in logs] == pytest.approx([entry["loss"] for entry in their_logs], 1e-3, 1e-4)
    assert ((gradients - theirs).norm(dim=1) < 1e-4 * theirs.norm(dim=1)).all()
    assert torch.isfinite(gradients).all()


def assert_same_examples(examples, losses):
    """`losses` has the loop's for each step and line, of which an example that is drawn twice has two."""
    found = sorted((each["step"], each["line"], each["loss"]) for each in examples)
    expected = sorted((*place, loss) for place, own in losses.items() for loss in own)
    assert [each[:2] for each in found] == [each[:2] for each in expected], (found, expected)
    assert [each[2] for each in found] == pytest.approx([each[2] for each in expected], 1e-3, 1e-4)
