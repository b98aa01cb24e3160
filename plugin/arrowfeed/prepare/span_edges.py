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
    doubtful = _doubtful(data, spans, trained, encoder)
    for row in np.unique(spans.rows[doubtful]):
        text, own = data[row].tobytes(), doubtful & (spans.rows == row)
        offsets = encoder.offsets(text.decode())
        bounds = (
            [len(text[:at].decode()) for at in span] for span in zip(spans.starts[own], spans.stops[own], strict=True)
        )
        notes.repaired(SPAN_EDGE, any(_is_misread(offsets, start, stop) for start, stop in bounds))


def _doubtful(data: Ragged, spans: Spans, trained: Ragged, encoder: Encoder) -> np.ndarray:
    trims_spaces, drops_whitespace = (not _tokens_at(encoder.offsets(f"a{blank}b"), 1) for blank in " \n")
    first, last = (data.values[data.offsets[spans.rows] + at] for at in (spans.starts, spans.stops - 1))
    at_a_space = (first == ord(" ")) | (last == ord(" "))
    opens_trained = trained.slice_rows(0, 1).count_nonzero() > 0
    return (last > 127) | opens_trained[spans.rows] | (at_a_space & trims_spaces) | drops_whitespace


def _is_misread(offsets: Offsets, start: int, stop: int) -> bool:
    closing = _tokens_at(offsets, stop - 1)
    # Token 0 is taken for no token.
    return not _tokens_at(offsets, start) or len(closing) != 1 or closing == [0]


def _tokens_at(offsets: Offsets, character: int) -> list[int]:
    return [token for token, (start, stop) in enumerate(offsets) if start <= character < stop]
