"""`max_batch_tokens` and `balance_ranks` for SFT, DPO, KTO and reward training.

Trainer draws and counts its micro-batches as always, and they remember their rows. At a step's last micro-batch, the
rows are dealt to the ranks, planned into passes and collated again. Each pass then goes through the trainer's outermost
`training_step`, so a user's override gets passes as it would get micro-batches.
"""

import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from arrowfeed.core.compat import wrapped
from arrowfeed.hosts import compat
from arrowfeed.rows.balancing import deal
from arrowfeed.settings.options import read_setting
from arrowfeed.trainers.compat import count_items, has_own_loss, ranks_with_same_rows
from arrowfeed.trainers.trl import budget
from arrowfeed.trainers.trl.folding_choice import folding_choice
from arrowfeed.trainers.trl.passes import (
    MemoryTrial,
    PlannedPass,
    RunPass,
    budget_of,
    keeping_random_state,
    run_passes,
    try_passes,
)
from arrowfeed.trainers.trl.regrouping import check_regrouping
from arrowfeed.trainers.trl.token_losses import can_weight_tokens
from arrowfeed.training.examples import BatchOfRows, DrawnRow, is_trls
from arrowfeed.training.tree_batches import plain_tokens_in


def plans_steps(trainer: Any) -> bool:
    return not compat.generates(trainer) and (budget_of(trainer) is not None or _balances(trainer))


def planning_steps(trainer: Any) -> AbstractContextManager[None]:
    """Plan the steps of the training that runs inside the block, if a setting asks for it."""
    return wrapped(trainer, "training_step", _PlannedSteps(trainer).take) if plans_steps(trainer) else nullcontext()


def _balances(trainer: Any) -> bool:
    has_others = trainer.args.world_size > ranks_with_same_rows(trainer)
    return has_others and read_setting(trainer.args, "balance_ranks", False)


class _Mean(Enum):
    """What TRL's loss is a mean over."""

    OVER_EXAMPLES = "each micro-batch's examples"
    OVER_TOKENS = "each micro-batch's trained tokens"
    OVER_THE_STEP = "the step's trained tokens"


