"""Canonical conversations in the form that a template reads. No message is added or removed."""

import json
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.chat.habits import Habits, result_shape, text_parts
from arrowfeed.chat.markers import without_doubled
from arrowfeed.chat.probes import CallForm
from arrowfeed.chat.reasoning import with_blocks_fitted
from arrowfeed.chat.template import Message
from arrowfeed.core import exact_json
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import is_valid, with_values_at
from arrowfeed.schema import repairs
from arrowfeed.schema.examples import STAND_INS, TOOL_ROLES, USUAL_ROLES, Conversations
from arrowfeed.schema.template_inputs import reshaped_tools
from arrowfeed.schema.values import TEXT

TEXT_ARGUMENTS = "arguments written as JSON text"
TEXT_RESULT = "result written as JSON text"
CALL_IDS = "tool call ids supplied"
IN_PARTS = "content given as parts"
TEXT_AS_REASONING = "text beside a call joined to its reasoning"
NOT_IN_PARTS = "content given to a processor as text"
PROCESSOR_ROLE = "role that TRL refuses for a processor"


def fitted(
    conversations: Conversations, rows: np.ndarray, habits: Habits, notes: Notes, *, decodes_arguments: bool
) -> Conversations:
    """`rows` is the mask of those that this template renders. With `decodes_arguments`, objects are preferred."""
    conversations = _with_known_roles(conversations, rows[conversations.owners], habits, notes)
    if conversations.tools is not None and habits.wraps_tools is not None:
        tools, changed = reshaped_tools(conversations.tools, rows, wrapped=habits.wraps_tools)
        notes.mark("repaired", repairs.TOOL_SCHEMAS, np.flatnonzero(changed))
        conversations = replace(conversations, tools=tools)
    chosen = rows[conversations.owners]
    conversations = without_doubled(conversations, chosen, habits.markers, notes)
    conversations = with_blocks_fitted(conversations, chosen, habits.think_blocks, notes)
    if conversations.extras is not None:
        conversations = _ToolUse(conversations, habits, decodes_arguments).fitted(chosen, notes)
    return _with_parts_apart(conversations, chosen, habits)


def _with_parts_apart(conversations: Conversations, chosen: np.ndarray, habits: Habits) -> Conversations:
    """Images need parts. A template that has its own way to join text parts also gets them as they were given."""
    if (parts := conversations.parts) is None:
        return conversations
    extras = pa.nulls(len(parts), TEXT) if conversations.extras is None else conversations.extras
    places = np.flatnonzero(chosen & is_valid(parts))
    roles, columns = (
        conversations.roles.take(places),
        (exact_json.loads_all(each.take(places)) for each in (parts, extras)),
    )
    written = {
        place: exact_json.dumps((others or {}) | {"content": list(map(_as_part, own))})
        for place, role, own, others in zip(places.tolist(), roles.to_pylist(), *columns, strict=True)
        if dict in map(type, own) or habits.separates_parts(role if role in USUAL_ROLES else "user")
    }
    contents = with_values_at(conversations.contents, dict.fromkeys(written))
    return (
        replace(conversations, contents=contents, extras=with_values_at(extras, written)) if written else conversations
    )


def _as_part(given: Any) -> Message:
    return text_parts(given)[0] if isinstance(given, str) else {"type": "image"}


def _with_known_roles(conversations: Conversations, chosen: np.ndarray, habits: Habits, notes: Notes) -> Conversations:
    """Also counts the rows that `Habits.spelling` gives to the template in another form than TRL would."""

    def mark(label: str, messages: np.ndarray) -> None:
        notes.mark("repaired", label, conversations.owners[messages & chosen])

    for role in conversations.roles.unique().to_pylist():
        if role in STAND_INS and not habits.knows_role(role):
            mark(repairs.ROLE_NAME, renamed := conversations.has_role(role) & chosen)
            role = STAND_INS[role]
            conversations = replace(
                conversations, roles=pc.if_else(renamed, pa.scalar(role, TEXT), conversations.roles)
            )
        if habits.prefers_parts and role not in USUAL_ROLES:
            mark(PROCESSOR_ROLE, conversations.has_role(role))
        elif role in USUAL_ROLES and (role in habits.spelling.roles_in_parts) != habits.prefers_parts:
            mark(NOT_IN_PARTS if habits.prefers_parts else IN_PARTS, conversations.has_role(role))
    if conversations.reasoning is not None and habits.spelling.reasoning != "reasoning_content":
        mark(repairs.REASONING_KEY, is_valid(conversations.reasoning))
    return conversations


