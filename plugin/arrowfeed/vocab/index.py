"""The compiled half of the merge engine: an index from each candidate to its places, and a heap of candidates.

A *run* is 2 to `width + 1` adjacent tokens of one group. Its *place* is `first slot * width + length - 2`, so a lower
place is a run met earlier, or a shorter one from the same start: exactly the order that breaks ties. Runs of equal
tokens are one *candidate*, which keeps their score and a doubly linked list of their places. A hash table finds a
candidate from its last token and what precedes it: `~token` for a pair, else the candidate one token shorter.

Heap entries may overrate their candidate, never underrate it, and are corrected when they reach the top. So removing a
run costs O(1), and a merge costs O(width²) for each slot it changes.
"""

from typing import NamedTuple

import numpy as np

from arrowfeed.vocab.jit import inlined, kernel
from arrowfeed.vocab.layout import NONE, WordSlots

OCCURRENCE = np.dtype([("candidate", "i4"), ("previous", "i4"), ("next", "i4")])
# `earliest` is at or before the candidate's lowest place. `waiting`: it has an entry beyond the heap's sorted part.
CANDIDATE = np.dtype([("key", "i8"), ("score", "i8"), ("head", "i4"), ("earliest", "i4"), ("waiting", "?")], align=True)
ENTRY = np.dtype([("score", "i8"), ("place", "i4"), ("candidate", "i4")])
SIZES = np.dtype([("candidates", "i8"), ("entries", "i8"), ("sorted_entries", "i8")])


class Index(NamedTuple):
    places: np.ndarray
    candidates: np.ndarray
    table: np.ndarray  # open addressing; a power of two, and twice as long as `candidates`
    heap: np.ndarray
    sizes: np.ndarray  # one record: how much of `candidates` and `heap` is in use
    width: int


@kernel
def add_runs(layout: WordSlots, index: Index, changed: np.ndarray, closed_from: int) -> int:
    """Index the runs through the `changed` slots, but not in groups from `closed_from` on.

    Returns how many slots were done, which is fewer than all when the index has run out of room.
    """
    slots, sizes, width = layout.slots, index.sizes[0], index.width
    most_runs = width * (width + 1)
    for done in range(len(changed)):
        if sizes.candidates + most_runs > len(index.candidates) or sizes.entries + most_runs > len(index.heap):
            return done
        start = changed[done]
        if slots[start].group < closed_from:
            for _ in range(width + 1):
                if start == NONE or slots[start].member < 0:
                    break
                _add_runs_from(layout, index, start)
                start = slots[start].left
    return len(changed)


@kernel
def replace_runs(layout: WordSlots, index: Index, places: np.ndarray, token: int, changed: np.ndarray) -> int:
    """Merge one candidate's runs, at ascending `places`, into `token`.

    Writes the slots that now hold it to `changed` and returns their number. Their new runs are left to `add_runs`.
    """
    slots, count = layout.slots, 0
    for place in places:
        if index.places[place].candidate == NONE:  # it overlapped the run before
            continue
        start, length = place // index.width, place % index.width + 2
        slot = slots[start]
        slot.member, slot.right = token, _remove_runs_over(layout, index, start, length)
        if slot.right != NONE:
            slots[slot.right].left = start
        if slot.left != NONE or slot.right != NONE:
            changed[count] = start
            count += 1
        else:  # the group has become one token
            group = layout.groups[slot.group]
            for use in range(group.first_use, group.last_use):
                slots[layout.uses[use]].member = token
                changed[count] = layout.uses[use]
                count += 1
    return count


@kernel
def best_candidate(layout: WordSlots, index: Index, tokens: np.ndarray, places: np.ndarray) -> tuple[int, int]:
    """Write the tokens and the places of the candidate to merge next, and return how many of each. None left: 0, 0."""
    heap, sizes = index.heap, index.sizes[0]
    _sort_waiting(index)
    while sizes.entries:
        best = heap[0].candidate
        candidate = index.candidates[best]
        if candidate.score == 0:
            sizes.entries = sizes.sorted_entries = sizes.entries - 1
            heap[0] = heap[sizes.entries]
        elif heap[0].score != candidate.score or heap[0].place != candidate.earliest:
            heap[0].score, heap[0].place = candidate.score, candidate.earliest
        elif index.places[candidate.earliest].candidate != best:
            candidate.earliest = len(index.places)
            for at in range(_list_places(index, best, places)):
                candidate.earliest = min(candidate.earliest, places[at])
        else:
            slot, length = candidate.earliest // index.width, candidate.earliest % index.width + 2
            for at in range(length):
                tokens[at], slot = layout.slots[slot].member, layout.slots[slot].right
            return length, _list_places(index, best, places)
        _sift_down(heap, sizes.entries)
    return 0, 0


@kernel
def next_present(index: Index, tokens: np.ndarray, offsets: np.ndarray, places: np.ndarray) -> tuple[int, int]:
    """Find the first merge `tokens[offsets[i]:offsets[i + 1]]` with runs. Writes its places; returns `i`, how many."""
    for merge in range(len(offsets) - 1):
        found = ~np.int64(tokens[offsets[merge]])
        for at in range(offsets[merge] + 1, offsets[merge + 1]):
            found = index.table[_bucket(index, _key(found, tokens[at]))]
            if found == NONE:
                break
        if found != NONE and index.candidates[found].score:
            return merge, _list_places(index, found, places)
    return 0, 0


