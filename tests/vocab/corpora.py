"""Small seeded corpora, made to provoke ties, overlaps, and words and clusters that collapse into one token."""

import random
import warnings

from arrowfeed import train_tokenizer

ALGORITHMS = ["bpe", "bne", "boundless", "superbpe"]
ALPHABETS = [
    ["a", "a", "a", " "],
    ["a", "b", " ", "ab", " ab"],
    [" of", " the", " a", " other", ",", ".\n", "  ", "1", "12", "'s", "The"],
    ["e", "é", "e\u0301", "\u0301", "日", "本", " ", "\r\n", "\r", "\n"],
    ["👩", "\u200d", "👧", "🇩", "🇪", " ", "a", "\0", "ש\u05b8"],
]
PROSE = [
    "The cat sat on the mat, and the dog sat on the log.\n",
    "One of the cats ran out of the door; one of the dogs ran after it.",
    "It's 12345 steps to the top of the hill, and 123 to the end of the road.\n\n",
    "    def area(width, height):\n        return width * height\n",
    "A naïve café in 日本 sells the best of the tea 🙂 and the rest of the cake 🙂",
] * 3


def random_texts(rng: random.Random):
    alphabet = rng.choice(ALPHABETS)
    texts = ["".join(rng.choices(alphabet, k=rng.randint(0, 25))) for _ in range(rng.randint(1, 6))]
    return [*texts, *rng.sample(texts, 1), rng.choice(alphabet)]


def awkward_texts(seed, count=60):
    """Unlike anything trained on."""
    rng = random.Random(seed)
    pieces = [*(piece for alphabet in ALPHABETS for piece in alphabet), *PROSE[:2], "<|eos|>", "<|eos", "Ġ", "\ufeff"]
    pieces += [chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x110000)])) for _ in range(20)]
    every_latin_1 = "".join(map(chr, range(256)))
    return ["", " ", every_latin_1, *("".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(count))]


def train_until_done(texts, algorithm, **settings):
    """Running out of candidates is part of the rule, and not worth a warning here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Nothing was left to merge")
        return train_tokenizer(texts, algorithm, **settings)


def random_settings(rng: random.Random, algorithm):
    num_merges = rng.randint(1, 50)
    own = {"bne": {"n": rng.randint(2, 6)}, "superbpe": {"disconnected_merges": rng.randint(0, num_merges)}}
    return {"num_merges": num_merges, **own.get(algorithm, {})}
