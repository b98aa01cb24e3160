"""What other values of `max_length` would cut and drop, counted as the report counts it for the chosen one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import BRANCH_LENGTHS, BRANCH_STARTS, IGNORED, TREE_IDS
from arrowfeed.core.ragged import Ragged, common_lengths, offsets_of
from arrowfeed.core.tables import lengths_of, owners_of
from arrowfeed.engine.report import Report
from arrowfeed.rows.forest import Forest
from arrowfeed.rows.tree_packing import divided_starts
from arrowfeed.rows.trees import shared_after_leaving_out

ANSWER_COLUMNS = ("chosen_ids", "rejected_ids", "completion_ids")
_ROWS_AT_ONCE = 1000


@dataclass(frozen=True)
class Cutting:
    """What becomes of an example that is too long."""

    drops: bool = False
    keeps_end: bool = False
    divides_trees: bool = False
    """Whether the tokens to compute follow from the trees alone, of which a large one becomes several rows."""


def joined_forest(table: pa.Table) -> Forest:
    """Return the trees of all rows."""
    return Forest(*(Ragged.from_arrow(table[name]).values.astype(np.int64) for name in (BRANCH_STARTS, BRANCH_LENGTHS)))


def side_lengths(table: pa.Table) -> np.ndarray:
    """Return the tokens of each example, with a row for each side of a pair.

    A packed row holds several examples, and each branch of a tree is one.
    """
    if TREE_IDS in table.column_names:
        return joined_forest(table).depths[None]
    if "seq_lengths" in table.column_names:
        return Ragged.from_arrow(table["seq_lengths"]).values[None].astype(np.int64)
    if "input_ids" in table.column_names:
        return lengths_of(table["input_ids"])[None]
    prompts = lengths_of(table["prompt_ids"]) if "prompt_ids" in table.column_names else 0
    answers = [lengths_of(table[name]) for name in ANSWER_COLUMNS if name in table.column_names]
    return prompts + np.array(answers or [np.zeros(len(table), np.int64)])


def limits_of(whole: pa.Table, report: Report, max_length: int | None, cutting: Cutting) -> list[dict[str, Any]]:
    """`whole` holds the examples neither cut nor packed. The line of the chosen `max_length` is the report's own."""
    if "seq_lengths" in whole.column_names:  # The input was packed already, and is never cut.
        return []
    sides = side_lengths(whole)
    if cutting.drops:
        needed = sides.max(axis=0)
    else:
        parts = (whole.slice(start, _ROWS_AT_ONCE) for start in range(0, len(whole), _ROWS_AT_ONCE))
        needed = np.concatenate([_least_length(part, cutting) for part in parts])
    forest = joined_forest(whole) if cutting.divides_trees and TREE_IDS in whole.column_names else None
    sizes = sides.max(axis=0) if forest is None else tree_sizes(forest)
    lines = []
    for limit in _limits_to_try(sizes, max_length):
        line = _reported(report, limit) if limit == max_length else _predicted(sides, needed, limit)
        if forest is not None:
            line["tree_tokens"] = _tokens_as_trees(forest, np.flatnonzero((needed > 0) & (needed <= limit)), limit)
        lines.append(line)
    if forest is not None and not cutting.drops:
        shares = _shares_of_trained(whole, forest, [line["max_length"] for line in lines])
        for line, share in zip(lines, shares, strict=True):
            line["share_trained_lost"] = report.share_trained_cut if line["max_length"] == max_length else share
    return lines


def _shares_of_trained(whole: pa.Table, forest: Forest, limits: list[int]) -> Iterator[float]:
    """Yield for each limit what share of their tokens to train on the conversations that stay would lose."""
    flags, offsets = Ragged.from_arrow(whole["labels"]).values != IGNORED, offsets_of(forest.lengths)
    # A tree's first token never has a label, but the report counts it if its text is trained from the start.
    roots = offsets[:-1][(forest.starts == 0) & (forest.lengths > 1)]
    flags[roots] = flags[roots + 1]
    places, owners = np.flatnonzero(flags), owners_of(lengths_of(whole[BRANCH_LENGTHS]))
    before = np.searchsorted(places, offsets)
    for limit in limits:
        stops = offsets[:-1] + np.clip(limit - forest.starts, 0, forest.lengths)
        kept = np.searchsorted(places, stops) - before[:-1]
        uncut = np.diff(before)[np.isin(owners, owners[kept > 0])].sum()
        yield float((uncut - kept.sum()) / max(uncut, 1))


