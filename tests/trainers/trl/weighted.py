"""Chats whose answers say their own weights, and a plain loop that trains them one document at a time."""

import functools
import random
import re
from itertools import accumulate, groupby, pairwise
from pathlib import Path

import pandas as pd
import pytest
import torch
import trl
from datasets import Dataset
from torch.nn.functional import cross_entropy
from trl.chat_template_utils import qwen3_chat_template

import arrowfeed
from arrowfeed.rows.trees import plain_rows
from tests.schema.forms import write_jsonl
from tests.support import sentence, small_tokenizer
from tests.trainers.trl.both import OUTPUT, QUIET, assistant, user, with_template
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import Gradients, outcome

ONE_STEP = QUIET | {"max_steps": 1, "logging_steps": 1, "max_grad_norm": 0, "optim": "sgd", "learning_rate": 0.0}
ONE_STEP |= {"gradient_checkpointing": False, "per_device_train_batch_size": 16, "assistant_only_loss": True}
SOURCES = {"first": 1, "second": 3}
ACCUMULATED = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}
LAYOUTS = {
    "padded": {"fold_batches": False},
    "folded": {"fold_batches": True},
    "accumulated": ACCUMULATED,
    "padding-free": {"padding_free": True, "max_length": None, "pad_to_multiple_of": 16},
    "packed": {"packing": True, "max_length": 256},
    "packed in one row": {"packing": True, "max_length": 256, "padding_free": True},
    "budget": ACCUMULATED | {"max_batch_tokens": 256},
    "trees": {"split_turns": True, "tree_rows": True},
    "packed trees": {"split_turns": True, "tree_rows": True, "packing": True, "max_length": 512},
    "trees under a budget": {"split_turns": True, "tree_rows": True, "max_batch_tokens": 400},
}


def chats(seed, source_weight=1, count=4, thinks=False):
    """Each answer begins with the product of its own weight, its row's and its source's."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        row_weight, messages = (1, 0.5, 2)[number % 3], [{"role": "system", "content": "Answer in a few words."}]
        for _ in range(1 + number % 3):
            weight = rng.choice([1, 0.25, 1.5])
            answer = assistant(f"#{weight * row_weight * source_weight}# {sentence(rng, 6)}", weight=weight)
            messages += [user(sentence(rng, 5)), answer | ({"reasoning_content": sentence(rng, 4)} if thinks else {})]
        rows.append({"messages": messages, "worth": row_weight})
    return rows


def mixture(folder, **options):
    for seed, (alias, weight) in enumerate(SOURCES.items()):
        write_jsonl(folder / f"{alias}.jsonl", chats(seed, weight, **options))
    return entries_in(folder)


def entries_in(folder):
    return [
        {"path": str(folder / f"{alias}.jsonl"), "loss_weight": weight, "dataset_columns": {"weight": "worth"}}
        for alias, weight in SOURCES.items()
    ]


def trainer_on(data, tokenizer, folder, *, package=arrowfeed, given=None, **settings):
    given = {"model": tiny("llama"), "callbacks": [Gradients()]} | (given or {})
    args = package.SFTConfig(str(folder / "run"), **ONE_STEP | settings)
    return package.SFTTrainer(args=args, train_dataset=data, processing_class=tokenizer, **given)


def documents_of(rows):
    """Yield the ids and the labels of all that attends to itself alone."""
    for row in rows:
        if "tree_ids" in row:
            yield from ((each["input_ids"].tolist(), each["labels"].tolist()) for each in plain_rows(row))
            continue
        for start, stop in pairwise(accumulate(row.get("seq_lengths", [len(row["input_ids"])]), initial=0)):
            yield row["input_ids"][start:stop], row["labels"][start:stop]


def weights_as_said(tokenizer):
    def weights_of(labels):
        weights = []
        for is_trained, run in ((key, list(run)) for key, run in groupby(labels, lambda label: label != -100)):
            weights += [float(re.search("#(.+?)#", tokenizer.decode(run))[1]) if is_trained else 0] * len(run)
        return weights

    return weights_of


def token_losses(model, ids, labels):
    logits = model(torch.tensor([ids])).logits[0, :-1]
    return cross_entropy(logits, torch.tensor(labels[1:], dtype=torch.long), reduction="none")


def plain_loop(rows, weights_of, change=lambda losses: losses, within=""):
    """Return the loss of one step on all of these rows, and the gradient of the weights with `within` in their name."""
    model, total, count = tiny("llama"), 0, 0
    for ids, labels in documents_of(rows):
        total += (change(token_losses(model, ids, labels)) * torch.tensor(weights_of(labels)[1:])).sum()
        count += sum(label != -100 for label in labels[1:])
    (total / count).backward()
    gradients = [weight.grad.flatten() for name, weight in model.named_parameters() if within in name]
    return total.item() / count, torch.cat(gradients)


def assert_close(gradient, expected):
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@functools.cache
def tokenizer_for(thinks):
    return with_template(qwen3_chat_template) if thinks else small_tokenizer()


def on_a_mixture(folder, **settings):
    thinks = "split_turns" in settings
    return trainer_on(mixture(folder, thinks=thinks), tokenizer_for(thinks), folder, **settings)


def assert_as_the_loop(trainer, weights_of=None):
    loss, gradient = plain_loop(trainer.train_dataset, weights_of or weights_as_said(trainer.processing_class))
    [log], [ours] = outcome(trainer)
    assert_close(ours, gradient)
    assert log["loss"] == pytest.approx(loss, abs=1e-3)
    return log


def recorded(folder):
    return pd.read_parquet(folder / "run" / "examples").sort_values(["source", "line"])


@functools.cache
def alone(alias, thinks=False):
    """Return stock TRL's logged loss on one source, and the trained tokens and the mean loss of each of its rows."""
    rows, tokenizer = chats(list(SOURCES).index(alias), SOURCES[alias], thinks=thinks), tokenizer_for(thinks)
    for message in (message for row in rows for message in row["messages"]):
        message.pop("weight", None)
    data, folder = Dataset.from_list(rows).remove_columns("worth"), Path(OUTPUT.name)
    if thinks:  # Stock TRL cannot split a conversation.
        plain = trainer_on(data, tokenizer, folder, split_turns=True, tree_rows=False)
        data = plain.train_dataset.select_columns(["input_ids", "labels"])
    stock = trainer_on(data, tokenizer, folder, package=trl, assistant_only_loss=not thinks)
    documents, examples = documents_of(stock.train_dataset), []
    for row in rows:
        own = [next(documents) for _ in range(len(row["messages"]) // 2 if thinks else 1)]
        tokens = sum(label != -100 for _, labels in own for label in labels[1:])
        examples.append((tokens, sum(token_losses(stock.model, *each).sum().item() for each in own) / tokens))
    return outcome(stock)[0][0]["loss"], examples
