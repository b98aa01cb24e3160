"""Supervised examples as tree rows, and what trees would save where the rows stay plain."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import PART_COLUMNS, TRACE
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.engine.job import Selection
from arrowfeed.engine.report import WORTH_SHARING
from arrowfeed.rows.packing import TRL_BATCH_ROWS, Pieces
from arrowfeed.rows.trace import Trace
from arrowfeed.rows.tree_packing import MOST_SAMPLED, FittedTrees, TreeLayout, blocks_of
from arrowfeed.rows.trees import TREE_COLUMNS


class SelectedTrees:
    """The examples of a window, as trees of at most `max_length` tokens."""

    def __init__(self, selection: Selection, max_length: int | None) -> None:
        assert selection.trees is not None
        self._selection, self._examples = selection, selection.trees
        self._fitted = FittedTrees(selection.trees, max_length)

    @property
    def input_rows(self) -> np.ndarray:
        return self._selection.rows[self._examples.examples[self._fitted.roots]]

    def unpacked(self, inputs: Collection[str]) -> Iterator[pa.Table]:
        """Yield a row for each tree, with the user's own columns.

        The `inputs` are left out, since another trainer would take the rows for source data and prepare them again.
        """
        left_out = {*inputs, *PART_COLUMNS, *TREE_COLUMNS}
        for trees, table in self._tables(self._fitted.one_to_a_row()):
            own = self._selection.gather(self._examples.examples[self._fitted.roots[trees]])
            columns = {name: own[name] for name in own.column_names if name not in left_out}
            yield pa.table(columns | {name: table[name] for name in table.column_names})

    def packed(self, seed: int, *, shares_starts: bool) -> Iterator[pa.Table]:
        pack = self._fitted.packed_with_shared_starts if shares_starts else self._fitted.packed
        for _, table in self._tables(pack(seed, self.input_rows // TRL_BATCH_ROWS)):
            yield table

    def _tables(self, layout: TreeLayout) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Yield a block of rows at a time, with their numbers."""
        lengths = (self._examples.depths - layout.starts)[layout.rows.values]
        for at in blocks_of(np.diff(offsets_of(lengths)[layout.rows.offsets])):
            rows = layout.rows.take(at)
            table = self._examples.table(rows, starts := layout.starts[rows.values])
            if (trace := self._selection.trace) is not None:
                table = table.append_column(TRACE, self._trace_of(trace, rows, starts).to_arrow())
            yield at, table

    def _trace_of(self, trace: Trace, rows: Ragged, starts: np.ndarray) -> Trace:
        """The neighbouring branches of one conversation are one example."""
        examples = self._examples.examples[rows.values]
        trace = trace.cut(Pieces(examples, starts, self._examples.depths[rows.values]))
        input_rows = np.repeat(self._selection.rows[examples], trace.examples.lengths.lengths)
        trace = trace.joined(rows.offsets)
        return replace(trace, examples=trace.examples.merged(input_rows == np.roll(input_rows, 1)))


def tokens_as_trees(selection: Selection, max_length: int | None) -> int:
    """Return how many tokens the examples have as trees that share nothing with each other."""
    if selection.trees is None or not selection.trees.starts.any():
        return int(selection.tokens.sum())
    return int(FittedTrees(selection.trees, max_length).sizes.sum())


def count_shared_starts(selection: Selection, max_length: int | None, tokens: int, notes: Notes) -> None:
    """Estimate how many of the trees' `tokens` would be saved if they shared their starts."""
    trees = selection.trees
    if trees is None or selection.trained.sum() >= (1 - WORTH_SHARING) * tokens:  # No trained token is shared.
        return
    roots = np.sort(trees.examples[trees.starts == 0], kind="stable")
    if len(roots) > MOST_SAMPLED:
        trees = trees.take(np.flatnonzero(trees.examples < roots[MOST_SAMPLED]))
    notes.count("totals", "tokens_shareable", round(tokens * FittedTrees(trees, max_length).share_of_common_starts()))
