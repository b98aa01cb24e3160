"""Runs an optimizer step as a list of passes, in the place of the micro-batches that Trainer has drawn for it.

Trainer's loop still counts its own micro-batches, so epochs, callbacks and resuming are as without a plan. The passes
all run when the loop reaches the last micro-batch, because Trainer has then left the gradients to be synchronised.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor

from arrowfeed.core.compat import wrapped
from arrowfeed.hosts import compat
from arrowfeed.rows.passes import Limits, PassLayout
from arrowfeed.settings.options import check_budget, read_setting
from arrowfeed.trainers.compat import without_synchronising
from arrowfeed.trainers.trl.folding_choice import folding_choice
from arrowfeed.training.folding.cost import LayerSizes
from arrowfeed.training.folding.decoder import Decoder

SHARE_METRIC = "computed_token_share"
BY_TOKEN = {"entropy", "mean_token_accuracy", "logits/chosen", "logits/rejected", "kl", "cispo_clip_ratio"}
"""The metrics that are means over a batch's trained tokens. Any other is taken for a mean over its examples."""

# The output of a folded decoder is spread back to the padded shape, and some attention back ends see it too.
PADDED_PER_COMPUTED = 4

RunPass = Callable[[Any], Tensor]
"""Takes the inputs of a pass, and returns its loss. In training it also calls `accelerator.backward`."""


@dataclass(frozen=True)
class PlannedPass:
    inputs: Any
    weight: float
    """Multiplies the loss. It makes up for a mean over another number of examples than a micro-batch has."""
    examples: float
    trained_tokens: int
    padded_tokens: int


def budget_of(trainer: Any) -> int | None:
    return check_budget(read_setting(trainer.args, "max_batch_tokens", None))


def pass_limits(trainer: Any, examples: int | None = None) -> Limits:
    """Return what a pass may hold now. Folding can stop during a run, so ask for each step."""
    choice, budget = folding_choice(trainer), budget_of(trainer)
    if getattr(trainer, "padding_free", False):
        layout = PassLayout.JOINED
        if budget and (multiple := trainer.args.pad_to_multiple_of):
            budget -= budget % multiple
    elif choice.shares_prefixes:
        layout = PassLayout.SHARED
    else:
        layout = PassLayout.FOLDED if choice.folds_training else PassLayout.PADDED
    sizes = LayerSizes.of(trainer.model.config)
    return Limits(
        layout=layout,
        tokens=budget,
        padded_tokens=budget and most_padded_tokens(choice.for_trees.decoder_of(trainer.model), budget),
        examples=examples,
        break_even=sizes.weights / sizes.query_width,
    )


def most_padded_tokens(decoder: Decoder | None, budget: int) -> int:
    """Return the bound on a folded pass's rows times its width."""
    # A mixer that runs on the padded rows holds as much for a token as the rest of its layer.
    return budget if decoder is not None and decoder.mixes_padded_rows else PADDED_PER_COMPUTED * budget


def agreed(trainer: Any, count: int) -> int:
    """Return the most passes that any rank needs. Sharded weights and TRL's metrics need all ranks in every pass."""
    return max(gather_object([count]))


def run_passes(
    trainer: Any,
    model: Any,
    passes: Iterable[PlannedPass],
    count: int,
    run: RunPass,
    *,
    micro_batches: int,
    stock_tokens: int,
    already_computed: int = 0,
) -> Tensor:
    """Train on `count` passes, and return the sum of their weighted losses.

    They stand for `micro_batches` of Trainer's, whose padded size on this rank is `stock_tokens` in all. That may
    include other passes of the step, for which this rank has `already_computed` tokens.
    """
    figures, losses = Figures(trainer, "train"), []
    for number, each in enumerate(passes, 1):
        with figures.of(each):
            losses.append(each.weight * _train_on(trainer, model, each, run, is_last=number == count))
    figures.log(micro_batches, stock_tokens, already_computed)
    return torch.stack(losses).sum()


def _train_on(trainer: Any, model: Any, each: PlannedPass, run: RunPass, *, is_last: bool) -> Tensor:
    """Run one pass, and return its loss without its weight."""
    accelerator, was_weighted = trainer.accelerator, False

    def weighted(backward: Callable[..., None], loss: Tensor, **options: Any) -> None:
        nonlocal was_weighted
        was_weighted = True
        backward(loss * each.weight, **options)

    synchronising = nullcontext() if is_last else without_synchronising(trainer, model)
    with synchronising, wrapped(accelerator, "backward", weighted), running_a_pass(trainer):
        loss = run(each.inputs)
    if each.weight != 1 and not was_weighted:
        raise ValueError(
            "max_batch_tokens has to weight the loss of each pass, but your `training_step` does not call "
            "`self.accelerator.backward(loss)`. Call that in the place of `loss.backward()`."
        )
    return loss


