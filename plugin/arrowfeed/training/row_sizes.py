"""How many tokens each prepared row computes, read from a dataset's columns without collating it."""

from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.names import TREE_IDS
from arrowfeed.core.ragged import Ragged, common_lengths
from arrowfeed.core.tables import lengths_of
from arrowfeed.engine.stored import StoredDataset
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.rows.passes import PassLayout

_SIDES = ("input_ids", TREE_IDS, "chosen_ids", "rejected_ids", "completion_ids")
_BYTES_AT_ONCE = 2**24


def token_columns(dataset: Dataset) -> list[str]:
    sides = [name for name in _SIDES if name in dataset.column_names]
    return sides + ["prompt_ids"] * (bool(sides) and "prompt_ids" in dataset.column_names)


def can_measure(dataset: Any) -> bool:
    """Return whether all rows can be measured ahead. Those of a stream or in a bucket would have to be fetched."""
    is_here = isinstance(dataset, Dataset) and not isinstance(dataset, StoredDataset)
    return is_here and len(dataset) > 0 and bool(token_columns(dataset))


def tokens_of_rows(dataset: Dataset, layout: PassLayout, args: Any) -> np.ndarray:
    """Return the size of each row as TRL collates it alone, without the rounding of `pad_to_multiple_of`."""
    rows = DatasetRows(dataset, token_columns(dataset))
    return np.concatenate([_tokens(rows.read(*bounds), layout, args) for bounds in rows.cut(_BYTES_AT_ONCE, 1)])


def _tokens(table: pa.Table, layout: PassLayout, args: Any) -> np.ndarray:
    lengths = {name: lengths_of(table[name]).astype(np.int64) for name in table.column_names}
    prompt = lengths.pop("prompt_ids", 0)
    whole = prompt + np.stack(list(lengths.values()))
    # Only the collators that join a prompt and an answer cut what they have joined.
    sides = whole.clip(max=args.max_length) if args.max_length and "prompt_ids" in table.column_names else whole
    if layout is PassLayout.PADDED:
        return len(sides) * sides.max(axis=0)
    if layout is not PassLayout.SHARED or "rejected_ids" not in lengths:
        return sides.sum(axis=0)
    shared = prompt + common_lengths(*(Ragged.from_arrow(table[name]) for name in ("chosen_ids", "rejected_ids")))
    if getattr(args, "truncation_mode", None) == "keep_end":  # Sides that lose different starts share nothing.
        cut = whole - sides
        shared = np.where(cut[0] == cut[1], shared - cut[0], 0)
    return sides.sum(axis=0) - shared.clip(0, sides.min(axis=0))
