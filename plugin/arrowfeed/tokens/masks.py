"""Which tokens overlap a span of the text, as the reference's offsets would say.

One running sum of the tokens' widths places them all, and a binary search finds the first and last token of each span.
All further work is per span, not per token.
"""

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import INT32_MAX, Ragged, Spans, ranges
from arrowfeed.tokens.buffers import NO_ROWS, rows_matching
from arrowfeed.tokens.snapshot import Snapshot
from arrowfeed.tokens.widths import WHITESPACE, Widths

_SPACE = "Ġ"


class SpanMasker:
    def __init__(self, snapshot: Snapshot, vocabulary: dict[str, int], size: int) -> None:
        self._widths = Widths(snapshot, vocabulary, size)
        trimmers = [step for step in snapshot.steps("post_processor") if step.get("trim_offsets")]
        self._trim = _Trim(snapshot, vocabulary, size, trimmers[0]["add_prefix_space"]) if trimmers else None
        # Offsets trimmed twice, or around a space that is not in the text, follow no rule worth copying.
        odd = len(trimmers) > 1 or self._widths.adds_space or snapshot.model["byte_fallback"]
        self._unplaceable = bool(trimmers) and odd

    def mask(self, texts: pa.LargeStringArray, ids: Ragged, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The mask over the flat ids, and the rows in which it cannot be trusted."""
        if self._unplaceable:
            return np.zeros(len(ids.values), spans.values.dtype), np.arange(len(texts))
        edges, irregular = self._place(texts, ids)
        regular = np.ones(len(texts), bool)
        regular[irregular] = False
        usable = regular[spans.rows]
        row_starts, row_stops = ids.offsets[spans.rows[usable]], ids.offsets[spans.rows[usable] + 1]
        # In the type of `edges`, which numpy would otherwise widen for the search.
        starts, stops = ((edges[row_starts] + at[usable]).astype(edges.dtype) for at in (spans.starts, spans.stops))

        first = np.searchsorted(edges, starts, "right") - 1
        if self._widths.adds_space:
            # A token that is only the added space has no width. The reference places it on the next character.
            first -= (first > 0) & (edges[first - 1] == starts)
        last = np.searchsorted(edges, stops, "left")
        first, last = first.clip(row_starts, row_stops), last.clip(row_starts, row_stops)
        filled = first < last
        first, last, starts, stops = first[filled], last[filled], starts[filled], stops[filled]
        if self._trim:
            is_first = last - 1 == row_starts[filled]
            last = last - (self._trim.start(ids, edges, last - 1, is_first) >= stops)
            first = first + (self._trim.stop(ids, edges, first, first == row_starts[filled]) <= starts)
        return _filled(first, last, spans.values[usable][filled], len(ids.values)), irregular

    def _place(self, texts: pa.LargeStringArray, ids: Ragged) -> tuple[np.ndarray, np.ndarray]:
        """Where each token starts in one count of bytes over all rows, and the rows where that is unreliable."""
        data, widths = Ragged.from_strings(texts), self._widths.narrowest(ids)
        edges = _edges(widths, len(data.values))
        doubted = np.flatnonzero((np.diff(edges[ids.offsets]) != data.lengths) | self._widths.may_be_too_wide)
        if self._trim:
            return edges, np.union1d(doubted, self._trim.irregular_rows(texts))
        if len(doubted) == 0 or not (self._widths.strips or self._widths.adds_space):
            return edges, doubted
        own = ids.take(doubted)
        corrected, irregular = self._widths.corrected(texts.take(doubted), own)
        widths[ranges(ids.offsets[doubted], own.lengths)] = corrected
        return _edges(widths, len(data.values)), doubted[irregular]


class _Trim:
    """Some post-processors leave a token's outer spaces out of its offsets."""

    def __init__(self, snapshot: Snapshot, vocabulary: dict[str, int], size: int, keeps_first_space: bool) -> None:
        self._keeps_first_space = keeps_first_space
        self._leading, self._trailing = np.zeros((2, size), np.int32)
        spellings = {**vocabulary, **{token["content"]: token["id"] for token in snapshot.added}}
        blank, ids = _SPACE + WHITESPACE, list(spellings.values())
        self._leading[ids] = [len(spelling) - len(spelling.lstrip(blank)) for spelling in spellings]
        self._trailing[ids] = [len(spelling) - len(spelling.rstrip(blank)) for spelling in spellings]
        # The trimming counts characters, and here they are taken for bytes.
        wide = {character for token in snapshot.added for character in token["content"] if not character.isascii()}
        self._wide_blanks = "".join(wide.intersection(blank))

    def irregular_rows(self, texts: pa.LargeStringArray) -> np.ndarray:
        return rows_matching(texts, f"[{self._wide_blanks}]") if self._wide_blanks else NO_ROWS

    def start(self, ids: Ragged, edges: np.ndarray, tokens: np.ndarray, is_first: np.ndarray) -> np.ndarray:
        leading = self._leading[ids.values[tokens]]
        return edges[tokens] + np.where(self._keeps_first_space & is_first & (leading == 1), 0, leading)

    def stop(self, ids: Ragged, edges: np.ndarray, tokens: np.ndarray, is_first: np.ndarray) -> np.ndarray:
        trimmed = edges[tokens + 1] - self._trailing[ids.values[tokens]]
        return np.maximum(trimmed, self.start(ids, edges, tokens, is_first))


def _edges(widths: np.ndarray, text_bytes: int) -> np.ndarray:
    # Normalizing can triple a text.
    edges = np.zeros(len(widths) + 1, np.int32 if 4 * text_bytes < INT32_MAX else np.int64)
    np.cumsum(widths, dtype=edges.dtype, out=edges[1:])
    return edges


def _filled(starts: np.ndarray, stops: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Return each stretch's value in it, and 0 elsewhere. They are in order, and neighbours may share a token."""
    bounds, runs = np.empty(2 * len(starts) + 2, np.int64), np.zeros(2 * len(starts) + 1, values.dtype)
    bounds[0], bounds[1:-1:2], bounds[2:-1:2], bounds[-1], runs[1::2] = 0, starts, stops, size, values
    mask = np.repeat(runs, np.diff(np.maximum.accumulate(bounds)))
    np.maximum.at(mask, starts[starts < stops], values[starts < stops])
    return mask
