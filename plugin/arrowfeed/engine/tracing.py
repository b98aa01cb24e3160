"""Makes the `Trace` of a window's examples, from where its input rows are from and from some of their columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import TRACE
from arrowfeed.core.notes import Fault
from arrowfeed.core.tables import as_one_array, is_valid, owners_of, plain
from arrowfeed.io.provenance import RowOrigins
from arrowfeed.rows.trace import KEPT, TokenRuns, Trace
from arrowfeed.schema.columns.extras import row_weights

_NUMBERS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)


class EmptyCell(Exception):
    """A kept column of numbers lacks a value, so a batch with that row could not have it as a tensor."""

    def __init__(self, column: str, row: int) -> None:
        fix = "give it a number, since keep_columns makes a tensor of this column"
        self.row, self.fault = row, Fault(column=column, cause="the cell is empty", fix=fix, skippable=False)


@dataclass(frozen=True, kw_only=True)
class Tracing:
    """What one source adds to the trace of its examples."""

    loss_weight: float = 1
    weight_column: str | None = None
    kept: Sequence[str] = ()
    renumbered: Mapping[int, int] = field(default_factory=dict)
    """For rows that were prepared before: the number that each of their known origins has under the source's alias."""

    def columns_in(self, names: Sequence[str]) -> list[str]:
        """Return those of an input's columns that `trace` reads."""
        return [name for name in names if name in (TRACE, self.weight_column, *self.kept)]

    def trace(self, read: Callable[[], pa.Table], origins: RowOrigins, rows: np.ndarray, spans: TokenRuns) -> Trace:
        """Return the trace of whole examples with these `spans`. `rows` has the place of each among the input rows."""
        table, values = read(), {"origin": origins.numbers[rows], "line": origins.lines[rows]}
        trace = Trace(TokenRuns.whole(spans.tokens, pa.table(values)), spans)
        earlier = Trace.from_arrow(table[TRACE]).take(rows) if TRACE in table.column_names else None
        if earlier is not None:
            trace = self._renumbered(earlier, origins.take(rows)).or_else(trace)
        if self.kept:
            kept = [self._kept(name, table, rows, trace, earlier) for name in self.kept]
            values = trace.examples.values.append_column(KEPT, pa.StructArray.from_arrays(kept, self.kept))
            trace = replace(trace, examples=replace(trace.examples, values=values))
        if self.weight_column in table.column_names:
            return trace.weighted(self.loss_weight * row_weights(table[self.weight_column])[rows])
        return trace if self.loss_weight == 1 else trace.weighted(np.full(len(rows), self.loss_weight))

    def _renumbered(self, earlier: Trace, own: RowOrigins) -> Trace:
        """A copy in a plain file no longer names its origins. Its examples then get their row's `own` place."""
        examples = earlier.examples
        numbers, places = np.unique(examples.field("origin").values, return_inverse=True)
        numbers = np.array([self.renumbered.get(number, -1) for number in numbers.tolist()], np.int64)[places]
        own, is_known = own.take(owners_of(examples.lengths.lengths)), numbers >= 0
        values = {
            "origin": np.where(is_known, numbers, own.numbers).astype(np.uint32),
            "line": np.where(is_known, examples.field("line").values, own.lines),
        }
        return replace(earlier, examples=replace(examples, values=pa.table(values)))

    @staticmethod
    def _kept(name: str, table: pa.Table, rows: np.ndarray, trace: Trace, earlier: Trace | None) -> pa.Array:
        """Return the column's value for each of the trace's examples."""
        counts = trace.examples.lengths.lengths
        if name in table.column_names:
            values = plain(table[name]).take(owners := np.repeat(rows, counts))
            if values.null_count and any(is_a(values.type) for is_a in _NUMBERS):
                raise EmptyCell(name, int(owners[is_valid(values).argmin()]))
            return values
        if earlier is not None and np.array_equal(earlier.examples.lengths.lengths, counts):
            stored = earlier.examples.values
            if KEPT in stored.column_names and name in stored[KEPT].type.names:
                return as_one_array(stored[KEPT]).field(name)
        raise DataError(f"The prepared rows do not have the column {name!r}. Prepare them with it in keep_columns.")
