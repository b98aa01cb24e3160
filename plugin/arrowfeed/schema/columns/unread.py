"""Accounts for the columns that a shape does not read, and says which setting would use them."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import PART_COLUMNS
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import has_match, is_string, plain, rows_where
from arrowfeed.schema.columns.first_rows import (
    QUOTED_MESSAGES,
    ROWS_LOOKED_AT,
    first_roles,
    first_values,
    folded,
)
from arrowfeed.schema.flat_fields import Field, fields_of_column
from arrowfeed.schema.unused import ExampleText, Holds, account
from arrowfeed.schema.values import Reading, read_flag

# The part that a column would play, by its `folded` name. Under these names even a word or a number matters.
_PART_OF_NAME = {
    **dict.fromkeys(("system", "systemprompt", "systemmessage", "systeminstruction"), "system"),
    **dict.fromkeys(("instruction", "instructions", "input", "question", "query", "problem", "prompt"), "prompt"),
    **dict.fromkeys(("completion", "output", "response", "answer"), "completion"),
    **dict.fromkeys(("messages", "conversations", "conversation"), "messages"),
    **dict.fromkeys(("tools", "functions", "toolconfig"), "tools"),
    **dict.fromkeys(("reasoning", "reasoningcontent", "thinking"), "reasoning"),
    **dict.fromkeys(("chosen", "rejected", "rejectedresponse", "rejectedmessages"), "chosen"),
    **dict.fromkeys(("image", "images", "imageurl", "imagepath", "video", "videos", "audio", "audios"), "images"),
    **dict.fromkeys(("context", "documents", "choices", "options"), "context"),
    "history": "history",
}
_LABELS = ("label", "ktotag")
_SPLIT = re.compile(r"(data(set)?)?(split|subset|set|partition)(name)?")
_HELD_OUT = r"(?i)^\s*(test|testing|val|valid|validation|dev|eval|evaluation|holdout|held.?out)([ _-]\w+)?\s*$"


def unread_columns(columns: Sequence[str], read: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in columns if name not in read)


def columns_of_context(columns: Sequence[str], read: Sequence[str]) -> tuple[str, ...]:
    """Return the columns that belong to a prompt by their names, for a caller that hands all others on."""
    others = (None, "completion", "chosen")
    return tuple(name for name in unread_columns(columns, read) if _PART_OF_NAME.get(folded(name)) not in others)


def preference_columns(table: pa.Table, read: Sequence[str]) -> tuple[str, ...]:
    """Return the columns that show supervised data to be preference data."""
    names = unread_columns(table.column_names, read)
    return tuple(name for name in names if _PART_OF_NAME.get(folded(name)) == "chosen" or _is_verdict(table, name))


def _is_verdict(table: pa.Table, name: str) -> bool:
    flags = (read_flag(value) for value in first_values(table, name) if value is not None)
    return folded(name) in _LABELS and None not in flags


def ends_with_questions(table: pa.Table, name: str) -> bool:
    """Return whether the user has the last word in each of the first rows of this column of messages."""
    lasts = [first_roles(table.slice(row, 1), name)[-1:] for row in range(min(len(table), ROWS_LOOKED_AT))]
    return ["user"] in lasts and ["assistant"] not in lasts


def account_for_columns(table: pa.Table, shape: Any, notes: Notes, *, is_trained: bool = True) -> None:
    """Count each filled field of the columns that the shape leaves unread, and notice those that matter."""
    example, all_rows = ExampleText.of_columns(table, shape.columns), np.arange(len(table))
    for name in (name for name in shape.unread if name in table.column_names):
        fields = list(fields_of_column(name, plain(table[name]), all_rows))
        part = _PART_OF_NAME.get(folded(name))
        # Beside an example that has its answer, a short one is a reference.
        is_reference = part == "completion" and _has_its_answer(table, shape)
        is_setting = any("functioncallingconfig" in folded(field.path) for field in fields)  # Gemini's toolConfig.
        found = account(fields, example, notes, is_part=part is not None and not (is_reference or is_setting))
        for holds, rows in found.items():
            if shape.kind != "tokenized":  # What stands beside token ids is their source, or a mask that is overridden.
                advice = _advice(name, part, holds, shape)
                notes.mark(
                    "noticed", f"the column {name!r} is filled but not read, and holds {holds.value}. {advice}", rows
                )
        if is_trained:
            _notice_held_out(fields, notes)
        if shape.kind not in ("text", "preferences") and _is_verdict(table, name):  # A text's label is its class.
            unwanted = rows_where(plain(table[name]), lambda value: read_flag(value) is False)
            label = f"the column {name!r} is false, but SFT trains the answer. Filter it, or use KTO"
            notes.mark("noticed", label, unwanted)


def _has_its_answer(table: pa.Table, shape: Any) -> bool:
    return not ends_with_questions(table, shape.columns[0]) if shape.kind == "chat" else shape.kind != "text"


def _notice_held_out(fields: Sequence[Field], notes: Notes) -> None:
    for field in (field for field in fields if _SPLIT.fullmatch(folded(field.key))):
        label = f"the column {field.path!r} marks the row as held out, but it is trained. Filter such rows out"
        notes.mark("noticed", label, field.matching(_HELD_OUT).rows)


def _advice(name: str, part: str | None, holds: Holds, shape: Any) -> str:
    def mapping(key: str) -> str:
        return f"add {json.dumps(key)}: {json.dumps(name, ensure_ascii=False)} to `dataset_columns`"

    if holds is Holds.FLAG:
        return 'All of the row is trained. To leave it out, or one of its turns, give that a "weight" of 0'
    if part == "chosen":
        return "To learn from both answers, use DPO or KTO"
    if holds is Holds.MEDIA or part == "images":
        return f"To train on images, give a processor, and {mapping('images')}"
    if holds is Holds.TOOLS:
        return f"To show the model the tools, {mapping('tools')}"
    if holds is Holds.CALLS:
        return 'To train them, move them to "tool_calls" in the assistant\'s message'
    if holds is Holds.MESSAGES:
        return f"To train on them, {mapping('messages')}. For earlier turns, {mapping('history')}"
    if part in PART_COLUMNS or part == "reasoning":
        return f"If it belongs to the example, {mapping(str(part))}, or join it to the text"
    parts = "`system`, `prompt` or `completion`" if shape.kind == "text" else "`system`, `reasoning` or another part"
    return f"If it belongs to the example, name it as {parts} in `dataset_columns`, or join it to the text"


def notice_quoted_messages(reading: Reading, name: str) -> None:
    if is_string((column := reading.column(name)).type):
        quoted = has_match(column, QUOTED_MESSAGES)
        reading.notice(
            f"the column {name!r} holds messages written as JSON or Python, and their brackets and quotes are trained. "
            "To read them as messages, set as_chat=True",
            quoted,
        )