@contextmanager
def running_a_pass(trainer: Any) -> Iterator[None]:
    """Let the ranks have different numbers of rows, and say what to lower if the memory runs out."""
    is_alone = trainer.accelerator.num_processes == 1
    try:
        with nullcontext() if is_alone else wrapped(trainer.accelerator, "gather", _gather_uneven):
            yield
    except torch.OutOfMemoryError as error:
        if (budget := budget_of(trainer)) is None:
            raise
        raise torch.OutOfMemoryError(
            f"A pass of up to {budget:,} tokens does not fit in the device's memory. Lower max_batch_tokens, which "
            "changes neither the loss nor the gradient. If an example then no longer fits, lower max_length too."
        ) from error


def _gather_uneven(gather: Callable[[Tensor], Tensor], tensors: Any) -> Any:
    """TRL gathers a value for each row to log it, which accelerate can only do for equal shapes."""

    def gather_one(tensor: Tensor) -> Tensor:
        if tensor.ndim == 0:
            return gather(tensor)
        counts = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        filler = tensor.new_zeros(max(counts) - len(tensor), *tensor.shape[1:])
        by_rank = gather(torch.cat([tensor, filler])).tensor_split(len(counts))
        return torch.cat([rows[:count] for rows, count in zip(by_rank, counts, strict=True)])

    return recursively_apply(gather_one, tensors, error_on_other_type=True)


class Figures:
    """Turns the metrics of a step's passes into those of its micro-batches. TRL logs the plain mean of a list."""

    def __init__(self, trainer: Any, mode: str) -> None:
        self._metrics = compat.metrics_of(trainer, mode)
        self._skips_nan = compat.generates(trainer)
        # TRL sorts completions by length, so a mean over tokens would count the long ones for more than it does.
        self._by_token = set() if compat.generates(trainer) and mode == "train" else BY_TOKEN
        self._values: dict[str, list[tuple[int, float]]] = defaultdict(list)
        """For each metric, the number of a pass and a value that it gave."""
        self._sizes: list[tuple[float, int, float]] = []
        """The examples, trained tokens and computed tokens of each pass."""

    @contextmanager
    def of(self, each: PlannedPass) -> Iterator[None]:
        """Take away the values that are added inside the block."""
        before = {name: len(values) for name, values in self._metrics.items()}
        yield
        share = 1.0
        for name in [name for name in self._metrics if name != "num_tokens"]:  # That one is a running total.
            values, old = self._metrics[name], before.get(name, 0)
            if name == SHARE_METRIC and len(values) > old:
                share = float(np.mean(values[old:]))
            else:
                # The trainers that generate give NaN where a pass has nothing to measure, and do not log it.
                known = [value for value in values[old:] if not (self._skips_nan and np.isnan(value))]
                self._values[name] += [(len(self._sizes), value) for value in known]
            del values[old:]
            if not values:
                del self._metrics[name]
        self._sizes.append((each.examples, each.trained_tokens, share * each.padded_tokens))

    def log(self, micro_batches: int, stock_tokens: int, already_computed: int = 0) -> None:
        """Add a value of each metric for each micro-batch, so that a short step counts less, as it does in TRL."""
        sizes, stock, earlier = zip(*gather_object([(self._sizes, stock_tokens, already_computed)]), strict=True)
        examples, trained, computed = np.sum(sizes, axis=0).T
        self._metrics[SHARE_METRIC] += [float((computed.sum() + sum(earlier)) / sum(stock))] * micro_batches
        for name, found in self._values.items():
            if found:
                numbers, values = zip(*found, strict=True)
                weights = (trained if name in self._by_token else examples)[list(numbers)]
                mean = np.average(values, weights=weights if weights.any() else None)
                self._metrics[name] += [float(mean)] * micro_batches


class MemoryTrial:
    """Says when to try the fullest passes: before a run's first step, and again once the optimizer has its state."""

    def __init__(self) -> None:
        self._had_state: bool | None = None

    def is_due(self, trainer: Any) -> bool:
        if self._had_state:
            return False
        # A rank may own no part of the optimizer's state.
        has_state = any(gather_object([bool(getattr(trainer.optimizer, "state", None))]))
        is_due, self._had_state = has_state != self._had_state, has_state
        return is_due


def try_passes(trainer: Any, model: Any, passes: list[PlannedPass], run: RunPass) -> list[Tensor]:
    """Run passes forward and backward before a step's own, leave no trace of them, and return their losses."""
    # DeepSpeed keeps gradients where they cannot be cleared, and makes its step when it synchronises them. So these
    # passes have no weight, and there they are the first of the step.
    ends_alone = not trainer.is_deepspeed_enabled and trainer.accelerator.sync_gradients
    with keeping_random_state(trainer), compat.keeping_metrics(trainer):
        losses = [
            _train_on(trainer, model, replace(each, weight=0.0), run, is_last=ends_alone and number == len(passes))
            for number, each in enumerate(passes, 1)
        ]
    if ends_alone:
        model.zero_grad()
    return losses


@contextmanager
def keeping_random_state(trainer: Any) -> Iterator[None]:
    device = trainer.args.device
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
