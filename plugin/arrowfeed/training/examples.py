"""Batches that know their examples: their trace, and their rows, so that a step can be collated again in other groups.

Any collator works that way, since it is only ever given a list of rows. The examples are measured where the collator
runs, on its tensors, before those move to a device.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import BatchEncoding, BatchFeature

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import BRANCH_LENGTHS, BRANCH_STARTS, IGNORED, IMAGE_REFS, TRACE, TREE_IDS
from arrowfeed.rows.passes import Example, rounded_up
from arrowfeed.training.batch_trace import BatchTrace, pair_trace, token_trace
from arrowfeed.training.collators import has_weights
from arrowfeed.training.images import ImageCollator
from arrowfeed.training.kept_columns import kept_inputs
from arrowfeed.training.tree_batches import TreeCollator, forest_in

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class DrawnRow:
    """A row as the collator was given it."""

    row: Any
    example: Example
    may_fold: bool
    """Whether a batch of such rows is known to be one that folding takes."""
    token_weight: float | None = None
    """The weight of each of its trained tokens, if it may share a pass with rows that have another."""

    @property
    def is_tree(self) -> bool:
        return self.example.starts is not None


class BatchOfRows(dict):
    """A collator's batch. To any other code it is a plain dict."""

    trace: BatchTrace | None = None
    drawn: Sequence[DrawnRow] = ()
    trained_tokens = 0
    collated_as: type = dict
    """The class of the batch that the collator gave, which is what the user's code gets in a step."""

    def __getattr__(self, name: str) -> Any:
        """The collator may have given one of transformers' mappings, whose keys are also attributes."""
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def holding(self, inputs: Mapping[str, Any]) -> "BatchOfRows":
        """Return a batch of the same examples with these inputs."""
        batch = BatchOfRows(inputs)
        vars(batch).update(vars(self))
        return batch

    def to(self, device: Any, non_blocking: bool = False) -> "BatchOfRows":
        """accelerate moves a batch by this method if it has one, and otherwise makes a new dict."""
        return self.holding(send_to_device(dict(self), device, non_blocking))


@dataclass(frozen=True)
class TracingCollator:
    """Gives a batch its trace and its kept columns. The collator inside sees neither."""

    collate: Collate
    is_sft: bool = False
    is_training: bool = False
    """Evaluation is unweighted, and needs no trace."""
    columns: tuple[str, ...] = ()
    hidden: frozenset[str] = frozenset({TRACE})
    weighted: Tensor | None = None
    """Whether the training rows are known to have weights. Of a stream's, the collator is the first to learn it."""

    def __call__(self, rows: Any) -> Any:
        if not (isinstance(rows, list) and rows and all(isinstance(row, Mapping) for row in rows)):
            return self.collate(rows)  # A user's loader may give anything.
        is_weighted = self.is_training and has_weights(rows)
        if is_weighted and self.weighted is not None:
            self.weighted.fill_(True)
        if self.weighted and not any(TRACE in row for row in rows):
            raise DataError(f"The rows were prepared with weights, but have lost their column {TRACE!r}. Keep it.")
        made = self.collate([self._shown(row) for row in rows])
        # A batch of the user's own class may have attributes that their loss needs.
        is_plain = type(made) in (dict, BatchOfRows, BatchEncoding, BatchFeature)
        if not (self.columns or (self.is_training and is_plain) or is_weighted):
            return made
        batch = as_batch(made if isinstance(made, Mapping) else {})
        trace = self._trace_of(rows, batch)
        if is_weighted and trace.owners is None:
            raise ValueError(
                "The rows have weights, but your collator moves or changes their tokens, so it is unknown which are "
                "whose. Keep the rows in their order and only pad, join or cut them, or remove the weights."
            )
        trace = trace if self.is_training else replace(trace, weights=None)
        if self.columns:
            self._add_columns(batch, kept_inputs(self.columns, rows, trace, by_token=self.is_sft))
        batch.trace = trace
        return batch

    def _shown(self, row: Any) -> Any:
        if self.hidden.isdisjoint(row):  # It may be of a class that the user's collator needs.
            return row
        return {name: value for name, value in row.items() if name not in self.hidden}

    def _trace_of(self, rows: list[Any], batch: BatchOfRows) -> BatchTrace:
        if not self.is_sft:
            return pair_trace(rows, batch, is_trls=is_trls(self))
        blank = _blank_image_of(self)
        added = 0 if blank is None or any(row.get(IMAGE_REFS) for row in rows) else len(blank)
        return token_trace(rows, batch, is_trls=is_trls(self), added_to_first=added)

    def _add_columns(self, batch: BatchOfRows, kept: dict[str, Any]) -> None:
        """The collator may give a column itself, as TRL's do `margin` and `label`."""
        for name, values in kept.items():
            if name in self.columns and getattr(batch.get(name), "ndim", 1) > 1:
                raise ValueError(f"keep_columns names {name!r}, which is an input of the model. Rename the column.")
            batch.setdefault(name, values)


