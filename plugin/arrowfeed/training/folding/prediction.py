"""What folding will save, worked out before there is a model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from arrowfeed.rows.folding import plan_fold

MOST_SHARE = 0.9
"""A batch that would keep more than this share of its tokens runs as it is."""

_PREDICTED_BATCHES = 100
# For each forward pass, the columns whose sequences it holds. Each follows the row's `prompt_ids`, if it has them.
_PASSES = {
    "sft": [["input_ids"]],
    "dpo": [["chosen_ids", "rejected_ids"]],
    "kto": [["completion_ids"], ["KL_completion_ids"]],
    "reward": [["chosen_ids", "rejected_ids"]],
}


def predicted_share(dataset: Any, kind: str, args: Any) -> float:
    """Of the tokens of padded batches, those that would be computed."""
    if "seq_lengths" in dataset.column_names:  # Packed rows are not folded.
        return 1.0
    size = args.per_device_train_batch_size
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
    """The ids and the attention mask of each pass over a batch, as TRL's collator lays them out. Padding is 0."""
    has_prompt, cut = kind in ("dpo", "kto"), slice(None)
    if has_prompt and args.max_length is not None:  # The other kinds are cut when they are prepared.
        keeps_end = getattr(args, "truncation_mode", None) == "keep_end"
        cut = slice(-args.max_length, None) if keeps_end else slice(args.max_length)
    multiple = args.pad_to_multiple_of or 1
    for columns in (columns for columns in _PASSES[kind] if columns[0] in rows[0]):
        whole = (row["prompt_ids"] + row[name] if has_prompt else row[name] for name in columns for row in rows)
        sequences = [sequence[cut] for sequence in whole]
        lengths = np.array([len(sequence) for sequence in sequences])
        mask = np.arange(-(-lengths.max() // multiple) * multiple) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(sequences)
        yield ids, mask
