"""The losses of a run's examples, on their way from the device to the log and to `examples/`.

A pass only queues them. They come to the host in one transfer and to all ranks in one exchange, when they are needed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from arrowfeed.core.names import ChatPart
from arrowfeed.inspection.run_files import EXAMPLE


class _Pass(NamedTuple):
    step: int
    origins: np.ndarray
    lines: np.ndarray
    trained_tokens: np.ndarray
    weights: np.ndarray | float
    losses: Tensor | None
    part_sums: Tensor | None
    part_tokens: np.ndarray | Tensor | None


@dataclass(frozen=True)
class CollectedLosses:
    examples: np.ndarray
    """Of the type `EXAMPLE`."""
    parts: np.ndarray
    """A row with the sum of the losses of each `ChatPart`, and a row with its tokens."""


class StepLosses:
    """What this rank has trained on since its losses were last collected."""

    def __init__(self) -> None:
        self.step: int | None = None
        """The optimizer step that is being made, counted from 1. It is None while the trainer does not train."""
        self._passes: list[_Pass] = []

    def add(
        self,
        origins: np.ndarray,
        lines: np.ndarray,
        trained_tokens: np.ndarray,
        weights: np.ndarray | float,
        losses: Tensor | None,
        part_sums: Tensor | None = None,
        part_tokens: np.ndarray | Tensor | None = None,
    ) -> None:
        """Queue the examples of a training pass, without waiting for the device.

        `losses` has each example's unweighted mean loss, or is None if those are unknown. `part_sums` has the sum of
        the tokens' losses for each `ChatPart`, and `part_tokens` has their number. All tensors must be detached.
        """
        if self.step is not None:
            self._passes.append(
                _Pass(self.step, origins, lines, trained_tokens, weights, losses, part_sums, part_tokens)
            )

    def take(self) -> CollectedLosses:
        """Empty the queue, and return what was in it."""
        passes, self._passes = _on_the_host(self._passes), []
        examples, parts = [np.zeros(0, EXAMPLE)], np.zeros((2, len(ChatPart)))
        for step, origins, lines, trained_tokens, weights, losses, part_sums, part_tokens in passes:
            own = np.zeros(len(origins), EXAMPLE)
            own["step"], own["origin"], own["line"], own["trained_tokens"] = step, origins, lines, trained_tokens
            own["weight"] = weights
            if losses is not None:
                # An example without a trained token has no mean.
                own["loss"], own["has_loss"] = losses, own["trained_tokens"] > 0
            if part_sums is not None:
                parts += np.array([part_sums, part_tokens])
            examples.append(own)
        return CollectedLosses(np.concatenate(examples), parts)

    def collect(self, ranks_with_same_rows: int) -> CollectedLosses:
        """Empty every rank's queue, and return what was in them, by step. All ranks must call this together."""
        ranks = gather_object([self.take()])[::ranks_with_same_rows]
        examples = np.concatenate([rank.examples for rank in ranks])
        by_step = examples[np.argsort(examples["step"], kind="stable")]
        return CollectedLosses(by_step, np.sum([rank.parts for rank in ranks], axis=0))


def _on_the_host(passes: list[_Pass]) -> list[list[Any]]:
    """Return the passes with an array in the place of each tensor."""
    tensors = [value for each in passes for value in each if isinstance(value, Tensor)]
    if not tensors:
        return [list(each) for each in passes]
    # A model that is spread over several devices may leave them on different ones.
    joined = torch.cat([tensor.to(tensors[0].device, torch.float32) for tensor in tensors]).cpu().numpy()
    arrays = iter(np.split(joined, np.cumsum([len(tensor) for tensor in tensors])))
    return [[next(arrays) if isinstance(value, Tensor) else value for value in each] for each in passes]


def step_losses(trainer: Any) -> StepLosses:
    state = trainer._arrowfeed
    if state.step_losses is None:
        state.step_losses = StepLosses()
    return state.step_losses
