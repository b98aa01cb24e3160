"""Small real tokenizers, texts that can be told apart, and tiny encoders."""

import functools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

from tests.support import fresh_tokenizer

BERT, MODERNBERT, XLMR = "google-bert/bert-base-uncased", "answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "to", "it", "fast"]
SPECIALS = {
    "cls_token": "[CLS]",
    "pad_token": "[PAD]",
    "sep_token": "[SEP]",
    "unk_token": "[UNK]",
    "mask_token": "[MASK]",
}
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}

hub_tokenizer = functools.cache(fresh_tokenizer)


def wordpiece(extra=()):
    from transformers import BertTokenizer

    tokens = [*SPECIALS.values(), *WORDS, *"0123456789", *(f"##{digit}" for digit in range(10)), *extra]
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def texts(count, most_words=12, seed=0):
    """Each starts with its own number, and has more than 10 characters."""
    rng = random.Random(seed)
    return [f"{row} the cat sat {' '.join(rng.choices(WORDS, k=rng.randint(1, most_words)))}" for row in range(count)]


def table(texts):
    return Dataset.from_dict({"text": texts})


def write_parquet(path, texts, group_rows=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": texts}), path, row_group_size=group_rows)
    return path


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def original(item):
    """The row's tokens before masking."""
    ids = item["labels"].where(item["labels"] != -100, item["input_ids"])
    return ids[item["attention_mask"] == 1].tolist()


def rows_of(dataset):
    return [original(item) for item in dataset]


def plain(items):
    return [{name: values.tolist() for name, values in item.items()} for item in items]
