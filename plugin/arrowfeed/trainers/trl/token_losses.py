"""SFT's loss by token: applies the weights, and sums the unweighted loss for each example and part.

TRL's loss sums the log-probabilities that the model's head returns. A hook on the model multiplies each by its weight,
and adds them up by example on the device. That takes no second pass, and nothing waits for the device.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from arrowfeed.core.names import ChatPart
from arrowfeed.trainers.compat import has_own_loss
from arrowfeed.training.batch_trace import BatchTrace
from arrowfeed.training.examples import is_trls


def obstacle_to_weighting_tokens(trainer: Any) -> str | None:
    """Return why an SFT trainer's loss cannot give each token a weight, or None if it may."""
    if trainer.args.loss_type == "dft":
        return "loss_type 'dft' gives the tokens weights of its own"
    if trainer.args.label_smoothing_factor:
        return "label_smoothing_factor computes the loss from the logits"
    if callable(trainer.compute_loss_func):
        return "compute_loss_func computes the loss from the logits"
    if _splits_sequences(trainer):
        return "context or sequence parallelism gives each rank only a part of a row"
    return None


def can_weight_tokens(trainer: Any) -> bool:
    """Return whether an SFT trainer's loss is a plain sum of log-probabilities, and each example's place is known."""
    return not (obstacle_to_weighting_tokens(trainer) or has_own_loss(trainer)) and is_trls(trainer.data_collator)


def _splits_sequences(trainer: Any) -> bool:
    parallelism = trainer.accelerator.parallelism_config
    return parallelism is not None and (parallelism.cp_enabled or parallelism.sp_enabled)


class TokenLosses:
    """The losses of one batch whose tokens' owners are known."""

    def __init__(self, trainer: Any, trace: BatchTrace, user_applies_weights: bool) -> None:
        self._trace, self._has_whole_rows = trace, not _splits_sequences(trainer)
        self._user_applies_weights = user_applies_weights
        self._sums: Tensor | None = None
        """The log-probabilities and the trained tokens, each summed by example and part."""
        self._are_of_the_trained_pass = False

    def take(self, outputs: Any, *, is_trls_loss: bool) -> Tensor | None:
        """Read and weight the outputs of a forward pass on the batch. Return the tensor that was weighted, if any."""
        log_probs = getattr(outputs, "log_probs", None)
        # Without a gradient, a pass of the user's may be a teacher's, or the model's without its adapter.
        if log_probs is None or not self._has_whole_rows or not (is_trls_loss or log_probs.requires_grad):
            return None
        if not self._are_of_the_trained_pass:
            self._sums = self._summed(log_probs.detach(), outputs.label_mask)
            self._are_of_the_trained_pass = log_probs.requires_grad
        if self._trace.weights is None or (self._user_applies_weights and not is_trls_loss):
            return None
        weights = _beside(log_probs, self._trace.weights)
        if is_trls_loss:
            outputs["log_probs"] = log_probs * weights
        else:
            # The user's loss may be any function of a log-probability, so it gets the true one.
            log_probs.register_hook(lambda gradient: None if gradient is None else gradient * weights)
        return outputs["log_probs"]

    def _summed(self, log_probs: Tensor, is_trained: Tensor) -> Tensor:
        trace = self._trace
        assert trace.owners is not None
        # Tokens of nobody go to a first example, which is then left out.
        slots = _beside(log_probs, (trace.owners + 1) * len(ChatPart) + trace.parts)
        values = torch.stack([log_probs.float(), is_trained.float()]).flatten(1)
        sums = values.new_zeros(2, (1 + len(trace.origins)) * len(ChatPart)).index_add_(1, slots.flatten(), values)
        return sums.view(2, -1, len(ChatPart))[:, 1:]

    def results(self) -> tuple[Tensor | None, ...]:
        """Return each example's mean loss, and the sum of the losses and the tokens of each part, if they are known."""
        if self._sums is None:
            return (None,)
        by_example, by_part = self._sums.sum(dim=2), self._sums.sum(dim=1)
        return -by_example[0] / by_example[1].clamp(min=1), -by_part[0], by_part[1]


def _beside(log_probs: Tensor, by_token: np.ndarray) -> Tensor:
    """Return the values of the tokens that these log-probabilities predict. An adapter may put virtual tokens first."""
    virtual = log_probs.shape[1] + 1 - by_token.shape[1]
    predicted = (np.pad(by_token, ((0, 0), (virtual, 0))) if virtual else by_token)[:, 1:]
    return torch.from_numpy(np.ascontiguousarray(predicted)).to(log_probs.device, non_blocking=True)
