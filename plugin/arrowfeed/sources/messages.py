"""Columns of messages to `Conversations`.

A message that is only a role, a text and perhaps reasoning is read by Arrow kernels, whether it is stored as a
struct or as JSON. From a struct its text is not even copied. Any other message goes through `turns.read_turn`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from arrowfeed.base.ragged import Ragged, offsets_of, ranges
from arrowfeed.sources import repairs
from arrowfeed.sources.cells import FILL_IT_IN, TEXT, Reading, read_lists, read_texts
from arrowfeed.sources.conversations import Conversations
from arrowfeed.sources.tables import is_json, is_padded, is_string, is_valid, lengths_of, owners_of, plain, values_of
from arrowfeed.sources.template_inputs import read_template_kwargs, read_tools
from arrowfeed.sources.turns import CALL_SPEAKERS, ROLE_OF_SPEAKER, Turn, read_turn, usual_role

_TEXT_KEYS = ("role", "content", "from", "value", "reasoning_content")
_TEXT_COLUMNS = {"roles": "role", "contents": "content", "reasoning": "reasoning", "extras": "extras"}
# A JSON string whose surrogate escapes all come in pairs.
_STRING = r'"(?:[^"\\]|\\[^u]|\\u(?:[^dD]|[dD][0-7]|[dD][89abAB]..\\u[dD][c-fC-F]))*"'
_ENTRY = rf'\s*"(?:{"|".join(_TEXT_KEYS)})"\s*:\s*{_STRING}\s*'
_ONLY_TEXT_KEYS = rf"^\{{{_ENTRY}(?:,{_ENTRY})*\}}$"


def finished(
    reading: Reading, conversations: Conversations, names: Mapping[str, str], keeps_empty_tools: bool
) -> Conversations:
    """With the template's other inputs, whose columns `names` gives, and with the rejected rows emptied."""
    if "tools" in names:
        conversations = replace(conversations, tools=read_tools(reading, names["tools"], keeps_empty_tools))
    if "chat_template_kwargs" in names:
        kwargs = read_template_kwargs(reading, names["chat_template_kwargs"])
        conversations = replace(conversations, template_kwargs=kwargs)
    return conversations.first(conversations.lengths * reading.usable) if reading.notes.faults else conversations


def read_messages(reading: Reading, name: str) -> Conversations:
    """A column of lists of messages, or of single messages."""
    column = reading.column(name)
    if pa.types.is_struct(column.type):
        lengths, messages = is_valid(column).astype(np.int64), column.drop_null()
        reading.repair(repairs.AS_MESSAGE)
    else:
        column = read_lists(reading, name, "messages")
        lengths, messages = lengths_of(column), plain(column.flatten())
    reading.reject(~is_valid(column), name, "the messages are null", FILL_IT_IN)
    reading.reject(lengths == 0, name, "the list of messages is empty", FILL_IT_IN)

    owners = owners_of(lengths)
    fields, simple = _text_fields(messages)
    simple &= (is_valid(fields["role"]) ^ is_valid(fields["from"])) & (
        is_valid(fields["content"]) ^ is_valid(fields["value"])
    )
    roles = fields["role"]
    if fields["from"].null_count < len(messages):
        roles, calls = _sharegpt_roles(fields["from"])
        reading.repair(repairs.SHAREGPT, owners[simple & _mask(pc.not_equal(roles, fields["from"]))])
        roles, simple = _first_valid(fields["role"], roles), simple & ~calls
    roles, renamed = _usual_roles(roles)
    reading.repair(repairs.ROLE_NAME, owners[simple & renamed])
    reading.repair(repairs.NULL_PADDING, owners[simple & is_padded(messages)])
    conversations = Conversations(
        offsets=offsets_of(lengths),
        roles=roles,
        contents=_first_valid(fields["content"], fields["value"]),
        reasoning=_unless_all_null(fields["reasoning_content"]),
    )
    if simple.all():
        return conversations
    return _with_turns(conversations, ~simple, _read_turns(reading, name, messages, np.flatnonzero(~simple), owners))


def _text_fields(messages: pa.Array) -> tuple[dict[str, pa.LargeStringArray], np.ndarray]:
    """Each of the text keys as a column, and which messages have no other key."""
    fields = dict.fromkeys(_TEXT_KEYS, pa.nulls(len(messages), TEXT))
    if is_json(messages.type):
        return _text_fields_of_json(plain(messages.storage).cast(TEXT), fields)
    simple = np.ones(len(messages), bool)
    if pa.types.is_struct(messages.type):
        for field, column in zip(messages.type, map(plain, messages.flatten()), strict=True):
            if field.name in fields and is_string(column.type):
                fields[field.name] = column.cast(TEXT)
            else:
                simple &= ~is_valid(column)
    return fields, simple


def _text_fields_of_json(
    messages: pa.LargeStringArray, nulls: dict[str, pa.LargeStringArray]
) -> tuple[dict[str, pa.LargeStringArray], np.ndarray]:
    simple = _mask(pc.match_substring_regex(messages, _ONLY_TEXT_KEYS))
    text = Ragged.from_strings(messages if simple.all() else messages.filter(simple)).values
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=pa.schema(dict.fromkeys(_TEXT_KEYS, TEXT))),
        )
    except pa.ArrowInvalid:  # No simple message at all, or a key written twice.
        return nulls, np.zeros(len(messages), bool)
    if not simple.all():
        table = table.take(pa.array(np.cumsum(simple) - 1, mask=~simple))
    return {key: plain(table[key]) for key in _TEXT_KEYS}, simple


