"""Exact resume for a Trainer that reads a stream.

A stream that `StreamLoader` reads seeks to the position that each rank saves in every checkpoint. Any other is left to
Trainer's loader, so that each rank gets the batches of stock TRL, and is read again up to the checkpoint's step.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import transformers
from accelerate import skip_first_batches
from datasets import IterableDataset
from packaging.version import Version
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from arrowfeed.core.compat import replaced
from arrowfeed.core.errors import printable
from arrowfeed.planning.compat import mixture_behind
from arrowfeed.trainers.compat import SAVE_RANDOM_STATE, TrainerHooks, batching_of, restore_batch_size, splits_rows
from arrowfeed.trainers.stream_loader import ResumableStream, StreamLoader

STATE_VERSION = 1
_START_OVER = "or pass ignore_data_skip=True to start the stream from its beginning"


def train(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    checkpoint = args[0] if args else kwargs.pop("resume_from_checkpoint", None)
    if checkpoint is True and (checkpoint := last_complete_checkpoint(trainer.args.output_dir)) is None:
        raise ValueError(f"{printable(str(trainer.args.output_dir))} holds no complete checkpoint to resume from.")
    trainer._resumed_checkpoint = Path(checkpoint) if checkpoint else None
    with _seeking_instead_of_skipping():
        return method(checkpoint, *args[1:], **kwargs)


def stream_dataloader(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    config, checkpoint = trainer.args, getattr(trainer, "_resumed_checkpoint", None)
    saved: Any = json.loads((checkpoint / TRAINER_STATE_NAME).read_text()) if checkpoint else None
    goes_on = checkpoint is not None and not config.ignore_data_skip
    if checkpoint is not None:
        restore_batch_size(trainer)
    if isinstance(trainer, StreamResumeMixin):
        stream = trainer._train_stream()
    else:
        stream = _stream_of_trl(trainer, checkpoint if goes_on else None)
    if stream is None:
        trainer._stream_loader, loader = None, method(*args, **kwargs)
        if goes_on and not has_length(loader):
            return ReplayedLoader(loader, saved["global_step"], config.gradient_accumulation_steps)
        return loader
    trainer._stream_loader = loader = StreamLoader(
        stream,
        *batching_of(trainer),
        num_workers=config.dataloader_num_workers,
        prefetch_factor=config.dataloader_prefetch_factor,
        pin_memory=config.dataloader_pin_memory and config.device.type != "cpu",
        multiprocessing_context=getattr(config, "dataloader_multiprocessing_context", None),
    )
    if checkpoint is not None and saved["global_step"] >= config.max_steps > 0:
        return iter(())  # Trainer would take one step more than max_steps.
    if goes_on:
        loader.load_state_dict(_saved_position(checkpoint, config))
    return loader


def get_resumed_dataloader(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    loader = args[0] if args else kwargs["dataloader"]
    is_in_place = getattr(trainer, "_stream_loader", None) is not None or isinstance(loader, ReplayedLoader)
    return loader if is_in_place else method(*args, **kwargs)


def save_position(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
    """Trainer saves the random state on every rank, so each rank's position is saved with it."""
    method(*args, **kwargs)
    if (loader := getattr(trainer, "_stream_loader", None)) is not None:
        state = {"version": STATE_VERSION, **loader.state_dict(), "ranks": trainer.args.world_size}
        folder = Path(args[0] if args else kwargs["output_dir"])
        _position_file(folder, trainer.args).write_text(json.dumps(state))
    # That was each rank's last file. Trainer's state comes next, and so shows that the checkpoint is complete.
    trainer.accelerator.wait_for_everyone()


STREAM_HOOKS: dict[str, Callable[..., Any]] = {
    "train": train,
    "get_train_dataloader": stream_dataloader,
    "get_resumed_dataloader": get_resumed_dataloader,
    SAVE_RANDOM_STATE: save_position,
}
"""For each method of a trainer, what runs in its place. That gets the trainer, the method itself and its arguments."""


def install(owner: type, hooks: dict[str, Callable[..., Any]]) -> None:
    """Give a class a method for each hook, which passes the hook the method of the next base class."""

    def hooked(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return hooks[name](self, getattr(super(owner, self), name), args, kwargs)

        return method

    for name in hooks:
        setattr(owner, name, hooked(name))


class StreamResumeMixin(TrainerHooks):
    """For the trainers that are not TRL's."""

    def _train_stream(self) -> Any:
        """Return the stream of this rank's own rows, or None to leave `train_dataset` to Trainer."""
        raise NotImplementedError


install(StreamResumeMixin, STREAM_HOOKS)


def _stream_of_trl(trainer: Any, checkpoint: Path | None) -> ResumableStream | None:
    """Return this rank's rows of a stream that is packed or mixed. Stock TRL has no such rows to agree with."""
    report, stream = trainer.prepare_reports.get("train"), trainer.train_dataset
    if report is None or not isinstance(stream, IterableDataset):
        return None
    if not report.row_capacity and mixture_behind(stream) is None:
        return None
    bases: list[Any] = [base for base in type(trainer).mro() if issubclass(base, Trainer)]
    if any(base.get_train_dataloader.__module__.startswith("trl.") for base in bases):
        return None  # A trainer that generates has a loader that repeats its prompts.
    is_stock = not any(base.__module__.startswith("arrowfeed.") for base in bases)
    has_no_position = checkpoint is not None and not any(checkpoint.glob("stream_state_*.json"))
    if has_no_position and (is_stock or not report.row_capacity):
        return None  # 0.2.0 left unpacked streams to Trainer, and under `enable()` all. Such a run has to go on so.
    if splits_rows(trainer):
        return None  # Several ranks must get the same rows, which accelerate's loader sees to.
    return ResumableStream(stream, trainer.args.process_index, trainer.args.world_size)


def _saved_position(checkpoint: Any, config: Any) -> dict[str, Any]:
    file, workers = _position_file(checkpoint, config), max(1, config.dataloader_num_workers)
    try:
        state = json.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{printable(str(file))} is missing or damaged. Resume with the same number of processes from a "
            f"checkpoint that has it, {_START_OVER}."
        ) from error
    if state.get("version") != STATE_VERSION:
        raise ValueError(
            f"The stream position has format {state.get('version')}, and this arrowfeed reads {STATE_VERSION}. "
            f"Resume with the release that saved it, {_START_OVER}."
        )
    if state["ranks"] != config.world_size:
        raise ValueError(
            f"{printable(str(checkpoint))} was saved by {state['ranks']} process(es), and this run has "
            f"{config.world_size}. Resume with the same number, {_START_OVER}."
        )
    if len(state["workers"]) != workers:
        raise ValueError(
            f"The stream was read by {len(state['workers'])} loader worker(s), and now by {workers}. "
            f"Resume with the same dataloader_num_workers, {_START_OVER}."
        )
    return state


def _position_file(checkpoint: Path, config: Any) -> Path:
    return checkpoint / f"stream_state_{config.process_index}.json"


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
