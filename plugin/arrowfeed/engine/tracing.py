"""Makes the `Trace` of a window's examples, from where its input rows are from and from some of their columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import TRACE
from arrowfeed.core.tables import as_one_array, plain
from arrowfeed.io.provenance import RowOrigins
from arrowfeed.rows.trace import KEPT, TokenRuns, Trace
from arrowfeed.schema.columns.extras import row_weights


@dataclass(frozen=True, kw_only=True)
class Tracing:
    """What one source adds to the trace of its examples."""

    loss_weight: float = 1
    weight_column: str | None = None
    kept: Sequence[str] = ()
    renumbered: Mapping[int, int] = field(default_factory=dict)
    """For rows that were prepared before: the new number of each origin, if the source now has another alias."""

    def columns_in(self, names: Sequence[str]) -> list[str]:
        """Return those of an input's columns that `trace` reads."""
        return [name for name in names if name in (TRACE, self.weight_column, *self.kept)]

    def trace(self, read: Callable[[], pa.Table], origins: RowOrigins, rows: np.ndarray, spans: TokenRuns) -> Trace:
        """Return the trace of whole examples with these `spans`. `rows` has the place of each among the input rows."""
        table, values = read(), {"origin": origins.numbers[rows], "line": origins.lines[rows]}
        trace = Trace(TokenRuns.whole(spans.tokens, pa.table(values)), spans)
        earlier = Trace.from_arrow(table[TRACE]).take(rows) if TRACE in table.column_names else None
        if earlier is not None:
            places = np.arange(len(rows)) + len(rows) * _still_fits(earlier, trace)
            trace = Trace.concatenate([trace, self._renumbered(earlier)]).take(places)
        if self.kept:
            kept = [self._kept(name, table, rows, trace, earlier) for name in self.kept]
            values = trace.examples.values.append_column(KEPT, pa.StructArray.from_arrays(kept, self.kept))
            trace = replace(trace, examples=replace(trace.examples, values=values))
        if self.weight_column in table.column_names:
            return trace.weighted(self.loss_weight * row_weights(table[self.weight_column])[rows])
        return trace if self.loss_weight == 1 else trace.weighted(np.full(len(rows), self.loss_weight))

    def _renumbered(self, earlier: Trace) -> Trace:
        examples = replace(earlier.examples, values=earlier.examples.values.select(["origin", "line"]))
        numbers, places = np.unique(examples.field("origin").values, return_inverse=True)
        numbers = np.array([self.renumbered.get(number, number) for number in numbers.tolist()], np.uint32)
        return replace(earlier, examples=examples.with_column("origin", numbers[places]))

    @staticmethod
    def _kept(name: str, table: pa.Table, rows: np.ndarray, trace: Trace, earlier: Trace | None) -> pa.Array:
        """Return the column's value for each of the trace's examples."""
        counts = trace.examples.lengths.lengths
        if name in table.column_names:
            return plain(table[name]).take(np.repeat(rows, counts))
        if earlier is not None and np.array_equal(earlier.examples.lengths.lengths, counts):
            values = earlier.examples.values
            if KEPT in values.column_names and name in values[KEPT].type.names:
                return as_one_array(values[KEPT]).field(name)
        raise DataError(f"The prepared rows do not have the column {name!r}. Prepare them with it in keep_columns.")


def _still_fits(earlier: Trace, trace: Trace) -> np.ndarray:
    """Return whether each example has as many tokens as when it was first prepared."""
    fits = earlier.examples.tokens == trace.examples.tokens
    if (earlier.has_weights & ~fits).any():
        raise DataError(
            "The rows have weights, but their tokens were changed after arrowfeed had prepared them. Change the source "
            f"data instead. To train without the weights, remove the column {TRACE!r}."
        )
    return fits
