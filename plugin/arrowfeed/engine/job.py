"""What the chain needs to know about one kind of training data."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import TRACE
from arrowfeed.core.notes import Notes
from arrowfeed.core.parallel import thread_count
from arrowfeed.core.ragged import offsets_of
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.report import Report
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.engine.workers import Shared
from arrowfeed.io.dataset_rows import Bounds, cut, row_sizes
from arrowfeed.rows.images import pack_with_images
from arrowfeed.rows.lists import Items
from arrowfeed.rows.packing import Pieces, pack
from arrowfeed.rows.trace import Trace
from arrowfeed.rows.trees import ExampleTrees
from arrowfeed.schema.columns.extras import drop_weightless

BAD_ROW_POLICIES = ("error", "skip")
CHUNK_BYTES = 2 * 2**20


@dataclass(frozen=True)
class Selection:
    """The examples that a job keeps of a window, as they are cut. Each array has a number for each example."""

    rows: np.ndarray
    """The input row, counted from the window's first."""
    tokens: np.ndarray
    trained: np.ndarray
    gather: Callable[[np.ndarray], pa.Table]
    """Gives some of the examples, one to a row. Until it is called, their tokens stay in the store."""
    images: np.ndarray | None = None
    """If the rows have columns of images: for each example how many it has, and how many tokens those fill."""
    trees: ExampleTrees | None = None
    """The same examples as branches, if the job can make tree rows."""
    trace: Trace | None = None
    """Where the examples are from, with their spans. Only a selection that is to become rows has it."""

    def take(self, at: np.ndarray) -> "Selection":
        """Keep these examples, which are in rising order."""
        images, trees = None if self.images is None else self.images[at], self.trees
        if trees is not None:
            trees = trees.take(np.flatnonzero(np.isin(trees.examples, at)))
            trees = replace(trees, examples=np.searchsorted(at, trees.examples))
        numbers = self.rows[at], self.tokens[at], self.trained[at]
        trace = None if self.trace is None else self.trace.take(at)
        return Selection(*numbers, lambda own: self.gather(at[own]), images, trees, trace)

    def table(self, at: np.ndarray) -> pa.Table:
        """Return some of the examples as training rows."""
        table = self.gather(at)
        return table if self.trace is None else table.append_column(TRACE, self.trace.take(at).to_arrow())

    def count(self, notes: Notes) -> None:
        notes.count("totals", "tokens_out", self.tokens.sum())
        notes.count("totals", "tokens_trained", self.trained.sum())
        if self.images is not None:
            notes.count("totals", "images", self.images[:, 0].sum())
            notes.count("totals", "image_tokens", self.images[:, 1].sum())


