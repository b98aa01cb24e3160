"""The steps of the trainers that generate, as planned passes.

TRL generates, scores, and deals the completions into micro-batches as it always does. Those of one generation that
belong to one optimizer step are collected. At the last of them, the rows that have a gradient are planned into passes,
which TRL's own loss then runs. Nothing is kept from one optimizer step to the next, so a run resumes as TRL's does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Trainer

from arrowfeed.core.compat import replaced
from arrowfeed.hosts import compat
from arrowfeed.rows.passes import PassLayout, Planner, rounded_up
from arrowfeed.settings.options import check_switch, read_setting
from arrowfeed.trainers.trl.completion_budget import check_completion_budget, warn_of_long_rows, warn_of_unplanned
from arrowfeed.trainers.trl.completion_losses import (
    Divisor,
    divisor_of,
    has_no_gradient,
    loss_of_skipped,
    obstacle_to_passes,
    weight_of,
)
from arrowfeed.trainers.trl.completions import (
    Completions,
    MicroBatch,
    can_be_joined,
    longest_possible,
    padded_tokens_of,
)
from arrowfeed.trainers.trl.passes import (
    PADDED_PER_COMPUTED,
    Figures,
    MemoryTrial,
    PlannedPass,
    RunPass,
    agreed,
    budget_of,
    pass_limits,
    run_passes,
    running_a_pass,
    try_passes,
)
from arrowfeed.trainers.trl.regrouping import width_that_changes_positions


@dataclass
class Collected:
    """What one call of `train` has drawn and scored, but not yet trained on and logged."""

    run: Any
    """The trainer's `state`, of which each call has its own."""
    batches: list[MicroBatch] = field(default_factory=list)
    computed_tokens: int = 0
    stock_tokens: int = 0
    trial: MemoryTrial = field(default_factory=MemoryTrial)
    is_drawing: bool = False


