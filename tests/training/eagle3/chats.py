"""Conversations, and both builders' results as lists."""

import random
import warnings
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from tokenizers import Regex, pre_tokenizers

from arrowfeed import build_eagle3_dataset
from tests.support import sentence, small_tokenizer


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def random_chats(count, seed=0):
    """No message starts or ends with whitespace, where a token may straddle the edge of an answer."""
    rng = random.Random(seed)
    system = [{"role": "system", "content": "Be brief."}]
    return [
        system * (rng.random() < 0.3) + turns(*(f"So {sentence(rng)} ok" for _ in range(2 * rng.randint(1, 3))))
        for _ in range(count)
    ]


def dataset_of(conversations, **columns):
    return Dataset.from_dict({"conversations": conversations, **columns})


def tokenizer_with(template, *markers):
    """With one of the real templates that TRL ships, whose markers are single tokens as in the real tokenizer."""
    path = Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja"
    if not path.exists():
        pytest.skip(f"TRL {trl.__version__} does not ship {path.name}")
    tokenizer = small_tokenizer()
    tokenizer.chat_template = path.read_text()
    # As in these families, and unlike in SmolLM2, a run of newlines is one word whatever follows it.
    newlines = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([newlines, pre_tokenizers.ByteLevel(False)])
    tokenizer.add_tokens(list(markers), special_tokens=True)
    return tokenizer


def specforges(dataset, tokenizer, template, **options):
    from specforge.data import preprocessing

    assert preprocessing.build_eagle3_dataset is not build_eagle3_dataset
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return preprocessing.build_eagle3_dataset(dataset, tokenizer, template, **{"num_proc": None, **options})


def rows_of(prepared):
    return prepared.with_format(None).to_list()


def trained_text(prepared, tokenizer):
    """Of each row."""
    return [tokenizer.decode(row["input_ids"][row["loss_mask"] == 1]) for row in prepared]
