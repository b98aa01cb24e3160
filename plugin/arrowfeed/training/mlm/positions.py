"""The key under which a position in an MLM stream is saved, which says what it is a position in."""

from collections.abc import Iterator, Sequence
from typing import Any

import orjson
import tokenizers
from packaging.version import Version
from xxhash import xxh3_128

from arrowfeed.engine.keys import key_of
from arrowfeed.hosts.prepared_tokens import digest_of, tokens_of
from arrowfeed.tokens.reference import identity_of_original
from arrowfeed.tokens.snapshot import Snapshot, UnsupportedTokenizer

POSITION_VERSION = 2
_OLDEST_MINOR, _MOST_PATCHES = 22, 16


def position_key(tokenizer: Any, layout: dict[str, Any], reading: Sequence[Any]) -> str:
    """Only the vocabulary stands for the tokenizer, since a position also holds a hash of the ids that it lies in."""
    return key_of([POSITION_VERSION, digest_of(tokens_of(tokenizer)), layout], *reading)


def keys_of_version_1(tokenizer: Any, layout: dict[str, Any], reading: Sequence[Any]) -> Iterator[str]:
    """Those held the whole tokenizer, and the release of tokenizers, which the state does not name. Each is tried."""
    try:
        snapshot = Snapshot.of(tokenizer)
    except UnsupportedTokenizer:
        yield key_of([1, identity_of_original(tokenizer), layout], *reading)
        return
    for release in _releases_of_tokenizers():
        identity = xxh3_128(orjson.dumps([release, snapshot.pipeline, snapshot.split_special_tokens]))
        identity.update(snapshot.model_json)
        yield key_of([1, identity.hexdigest(), layout], *reading)


def _releases_of_tokenizers() -> Iterator[str]:
    yield tokenizers.__version__
    now = Version(tokenizers.__version__)
    newest_minor = now.minor + 2 if now.major == 0 else 40  # A run may also have moved to an earlier release.
    for minor in range(newest_minor, _OLDEST_MINOR - 1, -1):
        for patch in range(_MOST_PATCHES):
            yield f"0.{minor}.{patch}"
