"""What makes a TRL trainer's steps cheaper: folded batches. TRL's own losses run unchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import accelerate.data_loader

from arrowfeed.core.compat import wrapped
from arrowfeed.hosts import compat
from arrowfeed.trainers.compat import has_own_loss
from arrowfeed.trainers.trl import completion_steps
from arrowfeed.trainers.trl.folding_choice import folding_choice, models_of
from arrowfeed.trainers.trl.passes import SHARE_METRIC, budget_of
from arrowfeed.trainers.trl.traced_steps import following, marked_if_trls
from arrowfeed.training.folding.folding import Passes, remember_source
from arrowfeed.training.tree_batches import forest_in, with_counts_as_mask


@contextmanager
def folding_batches(trainer: Any, inputs: Any = None, *, logs: bool = True) -> Iterator[Passes]:
    """Fold the passes of the trainer's models inside the block, and log the share of tokens that they computed."""
    choice, forest = folding_choice(trainer), forest_in(inputs)
    folding = choice.folding if forest is None else choice.for_trees
    if folding is None:
        yield Passes(trainer.state.global_step)
        return
    labels = inputs.get("labels") if hasattr(inputs, "get") else None
    passes = Passes(
        trainer.state.global_step, labels, has_own_loss(trainer), most_tokens=budget_of(trainer), forest=forest
    )
    # The constructor has not seen a loss that was set later, or rows that were prepared ahead.
    if forest is not None and passes.has_own_loss and trainer._arrowfeed.later_settings.tree_rows is not True:
        raise ValueError(
            "The batch is a tree, and your own loss may expect a row for each example. If it does not, set "
            "tree_rows=True. Otherwise prepare the data with tree_rows=False."
        )
    with folding.active(models_of(trainer).values(), passes):
        yield passes
    if logs and passes.padded:
        mode = "train" if trainer.model.training else "eval"
        compat.add_metric(trainer, mode, SHARE_METRIC, passes.computed / passes.padded)


def _inputs_of(args: tuple, kwargs: dict[str, Any]) -> Any:
    """Return the batch of a call that takes a model and a batch."""
    return args[1] if len(args) > 1 else kwargs.get("inputs")


def _with_inputs(args: tuple, kwargs: dict[str, Any], inputs: Any) -> tuple[tuple, dict[str, Any]]:
    return ((args[0], inputs, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"inputs": inputs})


def with_folding(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Fold a whole step, so that a user's `compute_loss` is covered too."""
    inputs = _inputs_of(args, kwargs)
    with folding_batches(trainer, inputs):
        if (forest := forest_in(inputs)) is not None:
            args, kwargs = _with_inputs(args, kwargs, with_counts_as_mask(inputs, forest))
        return method(*args, **kwargs)


def _followed(trainer: Any, name: str, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Inside `train` and `evaluate` the batch is followed already. A loop of the user's own begins here."""
    model = args[0] if args else kwargs["model"]
    with following(trainer, name, model, _inputs_of(args, kwargs)) as inputs:
        return with_folding(trainer, method, *_with_inputs(args, kwargs, inputs))


def training_step(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """A step that also generates is not folded as a whole."""
    if compat.generates(trainer):
        return completion_steps.train_on_completions(trainer, method, args, kwargs)
    return _followed(trainer, "training_step", method, args, kwargs)


def prediction_step(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    if compat.generates(trainer):
        return completion_steps.evaluate_completions(trainer, method, args, kwargs)
    return _followed(trainer, "prediction_step", method, args, kwargs)


def compute_loss(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    inputs = _inputs_of(args, kwargs)
    positions = inputs.get("position_ids") if trainer._arrowfeed.has_images else None
    with compat.counting_tokens_once(trainer, positions):
        return _followed(trainer, "compute_loss", marked_if_trls(trainer, method), args, kwargs)


def get_batch_samples(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """accelerate's loader moves each batch to the device. Planning a fold needs it as the collator made it."""
    if folding_choice(trainer).folding is None:
        return method(*args, **kwargs)
    with wrapped(accelerate.data_loader, "send_to_device", _send_and_remember):
        return method(*args, **kwargs)


def _send_and_remember(send: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    return remember_source(send(batch, *args, **kwargs), batch)


STEP_HOOKS: dict[str, Callable[..., Any]] = {
    "training_step": training_step,
    "prediction_step": prediction_step,
    "compute_loss": compute_loss,
    "get_batch_samples": get_batch_samples,
}
"""Each hook runs in the place of a trainer's method, and gets the trainer, the method itself and its arguments."""