class _ToolUse:
    """The messages with calls or results, which are few enough and varied enough to be changed in Python."""

    def __init__(self, conversations: Conversations, habits: Habits, decodes_arguments: bool) -> None:
        self._conversations, self._habits, self._decodes_arguments = conversations, habits, decodes_arguments
        self._messages: dict[int, Message] = {}
        self._contents: dict[int, str | None] = {}
        self._reasoning: dict[int, str] = {}
        self._changes: dict[str, list[int]] = {}
        self._forms = cache(self._given_and_wanted)

    def fitted(self, chosen: np.ndarray, notes: Notes) -> Conversations:
        conversations, extras = self._conversations, self._conversations.extras
        assert extras is not None
        is_result = np.logical_or.reduce([conversations.has_role(role) for role in TOOL_ROLES])
        links = is_result.any() and (self._habits.needs_ids or self._habits.needs_short_ids)
        places = np.flatnonzero(chosen & (is_valid(extras) | (is_result & links)))
        sizes = pc.binary_length(conversations.contents).take(places).to_pylist()
        for place, given, size in zip(places.tolist(), exact_json.loads_all(extras.take(places)), sizes, strict=True):
            message = self._messages[place] = given or {}
            if message.get("tool_calls"):
                self._fit_calls(place, message["tool_calls"], None if size is None else "said" * bool(size))
                if size and conversations.reasoning is not None and self._habits.reasons_or_speaks:
                    self._join_to_reasoning(place, conversations.reasoning[place].as_py())
            elif (
                is_result[place]
                and "content" in message
                and not self._habits.writes_result(result_shape(message["content"]))
            ):
                self._contents[place] = json.dumps(message.pop("content"), ensure_ascii=False)
                self._note(TEXT_RESULT, place)
        owners = conversations.owners
        if links:
            for row in np.split(places, np.flatnonzero(np.diff(owners[places])) + 1):
                self._link(row.tolist(), is_result)
        for label, changed in self._changes.items():
            notes.mark("repaired", label, owners[changed])
        written = {
            place: exact_json.dumps(self._messages[place]) if self._messages[place] else None
            for changed in self._changes.values()
            for place in changed
        }
        return replace(
            conversations,
            contents=with_values_at(conversations.contents, self._contents),
            reasoning=with_values_at(conversations.reasoning, self._reasoning),
            extras=with_values_at(extras, written),
        )

    def _join_to_reasoning(self, place: int, reasoning: str | None) -> None:
        if reasoning:
            self._reasoning[place] = f"{reasoning}\n\n{self._conversations.contents[place].as_py()}"
            self._contents[place] = ""
            self._note(TEXT_AS_REASONING, place)

    def _note(self, label: str, place: int) -> None:
        self._changes.setdefault(label, []).append(place)

    def _given_and_wanted(self, content: str | None, is_text: bool, is_wrapped: bool) -> tuple[CallForm, CallForm]:
        wanted = self._habits.call_form(CallForm(content, is_text and not self._decodes_arguments, is_wrapped))
        return CallForm(content, is_text, is_wrapped), wanted

    def _fit_calls(self, place: int, calls: list[Message], content: str | None) -> None:
        for index, call in enumerate(calls):
            function = call.get("function", call)
            if not isinstance(function, dict) or "arguments" not in function:
                continue
            given, form = self._forms(content, isinstance(function["arguments"], str), function is not call)
            if form == given and "type" in call:
                continue
            if form.arguments_are_text != given.arguments_are_text:
                arguments = function["arguments"]
                is_text = form.arguments_are_text
                function["arguments"] = (
                    json.dumps(arguments, ensure_ascii=False) if is_text else exact_json.loads(arguments)
                )
                self._note(TEXT_ARGUMENTS if is_text else repairs.STRING_ARGUMENTS, place)
            if form.is_wrapped != given.is_wrapped or (
                form.is_wrapped and "type" not in call and self._habits.needs_type
            ):
                named = {key: function[key] for key in ("name", "arguments") if key in function}
                ids = {"id": call["id"]} if "id" in call else {}
                calls[index] = ids | ({"type": "function", "function": named} if form.is_wrapped else named)
                self._note(repairs.CALL_FORM, place)
            if form.content != content:
                self._contents[place] = form.content
                self._note(repairs.CALL_FORM, place)

    def _link(self, places: list[int], is_result: np.ndarray) -> None:
        """Gives each call of one row an id, and each result without one that of the first call still unanswered."""
        new_ids: dict[str, str] = {}
        waiting: list[Message] = []
        count = 0
        for place in places:
            message = self._messages[place]
            if calls := message.get("tool_calls"):
                waiting = list(calls)
                for call in calls:
                    count += 1
                    if not call.get("id") or (self._habits.needs_short_ids and not _is_short(call["id"])):
                        old_id = str(call.get("id"))
                        new_ids[old_id] = call["id"] = f"call{count:05}"
                        self._note(CALL_IDS, place)
            elif is_result[place]:
                given = message.get("tool_call_id")
                wanted = new_ids.get(str(given), given) if given else None
                fitting = [call for call in waiting if (call["id"] == wanted if wanted else _answers(message, call))]
                if fitting:
                    waiting.remove(fitting[0])
                if fitting and fitting[0]["id"] != given:
                    message["tool_call_id"] = fitting[0]["id"]
                    message.setdefault("name", _name(fitting[0]))
                    self._note(CALL_IDS, place)


def _is_short(call_id: Any) -> bool:
    return isinstance(call_id, str) and len(call_id) == 9 and call_id.isalnum()


def _name(call: Message) -> Any:
    return (call["function"] if isinstance(call.get("function"), dict) else call).get("name")


def _answers(result: Message, call: Message) -> bool:
    return result.get("name") in (None, _name(call))
