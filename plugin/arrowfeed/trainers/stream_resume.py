"""Exact resume for a Trainer that reads a stream, by seeking instead of reading the stream again from its start.

A stream is a torch IterableDataset with a JSON-able `state_dict()` and a `load_state_dict()`. It gives each rank and
each loader worker its own rows. Workers read ahead, so every batch carries the position just after it, and the loader
keeps the position of the last batch it handed over from each worker. A stream that ends starts its next epoch inside
the loader: Trainer sees a single endless epoch, and no rank runs out before another.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import skip_first_batches
from packaging.version import Version
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from arrowfeed.core.compat import replaced
from arrowfeed.core.errors import DataError, printable
from arrowfeed.trainers.compat import TrainerHooks, restore_batch_size

STATE_VERSION = 1
_START_OVER = "or pass ignore_data_skip=True to start the stream from its beginning"

Position = dict[str, Any]


class StreamLoader:
    """Endless batches from a stream, with a `state_dict` that is exact whatever the workers have read ahead."""

    def __init__(self, dataset: Any, batch_size: int, collate_fn: Callable[[list], Any], **loader_options: Any) -> None:
        self.dataset, self.batch_size, self.collate_fn = dataset, batch_size, collate_fn
        self.loader_options = loader_options
        self.positions: list[Position | None] = [None] * max(1, loader_options.get("num_workers", 0))
        self.next_worker = 0

    def __iter__(self) -> Iterator[Any]:
        batches = _WorkerBatches(self.dataset, self.batch_size, self.collate_fn, list(self.positions))
        # With a generator of its own, starting the workers does not move the one that dropout draws from.
        loader = DataLoader(batches, None, collate_fn=_unchanged, generator=torch.Generator(), **self.loader_options)
        arrivals, workers = iter(loader), len(self.positions)
        # DataLoader always asks worker 0 first, but a resumed run may have stopped in the middle of a round.
        waiting: list[deque] = [deque() for _ in range(workers)]
        idle: set[int] = set()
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
                raise DataError("The stream gives this process no rows. Use more data, or fewer processes.")

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "next_worker": self.next_worker, "workers": list(self.positions)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise ValueError(
                f"The stream position has format {state.get('version')}, and this arrowfeed reads {STATE_VERSION}. "
                f"Resume with the release that saved it, {_START_OVER}."
            )
        if len(state["workers"]) != len(self.positions):
            raise ValueError(
                f"The stream was read by {len(state['workers'])} loader worker(s), and now by {len(self.positions)}. "
                f"Resume with the same dataloader_num_workers, {_START_OVER}."
            )
        self.positions, self.next_worker = list(state["workers"]), state["next_worker"]


class _WorkerBatches(IterableDataset):
    """(worker, batch, position after it as JSON). A worker that the stream gives no rows says so with None."""

    def __init__(self, stream: Any, batch_size: int, collate_fn: Callable, starts: list[Position | None]) -> None:
        self.stream, self.batch_size, self.collate_fn, self.starts = stream, batch_size, collate_fn, starts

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
        for epoch in count(start["epoch"] if start else 0):
            if hasattr(self.stream, "set_epoch"):
                self.stream.set_epoch(epoch)
            if start:
                self.stream.load_state_dict(start["stream"])
            had_rows, start = start is not None, None
            for row in self.stream:
                had_rows = True
                yield epoch, row
            if not had_rows:
                return


def _unchanged(message: Any) -> Any:
    return message


class StreamResumeMixin(TrainerHooks):
    """Saves each rank's stream position in every checkpoint, and seeks to it on resume. Other streams are replayed."""

    _stream_loader: StreamLoader | None = None
    _resumed_checkpoint: str | None = None

    def _train_stream(self) -> Any:
        """The stream of this rank's own rows, or None to leave `train_dataset` to Trainer."""
        raise NotImplementedError

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_complete_checkpoint(self.args.output_dir)
            if resume_from_checkpoint is None:
                raise ValueError(f"{printable(str(self.args.output_dir))} holds no complete checkpoint to resume from.")
        self._resumed_checkpoint = resume_from_checkpoint or None
        with _seeking_instead_of_skipping():
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if self._resumed_checkpoint is not None:
            restore_batch_size(self)
        if (stream := self._train_stream()) is None:
            return self._replaying_if_resumed(super().get_train_dataloader())
        args = self.args
        self._stream_loader = StreamLoader(
            stream,
            *self._batching(),
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        )
        if self._resumed_checkpoint is None:
            return self._stream_loader
        checkpoint = Path(self._resumed_checkpoint)
        if _steps_of(checkpoint) >= args.max_steps > 0:
            return iter(())  # Trainer would take one step more than max_steps.
        if not args.ignore_data_skip:
            self._stream_loader.load_state_dict(self._saved_position(checkpoint))
        return self._stream_loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._stream_loader is not None or isinstance(dataloader, ReplayedLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _replaying_if_resumed(self, loader: Any) -> Any:
        if self._resumed_checkpoint is None or self.args.ignore_data_skip or has_length(loader):
            return loader
        return ReplayedLoader(loader, _steps_of(Path(self._resumed_checkpoint)), self.args.gradient_accumulation_steps)

    def _write_rank_state(self, folder: str) -> None:
        if self._stream_loader is not None:
            state = {**self._stream_loader.state_dict(), "ranks": self.args.world_size}
            self._position_file(Path(folder)).write_text(json.dumps(state))

    def _saved_position(self, checkpoint: Path) -> dict[str, Any]:
        file = self._position_file(checkpoint)
        try:
            state = json.loads(file.read_text())
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{printable(str(file))} is missing or damaged. Resume with the same number of processes from a "
                f"checkpoint that has it, {_START_OVER}."
            ) from error
        if state["ranks"] != self.args.world_size:
            raise ValueError(
                f"{printable(str(checkpoint))} was saved by {state['ranks']} process(es), and this run has "
                f"{self.args.world_size}. Resume with the same number, {_START_OVER}."
            )
        return state

    def _position_file(self, checkpoint: Path) -> Path:
        return checkpoint / f"stream_state_{self.args.process_index}.json"


