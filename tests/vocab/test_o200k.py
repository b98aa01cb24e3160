import itertools
import random
import sys

import pyarrow as pa

from arrowfeed.vocab.o200k import O200K, split_o200k
from tests.vocab import naive

# One of each class that the pattern tells apart, in one to four bytes, and the letters of contractions.
CHARACTERS = "aAéÉǅʰ日\u0301𝐀𝐚1²𝟏 \t\u00a0\u3000\x1c\x85\r\n/.'€🙂\0sSſtrReEvmlLd"


def assert_splits_as_the_pattern(texts):
    words, lengths = split_o200k(pa.array(texts, pa.large_string()))
    remaining = iter(words.to_pylist())
    for text, length in zip(texts, lengths, strict=True):
        assert list(itertools.islice(remaining, length)) == naive.o200k_words(text)


def test_the_exported_pattern_is_o200k():
    assert O200K == naive.O200K


def test_every_text_of_up_to_three_characters_splits_as_the_pattern():
    assert_splits_as_the_pattern(
        ["".join(each) for size in range(4) for each in itertools.product(CHARACTERS, repeat=size)]
    )


def test_random_texts_split_as_the_pattern():
    rng = random.Random(0)
    pieces = [*CHARACTERS, "'re", "'LL", "'ve", "'s", "'ſ", "  ", "\r\n", "12"]
    alphabets = (rng.sample(pieces, rng.randint(2, 8)) for _ in range(30_000))
    assert_splits_as_the_pattern(["".join(rng.choices(each, k=rng.randint(4, 14))) for each in alphabets])


def test_characters_from_all_of_unicode_split_as_the_pattern():
    points = [*range(0x3000), *range(0x3000, 0xD800, 41), *range(0xE000, sys.maxunicode, 101), sys.maxunicode]
    assert_splits_as_the_pattern([f"a{each}A {each}{each}1 a'{each}" for each in map(chr, points)])
