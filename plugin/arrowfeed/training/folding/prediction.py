"""What folding and planned steps will save, worked out before there is a model."""

from typing import Any

import numpy as np

from arrowfeed.rows.folding import plan_fold
from arrowfeed.rows.passes import Limits, Planner
from arrowfeed.training.examples import Collate, RememberingCollator

_PREDICTED_BATCHES, _FEWEST_STEPS = 100, 8


def predicted_share(dataset: Any, collate: Collate, args: Any, limits: Limits | None, *, shuffles: bool) -> float:
    """Return the tokens that would be computed over those of the padded micro-batches, from a sample of steps.

    With `limits`, each step is planned into passes. `collate` is TRL's collator.
    """
    if "seq_lengths" in dataset.column_names:  # Packed rows are not folded.
        return 1.0
    size = args.per_device_train_batch_size
    accumulation = 1 if limits is None else args.gradient_accumulation_steps
    order = np.random.default_rng(0).permutation(len(dataset)) if shuffles else np.arange(len(dataset))
    starts = np.random.default_rng(0).permutation(np.arange(0, len(dataset), size * accumulation))
    computed = padded = 0
    for start in starts[: max(_FEWEST_STEPS, _PREDICTED_BATCHES // accumulation)]:
        rows = dataset.select(order[start : start + size * accumulation], keep_in_memory=True).to_list()
        batches: list[Any] = [RememberingCollator(collate)(rows[at : at + size]) for at in range(0, len(rows), size)]
        padded += sum(ids.size for batch in batches for ids, _ in _forward_passes(batch))
        if limits is not None:
            planner = Planner([each.example for batch in batches for each in batch.drawn], limits)
            batches = [collate([rows[at] for at in members]) for members in planner.plan(planner.fewest)]
        computed += sum(_computed(*each, limits) for batch in batches for each in _forward_passes(batch))
    return computed / padded


def _forward_passes(batch: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the ids and the mask of each. KTO makes a second pass for its KL term."""
    prefixes = [prefix for prefix in ("", "KL_") if f"{prefix}input_ids" in batch]
    return [(batch[f"{prefix}input_ids"].numpy(), batch[f"{prefix}attention_mask"].numpy()) for prefix in prefixes]


def _computed(ids: np.ndarray, mask: np.ndarray, limits: Limits | None) -> int:
    fold = plan_fold(ids, mask)
    is_over_budget = limits is not None and limits.tokens is not None and ids.size > limits.tokens
    return len(fold.sources) if fold and (fold.saves_enough or is_over_budget) else ids.size
