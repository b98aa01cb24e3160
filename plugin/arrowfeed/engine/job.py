"""What the chain needs to know about one kind of training data."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.report import Report
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.io.dataset_rows import Bounds, cut, row_sizes

BAD_ROW_POLICIES = ("error", "skip")
CHUNK_BYTES = 2 * 2**20


class Job(ABC):
    """Turns input rows into tokens, and tokens into training rows. DataLoader workers pickle it to run it on streams.

    The chain counts rows in and out. A job counts the rest of the report, through `notes.count("totals", ...)`.
    """

    kind: str
    """Names the folder of its rows in the cache."""
    aliases: Mapping[str, str] = {}
    """Output columns that equal a stored column, and so are not stored."""
    row_capacity: int | None = None
    """The length of a full row, if the job packs."""
    packing: str | None = None
    """The strategy."""
    rows_together = 1
    """Windows hold a multiple of this many rows, for a job that works on batches of them."""
    keeps_columns = False
    """Whether the user's own columns stay beside the tokens."""
    runs_own_code = False
    """Whether `tokenize` calls a user's function."""

    @abstractmethod
    def token_settings(self) -> dict[str, Any]:
        """All that changes the result of `tokenize`, as JSON values under names that a user would recognise."""

    @abstractmethod
    def row_settings(self) -> dict[str, Any]:
        """The same for `assemble`."""

    @abstractmethod
    def tokenize(self, chunk: pa.Table, notes: Notes) -> tuple[np.ndarray, Tokens]:
        """Gives each example's row in the chunk, and the examples' uncut tokens. Runs on several threads at once.

        The chain leaves out the examples of the rows that are rejected in `notes`.
        """

    @abstractmethod
    def assemble(self, window: Window, notes: Notes) -> Iterable[pa.Table]:
        """Select, cut and pack. Yields at least one table. A row that it rejects stops the run."""

    def chunks(self, shard: pa.Table) -> Sequence[Bounds]:
        return cut(row_sizes(shard), CHUNK_BYTES)

    def review(self, report: Report) -> None:  # noqa: B027
        """Warn or raise about the outcome as a whole."""


def carried(source: pa.Table, rows: np.ndarray, without: Collection[str] = ()) -> dict[str, pa.ChunkedArray]:
    """The user's own columns, for the rows that are kept."""
    table = source.select([name for name in source.column_names if name not in without])
    table = table if np.array_equal(rows, np.arange(len(source))) or not table.num_columns else table.take(rows)
    return dict(zip(table.column_names, table.columns, strict=True))


@dataclass(frozen=True, kw_only=True)
class Run:
    """How to carry a job out."""

    name: str = "train"
    on_bad_row: str = "error"
    progress: bool = True
    executor: Executor = field(default_factory=Executor)

    def label(self, activity: str) -> str:
        """Of a progress bar, which only the first rank of each node shows."""
        return f"{activity} {self.name}" if self.progress and os.environ.get("LOCAL_RANK", "0") in ("0", "-1") else ""
