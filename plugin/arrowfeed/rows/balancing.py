"""Deals the examples of one optimizer step into batches of equal size and nearly equal cost.

Examples are dealt dearest first, each to the cheapest batch with room. Then the dearest batch swaps one example with
another batch for as long as that helps. Each swap looks at all examples once.
"""

import heapq

import numpy as np

# A thousandth over the mean is far below what an estimate of cost can tell apart.
_CLOSE_ENOUGH = 1.001


def deal(costs: np.ndarray, batches: int) -> np.ndarray:
    """[batches, size] positions in `costs`, whose length is a multiple of `batches`."""
    size, cheapest = len(costs) // batches, [(0.0, batch) for batch in range(batches)]
    members: list[list[int]] = [[] for _ in range(batches)]
    for example in np.argsort(-costs, kind="stable").tolist():
        total, batch = heapq.heappop(cheapest)
        members[batch].append(example)
        if len(members[batch]) < size:
            heapq.heappush(cheapest, (total + costs[example], batch))
    dealt = np.array(members)
    for _ in range(len(costs)):
        held = costs[dealt]
        totals = held.sum(axis=1)
        if totals[dearest := int(totals.argmax())] <= _CLOSE_ENOUGH * totals.mean():
            break
        moved = held[dearest][:, None, None] - held
        after = np.maximum(totals[dearest] - moved, totals[:, None] + moved)
        own, batch, other = np.unravel_index(after.argmin(), after.shape)
        if after[own, batch, other] >= totals[dearest] * (1 - 1e-9):
            break
        dealt[dearest, own], dealt[batch, other] = dealt[batch, other], dealt[dearest, own]
    return dealt
