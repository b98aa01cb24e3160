"""The messages of gpt-oss, in which one reply is a message for each channel, and a call is one with a recipient."""

from typing import Any

from arrowfeed.schema.dialects.dialect import FRAGMENT, PREAMBLE, Dialect, Object, Piece, call, text, texts_of
from arrowfeed.schema.fields import Untaken
from arrowfeed.schema.values import BadValue, checked_text

_CHANNELS = ("analysis", "commentary", "final")
_NAMESPACE = "functions."


def _message(message: Untaken) -> list[Object] | None:
    if _is_only(message.get("content"), "system_content"):
        _check_settings(message.inner("content", message.take("content")[0]))
        message.take("role")
        return []
    if message.get("channel") not in _CHANNELS or message.get("role") not in ("assistant", "tool"):
        return None
    channel, recipient = message.take("channel"), message.take("recipient")
    if message["role"] == "tool":
        if isinstance(name := message.get("name"), str):
            message["name"] = name.removeprefix(_NAMESPACE)
        return [message.take_rest()]
    if recipient not in (None, "", "all", "user"):
        calls = [_call(message, checked_text(recipient, "a message's recipient"))]
        return [message.take_rest() | {"content": "", "tool_calls": calls, FRAGMENT: True}]
    if channel == "analysis":
        thought = _take_text(message)
        return [message.take_rest() | {"content": "", "reasoning_content": thought, FRAGMENT: True}]
    return [message.take_rest() | {PREAMBLE: channel == "commentary"}]


def _is_only(content: Any, kind: str) -> bool:
    return type(content) is list and len(content) == 1 and type(content[0]) is dict and content[0].get("type") == kind


def _check_settings(settings: Untaken) -> None:
    """The template writes this message itself, from its variables."""
    settings.take("type")
    if (effort := str(settings.pop("reasoning_effort", "medium")).lower()) != "medium":
        fix = "remove that message, and give reasoning_effort in the column chat_template_kwargs"
        raise BadValue(f"a system_content part sets the reasoning effort to {effort!r:.40}", fix)


def _call(message: Untaken, recipient: str) -> Object:
    if not recipient.startswith(_NAMESPACE):
        cause = f"a message's channel calls the built-in tool {recipient!r:.40}, which is no function"
        raise BadValue(cause, "write it as a call of a function that is among the tools")
    message.take("content_type")
    return call(Untaken(name=recipient.removeprefix(_NAMESPACE), arguments=_take_text(message))).value


def _take_text(message: Untaken) -> str:
    content = message.pop("content", "")
    return "".join(texts_of(message, "content", content if isinstance(content, list) else [content]))


def _instructions(part: Untaken) -> Piece:
    if part.get("tools"):
        raise BadValue("a developer_content part holds tools", "move their schemas to the column tools")
    return text(part.pop("instructions", ""))


HARMONY = Dialect(label="Harmony channels", message=_message, typed_parts={"developer_content": _instructions})
