"""The rows of a prepared folder, for a trainer that takes them as they are."""

from typing import Any

from arrowfeed.core.errors import warn
from arrowfeed.engine.export import record_of
from arrowfeed.engine.report import Report
from arrowfeed.io.compat import shards_of
from arrowfeed.io.origins import first_file

ROW_SETTINGS = (
    *("max_length", "packing", "packing_strategy", "truncation_mode", "assistant_only_loss", "completion_only_loss"),
    *("split_long_texts", "join_temp_data_context_window", "train_only_last_turn"),
)
"""Those of a config that a folder records, since its rows no longer follow them."""


def taken_as_prepared(dataset: Any, args: Any, name: str) -> tuple[Any, Report]:
    """Only the rows for training stay in their bucket."""
    record = record_of(dataset)
    settings = record.get("settings", {})
    if changed := [f"{key}={value!r}" for key, value in settings.items() if getattr(args, key, value) != value]:
        warn(
            f"The {name} dataset was prepared with {' and '.join(changed)}, and is used as it is. "
            "For other settings, prepare the source data again."
        )
    split = record.get("split") or str(first_file(dataset)).split("/")[-2]
    report = Report.from_dict(record["reports"].get(split, {}), name)
    report.rows_out = len(dataset)
    return dataset if name == "train" or shards_of(dataset) is None else dataset.downloaded, report
