"""The losses of GRPO, RLOO and distillation: how each weights a row, and which rows do not count."""

from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor

from arrowfeed.hosts import compat
from arrowfeed.trainers.compat import has_own_loss, overrides
from arrowfeed.trainers.trl.completions import Completions
from arrowfeed.trainers.trl.regrouping import obstacle_to_regrouping


class Divisor(Enum):
    """What the sum of a micro-batch's losses is divided by."""

    ROWS = "its rows"
    TOKENS = "its trained tokens"
    FIXED = "a number that all micro-batches of a generation share"


_GRPO_DIVISORS = {
    **dict.fromkeys(("grpo", "sapo", "dr_grpo", "luspo"), Divisor.ROWS),
    **dict.fromkeys(("dapo", "cispo", "vespo"), Divisor.FIXED),
    "bnpo": Divisor.TOKENS,
}
_PARTS_OF_THE_LOSS = (compat.LOG_PROBABILITIES, "get_off_policy_mask", "get_gamma_weights")


def divisor_of(trainer: Any) -> Divisor:
    if compat.is_a(trainer, "GRPOTrainer"):
        return _GRPO_DIVISORS[trainer.loss_type]
    if compat.is_a(trainer, "RLOOTrainer"):
        return Divisor.ROWS
    return Divisor.FIXED if trainer.model.training else Divisor.TOKENS


def weight_of(trainer: Any, completions: Completions, rows: np.ndarray, micro_batches: int) -> float:
    """Return the factor that gives these rows, in a pass of their own, the weight that TRL gives them."""
    divisor = divisor_of(trainer)
    if divisor is Divisor.ROWS:
        return len(rows) * micro_batches / len(completions)
    if divisor is Divisor.TOKENS:  # Such rows never leave their micro-batch.
        return float(completions.trained[rows].sum() / max(completions.trained.sum(), 1))
    return 1.0


def obstacle_to_passes(trainer: Any) -> str | None:
    """Return why TRL's micro-batches have to run as they are, or None if the loss is a weighted sum over rows."""
    has_own_part = overrides(trainer, *_PARTS_OF_THE_LOSS) or any(name in vars(trainer) for name in _PARTS_OF_THE_LOSS)
    if has_own_loss(trainer) or has_own_part:
        return "the trainer has a loss of your own, whose weight for each row is not known"
    if compat.is_a(trainer, "GRPOTrainer"):
        if trainer.loss_type not in _GRPO_DIVISORS:
            return f"arrowfeed does not know loss_type {trainer.loss_type!r}"
        if trainer.top_entropy_quantile < 1:
            return "top_entropy_quantile compares the tokens of a micro-batch"
        if trainer.entropy_coef or trainer.use_adaptive_entropy:
            return "the entropy bonus is a mean over each micro-batch's tokens"
    if _may_add_a_loss_of_its_own(trainer.model.config.get_text_config()):
        return "the model's own code may add an auxiliary loss. An aux_loss_alpha of 0 in its config turns that off"
    return obstacle_to_regrouping(trainer)


def _may_add_a_loss_of_its_own(config: Any) -> bool:
    """DeepSeek's code, which many models on the Hub have taken over, adds the router's loss in the backward pass.

    The folding's check finds such a loss too, but only once the first step has been planned, and only if it is folded.
    """
    return bool(getattr(config, "aux_loss_alpha", 0)) and not type(config).__module__.startswith("transformers.")


def has_no_gradient(trainer: Any, completions: Completions) -> np.ndarray:
    """Return for each row whether its gradient is exactly zero, whatever the model computes.

    Rounding can leave a group of equal rewards with small advantages. TRL trains on those, and an optimizer such as
    Adam can make a whole update of them, so only an advantage of exactly zero counts. It happens with fractional
    rewards in RLOO and in TRL 1.20's GRPO, where such advantages reach 0.07 for rewards near 100.
    """
    is_masked = completions.trained == 0
    # RLOO's KL penalty is part of its rewards. GRPO's is a term of the loss, on every token that is not masked.
    if compat.is_a(trainer, "GRPOTrainer") and trainer.beta != 0:
        return is_masked
    return is_masked | (completions.batch["advantages"] == 0).cpu().numpy()


def loss_of_skipped(trainer: Any, completions: Completions, skipped: np.ndarray, micro_batches: int) -> Tensor | float:
    """Return what rows without a gradient add to the step's loss. In RLOO, a masked row adds minus its advantage."""
    if not compat.is_a(trainer, "RLOOTrainer"):
        return 0.0
    advantages = completions.batch["advantages"][skipped]
    return -advantages.sum() * micro_batches / len(completions) / trainer.current_gradient_accumulation_steps