def train_on_completions(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """TRL's method counts and times the micro-batches, so the plan takes the place of Trainer's method below it."""
    check_completion_budget(trainer)  # A callback may have changed the loss.
    if not (budget_of(trainer) or _skips_rows(trainer)) or obstacle_to_passes(trainer):
        return method(*args, **kwargs)
    stock_step = Trainer.training_step

    def planned_step(self: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if self is not trainer:
            return stock_step(self, model, inputs, num_items_in_batch)
        run = partial(stock_step, trainer, model, num_items_in_batch=num_items_in_batch)
        return _collect_or_train(trainer, model, inputs, run)

    with replaced(Trainer, "training_step", planned_step):
        return method(*args, **kwargs)


def _skips_rows(trainer: Any) -> bool:
    """The settings that turn folding off turn this off too. A model that cannot be folded does not."""
    if compat.is_a(trainer, "DistillationTrainer"):
        return False
    setting = check_switch("fold_batches", read_setting(trainer.args, "fold_batches", "auto"))
    return read_setting(trainer.args, "fast_prepare", True) if setting == "auto" else setting


def _collect_or_train(trainer: Any, model: Any, inputs: Any, run: RunPass) -> Tensor:
    state = trainer._arrowfeed
    if state.collected is None or state.collected.run is not trainer.state:
        state.collected = Collected(trainer.state)
    collected = state.collected

    # Trainer does this before it prepares a batch. TRL would otherwise take the batch for one of evaluation.
    model.train()
    if callable(getattr(trainer.optimizer, "train", None)):
        trainer.optimizer.train()
    with replaced(collected, "is_drawing", True):
        collected.batches.append(getattr(trainer, compat.PREPARE_INPUTS)(inputs))

    rows_may_move = divisor_of(trainer) is not Divisor.TOKENS
    if rows_may_move and not (trainer.accelerator.sync_gradients or compat.ends_its_generation(trainer)):
        return torch.zeros((), device=trainer.args.device)
    batches, collected.batches = collected.batches, []
    collected.stock_tokens += sum(map(padded_tokens_of, batches))
    with replaced(trainer, compat.PREPARE_INPUTS, _as_it_is):
        return _train(trainer, model, batches, run)


def _as_it_is(batch: MicroBatch) -> MicroBatch:
    return batch


def _train(trainer: Any, model: Any, batches: list[MicroBatch], run: RunPass) -> Tensor:
    """Train on the rows of these micro-batches, and return their loss."""
    collected, completions = trainer._arrowfeed.collected, _completions_of(trainer, batches)
    loss = torch.zeros((), device=trainer.args.device)
    # A trial clears the gradients, so it must not be put off to later rows of the same step.
    is_trial_due = budget_of(trainer) is not None and collected.trial.is_due(trainer)
    passes: Iterator[PlannedPass]
    if completions is None:
        passes, count = map(_as_dealt, batches), len(batches)
    else:
        if is_trial_due:
            _try_the_fullest(trainer, model, completions, run)
        is_skipped = has_no_gradient(trainer, completions) if _skips_rows(trainer) else np.zeros(len(completions), bool)
        loss += loss_of_skipped(trainer, completions, is_skipped, len(batches))
        # A step ends with a pass, which synchronises the ranks and gives the optimizer its zeros in the place of None.
        at_least = int(trainer.accelerator.sync_gradients)
        plan, count = _plan(trainer, completions, np.flatnonzero(~is_skipped), len(batches), at_least)
        passes = _passes_of(trainer, completions, plan, count, len(batches))
    if count == 0:
        return loss
    tokens = {"stock_tokens": collected.stock_tokens, "already_computed": collected.computed_tokens}
    collected.stock_tokens = collected.computed_tokens = 0
    return loss + run_passes(trainer, model, passes, count, run, micro_batches=len(batches), **tokens)


def _completions_of(trainer: Any, batches: Sequence[MicroBatch]) -> Completions | None:
    """Return the rows of the micro-batches, or None if those of any rank have to run as they are."""
    width = max(batch["prompt_ids"].shape[1] + batch["completion_ids"].shape[1] for batch in batches)
    is_too_wide = width >= width_that_changes_positions(trainer.model.config)
    if agreed(trainer, int(is_too_wide or not can_be_joined(batches))):
        warn_of_unplanned(trainer)
        return None
    return Completions(batches, trainer.args.pad_to_multiple_of)


def _as_dealt(batch: MicroBatch) -> PlannedPass:
    trained = int((batch["completion_mask"] * batch.get("tool_mask", 1)).sum())
    return PlannedPass(batch, 1.0, len(batch["prompt_ids"]), trained, padded_tokens_of(batch))


def _plan(
    trainer: Any, completions: Completions, rows: np.ndarray, micro_batches: int, at_least: int
) -> tuple[list[np.ndarray], int]:
    """Return this rank's passes over `rows`, and the number of passes that every rank makes."""
    has_budget = budget_of(trainer) is not None
    limits = pass_limits(trainer, examples=None if has_budget else len(completions) // micro_batches)
    examples = [completions.examples[row] for row in rows]
    planner = Planner(examples, limits)
    warn_of_long_rows(trainer, planner)
    count = agreed(trainer, max(planner.fewest, at_least))
    others_wait = trainer.accelerator.num_processes > 1
    if has_budget:
        return [rows[each] for each in planner.plan(count, even=others_wait)], count

    def cost_of(plan: list[np.ndarray]) -> float:
        """Padding is not free in a folded pass, and a pass that has little to spare is not folded."""
        cost = 0.0
        for each in plan:
            padded = len(each) * max(sum(examples[member].widths) for member in each)
            cost += min(padded, planner.tokens_of(each) + padded / PADDED_PER_COMPUTED)
        return cost

    # Rows of like length are never padded more than in TRL. Rows of one prompt go together only if that is cheaper.
    if len(rows) == len(completions):
        plan = np.split(rows, micro_batches)
    else:
        plan = Planner(examples, replace(limits, layout=PassLayout.PADDED)).plan(count, even=others_wait)
    if limits.layout is PassLayout.SHARED and count > 1:
        plan = min(planner.plan(count, even=others_wait), plan, key=cost_of)
    return [rows[each] for each in plan], count


def _passes_of(
    trainer: Any, completions: Completions, plan: list[np.ndarray], count: int, micro_batches: int
) -> Iterator[PlannedPass]:
    """Yield `count` passes. A rank that has too few rows runs its shortest one, with no weight, in each of the rest."""
    for rows in plan:
        inputs, weight = completions.take(rows), weight_of(trainer, completions, rows, micro_batches)
        yield PlannedPass(inputs, weight, len(rows), int(completions.trained[rows].sum()), padded_tokens_of(inputs))
    for _ in range(count - len(plan)):
        # A masked row would be shorter, but TRL would log an entropy of zero for a step that has no other.
        shortest = np.lexsort((completions.widths, completions.trained == 0))[:1]
        inputs = completions.take(shortest)
        yield PlannedPass(inputs, 0.0, 0, 0, padded_tokens_of(inputs))


def _try_the_fullest(trainer: Any, model: Any, completions: Completions, run: RunPass) -> None:
    """Run the fullest passes that any step can have, so that a lack of memory shows at the start."""
    args, limits = trainer.args, pass_limits(trainer)
    completion_width = rounded_up(args.max_completion_length, args.pad_to_multiple_of)
    longest_prompt = rounded_up(trainer._arrowfeed.longest_prompt, args.pad_to_multiple_of)
    longest_prompt = max(longest_prompt, completions.batch["prompt_ids"].shape[1])
    prompt_width = min(longest_prompt, max((limits.tokens or 0) - completion_width, 1))
    made_up = Completions([longest_possible(completions, prompt_width, completion_width)], args.pad_to_multiple_of)
    fullest = Planner(made_up.examples, limits).fullest()
    try_passes(trainer, model, list(_passes_of(trainer, made_up, fullest, len(fullest), 1)), run)


def evaluate_completions(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Evaluate a batch in as many passes as the budget asks for. No row is skipped."""
    if budget_of(trainer) is None:
        return method(*args, **kwargs)
    call = dict(zip(("model", "inputs", "prediction_loss_only", "ignore_keys"), args, strict=False)) | kwargs
    batch = getattr(trainer, compat.PREPARE_INPUTS)(call["inputs"])
    passes: Iterator[PlannedPass]
    if (completions := _completions_of(trainer, [batch])) is None:
        passes = iter([_as_dealt(batch)])
    else:
        plan, count = _plan(trainer, completions, np.arange(len(completions)), micro_batches=1, at_least=1)
        passes = _passes_of(trainer, completions, plan, count, micro_batches=1)
    figures, losses = Figures(trainer, "eval"), []
    for each in passes:
        with figures.of(each), running_a_pass(trainer), replaced(trainer, compat.PREPARE_INPUTS, _as_it_is):
            loss, *_ = method(**call | {"inputs": each.inputs})
        losses.append(each.weight * loss)
    figures.log(1, padded_tokens_of(batch))
    return torch.stack(losses).sum(), None, None
