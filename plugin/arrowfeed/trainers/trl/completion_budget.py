"""Where the trainers that generate cannot keep to `max_batch_tokens`. All that is known ahead is refused ahead."""

from typing import Any

import numpy as np
from datasets import Dataset

from arrowfeed.core.errors import DataError, printable, warn_on_this_rank
from arrowfeed.core.tables import lengths_of
from arrowfeed.engine.report import FAST
from arrowfeed.hosts import compat
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.route.prepare import PreparedRequest
from arrowfeed.route.request import SplitResult
from arrowfeed.rows.passes import Planner, rounded_up
from arrowfeed.settings.options import check_budget, read_setting
from arrowfeed.trainers.trl.completion_losses import obstacle_to_passes
from arrowfeed.trainers.trl.passes import budget_of
from arrowfeed.trainers.trl.regrouping import width_that_changes_positions

_BYTES_AT_ONCE = 2**24
_SHOWN_CHARACTERS = 200


def check_completion_budget(trainer: Any) -> None:
    """Raise if the trainer generates, and its steps cannot be planned within its budget."""
    if compat.generates(trainer) and budget_of(trainer) is not None and (reason := _obstacle_to_a_budget(trainer)):
        raise ValueError(f"max_batch_tokens cannot be used here: {reason}. Change that, or leave max_batch_tokens out.")


def _obstacle_to_a_budget(trainer: Any) -> str | None:
    if getattr(trainer, "loss_type", None) == "bnpo":
        return "loss_type 'bnpo' depends on who shares a micro-batch"
    if trainer.args.max_completion_length is None:
        return "without max_completion_length, a completion can have any length"
    if {"image", "images"} & set(getattr(trainer.train_dataset, "column_names", None) or ()):
        return "the data has images, which TRL prepares for each micro-batch"
    width = width_that_changes_positions(trainer.model.config)
    if trainer._arrowfeed.longest_prompt + trainer.args.max_completion_length >= width:
        return (
            f"the model's rotary embedding changes for a whole batch at {width:,} tokens, "
            "which the longest prompt and max_completion_length together reach"
        )
    return obstacle_to_passes(trainer)


def check_prompts(prepared: PreparedRequest, config: Any) -> int:
    """Raise if a prompt leaves no room for its completion. Return the length of the longest that was measured."""
    budget, longest = check_budget(read_setting(config, "max_batch_tokens", None)), 0
    if budget is None or config.max_completion_length is None:
        return longest
    # On some GPUs, TRL settles "auto" only once it has the model.
    multiple = None if config.pad_to_multiple_of == "auto" else config.pad_to_multiple_of
    completion = rounded_up(config.max_completion_length, multiple)
    if completion >= budget:
        raise ValueError(
            f"max_batch_tokens is {budget:,}, but a completion alone can have {completion:,} tokens. "
            "Raise max_batch_tokens, or lower max_completion_length."
        )
    for rows in prepared.splits:
        if rows.report.path != FAST or not isinstance(rows.dataset, Dataset):
            continue
        lengths = rounded_up(_prompt_lengths(rows.dataset), multiple)
        row = int(lengths.argmax())
        if too_long := np.count_nonzero(lengths + completion > budget):
            raise DataError(
                f"max_batch_tokens is {budget:,}, which leaves no room for {completion:,} tokens of completion after "
                f"{too_long:,} of the {rows.name} dataset's prompts. The longest is {_place_of(rows, row)}, "
                f"with {lengths[row]:,} tokens, and ends with {_end_of(rows.dataset[row]['prompt'])!r}. Raise "
                f"max_batch_tokens to {lengths[row] + completion:,}, lower max_completion_length, or remove such rows."
            )
        longest = max(longest, int(lengths[row]))
    return longest


def _prompt_lengths(dataset: Dataset) -> np.ndarray:
    stored = DatasetRows(dataset, ["prompt_ids"])
    return np.concatenate([lengths_of(stored.read(*bounds)["prompt_ids"]) for bounds in stored.cut(_BYTES_AT_ONCE, 1)])


def _place_of(rows: SplitResult, row: int) -> str:
    return f"prepared row {row}" if rows.locate is None else printable(rows.locate(row))


def _end_of(prompt: Any) -> str:
    """Many prompts start alike, so their ends tell them apart."""
    return str(prompt if isinstance(prompt, str) else prompt[-1].get("content"))[-_SHOWN_CHARACTERS:]


def warn_of_long_rows(trainer: Any, planner: Planner) -> None:
    """The prompts of a stream, and what tools or an environment add, are not known before training."""
    budget = budget_of(trainer)
    if budget is not None and planner.sizes.max(initial=0) > budget + 1:  # A folded row has a token for its padding.
        warn_on_this_rank(
            f"A prompt and its completion have more than max_batch_tokens={budget:,} tokens. Such a row runs in a "
            "pass of its own. Raise max_batch_tokens, or shorten the prompts or max_completion_length."
        )


def warn_of_unplanned(trainer: Any) -> None:
    if budget_of(trainer) is not None:
        warn_on_this_rank(
            "A batch of completions has images or other values that arrowfeed does not know, or is so wide that the "
            "model's rotary embedding changes. It runs as TRL has made it, and max_batch_tokens does not bound it."
        )
