"""Writes the nearest tokenizer that tokenizer.json can express. It has the same ids, and decodes to the same text.

The format knows neither units, nor merges of more than two tokens, nor merges that wait for whole words. Pair merges
within words become a BPE model. Anything else becomes a Unigram model that takes the fewest tokens, for each word or,
where merges cross words, for the whole text. A BPE model there would join parts of words too early, and need more.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from arrowfeed.core.errors import warn
from arrowfeed.vocab.specials import Specials
from arrowfeed.vocab.vocabulary import Merge, Vocabulary, spell


def build_tokenizer(vocabulary: Vocabulary, specials: Specials, word_pattern: str | None) -> Tokenizer:
    """`word_pattern` is None where no pattern gives the boundaries that tokens stay within."""
    word_split = _word_split(word_pattern)
    names = [*specials.tokens, *map(spell, vocabulary.tokens)]
    is_bpe = word_split and vocabulary.longest_merge == 2
    tokenizer = Tokenizer(_bpe(names, vocabulary.merges) if is_bpe else _fewest_tokens(names))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*word_split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in specials.tokens])
    if "cls_token" in specials.named and "sep_token" in specials.named:
        sep, cls = specials.named["sep_token"], specials.named["cls_token"]
        tokenizer.post_processor = processors.BertProcessing((sep, names.index(sep)), (cls, names.index(cls)))
    return tokenizer


def build_config(specials: Specials) -> dict[str, Any]:
    """The contents of tokenizer_config.json."""
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "extra_special_tokens": list(specials.extra),
        **specials.named,
    }


def encoded_length(file: Path, batches: Iterable[pa.LargeStringArray]) -> int:
    """How many tokens a tokenizer.json makes of the texts, with none added around them."""
    encode = Tokenizer.from_file(str(file)).encode_batch_fast
    return sum(len(row) for batch in batches for row in encode(batch.to_pylist(), add_special_tokens=False))


def _bpe(names: list[str], merges: list[Merge]) -> models.Model:
    # A pair can be merged twice, if a later merge makes one of its tokens again. The format has one rank for it.
    pairs = [(spell(left), spell(right)) for left, right in dict.fromkeys(merges)]
    return models.BPE({name: number for number, name in enumerate(names)}, pairs)


def _fewest_tokens(names: list[str]) -> models.Model:
    """Every token costs about the same, and among equally short splits the earlier merges win."""
    return models.Unigram([(name, -1 - 1e-4 * rank / len(names)) for rank, name in enumerate(names)])


def _word_split(pattern: str | None) -> list[pre_tokenizers.PreTokenizer]:
    if pattern is None:
        return []
    try:
        return [pre_tokenizers.Split(Regex(pattern), "isolated")]
    except Exception as error:  # tokenizers raises nothing narrower
        warn(f"tokenizer.json will not split words, as it cannot hold {pattern!r}: {error}")
        return []
