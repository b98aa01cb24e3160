"""One cell: a feature through one interface, timed from the names of the model and the data until the rows are ready.

A stream is read to its end. A resumed run goes until its first step. No step computes anything.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import torch
import trl
import yaml

import arrowfeed
from arrowfeed.cli.main import main
from arrowfeed.route.kinds import KINDS
from benchmarks.cross.digests import digest_of_file, digest_of_rows
from benchmarks.cross.features import Feature
from benchmarks.cross.formats import Data
from benchmarks.harness import stopwatch

_ON_A_CPU = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
_BUILDERS = {".csv": "csv", ".txt": "text", ".parquet": "parquet", ".arrow": "arrow"}
_EARLIER = "earlier"
_STEPS_PER_MEGABYTE = 8
"""This puts a checkpoint about halfway through the data."""


def no_reward(completions: list, **_: Any) -> list[float]:
    return [0.0] * len(completions)


@dataclass(frozen=True, kw_only=True)
class Cell:
    """It runs in the folder of its data."""

    feature: Feature
    data: Data
    megabytes: float
    model: str
    output: str

    @property
    def checkpoint_step(self) -> int:
        return max(1, round(_STEPS_PER_MEGABYTE * self.megabytes))

    def ours(self, suffix: str, package: Any = arrowfeed) -> Any:
        return getattr(package, KINDS[self.feature.kind].title + suffix)

    def python_data(self) -> Any:
        """In Python a stream is an object and not a flag, except for a kind that reads its files itself."""
        if not self.feature.is_streamed or KINDS[self.feature.kind].reads_files:
            return self.data
        if isinstance(self.data, str):
            return _loaded(self.data, streaming=True)
        return [entry | {"path": _loaded(entry["path"], streaming=True)} for entry in self.data]

    def training_settings(self) -> dict[str, Any]:
        if self.feature.work != "resume":
            return _ON_A_CPU | {"max_steps": 1} | self.feature.settings
        resuming = {"resume_from_checkpoint": f"{_EARLIER}/checkpoint-{self.checkpoint_step}"}
        return _ON_A_CPU | {"max_steps": self.checkpoint_step + 1} | resuming | self.feature.settings


def _loaded(file: str, streaming: bool) -> Any:
    builder = _BUILDERS.get(Path(file).suffix, "json")
    return datasets.load_dataset(builder, data_files=file, split="train", streaming=streaming)


def _trainer(cell: Cell, package: Any, data: Any, settings: dict[str, Any]) -> Any:
    judges = {"reward_funcs": no_reward} if KINDS[cell.feature.kind].takes_rewards else {}
    teachers = {"teacher_model": cell.model} if cell.feature.kind == "distill" else {}
    args = cell.ours("Config", package)(cell.output, **settings)
    return cell.ours("Trainer", package)(model=cell.model, args=args, train_dataset=data, **judges, **teachers)


def _read(cell: Cell, rows: Any, reports: dict[str, Any]) -> Any:
    if reports and reports["train"].path != "fast":
        raise RuntimeError(f"The fast path did not run.\n{reports['train']}")
    return list(rows) if cell.feature.is_streamed else rows


@contextmanager
def _idle_steps(cell: Cell) -> Iterator[list[Any]]:
    """Yield a list that gets each step's batch."""
    batches = []

    def step(trainer: Any, model: Any, batch: Any, *_: Any) -> torch.Tensor:
        batches.append(batch)
        return torch.zeros(())

    with mock.patch.object(cell.ours("Trainer"), "training_step", step):
        yield batches


def by_function(cell: Cell) -> Any:
    feature = cell.feature
    prepared = arrowfeed.prepare_dataset(cell.python_data(), cell.model, feature.kind, **feature.settings)
    if feature.work == "write a folder":
        prepared.save(cell.output)
    elif feature.work == "write messages":
        prepared.save_messages(cell.output)
    return _read(cell, prepared.dataset, prepared.reports)


def by_trainer(cell: Cell) -> Any:
    trainer = _trainer(cell, arrowfeed, cell.python_data(), cell.training_settings())
    if cell.feature.work != "resume":
        return _read(cell, trainer.train_dataset, trainer.prepare_reports)
    with _idle_steps(cell) as batches:
        trainer.train(trainer.args.resume_from_checkpoint)
    return batches


def by_command(cell: Cell) -> Any:
    kind, work = cell.feature.kind, cell.feature.work
    if work.startswith("write"):
        return _command(cell, "prepare", "--format", "messages" if work == "write messages" else kind)
    after_training = {name: mock.Mock() for name in ("save_model", "evaluate", "log_metrics", "save_metrics")}
    with mock.patch.multiple(cell.ours("Trainer"), **after_training):
        if work == "resume":
            with _idle_steps(cell) as batches:
                _command(cell, kind)
            return batches
        trainers = []
        with mock.patch.object(cell.ours("Trainer"), "train", lambda trainer, **_: trainers.append(trainer)):
            _command(cell, kind)
    return _read(cell, trainers[0].train_dataset, trainers[0].prepare_reports)


def _command(cell: Cell, *words: str) -> None:
    recipe = cell.training_settings() | {"model_name_or_path": cell.model}
    if isinstance(cell.data, str):
        recipe |= {"dataset_name": cell.data, "dataset_streaming": cell.feature.is_streamed}
    else:
        recipe |= {"datasets": cell.data, "streaming": cell.feature.is_streamed}
    if KINDS[cell.feature.kind].takes_rewards:
        recipe["reward_funcs"] = [f"{__name__}.no_reward"]
    if cell.feature.kind == "distill":
        recipe["teacher_model_name_or_path"] = cell.model
    (file := Path(f"{cell.output}.yaml")).write_text(yaml.safe_dump(recipe))
    main([*words, "--config", str(file), "--output_dir", cell.output])


def by_stock_trl(cell: Cell) -> Any:
    known = cell.ours("Config", trl).__dataclass_fields__
    settings = {name: value for name, value in cell.training_settings().items() if name in known}
    trainer = _trainer(cell, trl, _loaded(str(cell.data), cell.feature.is_streamed), settings)
    return _read(cell, trainer.train_dataset, {})


_WAYS: dict[str, Callable[[Cell], Any]] = {
    "function": by_function,
    "trainer": by_trainer,
    "command": by_command,
    "trl": by_stock_trl,
}


def run_earlier(cell: Cell) -> None:
    """Write the prepared folder or the checkpoint from which the cell starts."""
    cell = replace(cell, output=_EARLIER)
    if cell.feature.work == "read a folder":
        by_function(replace(cell, feature=replace(cell.feature, work="write a folder")))
    elif cell.feature.work == "resume":
        saving = {"save_strategy": "steps", "save_steps": cell.checkpoint_step, "resume_from_checkpoint": None}
        with _idle_steps(cell):
            _trainer(cell, arrowfeed, cell.python_data(), cell.training_settings() | saving).train()


def measure(cell: Cell, interface: str) -> tuple[float, str]:
    """Return the seconds and the digest."""
    if cell.feature.work == "read a folder":
        cell = replace(cell, data=_EARLIER)
    with stopwatch() as watch:
        rows = _WAYS[interface](cell)
    if cell.feature.work == "write messages":
        return watch.seconds, digest_of_file(Path(cell.output, "train.jsonl"))
    if cell.feature.work == "write a folder":
        rows = arrowfeed.prepare_dataset(cell.output, cell.model, **cell.feature.settings).dataset
    return watch.seconds, digest_of_rows(rows)
