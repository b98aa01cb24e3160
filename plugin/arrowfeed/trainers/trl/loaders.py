"""Makes the batches of a trainer's loaders carry their trace, and their rows if the steps are planned.

It is the finished loader whose collator is wrapped. So a loader of the user's own is covered, and `data_collator` stays
the object that the user knows.
"""

from collections.abc import Callable
from typing import Any

import torch
from datasets import IterableDataset
from torch import Tensor
from transformers.trainer_utils import RemoveColumnsCollator

from arrowfeed.core.names import TRACE
from arrowfeed.hosts import compat
from arrowfeed.settings.options import column_names, read_setting
from arrowfeed.training.examples import RememberingCollator, TracingCollator


def kept_columns_of(trainer: Any) -> list[str]:
    return column_names(read_setting(trainer.args, "keep_columns", None)) or []


def weighted_flag(trainer: Any) -> Tensor:
    """Return whether the training rows are known to have weights, as a flag that a loader's workers can set too."""
    state = trainer._arrowfeed
    if state.weighted is None:
        state.weighted = torch.tensor(trainer.prepare_reports["train"].weighted > 0, device="cpu")
    if trainer.args.dataloader_num_workers and isinstance(trainer.train_dataset, IterableDataset):
        state.weighted.share_memory_()
    return state.weighted


def tracing(trainer: Any, collate: Any, *, is_training: bool) -> TracingCollator:
    columns = kept_columns_of(trainer)
    unused = set(columns) - set(compat.columns_for_collator(trainer)) if trainer.args.remove_unused_columns else ()
    return TracingCollator(
        collate,
        is_sft=compat.is_a(trainer, "SFTTrainer"),
        is_training=is_training,
        columns=tuple(columns),
        hidden=frozenset({TRACE, *unused}),
        weighted=weighted_flag(trainer) if is_training else None,
    )


def traced_loader(trainer: Any, make: Callable[[], Any], *, is_training: bool, remembers: bool) -> Any:
    """Return the loader that `make` gives. With `remembers`, batches of the trainer's collator keep their rows."""
    if compat.generates(trainer):
        return make()
    columns = kept_columns_of(trainer)
    if columns or (is_training and weighted_flag(trainer)):
        trainer.accelerator.dataloader_config.dispatch_batches = False  # It would hand on only the tensors.
    with compat.keeping_columns(trainer, [TRACE, *columns]):
        loader = make()
    owner, name = getattr(loader, "base_dataloader", loader), "collate_fn"
    if isinstance(getattr(owner, name, None), RemoveColumnsCollator):
        owner, name = getattr(owner, name), "data_collator"
    collate = getattr(owner, name, None)
    if collate is not None and not isinstance(collate, TracingCollator | RememberingCollator):
        traced = tracing(trainer, collate, is_training=is_training)
        setattr(owner, name, RememberingCollator(traced) if remembers and collate is trainer.data_collator else traced)
    return loader


def remembering_collator(trainer: Any) -> Any:
    """Return a collator that treats the dataset's rows as the loader of planned steps does."""
    remembering = RememberingCollator(tracing(trainer, trainer.data_collator, is_training=True))
    if not trainer.args.remove_unused_columns:
        return remembering
    return RemoveColumnsCollator(remembering, [*compat.columns_for_collator(trainer), TRACE, *kept_columns_of(trainer)])
