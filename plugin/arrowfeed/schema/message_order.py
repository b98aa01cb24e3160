"""The order of each chat's messages in a table with one message in each row, and the chats that may have lost one.

These are functions on arrays with an entry for each row. `chats` numbers each row's chat, from 0 and without gaps.
"""

from collections.abc import Sequence

import numpy as np

_FEW = 0.1


def ranks_of(keys: Sequence[np.ndarray]) -> np.ndarray:
    """Return one number for each row that sorts as the keys do. Rows that agree in all keys get the same."""
    ranks = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        own = np.unique(key, return_inverse=True)[1]
        ranks = np.unique(ranks * len(ranks) + own, return_inverse=True)[1]
    return ranks


def directions(chats: np.ndarray, numbers: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each chat whether its numbers ever rise, and whether they ever fall, along this order of the rows."""
    steps = np.diff(numbers[order], prepend=0) * ~_opens(chats[order])
    return _any(chats[order], steps > 0), _any(chats[order], steps < 0)


def repeats(chats: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the rows whose value an earlier row of the same chat has too."""
    order = np.lexsort([values, chats])
    return np.sort(order[1:][(np.diff(chats[order]) == 0) & (np.diff(values[order]) == 0)])


def depths(parents: np.ndarray) -> np.ndarray:
    """Return how many ancestors each row has, or -1 in a circle. `parents` has a row, or -1, for each row."""
    found, above = (parents >= 0).astype(np.int64), parents.copy()
    for _ in range(len(parents).bit_length()):  # Each round doubles the distance.
        rows = np.flatnonzero(above >= 0)
        found[rows] += found[above[rows]]
        above[rows] = above[above[rows]]
    return np.where(above >= 0, -1, found)


def order_with_ties(chats: np.ndarray, ranks: np.ndarray, roles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows in order although some share a rank, and for each chat whether that order is in doubt.

    A chat that is written forwards keeps the order of its rows. In any other, the roles must confirm the order.
    """
    rises, falls = directions(chats, ranks, np.argsort(chats, kind="stable"))
    # In a shuffled table, a short chat may well look sorted.
    is_shuffled = (rises & falls) | (min(rises.sum(), falls.sum()) > _FEW * len(rises))
    is_backwards = ~is_shuffled & ~rises & (falls | (falls.sum() > rises.sum()))
    is_forwards = ~is_shuffled & ~is_backwards

    forwards = np.lexsort([ranks, chats])
    backwards = np.lexsort([-np.arange(len(chats)), ranks, chats])
    by_role = np.lexsort([roles != "user", roles != "system", ranks, chats])
    owners = chats[forwards]  # The three differ only within ties.
    follows_its_like = (np.diff(ranks[forwards], prepend=-1) == 0) & ~_opens(owners)
    tied = follows_its_like | np.roll(follows_its_like, -1)
    forwards_fits, backwards_fits, by_role_fits = (
        ~_any(owners, tied & _out_of_turn(owners, roles[order])) for order in (forwards, backwards, by_role)
    )

    is_reversed = is_backwards & backwards_fits
    order = np.select([is_forwards[owners], is_reversed[owners]], [forwards, backwards], by_role)
    # An assistant that speaks first looks just like answers that were sorted before their questions.
    is_unsure = np.where(is_forwards, ~forwards_fits & (backwards_fits | by_role_fits), ~is_reversed & ~by_role_fits)
    is_unsure |= is_reversed & forwards_fits & _any(owners, tied)
    # Nothing orders two answers of one rank, unless the rows do.
    answers = np.flatnonzero(roles == "assistant")
    twice = chats[answers[repeats(chats[answers], ranks[answers])]]
    is_unsure[twice] |= ~(is_forwards | is_reversed)[twice]
    return order, is_unsure


def _out_of_turn(owners: np.ndarray, roles: np.ndarray) -> np.ndarray:
    """Return which of these messages, in order, stand where they seldom do."""
    opens = _opens(owners)
    before, after = np.where(opens, "", np.roll(roles, 1)), np.where(np.roll(opens, -1), "", np.roll(roles, -1))
    misplaced = {
        "system": ~opens,
        "user": (after != "assistant") | (before == "user"),
        "assistant": ~np.isin(before, ("user", "tool")) | (after == "assistant"),
        "tool": ~np.isin(before, ("assistant", "tool")),
    }
    return np.any([(roles == role) & flags for role, flags in misplaced.items()], axis=0)


def beside_gaps(
    owners: np.ndarray, places: np.ndarray, roles: np.ndarray, gaps: np.ndarray, ends_no_chat: np.ndarray
) -> np.ndarray:
    """Return for each message the gap from which its chat may have lost one, or -1.

    The messages are in order, chat after chat, and `places` numbers them as they are written. A gap is the place of
    the message after it, and the gaps are sorted. One that `ends_no_chat` does not harm the chat that ends before it.
    """
    opens = _opens(owners)
    starts = np.flatnonzero(opens)
    lengths = np.diff(starts, append=len(owners))
    firsts, lasts = np.minimum.reduceat(places, starts), np.maximum.reduceat(places, starts)
    nearest = np.minimum(np.searchsorted(gaps, firsts), len(gaps) - 1)
    is_spared = ends_no_chat[nearest] & (places[starts + lengths - 1] == lasts)
    may_lack = (firsts <= gaps[nearest]) & (gaps[nearest] <= lasts + ~is_spared)
    if (lasts - firsts >= lengths).any():  # The chats are interleaved, so a message can lie far from its chat.
        for ends in (roles[starts], roles[starts + lengths - 1]):
            names, counts = np.unique(ends, return_counts=True)
            may_lack |= ends != names[counts.argmax()]
        steps = np.diff(places)[~opens[1:]]
        may_lack |= (steps > 0).any() and (steps < 0).any()  # They are shuffled, so it can be any chat's.
    return np.repeat(np.where(may_lack, nearest, -1), lengths)


def _opens(owners: np.ndarray) -> np.ndarray:
    return np.diff(owners, prepend=-1) != 0


def _any(owners: np.ndarray, flags: np.ndarray) -> np.ndarray:
    return np.bincount(owners, flags) > 0
