"""A frozen target's layers spread over the ranks with FSDP2, which gathers each for as long as it runs.

The embedding and the head stay whole on every rank. So only a pass through the layers needs all ranks, and ranks that
have fewer passes to make than others fill up with idle ones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed, nn

Pass = Callable[[], Any]


class ShardedLayers:
    def __init__(self, layers: nn.ModuleList, mesh: Any) -> None:
        from torch.distributed.fsdp import fully_shard

        for layer in layers.requires_grad_(False):
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        self._root, self._device = _Root(layers), mesh.device_type
        fully_shard(self._root, mesh=mesh)

    def run(self, forward: Pass) -> Any:
        self._any_rank(has_work=True)
        return self._root(forward)

    @contextmanager
    def together(self, idle: Pass) -> Iterator[None]:
        yield
        while self._any_rank(has_work=False):
            self._root(idle)

    def _any_rank(self, *, has_work: bool) -> bool:
        distributed.all_reduce(count := torch.tensor(int(has_work), device=self._device))
        return bool(count)


class _Root(nn.Module):
    """Under one root, a layer is gathered while the one before it runs.

    The decoder cannot be that root: FSDP2 changes its class, by which transformers finds its hidden states.
    """

    def __init__(self, layers: nn.ModuleList) -> None:
        super().__init__()
        self.layers = layers

    @torch.no_grad()
    def forward(self, forward: Pass) -> Any:
        return forward()
