"""Finding answers in rendered text by the strings around them, as SpecForge does, for a whole batch at once.

Places are offsets into the batch's flat UTF-8 buffer. A search is one vectorised pass for the marker's first byte;
each later byte is compared only at the places that are left.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import Ragged, Spans

_NEWLINE = ord("\n")


def find(texts: Ragged, marker: str) -> np.ndarray:
    """Where the marker starts, in ascending order."""
    needle = marker.encode()
    places = np.flatnonzero(texts.values[: max(0, len(texts.values) - len(needle) + 1)] == needle[0])
    for ahead, byte in enumerate(needle[1:], start=1):
        places = places[texts.values[places + ahead] == byte]
    return places[places + len(needle) <= texts.offsets[_rows_at(texts, places) + 1]]


def holding(strings: pa.LargeStringArray, markers: Sequence[str]) -> np.ndarray:
    """Which strings hold one of the markers. A null one may be among them."""
    texts = Ragged.from_strings(strings)
    return np.unique(np.concatenate([_rows_at(texts, find(texts, marker)) for marker in markers]))


def answers(texts: Ragged, header: str, end: str) -> Spans:
    """From after each header up to and including the next end marker. A header inside an answer starts nothing."""
    headers = find(texts, header)
    rows, starts = _rows_at(texts, headers), headers + len(header.encode())
    row_ends = texts.offsets[rows + 1]
    ends = np.append(find(texts, end), len(texts.values))
    stops = ends[np.searchsorted(ends, starts)] + len(end.encode())
    # An answer that is never closed runs to the end of its text, less a final newline.
    open_stops = row_ends - (texts.values[row_ends - 1] == _NEWLINE)
    stops = np.where(stops <= row_ends, stops, open_stops)
    kept = (np.diff(stops, prepend=-1) != 0) & (starts < stops)
    return _in_rows(texts, starts[kept], stops[kept])


def without(spans: Spans, texts: Ragged, marker: str) -> Spans:
    """The spans with every occurrence of the marker cut out."""
    holes = find(texts, marker)
    bases = texts.offsets[spans.rows]
    opened, closed, hole_ends = bases + spans.starts, bases + spans.stops, holes + len(marker.encode())
    edges = np.unique(np.concatenate([opened, closed, holes, hole_ends]))
    starts, stops = edges[:-1], edges[1:]
    kept = _covered(starts, opened, closed) & ~_covered(starts, holes, hole_ends)
    return _in_rows(texts, starts[kept], stops[kept])


def only(spans: Spans, kept: np.ndarray) -> Spans:
    return Spans(spans.rows[kept], spans.starts[kept], spans.stops[kept])


def last_of_each_row(spans: Spans) -> Spans:
    return only(spans, np.diff(spans.rows, append=-1) != 0)


def _covered(places: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    return np.searchsorted(starts, places, side="right") > np.searchsorted(stops, places, side="right")


def _rows_at(texts: Ragged, places: np.ndarray) -> np.ndarray:
    return np.searchsorted(texts.offsets, places, side="right") - 1


def _in_rows(texts: Ragged, starts: np.ndarray, stops: np.ndarray) -> Spans:
    rows = _rows_at(texts, starts)
    return Spans(rows, starts - texts.offsets[rows], stops - texts.offsets[rows])
