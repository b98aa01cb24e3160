"""The parts of texts that are trained."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Spans:
    """Span `i` covers UTF-8 bytes `starts[i]` up to `stops[i]` of text `rows[i]`, counted from that text's start.

    All three are int64. Spans are sorted by row and then by start, and do not overlap.
    """

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
