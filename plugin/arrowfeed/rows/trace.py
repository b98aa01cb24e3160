"""What a training row knows about its tokens: where each example is from, and each span's part and weight.

Both are runs of tokens that follow one another, so they are cut, joined and packed by their lengths alone. A row holds
them in one struct column, with a list for each field:

    length, origin, line                   for each example. A prepared dataset names its origins (`io/provenance.py`).
    columns                                for each example, the values of `keep_columns`, if that is set.
    span_length, span_part, span_weight    for each span. They are empty if the row has no part and no weight, and
                                           `span_weight` is empty if all its weights are 1.

A pair or a labelled answer is one example with one span, whose length says nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import ChatPart
from arrowfeed.core.ragged import Ragged, offsets_of, ranges
from arrowfeed.core.tables import as_one_array, owners_of
from arrowfeed.rows.packing import Pieces

SPAN_COLUMNS = ("span_lengths", "span_parts", "span_weights")
"""The columns of stored tokens that hold an example's spans. They cover its own tokens, or are empty."""
KEPT = "columns"


@dataclass(frozen=True)
class TokenRuns:
    """Sequences of tokens, each divided into runs that cover it."""

    lengths: Ragged
    """The lengths of each sequence's runs."""
    values: pa.Table
    """A row for each run."""

    @classmethod
    def whole(cls, tokens: np.ndarray, values: pa.Table) -> TokenRuns:
        """Return sequences of one run each."""
        return cls(Ragged(tokens, np.arange(len(tokens) + 1)), values)

    @classmethod
    def concatenate(cls, parts: Sequence[TokenRuns]) -> TokenRuns:
        lengths = Ragged.concatenate([part.lengths for part in parts])
        return cls(lengths, pa.concat_tables(part.values for part in parts))

    @property
    def tokens(self) -> np.ndarray:
        """The length of each sequence."""
        return np.diff(offsets_of(self.lengths.values)[self.lengths.offsets])

    def take(self, at: np.ndarray) -> TokenRuns:
        lengths = self.lengths.take(at)
        return TokenRuns(lengths, self.values.take(ranges(self.lengths.offsets[at], lengths.lengths)))

    def cut(self, pieces: Pieces) -> TokenRuns:
        """Return these pieces of the sequences, without any empty run."""
        edges = offsets_of(self.lengths.values)
        origins = edges[self.lengths.offsets[pieces.rows]]
        starts, stops = origins + pieces.starts, origins + pieces.stops
        # Most pieces are whole sequences, and need no search.
        firsts, lasts = self.lengths.offsets[pieces.rows], self.lengths.offsets[pieces.rows + 1]
        inner = np.flatnonzero((pieces.starts > 0) | (stops != edges[lasts]))
        firsts[inner] = np.searchsorted(edges, starts[inner], "right") - 1
        lasts[inner] = np.searchsorted(edges, stops[inner])
        counts = np.where(starts < stops, lasts - firsts, 0)
        runs, owners = ranges(firsts, counts), owners_of(counts)
        is_filled = edges[runs] < edges[runs + 1]
        runs, owners = runs[is_filled], owners[is_filled]
        lengths = np.minimum(edges[runs + 1], stops[owners]) - np.maximum(edges[runs], starts[owners])
        return TokenRuns(
            Ragged.from_lengths(lengths, np.bincount(owners, minlength=len(starts))), self.values.take(runs)
        )

    def joined(self, offsets: np.ndarray) -> TokenRuns:
        """Return one sequence for each group of neighbours. Group `i` is `offsets[i]` up to `offsets[i + 1]`."""
        return replace(self, lengths=Ragged(self.lengths.values, self.lengths.offsets[offsets]))

    def merged(self, goes_on: np.ndarray) -> TokenRuns:
        """Add each flagged run to the one before it, unless it is the first of its sequence."""
        is_first = np.append(~goes_on, True)
        is_first[self.lengths.offsets] = True
        firsts = np.flatnonzero(is_first)
        lengths = Ragged(
            np.diff(offsets_of(self.lengths.values)[firsts]), np.searchsorted(firsts, self.lengths.offsets)
        )
        return TokenRuns(lengths, self.values.take(firsts[:-1]))

    def with_column(self, name: str, values: np.ndarray) -> TokenRuns:
        return replace(self, values=self.values.set_column(self.values.column_names.index(name), name, [values]))

    def field(self, name: str) -> Ragged:
        """Return a column of numbers, with a list for each sequence."""
        return self.lengths.with_values(self.values[name].to_numpy())


