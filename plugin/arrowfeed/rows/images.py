"""Examples that hold images: cut only between those, and packed under a budget of tokens and one of images.

An image is about as long as any other and fills much of a row, so best fit leaves gaps that nothing fills. Where
it does, or breaks the budget of images, each row is instead a subset sum over a pool of examples, solved on bits.
That costs some hundreds of shifts for each row.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import TRACE
from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.core.tables import lengths_of
from arrowfeed.rows.best_fit import plan_best_fit
from arrowfeed.rows.lists import Items
from arrowfeed.rows.packing import row_blocks
from arrowfeed.rows.trace import Trace

_FULL_ENOUGH = 0.995
_POOL, _CHOSEN = 96, 6

Span = tuple[int, int]


def pieces_between(
    length: int, images: Sequence[Span], max_length: int | None, max_images: int | None, mode: str
) -> list[Span]:
    """What fits of one example, in the mode "keep_start", "keep_end" or "split". Empty if no image would be whole."""
    limit, most = max_length or length, max_images or len(images)
    if mode == "keep_end":
        mirrored = [(length - stop, length - start) for start, stop in reversed(images)]
        return [(length - stop, length) for _, stop in pieces_between(length, mirrored, limit, most, "keep_start")]
    pieces, start = [], 0
    while start < length:
        ahead = [span for span in images if span[0] >= start]
        stop = min(length, start + limit, *(first for first, _ in ahead[most : most + 1]))
        stop = next((first for first, last in ahead if first < stop < last), stop)
        if mode != "split":
            return [(0, stop)] if images[0][1] <= stop else []
        if stop == start:
            return []
        pieces.append((start, stop))
        start = stop
    return pieces


def pack_with_images(
    lengths: np.ndarray,
    images: np.ndarray,
    gather: Callable[[np.ndarray], pa.Table],
    capacity: int,
    max_images: int | None,
    seed: int,
    trace: Trace | None = None,
) -> Iterator[pa.Table]:
    """Joins the lists of each column that `gather` gives, and adds `seq_lengths`."""
    filled = np.flatnonzero(lengths)
    plan = plan_with_images(lengths[filled], images[filled], capacity, max_images, seed)
    for first, last in row_blocks(len(plan), capacity):
        block = plan.take(np.arange(first, last))
        table, documents = gather(filled[block.values]), lengths[filled[block.values]].astype(np.int32)
        packed = {
            name: Items.of(column).in_rows(_sums(lengths_of(column), block))
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        if trace is not None:
            packed[TRACE] = trace.take(filled[block.values]).joined(block.offsets).to_arrow()
        yield pa.table({**packed, "seq_lengths": block.with_values(documents).to_arrow()})


def plan_with_images(lengths: np.ndarray, images: np.ndarray, capacity: int, most: int | None, seed: int) -> Ragged:
    """The examples of each row. Each example must be within both budgets."""
    plan = plan_best_fit(lengths, capacity, seed)
    is_within = most is None or _sums(images[plan.values], plan).max(initial=0) <= most
    if is_within and (len(plan) - 1) * capacity * _FULL_ENOUGH <= lengths.sum():
        return plan
    rng = np.random.default_rng(seed)
    weights = images.tolist() if most else [0] * len(images)
    rows = list(_subset_rows(lengths.tolist(), weights, rng.permutation(len(lengths)).tolist(), capacity, most or 0))
    if is_within and len(plan) <= len(rows):
        return plan
    by_subsets = Ragged.from_lengths(np.concatenate(rows), np.array(list(map(len, rows))))
    return by_subsets.take(rng.permutation(len(rows)))


def _sums(values: np.ndarray, rows: Ragged) -> np.ndarray:
    return np.diff(offsets_of(values)[rows.offsets])


def _subset_rows(
    lengths: list[int], images: list[int], waiting: list[int], capacity: int, most: int
) -> Iterator[list[int]]:
    pool: list[int] = []
    tokens_left, images_left = sum(lengths), sum(images)
    while pool or waiting:
        while waiting and len(pool) < _POOL:
            pool.append(waiting.pop())
        # The longest always goes, so that the last rows are left the examples that fit together most easily.
        first, *pool = sorted(pool, key=lambda example: -lengths[example])
        row, tokens, places = [first], capacity - lengths[first], most - images[first]
        is_bound_by_images = bool(most) and images_left * capacity > tokens_left * most
        # Only the last few examples of a long row have to be chosen.
        while waiting and tokens > _CHOSEN * lengths[first] and (not most or places > _CHOSEN):
            if lengths[waiting[-1]] > tokens or images[waiting[-1]] > places:
                break
            row.append(waiting.pop())
            tokens, places = tokens - lengths[row[-1]], places - images[row[-1]]
        sizes = [(lengths[example], images[example]) for example in pool]
        chosen = set(_fullest(sizes, tokens, places, capacity // most if is_bound_by_images else 0))
        row += [pool[at] for at in chosen]
        yield row
        pool = [example for at, example in enumerate(pool) if at not in chosen]
        tokens_left -= sum(lengths[example] for example in row)
        images_left -= sum(images[example] for example in row)


def _fullest(sizes: list[tuple[int, int]], tokens: int, images: int, worth: int) -> list[int]:
    """The subset that fills most of this room, with earlier sizes preferred. An image adds `worth` to its tokens."""
    within = (2 << tokens) - 1
    # Bit t of sums[i][k] says that some of the first i sizes have t tokens and k images together.
    sums = [[1] + [0] * min(images, sum(count for _, count in sizes))]
    for length, count in sizes:
        last = sums[-1]
        if length > tokens:
            sums.append(last)
            continue
        added = [bits | (fewer << length) & within for bits, fewer in zip(last[count:], last, strict=False)]
        sums.append(last[:count] + added)
        if sums[-1][-1] >> tokens:  # The room is full, so no later size would be chosen.
            break
    reached = [(bits.bit_length() - 1, count) for count, bits in enumerate(sums[-1]) if bits]
    tokens, images = max(reached, key=lambda each: (each[0] + worth * each[1], each[1]))
    chosen = []
    for at in reversed(range(len(sums) - 1)):
        if not sums[at][images] >> tokens & 1:
            chosen.append(at)
            tokens, images = tokens - sizes[at][0], images - sizes[at][1]
    return chosen
