"""Logs a run's loss by source and by part, and writes its examples to `output_dir`.

The ranks exchange their losses only where Trainer has them wait for each other anyway: at a log and at a checkpoint.
The first rank writes the examples of all, so the nodes need no shared disk.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from accelerate.utils import gather_object
from huggingface_hub import HfApi
from transformers import TrainerCallback

from arrowfeed.core.compat import replaced, wrapped
from arrowfeed.core.errors import warn
from arrowfeed.core.names import ChatPart
from arrowfeed.inspection.run_files import EXAMPLE_FILES, EXAMPLES_FOLDER, ExampleWriter
from arrowfeed.io.provenance import Origin, origins_in
from arrowfeed.trainers.compat import AFTER_A_STEP, SAVE_CHECKPOINT, ranks_with_same_rows, run_folder
from arrowfeed.trainers.trl.step_losses import step_losses

_ATTEMPTS = "arrowfeed_examples"
"""In a trainer's state, the name of each attempt that led to it, with the step from which that attempt went on."""
_MOST_QUEUED_STEPS = 1000
_SECONDS_BETWEEN_WRITES = 10.0
_PART_KEYS = {
    ChatPart.REASONING: "loss/reasoning",
    ChatPart.TOOL_CALL: "loss/tool_calls",
    ChatPart.ANSWER: "loss/answers",
}


def _log_key(alias: str) -> str:
    """TRL has an `aux_loss` of its own, and loggers file a key under evaluation if it begins with eval_ or test_."""
    key = f"{alias}_loss"
    return f"source/{key}" if alias == "aux" or key.startswith(("eval_", "test_")) else key


