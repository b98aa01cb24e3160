"""What examples say, in the same five parts whatever their shape, so that rows of any sources can be compared.

The content of `n` rows is `5 * n` texts. For each row they are its context (system messages, tools and documents), what
is asked, the earlier answers, the last answer, and its verdict, which tells it from a row with the same answers: a
rejected answer, or a label.

A row's side of the held-out split follows from its turns. A change to those moves rows between the sides.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core import exact_json
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.schema.examples import Chats, Conversations, TextPairs, Texts, Tokenized
from arrowfeed.schema.preferences import Labelled, Preferred
from arrowfeed.schema.prompts import shared_messages, split_texts
from arrowfeed.schema.values import TEXT, Reading

PARTS = 5
CONTEXT, PROMPT, *ANSWERS = range(PARTS)
VERDICT = ANSWERS[-1]

_NEWLINE = pa.scalar("\n", TEXT)
_CORE_KEYS = ("content", "tool_calls", "function_call", "function_calls", "functions")
_BOOKKEEPING = re.compile(
    r"_*((row|sample|example|message|call|tool_call)_?)?(id|idx|index|uid|uuid)|__index_level_\d+__|unnamed: \d+"
    r"|timestamp|created(_at)?|updated_at",
    re.IGNORECASE,
)


def content_of(examples: Any, *, core: bool = False) -> pa.LargeStringArray:
    """With `core`, a message's unknown keys are left out as likely metadata, and so are the masks of token ids."""
    parts = _parts(examples, core)
    rows = len(parts[PROMPT])
    filled = [pa.repeat(pa.scalar("", TEXT), rows) if part is None else part.fill_null("") for part in parts]
    return pa.concat_arrays(filled).take(np.arange(PARTS * rows).reshape(PARTS, rows).T.ravel())


def turns_of(examples: Any) -> tuple[pa.LargeListArray, pa.LargeStringArray | None]:
    """Return the texts of each row's turns, and the row's tools and documents. A turn ends with an answer.

    A row that is no conversation is one turn. The verdict is left out, and so is reasoning, which a log often drops
    from earlier turns.
    """
    match examples:
        case Labelled(answers, _) | Preferred(Chats() as answers, _):
            return turns_of(answers)
        case Chats(conversations):
            texts = _lines(conversations.contents, _rewritten(conversations.extras, partial(_other_keys, core=True)))
            messages, answer_ends = Ragged.from_strings(texts), np.flatnonzero(conversations.has_role("assistant")) + 1
            inner_ends = answer_ends[~np.isin(answer_ends, conversations.offsets)]
            bounds = np.sort(np.concatenate([conversations.offsets, inner_ends]))
            firsts = np.arange(len(conversations) + 1) + np.searchsorted(inner_ends, conversations.offsets)
            turns = Ragged(messages.values, messages.offsets[bounds]).to_strings()
            return pa.LargeListArray.from_arrays(firsts, turns), _tools_and_documents(conversations)
    texts = [part.fill_null("") for part in _parts(examples, core=True)[:VERDICT] if part is not None]
    turns = pc.binary_join_element_wise(*texts, pa.scalar("", TEXT))
    return pa.LargeListArray.from_arrays(np.arange(len(turns) + 1), turns), None


def questions_of(examples: Any) -> pa.LargeStringArray:
    """Return what each example asks. Of a conversation, that is the user's first message."""
    if not isinstance(examples, Chats):
        return _parts(examples, core=True)[PROMPT]
    conversations = examples.conversations
    is_asked = conversations.has_role("user")
    earlier = offsets_of(is_asked)
    is_first = is_asked & (earlier[:-1] == earlier[conversations.offsets[conversations.owners]])
    return _joined(conversations, is_first, core=True)


def switches_of(conversations: Conversations) -> pa.LargeStringArray | None:
    """Return each row's template variables that choose how it is written, such as `enable_thinking`."""
    return _rewritten(conversations.template_kwargs, partial(_variables, are_switches=True))


def is_context(conversations: Conversations) -> np.ndarray:
    return conversations.has_role("system") | conversations.has_role("developer")


def is_bookkeeping(name: str) -> bool:
    """Return whether a column or a key of this name only numbers or dates its row."""
    return _BOOKKEEPING.fullmatch(name) is not None


