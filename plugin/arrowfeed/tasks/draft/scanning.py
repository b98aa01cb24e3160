"""Finds answers in rendered text by the strings around them, as SpecForge does, for a whole batch at once."""

import numpy as np
import pyarrow as pa

from arrowfeed.chat.kernels import Column, occurrences
from arrowfeed.chat.renderer import Renderer
from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Spans
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.values import TEXT


def spans_between(texts: Column, header: str, end: str) -> Spans:
    """From after each header up to and including the next end marker. A header inside an answer starts nothing."""
    rows, headers = occurrences(texts, header)
    starts, row_ends = headers + len(header.encode()), texts.stops[rows]
    ends = np.append(occurrences(texts, end)[1], len(texts.buffer.data))
    stops = ends[np.searchsorted(ends, starts)] + len(end.encode())
    # An answer that is never closed runs to the end of its text, less a final newline.
    open_stops = row_ends - (texts.buffer.data[row_ends - 1] == ord("\n"))
    stops = np.where(stops <= row_ends, stops, open_stops)
    kept = (np.diff(stops, prepend=-1) != 0) & (starts < stops)
    return _in_rows(texts, starts[kept], stops[kept])


def spans_without(spans: Spans, texts: Column, marker: str) -> Spans:
    """Return the spans with every occurrence of the marker cut out."""
    _, holes = occurrences(texts, marker)
    bases = texts.starts[spans.rows]
    opened, closed, hole_ends = bases + spans.starts, bases + spans.stops, holes + len(marker.encode())
    edges = np.unique(np.concatenate([opened, closed, holes, hole_ends]))
    starts, stops = edges[:-1], edges[1:]
    kept = _covered(starts, opened, closed) & ~_covered(starts, holes, hole_ends)
    return _in_rows(texts, starts[kept], stops[kept])


def spans_trained(spans: Spans, conversations: Conversations, notes: Notes) -> Spans:
    """Leave out the answers that must stay out of the loss. In a row with such answers, each needs its own span."""
    if conversations.trained is None:
        return spans
    assistant = conversations.has_role("assistant")
    matched = np.bincount(spans.rows, minlength=len(conversations)) == conversations.count_per_row(assistant)
    notes.reject(
        np.flatnonzero(~matched & (conversations.count_per_row(assistant & ~conversations.trained) > 0)),
        column=None,
        cause="some answers must stay out of the loss, but the template's markers do not tell the answers apart",
        fix="leave chat_template out, to use the tokenizer's own",
    )
    kept = np.ones(len(spans.rows), bool)
    kept[matched[spans.rows]] = conversations.trained[assistant & matched[conversations.owners]]
    return spans.where(kept)


def own_markers(renderer: Renderer) -> tuple[str, str]:
    """Return the header and the end marker of an earlier answer, as the tokenizer's own template writes them."""
    roles = pa.array(["user", "assistant"] * 2, TEXT)
    probe = Conversations(offsets=np.array([0, 4]), roles=roles, contents=pa.array(list("①②③④"), TEXT))
    texts, spans = renderer.render_with_spans(probe, Notes())
    if len(spans.rows):
        text = texts[0].as_py().encode()
        end = text[spans.starts[0] : spans.stops[0]].decode().partition("②")[2]
        between = text[: spans.starts[0]].decode().partition("①")[2]
        if (header := between.removeprefix(end).lstrip()) and end:
            return header, end
    raise DataError(
        "The tokenizer's template does not show where answers start and end in preformatted text. "
        "Give the conversations as messages, or install SpecForge and set chat_template to one of its names."
    )


def _covered(places: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    return np.searchsorted(starts, places, side="right") > np.searchsorted(stops, places, side="right")


def _in_rows(texts: Column, starts: np.ndarray, stops: np.ndarray) -> Spans:
    """`starts` and `stops` are places in the buffer of all the texts."""
    rows = np.searchsorted(texts.starts, starts, side="right") - 1
    return Spans(rows, starts - texts.starts[rows], stops - texts.starts[rows])
