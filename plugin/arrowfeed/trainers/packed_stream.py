"""A prepared `datasets` stream as one rank's own rows, with a position from which it resumes exactly."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import datasets
from datasets.distributed import split_dataset_by_node
from torch.utils.data import IterableDataset

from arrowfeed.io.compat import can_seek, set_own_epoch


def resumable_if_packed(trainer: Any) -> "ResumableStream | None":
    """Unpacked streams are left to Trainer, so that they give each rank the batches that stock TRL gives it."""
    report, stream = trainer.prepare_reports.get("train"), trainer.train_dataset
    if report is None or not report.row_capacity or not isinstance(stream, datasets.IterableDataset):
        return None
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        return None  # Several ranks must get the same rows, which accelerate's loader sees to.
    return ResumableStream(own_rows(stream, trainer.args))


def own_rows(stream: datasets.IterableDataset, args: Any) -> datasets.IterableDataset:
    return split_dataset_by_node(stream, args.process_index, args.world_size) if args.world_size > 1 else stream


class ResumableStream(IterableDataset):
    """Seeks where the source allows it, and otherwise reads the current epoch again up to the saved row."""

    def __init__(self, stream: datasets.IterableDataset) -> None:
        self._stream, self._seeks = stream, can_seek(stream)
        self._start: dict[str, Any] | None = None
        self._rows = 0

    def set_epoch(self, epoch: int) -> None:
        set_own_epoch(self._stream, epoch)  # Each worker reaches the end of its own rows at its own time.

    def __iter__(self) -> Iterator[dict[str, Any]]:
        start, self._start = self._start or {"rows": 0, "source": None}, None
        self._stream.load_state_dict(start["source"])
        self._rows = start["rows"]
        for row in islice(self._stream, 0 if start["source"] else self._rows, None):
            self._rows += 1
            yield row

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows, "source": self._stream.state_dict() if self._seeks else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = state
