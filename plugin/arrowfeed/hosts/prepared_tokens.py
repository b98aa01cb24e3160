"""What a prepared folder records of its tokenizer, and the check that another tokenizer reads its ids alike."""

import json
from typing import Any

from xxhash import xxh3_128_hexdigest

from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.core.errors import DataError
from arrowfeed.engine.entry import read_tables
from arrowfeed.engine.folders import highest_id
from arrowfeed.io.files import is_url
from arrowfeed.io.listing import find_files
from arrowfeed.io.prepared import PreparedSplit
from arrowfeed.tasks.mlm.vocabulary import is_sentencepiece

_SAMPLED_TOKENS, _LAST_TOKENS = 17, 32
_FIX = "Use that tokenizer, or prepare the source data again."


def tokens_of(tokenizer: Any) -> list[str | None]:
    """Return the token of each id, or None for an id that has none."""
    if is_sentencepiece(tokenizer):
        return tokenizer.id_to_piece(list(range(tokenizer.get_piece_size())))
    vocabulary = tokenizer.get_vocab()
    tokens: list[str | None] = [None] * (max(vocabulary.values()) + 1)
    for token, number in sorted(vocabulary.items()):  # Sorted, since two tokens can share an id.
        tokens[number] = token
    return tokens


def digest_of(value: Any) -> str:
    """It is stored, so it must not change with any release."""
    return xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """The digest decides. The few tokens beside it let an error say what differs, and earlier releases check them."""
    tokens = tokens_of(tokenizer)
    spread = range(0, len(tokens), max(1, len(tokens) // _SAMPLED_TOKENS))
    last = range(len(tokens))[-_LAST_TOKENS:]
    return {
        "tokenizer": getattr(tokenizer, "name_or_path", None),
        "tokens": {str(number): tokens[number] for number in (*spread, *last)},
        "vocabulary": {"size": len(tokens), "digest": digest_of(tokens)},
    }


def check_tokenizer(split: PreparedSplit, tokenizer: Any) -> None:
    """Release 0.2.0 recorded only a few tokens, and 0.1.0 none."""
    tokens = tokens_of(tokenizer)
    if difference := _difference(split.record, tokens, getattr(tokenizer, "pad_token", None)):
        name = split.record.get("tokenizer")
        origin = f"the tokenizer {name!r}" if name else "another tokenizer"
        raise DataError(f"{split.folder} holds the ids of {origin}, which differs from this one: {difference}. {_FIX}")
    check_highest_id(split, len(tokens), f"this tokenizer has only {len(tokens):,} tokens. {_FIX}")


def _difference(record: dict[str, Any], tokens: list[str | None], pad_token: str | None) -> str | None:
    for number, token in record.get("tokens", {}).items():
        if int(number) >= len(tokens):
            return f"id {number} was {token!r}, and is now past the vocabulary"
        if tokens[int(number)] != token:
            return f"id {number} was {token!r}, and is now {tokens[int(number)]!r}"
    if "vocabulary" not in record:
        return None
    size = record["vocabulary"]["size"]
    if digest_of(tokens[:size]) != record["vocabulary"]["digest"]:
        return "some ids stand for other tokens"
    # The rows would spell an added token in pieces. No text holds one that was added for padding.
    added = [token for token in tokens[size:] if token != pad_token]
    return f"the token {added[0]!r} has been added since" if added else None


def check_highest_id(split: PreparedSplit, size: int, problem: str) -> None:
    highest = split.record.get("highest_id")
    if highest is None:
        highest = _highest_in_first_shard(split)
    if highest >= size:
        raise DataError(f"{split.folder} holds the id {highest}, but {problem}")


def _highest_in_first_shard(split: PreparedSplit) -> int:
    """For a folder of an earlier release, which may be too large to read whole before each run."""
    if is_url(split.folder):
        return -1
    first = find_files(split.folder / split.name)[0]
    return max(map(highest_id, read_tables(first)), default=-1)


def describe_template(processing_class: Any) -> str | None:
    template = getattr(processing_class, "chat_template", None)
    return digest_of(template) if template else None


def check_template(split: PreparedSplit, processing_class: Any) -> None:
    """Text can be prepared with a model's tokenizer and trained with its processor, and each has a template."""
    tokenizer, record = tokenizer_of(processing_class), split.record
    if record.get("template") not in (None, describe_template(processing_class), describe_template(tokenizer)):
        source = record.get("chat_template_path")
        fix = f"Set chat_template_path={source!r}" if source else "Use that template, and check `chat_template_path`"
        raise DataError(
            f"{split.folder} was prepared with another chat template than this tokenizer has, so the model would "
            f"learn one format and be saved with another. {fix}, or prepare the source data again."
        )
    if record.get("eos_token") not in (None, getattr(tokenizer, "eos_token", None)):
        raise DataError(
            f"{split.folder} was prepared with eos_token={record['eos_token']!r}, but this tokenizer has "
            f"{tokenizer.eos_token!r}. Set `eos_token`, or prepare the source data again."
        )