class _PlannedSteps:
    """The steps of one call of `train`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._has_budget = trainer, budget_of(trainer) is not None
        self._mean = _Mean.OVER_EXAMPLES
        self._waiting: list[BatchOfRows] = []
        self._memory_trial, self._has_unchecked_loss = MemoryTrial(), has_own_loss(trainer)
        self._sizes = self._checked_sizes() if self._has_budget else None

    def take(
        self, training_step: Callable[..., Tensor], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """Keep a micro-batch, and run the step if that was its last."""
        trainer, items = self._trainer, num_items_in_batch
        if not getattr(inputs, "drawn", None):
            raise ValueError(
                "max_batch_tokens and balance_ranks collate a step's rows again, but these batches do not come "
                "straight from the trainer's own loader. Leave out dispatch_batches, sequence parallelism and any "
                "loader of your own, or those settings."
            )
        self._waiting.append(inputs)
        # The count alone would be out of step for good once a callback has ended an epoch within a step.
        is_whole = len(self._waiting) >= trainer.current_gradient_accumulation_steps
        if not (is_whole or trainer.accelerator.sync_gradients):
            return torch.zeros((), device=trainer.args.device)
        batches, self._waiting = self._waiting, []

        if compat.is_a(trainer, "SFTTrainer"):  # Trainer does not count the step's tokens for some models.
            self._mean = _Mean.OVER_TOKENS if items is None else _Mean.OVER_THE_STEP
        groups = [self._weighted(batch) for batch in batches]
        if self._has_budget and self._memory_trial.is_due(trainer):
            self._try_fullest(model, _joined(groups), lambda inputs: training_step(model, inputs, items))
        if _balances(trainer):
            groups = self._dealt(groups)
        if self._has_budget:
            drawn = _joined(groups)
            groups = [[drawn[at] for at in members] for members in budget.plan_with_all_ranks(trainer, drawn, "train")]

        # A pass is collated while the device still works on the one before it.
        passes: Iterable[PlannedPass] = (self._pass_of(group) if group else self._filler(groups) for group in groups)
        if items is not None and not is_trls(trainer.data_collator):  # It may choose other labels each time.
            passes = list(passes)
            items = count_items(trainer, [each.inputs for each in passes if each.weight])
        loss = run_passes(
            trainer,
            model,
            passes,
            len(groups),
            lambda inputs: training_step(model, inputs, items),
            micro_batches=len(batches),
            stock_tokens=sum(plain_tokens_in(batch) for batch in batches),
        )
        if folding_choice(trainer).adds_a_loss:  # Only folding's check can find that, inside a pass.
            check_regrouping(trainer)
        return loss

    def _checked_sizes(self) -> np.ndarray | None:
        """Check all datasets that the run reads, and return the sizes of the training rows if they are known."""
        trainer, evaluation = self._trainer, self._trainer.eval_dataset
        with keeping_random_state(trainer):  # A user's collator may draw random numbers.
            sizes = budget.check_sizes(trainer, trainer.train_dataset, "train")
            if trainer.args.eval_strategy != "no" or trainer.args.eval_on_start:
                for name, dataset in evaluation.items() if isinstance(evaluation, dict) else [("eval", evaluation)]:
                    budget.check_sizes(trainer, dataset, name)
        return sizes

    def _weighted(self, batch: BatchOfRows) -> list[DrawnRow]:
        """In a mean over each micro-batch, an example of a smaller one counts for more."""
        if self._mean is _Mean.OVER_THE_STEP:
            return list(batch.drawn)
        count = len(batch.drawn) if self._mean is _Mean.OVER_EXAMPLES else max(1, batch.trained_tokens)
        if self._mean is _Mean.OVER_TOKENS and can_weight_tokens(self._trainer):
            return [replace(each, token_weight=1 / count) for each in batch.drawn]
        return [replace(each, example=replace(each.example, weight=1 / count)) for each in batch.drawn]

    def _pass_of(self, drawn: Sequence[DrawnRow]) -> PlannedPass:
        made = budget.collated_pass(self._trainer, drawn)
        # Some models' loss is a mean over each micro-batch's tokens, so one factor for the pass is not enough.
        if drawn[0].token_weight is not None:
            made.inputs.trace = made.inputs.trace.scaled(np.array([each.token_weight for each in drawn]))
            return replace(made, weight=made.trained_tokens)  # That undoes TRL's division by the pass's tokens.
        # Dividing by the count gives exactly 1 for a pass like a micro-batch, which multiplying by the weight may not.
        in_micro_batch = round(1 / drawn[0].example.weight)
        if self._mean is _Mean.OVER_EXAMPLES:
            return replace(made, weight=len(drawn) / in_micro_batch, examples=len(drawn) / in_micro_batch)
        if self._mean is _Mean.OVER_TOKENS:
            return replace(made, weight=made.trained_tokens / in_micro_batch)
        return made

    def _filler(self, groups: list[list[DrawnRow]]) -> PlannedPass:
        """Return a pass without weight, for a rank that has fewer examples than the others have passes."""
        return budget.collated_pass(self._trainer, groups[0][:1], counts=False)

    def _dealt(self, groups: list[list[DrawnRow]]) -> list[list[DrawnRow]]:
        """Exchange examples with the other ranks, so that all get as many as before, and about the same work."""
        trainer, drawn = self._trainer, _joined(groups)
        work = budget.planner_for(trainer, drawn).work
        # Each example is sent as bytes, so that a rank unpacks only those that it gets.
        own = [len(group) for group in groups], work, [pickle.dumps(each) for each in drawn]
        together = ranks_with_same_rows(trainer)
        sizes, works, packed = zip(*gather_object([own])[::together], strict=True)
        if len(set(_joined(sizes))) > 1:  # The end of an epoch, if accelerate does not fill it.
            return groups
        ranks, examples = len(sizes), _joined(packed)
        dealt = deal(np.concatenate(works), ranks if self._has_budget else ranks * len(groups))
        return [
            [pickle.loads(examples[at]) for at in members]
            for members in dealt[trainer.args.process_index // together :: ranks]
        ]

    def _try_fullest(self, model: Any, in_step: list[DrawnRow], run: RunPass) -> None:
        """Run the fullest passes that the data allows. Of a stream, only this step's examples are known."""
        trainer = self._trainer
        budget.plan_with_all_ranks(trainer, in_step, "train")  # An example over the budget is named, and not tried.
        was_folding = folding_choice(trainer).folds_training
        with keeping_random_state(trainer):
            drawn = in_step if self._sizes is None else budget.rows_to_try(trainer, self._sizes, len(in_step))
            attempt = partial(self._attempt, model, run)
            # The second pass finds the gradients of the first in memory, as most passes of a step do.
            fullest = budget.planner_for(trainer, drawn, len(in_step)).fullest()
            attempt([[drawn[at] for at in members] for members in fullest])
            if self._has_unchecked_loss:
                self._has_unchecked_loss = False
                self._check_own_loss(drawn, attempt)
        if was_folding and not folding_choice(trainer).folds_training:  # A pair then computes its prompt twice.
            self._sizes = self._checked_sizes()

    def _attempt(self, model: Any, run: RunPass, groups: list[list[DrawnRow]]) -> list[Tensor]:
        passes = [budget.collated_pass(self._trainer, group, counts=False) for group in groups]
        return try_passes(self._trainer, model, passes, run)

    def _check_own_loss(self, drawn: list[DrawnRow], attempt: Callable[..., list[Tensor]]) -> None:
        """Raise if the user's loss is a mean where TRL's is a sum, or the reverse. An example given twice tells."""
        trainer = self._trainer
        smallest = drawn[budget.planner_for(trainer, drawn).sizes.argmin()]
        fits_twice = budget.planner_for(trainer, [smallest] * 2).fewest == 1
        once, twice = (abs(float(loss)) for loss in attempt([[smallest], [smallest] * (1 + fits_twice)]))
        is_a_mean, must_be_a_mean = twice < 1.5 * once, self._mean is not _Mean.OVER_THE_STEP
        if not any(gather_object([fits_twice and once > 0 and is_a_mean != must_be_a_mean])):
            return
        found, needed = "a mean over each batch", "a sum that is divided by `num_items_in_batch`"
        if must_be_a_mean:
            found, needed = "a sum over each batch", f"a mean over {self._mean.value}"
        raise ValueError(
            f"max_batch_tokens cannot be used here: your own loss is {found}, so other batches would give another "
            f"gradient. Make it {needed}, as TRL's is, or leave out max_batch_tokens."
        )


def _joined(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return [each for group in groups for each in group]
