"""The rows that a folded batch shows to a recurrent or convolution layer.

Such a layer is causal, so padding on the right can be cut off. Rows of like length form a group, which is as wide as
its longest row. Padding on the left stays, because a bias can carry it into the state. It is a prefix like any other:
each of its columns is one token that all rows share.

Tokens are numbered in the order in which the groups first hold them, so a group needs only its own and earlier ones.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from arrowfeed.rows.folding import Fold

Indices = TypeVar("Indices")

# Another group must save more places than its call costs.
_PLACES_PER_CALL = 128


class RowGroup(NamedTuple, Generic[Indices]):
    inputs: Indices
    """For each row and column, its place among the folded tokens."""
    places: Indices
    """For each row and column, the number of its token."""
    new: Indices
    """For each token that no earlier group has, its first place in the flattened group."""
    mask: Indices
    """It is 0 at padding on the left, and is empty if there is none."""


def plan_mixer_rows(fold: Fold, most_groups: int) -> tuple[list[RowGroup[np.ndarray]], np.ndarray]:
    """Return the groups, and the number of each folded token. The token that stands for padding comes after all."""
    padding, width = len(fold.sources) - 1, fold.places.shape[1]
    rows, first_tokens = np.unique(fold.sources[:-1] // width, return_index=True)  # A repeated row adds no token.
    places = fold.places[rows[np.argsort(first_tokens)]]
    real, columns = places != padding, np.arange(width)
    firsts, stops = real.argmax(axis=1), width - real[:, ::-1].argmax(axis=1)
    # What follows a row's end is never read. Repeating its last token keeps other rows' values out of it.
    tokens = np.take_along_axis(places, np.minimum(columns, stops[:, None] - 1), axis=1)
    tokens = np.where(columns < firsts[:, None], padding + columns, tokens)

    numbers, count, groups, narrower = np.full(padding + width, -1), 0, [], 0
    for group_width in _widths(stops, most_groups):
        held = tokens[(narrower < stops) & (stops <= group_width), :group_width]
        distinct, first_places = np.unique(held, return_index=True)
        is_new = numbers[distinct] < 0
        numbers[distinct[is_new]] = count + np.arange(is_new.sum())
        mask = held < padding
        groups.append(
            RowGroup(np.minimum(held, padding), numbers[held], first_places[is_new], mask[:0] if mask.all() else mask)
        )
        count, narrower = count + is_new.sum(), group_width
    return groups, np.append(numbers[:padding], count)


def _widths(stops: np.ndarray, most_groups: int) -> list[int]:
    """Return the groups' widths in rising order. Each further one is that which saves the most places."""

    def places(widths: list[int]) -> int:
        return int(np.take(widths, np.searchsorted(widths, stops)).sum())

    widths = [int(stops.max())]
    while len(widths) < most_groups:
        best = min((sorted({*widths, stop}) for stop in stops.tolist()), key=places)
        if places(widths) - places(best) <= _PLACES_PER_CALL:
            break
        widths = best
    return widths
