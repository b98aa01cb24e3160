"""Errors for rows that are left to TRL and are not in a layout that it reads."""

from collections.abc import Callable
from typing import Any

from datasets import IterableDataset
from jinja2 import UndefinedError

from arrowfeed.core.errors import DataError

_OF_ANOTHER_LAYOUT = (KeyError, AttributeError, TypeError, UndefinedError)


def prepared_by_trl(stock: Callable[..., Any], call: dict[str, Any], reason: str) -> Any:
    """Call TRL's `_prepare_dataset`, and explain a failure to read the rows."""
    if call.get("formatting_func") is not None:  # The error may be that function's own.
        return stock(**call)
    try:
        prepared = stock(**call)
        if isinstance(prepared, IterableDataset):  # It would otherwise fail only at the first step.
            next(iter(prepared), None)
    except _OF_ANOTHER_LAYOUT as error:
        columns = getattr(call["dataset"], "column_names", None)
        raise unreadable_for_trl(str(call["dataset_name"]), columns, reason, error) from error
    return prepared


def unreadable_for_trl(name: str, columns: list[str] | None, reason: str, error: Exception) -> DataError:
    problem = f"{type(error).__name__}: {error}"
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
        problem = f"it looks for {error.args[0]!r}"
    found = f", whose columns are {columns}" if columns else ""
    fix = "Leave fast_prepare on, or write" if reason == "fast_prepare=False" else "Write"
    return DataError(
        f"TRL's own preparation is used ({reason}), and it cannot read the {name} dataset{found}: {problem}. "
        f"Only arrowfeed's preparation reads other layouts, such as Alpaca's. {fix} the rows in one of TRL's layouts."
    )
