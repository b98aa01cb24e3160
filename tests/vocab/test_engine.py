import random

import pytest
import regex

from arrowfeed import DataError, train_tokenizer
from arrowfeed.vocab import corpus, engine, layout, texts
from tests.vocab import naive
from tests.vocab.corpora import ALGORITHMS, PROSE, random_settings, random_texts, train_until_done


def in_twos(word):
    return [word[start : start + 2] for start in range(0, len(word), 2)]


def single_bytes(word):
    """Units for `naive.document`, which asks each only for its bytes."""

    class Byte(int):
        def encode(self):
            return [int(self)]

    return map(Byte, word.encode())


def tokens_of(tokenizer, ids):
    return [tokenizer._bytes_of[each] for each in ids]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_merges_are_those_of_the_naive_rule(algorithm):
    for seed in range(150):
        rng = random.Random(seed)
        documents, settings = random_texts(rng), random_settings(rng, algorithm)
        expected = naive.train(documents, algorithm, **settings)
        assert train_until_done(documents, algorithm, **settings).merges == expected, seed


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("ours", "naives"),
    [
        ({"unit": "bytes"}, {"units": single_bytes}),
        ({"unit": "characters"}, {"units": list}),
        ({"unit": in_twos}, {"units": in_twos}),
        ({"pre_tokenizer": naive.o200k_words}, {}),
        ({"pre_tokenizer": r"\S+"}, {"words": regex.compile(r"\S+|\s+").findall}),
        ({"pre_tokenizer": r"a*"}, {"words": regex.compile(r"a+|[^a]").findall}),
    ],
    ids=["bytes", "characters", "unit function", "word function", "pattern with gaps", "empty matches"],
)
def test_other_words_and_units_follow_the_same_rule(algorithm, ours, naives):
    for seed in range(20):
        rng = random.Random(seed)
        documents, settings = random_texts(rng), random_settings(rng, algorithm)
        expected = naive.train(documents, algorithm, **settings, **naives)
        assert train_until_done(documents, algorithm, **settings, **ours).merges == expected, seed


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_encoding_applies_the_merges_as_the_naive_rule_does(algorithm):
    for seed in range(60):
        rng = random.Random(seed)
        documents = random_texts(rng)
        settings = random_settings(rng, algorithm)
        tokenizer = train_until_done(documents, algorithm, **settings)
        unseen = [*documents, "".join(documents), *(text[::-1] for text in documents), *random_texts(rng)]
        connected_from = settings.get("disconnected_merges", 0)
        expected = [naive.encode(text, tokenizer.merges, algorithm, connected_from) for text in unseen]
        assert [tokens_of(tokenizer, ids) for ids in tokenizer.encode_batch(unseen)] == expected, seed


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_batches_folds_and_growth_change_nothing(algorithm, monkeypatch):
    monkeypatch.setattr(texts, "BATCH_BYTES", 40)
    monkeypatch.setattr(corpus, "FEWEST_WORDS_TO_FOLD", 10)
    monkeypatch.setattr(engine, "FIRST_CAPACITY", 1)
    assert train_tokenizer(PROSE, algorithm, num_merges=70).merges == naive.train(PROSE, algorithm, 70)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_continuing_from_any_step_gives_the_merges_of_one_run(algorithm):
    settings = {"disconnected_merges": 12} if algorithm == "superbpe" else {}
    whole = train_tokenizer(PROSE, algorithm, num_merges=40, **settings)
    for step in range(41):
        part = train_tokenizer(PROSE, algorithm, num_merges=step, **settings)
        for start in part, part.merges:
            continued = train_tokenizer(PROSE, algorithm, num_merges=40, start_from=start, **settings)
            assert continued.merges == whole.merges, step
            assert continued.encode_batch(PROSE[:5]) == whole.encode_batch(PROSE[:5]), step


@pytest.mark.parametrize(
    ("documents", "algorithm", "expected"),
    [
        (["aaa bc bc"], "bpe", [(b"a", b"a"), (b" ", b"b"), (b" b", b"c"), (b"aa", b"a")]),
        (["abc abc"], "bne", [(b"a", b"b", b"c"), (b" ", b"abc")]),
        (["a b", "a b"], "boundless", [(b" ", b"b"), (b"a", b" b")]),
        (["aé", "aé"], "bpe", [(b"\xc3", b"\xa9"), (b"a", b"\xc3\xa9")]),
    ],
    ids=["overlaps count and the first met wins", "length weighs", "whole words join", "a cluster joins up first"],
)
def test_cases_worked_by_hand(documents, algorithm, expected):
    assert train_until_done(documents, algorithm, num_merges=10).merges == expected


def test_a_corpus_beyond_32_bit_places_is_refused(monkeypatch):
    monkeypatch.setattr(layout, "INT32_MAX", 100)
    with pytest.raises(DataError, match="Train on a sample"):
        train_tokenizer(PROSE, num_merges=5)