@kernel
def fill_table(index: Index) -> None:
    for number in range(index.sizes[0].candidates):
        index.table[_bucket(index, index.candidates[number].key)] = number


@inlined
def _add_runs_from(layout: WordSlots, index: Index, start: int) -> None:
    slot = layout.slots[start]
    prefix, weight = ~np.int64(slot.member), layout.groups[slot.group].weight
    for extra in range(index.width):
        if slot.right == NONE or layout.slots[slot.right].member < 0:
            break
        slot, place = layout.slots[slot.right], start * index.width + extra
        if index.places[place].candidate == NONE:
            _link(index, place, _find_or_add(index, _key(prefix, slot.member)), weight * (extra + 1))
        prefix = index.places[place].candidate


@inlined
def _remove_runs_over(layout: WordSlots, index: Index, start: int, length: int) -> np.int64:
    """Remove every run that shares a slot with the one given. Returns the slot after it."""
    slots, width = layout.slots, index.width
    weight = layout.groups[slots[start].group].weight
    slot, distance = np.int64(start), 0
    while distance < width and slots[slot].left != NONE:
        slot, distance = slots[slot].left, distance + 1
    for gap in range(distance, -length, -1):
        for extra in range(max(gap - 1, 0), width):
            _unlink(index, slot * width + extra, weight * (extra + 1))
        slot = slots[slot].right
    return slot


@inlined
def _link(index: Index, place: int, number: int, score: int) -> None:
    run, candidate, sizes = index.places[place], index.candidates[number], index.sizes[0]
    run.candidate, run.previous, run.next = number, NONE, candidate.head
    if candidate.head != NONE:
        index.places[candidate.head].previous = place
    if candidate.head == NONE or place < candidate.earliest:
        candidate.earliest = place
    candidate.head = place
    candidate.score += score
    if not candidate.waiting:
        candidate.waiting = True
        index.heap[sizes.entries].candidate = number
        sizes.entries += 1


@inlined
def _unlink(index: Index, place: np.int64, score: int) -> None:
    run = index.places[place]
    if run.candidate != NONE:
        candidate = index.candidates[run.candidate]
        candidate.score -= score
        if run.previous == NONE:
            candidate.head = run.next
        else:
            index.places[run.previous].next = run.next
        if run.next != NONE:
            index.places[run.next].previous = run.previous
        run.candidate = NONE


@inlined
def _list_places(index: Index, number: int | np.int64, places: np.ndarray) -> int:
    place, count = index.candidates[number].head, 0
    while place != NONE:
        places[count] = place
        place, count = index.places[place].next, count + 1
    return count


@inlined
def _key(prefix: int | np.int64, token: int) -> np.int64:
    return np.int64(prefix) << 32 | token


@inlined
def _bucket(index: Index, key: np.int64) -> np.int64:
    """Where the key is in the table, or would go."""
    mask = len(index.table) - 1
    mixed = (key ^ key >> 29) * 0x2545F4914F6CDD1D
    bucket = mixed >> 32 & mask
    while index.table[bucket] != NONE and index.candidates[index.table[bucket]].key != key:
        bucket = bucket + 1 & mask
    return bucket


@inlined
def _find_or_add(index: Index, key: np.int64) -> int:
    bucket, sizes = _bucket(index, key), index.sizes[0]
    if index.table[bucket] == NONE:
        new = index.candidates[sizes.candidates]
        new.key, new.score, new.head, new.waiting = key, 0, NONE, False
        index.table[bucket] = sizes.candidates
        sizes.candidates += 1
    return index.table[bucket]


@inlined
def _sort_waiting(index: Index) -> None:
    """Rate each candidate that has gained runs, once however many it gained."""
    heap, sizes = index.heap, index.sizes[0]
    for at in range(sizes.sorted_entries, sizes.entries):
        number = heap[at].candidate
        candidate = index.candidates[number]
        candidate.waiting = False
        while at and _beats(candidate.score, candidate.earliest, heap[(at - 1) // 2]):
            heap[at] = heap[(at - 1) // 2]
            at = (at - 1) // 2
        heap[at].score, heap[at].place, heap[at].candidate = candidate.score, candidate.earliest, number
    sizes.sorted_entries = sizes.entries


@inlined
def _sift_down(heap: np.ndarray, size: int) -> None:
    score, place, number = heap[0].score, heap[0].place, heap[0].candidate
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _beats(heap[child + 1].score, heap[child + 1].place, heap[child]):
            child += 1
        if _beats(score, place, heap[child]):
            break
        heap[at] = heap[child]
        at = child
    heap[at].score, heap[at].place, heap[at].candidate = score, place, number


@inlined
def _beats(score: int, place: int, entry: np.record) -> bool:
    return score > entry.score or (score == entry.score and place <= entry.place)
