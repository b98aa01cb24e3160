"""Gives every rank and micro-batch of an optimizer step about the same work, without changing the step's examples."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
from datasets import Dataset
from torch.utils.data import BatchSampler

from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.core.tables import lengths_of
from arrowfeed.engine.stored import StoredDataset
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.rows.balancing import cost_of, deal
from arrowfeed.tokens.prefixes import common_lengths
from arrowfeed.training.shard_order import ShardOrder

TOKEN_COLUMNS = ("input_ids", "seq_lengths", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids")
_BYTES_AT_ONCE = 2**24

Costs = Callable[[np.ndarray], np.ndarray]
"""Gives the costs of the rows with these numbers."""


class BalancedBatches(BatchSampler):
    """The batches of all ranks, in the order in which accelerate hands them out: one to each rank in turn."""

    def __init__(self, batches: BatchSampler, costs: Costs, ranks: int, accumulation: int, *, pads: bool) -> None:
        """With `pads`, accelerate would fill the last round of batches with the epoch's first examples."""
        super().__init__(batches.sampler, batches.batch_size, batches.drop_last)
        self._costs, self._ranks, self._accumulation, self._pads = costs, ranks, accumulation, pads

    def __iter__(self) -> Iterator[list[int]]:
        examples, size = iter(self.sampler), self.batch_size
        if isinstance(self.sampler, ShardOrder):
            # A resumed run passes over these rows unread, and asking for their costs would download them.
            yield from BatchSampler(list(islice(examples, self.sampler.rows_passed_over())), size, self.drop_last)
        round_size, opening = self._ranks * size, None
        while step := list(islice(examples, round_size * self._accumulation)):
            opening = opening or step[:round_size]
            if self._pads and not self.drop_last:
                step += islice(cycle(opening), -len(step) % round_size)
            whole, rest = np.split(np.array(step), [len(step) // round_size * round_size])
            dealt = whole[deal(self._costs(whole), len(whole) // size)].tolist() if len(whole) else []
            unbalanced = BatchSampler(rest.tolist(), size, self.drop_last)
            yield from chain(dealt, unbalanced)


def example_costs(dataset: Dataset, config: Any, max_length: int | None) -> Costs:
    """Estimate the costs of prepared rows of any trainer, if they are packed or folded.

    Rows in a bucket are measured when their step is drawn, in the shards that have been fetched for that step.
    """
    columns = [name for name in TOKEN_COLUMNS if name in dataset.column_names]
    measure = partial(_costs, even=break_even(config), limit=max_length or np.inf)
    if isinstance(dataset, StoredDataset):
        return lambda rows: measure(dataset.take_here(rows, columns))
    stored = DatasetRows(dataset, columns)
    return np.concatenate([measure(stored.read(*bounds)) for bounds in stored.cut(_BYTES_AT_ONCE, 1)]).take


def break_even(config: Any) -> float:
    """Return the length at which a layer's attention takes as many multiplications as its weights do."""
    config = config.get_text_config()
    heads, hidden = config.num_attention_heads, config.hidden_size
    width = getattr(config, "head_dim", None) or hidden // heads
    projections = 2 * width * (heads + (getattr(config, "num_key_value_heads", None) or heads))
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 3 * hidden
    experts = getattr(config, "num_experts_per_tok", None) or 1
    return hidden * (projections + 3 * float(np.mean(inner)) * experts) / (heads * width)


def _costs(table: Any, even: float, limit: float) -> np.ndarray:
    if "seq_lengths" in table.column_names:
        documents = Ragged.from_arrow(table["seq_lengths"])
        return np.diff(offsets_of(cost_of([documents.values], 0, even).astype(np.int64))[documents.offsets])
    lengths = {name: lengths_of(table[name]) for name in table.column_names}
    prompt = shared = lengths.pop("prompt_ids", 0)
    if "chosen_ids" in lengths:
        shared = prompt + common_lengths(*(Ragged.from_arrow(table[name]) for name in ("chosen_ids", "rejected_ids")))
    return cost_of([np.minimum(prompt + own, limit) for own in lengths.values()], np.minimum(shared, limit), even)
