import pickle
import string

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from arrowfeed.tokens import words
from arrowfeed.tokens.snapshot import Snapshot
from arrowfeed.tokens.words import WordCache
from tests.tokens.families import AWKWARD, PLAIN, SPECIAL, backend, checked_ids, real, stand_in, strings, texts, wrapped

ROWS = texts(1, 100, PLAIN)


@pytest.mark.parametrize("name", ["wordpiece", "unigram", "google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_word_models_take_the_word_cache_and_give_the_reference_ids(name):
    tokenizer = real(name) if "/" in name else stand_in(name)
    assert checked_ids(tokenizer, texts(1, pieces=[*PLAIN, *SPECIAL, "[MASK]"])) == {"word cache": 300}
    checked_ids(tokenizer, texts(2, 600, [*AWKWARD, "\uff9e", "\u0600", "\u200d", "\x1c", "\0\v\0", "x" * 101]))


@pytest.mark.parametrize("family", ["wordpiece", "unigram"])
def test_split_special_tokens_takes_the_word_cache(family):
    tokenizer = stand_in(family, split_special_tokens=True)
    assert checked_ids(tokenizer, texts(1, pieces=[*PLAIN, *SPECIAL, "<think>"])) == {"word cache": 300}


def test_a_deleted_control_character_sends_its_row_to_the_reference():
    paths = checked_ids(stand_in("wordpiece"), ["the\fmodel", "the model", "t\vhe"])
    assert paths == {"word cache": 1, "reference: control character between words": 2}


def test_a_mark_on_a_space_sends_its_row_to_the_reference_under_a_charsmap():
    tokenizer = real("google-t5/t5-small")
    if tokenizer.backend_tokenizer.normalizer is None:
        pytest.skip("this release of transformers loads T5 without its charsmap")
    paths = checked_ids(tokenizer, ["a \u200d\u0301b", "a b"])
    assert paths == {"word cache": 1, "reference: character that joins a space": 1}


@pytest.mark.parametrize(
    ("part", "value", "reason"),
    [
        ("pre_tokenizer", pre_tokenizers.Metaspace(), "words are not independent in this pipeline"),
        (
            "pre_tokenizer",
            pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme="first")]
            ),
            "words are not independent in this pipeline",
        ),
        ("normalizer", normalizers.Prepend("x"), "an unusual normalizer"),
        ("normalizer", normalizers.Replace("e ", "e"), "an unusual normalizer"),
        ("normalizer", normalizers.Replace(Regex("^t"), "T"), "an unusual normalizer"),
        ("normalizer", normalizers.Replace("a", ""), "the normalizer deletes whitespace"),
    ],
)
def test_a_pipeline_in_which_words_affect_each_other_is_refused(part, value, reason):
    tokenizer = backend("unigram")
    setattr(tokenizer, part, value)
    assert checked_ids(wrapped(tokenizer), ROWS) == {f"reference: {reason}": 100}


@pytest.mark.parametrize("content", ["the model", "猫犬"])
def test_an_added_token_with_whitespace_before_or_after_normalizing_is_refused(content):
    tokenizer = backend("wordpiece")
    tokenizer.add_tokens([AddedToken(content, normalized=True)])
    assert checked_ids(wrapped(tokenizer), [content]) == {"reference: an added token contains whitespace": 1}


def test_a_vocabulary_with_gaps_is_refused():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "b": 3}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    assert checked_ids(wrapped(tokenizer), ["a b c"]) == {"reference: the vocabulary's ids have gaps": 1}


def test_each_distinct_word_is_encoded_once(monkeypatch):
    cache, seen = WordCache(Snapshot.of(backend("wordpiece"))), []
    original = cache._encode_words
    monkeypatch.setattr(cache, "_encode_words", lambda new: seen.extend(new.to_pylist()) or original(new))
    cache.encode(strings(["the model the", "model\nlearns"]))
    cache.encode(strings(["learns the,rest"]))
    assert seen == ["the", "model", "learns", ",", "rest"]


def test_the_cache_stays_within_its_budget(monkeypatch):
    monkeypatch.setattr(words, "CACHE_BYTES", 20_000)
    tokenizer = backend("wordpiece")
    cache, sizes = WordCache(Snapshot.of(tokenizer)), []
    for seed, count in enumerate([10] * 20 + [300]):
        rows = texts(seed, count, PLAIN)
        ids, _ = cache.encode(strings(rows))
        assert ids.to_arrow().to_pylist() == [tokenizer.encode(row, add_special_tokens=False).ids for row in rows]
        sizes.append(len(cache._known))
    assert 0 < max(sizes) <= 20_000 / words._BYTES_PER_ENTRY


def test_unigram_scores_survive_pickling_to_the_last_bit():
    snapshot = Snapshot.of(real("google-t5/t5-small"))
    assert Snapshot.of(pickle.loads(pickle.dumps(snapshot)).build()) == snapshot


@pytest.mark.parametrize("normalized", [False, True])
def test_cutting_words_at_punctuation_spares_added_tokens(normalized):
    tokenizer = backend("wordpiece")
    tokenizer.add_tokens([AddedToken("é.b", normalized=normalized), AddedToken("c++", normalized=normalized)])
    rows = texts(1, pieces=["é.b", "E.B", "c++", "C++", "the", " ", "\u0301", *string.punctuation], most=8)
    assert checked_ids(wrapped(tokenizer), rows) == {"word cache": 300}


@pytest.mark.parametrize("parts_chinese", [True, False])
def test_words_with_chinese_characters_get_the_references_ids(parts_chinese):
    tokenizer = Tokenizer.from_str(real("google-bert/bert-base-uncased").backend_tokenizer.to_str())
    tokenizer.normalizer = normalizers.BertNormalizer(handle_chinese_chars=parts_chinese)
    tokenizer.add_tokens([AddedToken("中文", normalized=False)])
    pieces = [*"\u4dff\u4e00\u4fff\u9fff\ua000中文日本のaÉ\u0301\u200b,。 ", "[MASK]"]
    assert checked_ids(wrapped(tokenizer), texts(3, 300, pieces)) == {"word cache": 300}


@pytest.mark.parametrize("lowercase", [True, False, None])
@pytest.mark.parametrize("added", [[], ["ing", "Z", "[x", "."]])
def test_plain_words_go_straight_to_the_model_and_get_the_references_ids(lowercase, added):
    tokenizer = Tokenizer.from_str(real("google-bert/bert-base-uncased").backend_tokenizer.to_str())
    tokenizer.normalizer = None if lowercase is None else normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    pieces = ["The", "un", "ing", "Z", "q", "07", "x" * 99, "##", "[", "[MASK]", "[x", "é", ".", " ", " ", "\n"]
    assert WordCache(Snapshot.of(tokenizer))._plain is not None
    assert checked_ids(wrapped(tokenizer), texts(4, 300, pieces)) == {"word cache": 300}


def test_a_vocabulary_that_does_not_mark_its_later_pieces_takes_the_whole_pipeline():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "b": 2}, continuing_subword_prefix=""))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    assert checked_ids(wrapped(tokenizer), ["ab a, bab c"]) == {"word cache": 1}
