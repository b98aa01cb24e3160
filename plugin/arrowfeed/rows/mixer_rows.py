"""The rows that a folded batch shows to a recurrent or convolution layer which cannot be given its states.

Padding on the left stays, because a bias can carry it into the state. It is a prefix like any other: each of its
columns is one token that all rows share. Those tokens are numbered after the folded ones.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from arrowfeed.rows.folding import Fold

Indices = TypeVar("Indices")


class MixerRows(NamedTuple, Generic[Indices]):
    inputs: Indices
    """For each row and column, its place among the folded tokens."""
    places: Indices
    """For each row and column, the number of its token."""
    firsts: Indices
    """For each token, its first place in the flattened rows."""
    mask: Indices
    """It is 0 at padding on the left, and is empty if there is none."""


def plan_mixer_rows(fold: Fold) -> MixerRows[np.ndarray]:
    rows, firsts, _, stops = np.array(fold.segments).T  # A repeated row has no segment.
    padding, columns = fold.padding_token, np.arange(stops.max())
    # What follows a row's end is never read. Repeating its last token keeps other rows' values out of it.
    tokens = np.take_along_axis(fold.places[rows], np.minimum(columns, stops[:, None] - 1), axis=1)
    mask = columns >= firsts[:, None]
    tokens = np.where(mask, tokens, padding + columns)
    _, first_places = np.unique(tokens, return_index=True)
    return MixerRows(np.minimum(tokens, padding), tokens, first_places, mask[:0] if mask.all() else mask)
