"""Each guard refuses something that gigatoken, left to itself, would get wrong."""

import json

import gigatoken
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from arrowfeed.core.notes import Notes
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.tokens.snapshot import Snapshot
from arrowfeed.tokens.sweep import FAMILIES, pre_tokenizer
from tests.support import fresh_tokenizer, without_digit_split
from tests.tokens.families import (
    PLAIN,
    backend,
    checked_ids,
    checked_masks,
    customised,
    edited,
    stand_in,
    strings,
    texts,
    wrapped,
)

ROWS = texts(1, 100, PLAIN)
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|"
    r"\s+(?!\S)|\s+"
)


def unguarded(tokenizer, rows):
    snapshot = Snapshot.of(tokenizer)
    engine = gigatoken.Tokenizer.from_json(snapshot.with_added(snapshot.added).to_json())
    return engine.encode_batch_list(rows, parallel=False)


def assert_refused(tokenizer, rows, reason):
    assert unguarded(tokenizer, rows) != tokenizer(rows, add_special_tokens=False).input_ids
    assert checked_ids(tokenizer, rows) == {f"reference: {reason}": len(rows)}


def with_tokens(family, *tokens, **options):
    tokenizer = backend(family)
    tokenizer.add_tokens(list(tokens))
    return wrapped(tokenizer, **options)


def with_parts(family, **parts):
    tokenizer = backend(family)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return wrapped(tokenizer)


def test_dropout_is_refused():
    assert_refused(edited("gpt2", lambda config: config["model"].update(dropout=1.0)), ROWS, "BPE dropout")


@pytest.mark.parametrize("option", ["continuing_subword_prefix", "end_of_word_suffix"])
def test_a_subword_prefix_or_suffix_is_refused(option):
    tokenizer = edited("gpt2", lambda config: config["model"].update({option: "#", "merges": []}))
    assert_refused(tokenizer, ROWS, "BPE with a subword prefix or suffix")


def test_duplicate_merges_take_the_rank_that_the_reference_gives_them():
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "bc"]
    merges = [("a", "b"), ("b", "c"), ("a", "b")]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizer([])
    assert tokenizer.encode("abc").tokens == ["a", "bc"]
    assert checked_ids(wrapped(tokenizer), ["abc"]) == {"gigatoken": 1}


def test_a_single_word_token_is_refused():
    tokenizer = with_tokens("gpt2", AddedToken("ode", single_word=True))
    assert_refused(tokenizer, ["model ode"], "an added token is single_word")


def test_rstrip_beside_a_whitespace_token_is_refused():
    tokenizer = with_tokens("gpt2", AddedToken("<a>", rstrip=True), AddedToken(" x"))
    assert_refused(tokenizer, ["<a> x"], "an added token strips the whitespace that another starts with")


def test_a_token_inside_a_split_special_token_is_refused():
    tokenizer = with_tokens("gpt2", AddedToken("m_en", normalized=False), split_special_tokens=True)
    assert_refused(tokenizer, ["<|im_end|>"], "a split special token overlaps an added token")


def _sequence(*steps, **byte_level):
    options = {"add_prefix_space": False, "use_regex": False, **byte_level}
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(**options)])


def _split(behavior="isolated", invert=False):
    return pre_tokenizers.Split(Regex(FAMILIES["llama3"][0]), behavior, invert)


@pytest.mark.parametrize(
    "unusual",
    [
        None,
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        _sequence(pre_tokenizers.Digits(individual_digits=True), _split()),
        _sequence(_split(), use_regex=True),
        _sequence(_split(), add_prefix_space=True),
        _sequence(_split("removed")),
        _sequence(_split("contiguous")),
    ],
)
def test_an_unusual_pre_tokenizer_is_refused(unusual):
    assert_refused(with_parts("gpt2", pre_tokenizer=unusual), ROWS, "an unusual pre-tokenizer")


def test_a_single_inverted_split_is_accepted():
    assert checked_ids(with_parts("gpt2", pre_tokenizer=_sequence(_split("removed", True))), ROWS) == {"gigatoken": 100}


def test_a_possessive_count_is_refused():
    tokenizer = with_parts("gpt2", pre_tokenizer=pre_tokenizer([CL100K]))
    assert_refused(tokenizer, ["1024"], "a possessive count in the pre-tokenizer's regex")


def test_a_normalized_token_that_overlaps_another_is_refused():
    tokenizer = with_tokens("gpt2", AddedToken("x<", normalized=True))
    assert_refused(tokenizer, ["x<s>"], "a normalized added token overlaps one that is not")


def test_a_normalized_token_that_is_not_nfc_is_refused():
    tokenizer = with_tokens("qwen2", AddedToken("cafe\u0301", normalized=True))
    assert_refused(tokenizer, ["café"], "a normalized added token is not NFC")


def test_a_token_that_a_prefix_space_completes_is_refused():
    tokenizer = with_parts("gpt2", pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True))
    tokenizer.add_tokens([" zebra"])
    assert_refused(tokenizer, ["zebra"], "a prefix space can complete an added token")


