"""Exact resume for a stream that Trainer's own loader reads, also once the stream has started another pass.

Trainer takes a stream for one epoch of `max_steps`, so it skips batches in the first pass only, and a run that had
got further starts again at row 0. Reading all the earlier passes needs nothing from the checkpoint but its step.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import transformers
from packaging.version import Version

STEPS_ON_LEFTOVERS = Version(transformers.__version__).release >= (5, 27, 1)
"""Whether Trainer makes an optimizer step of the batches that are left over at the end of a pass."""


class ReplayedLoader:
    """`loader`, after the batches of `steps` optimizer steps. Trainer counts passes from the one it resumes in."""

    def __init__(self, loader: Any, steps: int, accumulation: int) -> None:
        self._loader, self._steps, self._accumulation = loader, steps, accumulation
        self._earlier_passes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(self._earlier_passes + epoch)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        while self._steps:
            made, left = divmod(sum(1 for _ in islice(batches, self._steps * self._accumulation)), self._accumulation)
            made += STEPS_ON_LEFTOVERS and left > 0
            self._steps = self._steps - made if made else 0
            if self._steps:
                self._earlier_passes += 1
                self.set_epoch(0)
                batches = iter(self._loader)
        return batches
