"""What a trainer keeps about its data: the loss of a mixture as a whole, and a record in each checkpoint.

A run that resumes on other rows is told what changed. The record lies in trainer_state.json, so it is there whenever
the checkpoint is complete.
"""

import json
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import TrainerCallback

from arrowfeed.core.errors import warn
from arrowfeed.core.tables import is_list
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.report import Lineage
from arrowfeed.io.compat import fingerprint_of, shards_of
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.training.shard_order import global_batch

VERSION = 1
_NAME = "arrowfeed"
_MOST_BYTES = 2**27
_TOKEN_COLUMNS = ("input_ids", "labels", "loss_mask", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids")
_TIMINGS = ("runtime", "preparation_time", "compilation_time", "per_second")
_CONSEQUENCE = "The run goes on from the same step, so it may repeat some examples and skip others"


def with_mixed_metrics(trainer: Any, metrics: dict[str, float]) -> dict[str, float]:
    """Adds and logs the means over a mixture's sources, so that the best checkpoint can be chosen by `eval_loss`."""
    sources = getattr(trainer.prepare_reports.get("train"), "sources", {})
    shares = {f"eval_{alias}_": source.share_got for alias, source in sources.items() if source.held_out}
    if not any(shares.values()) or not all(f"{prefix}loss" in metrics for prefix in shares) or "eval_loss" in metrics:
        return metrics
    added: dict[str, float] = {}
    by_name: dict[str, dict[str, float]] = {}
    for prefix in shares:
        logged: Any = next((entry for entry in trainer.state.log_history[::-1] if f"{prefix}loss" in entry), {})
        # TRL before 1.21 logs its own metrics, such as `eval_reward`, under one name for all sets.
        own = {
            name.removeprefix(prefix if name.startswith(prefix) else "eval_"): value
            for name, value in logged.items()
            if name.startswith("eval_") and not name.endswith(_TIMINGS)
        }
        for name, value in (own | {"loss": metrics[f"{prefix}loss"]}).items():
            added[prefix + name] = by_name.setdefault(name, {})[prefix] = value
    for name, values in by_name.items():
        if total := sum(shares[prefix] for prefix in values):
            added[f"eval_{name}"] = sum(shares[prefix] * value for prefix, value in values.items()) / total
    trainer.log({name: value for name, value in added.items() if name not in metrics or name[5:] in by_name})
    metrics = metrics | added
    trainer.control = trainer.callback_handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
    return metrics


class DataRecord(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCallback, ()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (trainer := self._trainer()) is None:
            return
        lineage = getattr(trainer.prepare_reports.get("train"), "lineage", None) or Lineage("", {})
        saved, now = state.stateful_callbacks.get(_NAME), _record_of(trainer.train_dataset, lineage, args)
        state.stateful_callbacks[_NAME] = now
        if state.global_step == 0 or args.ignore_data_skip or not state.is_world_process_zero:
            return
        if saved is None and lineage.reordered:
            problem = "This checkpoint has no record of its data, and arrowfeed 0.1.0 packed it in another order"
        elif saved is not None and saved["version"] == VERSION and saved["key"] != now["key"]:
            problem = f"This checkpoint was trained on other data: {'; '.join(_changes(saved, now))}"
        elif saved is not None and saved.get("batch", now["batch"]) != now["batch"]:
            problem = (
                f"Each step of this checkpoint had {saved['batch']:,} rows on all ranks, and now has {now['batch']:,}"
            )
        else:
            return
        warn(f"{problem}. {_CONSEQUENCE}.")


def _record_of(dataset: Any, lineage: Lineage, args: Any) -> dict[str, Any]:
    """Settings count only where the rows cannot be looked at, since many leave the rows as they were."""
    rows, settings = len(dataset) if hasattr(dataset, "__len__") else None, lineage.settings
    if getattr(args, "shuffle_dataset", False):
        settings = settings | {"shuffle_dataset": True, "seed": args.seed}
    content = _content_of(dataset, lineage) if isinstance(dataset, Dataset) else [lineage.input, settings]
    record = {"version": VERSION, "key": key_of(rows, content), "input": lineage.input, "rows": rows}
    return record | {
        "batch": global_batch(args),
        "settings": json.loads(json.dumps({"shuffle_dataset": False} | settings)),
    }


def _content_of(dataset: Dataset, lineage: Lineage) -> list[Any]:
    """Of a large dataset only a sample is read, and the key of its input stands for the rest."""
    if shards_of(dataset) is not None:
        return [fingerprint_of(dataset)]
    rows = DatasetRows(dataset, [name for name in _TOKEN_COLUMNS if name in dataset.column_names] or None)
    step = -(-max(1, rows.size) // _MOST_BYTES)
    table = rows.take(np.arange(0, len(rows), step))
    # The width of an id depends on who prepared it.
    types = [
        pa.list_(pa.int32()) if field.name in _TOKEN_COLUMNS and is_list(field.type) else field.type
        for field in table.schema
    ]
    with suppress(pa.ArrowException):
        table = table.cast(pa.schema(zip(table.column_names, types, strict=True)))
    return [table_key(table), lineage.input if step > 1 else None]


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = ["the input data has changed"] * (
        saved["input"] != now["input"] and "" not in (saved["input"], now["input"])
    )
    for name in saved["settings"].keys() & now["settings"].keys():
        old, new = saved["settings"][name], now["settings"][name]
        if old != new:
            is_short = max(len(repr(old)), len(repr(new))) < 20
            changes.append(f"{name} was {old!r} and is now {new!r}" if is_short else f"the {name} has changed")
    if saved["rows"] != now["rows"] and None not in (saved["rows"], now["rows"]):
        changes.append(f"there were {saved['rows']:,} rows and are now {now['rows']:,}")
    return sorted(changes) or ["their order or content has changed, as with another shuffle or release of arrowfeed"]
