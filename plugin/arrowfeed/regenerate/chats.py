"""Rows of any conversational shape, as the messages and tools that a chat completion request takes."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.chat.template import Message
from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import rows_from_table, values_of
from arrowfeed.engine.streams import in_stream, table_of_batch
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import locate_row
from arrowfeed.schema.columns.extras import TEMPLATE_VARIABLES
from arrowfeed.schema.columns.layouts import ColumnError
from arrowfeed.schema.columns.unread import account_for_columns, columns_of_context, preference_columns
from arrowfeed.schema.dialects.dialect import arguments_key, decoded_arguments
from arrowfeed.schema.examples import STAND_INS, TOOL_ROLES, USUAL_ROLES, Chats
from arrowfeed.schema.images import image_columns, other_media_columns
from arrowfeed.schema.shapes import ExampleShape, ShapeSettings, detect_shape
from arrowfeed.schema.template_inputs import reshaped_tools
from arrowfeed.tasks.prompts import detect_prompts

_ROWS_AT_ONCE = 1000
_NOT_ASKING = ("system", "developer", "assistant")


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

    @property
    def asked(self) -> list[Message]:
        """The messages without those weights that do not change what the target is asked."""
        return [
            {key: value for key, value in each.items() if key != "weight" or (each["role"], value) == ("assistant", 0)}
            for each in self.messages
        ]

    def first_prompt(self) -> dict[str, Any]:
        """A row of the messages before the first answer that is trained, as a chat template takes them."""
        messages = copy.deepcopy(list(takewhile(lambda message: not is_trained_answer(message), self.messages)))
        for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
            function["arguments"] = decoded_arguments(function["arguments"])
        return {"messages": messages} | self.inputs


def is_trained_answer(message: Message) -> bool:
    """Whether it is one that is trained."""
    return message["role"] == "assistant" and message.get("weight") != 0


def read_chats(dataset: Any, columns: dict[str, str] | None, on_bad_row: str) -> Iterator[Chat | str]:
    """Each row's chat, or for a row that is skipped, where and why."""
    locate = partial(locate_row, dataset) if isinstance(dataset, Dataset) else in_stream
    shapes: dict[frozenset[str], ExampleShape] = {}
    for first, table in zip(count(0, _ROWS_AT_ONCE), _tables(dataset)):
        if (names := frozenset(table.column_names)) not in shapes:  # A stream's later rows may have further columns.
            shapes[names] = _shape_of(table, columns)
        shape, notes = shapes[names], Notes()
        chats, others = _read(table, shape, notes)
        if notes.faults and on_bad_row == "error":
            raise notes.faults[min(notes.faults)].error(locate(first + min(notes.faults)))
        for notice in notes.counts["noticed"]:
            warn(f"In the data, {notice}.")
        for row, own in enumerate(others):
            if row in notes.faults:
                yield notes.faults[row].describe(locate(first + row))
                continue
            # Training passes these columns to the template, so the answers must be written with them too.
            variables = {name: value for name in TEMPLATE_VARIABLES if (value := own.pop(name, None)) is not None}
            inputs = {
                "tools": chats.conversations.tools_of(row),
                "chat_template_kwargs": variables | chats.conversations.template_kwargs_of(row),
            }
            inputs = {name: value for name, value in inputs.items() if value}
            yield Chat(place=locate(first + row), messages=_messages(chats, row), inputs=inputs, others=own)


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
            return _shape_of_prompts(table, settings)
        except ColumnError:
            raise error from None
    if shape.is_conversational:
        return shape
    if "prompt" in (*table.column_names, *(columns or ())):
        return _shape_of_prompts(table, settings)
    raise DataError(
        f"The column {shape.columns[0]!r} holds no conversations. "
        "If it holds prompts, say so with --dataset_columns prompt=COLUMN."
    )


def _shape_of_prompts(table: pa.Table, settings: ShapeSettings) -> ExampleShape:
    """As GRPO reads them, but with each row's own inputs for the template."""
    mapping = dict(settings.columns or {})
    inputs = {name: mapping.pop(name, name) for name in ("tools", "chat_template_kwargs")}
    shape = detect_prompts(table, replace(settings, columns=mapping))
    names = shape.names | {name: column for name, column in inputs.items() if column in table.column_names}
    return replace(shape, names=names)


def _read(table: pa.Table, shape: ExampleShape, notes: Notes) -> tuple[Chats, list[dict[str, Any]]]:
    """The chats, and each row's other columns without those that judge the old answer."""
    media = [*image_columns(table.column_names, None), *other_media_columns(table.column_names)]
    for name in media:
        filled = np.flatnonzero([bool(value) for value in values_of(table[name])])
        notes.reject(filled, column=name, cause="only text is sent to the target", fix="remove the column or the row")
    left_out = [*media, *preference_columns(table, shape.columns)]
    # The other columns go to the output, so only those that the target may have needed are worth a word.
    shape = replace(
        shape, unread=columns_of_context(table.column_names, [*shape.columns, *left_out, *TEMPLATE_VARIABLES])
    )
    account_for_columns(table, shape, notes)
    chats = shape.read(table, notes)
    assert isinstance(chats, Chats)
    conversations = chats.conversations
    if conversations.tools is not None:
        tools, _ = reshaped_tools(conversations.tools, np.ones(len(table), bool), wrapped=True)
        conversations = replace(conversations, tools=tools)
    prompt_lengths = conversations.lengths if shape.kind == "chat" and "prompt" in shape.names else chats.prompt_lengths
    others = table.drop_columns([*shape.columns, *left_out])
    return Chats(conversations, prompt_lengths), rows_from_table(others) if others.num_columns else [{}] * len(table)


def _messages(chats: Chats, row: int) -> list[Message]:
    conversations = chats.conversations
    messages, start = conversations.messages(row), conversations.offsets[row]
    greeting = len(list(takewhile(lambda message: message["role"] in _NOT_ASKING, messages)))
    given = max(greeting, 0 if chats.prompt_lengths is None else chats.prompt_lengths[row])
    unanswered: list[str] = []
    for at, message in enumerate(messages):
        if conversations.weights is not None and conversations.weights[start + at] != 1:
            # The shortest decimal that gives these 32 bits is the one that the data had.
            message["weight"] = float(str(conversations.weights[start + at])) or 0
        if message["role"] == "assistant":
            if at >= given and conversations.stretches(start + at):
                warn("The weights of an answer's parts are left out, because that answer is written anew.")
            if at < given:
                message["weight"] = 0
            calls = [_call(call, f"c{at:04}{number:04}") for number, call in enumerate(message.pop("tool_calls", ()))]
            message |= {"tool_calls": calls} if calls else {}
            unanswered = [call["id"] for call in calls]
        elif message["role"] in TOOL_ROLES:
            message |= {"role": "tool", "content": _as_text(message["content"])}
            if unanswered:  # Servers refuse a result that names no call.
                named = message.get("tool_call_id")
                message["tool_call_id"] = unanswered.pop(unanswered.index(named) if named in unanswered else 0)
        elif (role := message["role"]) not in (*USUAL_ROLES, *STAND_INS):
            warn(f"The role {role!r} is sent as it is. Rename it if the target does not know it.")
    return messages


def _call(call: Message, spare_id: str) -> Message:
    function = call.get("function") or call
    function = {"name": function.get("name"), "arguments": _as_text(function.get(arguments_key(function)) or {})}
    return {"id": call.get("id") or spare_id, "type": "function", "function": function}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
