"""Where the parts of an answer that are kept out of the loss lie in the rendered text."""

import numpy as np
import pyarrow as pa

from arrowfeed.core import exact_json
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import Conversations


def divided(
    texts: pa.LargeStringArray,
    spans: Spans,
    trained: np.ndarray,
    messages: np.ndarray,
    conversations: Conversations,
    notes: Notes,
) -> tuple[Spans, np.ndarray]:
    """Cut the trained spans at the edges of those parts. Return the pieces, and whether each is trained.

    `messages` has the flat place of each span's answer.
    """
    flags = conversations.part_flags
    assert flags is not None
    data, pieces = Ragged.from_strings(texts), []
    has_parts = is_valid(flags)[messages] & trained
    for message in np.unique(messages[has_parts]).tolist():
        own = np.flatnonzero(messages == message)
        row, bounds = int(spans.rows[own[0]]), list(zip(spans.starts[own], spans.stops[own], strict=True))
        has_reasoning = conversations.reasoning is not None and bool(conversations.reasoning[message].as_py())
        parts = exact_json.loads(flags[message].as_py())
        gaps = _untrained(data[row].tobytes(), bounds[0][0], bounds[-1][1], parts, is_at_end=has_reasoning)
        if gaps is None:
            cause = "a part of an answer is not to be trained, but the chat template rewrites that answer's text"
            notes.reject([row], column=None, cause=cause, fix="keep the whole message out of the loss, or none of it")
        for start, stop in bounds:
            edges = [start, *(min(max(edge, start), stop) for edge in gaps or ()), stop]
            pieces += [(row, edges[at], edges[at + 1], at % 2 == 0) for at in range(len(edges) - 1)]
    whole = np.column_stack([spans.rows, spans.starts, spans.stops, trained])[~has_parts]
    table = np.concatenate([whole, np.array(pieces, np.int64).reshape(-1, 4)])
    table = table[table[:, 1] < table[:, 2]]
    rows, starts, stops, kept = table[np.lexsort((table[:, 1], table[:, 0]))].T
    return Spans(rows, starts, stops), kept.astype(bool)


def _untrained(text: bytes, start: int, stop: int, parts: list, *, is_at_end: bool) -> list[int] | None:
    """The start and the stop of each part that is not trained, or None if one is not in `text[start:stop]`."""
    whole = "".join(part for part, _ in parts).strip().encode()
    # Reasoning comes first, and may quote the answer.
    found = text.rfind(whole, start, stop) if is_at_end else text.find(whole, start, stop)
    position = max(start, found)
    edges: list[int] = []
    for part, is_trained in parts:
        given, bare = part.encode(), part.strip().encode()
        first = text.find(bare, position, stop)
        if first < 0 and not is_trained:
            return None
        if first < 0:
            continue
        last = first + len(bare)
        # White space belongs to the part as far as the template has kept it.
        leading, _, trailing = given.partition(bare) if bare else (b"", b"", given)
        first -= len(leading) * text.endswith(leading, max(start, edges[-1] if edges else 0), first)
        position = last + len(trailing) * text.startswith(trailing, last, stop)
        edges += [] if is_trained else [first, position]
    return edges
