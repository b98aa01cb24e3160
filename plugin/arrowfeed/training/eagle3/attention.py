"""Attention for the training-time test, on PyTorch's fused causal kernel.

At step k, slot i attends to the step-0 keys of its document up to i, and to its own keys of steps 1 to k, under one
softmax. No fused kernel has that pattern, and a dense mask takes memory quadratic in the row. So the slot's own keys
are folded into one stand-in key, placed before the document, whose score is their log-sum-exp. The kernel then gives
the stand-in exactly their joint share of the softmax, and the share is handed back to their values. Memory is linear
in the row, and time is quadratic only in each document.

All tensors are [heads, slots, head size].
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

# Channels added to each head to carry the stand-in. Two are used; the kernels want a multiple of 8.
_EXTRA = 8


def document_lengths(positions: Tensor) -> list[int]:
    """A document starts wherever the position is 0."""
    starts = (positions == 0).nonzero()[:, 0].tolist()
    return [stop - start for start, stop in pairwise([*starts, len(positions)])]


class UnrolledAttention:
    """Called once per step with the whole row, whose documents have these lengths."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.keys.append(key)
        self.values.append(value)
        size = query.shape[-1]
        scale = size**-0.5
        if len(self.keys) == 1:
            return torch.cat([_causal(*document, scale) for document in self._documents(query, key, value)], dim=1)

        scores = torch.stack([(query.float() * own.float()).sum(-1, keepdim=True) for own in self.keys[1:]]) * scale
        joint = _in_two_parts(scores.logsumexp(0) / scale, query.dtype)
        wide_query = pad(torch.cat([query, joint], dim=-1), (0, _EXTRA - 2))
        documents = self._documents(wide_query, pad(self.keys[0], (0, _EXTRA)), pad(self.values[0], (0, _EXTRA)))
        mixed = torch.cat([_causal_with_stand_in(*document, scale) for document in documents], dim=1)
        own_values = sum(weight * own for weight, own in zip(scores.softmax(0), self.values[1:], strict=True))
        return (mixed[..., :size] + mixed[..., size : size + 1] * own_values).to(query.dtype)

    def _documents(self, *tensors: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        return list(zip(*(tensor.split(self.lengths, dim=1) for tensor in tensors), strict=True))


class CachedAttention:
    """Ordinary causal attention over one growing sequence, for decoding."""

    def __init__(self) -> None:
        self.keys: Tensor | None = None
        self.values: Tensor | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.keys = key if self.keys is None else torch.cat([self.keys, key], dim=1)
        self.values = value if self.values is None else torch.cat([self.values, value], dim=1)
        new, total = query.shape[1], self.keys.shape[1]
        visible = torch.ones(new, total, dtype=torch.bool, device=query.device).tril(total - new)
        return scaled_dot_product_attention(query[None], self.keys[None], self.values[None], visible)[0]


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return scaled_dot_product_attention(query[None], key[None], value[None], is_causal=True, scale=scale)[0]


def _causal_with_stand_in(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """As a key, the stand-in sums the query's first two extra channels. As a value, it reports its share there."""
    stand_in = torch.zeros_like(key[:, :1])
    stand_in[..., -_EXTRA : -_EXTRA + 2] = 1
    key, value = torch.cat([stand_in, key], dim=1), torch.cat([stand_in, value], dim=1)
    return _causal(pad(query, (0, 0, 1, 0)), key, value, scale)[:, 1:]


def _in_two_parts(score: Tensor, dtype: torch.dtype) -> Tensor:
    """The rounded score and the remainder: bfloat16's eight bits are too few for an exponent."""
    rounded = score.to(dtype)
    return torch.cat([rounded, (score - rounded).to(dtype)], dim=-1)
