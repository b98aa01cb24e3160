"""Whether folding a batch pays on a device, and how attention should then run.

The estimate is for one layer's forward pass, in floating-point operations. Copies count as the operations that would
take as long. A GPU works while the host launches its next kernels, so a pass takes as long as the slower of the two.
The constants are round figures and are not measured in the run, because a resumed run has to choose as the first did.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from arrowfeed.chat.compat import first_layers_config
from arrowfeed.rows.folding import Fold
from arrowfeed.training.folding import varlen
from arrowfeed.training.folding.attention import FLEX, is_flash

_SECONDS_TO_LAUNCH = 1e-5
# Kernels that a layer launches, those that folded attention adds, and those that it adds for each call of a loop.
_LAUNCHES, _LAUNCHES_TO_FOLD, _LAUNCHES_FOR_A_SEGMENT = 64, 6, 12


@dataclass(frozen=True, kw_only=True)
class LayerSizes:
    weights: float
    """How many a token is multiplied with."""
    query_width: int
    key_width: int
    spread_width: float = 0
    """The numbers that a folded layer copies for each token of the padded batch, apart from attention."""
    copied_width: float = 0
    """Those that it copies for each distinct token."""
    added_launches: int = 0
    """The kernels that folding adds to it, apart from attention."""

    @classmethod
    def of(cls, config: Any) -> "LayerSizes":
        config = first_layers_config(config)
        # The planner also asks about models that cannot be folded, and those may not name their sizes.
        hidden, heads = getattr(config, "hidden_size", 1024), getattr(config, "num_attention_heads", 1)
        width = getattr(config, "head_dim", None) or hidden // heads
        query_width = heads * width
        key_width = int(np.max(getattr(config, "num_key_value_heads", None) or heads)) * width
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        experts = getattr(config, "num_experts_per_tok", None) or 1
        feed_forward = 3 * float(np.mean(inner or 3 * hidden)) * experts
        weights = hidden * (2 * query_width + 2 * key_width + feed_forward)
        return cls(weights=weights, query_width=query_width, key_width=key_width)


@dataclass(frozen=True, kw_only=True)
class DeviceSpeed:
    """The operations that the device does in the time that it takes to copy one number, and to launch a kernel."""

    copy: float
    launch: float

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "DeviceSpeed":
        if device.type == "cpu":
            return cls(copy=40, launch=0)
        per_second = 5e13
        if device.type == "cuda":
            chip = torch.cuda.get_device_properties(device)
            per_second = chip.multi_processor_count * (2e12 if chip.major >= 9 else 1e12)
        if dtype == torch.float32:
            return cls(copy=200, launch=per_second / 8 * _SECONDS_TO_LAUNCH)
        return cls(copy=800, launch=per_second * _SECONDS_TO_LAUNCH)


class Estimate:
    """The cost of a batch as it is, and folded."""

    def __init__(
        self, fold: Fold, sizes: LayerSizes, implementation: str, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._fold, self._sizes, self._implementation = fold, sizes, implementation
        self._speed = DeviceSpeed.of(device, dtype)
        self._is_cpu = device.type == "cpu"
        self._has_one_call = implementation == FLEX or is_flash(implementation)
        if implementation == "sdpa":
            self._has_one_call = varlen.has_torch_kernel(device, dtype)

    @property
    def by_segment(self) -> bool:
        """A CPU has no kernel for variable lengths, and a loop stands in for it at no cost."""
        if self._implementation == "eager":
            return self._is_cpu or self._with_a_loop() < self._on_the_padded_batch()
        return self._is_cpu and self._implementation == "sdpa"

    @property
    def pays(self) -> bool:
        if self._has_one_call:
            folded = self._on_segments(_LAUNCHES_TO_FOLD)
        else:
            folded = self._with_a_loop() if self.by_segment else self._on_the_padded_batch()
        return folded < self._time(self._fold.places.size, self._plain_pairs(), copied=0, added_launches=0)

    def _with_a_loop(self) -> float:
        return self._on_segments(_LAUNCHES_FOR_A_SEGMENT * len(self._fold.segments))

    def _on_segments(self, added_launches: int) -> float:
        _, first, start, stop = np.array(self._fold.segments).T
        new, earlier = stop - start, start - first
        pairs = (new * (earlier + new * self._share_of_a_square())).sum()
        picks_keys = earlier.any() and self._implementation != FLEX
        copied = 2 * self._sizes.key_width * (stop - first).sum() if picks_keys else 0
        return self._folded_time(pairs, copied, added_launches)

    def _on_the_padded_batch(self) -> float:
        copied = 2 * (self._sizes.query_width + self._sizes.key_width) * self._fold.places.size
        return self._folded_time(self._plain_pairs(), copied, _LAUNCHES_TO_FOLD)

    def _plain_pairs(self) -> float:
        """Return how many pairs of a query and a key the padded batch has. Two back ends skip its padding."""
        rows, width = self._fold.places.shape
        lengths = np.full(rows, width)
        if self._implementation == FLEX or is_flash(self._implementation):
            lengths = (self._fold.places != self._fold.padding_token).sum(axis=1)
        return np.square(lengths).sum() * self._share_of_a_square()

    def _share_of_a_square(self) -> float:
        return 1 if self._implementation == "eager" else 0.5

    def _folded_time(self, pairs: float, copied: float, added_launches: int) -> float:
        copied += self._sizes.spread_width * self._fold.places.size + self._sizes.copied_width * len(self._fold.sources)
        return self._time(len(self._fold.sources), pairs, copied, added_launches + self._sizes.added_launches)

    def _time(self, tokens: int, pairs: float, copied: float, added_launches: int) -> float:
        work = 2 * self._sizes.weights * tokens + 4 * self._sizes.query_width * pairs + self._speed.copy * copied
        return max(work, self._speed.launch * (_LAUNCHES + added_launches))
