"""BERT's masking, for a whole batch at once and without a random generator.

Each token's draw is a hash of (seed, epoch, row, column), so a row's mask does not depend on the batch, worker or rank
that produces it. The cost is nine 32-bit passes over the batch; all further work touches only the chosen tokens.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from arrowfeed.core.names import IGNORED
from arrowfeed.tasks.mlm.vocabulary import EncoderVocabulary
from arrowfeed.training.mlm.words import read_word_edges

MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1
_GOLDEN_64, _GOLDEN_32 = np.uint64(0x9E3779B97F4A7C15), np.uint32(0x9E3779B9)


@dataclass(frozen=True, kw_only=True)
class MaskRate:
    """The share of eligible tokens chosen: `start`, or a straight line from it to `final` over so many `rows`."""

    start: float
    final: float | None = None
    rows: int | None = None

    def __post_init__(self) -> None:
        for name, rate in (("mlm_probability", self.start), ("final_mlm_probability", self.final)):
            if rate is not None and not 0 <= rate <= 1:
                raise ValueError(f"{name} is {rate}, but must be from 0 to 1.")
        if self.rows is not None and (self.rows < 1 or self.final is None):
            raise ValueError(f"schedule_rows is {self.rows}, but must be at least 1 and needs final_mlm_probability.")

    def after(self, rows_seen: np.ndarray) -> np.ndarray:
        if self.final is None:
            return np.full(len(rows_seen), self.start)
        if self.rows is None:
            raise ValueError("final_mlm_probability needs schedule_rows, the number of rows after which it is reached.")
        return np.interp(rows_seen, [0, self.rows], [self.start, self.final])


class RandomMasker:
    def __init__(self, tokenizer: Any, vocabulary: EncoderVocabulary, *, whole_words: bool) -> None:
        if vocabulary.mask_id is None:
            raise ValueError(
                "The tokenizer has no mask token. Add one (`tokenizer.add_special_tokens({'mask_token': '[MASK]'})`, "
                "or a SentencePiece piece named [MASK] or <mask>), or pass apply_mlm_mask=False for causal training."
            )
        self.mask_id = vocabulary.mask_id
        self.special = vocabulary.special
        self.ordinary_ids = np.flatnonzero(~vocabulary.special)
        self.word_edges = read_word_edges(tokenizer, vocabulary.special) if whole_words else None

    def apply(self, ids: np.ndarray, lengths: np.ndarray, keys: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """Mask the padded int64 batch `ids` in place and return its labels. The others have one entry per row."""
        width, flat = ids.shape[1], ids.reshape(-1)
        # The tokens of a word share the draw of its first, so words are chosen whole and the token rate is unchanged.
        columns = self.word_edges.word_starts(ids) if self.word_edges else np.arange(width, dtype=np.uint32)
        chosen = np.flatnonzero(_draws(keys, columns) < (rates * 2**31).astype(np.uint32)[:, None])
        rows, columns = np.divmod(chosen, width)
        eligible = (columns < lengths[rows]) & ~self.special[flat[chosen]]
        chosen, rows, columns = chosen[eligible], rows[eligible], columns[eligible]

        labels = np.full_like(flat, IGNORED)
        labels[chosen] = flat[chosen]
        fate = scramble(keys[rows] + columns.astype(np.uint64))
        share = (fate >> 32) / 2**32
        flat[chosen[share < MASKED_SHARE]] = self.mask_id
        swapped = share >= 1 - RANDOM_SHARE
        flat[chosen[swapped]] = self.ordinary_ids[(fate[swapped] & 0xFFFFFFFF) * len(self.ordinary_ids) >> 32]
        return labels.reshape(ids.shape)


def row_keys(rows: np.ndarray, *context: int) -> np.ndarray:
    """A 64-bit key for each row under a context such as (seed, epoch)."""
    salt = np.zeros(1, np.uint64)
    for number in context:
        salt = scramble(salt + np.uint64(number % 2**64))
    return scramble(scramble(rows.astype(np.uint64)) ^ salt)


def row_seeds(ids: np.ndarray) -> np.ndarray:
    """A number for each row of a padded batch, made from its tokens. It stands in where rows have no index."""
    return (ids.view(np.uint64) * scramble(np.arange(ids.shape[1], dtype=np.uint64))).sum(axis=1)


def scramble(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 generator's output at these counters."""
    values = (values + np.uint64(1)) * _GOLDEN_64
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def _draws(keys: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """31 uniform bits per token. Both halves of the key enter, so no row's draws are another's, shifted."""
    draws = keys.astype(np.uint32)[:, None] + columns * _GOLDEN_32
    draws ^= draws >> 16
    draws *= np.uint32(0x85EBCA6B)
    draws ^= (keys >> 32).astype(np.uint32)[:, None]
    draws ^= draws >> 13
    draws *= np.uint32(0xC2B2AE35)
    draws >>= 1
    return draws
