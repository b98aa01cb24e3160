"""Tokens as they are stored, and a window on some of them.

A window holds a few numbers for each example. The tokens stay in their shards until they are gathered, so a window
can be as large as packing needs.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import Ragged, groups_of, ranges
from arrowfeed.core.tables import as_one_array
from arrowfeed.engine.entry import Entry
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.workers import Shared
from arrowfeed.io.dataset_rows import Bounds
from arrowfeed.rows.branches import Branches
from arrowfeed.rows.packing import Pieces
from arrowfeed.rows.trace import SPAN_COLUMNS, TokenRuns, Trace, ending_with, plain_spans, spans_of

Tokens = dict[str, Ragged | np.ndarray]
"""Columns with a list of numbers, or one number, for each example. Flags are int8."""

Tracer = Callable[[np.ndarray, TokenRuns], Trace]
"""Given the input row and the spans of each of a window's examples, it returns their trace."""

SHARED = "shared"
"""A job that stores this column has `Branches`: its `input_ids` and `trained` hold only each example's own tokens."""

_SOURCE_ROW = "source_row"
_TOKENS_AT_ONCE = 2**22
_FEW_SHARDS, _SHARDS_IN_A_BLOCK = 64, 4


def narrowed(rows: np.ndarray, tokens: Tokens, kept: np.ndarray) -> Tokens:
    """Return the examples that are `kept`, ready to be stored. Most vocabularies need only two bytes for an id."""

    def narrow(column: Ragged | np.ndarray) -> Ragged | np.ndarray:
        column = column if kept.all() else column.take(np.flatnonzero(kept))
        if isinstance(column, Ragged) and column.values.dtype == np.int32:
            is_small = column.values.view(np.uint32).max(initial=0) < 2**16
            return column.with_values(column.values.astype(np.uint16)) if is_small else column
        return column

    return {name: narrow(column) for name, column in {_SOURCE_ROW: rows, **tokens}.items()}


def as_shard(chunks: Sequence[Tokens]) -> pa.Table:
    def join(parts: list) -> pa.Array:
        if not isinstance(parts[0], Ragged):
            return pa.array(np.concatenate(parts))
        whole = Ragged.concatenate(parts)
        return pa.LargeListArray.from_arrays(whole.offsets, whole.values)

    return pa.table({name: join([chunk[name] for chunk in chunks]) for name in chunks[0]})


class Shard(dict):
    """The columns of a table from `as_shard`, without a copy."""

    def __init__(self, table: pa.Table) -> None:
        for name, array in zip(table.column_names, map(as_one_array, table.columns), strict=True):
            is_list = pa.types.is_large_list(array.type)
            self[name] = Ragged(array.values.to_numpy(), array.offsets.to_numpy()) if is_list else array.to_numpy()
        self._branches = Branches(self[SHARED]) if SHARED in self and self[SHARED].any() else None

    def numbers(self, name: str, examples: np.ndarray) -> np.ndarray:
        if not isinstance(column := self[name], Ragged):
            return column[examples]
        lengths = column.offsets[examples + 1] - column.offsets[examples]
        return lengths + self[SHARED][examples] if self._branches and name in ("input_ids", "trained") else lengths

    def lists(self, name: str, pieces: Pieces) -> Ragged:
        if self._branches and name == "input_ids":
            return self._branches.ids(self[name], pieces)
        if self._branches and name == "trained":
            return self._branches.flags(self[name], pieces)
        starts = self[name].offsets[pieces.rows]
        return self[name].gather(starts + pieces.starts, starts + pieces.stops)