def _sharegpt_roles(speakers: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
    """Each speaker's role, and whether its text is a tool call."""
    distinct = speakers.dictionary_encode()
    names = distinct.dictionary.to_pylist()
    roles = pa.array([ROLE_OF_SPEAKER.get(name.lower(), name) for name in names], TEXT)
    calls = pa.array([name.lower() in CALL_SPEAKERS for name in names])
    return roles.take(distinct.indices), _mask(calls.take(distinct.indices))


def _usual_roles(roles: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
    """The roles as templates spell them, and which of them were spelled otherwise."""
    distinct = roles.dictionary_encode()
    usual = pa.array(map(usual_role, distinct.dictionary.to_pylist()), TEXT)
    if usual.equals(distinct.dictionary):
        return roles, np.zeros(len(roles), bool)
    return usual.take(distinct.indices), _mask(pc.not_equal(usual, distinct.dictionary).take(distinct.indices))


def _read_turns(reading: Reading, name: str, messages: pa.Array, chosen: np.ndarray, owners: np.ndarray) -> list[Turn]:
    if pa.types.is_struct(messages.type):
        values, padded = _struct_messages(messages, chosen)
        reading.repair(repairs.NULL_PADDING, owners[chosen[padded]])
    else:
        values = values_of(messages.take(chosen))
    turns = [turn or Turn("") for turn in reading.each(name, values, owners[chosen], read_turn)]
    for row, turn in zip(owners[chosen], turns, strict=True):
        for label in turn.repairs:
            reading.repair(label, row)
    return turns


def _struct_messages(messages: pa.StructArray, chosen: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The chosen messages and which were padded. A null content is the one null that templates expect to see."""
    fields = {
        field.name: plain(column).take(chosen) for field, column in zip(messages.type, messages.flatten(), strict=True)
    }
    values: list[Any] = [{} if valid else None for valid in is_valid(messages)[chosen]]
    padded = np.zeros(len(chosen), bool)
    for key, column in fields.items():
        padded |= is_padded(column)
        for message, value in zip(values, values_of(column), strict=True):
            if message is not None:
                message[key] = value
    return values, padded


def _with_turns(conversations: Conversations, places: np.ndarray, turns: list[Turn]) -> Conversations:
    columns: dict[str, Any] = {}
    for column, attribute in _TEXT_COLUMNS.items():
        read = pa.array([getattr(turn, attribute) for turn in turns], TEXT)
        merged = pc.replace_with_mask(_column_or_nulls(conversations, column), pa.array(places), read)
        columns[column] = merged if column in ("roles", "contents") else _unless_all_null(merged)
    trained = np.ones(len(places), bool)
    trained[places] = [turn.trained for turn in turns]
    return replace(conversations, **columns, trained=None if trained.all() else trained)


def as_messages(role: str, texts: pa.LargeStringArray, present: np.ndarray | None = None) -> Conversations:
    """One message per row, or none where `present` is false."""
    lengths = np.ones(len(texts), np.int64) if present is None else present.astype(np.int64)
    contents = texts if present is None else texts.filter(present)
    return Conversations(
        offsets=offsets_of(lengths), roles=pa.repeat(pa.scalar(role, TEXT), len(contents)), contents=contents
    )


def with_system(reading: Reading, conversations: Conversations, name: str) -> Conversations:
    """The column's text as the system message of every row that does not start with one."""
    texts = read_texts(reading, name, required=False)
    wanted = _mask(pc.not_equal(texts, "")) & (conversations.lengths > 0)
    wanted[wanted] = _mask(pc.not_equal(conversations.roles.take(conversations.offsets[:-1][wanted]), "system"))
    reading.repair(repairs.SYSTEM_COLUMN, wanted)
    return join([as_messages("system", texts, wanted), conversations]) if wanted.any() else conversations


def join(parts: Sequence[Conversations]) -> Conversations:
    """Row by row, the messages of the first part, then those of the second, and so on."""
    if len(parts) == 1:
        return parts[0]
    columns: dict[str, Any] = {
        column: pa.concat_arrays([_column_or_nulls(part, column) for part in parts])
        for column in _TEXT_COLUMNS
        if any(getattr(part, column) is not None for part in parts)
    }
    if any(part.trained is not None for part in parts):
        flags = [np.ones(len(part.roles), bool) if part.trained is None else part.trained for part in parts]
        columns["trained"] = np.concatenate(flags)
    bases = offsets_of(np.array([len(part.roles) for part in parts]))
    starts = np.stack([base + part.offsets[:-1] for base, part in zip(bases, parts, strict=False)], axis=1)
    lengths = np.stack([part.lengths for part in parts], axis=1)
    return replace(parts[0], **columns).with_messages(ranges(starts.ravel(), lengths.ravel()), lengths.sum(axis=1))


def _column_or_nulls(conversations: Conversations, name: str) -> pa.LargeStringArray:
    column = getattr(conversations, name)
    return pa.nulls(len(conversations.roles), TEXT) if column is None else column


def _first_valid(first: pa.Array, second: pa.Array) -> pa.Array:
    if first.null_count == len(first):
        return second
    return first if second.null_count == len(second) else pc.coalesce(first, second)


def _unless_all_null(column: pa.Array) -> pa.Array | None:
    return None if column.null_count == len(column) else column


def _mask(flags: pa.BooleanArray) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)