def test_a_vocabulary_entry_in_plain_text_is_refused():
    def add_entry(config):
        config["model"]["vocab"]["猫犬"] = len(config["model"]["vocab"])

    assert_refused(edited("llama3", add_entry), ["猫犬"], "a vocabulary entry is not byte-level")


def test_byte_fallback_with_ignore_merges_is_refused():
    tokenizer = edited("gemma", lambda config: config["model"].update(ignore_merges=True, merges=[]))
    word = next(token for token in tokenizer.get_vocab() if len(token) > 1 and token.isalpha())
    assert_refused(tokenizer, [word], "byte_fallback with ignore_merges")


def _without_byte_token(token):
    def rename(config):
        vocabulary = config["model"]["vocab"]
        vocabulary["<unused>"] = vocabulary.pop(token)

    return edited("gemma", rename)


def test_a_missing_byte_token_is_refused_unless_it_is_never_needed():
    tokenizer = _without_byte_token("<0xF0>")
    assert checked_ids(tokenizer, ["a🙂"]) == {"reference: byte_fallback with a byte token missing": 1}
    tokenizer = _without_byte_token("<0x09>")
    assert checked_ids(tokenizer, ROWS) == checked_masks(tokenizer, ROWS) == {"gigatoken": 100}


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_an_unusual_normalizer_is_refused(family):
    tokenizer = with_parts(family, normalizer=normalizers.Lowercase())
    assert checked_ids(tokenizer, ROWS) == {"reference: an unusual normalizer": 100}


def test_a_regex_that_gigatoken_does_not_know_goes_to_the_reference():
    tokenizer = with_parts("gpt2", pre_tokenizer=pre_tokenizer([r"\w+"]))
    assert checked_ids(tokenizer, ROWS) == {"reference: gigatoken does not support the pipeline": 100}


def assert_only_row_refused(tokenizer, text, reason):
    assert unguarded(tokenizer, [text]) != tokenizer([text], add_special_tokens=False).input_ids
    rows, expected = ["the model", text, "", "café"], {"gigatoken": 3, f"reference: {reason}": 1}
    assert checked_ids(tokenizer, rows) == checked_masks(tokenizer, rows) == expected


def test_a_row_with_a_new_letter_goes_to_the_reference():
    assert_only_row_refused(stand_in("gpt2"), "\u088f'd", "character new to Unicode")


def test_a_row_with_a_new_mark_goes_to_the_reference_only_under_nfc():
    text = "a\u07fd\u0334"
    assert_only_row_refused(stand_in("qwen2"), text, "character new to Unicode")
    assert checked_ids(stand_in("gpt2"), [text]) == {"gigatoken": 1}


def test_a_row_whose_normal_form_spells_an_added_token_goes_to_the_reference():
    assert_only_row_refused(with_tokens("qwen2", AddedToken("thé.", normalized=True)), "the\u0301.", "text is not NFC")


def test_a_row_with_a_whitespace_token_before_a_stripping_token_goes_to_the_reference():
    tokenizer = with_tokens("gpt2", AddedToken("  ", normalized=True), AddedToken("[M]", lstrip=True, normalized=False))
    assert_only_row_refused(tokenizer, "a  [M]", "whitespace token before a stripping token")
    assert checked_ids(tokenizer, ["a [M]  b"]) == {"gigatoken": 1}


def test_a_row_with_a_byte_that_the_vocabulary_lacks_goes_to_the_reference():
    smollm = without_digit_split(fresh_tokenizer())
    rows = ["the model", "a\x04b", "", "\U00040000"]
    assert checked_ids(smollm, rows) == {"gigatoken": 2, "reference: byte missing from the vocabulary": 2}


def test_tokens_that_spell_the_structure_of_the_json_are_only_text():
    spellings = [',"model":{"type":"', ',"vocab":', ',"merges":[']
    tokenizer = with_tokens("gpt2", *(AddedToken(spelling, normalized=False) for spelling in spellings))
    assert checked_ids(tokenizer, [json.dumps(spellings), *spellings]) == {"gigatoken": 4}


def test_random_added_tokens_and_options_never_change_ids_or_masks():
    fast = 0
    for seed in range(120):
        tokenizer, pieces = customised(seed)
        rows = texts(seed, 60, pieces, most=8)
        checked_ids(tokenizer, rows)
        fast += checked_masks(tokenizer, rows, seed)["gigatoken"]
    assert fast > 120 * 60 / 3


def test_a_sampling_unigram_model_is_called_itself():
    tokenizer, notes = stand_in("unigram"), Notes()
    if not hasattr(tokenizer.backend_tokenizer.model, "alpha"):
        pytest.skip("this release of tokenizers cannot sample")
    tokenizer.backend_tokenizer.model.alpha = 0.01
    ids = Encoder(tokenizer).encode(strings(["the model learns HTTPServer"] * 50), notes, add_special_tokens=False)
    assert notes.counts["tokenizer"] == {"reference: the tokenizer samples": 50}
    assert len({tuple(row) for row in ids.to_arrow().to_pylist()}) > 1
