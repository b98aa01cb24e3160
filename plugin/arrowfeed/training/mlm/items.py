"""Stored rows to padded, masked tensors. A batch is made in one piece, and its items are views of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from arrowfeed.core.names import IGNORED
from arrowfeed.tasks.mlm.rows import RowFormat, UnmaskedRows
from arrowfeed.tasks.mlm.vocabulary import EncoderVocabulary
from arrowfeed.training.mlm.masking import RandomMasker

Item = dict[str, torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class ItemMaker:
    length: int
    pad_id: int
    masker: RandomMasker | None

    @classmethod
    def of(
        cls, tokenizer: Any, vocabulary: EncoderVocabulary, layout: RowFormat, masking: bool, whole_words: bool
    ) -> "ItemMaker":
        masker = RandomMasker(tokenizer, vocabulary, whole_words=whole_words) if masking else None
        return cls(length=layout.length, pad_id=vocabulary.pad_id, masker=masker)

    def items(
        self, picks: Sequence[tuple[UnmaskedRows, int]], keys_of: Callable[[np.ndarray], np.ndarray], rates: np.ndarray
    ) -> list[Item]:
        """An item for each (rows, index) pick. `keys_of` gives each row's mask key from the padded batch."""
        ids = np.full((len(picks), self.length), self.pad_id, np.int64)
        attention, lengths = np.zeros(ids.shape, np.int64), np.empty(len(picks), np.int64)
        for place, (rows, index) in enumerate(picks):
            row = rows.ids[index]
            lengths[place] = length = len(row)
            ids[place, :length], attention[place, :length] = row, 1
        if self.masker is None:
            labels = np.where(attention, ids, IGNORED)
        else:
            labels = self.masker.apply(ids, lengths, keys_of(ids), rates)
        columns = {"input_ids": ids, "attention_mask": attention, "labels": labels}
        if picks and picks[0][0].document_lengths is not None:
            columns["document_ids"] = _document_ids(picks, attention)
        views = [map(torch.from_numpy, column) for column in columns.values()]
        return [dict(zip(columns, row, strict=True)) for row in zip(*views, strict=True)]


def _document_ids(picks: Sequence[tuple[UnmaskedRows, int]], attention: np.ndarray) -> np.ndarray:
    """1 for the tokens of a row's first document, 2 for its second and so on, and 0 for padding."""
    starts = np.zeros_like(attention)
    for place, (rows, index) in enumerate(picks):
        assert rows.document_lengths is not None
        lengths = rows.document_lengths[index]
        starts[place, lengths.cumsum() - lengths] = 1
    return starts.cumsum(axis=1) * attention


# Tensor cores want widths that are a multiple of this.
WIDTH_STEP = 8


def collate_trimmed(items: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Stack items of one length, and leave out the last columns where every row has padding."""
    batch = {name: torch.stack([torch.as_tensor(item[name]) for item in items]) for name in items[0]}
    if "attention_mask" not in batch:
        return batch
    shape = batch["attention_mask"].shape
    used = max(batch["attention_mask"].any(dim=0).nonzero().flatten().tolist(), default=0) + 1
    width = -(-used // WIDTH_STEP) * WIDTH_STEP
    return {name: value[:, :width].contiguous() if value.shape == shape else value for name, value in batch.items()}
