"""Items to a batch that is no wider than its longest row."""

from collections.abc import Mapping, Sequence

import torch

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
