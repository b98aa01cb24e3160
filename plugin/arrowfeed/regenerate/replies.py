"""The answer in the body of a chat completion. A body of any other form fails its own row, and no other."""

import json
from typing import Any

from arrowfeed.chat.template import Message


class NoAnswer(Exception):
    """The server gave none to one request, and may well answer others."""


def message_in(body: bytes) -> tuple[Message, bool]:
    """Return the message, and whether the length limit cut it."""
    try:
        choice = json.loads(body)["choices"][0]
        ending = choice.get("finish_reason")
        if ending in ("abort", "error", "content_filter"):
            raise NoAnswer(f"the server broke off the answer ({ending})")
        message = _message_of(choice["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        raise NoAnswer(f"the reply is no chat completion: {body[:200].decode(errors='replace')!r}") from None
    return message, ending in ("length", "repetition")


def _message_of(given: dict[str, Any]) -> Message:
    message: Message = {"role": "assistant", "content": _text(given.get("content"))}
    if reasoning := _text(given.get("reasoning_content") or given.get("reasoning")):
        message["reasoning_content"] = reasoning
    if calls := given.get("tool_calls"):
        message["tool_calls"] = list(map(_call_of, calls))
    if not (message["content"] or reasoning or calls):
        raise NoAnswer("the answer is empty")
    return message


def _call_of(given: dict[str, Any]) -> Message:
    function = given["function"]
    if not _text(function.get("name")):
        raise NoAnswer("a tool call has no name")
    try:
        json.loads(_text(function["arguments"]) or "{}")
    except (TypeError, ValueError):
        raise NoAnswer("the arguments of a tool call are not JSON") from None
    return {"id": given.get("id"), "type": "function", "function": function}


def _text(value: Any) -> str:
    """Raise for what is no text, or has half of a character: the next request could not hold it."""
    if value is None:
        return ""
    value.encode()
    return value
