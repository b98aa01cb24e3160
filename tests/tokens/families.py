"""Tiny tokenizers with each family's real pipeline, awkward texts, and the reference's answers."""

import functools
import itertools
import json
import random

import numpy as np
import pyarrow as pa
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Spans
from arrowfeed.tokens.encoder import Encoded, Encoder
from arrowfeed.tokens.sweep import FAMILIES
from benchmarks import pipelines
from tests.support import fresh_tokenizer

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
PLAIN = [
    *[
        "the",
        "The",
        "model",
        "learns",
        "HTTPServer",
        "it's",
        "WE'LL",
        "'d",
        "1024",
        "3.14159",
        "7",
        "x=1;",
        "a/b",
        "...",
    ],
    *[" ", " ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n", "\xa0", "\u3000", "\u2028", "<", "|>"],
    *[
        "café",
        "naïve",
        "日本語",
        "カタカナ",
        "한국어",
        "привет",
        "مرحبا",
        "हिन्दी",
        "🙂",
        "👩\u200d💻",
        "ſ",
        "İ",
        "½",
        "Ġ",
    ],
]
AWKWARD = [
    *PLAIN,
    *SPECIAL,
    "<think>",
    "e\u0301",
    "\u0301",
    "\u212a",
    "▁",
    "\x00",
    "\x04",
    "\v",
    "\f",
    "\x85",
    "\u088f",
]
BYTE_LEVEL = list(FAMILIES)
SENTENCEPIECE = ["llama2", "gemma", "metaspace-first", "metaspace-always"]


def texts(seed, count=300, pieces=AWKWARD, most=24):
    rng = random.Random(seed)
    return ["".join(rng.choices(pieces, k=rng.randint(0, most))) for _ in range(count)]


@functools.cache
def real(name):
    """Shared between tests, which must not change it."""
    return fresh_tokenizer(name)


def backend(family):
    """A new tokenizer, which the caller may change."""
    return Tokenizer.from_str(_trained(family))


def stand_in(family, **options):
    return wrapped(backend(family), **options)


def wrapped(backend, **options):
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def edited(family, edit):
    config = json.loads(_trained(family))
    edit(config)
    return wrapped(Tokenizer.from_str(json.dumps(config)))


@functools.cache
def _trained(family):
    train = _byte_level if family in BYTE_LEVEL else _sentencepiece if family in SENTENCEPIECE else _by_words
    tokenizer = train(family, texts(0, pieces=PLAIN))
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer.to_str()


def _framing(tokenizer, template):
    return processors.TemplateProcessing(template, special_tokens=[(t, tokenizer.token_to_id(t)) for t in SPECIAL])


def _byte_level(family, corpus):
    # Merges learned across word boundaries make a boundary in the wrong place show in the ids.
    unsplit = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = pipelines.byte_level(family, corpus, 700, SPECIAL, unsplit)
    if family == "llama3":
        untrimmed = processors.ByteLevel(trim_offsets=False)
        tokenizer.post_processor = processors.Sequence([untrimmed, _framing(tokenizer, "<s> $A")])
    return tokenizer


def _sentencepiece(family, corpus):
    corpus = [text.replace("🙂", "").replace("語", "") for text in corpus]
    tokenizer = pipelines.sentencepiece(family, corpus, 600, SPECIAL)
    tokenizer.post_processor = _framing(tokenizer, "<s> $A")
    return tokenizer


def _by_words(family, corpus):
    options = {"vocab_size": 200, "special_tokens": SPECIAL, "show_progress": False}
    if family == "wordpiece":
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    else:
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **options)
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.post_processor = _framing(tokenizer, "<s> $A </s>")
    return tokenizer


def strings(rows):
    return pa.array(rows, pa.large_string())


def checked_ids(tokenizer, rows, add_special_tokens=True):
    """Assert that the ids are the reference's, and return how many rows took each path."""
    notes = Notes()
    ids = Encoder(tokenizer).encode(strings(rows), notes, add_special_tokens=add_special_tokens)
    expected = tokenizer(rows, add_special_tokens=add_special_tokens, verbose=False).input_ids
    assert ids.values.dtype == np.int32
    for text, ours, theirs in zip(rows, ids.to_arrow().to_pylist(), expected, strict=True):
        assert ours == theirs, ascii(text)
    assert notes.counts["tokenizer"].total() == len(rows)
    return notes.counts["tokenizer"]


_ALTERNATING = (
    "{% for m in messages %}{% if loop.index0 % 2 %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}"
)


def alternating(tokenizer, chats):
    """transformers' ids and masks, with every second message trained."""
    return tokenizer.apply_chat_template(chats, chat_template=_ALTERNATING, return_assistant_tokens_mask=True)


