"""Rows of any conversational shape, as the messages and tools that a chat completion request takes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.streams import in_stream, table_of_batch
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import locate_row
from arrowfeed.schema.columns.layouts import ColumnError
from arrowfeed.schema.dialects.dialect import arguments_key
from arrowfeed.schema.examples import TOOL_ROLES, Chats
from arrowfeed.schema.shapes import ExampleShape, ShapeSettings, detect_shape
from arrowfeed.schema.template_inputs import reshaped_tools
from arrowfeed.tasks.grpo import detect_prompts

Message = dict[str, Any]

_ROWS_AT_ONCE = 1000


@dataclass(frozen=True, kw_only=True)
class Chat:
    place: str
    """Its file and line, or its row."""
    messages: list[Message]
    """An answer with a `weight` of 0 is context, and stays as it is."""
    inputs: dict[str, Any]
    """`tools` and `chat_template_kwargs`, if it has them."""
    others: dict[str, Any]
    """The columns that are no part of the example."""

    def first_prompt(self) -> dict[str, Any]:
        """A row of the messages before the first answer that is trained."""
        return {"messages": list(takewhile(lambda message: not is_answer(message), self.messages))} | self.inputs


def is_answer(message: Message) -> bool:
    """Whether it is one that is trained."""
    return message["role"] == "assistant" and "weight" not in message


def read_chats(dataset: Any, columns: dict[str, str] | None, on_bad_row: str) -> Iterator[Chat | str]:
    """Each row's chat, or for a row that is skipped, where and why."""
    locate = partial(locate_row, dataset) if isinstance(dataset, Dataset) else in_stream
    shapes: dict[frozenset[str], ExampleShape] = {}
    for first, table in zip(count(0, _ROWS_AT_ONCE), _tables(dataset)):
        if (names := frozenset(table.column_names)) not in shapes:  # A stream's later rows may have further columns.
            shapes[names] = _shape_of(table, columns)
        chats = shapes[names].read(table, notes := Notes())
        assert isinstance(chats, Chats)
        if notes.faults and on_bad_row == "error":
            raise notes.faults[min(notes.faults)].error(locate(first + min(notes.faults)))
        tools, spare = chats.conversations.tools, table.drop_columns(list(shapes[names].columns))
        tools = None if tools is None else reshaped_tools(tools, np.ones(len(table), bool), wrapped=True)[0]
        for row, others in enumerate(rows_from_table(spare) if spare.num_columns else [{}] * len(table)):
            if row in notes.faults:
                yield notes.faults[row].describe(locate(first + row))
                continue
            inputs = {
                "tools": tools is not None and json.loads(tools[row].as_py() or "[]"),
                "chat_template_kwargs": chats.conversations.template_kwargs_of(row),
            }
            inputs = {name: value for name, value in inputs.items() if value}
            yield Chat(place=locate(first + row), messages=_messages(chats, row), inputs=inputs, others=others)


def _tables(dataset: Any) -> Iterator[pa.Table]:
    if not isinstance(dataset, Dataset):
        return (table_of_batch(batch)[0] for batch in dataset.with_format(None).iter(_ROWS_AT_ONCE))
    rows = DatasetRows(dataset)
    return (rows.read(start, min(start + _ROWS_AT_ONCE, len(rows))) for start in range(0, len(rows), _ROWS_AT_ONCE))


def _shape_of(table: pa.Table, columns: dict[str, str] | None) -> ExampleShape:
    """Examples with their answers, or failing that, prompts alone."""
    settings = ShapeSettings(columns=columns, as_chat=True)
    try:
        shape = detect_shape(table, settings)
    except DataError as error:
        try:
            return detect_prompts(table, settings)
        except ColumnError:
            raise error from None
    if shape.is_conversational:
        return shape
    if "prompt" in table.column_names or "prompt" in (columns or {}):
        return detect_prompts(table, settings)
    raise DataError(
        f"The column {shape.columns[0]!r} holds no conversations, so there are no answers to write again. "
        "If it holds prompts, say so with --dataset_columns prompt=COLUMN."
    )


def _messages(chats: Chats, row: int) -> list[Message]:
    conversations = chats.conversations
    messages, start = conversations.messages(row), conversations.offsets[row]
    first_question = next((at for at, message in enumerate(messages) if message["role"] == "user"), len(messages))
    given = max(first_question, 0 if chats.prompt_lengths is None else chats.prompt_lengths[row])
    unanswered: list[str] = []
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            if at < given or not (conversations.trained is None or conversations.trained[start + at]):
                message["weight"] = 0
            calls = [_call(call, f"c{at:04}{number:04}") for number, call in enumerate(message.pop("tool_calls", ()))]
            message |= {"tool_calls": calls} if calls else {}
            unanswered = [call["id"] for call in calls]
        elif message["role"] in TOOL_ROLES:
            message |= {"role": "tool", "content": _as_text(message["content"])}
            if unanswered:  # Servers refuse a result that names no call.
                named = message.get("tool_call_id")
                message["tool_call_id"] = unanswered.pop(unanswered.index(named) if named in unanswered else 0)
    return messages


def _call(call: Message, spare_id: str) -> Message:
    function = call.get("function") or call
    function = {"name": function.get("name"), "arguments": _as_text(function.get(arguments_key(function)) or {})}
    return {"id": call.get("id") or spare_id, "type": "function", "function": function}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
