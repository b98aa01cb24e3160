"""The BOS and EOS tokens of plain text: exactly one of each, whoever adds them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged

DOUBLED_BOS, DOUBLED_EOS = "doubled BOS removed", "doubled EOS removed"


@dataclass(frozen=True, kw_only=True)
class TextEnds:
    eos: str
    added_bos_id: int | None
    """The BOS token's id, if the tokenizer adds it by itself."""
    added_eos_id: int | None
    """The EOS token's id, if the tokenizer adds it by itself."""

    @classmethod
    def of(cls, tokenizer: Any, add_special_tokens: bool = True) -> TextEnds:
        if tokenizer.eos_token is None:
            raise DataError("The tokenizer has no EOS token to end each text with. Set `eos_token` in the config.")
        ids = tokenizer("a", add_special_tokens=add_special_tokens)["input_ids"]
        return cls(
            eos=tokenizer.eos_token,
            added_bos_id=ids[0] if len(ids) > 1 and ids[0] == tokenizer.bos_token_id else None,
            added_eos_id=ids[-1] if len(ids) > 1 and ids[-1] == tokenizer.eos_token_id else None,
        )

    def with_one_bos(self, ids: Ragged, notes: Notes) -> Ragged:
        """It goes from the ids and not from the text, since SentencePiece adds a space to a text's first word."""
        if self.added_bos_id is None:
            return ids
        doubled = ids.lengths > 1
        doubled[doubled] = ids.values[ids.offsets[:-1][doubled] + 1] == self.added_bos_id
        notes.repaired(DOUBLED_BOS, doubled.sum())
        return ids.slice_rows(doubled.astype(np.int64), ids.lengths) if doubled.any() else ids

    def with_eos(self, texts: pa.LargeStringArray) -> pa.LargeStringArray:
        endings = pc.if_else(pc.ends_with(texts, self.eos), _text(""), _text(self.eos))
        return joined_texts(texts, endings)

    def with_one_eos(self, ids: Ragged, notes: Notes) -> Ragged:
        """The ids of texts that ended in EOS, without the second one that the tokenizer may have added."""
        if self.added_eos_id is None:
            return ids
        doubled = ids.lengths > 1
        doubled[doubled] = ids.values[ids.offsets[1:][doubled] - 2] == self.added_eos_id
        notes.repaired(DOUBLED_EOS, doubled.sum())
        return ids.slice_rows(0, ids.lengths - doubled)


def joined_texts(first: pa.LargeStringArray, second: pa.LargeStringArray) -> pa.LargeStringArray:
    return pc.binary_join_element_wise(first, second, _text(""))


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, pa.large_string())
