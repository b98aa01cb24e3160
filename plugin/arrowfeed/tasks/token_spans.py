"""The parts and weights of a chat's segments, as those of its tokens.

An encoder gives each token the largest value among the spans that it overlaps. The value of a segment is therefore its
rank among the batch's distinct pairs of a part and a weight, which takes one byte for each token as a rule.
"""

from dataclasses import dataclass

import numpy as np

from arrowfeed.chat.segments import Segments
from arrowfeed.core.names import ChatPart
from arrowfeed.core.ragged import Ragged, Spans
from arrowfeed.engine.window import Tokens
from arrowfeed.rows.packing import Pieces
from arrowfeed.rows.trace import SPAN_COLUMNS, spans_of


@dataclass(frozen=True)
class Palette:
    """The part and the weight of each rank. Rank 0 is that of the tokens in no segment."""

    parts: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, segments: Segments, *, trains_rest: bool) -> tuple["Palette", Spans]:
        """Return the palette, and the segments with their ranks.

        Of two that share a token, an answer wins against a prompt, and else the larger weight wins. If the rest of the
        text is trained, a weight of 0 counts as the largest, so that nothing of a message that is left out is trained.
        """
        segments = segments if trains_rest else segments.take(segments.weights > 0)
        sizes = np.unique(np.where(segments.weights == 0, np.inf, segments.weights), return_inverse=True)[1]
        keys = ((segments.parts != ChatPart.OTHER) * len(sizes) + sizes) * len(ChatPart) + segments.parts
        _, firsts, ranks = np.unique(keys, return_index=True, return_inverse=True)
        parts = np.append(np.int8(ChatPart.OTHER), segments.parts[firsts])
        weights = np.append(np.float32(trains_rest), segments.weights[firsts])
        values = (ranks + 1).astype(np.min_scalar_type(len(firsts)))
        return cls(parts, weights), Spans(segments.rows, segments.starts, segments.stops, values)

    def labels(self, ranks: Ragged, prompts: np.ndarray | None = None) -> tuple[np.ndarray | None, Tokens]:
        """Return whether each token is trained, or None if all are, and the columns of the spans.

        `prompts` says how many of each example's first tokens are not trained in any case.
        """
        prompts = np.zeros(len(ranks), np.int64) if prompts is None else prompts
        prompt_stops = ranks.offsets[:-1] + prompts
        changes = np.flatnonzero(ranks.values[1:] != ranks.values[:-1]) + 1
        edges = np.sort(np.concatenate([changes, ranks.offsets, prompt_stops]), kind="stable")
        edges = edges[np.diff(edges, prepend=-1) > 0]  # `np.unique` would not use that they are three sorted runs.
        lengths = Ragged(np.diff(edges), np.searchsorted(edges, ranks.offsets))
        own = ranks.values[edges[:-1]]
        trained = (self.weights[own] > 0) & (edges[:-1] >= np.repeat(prompt_stops, lengths.lengths))
        columns = _columns(lengths, self.parts[own] * trained, np.where(trained, self.weights[own], np.float32(1)))
        return None if trained.all() else np.repeat(trained, lengths.values), columns


def without_starts(tokens: Tokens, counts: np.ndarray) -> Tokens:
    """Return the ids, the flags and the spans of the examples without so many first tokens. Other columns stay."""
    lists = {name: column for name, column in tokens.items() if isinstance(column, Ragged)}
    lengths, parts, weights = (lists[name] for name in SPAN_COLUMNS)
    whole = lists["input_ids"].lengths
    spans = spans_of(lengths, parts.values, weights.values).cut(Pieces(np.arange(len(whole)), counts, whole))
    sliced = {name: lists[name].slice_rows(counts, whole) for name in ("input_ids", "trained")}
    return tokens | sliced | _columns(spans.lengths, spans.field("part").values, spans.field("weight").values)


def _columns(lengths: Ragged, parts: np.ndarray, weights: np.ndarray) -> Tokens:
    values = lengths.values.astype(np.int32), parts, weights
    return {name: lengths.with_values(own) for name, own in zip(SPAN_COLUMNS, values, strict=True)}
