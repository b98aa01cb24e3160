"""A folded batch's mask for FlexAttention. It is worked out for whole blocks, and never for each pair of tokens."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from arrowfeed.training.folding.on_device import ForestOnDevice

_BLOCK = 128


def block_mask_of(plan: ForestOnDevice, window: int | None) -> BlockMask:
    tokens = plan.forest.size
    # The kernel may ask about tokens up to the end of the last block. No query sees them.
    oldest, ends = (np.pad(each, (0, -tokens % _BLOCK)) for each in plan.forest.reach(window))
    oldest[tokens:] = tokens
    has_some, has_all = _blocks_seen(oldest.reshape(-1, _BLOCK), ends.reshape(-1, _BLOCK))

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int32)).to(plan.device, non_blocking=True)

    def listed(blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return how many key blocks each query block has, and their numbers."""
        numbers = np.argsort(~blocks, axis=1, kind="stable")
        return on_device(blocks.sum(axis=1)[None, None]), on_device(numbers[None, None])

    oldest_key, end_of_subtree = on_device(oldest), on_device(ends)

    # One function serves all windows, because FlexAttention is compiled again for each new one.
    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (oldest_key[query] <= key) & (key <= query) & (query < end_of_subtree[key])

    return BlockMask.from_kv_blocks(
        *listed(has_some & ~has_all), *listed(has_all), BLOCK_SIZE=_BLOCK, mask_mod=sees, seq_lengths=(tokens, tokens)
    )


def _blocks_seen(oldest: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each query block and key block whether some pair may attend, and whether all pairs do."""
    firsts = np.arange(len(ends)) * _BLOCK
    first_query, first_key = firsts[:, None], firsts[None]
    last_query, last_key = first_query + _BLOCK - 1, first_key + _BLOCK - 1
    has_some = (oldest.min(1)[:, None] <= last_key) & (first_key <= last_query) & (first_query < ends.max(1))
    has_all = (oldest.max(1)[:, None] <= first_key) & (last_key <= first_query) & (last_query < ends.min(1))
    return has_some, has_all
