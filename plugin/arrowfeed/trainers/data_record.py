"""What a trainer keeps about its data: the loss of a mixture as a whole, and a record in each checkpoint.

A run that resumes on other rows, or takes them in another order, is told what changed. The record lies in
trainer_state.json, so it is there whenever the checkpoint is complete.
"""

import json
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import TrainerCallback

from arrowfeed import __version__
from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.names import BRANCH_LENGTHS, BRANCH_STARTS, TREE_IDS
from arrowfeed.core.tables import is_list
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.report import Lineage, Report, SourceReport
from arrowfeed.hosts import compat
from arrowfeed.io.compat import fingerprint_of, positions_of, shards_of
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.training.shard_order import global_batch

DataDescription = dict[str, Any]

VERSION = 1
_NAME = "arrowfeed"
_MOST_BYTES = 2**27
_TOKEN_COLUMNS = (
    *("input_ids", "labels", "loss_mask", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids"),
    *(TREE_IDS, BRANCH_STARTS, BRANCH_LENGTHS),
)
_TIMINGS = ("runtime", "preparation_time", "compilation_time", "per_second")
_OF_HELD_OUT_ROWS = ("test_split_size", "seed of the held-out rows")
_UNKNOWN_CHANGE = "their order or content has changed, as with another shuffle or release of arrowfeed"
_CONSEQUENCE = "The run goes on from the same step, so it may repeat some examples and skip others"


def with_mixed_metrics(trainer: Any, metrics: dict[str, float]) -> dict[str, float]:
    """Adds and logs the means over a mixture's sources, so that the best checkpoint can be chosen by `eval_loss`."""
    report = trainer.prepare_reports.get("train")
    sources = getattr(report, "sources", {})
    shares = {f"eval_{alias}_": _weight_of(source, report) for alias, source in sources.items() if source.held_out}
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


def _weight_of(source: SourceReport, report: Report) -> float:
    """The share that a stream has got depends on how much of it this process has read, so it is not used."""
    if not report.streamed:
        return source.share_got
    return source.held_out if source.share_asked is None else source.share_asked


class DataRecord(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCallback, ()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (trainer := self._trainer()) is None:
            return
        lineage = getattr(trainer.prepare_reports.get("train"), "lineage", None) or Lineage("", {})
        saved, now = state.stateful_callbacks.get(_NAME), _record_of(trainer, lineage)
        state.stateful_callbacks[_NAME] = now
        if saved is None or state.global_step == 0 or args.ignore_data_skip:
            return
        _refuse_newly_split_stream(saved, now)
        if not state.is_world_process_zero:
            return
        if problem := _problem_with(saved, now, is_judged_by_rows=isinstance(trainer.train_dataset, Dataset)):
            warn(f"{problem}. {_CONSEQUENCE}.")


def _refuse_newly_split_stream(saved: DataDescription, now: DataDescription) -> None:
    """Release 0.2.0 split nothing by default, so the same program would now go on from its place in other rows."""
    was, is_now = (record.get("settings", {}).get("split_turns") for record in (saved, now))
    if now["rows"] is None and was is False and is_now == "auto":
        raise DataError(
            "This checkpoint of a stream cannot be resumed, because split_turns was False and is now 'auto', which "
            "may give other rows. Set split_turns=False."
        )


def _problem_with(saved: DataDescription, now: DataDescription, *, is_judged_by_rows: bool) -> str | None:
    """Return why the resumed run will not get the batches that an unbroken one would, or None if it will."""
    problems = []
    if saved["version"] == VERSION and saved["key"] != now["key"]:
        changes = _changes(saved, now)
        # The key of a stream covers all its settings, so it also differs when a new release adds one.
        if changes or is_judged_by_rows or saved.get("release") == now["release"]:
            problems.append(f"This checkpoint was trained on other data: {'; '.join(changes or [_UNKNOWN_CHANGE])}")
        if _holds_out_other_rows(saved["settings"], now["settings"]):
            problems.append(
                "Other rows are held out than when it was saved, so the evaluation set may have rows that it has "
                "trained on"
            )
    # Release 0.2.0 did not record the order.
    if reordered := _changed_settings(saved.get("order", {}), now["order"]):
        problems.append(f"This checkpoint took its rows in another order: {'; '.join(reordered)}")
    if saved.get("batch", now["batch"]) != now["batch"]:
        problems.append(
            f"Each step of this checkpoint had {saved['batch']:,} rows on all ranks, and now has {now['batch']:,}"
        )
    return ". ".join(problems) or None


def _holds_out_other_rows(saved: DataDescription, now: DataDescription) -> bool:
    """Release 0.2.0 chose them by another rule, and recorded neither setting."""
    return "test_split_size" in now and any(saved.get(name) != now.get(name) for name in _OF_HELD_OUT_ROWS)


def _record_of(trainer: Any, lineage: Lineage) -> DataDescription:
    """Settings count only where the rows cannot be looked at, since many leave the rows as they were."""
    dataset, args = trainer.train_dataset, trainer.args
    rows, settings = len(dataset) if hasattr(dataset, "__len__") else None, lineage.settings
    if getattr(args, "shuffle_dataset", False):
        settings = settings | {"shuffle_dataset": True, "seed": args.seed}
    content = _content_of(dataset, lineage) if isinstance(dataset, Dataset) else [lineage.input, settings]
    return {
        "version": VERSION,
        "key": key_of(rows, content),
        "input": lineage.input,
        "rows": rows,
        "batch": global_batch(args),
        "settings": json.loads(json.dumps({"shuffle_dataset": False} | settings)),
        "order": _order_of(trainer) if rows is not None else {},
        "release": __version__,
    }


def _order_of(trainer: Any) -> DataDescription:
    """Return the settings that decide in which order the trainer draws the rows. A stream has an order of its own."""
    args = trainer.args
    if compat.generates(trainer):
        names = ("shuffle_dataset", "num_generations", "num_iterations")
        order = {name: getattr(args, name) for name in names if hasattr(args, name)}  # Distillation has only the first.
        return order | ({"seed": args.seed} if args.shuffle_dataset else {})
    strategy = getattr(args, "train_sampling_strategy", "random")
    if strategy == "group_by_length" or getattr(args, "group_by_length", False):
        return {"train_sampling_strategy": "group_by_length", "seed": args.seed}
    if strategy == "sequential":
        return {"train_sampling_strategy": strategy}
    seed = args.seed if args.data_seed is None else args.data_seed
    return {"train_sampling_strategy": strategy, "data_seed (by default, seed)": seed}


def _content_of(dataset: Dataset, lineage: Lineage) -> list[Any]:
    """Of a large dataset only a sample is read, and the key of its input stands for the rest."""
    if shards_of(dataset) is not None:
        if not lineage.rows:
            return [fingerprint_of(dataset)]
        positions = positions_of(dataset)
        return [lineage.rows, None if positions is None else table_key(pa.table({"row": positions}))]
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


def _changes(saved: DataDescription, now: DataDescription) -> list[str]:
    plain = {"tree_rows": False}  # It is recorded only for trees.
    changes = _changed_settings(plain | saved["settings"], plain | now["settings"])
    if saved["input"] != now["input"] and "" not in (saved["input"], now["input"]):
        changes.append("the input data has changed")
    if saved["rows"] != now["rows"] and None not in (saved["rows"], now["rows"]):
        changes.append(f"there were {saved['rows']:,} rows and are now {now['rows']:,}")
    return sorted(changes)


def _changed_settings(saved: DataDescription, now: DataDescription) -> list[str]:
    changes = []
    for name in sorted(saved.keys() & now.keys()):
        old, new = saved[name], now[name]
        if _differ(old, new):
            is_short = max(len(repr(old)), len(repr(new))) < 20
            changes.append(f"{name} was {old!r} and is now {new!r}" if is_short else f"the {name} has changed")
    return changes


def _differ(old: Any, new: Any) -> bool:
    """Compare what both have. Another release may describe the same thing with more or fewer keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return any(_differ(old[key], new[key]) for key in old.keys() & new.keys())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) != len(new) or any(map(_differ, old, new))
    return old != new
