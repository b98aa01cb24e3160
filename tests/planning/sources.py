"""Sources whose rows say where they came from, and a short way to prepare them."""

import json
import random
import re

from datasets import Dataset

import arrowfeed
from tests.trainers.trl.both import assistant, user

VOCABULARY = [
    "".join(random.Random(number).choices("abcdefghijklmnopqrstuvwxyz", k=3 + number % 5)) for number in range(3000)
]
SUMS = {"dataset_columns": {"prompt": "question", "completion": "answer"}, "as_chat": True}


def prose(rng, least=5, most=None):
    return " ".join(rng.choices(VOCABULARY, k=rng.randint(least, most or least)))


SHAPES = {
    "text": lambda tag, rng: {"text": f"{tag} {prose(rng, 5, 30)}"},
    "chat": lambda tag, rng: {"messages": [user(f"{tag} {prose(rng, 2, 9)}"), assistant(prose(rng, 2, 9))]},
    "sums": lambda tag, rng: {"question": f"{tag} {prose(rng, 2, 6)}", "answer": prose(rng, 1, 3)},
    "alpaca": lambda tag, rng: {"instruction": f"{tag} {prose(rng, 2, 6)}", "input": "", "output": prose(rng, 2, 9)},
    "pairs": lambda tag, rng: {
        "prompt": f"{tag} {prose(rng)}",
        "chosen": " " + prose(rng),
        "rejected": " " + prose(rng),
    },
    "chatpairs": lambda tag, rng: {
        "prompt": [user(f"{tag} {prose(rng)}")],
        **{side: [assistant(prose(rng, 2, 9))] for side in ("chosen", "rejected")},
    },
}


def rows(shape, count=200):
    rng = random.Random(shape)
    return [SHAPES[shape](f"<{shape}-{number}>", rng) for number in range(count)]


def source(shape, count=200, **keys):
    return {"path": Dataset.from_list(rows(shape, count)), "alias": shape} | (SUMS if shape == "sums" else {}) | keys


def written(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def prepare(data, tokenizer, kind="sft", **settings):
    return arrowfeed.prepare_dataset(data, tokenizer, kind, print_report=False, **settings)


def tags(dataset, tokenizer):
    """The shape and the number of each example, in order."""
    ids = (row.get("input_ids") or row.get("prompt_ids") or row["chosen_ids"] for row in dataset)
    return [
        (shape, int(number))
        for each in ids
        for shape, number in re.findall(r"<([a-z]+)-(\d+)>", tokenizer.decode(each))
    ]
