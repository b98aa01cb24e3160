"""Batches of tree rows. The rows are joined into one, with no padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from arrowfeed.core.names import TREE_IDS
from arrowfeed.rows.forest import Forest
from arrowfeed.rows.trees import TREE_COLUMNS, forest_of


@dataclass(frozen=True)
class TreeMask:
    """Stands where a batch's attention mask would. A model that is handed it fails, as it should."""

    forest: Forest

    def sum(self) -> torch.Tensor:
        """Return the tokens of the branches as plain rows, which is how Trainer counts those that it has seen."""
        return torch.tensor(int(self.forest.depths.sum()))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This batch is a tree, and its attention mask has no `{name}`. Only the steps of arrowfeed's SFTTrainer "
            "can run it. For a loop of your own, set tree_rows=False."
        )


@dataclass(frozen=True)
class TreeCollator:
    collate: Any
    """TRL's collator, which gets plain rows."""

    def __call__(self, rows: list[Any]) -> dict[str, Any]:
        if TREE_IDS not in rows[0]:
            return self.collate(rows)
        joined = {name: _joined(rows, name) for name in TREE_COLUMNS}
        ids, labels, forest = joined[TREE_IDS], joined["labels"], forest_of(joined)
        if not forest.size == len(ids) == len(labels):
            raise ValueError(
                f"Tree rows have {len(ids):,} ids and {len(labels):,} labels for branches of {forest.size:,} tokens. "
                "They cannot be cut or changed after they are prepared. To do that, set tree_rows=False."
            )
        return {
            "input_ids": torch.from_numpy(ids)[None],
            "labels": torch.from_numpy(labels)[None],
            "attention_mask": TreeMask(forest),
        }


def forest_in(batch: Any) -> Forest | None:
    mask = batch.get("attention_mask") if hasattr(batch, "get") else None
    return mask.forest if isinstance(mask, TreeMask) else None


def with_counts_as_mask(batch: Any, forest: Forest) -> dict[str, Any]:
    """Return the batch as TRL's loss takes it. Each token counts once for each branch that passes through it.

    TRL sums the mask for `num_tokens`, and weights the router's auxiliary loss by it. Both are then the plain rows'.
    """
    counts = torch.from_numpy(forest.counts())[None].to(batch["input_ids"].device, non_blocking=True)
    return {**batch, "attention_mask": counts}


def plain_tokens_in(batch: Any) -> int:
    """Return the tokens that stock TRL would compute for a batch: for trees, those of their branches."""
    forest = forest_in(batch)
    return batch["input_ids"].numel() if forest is None else int(forest.depths.sum())


def _joined(rows: list[Any], column: str) -> np.ndarray:
    return np.concatenate([np.asarray(row[column], np.int64) for row in rows])
