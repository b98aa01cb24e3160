"""What the pipeline needs to know about one kind of training data."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import Report

BAD_ROW_POLICIES = ("error", "skip")


class Job(ABC):
    """Turns input rows into training rows. It must be picklable, because DataLoader workers run it on streams.

    The pipeline counts rows in and out. A job counts the rest of the report, through `notes.count("totals", ...)`.
    """

    kind: str
    """Names the job's folder in the cache."""
    aliases: Mapping[str, str] = {}
    """Output columns that equal a stored column, and so are not stored."""
    row_capacity: int | None = None
    """The length of a full row, if the job packs."""
    rows_together = 1
    """Shards hold a multiple of this many rows, for a job that works on batches of them."""
    runs_own_code = False
    """Whether it calls a user's function, which `identity` cannot describe. Then its result is part of the key."""

    @abstractmethod
    def identity(self) -> Any:
        """Everything that changes the output, as JSON values, with a revision to raise when a result is corrected."""

    @abstractmethod
    def convert(self, chunk: pa.Table, notes: Notes) -> pa.Table:
        """Prepare a few MB of rows, leaving out those rejected in `notes`. Runs on several threads at once."""

    def assemble(self, shard: pa.Table, notes: Notes) -> Iterable[pa.Table]:
        """Work that needs many rows at once, such as packing. Yields at least one table."""
        return [shard]

    def review(self, report: Report) -> None:  # noqa: B027
        """Warn or raise about the outcome as a whole."""


def carried(chunk: pa.Table, rows: np.ndarray, without: Collection[str] = ()) -> dict[str, pa.ChunkedArray]:
    """The user's own columns, for the rows that are kept."""
    table = chunk.select([name for name in chunk.column_names if name not in without])
    table = table if np.array_equal(rows, np.arange(len(chunk))) or not table.num_columns else table.take(rows)
    return dict(zip(table.column_names, table.columns, strict=True))


@dataclass(frozen=True, kw_only=True)
class Run:
    """How to carry a job out."""

    name: str = "train"
    on_bad_row: str = "error"
    cache_dir: str | None = None
    progress: bool = True
    threads: int | None = None
    peers: Peers = field(default_factory=Peers)

    def __post_init__(self) -> None:
        if self.on_bad_row not in BAD_ROW_POLICIES:
            raise ValueError(f"`on_bad_row` is {self.on_bad_row!r}, but must be one of {BAD_ROW_POLICIES}.")
