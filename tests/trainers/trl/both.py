"""Stock TRL's trainer and arrowfeed's, built the same way on a tiny model."""

import random
import tempfile
from itertools import accumulate, pairwise

import trl
from datasets import Dataset

import arrowfeed
from tests.support import sentence, small_tokenizer, tiny_llama

QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
OUTPUT = tempfile.TemporaryDirectory()


def build(package, data, tokenizer, *, kind="SFT", trainer=None, model=None, config=None, given=None, **settings):
    args = (config or getattr(package, f"{kind}Config"))(**{"output_dir": OUTPUT.name, **QUIET, **settings})
    return (trainer or getattr(package, f"{kind}Trainer"))(
        model=model or tiny_llama(tokenizer),
        args=args,
        train_dataset=Dataset.from_list(data) if isinstance(data, list) else data,
        processing_class=tokenizer,
        **given or {},
    )


def stock(data, tokenizer, **settings):
    return build(trl, data, tokenizer, **settings)


def ours(data, tokenizer, **settings):
    """Fails unless the fast path ran, and the sample check had something to compare."""
    trainer = build(arrowfeed, data, tokenizer, **settings)
    for report in trainer.prepare_reports.values():
        assert report.path == "fast", report
        assert all("same ids" in line for line in report.check.splitlines()), report
    return trainer


def examples(dataset):
    return [(row["input_ids"], row["labels"]) for row in dataset]


def documents(dataset):
    """What packed rows hold, in any order."""
    return sorted(
        (row["input_ids"][start:stop], row["labels"][start:stop])
        for row in dataset
        for start, stop in pairwise(accumulate(row["seq_lengths"], initial=0))
    )


def trained_text(trainer, row=0):
    return trainer.processing_class.decode([label for label in trainer.train_dataset[row]["labels"] if label != -100])


def with_template(template):
    tokenizer = small_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **others):
    return {"role": "assistant", "content": content, **others}


def conversation(rng):
    opening = [{"role": "system", "content": sentence(rng)}] * (rng.random() < 0.3)
    return opening + [turn(sentence(rng)) for _ in range(rng.randint(1, 3)) for turn in (user, assistant)]


def _chat_pair(rng):
    *prompt, answer = conversation(rng)
    return {"prompt": prompt, "completion": [answer]}


def _tokenized(rng):
    ids = [rng.randrange(3, 1000) for _ in range(rng.randint(2, 60))]
    return {"input_ids": ids, "assistant_masks": [rng.randint(0, 1) for _ in ids[1:]] + [1]}


SHAPES = {
    "text": lambda rng: {"text": sentence(rng, 40) + "<|im_end|>" * (rng.random() < 0.2)},
    "text_pairs": lambda rng: {"prompt": sentence(rng) + rng.choice(["", " "]), "completion": sentence(rng)},
    "chat": lambda rng: {"messages": conversation(rng)},
    "chat_pairs": _chat_pair,
    "tokenized": _tokenized,
}


def rows_of(shape, count=40, seed=0):
    rng = random.Random(seed)
    return [SHAPES[shape](rng) for _ in range(count)]