class RunRecord(TrainerCallback):
    """It lasts for one call of `train`."""

    def __init__(self, trainer: Any, trial: Any) -> None:
        self._trainer, self._search_trial, self._queue = trainer, trial, step_losses(trainer)
        self._writer: ExampleWriter | None = None
        self._origins: dict[int, Origin] = {}
        self._seen_origins: set[int] = set()
        self._aliases: set[str] = set()
        self._sums: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        """For each key of the next log, the sum of its losses and their number."""
        self._collected_step, self._written_at, self._has_warned = 0, -np.inf, False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """`auto_find_batch_size` may begin several times."""
        self._queue.take()
        self._sums.clear()
        self._queue.step, self._collected_step = state.global_step + 1, state.global_step
        attempt = gather_object([uuid.uuid4().hex[:12]])[0]  # Each node may save a checkpoint of its own.
        attempts = [*state.stateful_callbacks.get(_ATTEMPTS, []), [attempt, state.global_step]]
        state.stateful_callbacks[_ATTEMPTS] = attempts
        if self._trainer._arrowfeed.later_settings.record_examples and state.is_world_process_zero:
            folder = Path(run_folder(self._trainer, self._search_trial), EXAMPLES_FOLDER)
            # An attempt counts up to the step from which the next one went on.
            earlier = {name: step for (name, _), (_, step) in pairwise(attempts)}
            self._writer = ExampleWriter(folder, attempt, self._trainer._arrowfeed.kind.name, earlier)
            self._write()
        self._written_at = -np.inf

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._collect()
        self._write()

    def after_a_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Trainer logs, evaluates and saves in `method`. By now every callback has had its say on which."""
        trainer = self._trainer
        if trainer.control.should_log or trainer.state.global_step - self._collected_step >= _MOST_QUEUED_STEPS:
            self._collect()
            if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
                self._write()
        self._queue.step = None
        with wrapped(trainer, "log", self._log):
            result = method(*args, **kwargs)
        self._queue.step = trainer.state.global_step + 1
        return result

    def save_checkpoint(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The examples come first, so that they are there whenever the checkpoint is."""
        self._collect()
        self._write()
        return method(*args, **kwargs)

    def close(self) -> None:
        """After an error, the last steps are the ones to look at. Other ranks cannot be asked for theirs then."""
        self._queue.step = None
        with suppress(RuntimeError):  # The device may be what has failed.
            left = self._queue.take().examples
            if self._trainer.args.world_size == 1:
                self._keep(left)
        self._write()

    def _log(self, log: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:
            logs.update({key: float(total / count) for key, (total, count) in sorted(self._sums.items()) if count})
            self._sums.clear()
        return log(logs, *args, **kwargs)

    def _collect(self) -> None:
        if self._collected_step == self._trainer.state.global_step:
            return
        self._collected_step = self._trainer.state.global_step
        collected = self._queue.collect(ranks_with_same_rows(self._trainer))
        self._keep(collected.examples)
        self._add_sources(collected.examples[collected.examples["has_loss"]])
        for part, key in _PART_KEYS.items():
            self._sums[key] += collected.parts[:, part]

    def _keep(self, examples: np.ndarray) -> None:
        if new := set(np.unique(examples["origin"]).tolist()) - self._seen_origins:
            self._seen_origins |= new
            self._look_up(new)
        if self._writer is not None:
            self._writer.add(examples)

    def _look_up(self, numbers: set[int]) -> None:
        """Every rank is asked, because each may read its own copy of a file, under another path and number."""
        if not numbers <= self._origins.keys():  # A stream may name its files only as it comes to them.
            self._origins.update(origins_in(self._trainer.train_dataset))
        for known in gather_object([{number: self._origins[number] for number in numbers & self._origins.keys()}]):
            self._origins.update(known)
        self._aliases = {origin.source for origin in self._origins.values() if origin.source}

    def _add_sources(self, examples: np.ndarray) -> None:
        """SFT's loss is a mean over tokens, and that of the others a mean over examples."""
        state = self._trainer._arrowfeed
        if not state.lists_sources and len(self._aliases) < 2:
            return
        counts = examples["trained_tokens"].astype(float) if state.kind.name == "sft" else np.ones(len(examples))
        numbers, owners = np.unique(examples["origin"], return_inverse=True)
        sums = np.stack([np.bincount(owners, counts * examples["loss"]), np.bincount(owners, counts)], axis=1)
        for number, own in zip(numbers.tolist(), sums, strict=True):
            if (origin := self._origins.get(number)) is not None and origin.source:
                self._sums[_log_key(origin.source)] += own

    def _write(self) -> None:
        self._written_at = time.monotonic()
        if self._writer is None:
            return
        try:
            self._writer.write(self._origins)
        except OSError as error:
            if not self._has_warned:
                warn(
                    f"The examples of the steps cannot be written to {self._writer.folder} ({error}). Training goes "
                    "on, and they are written once that is possible. record_examples=False turns them off."
                )
            self._has_warned = True


@contextmanager
def recording(trainer: Any, trial: Any) -> Iterator[None]:
    """Run `train` inside this block. `trial` is that of a search for hyperparameters, which has its own folder."""
    with ExitStack() as patches:
        patches.enter_context(_not_uploading_examples())
        if not trainer._arrowfeed.kind.generates:
            record = RunRecord(trainer, trial)
            trainer.add_callback(record)
            patches.callback(trainer.remove_callback, record)
            patches.callback(record.close)
            patches.enter_context(wrapped(trainer, AFTER_A_STEP, record.after_a_step))
            patches.enter_context(wrapped(trainer, SAVE_CHECKPOINT, record.save_checkpoint))
        yield


def push_without_examples(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    with _not_uploading_examples():
        return method(*args, **kwargs)


@contextmanager
def _not_uploading_examples() -> Iterator[None]:
    """Trainer uploads all of `output_dir`, and the examples name files on the user's machines."""
    owner: Any = transformers.trainer if hasattr(transformers.trainer, "upload_folder") else HfApi
    upload = owner.upload_folder

    def upload_the_rest(*args: Any, ignore_patterns: list[str] | str | None = None, **kwargs: Any) -> Any:
        ignored = [ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns or []
        return upload(*args, ignore_patterns=[*ignored, EXAMPLE_FILES], **kwargs)

    with replaced(owner, "upload_folder", upload_the_rest):
        yield
