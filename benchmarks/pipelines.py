"""Trains BPE tokenizers that have a model family's pipeline, at any size."""

import json
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from arrowfeed.tokens.guards import BYTE_TOKENS
from arrowfeed.tokens.sweep import FAMILIES, pre_tokenizer

Words = pre_tokenizers.PreTokenizer | None
"""What merges are learned within, where that is not the family's own pre-tokenizer."""


def byte_level(family: str, corpus: Iterable[str], size: int, special: Sequence[str], words: Words = None) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=family in ("llama3", "o200k")))
    tokenizer.pre_tokenizer = pre_tokenizer(FAMILIES[family])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    _train(tokenizer, corpus, words, vocab_size=size, special_tokens=list(special), initial_alphabet=alphabet)
    if family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def sentencepiece(
    family: str, corpus: Iterable[str], size: int, special: Sequence[str], words: Words = None
) -> Tokenizer:
    """`special` must hold `<unk>`."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    replace = normalizers.Replace(" ", "▁")
    if family == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), replace])
    elif family == "gemma":
        tokenizer.normalizer, tokenizer.pre_tokenizer = replace, pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        scheme = family.removeprefix("metaspace-")
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=scheme == "always")
    _train(tokenizer, corpus, words, vocab_size=size, special_tokens=[*special, *BYTE_TOKENS])
    # The trainer can reserve the byte tokens only as added ones, which a text could then spell.
    config = json.loads(tokenizer.to_str())
    del config["added_tokens"][len(special) :]
    return Tokenizer.from_str(json.dumps(config))


def _train(tokenizer: Tokenizer, corpus: Iterable[str], words: Words, **options: object) -> None:
    own = tokenizer.pre_tokenizer
    if words is not None:
        tokenizer.pre_tokenizer = words
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(show_progress=False, **options))
    if words is not None:
        tokenizer.pre_tokenizer = own
