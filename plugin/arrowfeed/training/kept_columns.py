"""`keep_columns` in a batch: a value of each column for each example, and the example of each token."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import LOSS_WEIGHTS, TRACE
from arrowfeed.core.tables import Row
from arrowfeed.rows.trace import KEPT
from arrowfeed.training.batch_trace import BatchTrace

EXAMPLE_INDEX = "example_index"


def kept_inputs(names: Sequence[str], rows: Sequence[Row], trace: BatchTrace, *, by_token: bool) -> dict[str, Any]:
    """Return what these columns add to the batch. `by_token` says whether each token has a weight of its own."""
    if trace.owners is None:
        raise ValueError(
            "keep_columns has to know which tokens of a batch are whose, but your collator has moved or changed them. "
            "Keep the rows in their order, or leave out keep_columns and let your collator give the columns."
        )
    inputs: dict[str, Any] = {EXAMPLE_INDEX: torch.tensor(trace.owners)}
    counts = np.bincount(trace.rows, minlength=len(rows)).tolist()
    for name in names:
        if name == LOSS_WEIGHTS:
            ones = (trace.owners >= 0) if by_token else np.ones(len(rows))
            inputs[name] = torch.tensor(ones if trace.weights is None else trace.weights, dtype=torch.float32)
        else:
            by_row = (_values_in(row, name, count) for row, count in zip(rows, counts, strict=True))
            inputs[name] = _as_input([value for values in by_row for value in values])
    return inputs


def _values_in(row: Row, name: str, examples: int) -> Any:
    if examples == 1 and row.get(name) is not None:  # The user may have changed the row's own column since.
        return [row[name]]
    values = ((row.get(TRACE) or {}).get(KEPT) or {}).get(name)
    if values is not None and len(values) == examples:
        return values
    if examples == 1 and name in row:
        return [None]
    raise DataError(
        f"keep_columns names {name!r}, but a prepared row has no value of it for each of its examples. Prepare every "
        "dataset with the same keep_columns, and do not change packed rows afterwards."
    )


def _as_input(values: list[Any]) -> Any:
    """A dataset's format may have made tensors or numpy's scalars of the numbers."""
    values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
    if not all(isinstance(value, Real) for value in values):
        return values
    numbers = torch.from_numpy(np.array(values))
    return numbers.float() if numbers.is_floating_point() else numbers
