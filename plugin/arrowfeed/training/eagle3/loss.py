"""The draft's loss: cross-entropy against the target's distribution over the draft's vocabulary, at every step.

Logits are the memory cost of EAGLE-3 training: one [positions, vocabulary] table for the target and one per step for
the draft. Here they exist only at trained positions and for one block of positions at a time. The gradient of a soft
cross-entropy is `softmax - teacher`, so it is taken at once and the block is freed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK_POSITIONS = 512


@dataclass(frozen=True, kw_only=True)
class TargetOutputs:
    """What the target made of a batch whose documents are laid end to end."""

    features: Tensor
    embeddings: Tensor
    positions: Tensor
    """Each token's place in its document."""
    trained: Tensor
    """Indices of the tokens at which the draft should predict what the target does."""
    target_logits: Callable[[Tensor], Tensor]
    """The target's logits at some of those indices."""


class Scores(NamedTuple):
    """Each is [steps, trained positions], and zero where `reached` is false."""

    losses: Tensor
    hits: Tensor
    """Whether the draft's best token is the target's."""
    reached: Tensor
    """Whether the position is far enough into its document for this step to reach it."""


def distillation_loss(
    outputs: Tensor, head: Tensor, tokens: Tensor, targets: TargetOutputs, step_weights: Sequence[float]
) -> tuple[Tensor, Scores]:
    """`outputs` is [steps, trained positions, width], and row `j` of `head` scores target token `tokens[j]`."""
    steps = torch.arange(len(step_weights), device=outputs.device)
    reached = targets.positions[targets.trained] > steps[:, None]
    scores = Scores(torch.zeros_like(reached, dtype=torch.float32), torch.zeros_like(reached), reached)
    learning = torch.is_grad_enabled() and head.requires_grad
    gradients = (torch.zeros_like(outputs), torch.zeros_like(head, dtype=torch.float32)) if learning else None

    with torch.no_grad():
        for start in range(0, len(targets.trained), BLOCK_POSITIONS):
            block = slice(start, start + BLOCK_POSITIONS)
            teacher, best, in_vocabulary = _teacher(targets.target_logits(targets.trained[block]), tokens)
            for step, weight in enumerate(step_weights):
                logits = (outputs[step, block] @ head.T).float()
                # Where the target's choice is a token the draft lacks, the restricted teacher would mislead it.
                counted = reached[step, block] & in_vocabulary
                scores.hits[step, block] = counted & (tokens[logits.argmax(-1)] == best)
                log_student = logits.log_softmax(-1)
                scores.losses[step, block] = -(teacher * log_student).sum(-1) * counted
                if gradients is not None:
                    slope = log_student.exp_().sub_(teacher).mul_(weight * counted[:, None]).to(head.dtype)
                    gradients[0][step, block] = slope @ head
                    gradients[1].add_(slope.T @ outputs[step, block])

    total = (scores.losses.sum(1) * scores.losses.new_tensor(step_weights)).sum()
    return (total if gradients is None else _WithGradients.apply(total, outputs, head, *gradients)), scores


def _teacher(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The target's distribution over `tokens`, its best token, and whether that is among them."""
    best = logits.argmax(-1)
    return logits[:, tokens].float().softmax(-1), best, torch.isin(best, tokens)


class _WithGradients(torch.autograd.Function):
    """Joins a loss to the graph of two tensors whose gradients are already known."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, outputs: Tensor, head: Tensor, *gradients: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        of_outputs, of_head = ctx.saved_tensors
        return None, of_outputs * scale, of_head * scale, None, None
