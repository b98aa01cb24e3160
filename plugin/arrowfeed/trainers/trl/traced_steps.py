"""Follows a batch's trace to the loss, in SFT, DPO, KTO and reward training.

A batch is followed from outside the trainer's outermost `training_step`, so the user's code may copy it freely. A loss
counts as the batch's only if it was computed on the batch's own tokens. Weights that reach no loss are an error.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor

from arrowfeed.core.compat import replaced, wrapped
from arrowfeed.core.errors import warn
from arrowfeed.core.names import LOSS_WEIGHTS
from arrowfeed.hosts import compat
from arrowfeed.trainers.compat import LOSS_METHODS, has_own_loss, overrides
from arrowfeed.trainers.trl.folding_choice import models_of
from arrowfeed.trainers.trl.loaders import kept_columns_of, weighted_flag
from arrowfeed.trainers.trl.preference_losses import compute_preference_loss, obstacle_to_weighting_pairs
from arrowfeed.trainers.trl.step_losses import step_losses
from arrowfeed.trainers.trl.token_losses import TokenLosses, obstacle_to_weighting_tokens
from arrowfeed.training.batch_trace import BatchTrace
from arrowfeed.training.examples import BatchOfRows
from arrowfeed.training.folding.folding import remember_source
from arrowfeed.training.kept_columns import EXAMPLE_INDEX


def check_weights(trainer: Any) -> None:
    """Raise if the training rows are known to have weights that the trainer's loss cannot honour."""
    if not compat.generates(trainer) and weighted_flag(trainer) and not _applies_own_weights(trainer):
        _check_the_loss(trainer)


def _applies_own_weights(trainer: Any) -> bool:
    """Return whether the user's loss has asked for the weights. A `compute_loss_func` is not given the batch."""
    if LOSS_WEIGHTS not in kept_columns_of(trainer):
        return False
    return overrides(trainer, *LOSS_METHODS) if callable(trainer.compute_loss_func) else has_own_loss(trainer)


def _check_the_loss(trainer: Any) -> None:
    find = obstacle_to_weighting_tokens if compat.is_a(trainer, "SFTTrainer") else obstacle_to_weighting_pairs
    if obstacle := find(trainer):
        _refuse(obstacle)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"The rows have weights, but {reason}. Change that, or remove the weights. To apply them in a loss of your "
        f"own, in the place of TRL's, list {LOSS_WEIGHTS!r} in keep_columns."
    )


