"""Of a long row that a guard doubts, the reference gets only a stretch, and ids and masks are still its own."""

import re
import sys
import unicodedata

import pytest
from tokenizers import AddedToken, pre_tokenizers, processors

from arrowfeed.tokens import cuts
from arrowfeed.tokens.reference import Copy
from tests.support import fresh_tokenizer, without_digit_split
from tests.tokens.families import (
    AWKWARD,
    BYTE_LEVEL,
    SENTENCEPIECE,
    backend,
    checked_ids,
    checked_masks,
    customised,
    real,
    stand_in,
    texts,
    wrapped,
)

PROSE = "The model learns from 1024 tokens, it's said.\n" * 1000
# One of these makes every engine doubt its row.
DOUBTED = "\u088f\f▁"
AT_CUTS = [*' \n,."/，。', " ", "a", "の", "ω", "क", "ก", "\u0338", "\u1100\u1161", "\u11a8"]


@pytest.fixture
def sent(monkeypatch):
    """The size in bytes of each text that the reference is given."""
    sizes = []

    def recording(original):
        return lambda self, text, *args: sizes.append(len(text.encode())) or original(self, text, *args)

    for name in ("ids", "ids_and_offsets"):
        monkeypatch.setattr(Copy, name, recording(getattr(Copy, name)))
    return sizes


@pytest.fixture
def everywhere(monkeypatch):
    monkeypatch.setattr(cuts, "PIECE_CHARACTERS", 1)


def with_tokens(family, *tokens):
    tokenizer = backend(family)
    tokenizer.add_tokens(list(tokens))
    return wrapped(tokenizer)


GUARDS = {
    "byte missing from the vocabulary": (lambda: without_digit_split(fresh_tokenizer()), "\x04"),
    "character new to Unicode": (lambda: stand_in("llama3"), "\u088f'd"),
    "text is not NFC": (lambda: with_tokens("qwen2", AddedToken("thé.", normalized=True)), "the\u0301."),
    "whitespace token before a stripping token": (
        lambda: with_tokens(
            "gpt2", AddedToken("  ", normalized=True), AddedToken("[M]", lstrip=True, normalized=False)
        ),
        "a  [M]",
    ),
    "control character between words": (lambda: stand_in("wordpiece"), "the\fmodel"),
    "character that joins a space": (lambda: real("google-t5/t5-small"), "a \u200d\u0301b"),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_only_a_stretch_around_what_a_guard_doubts_goes_to_the_reference(reason, sent):
    make, doubted = GUARDS[reason]
    tokenizer = make()
    if "joins" in reason and tokenizer.backend_tokenizer.normalizer is None:
        pytest.skip("this release of transformers loads T5 without its charsmap")
    rows = [doubted + PROSE, "", PROSE, PROSE + doubted + PROSE, PROSE + doubted, doubted]
    assert checked_ids(tokenizer, rows)[f"reference: {reason}"] == 4
    assert len(sent) == 4
    assert max(sent) < 2100


@pytest.mark.parametrize("text", ["日本語，日本語。", '{"a":[1,2]}', "QUJD/", "привет\n"])
def test_a_row_without_spaces_is_cut_too(text, sent):
    checked_ids(stand_in("o200k"), [text * 10_000 + "\u088f"])
    assert 0 < sum(sent) < 6200


@pytest.mark.parametrize("doubted", ["\u088f", "e\u0301"])
def test_masks_send_only_a_stretch_too(doubted, sent):
    checked_masks(stand_in("qwen2"), [PROSE + doubted + PROSE] * 3)
    assert len(sent) == 3
    assert max(sent) < 2100


def test_masks_of_word_models_go_to_the_reference_a_piece_at_a_time(sent):
    assert checked_masks(stand_in("wordpiece"), [PROSE] * 3) == {"reference: the word cache has no token offsets": 3}
    assert max(sent) < 2100


def test_a_row_with_no_certain_boundary_goes_whole(sent):
    checked_ids(stand_in("gpt2"), ["ab" * 5000 + "\u088f"])
    checked_masks(stand_in("gemma"), [PROSE + "▁"])
    assert sent == [10_003, len(PROSE) + 3]


def check_doubted(tokenizer, seed, count, pieces):
    rows = [text + DOUBTED for text in texts(seed, count, [*pieces, *AT_CUTS * 2])] + [""]
    checked_ids(tokenizer, rows)
    checked_masks(tokenizer, rows, seed)


@pytest.mark.parametrize(
    "name", [*BYTE_LEVEL, *SENTENCEPIECE, "wordpiece", "unigram", "google-bert/bert-base-uncased", "google-t5/t5-small"]
)
def test_a_cut_at_every_allowed_place_changes_nothing(name, everywhere):
    check_doubted(real(name) if "/" in name else stand_in(name), 1, 200, AWKWARD)


def test_cuts_change_nothing_under_random_added_tokens_and_options(everywhere):
    for seed in range(60):
        tokenizer, pieces = customised(seed)
        check_doubted(tokenizer, seed, 30, pieces)


@pytest.mark.parametrize(
    "token",
    [AddedToken("the model"), AddedToken("the,"), AddedToken("the", rstrip=True)],
    ids=["space", "comma", "rstrip"],
)
def test_no_cut_falls_inside_what_an_added_token_takes(token, everywhere):
    check_doubted(with_tokens("gpt2", token), 1, 100, ["the", " model"] * 10)


@pytest.mark.parametrize(
    ("prefix_space", "keeps_first_space", "trims"),
    [(True, False, 0), (False, True, 1), (True, False, 1), (False, False, 2)],
)
def test_cuts_change_nothing_where_spaces_are_added_or_trimmed(prefix_space, keeps_first_space, trims, everywhere):
    tokenizer = backend("gpt2")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(add_prefix_space=keeps_first_space, trim_offsets=True)] * trims
    )
    check_doubted(wrapped(tokenizer), 1, 300, ["the", " model", "<s>7", " 7"] * 5)


def test_the_letters_before_a_cut_are_letters_that_nfc_leaves_alone():
    letters = re.findall(cuts._LETTER, everything := "".join(map(chr, range(sys.maxunicode + 1))))
    joining = {
        part
        for each in everything
        if len(parts := unicodedata.normalize("NFD", each)) > 1
        for part in parts[1:]
        if unicodedata.normalize("NFC", parts) == each
    }
    assert all(unicodedata.ucd_3_2_0.category(letter)[0] in "LN" for letter in letters)
    assert all(unicodedata.is_normalized("NFC", letter) for letter in letters)
    assert joining.isdisjoint(letters)


def test_masks_follow_a_charsmap_that_shifts_every_offset_after_a_deleted_first_character(everywhere):
    checked_masks(real("google-t5/t5-small"), ["\x04\x04\x04the model learns from a token"] * 50)