def spans_of(lengths: Ragged, parts: np.ndarray | None = None, weights: np.ndarray | None = None) -> TokenRuns:
    """Return spans with these lengths. By default they are of no part, and have the weight 1."""
    count = len(lengths.values)
    parts = np.full(count, ChatPart.OTHER, np.int8) if parts is None else parts.astype(np.int8, copy=False)
    weights = np.ones(count, np.float32) if weights is None else weights.astype(np.float32, copy=False)
    return TokenRuns(lengths, pa.table({"part": parts, "weight": weights}))


def plain_spans(tokens: np.ndarray) -> TokenRuns:
    """Return one span for each sequence, of no part and with the weight 1."""
    return spans_of(Ragged(tokens, np.arange(len(tokens) + 1)))


@dataclass(frozen=True)
class Trace:
    """The examples and the spans of the same sequences of tokens."""

    examples: TokenRuns
    """With the columns `origin` and `line`, and `KEPT` if there are any."""
    spans: TokenRuns
    """With the columns `part` and `weight`."""

    @classmethod
    def concatenate(cls, parts: Sequence[Trace]) -> Trace:
        examples = TokenRuns.concatenate([part.examples for part in parts])
        return cls(examples, TokenRuns.concatenate([part.spans for part in parts]))

    @classmethod
    def from_arrow(cls, column: pa.ChunkedArray) -> Trace:
        """Read the column of training rows. A row that has none is a sequence without tokens."""
        fields = dict(zip(column.type.names, as_one_array(column).flatten(), strict=True))
        lengths, span_lengths, parts, weights = (
            _numbers(fields[name], np.float32 if name == "span_weight" else np.int64)
            for name in ("length", "span_length", "span_part", "span_weight")
        )
        values = {name: _numbers(fields[name], np.uint32).values for name in ("origin", "line")}
        if KEPT in fields:
            kept = [lists.flatten() for lists in fields[KEPT].flatten()]
            values[KEPT] = pa.StructArray.from_arrays(kept, fields[KEPT].type.names)
        examples = TokenRuns(lengths, pa.table(values))
        every_weight = np.ones(len(parts.values), np.float32)
        every_weight[np.repeat(weights.lengths > 0, parts.lengths)] = weights.values
        return cls(examples, ending_with(spans_of(span_lengths, parts.values, every_weight), examples.tokens))

    def take(self, at: np.ndarray) -> Trace:
        return Trace(self.examples.take(at), self.spans.take(at))

    def cut(self, pieces: Pieces) -> Trace:
        return Trace(self.examples.cut(pieces), self.spans.cut(pieces))

    def joined(self, offsets: np.ndarray) -> Trace:
        return Trace(self.examples.joined(offsets), self.spans.joined(offsets))

    def weighted(self, factors: np.ndarray) -> Trace:
        """Multiply the weights of each sequence."""
        weights = self.spans.field("weight")
        products = weights.values * np.repeat(factors, weights.lengths).astype(np.float64)
        if (largest := products.max(initial=0)) > np.finfo(np.float32).max:
            raise DataError(f"The weights of a token multiply to {largest:.3g}, which float32 cannot hold. Lower them.")
        # A trained token's weight must not round to 0.
        products[products > 0] = products[products > 0].clip(min=np.finfo(np.float32).tiny)
        return replace(self, spans=self.spans.with_column("weight", products.astype(np.float32)))

    @property
    def has_weights(self) -> np.ndarray:
        """Whether each sequence has a weight other than 1."""
        weights = self.spans.field("weight")
        return weights.with_values(weights.values != 1).count_nonzero() > 0

    def or_else(self, other: Trace) -> Trace:
        """Take `other`'s sequence wherever that has another length, since the user has then changed the row."""
        fits = self.examples.tokens == other.examples.tokens
        if (self.has_weights & ~fits).any():
            raise DataError(
                "The rows have weights, but their tokens were changed after arrowfeed had prepared them. Change the "
                "source data instead."
            )
        return Trace.concatenate([other, self]).take(np.arange(len(fits)) + len(fits) * fits)

    def fitted(self, tokens: np.ndarray) -> Trace:
        """Return the trace of rows that now have these lengths. One that was changed is from an unknown place."""
        nowhere, schema = np.zeros(len(tokens), np.uint32), self.examples.values.schema
        values = [pa.nulls(len(tokens), field.type) if field.name == KEPT else nowhere for field in schema]
        return self.or_else(Trace(TokenRuns.whole(tokens, pa.table(values, schema=schema)), plain_spans(tokens)))

    def in_rows(self, lengths: np.ndarray) -> pa.StructArray:
        """Return the column for rows of these lengths, which the sequences fill in their order."""
        ends, own_ends = offsets_of(lengths), offsets_of(self.examples.tokens)
        if np.array_equal(own_ends[firsts := np.searchsorted(own_ends, ends)], ends):  # No sequence is divided.
            return self.joined(firsts).to_arrow()
        whole = self.joined(np.array([0, len(self.examples.lengths)]))
        return whole.cut(Pieces(np.zeros(len(lengths), np.int64), ends[:-1], ends[1:])).to_arrow()

    def to_arrow(self) -> pa.StructArray:
        """Return the column, with a row for each sequence."""
        examples, spans = self.examples, self.spans
        parts, weights = spans.field("part").values, spans.field("weight").values
        spans = spans.merged((parts == np.roll(parts, 1)) & (weights == np.roll(weights, 1)))
        counts, has_weights = spans.lengths.lengths, self.has_weights
        has_spans = has_weights | (spans.field("part").count_nonzero() > 0)
        lists = {
            "length": examples.lengths.with_values(examples.lengths.values.astype(np.int32)),
            "origin": examples.field("origin"),
            "line": examples.field("line"),
            "span_length": spans.lengths.with_values(spans.lengths.values.astype(np.int32)).slice_rows(
                0, counts * has_spans
            ),
            "span_part": spans.field("part").slice_rows(0, counts * has_spans),
            "span_weight": spans.field("weight").slice_rows(0, counts * has_weights),
        }
        fields = {name: own.to_arrow() for name, own in lists.items()}
        if KEPT in examples.values.column_names:
            kept, offsets = as_one_array(examples.values[KEPT]), examples.lengths.offsets.astype(np.int32)
            columns = [pa.ListArray.from_arrays(offsets, values) for values in kept.flatten()]
            fields[KEPT] = pa.StructArray.from_arrays(columns, kept.type.names)
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def ending_with(spans: TokenRuns, tokens: np.ndarray) -> TokenRuns:
    """Return sequences of so many tokens that end with these spans. What comes before them is one plain span."""
    count = len(tokens)
    both = TokenRuns.concatenate([plain_spans(tokens - spans.tokens), spans])
    return both.take(np.arange(2 * count).reshape(2, count).T.ravel()).joined(2 * np.arange(count + 1))


def _numbers(lists: pa.Array, dtype: type) -> Ragged:
    """A stream gives other types than were stored, and none at all for lists that are empty."""
    return Ragged.from_arrow(lists.cast(pa.list_(pa.from_numpy_dtype(dtype))))
