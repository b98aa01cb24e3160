"""Lets SFT examples of different micro-batches share a pass where the loss is a mean over each micro-batch's tokens.

That is the loss of models that do not take `num_items_in_batch`, such as Qwen3.5 and Gemma 4 with their vision towers.
A token of a short micro-batch then counts for more than one of a long micro-batch, so one factor for the pass is not
enough. TRL's loss sums the log-probabilities that the model returns, and each of those is multiplied by its weight.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arrowfeed.trainers.compat import has_own_loss
from arrowfeed.training.examples import DrawnRow, is_trls


def can_weight_tokens(trainer: Any) -> bool:
    """Return whether an SFT trainer's loss is a plain sum of log-probabilities, and each example's place is known."""
    is_plain = trainer.args.loss_type == "nll" and not trainer.args.label_smoothing_factor and not has_own_loss(trainer)
    # A row without padding gets its blank image at a place that only the collator knows.
    has_unknown_places = trainer._arrowfeed.has_images and trainer.padding_free
    return is_plain and is_trls(trainer.data_collator) and not has_unknown_places


def token_weights_of(drawn: Sequence[DrawnRow], ids: Tensor) -> Tensor:
    """Return the weight of each predicted token, for the `input_ids` that these rows were collated to."""
    weights = np.array([each.token_weight for each in drawn], np.float32)
    if len(ids) == len(drawn):
        by_token = weights[:, None]
    else:  # The examples follow one another in one row, which may end with padding.
        joined = np.repeat(weights, [len(each.example.sequences[0]) for each in drawn])
        by_token = np.pad(joined, (0, ids.shape[1] - len(joined)))[None, 1:]
    return torch.from_numpy(by_token).to(ids.device, non_blocking=True)


def weighting_tokens(model: Any, weights: Tensor | None) -> AbstractContextManager[Any]:
    """Multiply the log-probabilities that the model returns inside the block by these weights, if there are any."""
    if weights is None:
        return nullcontext()

    def weight(module: Any, inputs: Any, outputs: Any) -> None:
        outputs["log_probs"] = outputs["log_probs"] * weights.to(outputs["log_probs"].device)

    return model.register_forward_hook(weight)
