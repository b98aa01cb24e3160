"""Notices a filled column that the shape does not read, although its name says that it belongs to the example."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.tables import is_json, is_list, is_string, is_valid, lengths_of, values_of
from arrowfeed.schema.columns.first_rows import QUOTED_MESSAGES, ROWS_LOOKED_AT, first_values, folded, unquoted
from arrowfeed.schema.values import Reading, read_flag

# These names are `folded`.
_CONTEXT = frozenset(
    {"system", "systemprompt", "systemmessage", "systeminstruction", "history"}
    | {"instruction", "instructions", "input", "question", "query", "problem", "prompt", "context"}
    | {"messages", "conversations", "conversation", "tools", "functions", "toolconfig", "documents"}
    | {"reasoning", "reasoningcontent", "thinking"}
    | {"image", "images", "imageurl", "imagepath", "video", "videos", "audio", "audios"}
)
# Beside an example that has its answer, these are a reference or another candidate.
_ANSWERS = frozenset({"completion", "output", "response", "answer"})
_SIDES = frozenset({"chosen", "rejected", "rejectedresponse", "rejectedmessages"})
_LABELS = ("label", "ktotag")
_FOR_IMAGES = "To train on images, give a processor, and name their column under `images` in `dataset_columns`"
_NOT_TEXT = ("role", "from", "type")


def columns_that_matter(columns: Sequence[str], read: Sequence[str], *, has_answer: bool) -> tuple[str, ...]:
    names = _CONTEXT if has_answer else _CONTEXT | _ANSWERS
    return tuple(name for name in columns if folded(name) in names and name not in read)


def preference_columns(table: pa.Table, read: Sequence[str], *, has_answer: bool) -> tuple[str, ...]:
    """Those that show supervised data to be preference data. A label beside a plain text is its class."""

    def is_verdict(name: str) -> bool:
        flags = (read_flag(value) for value in first_values(table, name) if value is not None)
        return has_answer and folded(name) in _LABELS and None not in flags

    names = (name for name in table.column_names if name not in read)
    return tuple(name for name in names if folded(name) in _SIDES or is_verdict(name))


def notice_unread(reading: Reading, unread: Sequence[str], read: Sequence[str]) -> None:
    """A column that only repeats a part of the example passes. Its first filled rows show if it does."""
    for name in unread:
        if folded(name) in _LABELS:
            unwanted = np.array([read_flag(value) is False for value in values_of(reading.column(name))], bool)
            reading.notice(f"the column {name!r} is false, but SFT trains the answer. Filter it, or use KTO", unwanted)
            continue
        filled = _is_filled(reading.column(name))
        rows = np.flatnonzero(filled)[:ROWS_LOOKED_AT]
        own, *examples = (values_of(reading.column(column).take(rows)) for column in (name, *read))
        repeated = sum(map(is_repeated, own, zip(*examples, strict=True)))
        is_setting = "functioncallingconfig" in folded(str(own))  # Gemini's toolConfig holds no tools.
        if 2 * repeated <= len(rows) and not is_setting:
            advice = "If it belongs to the example, use `dataset_columns` or `as_chat`, or join it to the text"
            advice = "To learn from both answers, use DPO or KTO" if folded(name) in _SIDES else advice
            advice = _FOR_IMAGES if folded(name).startswith("image") else advice
            reading.notice(f"the column {name!r} is filled but not read. {advice}", filled)


def notice_quoted_messages(reading: Reading, name: str) -> None:
    if is_string((column := reading.column(name)).type):
        quoted = pc.match_substring_regex(column, QUOTED_MESSAGES).fill_null(False).to_numpy(zero_copy_only=False)
        reading.notice(
            f"the column {name!r} holds messages written as JSON or Python, and their brackets and quotes are trained. "
            "To read them as messages, set as_chat=True",
            quoted,
        )


def is_repeated(value: Any, example: Sequence[Any]) -> bool:
    """Whether the value has texts, and the example holds them all."""
    whole, texts = " ".join(_texts(list(example))), list(_texts(value))
    return bool(texts) and all(text in whole for text in texts)


def _texts(value: Any) -> Iterator[str]:
    value = unquoted(value)
    if isinstance(value, str):
        yield " ".join(value.split())
    elif isinstance(value, list | dict):
        for item in value if isinstance(value, list) else (value[key] for key in value if key not in _NOT_TEXT):
            yield from _texts(item)


def _is_filled(column: pa.Array) -> np.ndarray:
    if is_list(column.type):
        return lengths_of(column) > 0
    if is_string(column.type) or is_json(column.type):
        blank = pc.match_substring_regex(column.storage if is_json(column.type) else column, r'^\s*(""|\[\]|\{\})?\s*$')
        return ~blank.fill_null(True).to_numpy(zero_copy_only=False)
    return is_valid(column) & (not pa.types.is_boolean(column.type))
