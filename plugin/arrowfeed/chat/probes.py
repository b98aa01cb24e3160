"""Small made-up conversations that show how a template behaves. No user's text is ever part of one."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from arrowfeed.chat.template import Message, Transcript

Render = Callable[[list[Message], bool], Transcript]
"""Renders messages, with or without the generation prompt."""

CALL, REASONED = "assistant with a tool call", "assistant with reasoning"

_PARAMETERS = {"type": "object", "properties": {"q": {"type": "string", "description": "Query"}}, "required": ["q"]}
TOOL_LABEL = "5520917364"
_FUNCTION = {"name": "find", "description": f"Finds {TOOL_LABEL}", "parameters": _PARAMETERS}
TOOLS: list[dict[str, Any]] = [{"type": "function", "function": _FUNCTION}]
_CALL_ID = "call00001"
_LABEL = re.compile(r"73019\d+?84462")


class CallForm(NamedTuple):
    """How an answer with tool calls is written."""

    content: str | None
    """None, empty, or any other text to stand for one."""
    arguments_are_text: bool
    is_wrapped: bool
    """Whether each call has a `type` and a `function`."""


def label(index: int) -> str:
    """The text of a probe's message. Trimming, escaping and changes of case leave it as it is."""
    return f"73019{index}84462"


def labels_in(text: str) -> set[str]:
    return set(_LABEL.findall(text))


def say(role: str, number: int) -> Message:
    return {"role": role, "content": label(number)}


def call_of(form: CallForm, name: str, arguments: Any, call_id: str | None) -> dict[str, Any]:
    arguments = arguments or {"q": label(4)}
    function = {"name": name, "arguments": json.dumps(arguments) if form.arguments_are_text else arguments}
    call = {"type": "function", "function": function} if form.is_wrapped else function
    return {"id": call_id} | call if call_id else call


def exchange(form: CallForm, result: Any, arguments: Any = None, name: str = label(3)) -> list[Message]:
    """Return a question, a call, its result and an answer."""
    return [
        say("user", 1),
        {"role": "assistant", "content": form.content, "tool_calls": [call_of(form, name, arguments, _CALL_ID)]},
        {"role": "tool", "content": result, "tool_call_id": _CALL_ID, "name": name},
        say("assistant", 2),
    ]


def conversation(kinds: str, form: CallForm) -> list[Message]:
    """Return a question for each `q`, an answer for each `a`, and a call with its result for each `c`.

    A capital has reasoning. Each message has the label of its index.
    """
    messages: list[Message] = []
    for kind in kinds:
        index = len(messages)
        reasoning = {"reasoning_content": label(1000 + index)} if kind.isupper() else {}
        if kind in "cC":
            _, call, result, _ = exchange(form, label(index + 1), {"q": label(index)}, "find")
            messages += [call | reasoning, result]
        else:
            messages.append(say("user" if kind == "q" else "assistant", index) | reasoning)
    return messages


def probe(run: Render, kinds: Sequence[str], *, prompt: bool = False) -> Transcript | None:
    """Return the transcript of messages of these roles or kinds, or None if the template refuses them."""
    # Some templates take a call's arguments only as an object, and others only as JSON text.
    for are_text in (False, True)[: 1 + (CALL in kinds)]:
        messages = []
        for index, kind in enumerate(kinds):
            _, call, result, _ = exchange(CallForm("", are_text, True), label(index), {"q": "x"}, "find")
            special = {CALL: call, "tool": result, REASONED: say("assistant", index) | {"reasoning_content": "so"}}
            messages.append(special.get(kind) or say(kind, index))
        with suppress(Exception):
            return run(messages, prompt)
    return None
