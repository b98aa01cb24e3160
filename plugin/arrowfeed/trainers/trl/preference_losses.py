"""Each example's loss, and its weight, in DPO, KTO and reward training. TRL's own code computes the loss."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arrowfeed.core.errors import warn_on_this_rank
from arrowfeed.hosts import compat
from arrowfeed.trainers.compat import has_own_loss
from arrowfeed.training.example_terms import following_examples, terms_of, unfollowed


def obstacle_to_weighting_pairs(trainer: Any) -> str | None:
    """Return why the settings give an example no loss of its own to weight, or None if they do give it one."""
    if not compat.is_a(trainer, "DPOTrainer"):
        return None
    for loss_type in ("aot", "aot_unpaired"):
        if loss_type in trainer.loss_types:
            return f"loss_type {loss_type!r} sorts each batch, so a pair has no loss of its own"
    if "sft" in trainer.loss_types and trainer.use_weighting:
        return "with use_weighting, the term of loss_type 'sft' depends on all pairs of a batch"
    return None


def compute_preference_loss(
    trainer: Any,
    compute: Callable[[Any], Any],
    model: Any,
    inputs: Any,
    *,
    examples: int,
    weights: np.ndarray | None,
) -> tuple[Any, Tensor | None]:
    """Return what `compute(model)` does with its loss weighted, and each example's unweighted loss if that is known."""
    with following_examples(model, inputs["input_ids"], examples) as followed:
        result = compute(followed)
    loss, *others = result if isinstance(result, tuple) else (result,)
    terms, loss = terms_of(loss), unfollowed(loss)
    if weights is not None and (weights != 1).any():
        if terms is None:
            raise ValueError(f"The rows have weights, but {_why_unknown(trainer)}. Change that, or remove the weights.")
        loss = terms.weighted(torch.tensor(weights, dtype=torch.float32))
    elif terms is None and loss.requires_grad and not obstacle_to_weighting_pairs(trainer):
        warn_on_this_rank(f"The loss of each source and example is not recorded, because {_why_unknown(trainer)}.")
    result = (loss, *others) if isinstance(result, tuple) else loss
    return result, None if terms is None else terms.losses()


def _why_unknown(trainer: Any) -> str:
    if obstacle := obstacle_to_weighting_pairs(trainer):
        return obstacle
    if has_own_loss(trainer):
        return "your own code changes TRL's loss into one that arrowfeed cannot follow"
    return "this release of TRL computes its loss in a way that this release of arrowfeed cannot follow"
