"""Batches that remember their examples, so that a step can be collated again in other groups.

Any collator works that way, since it is only ever given a list of rows. The examples are measured where the collator
runs, on its tensors, before those move to a device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate.utils import send_to_device

from arrowfeed.core.names import BRANCH_LENGTHS, BRANCH_STARTS, IGNORED, IMAGE_REFS, TREE_IDS
from arrowfeed.rows.passes import Example, rounded_up
from arrowfeed.training.images import ImageCollator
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

    drawn: Sequence[DrawnRow] = ()
    trained_tokens = 0

    def to(self, device: Any, non_blocking: bool = False) -> "BatchOfRows":
        """accelerate moves a batch by this method if it has one, and otherwise makes a new dict."""
        moved = BatchOfRows(send_to_device(dict(self), device, non_blocking))
        moved.drawn, moved.trained_tokens = self.drawn, self.trained_tokens
        return moved


@dataclass(frozen=True)
class RememberingCollator:
    collate: Collate

    def __call__(self, rows: list[Any]) -> BatchOfRows:
        if is_trls(self.collate):
            batch = BatchOfRows(self.collate(rows))
            examples = _examples_in(batch, rows, self.collate)
        else:
            # It may order, pad and change its rows in any way, so each is measured alone.
            examples = [_example_of_whole(self.collate([dict(row)])) for row in rows]
            batch = BatchOfRows(self.collate([dict(row) for row in rows]))
        may_fold = is_trls(self.collate) and "attention_mask" in batch and "position_ids" not in batch
        batch.drawn = [DrawnRow(row, example, may_fold) for row, example in zip(rows, examples, strict=True)]
        batch.trained_tokens = trained_tokens_in(batch)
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
    return collate.collate if isinstance(collate, ImageCollator | TreeCollator) else collate


def _examples_in(batch: Any, rows: list[Any], collate: Any) -> list[Example]:
    """TRL pads on the right, and puts the first answers of all pairs before the second."""
    if forest_in(batch) is not None:
        return [_example_of_tree(row) for row in rows]
    multiple = getattr(_for_text(collate), "pad_to_multiple_of", None)
    needs_image = getattr(collate, "always_has_image", False)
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
        if needs_image and not row.get(IMAGE_REFS):  # A pass of such rows gets a blank image.
            own = [np.append(ids, collate.expander.blank_ids) for ids in own]
            width += rounded_up(len(collate.expander.blank_ids), multiple)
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
