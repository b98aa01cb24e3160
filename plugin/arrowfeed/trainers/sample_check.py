"""A few rows through the host's own preparation, so that a TRL release that differs costs speed, not correctness."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from accelerate import PartialState
from datasets import IterableDataset
from datasets.iterable_dataset import ExamplesIterable

from arrowfeed.sources.shards import Rows

Row = dict[str, Any]

_SPREAD_ROWS = 5
# The host needs about a millisecond per kB, so the longest rows stay out.
_LARGEST_BYTES = 16 * 2**10


class Mismatch(Exception):
    """The host prepares the sample differently."""


def sample_of(rows: Rows) -> pa.Table:
    """Rows spread over the dataset, and a long one to meet the length limit."""
    sizes = rows.sizes
    small = np.flatnonzero(sizes <= max(_LARGEST_BYTES, sizes.min()))
    spread = small[np.linspace(0, len(small) - 1, _SPREAD_ROWS).astype(np.int64)]
    return rows.take(np.unique([*spread, small[sizes[small].argmax()]]))


def through_the_host(host: Callable[..., Any], call: dict[str, Any], rows: list[Row], **settings: Any) -> list[Row]:
    """The host's result for these rows, with `settings` changed in its config."""
    args = copy.copy(call["args"])
    vars(args).update(settings)
    # A stream spares the host its fingerprinting. Each rank checks alone, so none waits at the host's barriers.
    stream = IterableDataset(ExamplesIterable(_Examples(rows), {}))
    with patch.object(PartialState, "wait_for_everyone", lambda self: None):
        return list(host(**call | {"dataset": stream, "args": args}))


class _Examples:
    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows

    def __call__(self) -> Iterator[tuple[int, Row]]:
        return enumerate(copy.deepcopy(self._rows))


def require_equal(ours: Sequence[Row], theirs: Sequence[Row], columns: Sequence[str]) -> None:
    if len(ours) != len(theirs):
        raise Mismatch(f"TRL gives {len(theirs)} rows and arrowfeed {len(ours)}")
    for our_row, their_row in zip(ours, theirs, strict=True):
        for column in columns:
            if column not in their_row:
                raise Mismatch(f"TRL gives no column {column}")
            if our_row[column] != their_row[column]:
                raise Mismatch(f"the {column} differ")


def require_no_new_columns(given: Sequence[Row], theirs: Sequence[Row], known: Sequence[str]) -> None:
    if theirs and (new := theirs[0].keys() - given[0].keys() - set(known)):
        raise Mismatch(f"TRL adds the columns {sorted(new)}")


def skipped(error: Exception) -> str:
    """What the report says when the host cannot prepare the sample, which leaves nothing to compare."""
    return f"skipped, because TRL fails on the sample: {type(error).__name__}: {str(error)[:120]}"
