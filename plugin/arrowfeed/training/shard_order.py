"""The order in which a run reads rows that lie in a bucket, and the downloads that keep ahead of it.

Each pass shuffles the shards, takes them a few at a time, and shuffles the rows of those. The passes follow one another
without a gap, and an epoch is a whole number of global batches of them. So a step's examples depend only on the seed
and the size of the global batch, and not on the ranks or the loader's workers that share them.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, pairwise
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from arrowfeed.core.ragged import groups_of
from arrowfeed.engine.stored import StoredDataset

SHARDS_TOGETHER = 8
_DOWNLOADS_AT_ONCE = 4


class ShardOrder(Sampler):
    def __init__(self, dataset: StoredDataset, args: Any, steps_done: Callable[[], int]) -> None:
        """`steps_done` says where the run is. No other sign of the epoch reaches a sampler in every release."""
        self._shards, self._steps_done, self._skips = dataset.stored_shards, steps_done, not args.ignore_data_skip
        self._seed, self._rows = args.seed if args.data_seed is None else args.data_seed, len(dataset)
        self._shuffles = getattr(args, "train_sampling_strategy", "random") == "random"
        self._batch = global_batch(args)
        self._steps = max(1, self._rows // self._batch) if args.dataloader_drop_last else -(-self._rows // self._batch)
        if (positions := dataset.positions) is None:
            self._in_shard: dict[int, Any] = dict(enumerate(range(*own) for own in pairwise(self._shards.starts)))
        else:
            self._in_shard = groups_of(self._shards.owners(positions))
        self._is_in_order = positions is None or bool((np.diff(positions) > 0).all())

    def __len__(self) -> int:
        return self._steps * self._batch

    def _rows_passed_over(self) -> int:
        """Return how many of this epoch's rows a resumed trainer skips without reading them."""
        return self._steps_done() % self._steps * self._batch if self._skips else 0

    def __iter__(self) -> Iterator[int]:
        epoch = self._steps_done() // self._steps
        first, stop = epoch * len(self), (epoch + 1) * len(self)
        needed = first + self._rows_passed_over()
        if not (self._shuffles or self._is_in_order):  # Such rows come from any shard, which the loader then fetches.
            yield from (place % self._rows for place in range(first, stop))
            return
        pool, ahead = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "arrowfeed-download"), list[Future]()
        try:
            for (place, shards, seed), (end, following, _) in pairwise(self._groups_from(first // self._rows)):
                if place >= stop:
                    return
                if end > needed:
                    for download in ahead or self._fetching(pool, shards):
                        download.result()
                    ahead = self._fetching(pool, following) if end < stop else []
                rows = np.concatenate([np.asarray(self._in_shard[shard], np.int64) for shard in shards])
                rows = np.random.default_rng(seed).permutation(rows) if self._shuffles else rows
                yield from rows[max(0, first - place) : stop - place].tolist()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _groups_from(self, first_pass: int) -> Iterator[tuple[int, list[int], list[int]]]:
        """Yield for each group how many rows all passes have before it, its shards and its seed."""
        place, numbers = first_pass * self._rows, list(self._in_shard)
        for turn in count(first_pass):
            order = (
                np.random.default_rng([self._seed, turn]).permutation(numbers).tolist() if self._shuffles else numbers
            )
            # Of equal size, so that the last group does not draw on one shard alone.
            for at, shards in enumerate(np.array_split(order, -(-len(order) // SHARDS_TOGETHER))):
                yield place, shards.tolist(), [self._seed, turn, at]
                place += sum(len(self._in_shard[shard]) for shard in shards.tolist())

    def _fetching(self, pool: ThreadPoolExecutor, shards: list[int]) -> list[Future]:
        return [pool.submit(self._shards.shards[shard].tables) for shard in shards]


def global_batch(args: Any) -> int:
    """Return how many examples one optimizer step has."""
    parallelism = getattr(args, "parallelism_config", None)
    ranks = args.world_size // getattr(parallelism, "non_data_parallel_size", 1)
    ranks = 1 if args.accelerator_config.split_batches else ranks
    return args.train_batch_size * ranks * args.gradient_accumulation_steps


def order_for(trainer: Any, dataset: Any) -> ShardOrder | None:
    """Return None for rows that are on this machine, and for an order by length, which needs them all."""
    by_length = getattr(trainer.args, "train_sampling_strategy", "random") not in ("random", "sequential")
    if not isinstance(dataset, StoredDataset) or by_length or getattr(trainer.args, "group_by_length", False):
        return None
    return ShardOrder(dataset, trainer.args, lambda: trainer.state.global_step)
