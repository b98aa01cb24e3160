"""The passes in which GRPO and RLOO score new completions, with the old policy and with the reference."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arrowfeed.hosts import compat
from arrowfeed.rows.passes import Planner
from arrowfeed.trainers.trl.completion_budget import warn_of_long_rows
from arrowfeed.trainers.trl.completions import examples_of
from arrowfeed.trainers.trl.passes import SHARE_METRIC, agreed, budget_of, pass_limits, running_a_pass
from arrowfeed.trainers.trl.regrouping import width_that_changes_positions
from arrowfeed.trainers.trl.steps import folding_batches

# Rows are moved only if no other argument is set, such as images or a wish for the entropy.
_UNDERSTOOD = {"model", "input_ids", "attention_mask", "logits_to_keep", "batch_size", "sampling_mask"}


def log_probabilities(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Fold the scoring, and keep it within the budget. TRL gives a `batch_size` for scoring, and none for the loss."""
    call = inspect.signature(method).bind(*args, **kwargs).arguments
    if call.get("batch_size") is None:
        with folding_batches(trainer):
            return method(*args, **kwargs)

    stock_tokens = call["input_ids"].numel()
    others = [value for name, value in call.items() if name not in _UNDERSTOOD]
    is_unknown = any(value is not None and value is not False for value in others)
    is_too_wide = call["input_ids"].shape[1] >= width_that_changes_positions(trainer.model.config)
    with folding_batches(trainer, logs=False) as folded:
        if budget_of(trainer) is None or agreed(trainer, int(is_unknown or is_too_wide)):
            result, padded_tokens = method(*args, **kwargs), stock_tokens
        else:
            scores, padded_tokens = _scored_in_passes(trainer, method, call)
            result = scores, None, None

    # The passes that the folding has not seen ran in their padded shape.
    computed_tokens = folded.computed + padded_tokens - folded.padded
    collected = trainer._arrowfeed.collected
    if collected is not None and collected.is_drawing:
        collected.computed_tokens += computed_tokens
        collected.stock_tokens += stock_tokens
    elif folded.padded:
        mode = "train" if trainer.model.training else "eval"
        compat.add_metric(trainer, mode, SHARE_METRIC, computed_tokens / stock_tokens)
    return result


def _scored_in_passes(trainer: Any, method: Callable[..., Any], call: dict[str, Any]) -> tuple[Tensor, int]:
    """Return the log-probabilities of all rows in their order, and the padded size of the passes that made them."""
    ids, mask, completion_width = call["input_ids"], call["attention_mask"], call["logits_to_keep"]
    prompt_width = ids.shape[1] - completion_width
    examples = examples_of(ids.cpu().numpy(), mask.cpu().numpy(), prompt_width, trainer.args.pad_to_multiple_of)
    widths = np.array([example.widths[1] for example in examples])
    planner = Planner(examples, pass_limits(trainer))
    warn_of_long_rows(trainer, planner)
    # Every rank has as many rows, so each can make the passes that any of them needs.
    plan = planner.plan(agreed(trainer, planner.fewest), even=trainer.accelerator.num_processes > 1)

    parts, padded_tokens = [], 0
    for rows in plan:
        index, width = torch.as_tensor(rows).to(ids.device, non_blocking=True), int(widths[rows].max())
        own = {name: call[name][index, : prompt_width + width] for name in ("input_ids", "attention_mask")}
        if call.get("sampling_mask") is not None:
            own["sampling_mask"] = call["sampling_mask"][index, :width]
        with running_a_pass(trainer):
            scores, *_ = method(**call | own | {"logits_to_keep": width, "batch_size": len(rows)})
        parts.append(torch.nn.functional.pad(scores, (0, completion_width - width)))
        padded_tokens += len(rows) * (prompt_width + width)
    return torch.cat(parts)[np.argsort(np.concatenate(plan))], padded_tokens
