"""What to write for a row, as literals and views of its messages, and the one gather that writes a whole batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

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
    table, slots, is_view = _lay_out([piece for plan in plans for piece in plan.pieces], values)
    pieces, counts = _for_each_row([len(plan.pieces) for plan in plans], chosen)
    slots = slots[pieces] + is_view[pieces] * np.repeat(first_messages, counts)
    data = table.buffer.data
    written = Ragged(data, np.array([0, len(data)])).gather(table.starts[slots], table.stops[slots])
    first_pieces = offsets_of(counts)
    texts = Ragged(written.values, written.offsets[first_pieces])

    spans, counts = _for_each_row([len(plan.spans) for plan in plans], chosen)
    firsts, lasts, answers = np.array([span for plan in plans for span in plan.spans], np.int64).reshape(-1, 3)[spans].T
    rows = np.repeat(np.arange(len(chosen)), counts)
    starts, stops = (written.offsets[first_pieces[rows] + piece] - texts.offsets[rows] for piece in (firsts, lasts))
    return Written(texts.to_strings(), Spans(rows, starts, stops), answers)


def _for_each_row(sizes: list[int], chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Given how many items each plan has, the indices of each row's items among those of all plans, and their count."""
    counts = np.array(sizes, np.int64)
    return ranges(offsets_of(counts)[chosen], counts[chosen]), counts[chosen]


def _lay_out(pieces: list[bytes | View], values: Values) -> tuple[Column, np.ndarray, np.ndarray]:
    """One column of all literals and then all formulas' values, each piece's slot in it, and whether it is a view."""
    literals = [piece for piece in pieces if isinstance(piece, bytes)]
    bounds = offsets_of(np.array([len(literal) for literal in literals], np.int64))
    columns = [Column(Buffer(np.frombuffer(b"".join(literals), np.uint8)), bounds[:-1], bounds[1:])]
    first_slots: dict[Formula, int] = {}
    slots, next_literal, next_slot = [], 0, len(literals)
    for piece in pieces:
        if isinstance(piece, bytes):
            slots.append(next_literal)
            next_literal += 1
            continue
        if piece.formula not in first_slots:
            columns.append(values[piece.formula])
            first_slots[piece.formula], next_slot = next_slot, next_slot + len(columns[-1].starts)
        slots.append(first_slots[piece.formula] + piece.message)
    slot_array = np.array(slots, np.int64)
    return _stacked(columns), slot_array, slot_array >= len(literals)


def _stacked(columns: list[Column]) -> Column:
    buffers = list(dict.fromkeys(column.buffer for column in columns))
    shifts = dict(zip(buffers, offsets_of(np.array([len(buffer.data) for buffer in buffers])), strict=False))
    return Column(
        Buffer(np.concatenate([buffer.data for buffer in buffers])),
        np.concatenate([column.starts + shifts[column.buffer] for column in columns]),
        np.concatenate([column.stops + shifts[column.buffer] for column in columns]),
    )
