"""Finds the code points on which gigatoken and tokenizers disagree. Run it after upgrading either.

Every code point is placed beside letters, digits, spaces and marks, and encoded by both under each pre-tokenizer that
gigatoken knows. The probe vocabulary merges every pair of bytes, so a word boundary in another place changes the ids.
`make test-vocabularies` puts the same texts through the whole encoder, with vocabularies of real size.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from itertools import groupby

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from arrowfeed.core.parallel import map_in_threads
from arrowfeed.core.ragged import common_lengths
from arrowfeed.tokens.guards import BYTE_ALPHABET, UNSAFE_FILE
from arrowfeed.tokens.native import Native
from arrowfeed.tokens.reference import Copy
from arrowfeed.tokens.snapshot import Snapshot

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"

# The regexes that each family of byte-level tokenizers splits by. GPT-2's is built into the ByteLevel step.
FAMILIES: dict[str, list[str]] = {
    "gpt2": [],
    "llama3": ["|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])],
    "qwen2": ["|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES])],
    "qwen35": ["|".join([_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])],
    "o200k": [
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
        + "|".join([r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*", _SPACES])
    ],
    "deepseek": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
        "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}

BESIDE_EACH_CLASS = "a{0}a A{0}A1{0}1!{0}! {0} a'{0}a"
# Between marks of the highest and the lowest combining class, a mark of any class is moved.
BESIDE_MARKS = "a{0} a\u0345{0} a{0}\u0334 {0}{0} "
_COMMON_ACCENTS = range(0x300, 0x370)
_BLOCK = 4096


def pre_tokenizer(regexes: Sequence[str]) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(regex), "isolated") for regex in regexes]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    return pre_tokenizers.Sequence([*splits, byte_level]) if splits else byte_level


def all_code_points() -> list[int]:
    """Without the surrogates, which UTF-8 cannot hold."""
    return [*range(0xD800), *range(0xE000, 0x110000)]


def unsafe_in_regex(code_points: Sequence[int], families: Iterable[str] = FAMILIES) -> set[int]:
    texts = [BESIDE_EACH_CLASS.format(chr(point)) for point in code_points]
    return {code_points[row] for family in families for row in _differing(_probe(FAMILIES[family]), texts)}


def unsafe_in_nfc(code_points: Sequence[int]) -> set[int]:
    probe = _probe([], merges=False)
    probe.normalizer = normalizers.NFC()
    characters = list(map(chr, code_points))
    moved = _differing(probe, [BESIDE_MARKS.format(character) for character in characters])
    # Arrow knows newer decompositions than Python does.
    parts = pc.utf8_normalize(characters, "NFD").to_pylist()
    composed = "".join(characters[row] + parts[row] for row in _differing(probe, parts))
    # A common accent is harmless without the new letter that it composes with.
    return {code_points[row] for row in moved} | set(map(ord, composed)).difference(_COMMON_ACCENTS)


def _probe(regexes: Sequence[str], *, merges: bool = True) -> Tokenizer:
    alphabet = sorted(BYTE_ALPHABET)
    # Pairs with an ASCII side come first, so that nothing else takes the bytes at the edges of a probed character.
    pairs = [(left, right) for left in alphabet for right in alphabet] if merges else []
    pairs.sort(key=lambda pair: _is_ascii(pair[0]) == _is_ascii(pair[1]))
    tokens = [*alphabet, *map("".join, pairs)]
    probe = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, pairs))
    probe.pre_tokenizer = pre_tokenizer(regexes)
    return probe


def _is_ascii(spelling: str) -> bool:
    return spelling.isascii() or spelling == "Ġ"


def _differing(probe: Tokenizer, texts: list[str]) -> Iterator[int]:
    snapshot, strings = Snapshot.of(probe), pa.array(texts, pa.large_string())
    native, reference = Native(snapshot.to_json(), byte_level=True), Copy(snapshot)

    def differing(start: int) -> list[int]:
        block = strings[start : start + _BLOCK]
        ours, theirs = native.encode(block), reference.encode(block)
        equal = common_lengths(ours, theirs) == np.maximum(ours.lengths, theirs.lengths)
        return (start + np.flatnonzero(~equal)).tolist()

    for rows in map_in_threads(differing, range(0, len(texts), _BLOCK)):
        yield from rows


def as_ranges(code_points: Iterable[int]) -> list[list[int]]:
    runs = (list(run) for _, run in groupby(enumerate(sorted(code_points)), lambda pair: pair[1] - pair[0]))
    return [[run[0][1], run[-1][1]] for run in runs]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m arrowfeed.tokens.sweep", description=__doc__)
    parser.add_argument("--write", action="store_true", help=f"replace the packaged {UNSAFE_FILE.name}")
    write = parser.parse_args(argv).write
    code_points = all_code_points()
    found = {"regex": unsafe_in_regex(code_points), "nfc": unsafe_in_nfc(code_points)}
    if write:
        versions = {name: version(name) for name in ("gigatoken", "tokenizers")}
        ranges = {kind: as_ranges(points) for kind, points in found.items()}
        UNSAFE_FILE.write_bytes(orjson.dumps({"format": 1, **versions, **ranges}) + b"\n")
    listed, complete = orjson.loads(UNSAFE_FILE.read_bytes()), True
    for kind, points in found.items():
        missing = points.difference(*(range(first, last + 1) for first, last in listed[kind]))
        print(f"{kind}: {len(points)} code points differ, {len(missing)} of them not listed", *as_ranges(missing))
        complete = complete and not missing
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