class Job(Shared, ABC):
    """Turns input rows into tokens, and tokens into training rows. DataLoader workers pickle it to run it on streams.

    The chain counts rows, and the tokens that are selected. A job counts the rest of the report in its `notes`.
    """

    kind: str
    """Names the folder of its rows in the cache."""
    shape: Any
    """Reads the examples from the input's columns."""
    aliases: Mapping[str, str] = {}
    """Output columns that equal a stored column, and so are not stored."""
    row_capacity: int | None = None
    """The length of a full row, if the job packs."""
    max_images: int | None = None
    """How many a row may hold."""
    packing: str | None = None
    """The strategy."""
    sorts_tokens = False
    """Whether packing holds a window's tokens, so that a window must not grow for the sake of fuller rows."""
    seed = 0
    """Orders the packed rows."""
    rows_together = 1
    """Windows hold a multiple of this many rows, for a job that works on batches of them."""
    keeps_columns = False
    """Whether the user's own columns stay beside the tokens."""
    needs_all_columns = False
    """Whether they stay in a mixture even where only some sources have them."""
    defaults: Mapping[str, Any] = {}
    """For the columns that a trainer reads, in the rows of a source that lacks them."""
    row_form = "examples"
    """Sources can be mixed only if their rows have the same."""
    has_trace = False
    """Whether its rows say where their examples are from, and can have weights."""
    runs_own_code = False
    """Whether `tokenize` calls a user's function."""

    @abstractmethod
    def token_settings(self) -> dict[str, Any]:
        """Return all that changes the result of `tokenize`, as JSON values under names that a user would know."""

    @abstractmethod
    def row_settings(self) -> dict[str, Any]:
        """Return all that changes the result of `select` and `arrange`, in the same form."""

    @abstractmethod
    def tokenize(self, chunk: pa.Table, notes: Notes) -> tuple[np.ndarray, Tokens]:
        """Return each example's row in the chunk, and the examples' uncut tokens. Several threads call it at once.

        The chain leaves out the examples of the rows that are rejected in `notes`.
        """

    @abstractmethod
    def select(self, window: Window, notes: Notes) -> Selection:
        """Drop and cut, by the tokens alone. A row that it rejects stops the run."""

    def arrange(self, selection: Selection, notes: Notes) -> Iterable[pa.Table]:
        """Return the training rows, as one table or more. The selection may be of several sources."""
        if self.row_capacity is None or self.packing is None:
            return [selection.table(np.arange(len(selection.rows)))]
        if selection.images is not None:
            budgets = self.row_capacity, self.max_images
            counts = selection.tokens, selection.images[:, 0]
            return pack_with_images(*counts, selection.gather, *budgets, self.seed, selection.trace)

        def gather(pieces: Pieces) -> dict[str, Items | Trace]:
            table, starts = selection.gather(pieces.rows), offsets_of(selection.tokens[pieces.rows])[:-1]
            bounds = starts + pieces.starts, starts + pieces.stops
            columns = {name: Items.of(table[name]).gather(*bounds) for name in table.column_names}
            return {**columns, **({} if selection.trace is None else {TRACE: selection.trace.cut(pieces)})}

        return pack(Pieces.whole(selection.tokens), gather, self.row_capacity, self.packing, self.seed, selection.rows)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that `tokenize` reads."""
        return self.shape.inputs

    @property
    def unread(self) -> tuple[str, ...]:
        """The columns that the report is to account for."""
        return self.shape.unread

    def drop_unwanted(self, chunk: pa.Table, notes: Notes) -> None:
        """Leave out the rows that ask for it. Runs before `tokenize`."""
        if self.shape.weight:
            drop_weightless(chunk, self.shape.weight, notes, weighs=self.shape.weighs)

    def examples(self, chunk: pa.Table, notes: Notes) -> Any:
        """Return what the rows say, before any template."""
        return self.shape.read(chunk, notes)

    def image_keys(self, chunk: pa.Table) -> np.ndarray | None:
        """Return a hash of each row's images, or 0 for a row without any."""
        return None

    def chunks(self, shard: pa.Table) -> Sequence[Bounds]:
        """Divide a shard. Each chunk costs some milliseconds of Python, so few threads get larger ones."""
        sizes = row_sizes(shard)
        return cut(sizes, int(np.clip(sizes.sum() // max(2, thread_count()), CHUNK_BYTES, 4 * CHUNK_BYTES)))

    def review(self, report: Report) -> None:
        """Warn or raise about the outcome as a whole."""


def carried(source: pa.Table, rows: np.ndarray, without: Collection[str] = ()) -> dict[str, pa.ChunkedArray]:
    """Return the user's own columns, for the rows that are kept."""
    table = source.select([name for name in source.column_names if name not in (*without, TRACE)])
    table = table if np.array_equal(rows, np.arange(len(source))) or not table.num_columns else table.take(rows)
    return dict(zip(table.column_names, table.columns, strict=True))


def count_cuts(notes: Notes, cut: np.ndarray, trained: int = 0) -> None:
    """`cut` has the tokens that each kept example loses, or a row of them for each side of a pair.

    `trained` is how many tokens to train on their input rows lose.
    """
    notes.count("totals", "trained_cut", trained)
    notes.count("totals", "tokens_cut", cut.sum())
    notes.count("totals", "rows_cut", np.atleast_2d(cut).any(axis=0).sum())


@dataclass(frozen=True, kw_only=True)
class Run:
    """How to carry a job out."""

    name: str = "train"
    on_bad_row: str = "error"
    progress: bool = True
    executor: Executor = field(default_factory=Executor)

    def label(self, activity: str) -> str:
        """Return the label of a progress bar, which only the first rank of each node shows."""
        return f"{activity} {self.name}" if self.progress and os.environ.get("LOCAL_RANK", "0") in ("0", "-1") else ""
