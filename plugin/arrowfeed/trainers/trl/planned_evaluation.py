"""Evaluates a batch that is over `max_batch_tokens` in several passes, and gives the result of the whole batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from arrowfeed.core.compat import wrapped
from arrowfeed.core.names import IGNORED
from arrowfeed.hosts import compat
from arrowfeed.trainers.trl import budget
from arrowfeed.trainers.trl.loaders import traced_loader
from arrowfeed.trainers.trl.passes import Figures, PlannedPass, budget_of, running_a_pass
from arrowfeed.trainers.trl.traced_steps import following_steps
from arrowfeed.training.tree_batches import plain_tokens_in


def _is_planned(trainer: Any) -> bool:
    return not compat.generates(trainer) and budget_of(trainer) is not None


def _loader(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return traced_loader(trainer, lambda: method(*args, **kwargs), is_training=False, remembers=_is_planned(trainer))


def _loop(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    loader = args[0] if args else kwargs["dataloader"]
    traced_loader(trainer, lambda: loader, is_training=False, remembers=False)  # It may be the user's own.
    with following_steps(trainer, "prediction_step"), _planning(trainer):
        return method(*args, **kwargs)


def _planning(trainer: Any) -> AbstractContextManager[None]:
    return wrapped(trainer, "prediction_step", partial(_in_passes, trainer)) if _is_planned(trainer) else nullcontext()


EVALUATION_HOOKS: dict[str, Callable[..., Any]] = {
    "get_eval_dataloader": _loader,
    "get_test_dataloader": _loader,
    "evaluation_loop": _loop,
    compat.PRECOMPUTE: budget.precompute,
}
"""Each hook runs in the place of a trainer's method, and gets the trainer, the method itself and its arguments."""


def _in_passes(trainer: Any, step: Callable[..., Any], model: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the loss, the logits and the labels, as `prediction_step` does."""
    drawn = getattr(batch, "drawn", None)
    plan = budget.plan_with_all_ranks(trainer, drawn, "evaluation") if drawn else []
    if not drawn or len(plan) == 1:
        return step(model, batch, *args, **kwargs)

    figures, passes, results = Figures(trainer, "eval"), [], []
    for members in plan:
        # A rank that has run out of examples repeats one, and forgets the result.
        rows = [drawn[at] for at in members] or drawn[:1]
        each = budget.collated_pass(trainer, rows, counts=len(members) > 0, is_training=False)
        with figures.of(each), running_a_pass(trainer):
            result = step(model, each.inputs, *args, **kwargs)
        if len(members):
            passes.append(each)
            results.append(result)
    figures.log(1, plain_tokens_in(batch))

    losses, *outputs = zip(*results, strict=True)
    whole = partial(
        _as_one_batch, batch, plan[: len(passes)], getattr(trainer, "padding_free", False) or drawn[0].is_tree
    )
    return _mean_loss(trainer, passes, losses), *map(whole, outputs)


def _mean_loss(trainer: Any, passes: list[PlannedPass], losses: Sequence[Any]) -> Tensor | None:
    if any(loss is None for loss in losses):
        return None
    counts = [each.trained_tokens if compat.is_a(trainer, "SFTTrainer") else each.examples for each in passes]
    return torch.stack([loss * count for loss, count in zip(losses, counts, strict=True)]).sum() / max(1, sum(counts))


def _as_one_batch(batch: Any, plan: list[np.ndarray], is_joined: bool, parts: Sequence[Any]) -> Any:
    """Put the passes' logits or labels where the whole batch has them."""
    if parts[0] is None:
        return None
    if not isinstance(parts[0], Tensor):
        return tuple(_as_one_batch(batch, plan, is_joined, own) for own in zip(*parts, strict=True))
    examples, width = len(batch.drawn), batch["input_ids"].shape[1]
    if is_joined:
        lengths = [len(each.example.sequences[0]) for each in batch.drawn]
        pieces: dict[int, Tensor] = {}
        for members, part in zip(plan, parts, strict=True):
            own = [lengths[at] for at in members]
            pieces.update(zip(members, part[:, : sum(own)].split(own, dim=1), strict=True))
        return _widened(torch.cat([pieces[at] for at in range(examples)], dim=1), width)

    if parts[0].ndim > 2 or not parts[0].is_floating_point():  # A reward model's scores have no columns of tokens.
        parts = [_widened(part, width) for part in parts]
    sides = len(parts[0]) // len(plan[0])
    rows = np.concatenate([members + side * examples for members in plan for side in range(sides)])
    return torch.cat(list(parts))[torch.from_numpy(rows.argsort())]


def _widened(values: Tensor, width: int) -> Tensor:
    """Pad as Trainer does when it joins batches of different widths."""
    return pad(values, (0, 0) * (values.ndim - 2) + (0, width - values.shape[1]), value=IGNORED)
