"""A tree as its runs: the stretches of tokens between one fork and the next, each of which is stored once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from arrowfeed.core.names import IGNORED
from arrowfeed.rows.forest import Forest


def run_edges(tree: Forest) -> np.ndarray:
    """Return where each run begins among the tree's tokens, and then where the last one ends."""
    return np.union1d(tree.offsets, _last_shared(tree) + 1)


def described_tree(tree: Forest, labels: np.ndarray, piece_edges: Sequence[int]) -> dict[str, Any]:
    """Return JSON values. A run comes after its parent, and names the range of the sample's pieces that it holds."""
    edges, counts, positions = run_edges(tree).tolist(), tree.counts(), tree.positions()
    forks = dict(zip(tree.offsets[:-1].tolist(), _last_shared(tree).tolist(), strict=True))
    ends = {end: branch for branch, end in enumerate(tree.offsets[1:].tolist())}
    runs = []
    for start, stop in pairwise(edges):
        before = forks.get(start, start - 1)
        runs.append(
            {
                "parent": None if before < 0 else edges.index(before + 1) - 1,
                "position": int(positions[start]),
                "tokens": stop - start,
                "trained": int((labels[start:stop] != IGNORED).sum()),
                "branches": int(counts[start]),
                "ends_branch": ends.get(stop),
                "pieces": np.searchsorted(piece_edges, [start, stop]).tolist(),
            }
        )
    return {
        "branches": len(tree.starts),
        "trained": sum(run["trained"] for run in runs),
        "tokens_as_plain_rows": int(tree.depths.sum()),
        "deepest": int(tree.depths.max()),
        "runs": runs,
    }


def _last_shared(tree: Forest) -> np.ndarray:
    """Return the token that each branch's own tokens follow, or -1 for the root."""
    return np.array([path[start - 1] if start else -1 for path, start in zip(tree.paths(), tree.starts, strict=True)])