def tree_sizes(forest: Forest) -> np.ndarray:
    return np.add.reduceat(forest.lengths, np.flatnonzero(forest.starts == 0))


def _tokens_as_trees(forest: Forest, kept: np.ndarray, limit: int) -> int:
    depths = np.minimum(forest.depths[kept], limit)
    starts = divided_starts(shared_after_leaving_out(forest.starts, kept), depths, limit)
    return int((depths - starts).sum())


def _least_length(table: pa.Table, cutting: Cutting) -> np.ndarray:
    """Return the least `max_length` that leaves each example something to learn from, without which it is dropped."""
    if TREE_IDS in table.column_names:
        forest = joined_forest(table)
        trained = Ragged.from_lengths(Ragged.from_arrow(table["labels"]).values != IGNORED, forest.lengths)
        needed = _up_to_a_trained_token(trained, cutting)
        return needed if cutting.keeps_end else np.where(needed > 0, forest.starts + needed, 0)
    if "input_ids" in table.column_names:
        flags = _trained_flags(table)
        return np.ones(len(table), np.int64) if flags is None else _up_to_a_trained_token(flags, cutting)
    is_pair = "chosen_ids" in table.column_names
    if not is_pair:
        return np.ones(len(table), np.int64) if cutting.keeps_end else lengths_of(table["prompt_ids"]) + 1
    chosen, rejected = (Ragged.from_arrow(table[name]) for name in ("chosen_ids", "rejected_ids"))
    if cutting.keeps_end:
        return common_lengths(_backwards(chosen), _backwards(rejected))[::-1] + 1
    return lengths_of(table["prompt_ids"]) + common_lengths(chosen, rejected) + 1


def _trained_flags(table: pa.Table) -> Ragged | None:
    """Return None where all tokens are trained."""
    if "labels" in table.column_names:
        labels = Ragged.from_arrow(table["labels"])
        return labels.with_values(labels.values != IGNORED)
    return Ragged.from_arrow(table["loss_mask"]) if "loss_mask" in table.column_names else None


def _up_to_a_trained_token(trained: Ragged, cutting: Cutting) -> np.ndarray:
    trained = _backwards(trained) if cutting.keeps_end else trained
    places, starts = np.append(np.flatnonzero(trained.values), len(trained.values)), trained.offsets[:-1]
    needed = places[np.searchsorted(places, starts)] - starts + 1
    # No length helps an example that has no trained token, so it counts as neither cut nor dropped.
    needed = np.where(needed > trained.lengths, 0, needed)
    return needed[::-1] if cutting.keeps_end else needed


def _backwards(rows: Ragged) -> Ragged:
    """Return the last row first, and each row from its end."""
    return Ragged.from_lengths(rows.values[::-1].copy(), rows.lengths[::-1])


def _limits_to_try(lengths: np.ndarray, max_length: int | None) -> list[int]:
    enough = 1 << int(max(lengths.max() - 1, 1)).bit_length()
    centre = min(max_length or enough, enough // 2)
    nearby = {min(max(int(centre * factor), 1), enough) for factor in (0.25, 0.5, 1, 2, 4, 8, 16, 32)}
    return sorted({*nearby, enough, max_length or enough})


def _predicted(sides: np.ndarray, needed: np.ndarray, limit: int) -> dict[str, Any]:
    kept = sides[:, (needed > 0) & (needed <= limit)]
    lost = np.maximum(kept - limit, 0)
    return _line(limit, lost.any(axis=0).sum(), (needed > limit).sum(), lost.sum(), kept.sum())


def _reported(report: Report, limit: int) -> dict[str, Any]:
    dropped = sum(rows for reason, rows in report.dropped.items() if "max_length" in reason)
    return _line(limit, report.rows_cut, dropped, report.tokens_cut, report.tokens_out + report.tokens_cut)


def _line(limit: int, cut: int, dropped: int, lost: int, uncut: int) -> dict[str, Any]:
    return {
        "max_length": limit,
        "examples_cut": int(cut),
        "tokens_lost": int(lost),
        "share_lost": float(lost / max(uncut, 1)),
        "examples_dropped": int(dropped),
    }
