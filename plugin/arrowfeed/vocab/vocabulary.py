"""Merges and the tokens they make. The first 256 are the bytes, and merges that spell the same bytes share one."""

from collections.abc import Iterable, Sequence
from itertools import chain, count

import numpy as np

from arrowfeed.core.ragged import Ragged

BYTES = 256

Merge = tuple[bytes, ...]


class Vocabulary:
    def __init__(self, merges: Iterable[Sequence[bytes]] = ()) -> None:
        self.tokens = [bytes([byte]) for byte in range(BYTES)]
        self.ids = {token: number for number, token in enumerate(self.tokens)}
        self.merges: list[Merge] = []
        self.results: list[int] = []  # the token that each merge makes
        for step, merge in enumerate(merges):
            if len(merge) < 2 or not all(isinstance(part, bytes) and part in self.ids for part in merge):
                raise ValueError(
                    f"Merge {step} is {merge!r}. A merge is two or more bytes objects, "
                    "each a single byte or the result of an earlier merge."
                )
            self.add([self.ids[part] for part in merge])

    def add(self, parts: Sequence[int]) -> int:
        """Record a merge and return the token it makes."""
        merge = tuple([self.tokens[part] for part in parts])
        token = b"".join(merge)
        result = self.ids.setdefault(token, len(self.tokens))
        if result == len(self.tokens):
            self.tokens.append(token)
        self.merges.append(merge)
        self.results.append(result)
        return result

    def merge_ids(self) -> Ragged:
        """The tokens that each merge joins."""
        ids = np.array([self.ids[part] for part in chain.from_iterable(self.merges)], np.int32)
        return Ragged.from_lengths(ids, np.array([len(merge) for merge in self.merges], np.int64))

    @property
    def longest_merge(self) -> int:
        return max(map(len, self.merges), default=2)


_spare = count(0x100)
CHARACTER_OF = "".join(
    chr(byte if chr(byte).isprintable() and not chr(byte).isspace() else next(_spare)) for byte in range(256)
)
"""The character for each byte in a byte-level vocabulary. Visible bytes stand for themselves."""


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(CHARACTER_OF)
