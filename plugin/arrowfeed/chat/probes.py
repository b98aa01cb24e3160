"""Small made-up conversations that show how a template behaves. No user's text is ever part of one."""

import re
from collections.abc import Callable, Sequence
from typing import Any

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


def label(index: int) -> str:
    """The text of a probe's message. Trimming, escaping and changes of case leave it as it is."""
    return f"73019{index}84462"


def labels_in(text: str) -> set[str]:
    return set(_LABEL.findall(text))


def probe(run: Render, kinds: Sequence[str], *, prompt: bool = False) -> Transcript | None:
    """The transcript of messages of these roles or kinds, or None if the template refuses them."""
    # Some templates take a call's arguments only as an object, and others only as JSON text.
    for arguments in ({"q": "x"}, '{"q": "x"}')[: 1 + (CALL in kinds)]:
        try:
            return run([_message(kind, label(index), arguments) for index, kind in enumerate(kinds)], prompt)
        except Exception:
            continue
    return None


def _message(kind: str, text: str, arguments: object) -> Message:
    if kind == CALL:
        call = {"id": _CALL_ID, "type": "function", "function": {"name": "find", "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if kind == REASONED:
        return {"role": "assistant", "content": text, "reasoning_content": "so"}
    if kind == "tool":
        return {"role": kind, "content": text, "name": "find", "tool_call_id": _CALL_ID}
    return {"role": kind, "content": text}