class Window:
    """The examples of some input rows, in the order of those rows. A row may have no example, or several."""

    def __init__(
        self,
        shards: Sequence[Shard],
        owners: np.ndarray,
        rows: np.ndarray,
        read_source: Callable[[], pa.Table],
        tracer: Tracer | None = None,
    ) -> None:
        """Input row `i` is row `rows[i]` of the shard `owners[i]`."""
        firsts, counts = np.zeros((2, len(rows)), np.int64)
        for owner, at in groups_of(owners).items():
            firsts[at] = np.searchsorted(shards[owner][_SOURCE_ROW], rows[at])
            counts[at] = np.searchsorted(shards[owner][_SOURCE_ROW], rows[at], side="right") - firsts[at]
        self.rows = np.repeat(np.arange(len(rows)), counts)
        """Each example's input row, counted from the window's first."""
        self._shards, self._owners, self._examples = shards, owners[self.rows], ranges(firsts, counts)
        self._groups, self._read_source = groups_of(self._owners), read_source
        self._tracer = tracer

    @cached_property
    def source(self) -> pa.Table:
        """The input rows, for a job that keeps the user's columns."""
        return self._read_source()

    def __contains__(self, name: str) -> bool:
        return name in self._shards[0]

    def numbers(self, name: str) -> np.ndarray:
        """Return a column with one number for each example, or the lengths of a column of lists."""
        numbers = np.empty(len(self.rows), np.int64)
        for owner, at in self._groups.items():
            numbers[at] = self._shards[owner].numbers(name, self._examples[at])
        return numbers

    def shared(self) -> np.ndarray:
        """Return how many tokens each example has in common with the one before it, and does not train."""
        return self.numbers(SHARED) if SHARED in self else np.zeros(len(self.rows), np.int64)

    def lists(self, name: str, pieces: Pieces | None = None) -> Ragged:
        """Return pieces of a column of lists, by default all of it. Ids are int32."""
        pieces = Pieces.whole(self.numbers(name)) if pieces is None else pieces
        parts, groups = [], groups_of(self._owners[pieces.rows]) or {0: pieces.rows}
        for owner, at in groups.items():
            own = Pieces(self._examples[pieces.rows[at]], pieces.starts[at], pieces.stops[at])
            parts.append(self._shards[owner].lists(name, own))
        lists = Ragged.concatenate(parts)
        lists = lists.take(np.argsort(np.concatenate([*groups.values()]))) if len(parts) > 1 else lists
        return lists.with_values(lists.values.astype(np.int32)) if lists.values.dtype == np.uint16 else lists

    def trace(self, pieces: Pieces, lengths: np.ndarray) -> Trace | None:
        """Return the trace of pieces of the examples, which have these lengths. It is None if nobody will read it."""
        if self._tracer is None:
            return None
        if SPAN_COLUMNS[0] not in self:
            return self._tracer(self.rows, plain_spans(lengths)).cut(pieces)
        own, parts, weights = map(self.lists, SPAN_COLUMNS)
        spans = spans_of(own.with_values(own.values.astype(np.int64)), parts.values, weights.values)
        return self._tracer(self.rows, ending_with(spans, lengths)).cut(pieces)

    def count_set(self, name: str, pieces: Pieces, in_whole: np.ndarray) -> np.ndarray:
        """Count the set flags of each piece, given those of each example. Flags are read only where that is needed."""
        lengths, counts = self.numbers(name)[pieces.rows], in_whole[pieces.rows]
        unknown = np.flatnonzero((pieces.lengths < lengths) & (counts > 0) & (counts < lengths))
        counts = np.minimum(counts, pieces.lengths)
        for at in groups_of(np.cumsum(pieces.lengths[unknown]) // _TOKENS_AT_ONCE).values():
            counts[unknown[at]] = self.lists(name, pieces.take(unknown[at])).count_nonzero()
        return counts


class StoredTokens(Shared):
    """The shards of one dataset's tokens, and the input rows that each was made from."""

    def __init__(self, entries: Sequence[Entry], bounds: Sequence[Bounds], *, keeps_open: bool) -> None:
        """`keeps_open` is for windows that each draw on every shard."""
        self.entries, self.bounds, self._first_rows = entries, bounds, np.array([start for start, _ in bounds])
        self._keeps_open = keeps_open
        self._open = lru_cache(_FEW_SHARDS if keeps_open else 0)(lambda shard: Shard(entries[shard].read()))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(StoredTokens, keeps_open=self._keeps_open), (self.entries, self.bounds)

    @property
    def is_large(self) -> bool:
        return len(self.entries) > _FEW_SHARDS

    def blocks_of(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """Sorted by this, shuffled rows come from a few shards at a time, and no window has to fetch them all."""
        if not self.is_large:
            return np.zeros(len(rows), np.int8)
        blocks = np.random.default_rng(seed).permutation(len(self.entries)).astype(np.int32) // _SHARDS_IN_A_BLOCK
        return blocks[np.searchsorted(self._first_rows, rows, side="right") - 1]

    def key(self, rows: np.ndarray) -> str:
        shards, *places = self._find(rows)
        return key_of([self.entries[shard].name for shard in shards], table_key(pa.table(places, ["shard", "row"])))

    def window(
        self, rows: np.ndarray, read_source: Callable[[], pa.Table] = lambda: pa.table({}), tracer: Tracer | None = None
    ) -> Window:
        shards, owners, within = self._find(rows)
        return Window([self._open(shard) for shard in shards.tolist() or [0]], owners, within, read_source, tracer)

    def _find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        shards, owners = np.unique(np.searchsorted(self._first_rows, rows, side="right") - 1, return_inverse=True)
        return shards, owners, rows - self._first_rows[shards][owners]
