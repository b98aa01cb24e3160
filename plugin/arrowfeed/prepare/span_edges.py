"""Counts the rows that transformers masks wrongly where it finds a span's tokens by its first and last character.

If that character lies in no token, it trains nothing more of the row, or all the rest of it. If the last one is spread
over several tokens, it trains only the first of them. Few spans can be affected, and only their rows are looked at.
"""

import numpy as np
import pyarrow as pa

from arrowfeed.base.notes import Notes
from arrowfeed.base.ragged import Ragged
from arrowfeed.base.spans import Spans
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.tokens.reference import Offsets

SPAN_EDGE = "mask kept to its span"


def count_misread_spans(
    texts: pa.LargeStringArray, spans: Spans, trained: Ragged, encoder: Encoder, notes: Notes
) -> None:
    """`trained` has a flag for each token."""
    data = Ragged.from_strings(texts)
    for row in np.unique(spans.rows[_doubtful(data, spans, trained, encoder)]):
        text, own = data[row].tobytes(), spans.rows == row
        starts, stops = ([len(text[:at].decode()) for at in edges[own]] for edges in (spans.starts, spans.stops))
        misread = _mask_by_end_characters(encoder.offsets(text.decode()), starts, stops)
        notes.repaired(SPAN_EDGE, not np.array_equal(misread, trained[row]))


def _doubtful(data: Ragged, spans: Spans, trained: Ragged, encoder: Encoder) -> np.ndarray:
    trims_spaces, drops_whitespace = (_token_at(encoder.offsets(f"a{blank}b"), 1) is None for blank in " \n")
    first, last = (data.values[data.offsets[spans.rows] + at] for at in (spans.starts, spans.stops - 1))
    at_a_space = (first == ord(" ")) | (last == ord(" "))
    opens_trained = trained.slice_rows(0, 1).count_nonzero() > 0
    return (last > 127) | opens_trained[spans.rows] | (at_a_space & trims_spaces) | drops_whitespace


def _mask_by_end_characters(offsets: Offsets, starts: list[int], stops: list[int]) -> np.ndarray:
    mask = np.zeros(len(offsets), bool)
    for start, stop in zip(starts, stops, strict=True):
        if (first := _token_at(offsets, start)) is None:
            break
        last = _token_at(offsets, stop - 1) or len(offsets)  # Token 0 is taken for no token, too.
        mask[first : last + 1] = True
    return mask


def _token_at(offsets: Offsets, character: int) -> int | None:
    return next((token for token, (start, stop) in enumerate(offsets) if start <= character < stop), None)
