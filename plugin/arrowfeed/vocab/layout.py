"""A corpus as nested groups, laid out in one array of linked slots.

A document is a group of words, a word a group of units, a unit a group of bytes. Each distinct word and unit is stored
once, with a weight. A slot holds one member of a group: a token id, or `~g` while it stands for a group `g` that is
not yet one token. Slots are numbered in reading order, with a group's members where the group is first met, so of two
slots the lower is the one met first in the corpus. Time and memory are linear in the slots.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from arrowfeed.core.errors import DataError
from arrowfeed.core.ragged import INT32_MAX, Ragged
from arrowfeed.vocab.corpus import WordCounts, number_distinct, sum_by_id
from arrowfeed.vocab.jit import kernel
from arrowfeed.vocab.splitting import Splitting

NONE = -1
SLOT = np.dtype([("member", "i4"), ("group", "i4"), ("left", "i4"), ("right", "i4")])
# `uses[first_use:last_use]` are the slots that stand for the group.
GROUP = np.dtype([("weight", "i8"), ("first_slot", "i4"), ("first_use", "i4"), ("last_use", "i4")], align=True)


class WordSlots(NamedTuple):
    slots: np.ndarray
    groups: np.ndarray  # units, then words, then documents
    uses: np.ndarray
    first_document: int


def lay_out(corpus: WordCounts, splitting: Splitting) -> WordSlots:
    units, words = _units_and_words(corpus, splitting)
    # Without documents, one that names each word once gives the words their order.
    every_word = Ragged(np.arange(len(words)), np.array([0, len(words)]))
    word_members = _as_members(words, len(units))
    documents = [batch.with_values(word_members.take(batch.values)) for batch in corpus.documents or [every_word]]
    nested = Ragged.concatenate([units, words, *documents])
    del documents
    check_addressable(len(nested.values))

    first_document = len(units) + len(words)
    groups = np.zeros(len(nested), GROUP)
    groups["first_slot"] = NONE
    groups["weight"] = np.concatenate(
        [_unit_weights(words, corpus.counts, len(units)), corpus.counts, np.ones(len(nested) - first_document, int)]
    )
    uses = np.empty(_reserve_uses(nested.values, groups), np.int32)
    layout = WordSlots(np.empty(len(nested.values), SLOT), groups, uses, first_document)
    last_slots = np.full(len(groups), NONE, np.int32)
    filled = _fill_slots(layout, nested.values, nested.offsets[:-1].copy(), nested.offsets[1:], last_slots)
    return layout._replace(slots=layout.slots[:filled])


def check_addressable(entries: int) -> None:
    if entries > INT32_MAX:
        raise DataError(
            f"The corpus needs an index of {entries:,} entries, and the most is {INT32_MAX:,}. Train on a sample of it."
        )


def read_documents(layout: WordSlots, most_tokens: int) -> Ragged:
    """The documents' tokens as they now stand."""
    tokens = np.empty(most_tokens, np.int32)
    offsets = np.zeros(len(layout.groups) - layout.first_document + 1, np.int64)
    _read_tokens(layout, tokens, offsets, np.empty(3, np.int32))
    return Ragged(tokens[: offsets[-1]], offsets)


def _units_and_words(corpus: WordCounts, splitting: Splitting) -> tuple[Ragged, Ragged]:
    """The members of each distinct unit, and of each word."""
    long = np.flatnonzero(splitting.has_long_units(corpus.words))
    pieces, lengths = splitting.units(corpus.words.take(long))
    distinct, ids = number_distinct(pieces)
    units, as_bytes = Ragged.from_strings(distinct), Ragged.from_strings(corpus.words)
    units, as_bytes = (each.with_values(each.values.astype(np.int32)) for each in (units, as_bytes))
    as_units = Ragged.from_lengths(_as_members(units, 0)[ids], lengths)
    chosen = np.arange(len(as_bytes))
    chosen[long] = len(as_bytes) + np.arange(len(long))
    return units, Ragged.concatenate([as_bytes, as_units]).take(chosen)


def _as_members(groups: Ragged, first_group: int) -> np.ndarray:
    """What stands for each group in another: a reference to it, or its member if it has only one."""
    references = ~np.arange(first_group, first_group + len(groups), dtype=np.int32)
    return np.where(groups.lengths == 1, groups.values[groups.offsets[:-1]], references)


def _unit_weights(words: Ragged, counts: np.ndarray, units: int) -> np.ndarray:
    references = np.flatnonzero(words.values < 0)
    return sum_by_id(~words.values[references], np.repeat(counts, words.lengths)[references], units)


@kernel
def _reserve_uses(members: np.ndarray, groups: np.ndarray) -> int:
    """Give each group an empty stretch of `uses` with room for every reference to it. Returns the total."""
    for member in members:
        if member < 0:
            groups[~member].last_use += 1
    total = 0
    for group in groups:
        group.first_use = total
        total += group.last_use
        group.last_use = group.first_use
    return total


@kernel
def _fill_slots(
    layout: WordSlots, members: np.ndarray, cursors: np.ndarray, stops: np.ndarray, last: np.ndarray
) -> int:
    """Walk the documents depth first, entering each group once. Returns the number of slots."""
    slots, groups, uses, first_document = layout
    filled = 0
    for document in range(first_document, len(groups)):
        group = document
        while group != document or cursors[group] < stops[group]:
            if cursors[group] == stops[group]:
                group = slots[uses[groups[group].first_use]].group
                continue
            slot, member = slots[filled], members[cursors[group]]
            slot.member, slot.group, slot.left, slot.right = member, group, last[group], NONE
            if slot.left == NONE:
                groups[group].first_slot = filled
            else:
                slots[slot.left].right = filled
            last[group] = filled
            cursors[group] += 1
            if member < 0:
                inner = groups[~member]
                if inner.last_use == inner.first_use:
                    group = ~member
                uses[inner.last_use] = filled
                inner.last_use += 1
            filled += 1
    return filled


@kernel
def _read_tokens(layout: WordSlots, tokens: np.ndarray, offsets: np.ndarray, path: np.ndarray) -> None:
    """`path` holds the next slot to read at each depth."""
    slots, groups, _, first_document = layout
    written = 0
    for row in range(len(offsets) - 1):
        depth, path[0] = 0, groups[first_document + row].first_slot
        while depth >= 0:
            if path[depth] == NONE:
                depth -= 1
                continue
            slot = slots[path[depth]]
            path[depth] = slot.right
            if slot.member < 0:
                depth += 1
                path[depth] = groups[~slot.member].first_slot
            else:
                tokens[written] = slot.member
                written += 1
        offsets[row + 1] = written
