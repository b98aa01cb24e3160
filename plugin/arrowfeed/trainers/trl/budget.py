"""Holds a trainer's rows against `max_batch_tokens`: plans them, collates a pass, and names one that is too large."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.core.compat import replaced
from arrowfeed.core.errors import DataError, printable
from arrowfeed.core.names import TRACE
from arrowfeed.io.provenance import origins_in
from arrowfeed.rows.passes import Limits, PassLayout, Planner
from arrowfeed.trainers.trl.loaders import remembering_collator, tracing
from arrowfeed.trainers.trl.passes import PlannedPass, budget_of, pass_limits
from arrowfeed.training.examples import DrawnRow, RememberingCollator, TracingCollator, as_batch, trained_tokens_in
from arrowfeed.training.folding.folding import remember_source
from arrowfeed.training.row_sizes import can_measure, tokens_of_rows
from arrowfeed.training.tree_batches import plain_tokens_in

_QUOTED_TOKENS = 20
_SIZES_TO_FILL_WITH = 32


def limits_for(trainer: Any, drawn: Sequence[DrawnRow], examples: int | None = None) -> Limits:
    """Return the limits of a pass of these rows."""
    limits = pass_limits(trainer, examples)
    if drawn[0].is_tree:
        return replace(limits, layout=PassLayout.JOINED, tokens=budget_of(trainer))
    if limits.layout is PassLayout.JOINED or all(each.may_fold for each in drawn):
        return limits
    return replace(limits, layout=PassLayout.PADDED)


def planner_for(trainer: Any, drawn: Sequence[DrawnRow], examples: int | None = None) -> Planner:
    return Planner([each.example for each in drawn], limits_for(trainer, drawn, examples))


def plan_with_all_ranks(trainer: Any, drawn: Sequence[DrawnRow], name: str) -> list[np.ndarray]:
    """Return as many passes as the other ranks do. A rank that runs out of examples gets empty ones at the end."""
    planner = planner_for(trainer, drawn)
    problem = _problem_with(trainer, drawn, planner, lambda: f"An example of the {name} data")
    counts, problems = zip(*gather_object([(planner.fewest, problem)]), strict=True)
    if any(problems):  # On all ranks, or the others would wait for this one.
        raise DataError(next(filter(None, problems)))
    plan = planner.plan(max(counts), even=len(counts) > 1)
    return plan + [np.empty(0, np.int64)] * (max(counts) - len(plan))


def collated_pass(
    trainer: Any, drawn: Sequence[DrawnRow], *, counts: bool = True, is_training: bool = True
) -> PlannedPass:
    """Collate these rows, and move them to the device. A pass that does not count has no weight in any result."""
    collate = tracing(trainer, trainer.data_collator, is_training=is_training)
    batch = as_batch(collate([each.row for each in drawn]))
    inputs = remember_source(batch.to(trainer.args.device, non_blocking=True), batch)
    if not counts:
        inputs.trace = inputs.trace and replace(inputs.trace, counts=False)
        return PlannedPass(inputs, 0.0, 0, 0, plain_tokens_in(batch))
    return PlannedPass(inputs, 1.0, len(drawn), trained_tokens_in(batch), plain_tokens_in(batch))


def check_sizes(trainer: Any, dataset: Any, name: str) -> np.ndarray | None:
    """Raise if a row is over the budget. Return the size of each, or None if they cannot be read ahead."""
    if not can_measure(dataset):
        return None
    sizes = tokens_of_rows(dataset, limits_for(trainer, drawn_rows(trainer, dataset, [0])).layout, trainer.args)
    largest = int(sizes.argmax())
    drawn = drawn_rows(trainer, dataset, [largest])

    def subject() -> str:
        return f"The largest example of the {name} data, {_place_of(dataset, largest)},"

    if problem := _problem_with(trainer, drawn, planner_for(trainer, drawn), subject):
        raise DataError(problem)
    return sizes


def rows_to_try(trainer: Any, sizes: np.ndarray, in_step: int) -> list[DrawnRow]:
    """Return the rows from which the fullest passes are made: the largest, the smallest, and some of every size."""
    order = np.argsort(sizes, kind="stable")
    between = order[np.linspace(0, len(order) - 1, _SIZES_TO_FILL_WITH).astype(int)]
    rows = np.unique(np.concatenate([order[:in_step], between, order[-in_step:]]))
    return drawn_rows(trainer, trainer.train_dataset, rows.tolist())


def drawn_rows(trainer: Any, dataset: Any, rows: Sequence[int]) -> list[DrawnRow]:
    """Return these rows as the trainer's loader would give them."""
    collate = remembering_collator(trainer)
    return [collate([dataset[row]]).drawn[0] for row in rows]


def precompute(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Score with the reference in batches that fit the budget. No row's score depends on its batch."""
    call = dict(zip(("dataset", "name", "batch_size"), args, strict=False)) | kwargs
    budget = budget_of(trainer)
    with replaced(trainer, "data_collator", TracingCollator(trainer.data_collator)):  # TRL gives it every column.
        if budget is None or not can_measure(call["dataset"]):
            return method(*args, **kwargs)
        sizes = tokens_of_rows(call["dataset"], PassLayout.PADDED, trainer.args)
        [largest] = RememberingCollator(trainer.data_collator)([call["dataset"][int(sizes.argmax())]]).drawn
        fitting = max(1, budget // _padded_size(largest))
        return method(call["dataset"], call["name"], min(call["batch_size"], fitting))


def _padded_size(drawn: DrawnRow) -> int:
    return len(drawn.example.sequences) * sum(drawn.example.widths)


def _problem_with(trainer: Any, drawn: Sequence[DrawnRow], planner: Planner, subject: Callable[[], str]) -> str | None:
    """Return what to say about the largest example if it is over the budget, and otherwise None."""
    # A row without padding is not folded, and so has no token that stands for padding.
    sizes = np.minimum(planner.sizes, [_padded_size(each) for each in drawn])
    largest, budget = int(sizes.argmax()), budget_of(trainer)
    if budget is None or sizes[largest] <= budget:
        return None
    # Examples often start alike, so the end tells them apart.
    ending = drawn[largest].example.sequences[0][-_QUOTED_TOKENS:].clip(min=0).tolist()
    text = printable(repr(tokenizer_of(trainer.processing_class).decode(ending)))
    is_pair = len(drawn[largest].example.sequences) > 1
    shorter = "prepare the data with a lower max_length" + ", of which a pair can need twice as much" * is_pair
    return (
        f"{subject()} computes {sizes[largest]:,} tokens alone, but max_batch_tokens is {budget:,}. It ends in {text}. "
        f"Raise max_batch_tokens to at least {sizes[largest]}, or {shorter}."
    )


def _place_of(dataset: Any, row: int) -> str:
    """Return the file and line of a row that holds one example."""
    trace = dataset.select_columns(TRACE).with_format(None)[row][TRACE] if TRACE in dataset.column_names else None
    origin = origins_in(dataset).get(trace["origin"][0]) if trace and len(trace["origin"]) == 1 else None
    if trace is None or origin is None or not origin.unit:
        return f"prepared row {row}"
    return printable(f"{origin.file} {origin.unit} {trace['line'][0]}".lstrip())
