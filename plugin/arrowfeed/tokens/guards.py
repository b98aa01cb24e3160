"""Which tokenizers gigatoken gets exactly right.

gigatoken refuses much by itself. These guards cover what it loads and then gets wrong without a word. Duplicate merges
need none, since tokenizers has already resolved them when a snapshot is taken.
"""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
from tokenizers.pre_tokenizers import ByteLevel

from arrowfeed.core.ragged import Ragged
from arrowfeed.tokens.buffers import NO_ROWS, any_of, row_maxima, rows_matching
from arrowfeed.tokens.snapshot import Json, Snapshot

METASPACE = "▁"
BYTE_ALPHABET = frozenset(ByteLevel.alphabet())
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]

PREPEND = {"type": "Prepend", "prepend": METASPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}


def objections(snapshot: Snapshot, vocabulary: dict[str, int]) -> Iterator[str]:
    """Reasons to keep this BPE tokenizer away from gigatoken."""
    model = snapshot.model
    if model["dropout"]:
        yield "BPE dropout"
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        yield "BPE with a subword prefix or suffix"
    yield from _added_tokens(snapshot)
    yield from (_byte_fallback if model["byte_fallback"] else _byte_level)(snapshot, vocabulary)


def can_hide(first: Iterable[str], second: Iterable[str]) -> bool:
    """Whether one of `second` can start inside one of `first`, so that matching the first consumes it."""
    whole = set(second)
    beginnings = {token[:size] for token in whole for size in range(1, len(token))}
    sizes, initials = {len(token) for token in whole}, {token[0] for token in whole}
    tails = (token[start:] for token in first for start, character in enumerate(token) if character in initials)
    return any(tail in beginnings or any(tail[:size] in whole for size in sizes) for tail in tails)


def _contents(tokens: list[Json], **flags: bool) -> list[str]:
    return [token["content"] for token in tokens if flags.items() <= token.items()]


def _added_tokens(snapshot: Snapshot) -> Iterator[str]:
    added, everything = snapshot.added, snapshot.pipeline["added_tokens"]
    if _contents(added, single_word=True):
        yield "an added token is single_word"
    if _contents(added, rstrip=True) and any(content[:1].isspace() for content in _contents(added)):
        yield "an added token strips the whitespace that another starts with"
    # The reference still matches the special tokens that it splits, and skips what they cover.
    if snapshot.split_special_tokens and can_hide(_contents(everything, special=True), _contents(added)):
        yield "a split special token overlaps an added token"


def _byte_fallback(snapshot: Snapshot, vocabulary: dict[str, int]) -> Iterator[str]:
    if snapshot.model["ignore_merges"]:
        yield "byte_fallback with ignore_merges"
    # An ASCII character with a token of its own never falls back. Gemma leaves out the tab's byte token.
    missing = [chr(byte) for byte, token in enumerate(BYTE_TOKENS) if token not in vocabulary]
    if not all(character.isascii() and character in vocabulary for character in missing):
        yield "byte_fallback with a byte token missing"
    normalizers = snapshot.steps("normalizer")
    metaspace = any(step["type"] == "Metaspace" for step in snapshot.steps("pre_tokenizer"))
    if normalizers not in ([[]] if metaspace else [[_REPLACE], [PREPEND, _REPLACE]]):
        yield "an unusual normalizer"


def _byte_level(snapshot: Snapshot, vocabulary: dict[str, int]) -> Iterator[str]:
    steps, added = snapshot.steps("pre_tokenizer"), snapshot.added
    if not _is_plain_byte_level(steps):
        yield "an unusual pre-tokenizer"
    if any("{1,3}+" in step.get("pattern", {}).get("Regex", "") for step in steps):
        yield "a possessive count in the pre-tokenizer's regex"
    normalizers = {step["type"] for step in snapshot.steps("normalizer")}
    if normalizers - {"NFC"}:
        yield "an unusual normalizer"
    # The reference looks for normalized tokens only between the others. gigatoken looks for all at once.
    normalized = _contents(added, normalized=True)
    if can_hide(normalized, _contents(added, normalized=False)):
        yield "a normalized added token overlaps one that is not"
    if normalizers and not all(unicodedata.is_normalized("NFC", content) for content in normalized):
        yield "a normalized added token is not NFC"
    if steps[-1].get("add_prefix_space") and any(content.startswith(" ") for content in _contents(added)):
        yield "a prefix space can complete an added token"
    # The reference can never reach such an entry. gigatoken reads it as plain text, and can.
    reachable = filterfalse(set(_contents(snapshot.pipeline["added_tokens"])).__contains__, vocabulary)
    if re.search(f"[^{re.escape(''.join(BYTE_ALPHABET))}]", "".join(reachable)):
        yield "a vocabulary entry is not byte-level"


def _is_plain_byte_level(steps: list[Json]) -> bool:
    if not steps or steps[-1]["type"] != "ByteLevel":
        return False
    *splits, last = steps
    if not splits:
        return last["use_regex"]
    if last["use_regex"] or last["add_prefix_space"]:
        return False
    if not all(step["type"] == "Split" and "Regex" in step["pattern"] for step in splits):
        return False
    behaviours = [(step["behavior"], step["invert"]) for step in splits]
    return set(behaviours) == {("Isolated", False)} or behaviours == [("Removed", True)]


UNSAFE_FILE = Path(__file__).with_name("unsafe_code_points.json")

# No character below U+0300, whose first byte this is, is changed by NFC or combines with the one before it.
_FIRST_COMBINING_BYTE = 0xCC


def rows_with_unsafe_characters(texts: pa.LargeStringArray, *, nfc: bool) -> np.ndarray:
    pattern, lowest_byte = _unsafe(nfc)
    return rows_matching(texts, pattern, _rows_reaching(texts, lowest_byte))


def rows_not_nfc(texts: pa.LargeStringArray) -> np.ndarray:
    rows = _rows_reaching(texts, _FIRST_COMBINING_BYTE)
    if len(rows) == 0:
        return NO_ROWS
    return rows[[not unicodedata.is_normalized("NFC", text) for text in texts.take(rows).to_pylist()]]


def _rows_reaching(texts: pa.LargeStringArray, byte: int) -> np.ndarray:
    """A filter many times faster than the checks that follow it."""
    return np.flatnonzero(row_maxima(Ragged.from_strings(texts)) >= byte)


@functools.cache
def _unsafe(nfc: bool) -> tuple[str, int]:
    """A pattern for the unsafe characters, and the lowest byte that any of them starts with."""
    found = orjson.loads(UNSAFE_FILE.read_bytes())
    ranges = found["regex"] + (found["nfc"] if nfc else [])
    return any_of(ranges), chr(min(ranges)[0]).encode()[0]
