"""What folding will save, worked out before there is a model."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from arrowfeed.rows.folding import plan_fold

MOST_SHARE = 0.9
"""A batch that would keep more than this share of its tokens runs as it is."""

_PREDICTED_BATCHES = 100
# Each forward pass holds the sequences of these columns.
_PASSES = {
    "sft": [["input_ids"]],
    "dpo": [["chosen_ids", "rejected_ids"]],
    "kto": [["completion_ids"], ["KL_completion_ids"]],
    "reward": [["chosen_ids", "rejected_ids"]],
}


def predicted_share(dataset: Any, kind: str, args: Any) -> float:
    """Return the share of the padded batches' tokens that would be computed, from a sample of batches."""
    if "seq_lengths" in dataset.column_names:  # Packed rows are not folded.
        return 1.0
    size = args.per_device_train_batch_size
    # KTO's trainer takes the rows in their order.
    order = np.arange(len(dataset)) if kind == "kto" else np.random.default_rng(0).permutation(len(dataset))
    starts = np.random.default_rng(0).permutation(np.arange(0, len(dataset), size))[:_PREDICTED_BATCHES]
    computed = padded = 0
    for start in starts:
        rows = dataset.select(order[start : start + size], keep_in_memory=True).to_list()
        for ids, mask in padded_passes(rows, kind, args):
            fold = plan_fold(ids, mask)
            computed += len(fold.sources) if fold and fold.share <= MOST_SHARE else ids.size
            padded += ids.size
    return computed / padded


def padded_passes(rows: list[dict[str, Any]], kind: str, args: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the ids and the attention mask of each pass over a batch, as TRL's collator lays them out."""
    multiple = args.pad_to_multiple_of or 1
    for columns in _PASSES[kind]:
        if columns[0] not in rows[0]:  # KTO may have no KL term.
            continue
        sequences = [_sequence(row, column, kind, args) for column in columns for row in rows]
        lengths = np.array([len(sequence) for sequence in sequences])
        width = math.ceil(lengths.max() / multiple) * multiple
        mask = np.arange(width) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(sequences)
        yield ids, mask


def _sequence(row: dict[str, Any], column: str, kind: str, args: Any) -> list[int]:
    if kind not in ("dpo", "kto"):  # The other kinds are joined and cut when they are prepared.
        return row[column]
    whole = row["prompt_ids"] + row[column]
    if args.max_length is not None and getattr(args, "truncation_mode", None) == "keep_end":
        return whole[-args.max_length :]
    return whole[: args.max_length]