def _steps_of(checkpoint: Path) -> int:
    return json.loads((checkpoint / TRAINER_STATE_NAME).read_text())["global_step"]


def _seeking_instead_of_skipping() -> AbstractContextManager[Any]:
    """Releases of transformers without `get_resumed_dataloader` hand every loader to accelerate, to skip batches."""
    if hasattr(Trainer, "get_resumed_dataloader"):
        return nullcontext()

    def skip(loader: Any, batches: int) -> Any:
        if isinstance(loader, StreamLoader | ReplayedLoader):
            return loader
        rest = skip_first_batches(loader, batches)
        if hasattr(loader, "set_epoch"):  # That of `rest` does not reach the sampler, which would repeat epoch 0.
            setters = (loader.set_epoch, rest.set_epoch)
            rest.set_epoch = lambda epoch: [setter(epoch) for setter in setters]
        return rest

    return replaced(transformers.trainer, "skip_first_batches", skip)


def last_complete_checkpoint(output_dir: str) -> str | None:
    """The newest checkpoint, passing over one that a killed run left half written."""
    steps = {}
    for file in Path(output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}"):
        try:
            steps[json.loads(file.read_text())["global_step"]] = str(file.parent)
        except ValueError:
            continue
    return steps[max(steps)] if steps else None


STEPS_ON_LEFTOVERS = Version(transformers.__version__).release >= (5, 27, 1)
"""Whether Trainer makes an optimizer step of the batches that are left over at the end of a pass."""


class ReplayedLoader:
    """`loader`, after the batches of `steps` optimizer steps. Trainer counts passes from the one it resumes in."""

    def __init__(self, loader: Any, steps: int, accumulation: int) -> None:
        self._loader, self._steps, self._accumulation = loader, steps, accumulation
        self._earlier_passes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(self._earlier_passes + epoch)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        while self._steps:
            made, left = divmod(sum(1 for _ in islice(batches, self._steps * self._accumulation)), self._accumulation)
            made += STEPS_ON_LEFTOVERS and left > 0
            self._steps = self._steps - made if made else 0
            if self._steps:
                self._earlier_passes += 1
                self.set_epoch(0)
                batches = iter(self._loader)
        return batches
