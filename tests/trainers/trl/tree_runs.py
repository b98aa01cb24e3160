"""A trainer on trees, and stock TRL's on the same branches as plain rows. Each has all of its rows in one step."""

import random

import trl
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

import arrowfeed
from arrowfeed.rows.trees import plain_rows
from tests.support import sentence
from tests.trainers.trl.both import QUIET, assistant, user, with_template
from tests.training.folding.hybrids import HYBRIDS, tiny_hybrid
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import Gradients

USUAL = QUIET | {"max_steps": 1, "logging_steps": 1, "max_grad_norm": 0, "optim": "sgd", "max_length": 512}
USUAL |= {"gradient_checkpointing": False, "per_device_train_batch_size": 64, "per_device_eval_batch_size": 64}


def chats(count=4, most_turns=4, seed=0):
    """The first has one turn, and is not split."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        messages = [{"role": "system", "content": "Answer in a few words, and think before you do."}]
        for _ in range(1 + number % most_turns):
            messages += [user(sentence(rng, 5)), assistant(sentence(rng, 4)) | {"reasoning_content": sentence(rng, 6)}]
        rows.append({"messages": messages})
    return Dataset.from_list(rows)


def model_of(family, **changes):
    return tiny_hybrid(family, **changes) if family in HYBRIDS else tiny(family, **changes)


def on_trees(folder, family="qwen3", *, data=None, model=None, given=None, trainer=None, **settings):
    args = arrowfeed.SFTConfig(str(folder), **USUAL | {"split_turns": True} | settings)
    given = {"train_dataset": chats() if data is None else data, "callbacks": [Gradients()]} | (given or {})
    given.setdefault("model", model_of(family, **model or {}))
    return (trainer or arrowfeed.SFTTrainer)(args=args, processing_class=with_template(qwen3_chat_template), **given)


def branches_of(trees):
    return Dataset.from_list([plain for row in trees for plain in plain_rows(row)])


def on_branches(trees, folder, family="qwen3", *, model=None, given=None, **settings):
    args = trl.SFTConfig(str(folder), **USUAL | settings)
    given = {"train_dataset": branches_of(trees), "callbacks": [Gradients()]} | (given or {})
    tokenizer = with_template(qwen3_chat_template)
    return trl.SFTTrainer(model_of(family, **model or {}), args=args, processing_class=tokenizer, **given)
