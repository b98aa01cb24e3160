"""Cuts texts into words, and words into units. Whatever the rule, the pieces join up to what was cut."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from arrowfeed.vocab.o200k import O200K, split_o200k

SplitText = Callable[[str], Iterable[str]]

UNITS: dict[str, SplitText] = {"graphemes": regex.compile(r"\X").findall, "characters": list, "bytes": list}


@dataclass(frozen=True)
class Splitting:
    """`pre_tokenizer` is a pattern or a function, and `unit` a name in `UNITS` or a function."""

    pre_tokenizer: str | SplitText = O200K
    unit: str | SplitText = "graphemes"

    def __post_init__(self) -> None:
        if not callable(self.unit) and self.unit not in UNITS:
            raise ValueError(f"unit must be one of {', '.join(UNITS)} or a function, not {self.unit!r}.")
        if not callable(self.pre_tokenizer):
            try:
                regex.compile(self.pre_tokenizer)
            except (regex.error, TypeError) as error:
                raise ValueError(
                    f"pre_tokenizer must be a regular expression or a function, not {self.pre_tokenizer!r}: {error}."
                ) from None

    def words(self, texts: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
        """All the words, and how many each text has."""
        rule = self.pre_tokenizer
        if rule == O200K:
            return split_o200k(texts)
        if callable(rule):
            return _split_each(texts, _checked(rule, "pre_tokenizer"))
        pattern = regex.compile(rule)
        return _split_each(texts, lambda text: list(_matches_and_gaps(pattern, text)))

    def has_long_units(self, words: pa.LargeStringArray) -> np.ndarray:
        """False for each word whose units are certainly its single bytes, so that it need not be cut."""
        if callable(self.unit) or self.unit == "bytes":
            return np.full(len(words), callable(self.unit))
        # Within ASCII, CR LF is the only grapheme cluster of more than one character.
        plain = pc.and_not(pc.string_is_ascii(words), pc.match_substring(words, "\r\n"))
        return ~plain.to_numpy(zero_copy_only=False)

    def units(self, words: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
        """All the units of words that have long ones, and how many each word has."""
        return _split_each(words, _checked(self.unit, "unit") if callable(self.unit) else UNITS[self.unit])


def _split_each(texts: pa.LargeStringArray, split: SplitText) -> tuple[pa.LargeStringArray, np.ndarray]:
    lists = pa.array(map(split, texts.to_pylist()), pa.large_list(pa.large_string()), size=len(texts))
    return lists.values, np.diff(lists.offsets.to_numpy())


def _matches_and_gaps(pattern: regex.Pattern[str], text: str) -> Iterator[str]:
    done = 0
    for bound in chain(chain.from_iterable(match.span() for match in pattern.finditer(text)), [len(text)]):
        if bound > done:
            yield text[done:bound]
            done = bound


def _checked(split: SplitText, name: str) -> SplitText:
    def checked(text: str) -> list[str]:
        pieces = [piece for piece in split(text) if piece]
        if not all(isinstance(piece, str) for piece in pieces) or "".join(pieces) != text:
            raise ValueError(
                f"The {name} function cut {text[:60]!r} into {str(pieces)[:120]}. "
                "It must return strings that join up to the text, spaces included, or decoding could not restore it."
            )
        return pieces

    return checked
