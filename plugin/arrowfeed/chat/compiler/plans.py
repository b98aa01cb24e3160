"""What to write for a row, as literals and views of its messages, and the one gather that writes a whole batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from arrowfeed.chat.kernels import Buffer, Column, Formula, Values, View
from arrowfeed.chat.marks import Part
from arrowfeed.core.ragged import Ragged, Spans, offsets_of, ranges


class Plan(NamedTuple):
    """Each span is its first piece, the piece after its last, and the index of its answer."""

    pieces: list[bytes | View]
    spans: list[tuple[int, int, int]]

    @classmethod
    def of(cls, parts: Iterable[Part]) -> Plan:
        plan = cls([], [])
        for text, answer in parts:
            first = len(plan.pieces)
            for piece in (text,) if isinstance(text, str) else text.pieces:
                plan.pieces.append(piece.encode() if isinstance(piece, str) else piece)
            if answer is not None:
                plan.spans.append((first, len(plan.pieces), answer))
        return plan

    @classmethod
    def of_text(cls, parts: Sequence[Part]) -> Plan:
        """For parts without symbols."""
        spans = [(at, at + 1, answer) for at, (_, answer) in enumerate(parts) if answer is not None]
        return cls([text.encode() for text, _ in parts], spans)


class Written(NamedTuple):
    texts: pa.LargeStringArray
    spans: Spans
    answers: np.ndarray
    """For each span, the index of its answer in the conversation."""


def write(plans: list[Plan], chosen: np.ndarray, first_messages: np.ndarray, values: Values) -> Written:
    """Row `i` follows `plans[chosen[i]]`, and its messages start at `first_messages[i]`."""
    table, slots, is_view = _lay_out(list(chain.from_iterable(plan.pieces for plan in plans)), values)
    pieces, counts = _for_each_row([len(plan.pieces) for plan in plans], chosen)
    slots = slots[pieces] + is_view[pieces] * np.repeat(first_messages, counts)
    data = table.buffer.data
    written = Ragged(data, np.array([0, len(data)])).gather(table.starts[slots], table.stops[slots])
    first_pieces = offsets_of(counts)
    texts = Ragged(written.values, written.offsets[first_pieces])

    spans, counts = _for_each_row([len(plan.spans) for plan in plans], chosen)
    numbers = chain.from_iterable(chain.from_iterable(plan.spans for plan in plans))
    firsts, lasts, answers = np.fromiter(numbers, np.int64).reshape(-1, 3)[spans].T
    rows = np.repeat(np.arange(len(chosen)), counts)
    starts, stops = (written.offsets[first_pieces[rows] + piece] - texts.offsets[rows] for piece in (firsts, lasts))
    return Written(texts.to_strings(), Spans(rows, starts, stops), answers)


def _for_each_row(sizes: list[int], chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Given how many items each plan has, the indices of each row's items among those of all plans, and their count."""
    counts = np.array(sizes, np.int64)
    return ranges(offsets_of(counts)[chosen], counts[chosen]), counts[chosen]


def _lay_out(pieces: list[bytes | View], values: Values) -> tuple[Column, np.ndarray, np.ndarray]:
    """One column of all literals and then all formulas' values, each piece's slot in it, and whether it is a view."""
    is_view = np.fromiter(map(isinstance, pieces, repeat(View)), bool, len(pieces))
    literals: list[Any] = list(compress(pieces, (~is_view).tolist()))
    views: list[Any] = list(compress(pieces, is_view.tolist()))
    bounds = offsets_of(np.fromiter(map(len, literals), np.int64, len(literals)))
    columns = [Column(Buffer(np.frombuffer(b"".join(literals), np.uint8)), bounds[:-1], bounds[1:])]
    first_slots: dict[Formula, int] = {}
    next_slot = len(literals)
    for formula in dict.fromkeys(view.formula for view in views):
        columns.append(values[formula])
        first_slots[formula], next_slot = next_slot, next_slot + len(columns[-1].starts)
    slots = np.cumsum(~is_view) - 1
    slots[is_view] = [first_slots[view.formula] + view.message for view in views]
    return _stacked(columns), slots, is_view


def _stacked(columns: list[Column]) -> Column:
    buffers = list(dict.fromkeys(column.buffer for column in columns))
    shifts = dict(zip(buffers, offsets_of(np.array([len(buffer.data) for buffer in buffers])), strict=False))
    return Column(
        Buffer(np.concatenate([buffer.data for buffer in buffers])),
        np.concatenate([column.starts + shifts[column.buffer] for column in columns]),
        np.concatenate([column.stops + shifts[column.buffer] for column in columns]),
    )
