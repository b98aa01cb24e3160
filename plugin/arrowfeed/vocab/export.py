"""Writes the nearest tokenizer that tokenizer.json can express. It has the same ids, and decodes to the same text.

The format knows neither units, nor merges of more than two tokens, nor merges that wait for whole words. Pair merges
become a BPE model, which sees whole texts if any of them crosses words. Longer merges become a Unigram model that
takes the fewest tokens for each word.
"""

import warnings
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from arrowfeed.vocab.byte_level import spell
from arrowfeed.vocab.specials import Specials
from arrowfeed.vocab.vocabulary import Vocabulary


def build_tokenizer(vocabulary: Vocabulary, specials: Specials, word_pattern: str | None) -> Tokenizer:
    tokenizer = Tokenizer(_model(vocabulary, specials))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*_word_split(word_pattern), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in specials.tokens])
    if "cls_token" in specials.named and "sep_token" in specials.named:
        sep, cls = (
            (token, specials.tokens.index(token)) for token in map(specials.named.get, ("sep_token", "cls_token"))
        )
        tokenizer.post_processor = processors.BertProcessing(sep, cls)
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


def _model(vocabulary: Vocabulary, specials: Specials) -> models.Model:
    names = [*specials.tokens, *map(spell, vocabulary.tokens)]
    if vocabulary.longest_merge > 2:
        # Every token costs about the same, and among equally short splits the earlier merges win.
        return models.Unigram([(name, -1 - 0.01 * rank / len(names)) for rank, name in enumerate(names)])
    # A pair can be merged twice, within words and later across them. The format has one rank for it.
    pairs = [(spell(left), spell(right)) for left, right in dict.fromkeys(vocabulary.merges)]
    return models.BPE({name: number for number, name in enumerate(names)}, pairs)


def _word_split(pattern: str | None) -> list[pre_tokenizers.PreTokenizer]:
    if pattern is None:
        return []
    try:
        return [pre_tokenizers.Split(Regex(pattern), "isolated")]
    except Exception as error:  # tokenizers raises nothing narrower
        warnings.warn(f"tokenizer.json will not split words, as it cannot hold {pattern!r}: {error}", stacklevel=4)
        return []
