"""The rows that a trainer has generated: a prompt that is padded on the left, and a completion padded on the right.

A pass drops the columns on the right that none of its rows needs, as TRL does for a micro-batch. Those on the left
stay, because TRL gives no positions, and a token's position is therefore its column.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from arrowfeed.rows.passes import Example, rounded_up

MicroBatch = dict[str, Any]

_BY_TOKEN = {
    "completion_ids": 0,
    "completion_mask": 0,
    "tool_mask": 1,
    "old_per_token_logps": 0,
    "ref_per_token_logps": 0,
    "sampling_per_token_logps": 0,
    "sampling_mask": -1,
}
"""The values that have a column for each token of a completion, and what they are padded with."""
_BY_ROW = ("prompt_ids", "prompt_mask", "advantages", "old_logps", "teacher_id")
_TOKEN_COUNT = "num_items_in_batch"


def can_be_joined(batches: Sequence[MicroBatch]) -> bool:
    """Return whether the micro-batches are of one generation, and hold nothing, such as images, that is unknown."""
    first = batches[0]
    if first.keys() - {*_BY_TOKEN, *_BY_ROW, _TOKEN_COUNT} or any(value is None for value in first.values()):
        return False
    if "advantages" in first and first["advantages"].ndim != 1:
        return False
    return all(
        batch.keys() == first.keys()
        and batch["prompt_ids"].shape == first["prompt_ids"].shape
        and batch.get(_TOKEN_COUNT) is first.get(_TOKEN_COUNT)
        for batch in batches
    )


def padded_tokens_of(batch: MicroBatch) -> int:
    return batch["prompt_ids"].numel() + batch["completion_ids"].numel()


def examples_of(ids: np.ndarray, mask: np.ndarray, prompt_width: int, multiple: int | None) -> list[Example]:
    """Describe padded rows to the planner. The widths of each are those of the prompts, and of its own completion."""
    real = mask != 0
    completion_width = ids.shape[1] - prompt_width
    ends = (real[:, prompt_width:] * np.arange(1, completion_width + 1)).max(axis=1, initial=1)
    widths = np.minimum(rounded_up(ends, multiple), completion_width).tolist()
    firsts = real.argmax(axis=1).tolist()
    return [
        Example(sequences=[ids[row, real[row]]], widths=(prompt_width, widths[row]), first_column=firsts[row])
        for row in range(len(ids))
    ]


class Completions:
    """Micro-batches that `can_be_joined`, as one batch from which any rows can be taken."""

    def __init__(self, batches: Sequence[MicroBatch], multiple: int | None) -> None:
        self.batch = batch = _joined(batches)
        ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
        self.examples = examples_of(ids.cpu().numpy(), mask.cpu().numpy(), batch["prompt_ids"].shape[1], multiple)
        self.widths = np.array([example.widths[1] for example in self.examples])
        """The columns that each row's completion needs."""
        trained = batch["completion_mask"] * batch.get("tool_mask", 1)
        self.trained: np.ndarray = trained.count_nonzero(dim=1).cpu().numpy()
        """The tokens of each row that the loss covers."""

    def __len__(self) -> int:
        return len(self.examples)

    def take(self, rows: np.ndarray) -> MicroBatch:
        width, taken = int(self.widths[rows].max()), dict(self.batch)
        index = torch.as_tensor(rows).to(self.batch["prompt_ids"].device, non_blocking=True)
        for name, values in self.batch.items():
            if name in _BY_TOKEN:
                taken[name] = values[index, :width]
            elif isinstance(values, list):
                taken[name] = [values[row] for row in rows]
            elif name in _BY_ROW:
                taken[name] = values[index]
        return taken


def _joined(batches: Sequence[MicroBatch]) -> MicroBatch:
    width = max(batch["completion_ids"].shape[1] for batch in batches)
    joined = dict(batches[0])
    for name, first in batches[0].items():
        parts = [batch[name] for batch in batches]
        if name in _BY_TOKEN:
            joined[name] = torch.cat([_widened(part, width, _BY_TOKEN[name]) for part in parts])
        elif isinstance(first, list):
            joined[name] = [value for part in parts for value in part]
        elif name in _BY_ROW:
            joined[name] = torch.cat(parts)
    return joined


def _widened(values: Tensor, width: int, filler: int) -> Tensor:
    later_dimensions = (0, 0) * (values.ndim - 2)
    return pad(values, (*later_dimensions, 0, width - values.shape[1]), value=filler)


def longest_possible(like: Completions, prompt_width: int, completion_width: int) -> MicroBatch:
    """Make up as many rows as `like` has, which share nothing. Half are as long as any can be, and the rest shorter."""
    real, rows = like.batch, len(like)
    device = real["prompt_ids"].device
    tokens = np.concatenate([example.sequences[0] for example in like.examples])
    ids = torch.as_tensor(np.random.default_rng(0).choice(tokens, (rows, prompt_width + completion_width)))
    lengths = torch.linspace(2 * completion_width, 1, rows)
    mask = (torch.arange(completion_width) < lengths[:, None]).long().to(device)

    # These values keep every ratio of probabilities finite, so that a weight of zero leaves no gradient.
    made = {name: values for name, values in real.items() if name != "sampling_mask"}
    for name in made.keys() & _BY_TOKEN:
        made[name] = real[name].new_full(mask.shape, -100 if name == "ref_per_token_logps" else _BY_TOKEN[name])
    if "old_logps" in made:
        made["old_logps"] = torch.zeros_like(real["old_logps"])
    prompts, completions = ids.to(device).split([prompt_width, completion_width], dim=1)
    return made | {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": completions,
        "completion_mask": mask,
    }
