"""Special tokens. Text is cut where it spells one, in training as in encoding, so no merge can ever make one."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from arrowfeed.vocab.vocabulary import CHARACTER_OF

ROLES = ("pad_token", "bos_token", "eos_token", "mask_token", "cls_token", "sep_token", "unk_token")
DEFAULT_NAMED = {"pad_token": "<|pad|>", "bos_token": "<|bos|>", "eos_token": "<|eos|>", "mask_token": "<|mask|>"}
NO_TOKEN = -1


@dataclass(frozen=True)
class Specials:
    named: Mapping[str, str] = field(default_factory=DEFAULT_NAMED.copy)  # by role
    extra: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.named, Mapping) or not set(self.named) <= set(ROLES):
            raise ValueError(f"named_tokens must map some of {', '.join(ROLES)} to tokens, but is {self.named!r}.")
        if isinstance(self.extra, str) or not isinstance(self.extra, Sequence):
            raise ValueError(
                f"special_tokens must be a list of strings, not {self.extra!r}. Tokens with a role go in named_tokens."
            )
        for token in [*self.named.values(), *self.extra]:
            if not isinstance(token, str) or len(token.encode()) < 2:
                raise ValueError(f"A special token must be a string of two or more bytes, not {token!r}.")
            if not token.isascii() and set(token) <= set(CHARACTER_OF):
                raise ValueError(
                    f"tokenizer.json would read the special token {token!r} as other bytes. Spell it in ASCII."
                )

    @property
    def tokens(self) -> list[str]:
        """In the order of their ids."""
        return list(dict.fromkeys([*self.named.values(), *self.extra]))

    def check_not_among(self, learned: Container[bytes]) -> None:
        for token in self.tokens:
            if token.encode() in learned:
                raise ValueError(f"The existing merges already make {token!r}, so it cannot become a special token.")

    def cut(self, texts: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
        """The stretches between special tokens, and the id of the token after each, or `NO_TOKEN` where a text ends."""
        ids = {token: number for number, token in enumerate(self.tokens)}
        longest_first = sorted(ids, key=len, reverse=True)
        # Arrow's patterns and Python's escape differently, but both read a backslash before ASCII punctuation.
        pattern = "|".join(regex.sub(r"[!-/:-@\[-^`{-~]", r"\\\g<0>", token) for token in longest_first)
        if not ids or not pc.any(pc.match_substring_regex(texts, pattern)).as_py():
            return texts, np.full(len(texts), NO_TOKEN)
        split = regex.compile(f"({pattern})").split
        stretches, following = [], []
        for pieces in map(split, texts.to_pylist()):
            stretches += pieces[::2]
            following += [*map(ids.__getitem__, pieces[1::2]), NO_TOKEN]
        return pa.array(stretches, pa.large_string()), np.array(following)