@functools.cache
def masks_by_overlap():
    """Early releases of transformers train only the first token of a span's last character."""
    chat = [{"role": "user", "content": text} for text in ("a", "\U00040000")]
    return alternating(stand_in("gpt2"), chat)["assistant_masks"][-1] == 1


def _by_overlap(tokenizer, chats):
    """The rule of later releases, on the installed one's offsets."""
    pieces = [[message["content"] for message in chat] for chat in chats]
    encoded = tokenizer(list(map("".join, pieces)), add_special_tokens=False, return_offsets_mapping=True)
    masks = []
    for own, offsets in zip(pieces, encoded["offset_mapping"], strict=True):
        spans = list(itertools.pairwise(itertools.accumulate(map(len, own))))[::2]
        # Offsets can step back, but a span that some token has started beyond stays closed.
        furthest = zip(itertools.accumulate((start for start, _ in offsets), max), offsets, strict=True)
        masks.append([any(start < b and stop > a for a, b in spans) for start, (_, stop) in furthest])
    return {"input_ids": encoded["input_ids"], "assistant_masks": masks}


def checked_masks(tokenizer, rows, seed=0):
    """Cut rows anywhere and train every other piece. Assert that the masks are transformers', and return the paths."""
    rng, chats, spans, notes = random.Random(seed), [], [], Notes()
    for row, text in enumerate(rows):
        cuts = sorted(rng.choices(range(len(text) + 1), k=2 * rng.randint(0, 3)))
        chats.append([{"role": "user", "content": text[a:b]} for a, b in itertools.pairwise([0, *cuts, len(text)])])
        in_bytes = [len(text[:cut].encode()) for cut in cuts]
        spans += [(row, start, stop) for start, stop in zip(in_bytes[::2], in_bytes[1::2], strict=True)]
    expected = (alternating if masks_by_overlap() else _by_overlap)(tokenizer, chats)
    ids, mask = Encoder(tokenizer).encode_with_spans(
        strings(rows), Spans(*np.array(spans, np.int64).reshape(-1, 3).T), notes
    )
    assert ids.to_arrow().to_pylist() == expected["input_ids"]
    masks = ids.with_values(mask).to_arrow().to_pylist()
    for chat, ours, theirs in zip(chats, masks, expected["assistant_masks"], strict=True):
        assert ours == theirs, ascii([message["content"] for message in chat])
    return notes.counts["tokenizer"]


def checked_prefixes(tokenizer, prompts, rows, add_special_tokens=False):
    """Assert that `shared_prefix` agrees with encoding each whole prompt."""
    encoder, options = Encoder(tokenizer), {"add_special_tokens": add_special_tokens}
    ids = encoder.encode(strings(rows), Notes(), **options)
    found = zip(*encoder.shared_prefix(Encoded(strings(prompts), strings(rows), ids), Notes(), **options), strict=True)
    alone, whole = (tokenizer(column, verbose=False, **options).input_ids for column in (prompts, rows))
    for prompt, text, own, other, lengths in zip(prompts, rows, alone, whole, found, strict=True):
        shared = next((at for at, token in enumerate(own) if other[at : at + 1] != [token]), len(own))
        assert lengths == (shared, len(own)), ascii((prompt, text))


def customised(seed):
    """A stand-in with random added tokens and options, and the pieces of text that provoke them."""
    rng = random.Random(seed)
    family = rng.choice(["gpt2", "gpt2", "qwen2", "llama3", *SENTENCEPIECE, "wordpiece", "unigram"])
    tokenizer = backend(family)
    pool = [
        "<a>",
        "<a><b>",
        "[M]",
        "model",
        "the",
        "é",
        "日本",
        "  ",
        "\n\n",
        " x",
        "y ",
        "aa",
        "▁▁",
        "Ġ",
        "K",
        "d>",
        "<|",
    ]
    contents = rng.sample(pool, rng.randint(1, 3))
    for content in contents:
        odds = {"lstrip": 0.3, "rstrip": 0.3, "normalized": 0.4, "special": 0.3, "single_word": 0.04}
        flags = {flag: rng.random() < odds[flag] for flag in odds}
        # tokenizers itself panics on whitespace that strips, and picks at random between two equal normalized tokens.
        flags["lstrip"] &= not content.isspace()
        flags["normalized"] &= content != "▁▁"
        tokenizer.add_tokens([AddedToken(content, **flags)])
    if family == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=rng.random() < 0.3)
    if family in BYTE_LEVEL and rng.random() < 0.4:
        tokenizer.post_processor = processors.ByteLevel(add_prefix_space=rng.random() < 0.5, trim_offsets=True)
    pieces = [*AWKWARD, *(contents * 8), *([" ", "a", "x", "<b>"] * 3)]
    return wrapped(tokenizer, split_special_tokens=rng.random() < 0.2), pieces
