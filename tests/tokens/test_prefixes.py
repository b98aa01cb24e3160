import random

import pytest
from tokenizers import AddedToken

from arrowfeed.core.notes import Notes
from arrowfeed.tokens.encoder import Encoded, Encoder
from tests.tokens.families import PLAIN, backend, checked_prefixes, customised, stand_in, strings, texts, wrapped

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


@pytest.fixture
def encoded(monkeypatch):
    """The texts of each call to `Encoder.encode`."""
    calls, original = [], Encoder.encode

    def recording(self, rows, *args, **options):
        calls.append(rows.to_pylist())
        return original(self, rows, *args, **options)

    monkeypatch.setattr(Encoder, "encode", recording)
    return calls


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_encode_like_equals_encode_and_skips_what_is_known(family, add_special_tokens, encoded):
    tokenizer, notes, options = stand_in(family), Notes(), {"add_special_tokens": add_special_tokens}
    known = texts(1, 200, [*PLAIN, *["<|im_start|>"] * 8])
    prompts = cut_anywhere(known, 1)
    rows = [prompt + ending for prompt, ending in zip(prompts, texts(2, 200), strict=True)]
    rows[::5] = [row.replace("e", "é") for row in rows[::5]]
    encoder = Encoder(tokenizer)
    known_ids = encoder.encode(strings(known), Notes(), **options)
    ids = encoder.encode_like(strings(rows), Encoded(strings(prompts), strings(known), known_ids), notes, **options)
    assert ids.to_arrow().to_pylist() == tokenizer(rows, **options).input_ids
    assert notes.counts["tokenizer"].total() == 200
    assert add_special_tokens or encoded[-1] != rows


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_tail_of_a_chat_prompt_is_encoded_again(family, encoded):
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
