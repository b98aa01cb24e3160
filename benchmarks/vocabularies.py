"""Stand-ins for today's large tokenizers: each family's pipeline, size, chat tokens and template, with other merges.

    python -m benchmarks.vocabularies

trains those that are not cached yet.
"""

import functools
import tempfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import trl.chat_template_utils
from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks import corpus, pipelines


@dataclass(frozen=True)
class StandIn:
    family: str
    size: int
    template: str
    roles: dict[str, str]
    special: str
    """Tokens with spaces between, as in `ordinary`."""
    ordinary: str = ""
    """Added tokens that are not special."""


STAND_INS = {
    "qwen": StandIn(
        "qwen2",
        151_669,
        "qwen3",
        {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
        "<|im_start|>",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    ),
    "o200k": StandIn(
        "o200k",
        200_019,
        "gptoss",
        {"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": "<|endoftext|>"},
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>",
    ),
    "gemma": StandIn(
        "gemma",
        262_144,
        "gemma4",
        {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"},
        "<|turn> <turn|> <|channel> <channel|> <|think|> <|tool> <tool|> <|tool_call> <tool_call|> "
        '<|tool_response> <tool_response|> <|"|> <|image|> <|audio|> <|video|>',
    ),
}

# Gemma encodes a text as one word, but SentencePiece learns merges within words, digits and runs of whitespace.
_SENTENCEPIECE_WORDS = r"▁?[\p{L}\p{M}]+|\p{N}|▁?[^▁\s\p{L}\p{M}\p{N}]+|▁+(?![^▁\s])|\n+|\t+"


def load(name: str) -> Any:
    return AutoTokenizer.from_pretrained(folder(name))


def folder(name: str) -> Path:
    """Trains the stand-in on first use."""
    saved, stand_in = corpus.FOLDER / f"vocabulary-{name}", STAND_INS[name]
    if not saved.exists():
        template = getattr(trl.chat_template_utils, f"{stand_in.template}_chat_template")
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=_trained(stand_in), chat_template=template, **stand_in.roles
        )
        if len(tokenizer) != stand_in.size:
            raise RuntimeError(f"The text has words for {len(tokenizer):,} tokens, and {name} needs {stand_in.size:,}.")
        corpus.FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=corpus.FOLDER) as scratch:
            tokenizer.save_pretrained(Path(scratch, name))
            Path(scratch, name).rename(saved)
    return saved


def _trained(stand_in: StandIn) -> Tokenizer:
    special, ordinary = [*stand_in.roles.values(), *stand_in.special.split()], stand_in.ordinary.split()
    if stand_in.family == "gemma":
        words = pre_tokenizers.Split(Regex(_SENTENCEPIECE_WORDS), "isolated")
        tokenizer = pipelines.sentencepiece("gemma", _training_text(), stand_in.size - len(ordinary), special, words)
        tokenizer.post_processor = processors.TemplateProcessing(
            "<bos> $A", special_tokens=[("<bos>", tokenizer.token_to_id("<bos>"))]
        )
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        # These families number their added tokens after the learned ones.
        tokenizer = pipelines.byte_level(stand_in.family, _training_text(), stand_in.size - len(special + ordinary), [])
        tokenizer.add_special_tokens(special)
        tokenizer.post_processor, tokenizer.decoder = processors.ByteLevel(trim_offsets=False), decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(content, normalized=False) for content in ordinary])
    return tokenizer


@functools.cache
def _training_text() -> list[str]:
    """Many languages, and only a sample of the workloads' text, so that its rare words still take several tokens."""
    return [
        *corpus.translations(),
        *islice(corpus.documentation(), 0, None, 4),
        *islice(corpus.source_code(), 0, None, 40),
    ]


if __name__ == "__main__":
    for name in STAND_INS:
        print(f"{name}: {len(load(name)):,} tokens in {folder(name)}", flush=True)
