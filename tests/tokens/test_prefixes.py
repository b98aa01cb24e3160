import random

import pytest
from tokenizers import AddedToken

from arrowfeed.tokens.encoder import Encoder
from tests.tokens.families import PLAIN, backend, checked_prefixes, customised, stand_in, texts, wrapped

FAMILIES = ["gpt2", "llama3", "qwen2", "llama2", "metaspace-first", "wordpiece"]


def cut_anywhere(rows, seed):
    rng = random.Random(seed)
    return [row[: rng.randint(0, len(row))] for row in rows]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_shared_prefix_equals_encoding_the_whole_prompt(family, add_special_tokens):
    tokenizer, rows = stand_in(family), texts(1, 200, [*PLAIN, *["<|im_start|>"] * 8, "<unk>", "<|im_", "start|>"])
    prompts = cut_anywhere(rows, 1)
    # Some templates render the prompt alone differently, and even longer.
    prompts[::5] = [prompt.replace("the", "é").replace(" ", "\n", 1) + "<|im_start|>a" for prompt in prompts[::5]]
    checked_prefixes(tokenizer, prompts, rows, add_special_tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_tail_of_a_chat_prompt_is_encoded_again(family, monkeypatch):
    encoded, original = [], Encoder.encode

    def recording(self, rows, *args, **options):
        encoded.append(rows.to_pylist())
        return original(self, rows, *args, **options)

    monkeypatch.setattr(Encoder, "encode", recording)
    prompts = [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in texts(1, 20, PLAIN)]
    checked_prefixes(stand_in(family), prompts, [f"{prompt}\nthe model<|im_end|>" for prompt in prompts])
    assert encoded[-1] == ["<|im_start|>assistant\n"] * 20


@pytest.mark.parametrize("contents", [["<a>", "<a><b>"], ["<a>", "x<"], ["aa"], ["<unk>"]])
def test_a_token_that_can_hide_or_be_hidden_settles_nothing(contents):
    tokenizer = backend("wordpiece")
    tokenizer.add_tokens([AddedToken(content, normalized=False) for content in contents])
    rows = texts(1, pieces=[*contents, "a", "x", "<b>", " 猫 "], most=6)
    checked_prefixes(wrapped(tokenizer), cut_anywhere(rows, 1), rows)


def test_random_added_tokens_and_options_never_change_a_shared_prefix():
    for seed in range(60):
        tokenizer, pieces = customised(seed)
        rows = texts(seed, 60, pieces, most=8)
        checked_prefixes(tokenizer, cut_anywhere(rows, seed), rows)


def test_texts_shorter_than_the_token_are_compared_whole():
    checked_prefixes(stand_in("gpt2"), ["", "a", "<s>"], ["", "", "<s>"])
