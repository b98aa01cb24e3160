"""Masks against transformers' `return_assistant_tokens_mask`, with spans that start and stop anywhere."""

import pytest
from tokenizers import AddedToken, pre_tokenizers, processors

from arrowfeed.tokens.widths import Widths
from tests.tokens.families import (
    BYTE_LEVEL,
    PLAIN,
    SENTENCEPIECE,
    SPECIAL,
    backend,
    checked_masks,
    stand_in,
    texts,
    wrapped,
)

CHATS = texts(1, pieces=[*PLAIN, *SPECIAL, *SPECIAL, "<think>"], most=12)


@pytest.mark.parametrize("family", BYTE_LEVEL + SENTENCEPIECE)
def test_each_family_masks_on_the_fast_path(family):
    tokenizer = stand_in(family)
    assert checked_masks(tokenizer, CHATS) == {"gigatoken": 300}
    checked_masks(tokenizer, texts(2, most=12))


@pytest.mark.parametrize("family", ["llama2", "metaspace-first", "metaspace-always"])
def test_added_spaces_are_placed_without_a_search_where_their_count_allows_it(family, monkeypatch):
    tokenizer, searches, corrected = stand_in(family), [], Widths.corrected
    monkeypatch.setattr(Widths, "corrected", lambda *given: searches.append(1) or corrected(*given))
    rows = texts(3, 120, [*PLAIN, *SPECIAL, *SPECIAL, " ", " ", "▁"], most=8)
    for seed in range(60):
        checked_masks(tokenizer, rows[2 * seed : 2 * seed + 2], seed)
    assert 0 < len(searches) < 40


@pytest.mark.parametrize("family", ["o200k", *SENTENCEPIECE])
def test_tokens_that_swallow_whitespace_mask_on_the_fast_path(family):
    tokenizer = backend(family)
    sides = {"<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "<lr>": {"lstrip": True, "rstrip": True}}
    tokenizer.add_special_tokens([AddedToken(content, **options) for content, options in sides.items()])
    rows = texts(1, pieces=[*sides, "<s>", " ", "\n", "\u3000", "\x85", "\x1c", "the", "é"], most=10)
    assert checked_masks(wrapped(tokenizer), rows) == {"gigatoken": 300}


def test_a_prefix_space_masks_on_the_fast_path():
    tokenizer = backend("gpt2")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    assert checked_masks(wrapped(tokenizer), CHATS) == {"gigatoken": 300}


@pytest.mark.parametrize("keeps_first_space", [False, True])
def test_trimmed_offsets_mask_on_the_fast_path(keeps_first_space):
    tokenizer = backend("gpt2")
    tokenizer.post_processor = processors.ByteLevel(add_prefix_space=keeps_first_space, trim_offsets=True)
    tokenizer.add_tokens(["   ", "\n\n"])
    rows = texts(1, 600, [" ", " ", " ", "\n", "the", "model", "é", "<s>"], most=6)
    assert checked_masks(wrapped(tokenizer), rows) == {"gigatoken": 600}


def test_a_prefix_space_with_trimmed_offsets_goes_to_the_reference():
    tokenizer = backend("gpt2")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    assert checked_masks(wrapped(tokenizer), CHATS) == {"reference: token offsets are irregular": 300}


@pytest.mark.parametrize(
    ("family", "text", "reason"),
    [
        ("qwen2", "cafe\u0301 the", "text is not NFC"),
        ("gemma", "the▁model", "token offsets are irregular"),
        ("metaspace-first", "the▁model", "token offsets are irregular"),
    ],
)
def test_only_the_rows_whose_tokens_cannot_be_placed_go_to_the_reference(family, text, reason):
    paths = checked_masks(stand_in(family), ["the model", text, "", "café <s> the"] * 20)
    assert paths == {"gigatoken": 60, f"reference: {reason}": 20}


def test_a_token_that_is_only_spelled_in_the_text_is_not_taken_for_a_match():
    tokenizer = backend("llama2")
    tokenizer.add_tokens([AddedToken("▁▁", normalized=False), AddedToken("  ", normalized=True)])
    checked_masks(wrapped(tokenizer), texts(1, pieces=["  ", " ", "a", "the"], most=6))


@pytest.mark.parametrize("family", ["wordpiece", "unigram"])
def test_word_models_mask_through_the_reference(family):
    assert checked_masks(stand_in(family), texts(1, 100)) == {"reference: the word cache has no token offsets": 100}


@pytest.mark.parametrize("family", ["gpt2", "llama2"])
def test_a_batch_without_tokens_has_an_empty_mask(family):
    assert checked_masks(stand_in(family), [""] * 5) == {"gigatoken": 5}
