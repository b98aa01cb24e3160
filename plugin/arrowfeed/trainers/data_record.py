"""Each checkpoint records which rows it was trained on, and a run that resumes on other rows is told what changed.

The record lies in trainer_state.json, so it is there whenever the checkpoint is complete.
"""

import json
import warnings
import weakref
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import TrainerCallback

from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.report import Lineage, Report
from arrowfeed.io.dataset_rows import DatasetRows

VERSION = 1
_NAME = "arrowfeed"
_SAMPLED_ROWS = 64
_TOKEN_COLUMNS = ("input_ids", "labels", "loss_mask", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids")
_CONSEQUENCE = "The run goes on from the same step, so it may repeat some examples and skip others"


class DataRecord(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCallback, ()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (trainer := self._trainer()) is None:
            return
        report = trainer.prepare_reports.get("train") or Report(name="train")
        lineage = report.lineage or Lineage("", {})
        saved, now = state.stateful_callbacks.get(_NAME), _record_of(trainer.train_dataset, report, lineage)
        state.stateful_callbacks[_NAME] = now
        if state.global_step == 0 or args.ignore_data_skip or not state.is_world_process_zero:
            return
        if saved is None and lineage.reordered:
            problem = "This checkpoint has no record of its data, and arrowfeed 0.1.0 packed it in another order"
        elif saved is not None and saved["version"] == VERSION and saved["key"] != now["key"]:
            problem = f"This checkpoint was trained on other rows: {'; '.join(_changes(saved, now))}"
        else:
            return
        warnings.warn(f"{problem}. {_CONSEQUENCE}.", stacklevel=2)


def _record_of(dataset: Any, report: Report, lineage: Lineage) -> dict[str, Any]:
    """Settings count only where the rows cannot be looked at, since many leave the rows as they were."""
    rows, content = len(dataset) if hasattr(dataset, "__len__") else None, [lineage.settings]
    if isinstance(dataset, Dataset):
        picks = np.unique(np.linspace(0, len(dataset) - 1, min(len(dataset), _SAMPLED_ROWS)).astype(np.int64))
        sample = DatasetRows(dataset, [name for name in _TOKEN_COLUMNS if name in dataset.column_names]).take(picks)
        content = [table_key(sample), report.tokens_out, report.tokens_trained]  # type: ignore[list-item]
    record = {"version": VERSION, "key": key_of(lineage.input, rows, content), "input": lineage.input, "rows": rows}
    return record | {"settings": json.loads(json.dumps(lineage.settings))}


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = ["the input data has changed"] * (saved["input"] != now["input"])
    for name in saved["settings"].keys() & now["settings"].keys():
        old, new = saved["settings"][name], now["settings"][name]
        if old != new:
            is_short = max(len(repr(old)), len(repr(new))) < 20
            changes.append(f"{name} was {old!r} and is now {new!r}" if is_short else f"the {name} has changed")
    if saved["rows"] != now["rows"] and None not in (saved["rows"], now["rows"]):
        changes.append(f"there were {saved['rows']:,} rows and are now {now['rows']:,}")
    return sorted(changes) or ["their order or content has changed, as with another shuffle or release of arrowfeed"]