def following_steps(trainer: Any, method: str) -> AbstractContextManager[None]:
    """Follow each batch that the trainer's method of this name gets inside the block."""

    def follow(step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with following(trainer, method, model, inputs) as batch:
            return step(model, batch, *args, **kwargs)

    return nullcontext() if compat.generates(trainer) else wrapped(trainer, method, follow)


@contextmanager
def following(trainer: Any, method: str, model: Any, inputs: Any) -> Iterator[Any]:
    """Follow a batch through the trainer's method of this name, and yield it. Only the outermost block counts."""
    state = trainer._arrowfeed
    if state.followed is not None or compat.generates(trainer):
        yield inputs
        return
    is_training = trainer.model.training if method == "compute_loss" else method == "training_step"
    trace = inputs.trace if is_training and isinstance(inputs, BatchOfRows) else None
    if trace is not None:  # The model then gets these very tensors.
        inputs = remember_source(inputs.to(trainer.args.device, non_blocking=True), inputs)
    elif is_training:
        _check_untraced(trainer)
    if isinstance(inputs, BatchOfRows):
        inputs = inputs.collated_as(inputs)
    followed = _FollowedBatch(trainer, inputs, trace)
    with replaced(state, "followed", followed), followed.watching(model):
        yield inputs
    followed.finish(was_a_step=method == "training_step")


def marked_if_trls(trainer: Any, compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a `compute_loss` that was looked up before the batch was followed, if it is TRL's own."""
    stock = trainer._arrowfeed.stock
    is_trls = compute_loss.__module__ == stock.__module__ and compat.loss_method_of(stock) == "compute_loss"
    return partial(_trls_loss, trainer, compute_loss) if is_trls else compute_loss


def _marked(compute_loss: Any) -> Callable[..., Any]:
    """Return TRL's method for its class. All trainers share that, also on other threads, so it holds no batch."""
    if hasattr(compute_loss, "arrowfeed_mark"):
        return compute_loss

    @wraps(compute_loss)
    def marked(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        return _trls_loss(trainer, partial(compute_loss, trainer), *args, **kwargs)

    vars(marked)["arrowfeed_mark"] = True
    return marked


def _trls_loss(trainer: Any, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    followed = trainer._arrowfeed.followed if hasattr(trainer, "_arrowfeed") else None
    return compute(*args, **kwargs) if followed is None else followed.trls_loss(compute, *args, **kwargs)


def _check_untraced(trainer: Any) -> None:
    if weighted_flag(trainer):
        raise ValueError(
            "The rows have weights, but this batch has lost them. Take the batches from the trainer's "
            "`get_train_dataloader`, and let any loader of your own be a DataLoader whose batches are not made anew."
        )
    state = trainer._arrowfeed
    if (
        step_losses(trainer).step is not None
        and state.later_settings.record_examples
        and not state.has_untraced_batches
    ):
        state.has_untraced_batches = True
        warn(
            "The batches do not come as dicts straight from a DataLoader's collator, so the log has no loss by source "
            "or part, and no examples are recorded. record_examples=False turns this warning off."
        )


class _FollowedBatch:
    def __init__(self, trainer: Any, inputs: Any, trace: BatchTrace | None) -> None:
        self._trainer, self._trace = trainer, trace
        self._is_located = trace is not None and trace.owners is not None
        self._tokens = {name: inputs[name] for name in ("input_ids", "labels") if self._is_located and name in inputs}
        self._has_weights = trace is not None and trace.weights is not None
        self._is_handed_over = self._has_weights and _applies_own_weights(trainer)
        """The user then weights the terms that their own code computes. TRL's loss is weighted as always."""
        is_sft = compat.is_a(trainer, "SFTTrainer")
        self._token_losses = TokenLosses(trainer, trace, self._is_handed_over) if trace and is_sft else None
        self._pair_losses: Tensor | None = None
        self._is_in_trls_loss = self._was_weighted = False
        if self._has_weights and not self._is_handed_over:
            _check_the_loss(trainer)

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        trainer, stock = self._trainer, self._trainer._arrowfeed.stock

        # A copy of the model gets its hooks. It shares a function, but for a method it would copy the whole trainer.
        @torch.compiler.disable
        def after_forward(caller: Any, args: tuple, kwargs: dict[str, Any], outputs: Any) -> None:
            if caller is model:
                self._take_token_losses(kwargs, outputs)

        with ExitStack() as hooks:
            if columns := kept_columns_of(trainer):
                hide = partial(_without, {*columns, EXAMPLE_INDEX})
                for each in {model, *models_of(trainer).values()}:
                    hooks.enter_context(each.register_forward_pre_hook(hide, with_kwargs=True, prepend=True))
            if self._is_located:
                # The user's classes may stand on either side of arrowfeed's, so TRL's own method is the one to mark.
                name = compat.loss_method_of(stock)
                hooks.enter_context(replaced(stock, name, _marked(getattr(stock, name))))
            if self._is_located and self._token_losses is not None:
                hooks.enter_context(model.register_forward_hook(after_forward, with_kwargs=True))
            yield

    def trls_loss(self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Run TRL's own loss."""
        if self._is_in_trls_loss or not self._is_located:
            return compute(model, inputs, *args, **kwargs)
        assert self._trace is not None
        if self._is_handed_over and torch.is_grad_enabled() and not callable(self._trainer.compute_loss_func):
            _check_the_loss(self._trainer)
        with replaced(self, "_is_in_trls_loss", True):
            # Without a gradient, the user's code may ask for a pair's loss only to log it.
            if self._token_losses is not None or not torch.is_grad_enabled() or not self._holds_the_batch(inputs):
                return compute(model, inputs, *args, **kwargs)
            result, self._pair_losses = compute_preference_loss(
                self._trainer,
                lambda model: compute(model, inputs, *args, **kwargs),
                model,
                inputs,
                examples=len(self._trace.origins),
                weights=self._trace.weights,
            )
            self._note_weighted(result[0] if isinstance(result, tuple) else result)
            return result

    def _take_token_losses(self, kwargs: dict[str, Any], outputs: Any) -> None:
        assert self._token_losses is not None
        if kwargs.get("fused_lm_head") and kwargs.get("shift_labels") is None and self._holds_the_batch(kwargs):
            self._note_weighted(self._token_losses.take(outputs, is_trls_loss=self._is_in_trls_loss))

    def _note_weighted(self, tensor: Tensor | None) -> None:
        """The user's loss may yet leave the tensor unused. One gradient settles that, as they may skip some batches."""
        state = self._trainer._arrowfeed
        if tensor is None or not self._has_weights:
            return
        self._was_weighted = True

        def note(gradient: Tensor | None) -> None:
            state.weights_reach_the_gradient |= gradient is not None

        if tensor.requires_grad and not state.weights_reach_the_gradient:
            tensor.register_hook(note)

    def _holds_the_batch(self, inputs: Mapping[str, Any]) -> bool:
        """A loss may change the ids or the labels in their places. Only if both are copies must the device be read."""
        pairs = [(own, given) for name, own in self._tokens.items() if isinstance(given := inputs.get(name), Tensor)]
        if not pairs or any(own.shape != given.shape for own, given in pairs):
            return False
        if any(own is given for own, given in pairs):
            return True
        return any(torch.equal(own.to(given.device), given) for own, given in pairs)

    def finish(self, *, was_a_step: bool) -> None:
        trace, by_token = self._trace, self._token_losses
        if trace is None:
            return
        was_unused = was_a_step and not self._trainer._arrowfeed.weights_reach_the_gradient
        if self._has_weights and not self._is_handed_over and (was_unused or not self._was_weighted):
            _refuse("your own loss does not come from TRL's `compute_loss` on the whole batch")
        if trace.counts:
            losses = (self._pair_losses,) if by_token is None else by_token.results()
            step_losses(self._trainer).add(
                trace.origins, trace.lines, trace.trained_tokens, trace.mean_weights, *losses
            )


def _without(names: set[str], model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return args, {name: value for name, value in kwargs.items() if name not in names}
