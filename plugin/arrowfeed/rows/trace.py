"""What a training row knows about its tokens: where each example is from, and each span's part and weight.

Both are runs of tokens that follow one another, so they are cut, joined and packed by their lengths alone. A row holds
them in one struct column, with a list for each field:

    length, origin, line                   for each example. A prepared dataset names its origins (`io/provenance.py`).
    columns                                for each example, the values of `keep_columns`. Only packed rows have it.
    span_length, span_part, span_weight    for each span. They are empty if the row has no part and no weight, and
                                           `span_weight` is empty if all its weights are 1.

A pair or a labelled answer is one example with one span, whose length says nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import Ragged, offsets_of, ranges
from arrowfeed.core.tables import owners_of
from arrowfeed.rows.packing import Pieces


class ChatPart(IntEnum):
    """What a span of a chat holds. Any other data is all `OTHER`."""

    OTHER = 0
    ANSWER = 1
    REASONING = 2
    TOOL_CALL = 3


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
        tables = [part.values for part in parts]
        lengths = Ragged.concatenate([part.lengths for part in parts])
        return cls(lengths, pa.concat_tables(tables, promote_options="permissive"))

    @property
    def tokens(self) -> np.ndarray:
        """The length of each sequence."""
        return np.diff(offsets_of(self.lengths.values)[self.lengths.offsets])

    def take(self, at: np.ndarray) -> TokenRuns:
        lengths = self.lengths.take(at)
        return TokenRuns(lengths, self.values.take(ranges(self.lengths.offsets[at], lengths.lengths)))

    def cut(self, pieces: Pieces) -> TokenRuns:
        """Return these pieces of the sequences. An empty piece has no runs."""
        edges = offsets_of(self.lengths.values)
        origins = edges[self.lengths.offsets[pieces.rows]]
        starts, stops = origins + pieces.starts, origins + pieces.stops
        firsts = np.searchsorted(edges, starts, "right") - 1
        counts = np.where(starts < stops, np.searchsorted(edges, stops) - firsts, 0)
        runs, owners = ranges(firsts, counts), owners_of(counts)
        lengths = np.minimum(edges[runs + 1], stops[owners]) - np.maximum(edges[runs], starts[owners])
        return TokenRuns(Ragged.from_lengths(lengths, counts), self.values.take(runs))

    def joined(self, offsets: np.ndarray) -> TokenRuns:
        """Return one sequence for each group of neighbours. Group `i` is `offsets[i]` up to `offsets[i + 1]`."""
        return replace(self, lengths=Ragged(self.lengths.values, self.lengths.offsets[offsets]))

    def field(self, name: str) -> Ragged:
        """Return a column of numbers, with a list for each sequence."""
        return self.lengths.with_values(self.values[name].to_numpy())


def spans_of(lengths: Ragged, parts: np.ndarray | None = None, weights: np.ndarray | None = None) -> TokenRuns:
    """Return spans with these lengths. By default they are of no part, and have the weight 1."""
    count = len(lengths.values)
    parts = np.zeros(count, np.int8) if parts is None else parts.astype(np.int8, copy=False)
    weights = np.ones(count, np.float32) if weights is None else weights.astype(np.float32, copy=False)
    return TokenRuns(lengths, pa.table({"part": parts, "weight": weights}))


def plain_spans(tokens: np.ndarray) -> TokenRuns:
    """Return one span for each sequence, of no part and with the weight 1."""
    return spans_of(Ragged(tokens, np.arange(len(tokens) + 1)))
