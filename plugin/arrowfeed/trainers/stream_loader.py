"""Batches from a stream, with a position from which they resume exactly.

A stream here is a torch IterableDataset with a JSON-able `state_dict()` and a `load_state_dict()`. It gives each rank
and each loader worker its own rows. Workers read ahead, so every batch carries the position just after it, and the
loader keeps the position of the last batch it handed over from each worker. A stream that ends starts its next epoch
inside the loader: Trainer sees a single endless epoch, and no rank runs out before another.

A stream of one shard, such as a mixture, cannot be divided. One worker reads it, and the others collate its batches.
"""

import json
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, cycle, islice
from typing import Any

import datasets
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from arrowfeed.core.errors import DataError, warn_on_this_rank
from arrowfeed.io.compat import can_seek, set_own_epoch

_MOST_EMPTY_EPOCHS = 100

Position = dict[str, Any]


class ResumableStream(IterableDataset):
    """One rank's rows of a `datasets` stream. It seeks if it can, and otherwise reads the epoch again up to its row."""

    def __init__(self, stream: datasets.IterableDataset, rank: int = 0, ranks: int = 1) -> None:
        self._stream = split_dataset_by_node(stream, rank, ranks) if ranks > 1 else stream
        self.unsplit = ResumableStream(stream) if ranks > 1 else None
        self.has_one_shard = stream.num_shards == 1
        self._seeks, self._rows = can_seek(stream), 0
        self._start: Position = {}

    def set_epoch(self, epoch: int) -> None:
        set_own_epoch(self._stream, epoch)  # Each worker reaches the end of its own rows at its own time.

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # 0.1.0 and 0.2.0 saved the state of other steps, under another key. Their count of rows still holds.
        state, self._rows, self._start = self._start.get("state"), self._start.get("rows", 0), {}
        self._stream.load_state_dict(state)
        for row in islice(self._stream, 0 if state else self._rows, None):
            self._rows += 1
            yield row

    def state_dict(self) -> Position:
        return {"rows": self._rows, "state": self._stream.state_dict() if self._seeks else None}

    def load_state_dict(self, state: Position) -> None:
        self._start = state


class StreamLoader:
    """Endless batches from a stream, with a `state_dict` that is exact whatever the workers have read ahead."""

    def __init__(self, dataset: Any, batch_size: int, collate_fn: Callable[[list], Any], **loader_options: Any) -> None:
        self.dataset, self.batch_size, self.collate_fn = dataset, batch_size, collate_fn
        self.loader_options = loader_options
        self.positions: list[Position | None] = [None] * max(1, loader_options.get("num_workers", 0))
        self.next_worker, self.is_unsplit = 0, False

    def __iter__(self) -> Iterator[Any]:
        if not self.is_unsplit:
            yield from self._batches(self.dataset)
            self.positions, self.next_worker, self.is_unsplit = [None] * len(self.positions), 0, True
        # A rank that has no rows of its own must still take every step, or the others would wait for it.
        if (unsplit := getattr(self.dataset, "unsplit", None)) is not None:
            warn_on_this_rank("The stream is too short to give each rank rows of its own, so some ranks share rows.")
            yield from self._batches(unsplit)
        raise DataError("The training stream gives no rows. Check its source, its filters and the report's `dropped`.")

    def _batches(self, stream: Any) -> Iterator[Any]:
        """They end only if no worker has any rows."""
        workers = len(self.positions)
        readers = 1 if getattr(stream, "has_one_shard", False) else workers
        arrivals = iter(self._loader(stream, readers))
        # DataLoader always asks worker 0 first, but a resumed run may have stopped in the middle of a round.
        waiting: list[deque] = [deque() for _ in range(workers)]
        idle = set(range(readers, workers))
        for worker in islice(cycle(range(workers)), self.next_worker, None):
            if worker in idle:
                continue
            while not waiting[worker]:
                sender, *message = next(arrivals)
                waiting[sender].append(message)
            batch, position = waiting[worker].popleft()
            if position is not None:
                self.positions[worker], self.next_worker = json.loads(position), (worker + 1) % workers
                yield batch
                continue
            idle.add(worker)
            if len(idle) == workers:
                return

    def _loader(self, stream: Any, readers: int) -> DataLoader:
        # With a generator of its own, starting the workers does not move the one that dropout draws from.
        options = self.loader_options | {"batch_size": None, "collate_fn": _unchanged, "generator": torch.Generator()}
        starts, collators = list(self.positions), len(self.positions) - readers
        if not collators:
            return DataLoader(_WorkerBatches(stream, self.batch_size, self.collate_fn, starts), **options)
        # The rows pass through this process as bytes, which costs it only a copy.
        batches = _WorkerBatches(stream, self.batch_size, pickle.dumps, starts)
        reading = DataLoader(batches, **options | {"num_workers": readers, "pin_memory": False})
        # DataLoader asks its sampler for an iterator twice, and `chain` starts the reader only once.
        return DataLoader(_Collating(self.collate_fn), sampler=chain(reading), **options | {"num_workers": collators})

    def state_dict(self) -> dict[str, Any]:
        return {"next_worker": self.next_worker, "workers": list(self.positions), "is_unsplit": self.is_unsplit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.positions, self.next_worker = list(state["workers"]), state["next_worker"]
        self.is_unsplit = state.get("is_unsplit", False)


@dataclass
class _WorkerBatches(IterableDataset):
    """Yields the worker, a batch and the position after it as JSON. A worker without rows says so with None."""

    stream: Any
    batch_size: int
    collate_fn: Callable
    starts: list[Position | None]

    def __iter__(self) -> Iterator[tuple[int, Any, str | None]]:
        worker = info.id if (info := get_worker_info()) else 0
        rows = []
        for epoch, row in self._endless_rows(self.starts[worker]):
            rows.append(row)
            if len(rows) == self.batch_size:
                yield worker, self.collate_fn(rows), json.dumps({"epoch": epoch, "stream": self.stream.state_dict()})
                rows = []
        yield worker, None, None

    def _endless_rows(self, start: Position | None) -> Iterator[tuple[int, Any]]:
        latest = start["epoch"] if start else None  # The latest epoch in which this worker had rows.
        for epoch in count(latest or 0):
            if hasattr(self.stream, "set_epoch"):
                self.stream.set_epoch(epoch)
            if start and epoch == start["epoch"]:
                self.stream.load_state_dict(start["stream"])
            for row in self.stream:
                latest = epoch
                yield epoch, row
            # Each epoch deals the shards anew, so a worker of a short stream may have none of its rows for a while.
            if latest is None or epoch - latest > _MOST_EMPTY_EPOCHS:
                return


@dataclass
class _Collating(Dataset):
    """Its keys are what `_WorkerBatches` yields, with the rows of a batch as bytes."""

    collate_fn: Callable

    def __getitem__(self, message: tuple[int, Any, str | None]) -> tuple[int, Any, str | None]:
        worker, rows, position = message
        return worker, rows and self.collate_fn(pickle.loads(rows)), position


def _unchanged(message: Any) -> Any:
    return message
