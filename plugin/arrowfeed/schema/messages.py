"""Columns of messages to `Conversations`.

A message that is only a role, a text and perhaps reasoning is read by Arrow kernels, whether it is stored as a
struct or as JSON. From a struct its text is not even copied. Calls and results that need no repair are taken apart in
bulk, and any other message goes through `turns.read_turns`.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from arrowfeed.core import exact_json
from arrowfeed.core.ragged import Ragged, offsets_of, ranges
from arrowfeed.core.tables import (
    array_from_values,
    as_mask,
    has_match,
    is_json,
    is_padded,
    is_string,
    is_valid,
    items_of,
    lengths_of,
    owners_of,
    plain,
    values_of,
    without_nulls,
)
from arrowfeed.schema import repairs
from arrowfeed.schema.columns.first_rows import SPAN_INPUTS, is_wrapper, unquoted
from arrowfeed.schema.dialects.atif import is_agent
from arrowfeed.schema.dialects.sharegpt import SHAREGPT
from arrowfeed.schema.examples import (
    TEXT_COLUMNS,
    USUAL_ROLES,
    Conversations,
    is_call_role,
    role_of_speaker,
    usual_role,
)
from arrowfeed.schema.fields import Findings, Untaken
from arrowfeed.schema.parts import are_text_parts
from arrowfeed.schema.turn import ALTERNATIVES
from arrowfeed.schema.turns import NOTICES, REPLY_KEYS, read_plain_text, read_turns, take_usual
from arrowfeed.schema.values import FILL_IT_IN, TEXT, BadValue, Reading, decoded, is_missing, read_lists

_TEXT_KEYS = ("role", "content", "from", "value", "reasoning_content")
# A JSON string whose surrogate escapes all come in pairs.
_STRING = r'"(?:[^"\\]|\\[^u]|\\u(?:[^dD]|[dD][0-7]|[dD][89abAB]..\\u[dD][c-fC-F]))*"'
_ENTRY = rf'\s*"(?:{"|".join(_TEXT_KEYS)})"\s*:\s*{_STRING}\s*'
_ONLY_TEXT_KEYS = rf"^\{{{_ENTRY}(?:,{_ENTRY})*\}}$"
_QUOTED_PARTS = r"""^\s*\[?\s*\{\s*['"](text|parts|type|role)['"]\s*:.*['"]text['"]|^\s*\[\s*\{\s*['"]text['"]\s*:"""

WRAPPED_INPUTS = {"messages": ("messages", "steps"), "system": ("system",), "tools": ("tools", "functions")}
"""For each part, its keys in an object that holds a whole conversation."""


def unwrap(reading: Reading, name: str, given: Mapping[str, str] | None = None) -> dict[str, str]:
    """Read a column of objects such as {"messages": ..., "tools": ...} as several.

    `given` names the column of each part. Return it, together with the parts that are found here.
    """
    given = given or {}
    inputs = SPAN_INPUTS if given.get("prompt") == given.get("completion") == name else WRAPPED_INPUTS

    def as_object(value: Any) -> dict[str, Any]:
        value = decoded(value, "the value") if isinstance(value, str) and value.strip() else value
        is_whole = isinstance(value, dict) if inputs is SPAN_INPUTS else is_wrapper(value)
        return value if is_whole else {"messages": value}

    names = {part: name if part == "messages" else f"{name}.{keys[0]}" for part, keys in inputs.items()}
    if names["tools"] not in reading.unwrapped:
        cells = reading.each(name, values_of(reading.column(name)), range(reading.rows), as_object)
        objects = [Untaken(cell or {}) for cell in cells]
        for part, keys in inputs.items():
            values = [each.take(*filter(each.get, keys)) or _take_tools_of_agent(each, part) for each in objects]
            reading.unwrapped[names[part]] = array_from_values(values)
        for row, rest in enumerate(objects):
            _leave_out(reading, row, name, rest.left_out())
    found = {part: own for part, own in names.items() if part != "messages" and given.get(part, name) == name}
    return {**given, **found}


def _take_tools_of_agent(wrapper: Untaken, part: str) -> Any:
    return (
        wrapper.open("agent").take("tool_definitions") if part == "tools" and is_agent(wrapper.get("agent")) else None
    )


def _leave_out(reading: Reading, row: int, name: str, keys: Iterable[tuple[str, Any]]) -> None:
    reading.left_out += [(row, name + path, value) for path, value in keys]


def read_messages(reading: Reading, name: str) -> Conversations:
    """Read a column of lists of messages, or of single messages."""
    column = reading.column(name)
    if pa.types.is_struct(column.type):
        valid = is_valid(column)
        column = pa.LargeListArray.from_arrays(offsets_of(valid), without_nulls(column), mask=pa.array(~valid))
        reading.repair(repairs.AS_MESSAGE)
    else:
        column = read_lists(reading, name, "messages")
    reading.reject(~is_valid(column), name, "the messages are null", FILL_IT_IN)
    reading.reject(lengths_of(column) == 0, name, "the list of messages is empty", FILL_IT_IN)
    if name.endswith(SPAN_INPUTS["completion"][0]):  # OpenTelemetry has one output message for each choice.
        reading.reject(lengths_of(column) > 1, name, *ALTERNATIVES)
    conversations = read_message_lists(reading, name, column)
    # mini-swe-agent ends a run with a message of the role "exit", which no model saw or wrote.
    exits = conversations.ends_with_reply("exit")
    reading.repair(repairs.EXIT, exits)
    return conversations.first(conversations.lengths - exits) if exits.any() else conversations


def read_message_lists(reading: Reading, name: str, lists: pa.Array) -> Conversations:
    lengths, messages = lengths_of(lists), plain(items_of(lists))
    owners = owners_of(lengths)
    fields, simple = _text_fields(messages)
    simple &= (is_valid(fields["role"]) ^ is_valid(fields["from"])) & (
        is_valid(fields["content"]) ^ is_valid(fields["value"])
    )
    roles, renamed, calls = _roles(fields["role"], usual_role)
    if fields["from"].null_count < len(messages):
        speakers, respelled, speaker_calls = _roles(fields["from"], role_of_speaker)
        roles, calls = _first_valid(roles, speakers), calls | speaker_calls
        reading.repair(SHAREGPT.label, owners[simple & respelled])
    simple &= ~calls
    reading.repair(repairs.ROLE_NAME, owners[simple & renamed])
    reading.repair(repairs.NULL_PADDING, owners[simple & is_padded(messages)])
    conversations = Conversations(
        offsets=offsets_of(lengths),
        roles=roles,
        contents=_first_valid(fields["content"], fields["value"]),
        reasoning=_unless_all_null(fields["reasoning_content"]),
    )
    left = ~simple
    if left.any():
        conversations, left = _with_usual(reading, conversations, messages, left)
    chosen = _with_other_pieces(left, conversations, messages)
    return _with_turns(reading, name, conversations, messages, chosen) if chosen.any() else conversations


def _with_other_pieces(chosen: np.ndarray, conversations: Conversations, messages: pa.Array) -> np.ndarray:
    """Also choose the messages that may be pieces of one reply, since those must be read together."""
    owners, may_answer = conversations.owners, conversations.has_role("assistant")
    if chosen.any():  # A call or reasoning that is a message of its own has no usual role.
        may_answer |= chosen & ~as_mask(pc.is_in(conversations.roles, pa.array(USUAL_ROLES, TEXT)))
    follows = may_answer[1:] & may_answer[:-1] & (owners[1:] == owners[:-1])
    chosen = chosen.copy()
    chosen[1:] |= follows
    chosen[:-1] |= follows
    if chosen.any():  # Pieces with an id may also lie around results.
        with_ids = owners[chosen][_may_have_ids(messages.filter(chosen))]
        chosen |= np.isin(owners, with_ids) & conversations.has_role("tool")
    return chosen


def _may_have_ids(messages: pa.Array) -> np.ndarray:
    if is_json(messages.type):
        return has_match(messages.storage, f'"({"|".join(REPLY_KEYS)})"')
    return np.full(len(messages), pa.types.is_struct(messages.type) and bool({*REPLY_KEYS} & {*messages.type.names}))


def _text_fields(messages: pa.Array) -> tuple[dict[str, pa.LargeStringArray], np.ndarray]:
    """Return each of the text keys as a column, and which messages have no other key."""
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
    simple = has_match(messages, _ONLY_TEXT_KEYS)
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


def _roles(names: pa.LargeStringArray, role_of: Callable[[str], str]) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return the role of each name, whether it is spelled otherwise, and whether its message's text is a tool call."""
    distinct = names.dictionary_encode()
    given = distinct.dictionary.to_pylist()
    usual, calls = list(map(role_of, given)), list(map(is_call_role, given))
    if usual == given and not any(calls):
        return names, np.zeros(len(names), bool), np.zeros(len(names), bool)
    roles = pa.array(usual, TEXT).take(distinct.indices)
    return roles, as_mask(pc.not_equal(roles, names)), as_mask(pa.array(calls).take(distinct.indices))


def _with_usual(
    reading: Reading, conversations: Conversations, messages: pa.Array, chosen: np.ndarray
) -> tuple[Conversations, np.ndarray]:
    """Fill in those of the chosen messages that need no repair. Also return which are still left."""
    places = np.flatnonzero(chosen)
    values, padded = _values_at(messages, places)
    taken = list(map(take_usual, values))
    usual = np.array([each is not None for each in taken], bool)
    if not usual.any():
        return conversations, chosen
    try:
        extras = exact_json.dumps_all([each or None for each in compress(values, usual)])
        columns = [*(pa.array(column, TEXT) for column in zip(*filter(None, taken), strict=True)), extras]
    except (UnicodeEncodeError, TypeError):  # `read_turns` says which row holds what.
        return conversations, chosen
    reading.repair(repairs.NULL_PADDING, conversations.owners[places[usual & padded]])
    mask = np.zeros(len(chosen), bool)
    mask[places[usual]] = True
    filled: dict[str, Any] = {
        name: pc.replace_with_mask(conversations.texts(name), mask, column)
        for name, column in zip(TEXT_COLUMNS, columns, strict=False)
    }
    filled |= {name: _unless_all_null(filled[name]) for name in ("reasoning", "extras")}
    return replace(conversations, **filled), chosen & ~mask


def _with_turns(
    reading: Reading, name: str, conversations: Conversations, messages: pa.Array, chosen: np.ndarray
) -> Conversations:
    """Replace each run of the chosen messages by its canonical messages, which may be more or fewer."""
    places, owners = np.flatnonzero(chosen), conversations.owners
    values, padded = _values_at(messages, places)
    reading.repair(repairs.NULL_PADDING, owners[places[padded]])
    starts = np.flatnonzero(np.diff(places + owners[places], prepend=-2) > 1)  # Also at the start of each row.
    read: list[tuple[Any, ...]] = []
    counts = (~chosen).astype(np.int64)
    for (start, stop), place in zip(pairwise([*starts.tolist(), len(places)]), places[starts].tolist(), strict=True):
        found = Findings()
        try:
            turns = read_turns(values[start:stop], found, takes_images=reading.takes_images)
            read += [turn.as_entries() for turn in turns]
        except BadValue as bad:
            reading.reject(owners[[place]], name, bad.cause, bad.fix)
            continue
        counts[place] = len(turns)
        _leave_out(reading, int(owners[place]), name, found.left_out)
        for label in sorted(found.labels):
            (reading.notice if label in NOTICES else reading.repair)(label, owners[place])
    columns: dict[str, Any] = {
        column: pa.concat_arrays([conversations.texts(column), pa.array([turn[at] for turn in read], TEXT)])
        for at, column in enumerate(TEXT_COLUMNS)
    }
    columns |= {column: _unless_all_null(columns[column]) for column in TEXT_COLUMNS[2:]}
    weights = np.concatenate([np.ones(len(chosen)), [turn[-1] for turn in read]])
    firsts = np.where(chosen, len(chosen) + offsets_of(counts * chosen)[:-1], np.arange(len(chosen)))
    both = replace(conversations, **columns).with_weights(weights)
    return both.with_messages(ranges(firsts, counts), np.diff(offsets_of(counts)[conversations.offsets]))


def _values_at(messages: pa.Array, places: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Return these messages without the nulls that Arrow padded them with, and which of them had any."""
    padded = np.zeros(len(places), bool)
    if not pa.types.is_struct(messages.type):
        return values_of(messages.take(places)), padded
    values: list[Any] = [{} if valid else None for valid in is_valid(messages)[places]]
    for key, field in zip(messages.type.names, messages.flatten(), strict=True):
        column = plain(field).take(places)
        keeps_null = key.lower() == "content"  # It is the one null that templates expect to see.
        padded |= is_padded(column) | (~is_valid(column) & (not keeps_null))
        for message, value in zip(values, values_of(column), strict=True):
            if message is not None and (value is not None or keeps_null):
                message[key] = value
    return values, padded


def as_messages(role: str, texts: pa.LargeStringArray, present: np.ndarray | None = None) -> Conversations:
    """Return one message per row, or none where `present` is false."""
    lengths = np.ones(len(texts), np.int64) if present is None else present.astype(np.int64)
    contents = texts if present is None else texts.filter(present)
    return Conversations(
        offsets=offsets_of(lengths), roles=pa.repeat(pa.scalar(role, TEXT), len(contents)), contents=contents
    )


def with_system(reading: Reading, conversations: Conversations, name: str) -> Conversations:
    """Make the column's text the system message of every row that does not start with one."""
    texts = _read_system(reading, name)
    wanted = as_mask(pc.not_equal(texts, "")) & (conversations.lengths > 0)
    rows = np.flatnonzero(wanted & conversations.starts_with_system())
    is_same = as_mask(pc.equal(conversations.contents.take(conversations.offsets[rows]), texts.take(rows)))
    label = f"the column {name!r} is not read, because the messages start with another system message"
    reading.notice(label, rows[~is_same])
    wanted[rows] = False
    reading.repair(repairs.SYSTEM_COLUMN, wanted)
    return join_conversations([as_messages("system", texts, wanted), conversations]) if wanted.any() else conversations


def _read_system(reading: Reading, name: str) -> pa.LargeStringArray:
    def read(cell: tuple[int, Any]) -> str:
        row, value = cell
        if isinstance(value, str) and re.match(_QUOTED_PARTS, value) and are_text_parts(parts := unquoted(value)):
            value = parts
        if is_missing(value):
            return ""
        text = read_plain_text(value, found := Findings())
        _leave_out(reading, row, name, found.left_out)
        return text

    column = reading.column(name)
    if not is_string(column.type) or has_match(column, _QUOTED_PARTS).any():
        column = pa.array(reading.each(name, list(enumerate(values_of(column))), range(reading.rows), read), TEXT)
    return column.cast(TEXT).fill_null("")


def join_conversations(parts: Sequence[Conversations]) -> Conversations:
    """Return in each row the messages of the first part, then those of the second, and so on."""
    if len(parts) == 1:
        return parts[0]
    columns: dict[str, Any] = {
        column: pa.concat_arrays([part.texts(column) for part in parts])
        for column in TEXT_COLUMNS
        if any(getattr(part, column) is not None for part in parts)
    }
    if any(part.weights is not None for part in parts):
        columns["weights"] = np.concatenate([part.every_weight for part in parts])
    bases = offsets_of(np.array([len(part.roles) for part in parts]))
    starts = np.stack([base + part.offsets[:-1] for base, part in zip(bases, parts, strict=False)], axis=1)
    lengths = np.stack([part.lengths for part in parts], axis=1)
    return replace(parts[0], **columns).with_messages(ranges(starts.ravel(), lengths.ravel()), lengths.sum(axis=1))


def _first_valid(first: pa.Array, second: pa.Array) -> pa.Array:
    if first.null_count == len(first):
        return second
    return first if second.null_count == len(second) else pc.coalesce(first, second)


def _unless_all_null(column: pa.Array) -> pa.Array | None:
    return None if column.null_count == len(column) else column