def _parts(examples: Any, core: bool) -> list[Any]:
    match examples:
        case Texts(texts):
            return [None, texts, None, None, None]
        case TextPairs(prompts, completions):
            return [None, prompts, None, completions, None]
        case Tokenized(ids, labels, trained):
            trained = trained if labels is None else labels >= 0
            if core or trained is None:
                return [None, _as_words(ids), None, None, None]
            # Where every token is trained, none is an answer, as in a row without a mask.
            is_masked = ids.with_values(~trained).count_nonzero() > 0
            is_answer = trained & np.repeat(is_masked, ids.lengths)
            answers = Ragged.from_lengths(ids.values[is_answer], ids.with_values(is_answer).count_nonzero())
            return [None, _as_words(ids), None, _as_words(answers), None]
        case Chats(conversations):
            in_context, is_answer = is_context(conversations), conversations.has_role("assistant")
            is_last = np.arange(len(in_context)) + 1 == conversations.offsets[1:][conversations.owners]
            context = _lines(_joined(conversations, in_context, core), _tools_and_documents(conversations))
            chosen = (~in_context & ~is_answer, is_answer & ~is_last, is_answer & is_last)
            return [context, *(_joined(conversations, flags, core) for flags in chosen), None]
        case Labelled(answers, labels):
            return [*_parts(answers, core)[:VERDICT], pa.array(labels).cast(TEXT)]
        case Preferred(Chats(chosen), Chats(rejected)):
            own = rejected.after(shared_messages(chosen, rejected))
            return [*_parts(examples.chosen, core)[:VERDICT], _joined(own, np.ones(len(own.roles), bool), core)]
    # Reward data may have its prompt inside both answers.
    sides = [_lines(*_parts(side, core)[PROMPT:VERDICT]) for side in (examples.chosen, examples.rejected)]
    first, second = split_texts(Reading(pa.table(sides[:1], ["text"]), Notes()), *sides)
    return [None, first.prompts, None, first.completions, second.completions]


def _tools_and_documents(conversations: Conversations) -> pa.LargeStringArray | None:
    tools = _rewritten(conversations.tools, lambda tools: canonical_json(tools) if tools else "")
    documents = _rewritten(conversations.template_kwargs, partial(_variables, are_switches=False))
    return None if tools is None and documents is None else _lines(tools, documents)


def _as_words(ids: Ragged) -> pa.LargeStringArray:
    words = pa.LargeListArray.from_arrays(ids.offsets, pa.array(ids.values).cast(TEXT))
    return pc.binary_join(words, pa.scalar(" id", TEXT))


def _joined(conversations: Conversations, chosen: np.ndarray, core: bool) -> pa.LargeStringArray:
    """Return for each row the reasoning, the text and the calls of its chosen messages."""
    columns = (conversations.reasoning, conversations.contents, conversations.extras)
    reasoning, contents, extras = (None if column is None else column.filter(chosen) for column in columns)
    messages = _lines(reasoning, contents, _rewritten(extras, partial(_other_keys, core=core)))
    offsets = offsets_of(conversations.count_per_row(chosen))
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, messages), _NEWLINE)


def _lines(*columns: Any) -> pa.LargeStringArray:
    """Join those of each row's texts that are not empty."""
    first, *others = (column.fill_null("") for column in columns if column is not None)
    for other in others:
        if not pc.sum(pc.binary_length(other)).as_py():
            continue
        are_both_filled = pc.and_(pc.not_equal(first, ""), pc.not_equal(other, ""))
        first = pc.binary_join_element_wise(first, other, pc.if_else(are_both_filled, _NEWLINE, pa.scalar("", TEXT)))
    return first


def _rewritten(column: pa.LargeStringArray | None, write: Callable[[Any], str]) -> pa.LargeStringArray | None:
    """Write each value of a column of JSON as text. A value that repeats is parsed once."""
    if column is None:
        return None
    distinct = column.dictionary_encode()
    return pa.array(map(write, exact_json.loads_all(distinct.dictionary)), TEXT).take(distinct.indices)


def _variables(variables: dict[str, Any], *, are_switches: bool) -> str:
    filled = {name: value for name, value in variables.items() if not is_empty(value)}
    chosen = {name: value for name, value in filled.items() if _is_switch(value) == are_switches}
    return canonical_json(chosen) if chosen else ""


def _is_switch(value: Any) -> bool:
    """A flag, a number or one short word is a switch. Anything else is text that the model may be shown."""
    if isinstance(value, str):
        return value.isascii() and value.isidentifier()
    return not isinstance(value, dict | list)


def _other_keys(message: dict[str, Any], *, core: bool) -> str:
    lines: list[str] = []
    for key, value in sorted(message.items()):
        if is_empty(value) or is_bookkeeping(key) or (core and key not in _CORE_KEYS):
            continue
        if key == "tool_calls" and isinstance(value, list):
            lines += map(_call, value)
        else:
            lines.append(canonical_json({key: value}))
    return "\n".join(lines)


def _call(call: Any) -> str:
    """Return a call's name and arguments, however those are quoted. Its id is new in every log, and is left out."""
    function = call.get("function", call) if isinstance(call, dict) else call
    if not (isinstance(function, dict) and "arguments" in function):
        return canonical_json(function)
    arguments = function["arguments"]
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = exact_json.loads(arguments)
    return canonical_json([function.get("name"), arguments])


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def canonical_json(value: Any, default: Callable[[Any], str] | None = None) -> str:
    """Write JSON in one way, whatever the order of its keys was. `default` writes the objects that JSON lacks."""
    value = _unwidened(value)
    try:
        return orjson.dumps(value, default, orjson.OPT_SORT_KEYS).decode()
    except orjson.JSONEncodeError:  # An integer beyond 64 bits, or half a character, which stays an escape.
        return json.dumps(value, sort_keys=True, default=default)


def _unwidened(value: Any) -> Any:
    """Undo what other rows do to a value in Arrow: they add their keys as nulls, and turn 1 into 1.0."""
    if isinstance(value, dict):
        return {key: _unwidened(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_unwidened, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