@dataclass(frozen=True)
class RememberingCollator:
    collate: Collate

    def __call__(self, rows: list[Any]) -> BatchOfRows:
        if is_trls(self.collate):
            batch = as_batch(self.collate(rows))
            examples = _examples_in(batch, rows, self.collate)
        else:
            # It may order, pad and change its rows in any way, so each is measured alone.
            examples = [_example_of_whole(self.collate([dict(row)])) for row in rows]
            batch = as_batch(self.collate([dict(row) for row in rows]))
        may_fold = is_trls(self.collate) and "attention_mask" in batch and "position_ids" not in batch
        batch.drawn = [DrawnRow(row, example, may_fold) for row, example in zip(rows, examples, strict=True)]
        batch.trained_tokens = trained_tokens_in(batch)
        return batch


def as_batch(made: Any) -> BatchOfRows:
    if isinstance(made, BatchOfRows):
        return made
    batch = BatchOfRows(made)
    batch.collated_as = type(made)
    return batch


def is_trls(collate: Any) -> bool:
    """Return whether the collator is TRL's, with or without arrowfeed's images or trees."""
    return type(_for_text(collate)).__module__.startswith("trl.trainer.")


def trained_tokens_in(batch: Any) -> int:
    """Return how many tokens of a batch on the CPU are predicted and trained. A reward model has none."""
    if "labels" in batch:
        return int((batch["labels"][..., 1:] != IGNORED).sum())
    return int(batch["completion_mask"][..., 1:].sum()) if "completion_mask" in batch else 0


def _for_text(collate: Any) -> Any:
    while isinstance(collate, TracingCollator | ImageCollator | TreeCollator):
        collate = collate.collate
    return collate


def _blank_image_of(collate: Any) -> list[int] | None:
    """Return the tokens that the collator adds to the first row of a batch without images, if it adds any."""
    while isinstance(collate, TracingCollator | TreeCollator):
        collate = collate.collate
    return collate.expander.blank_ids if getattr(collate, "always_has_image", False) else None


def _examples_in(batch: Any, rows: list[Any], collate: Any) -> list[Example]:
    """TRL pads on the right, and puts the first answers of all pairs before the second."""
    if forest_in(batch) is not None:
        return [_example_of_tree(row) for row in rows]
    multiple = getattr(_for_text(collate), "pad_to_multiple_of", None)
    blank = _blank_image_of(collate)
    if "attention_mask" in batch:
        lengths = batch["attention_mask"].numpy().sum(axis=1)
        # They are copied, because a loader's worker frees a tensor's memory when it sends the batch.
        sequences = [ids[:length].copy() for ids, length in zip(batch["input_ids"].numpy(), lengths, strict=True)]
    else:
        sequences = [np.asarray(row["input_ids"]) for row in rows]
    examples = []
    for number, row in enumerate(rows):
        own = sequences[number :: len(rows)]
        width = rounded_up(max(map(len, own)), multiple)
        if blank is not None and not row.get(IMAGE_REFS):  # A pass of such rows gets a blank image.
            own = [np.append(ids, blank) for ids in own]
            width += rounded_up(len(blank), multiple)
        examples.append(Example(own, (width,), documents=row.get("seq_lengths")))
    return examples


def _example_of_tree(row: Any) -> Example:
    ids = np.array(row[TREE_IDS])
    return Example([ids], (len(ids),), documents=row[BRANCH_LENGTHS], starts=row[BRANCH_STARTS])


def _example_of_whole(batch: Any) -> Example:
    if "input_ids" not in batch:
        raise ValueError(
            f"max_batch_tokens and balance_ranks measure a batch by its `input_ids`, but your collator gives only "
            f"{', '.join(batch)}. Give the tokens that name, or leave out those settings."
        )
    ids = np.asarray(batch["input_ids"])
    return Example(list(ids.reshape(-1, ids.shape[-1])), (ids.shape[-1],))
