"""Columns beside an example that change how it is trained: its weight, ending, reasoning and template variables."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core import exact_json
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import as_mask, distinct_values, is_string, plain, values_of
from arrowfeed.schema.columns.first_rows import folded, unquoted
from arrowfeed.schema.dialects.dialect import ENDING_KEYS
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.turn import CUT_OFF
from arrowfeed.schema.values import BadValue, Reading, checked_json, is_filled, read_flag, read_texts
from arrowfeed.schema.weights import GIVE_A_NUMBER, read_weight

TEMPLATE_VARIABLES = ("enable_thinking", "reasoning_effort", "documents")
"""A column with such a name sets that variable, if the chat template reads it."""

ENDING_COLUMNS = tuple(key for key in ENDING_KEYS if key != "status")
"""A row's `status` is seldom about its answer."""

WEIGHT_ZERO = "the row's weight is 0"
VARIABLE_COLUMN = "column read as a template variable"
REASONING_COLUMN = "reasoning column"


def weight_column(table: pa.Table) -> str | None:
    for name in table.column_names:
        kind = table[name].type
        if folded(name) == "weight" and not pa.types.is_nested(getattr(kind, "storage_type", kind)):
            return name
    return None


def drop_weightless(table: pa.Table, name: str, notes: Notes, *, weighs: bool) -> None:
    """Leave out the rows with the weight 0. `weighs` says that the user has named the column as their weight."""
    if name not in table.column_names:
        return
    weights = row_weights(table[name])
    notes.drop(np.flatnonzero(weights == 0), WEIGHT_ZERO)
    others = np.flatnonzero((weights != 0) & (weights != 1))
    if not weighs:  # It may as well be what a parcel weighs.
        fix = f'To use it, add "weight": {json.dumps(name, ensure_ascii=False)} to `dataset_columns`'
        notes.mark("noticed", f"the column {name!r} is neither 0 nor 1, and it does not weight the loss. {fix}", others)
        return
    is_bad = np.isnan(weights[others])
    notes.mark("totals", "weighted", others[~is_bad])
    for row in others[is_bad].tolist():
        cause = f"the weight is {table[name][row].as_py()!r:.40}"
        notes.reject([row], column=name, cause=cause, fix=GIVE_A_NUMBER)


def row_weights(column: pa.ChunkedArray) -> np.ndarray:
    """Return the weight of each row. It is 1 where the cell is empty, and NaN where it holds no weight."""
    values, places = distinct_values(plain(column))
    return np.array(list(map(read_weight, values)), np.float64)[places]


def reject_cut_off(reading: Reading, name: str | None, wanted: np.ndarray | bool = True) -> None:
    """`wanted` says in which rows the answer is one to learn."""
    if name is None or not is_string((column := reading.column(name)).type):
        return
    is_cut_off = as_mask(pc.is_in(pc.utf8_lower(column), pa.array(sorted(CUT_OFF), column.type)))
    cause = "the answer was cut off, so the model would learn to stop before it has finished"
    reading.reject(is_cut_off & wanted, name, cause, "remove the row, or complete its answer")


def with_variables(reading: Reading, conversations: Conversations, names: Sequence[str]) -> Conversations:
    """A variable that the row's `chat_template_kwargs` sets keeps that value."""
    if not names:
        return conversations
    merged = [conversations.template_kwargs_of(row) for row in range(len(conversations))]
    for name in names:
        values = reading.each(name, values_of(reading.column(name)), range(reading.rows), _READERS[name])
        for row, value in enumerate(values):
            if is_filled(value) and name not in merged[row]:
                merged[row][name] = value
                reading.repair(VARIABLE_COLUMN, row)
    return replace(conversations, template_kwargs=exact_json.dumps_all([each or None for each in merged]))


def _switch(value: Any) -> bool | None:
    if is_filled(value) and read_flag(value) is None:
        raise BadValue(f"the value is {value!r:.40}", "write true or false")
    return read_flag(value)


def _data(value: Any) -> Any:
    checked_json(value := unquoted(value), "the value")
    return value


_READERS = dict.fromkeys(TEMPLATE_VARIABLES, _data) | {"enable_thinking": _switch}


def with_reasoning(reading: Reading, conversations: Conversations, name: str) -> Conversations:
    """Make the column's text the reasoning of each row's last answer."""
    texts = read_texts(reading, name, required=False)
    last = conversations.offsets[1:] - 1
    wanted = as_mask(pc.not_equal(texts, "")) & (conversations.lengths > 0)
    reasoning = conversations.texts("reasoning")
    has_room = conversations.has_role("assistant") & (pc.binary_length(reasoning).fill_null(0).to_numpy() == 0)
    rows = np.flatnonzero(wanted)
    cause = "the row does not end with an answer that lacks reasoning"
    reading.reject(rows[~has_room[last[rows]]], name, cause, "give each reasoning once, in its answer's message")
    chosen = np.zeros(len(reasoning), bool)
    chosen[last[rows]] = True
    reading.repair(REASONING_COLUMN, wanted)
    return replace(conversations, reasoning=pc.replace_with_mask(reasoning, chosen, texts.filter(wanted)))
