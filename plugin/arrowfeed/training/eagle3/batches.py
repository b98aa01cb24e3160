"""Prepared rows to a batch, and a batch's scores to metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from arrowfeed.core.names import IGNORED
from arrowfeed.training.eagle3.loss import Scores, TargetOutputs
from arrowfeed.training.eagle3.target import is_trained

COLUMNS = ("input_ids", "loss_mask", "seq_lengths")


def collate(rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """All documents end to end, as [1, tokens] tensors, so nothing is padded. `rows` says where each token is from."""
    ids, mask = (torch.cat([torch.as_tensor(row[name]) for row in rows]) for name in ("input_ids", "loss_mask"))
    row_lengths = [len(row["input_ids"]) for row in rows]
    documents = [length for row in rows for length in row.get("seq_lengths", [len(row["input_ids"])])]
    positions = torch.cat([torch.arange(length) for length in documents])
    columns = {
        "input_ids": ids,
        "position_ids": positions,
        # Trainer counts these across accumulation steps and ranks, for the loss's denominator.
        "labels": ids.where(is_trained(positions, mask), IGNORED),
        "rows": torch.repeat_interleave(torch.tensor(row_lengths)),
    }
    return {name: column[None] for name, column in columns.items()}


def tally_by_row(scores: Scores, targets: TargetOutputs, rows: Tensor) -> Tensor:
    """[rows, 3, steps]: each row's summed losses, hits and positions reached. Tallies can be added up."""
    by_position = torch.stack([part.float() for part in scores]).permute(2, 0, 1)
    rows = rows.flatten()
    tally = by_position.new_zeros(int(rows[-1]) + 1, *by_position.shape[1:])
    return tally.index_add_(0, rows[targets.trained], by_position)


def accuracies(tally: Tensor) -> dict[str, float]:
    """How often the draft's token is the target's at each step, given that the tokens before it were the data's."""
    _, hits, reached = tally
    return {f"accuracy_{step}": share for step, share in enumerate((hits / reached.clamp(min=1)).tolist(), start=1)}


def mean_loss(tally: Tensor, step_weights: Sequence[float]) -> float:
    losses, _, reached = tally
    return float(losses @ losses.new_tensor(step_weights) / reached[0].clamp(min=1))
