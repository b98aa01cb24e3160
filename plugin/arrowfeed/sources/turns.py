"""One message with more than a role and a text, checked and repaired in Python."""

from dataclasses import dataclass, field
from typing import Any

from arrowfeed.sources import repairs
from arrowfeed.sources.cells import FILL_IT_IN, BadValue, checked_json, checked_text, decoded
from arrowfeed.sources.exact_json import kind_of

CALL_SPEAKERS = ("function_call", "tool_call")
ROLE_OF_SPEAKER = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "bard", "bing", "model", *CALL_SPEAKERS), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response", "tool_response"), "tool"),
}
_TOOL_ROLES = ("tool", "ipython", "function")
_MEDIA = ("image", "audio", "video", "file")
_MAIN_KEYS = ("role", "content", "from", "value")


@dataclass
class Turn:
    """One entry of each of the columns of `Conversations`."""

    role: str
    content: str | None = None
    reasoning: str | None = None
    extras: bytes | None = None
    trained: bool = True
    repairs: set[str] = field(default_factory=set)


def read_turn(message: Any) -> Turn:
    """Raises BadValue for a message that cannot be used."""
    if not isinstance(message, dict):
        raise BadValue(f"a message is {kind_of(message)}", 'write it as {"role": ..., "content": ...}')
    keys = {key.lower() if key.lower() in _MAIN_KEYS else key: value for key, value in message.items()}
    made = {repairs.RENAMED} if keys.keys() != message.keys() else set()
    has_content = "content" in keys or "value" in keys
    rest = {key: value for key, value in keys.items() if value is not None}
    if any(key not in rest and key != "content" for key in keys):
        made.add(repairs.NULL_PADDING)
    if "role" not in rest and "from" in rest:
        _convert_sharegpt(rest)
        made.add(repairs.SHAREGPT)
    if "role" not in rest:
        raise BadValue(f"a message has no role, only the keys {list(rest)}", 'give it a "role" or "from" key')

    role = checked_text(rest.pop("role"), "a role")
    turn = Turn(usual_role(role), repairs=made)
    if turn.role != role:
        made.add(repairs.ROLE_NAME)
    _take_weight(turn, rest)
    if rest.get("tool_calls"):
        rest["tool_calls"] = _read_calls(rest["tool_calls"], made)
    if isinstance(rest.get("reasoning_content"), str):
        turn.reasoning = checked_text(rest.pop("reasoning_content"), "a message's reasoning_content")
    _take_content(turn, rest, has_content)
    turn.extras = checked_json(rest, "a message") if rest else None
    return turn


def usual_role(role: str) -> str:
    """Other names, such as "model" or "observation", stay, since some templates ask for them."""
    name = role.strip().lower()
    return ROLE_OF_SPEAKER[name] if name in ("system", "user", "assistant", "tool", "human", "gpt") else role


def _convert_sharegpt(message: dict[str, Any]) -> None:
    speaker = checked_text(message.pop("from"), 'a message\'s "from"')
    message["role"] = ROLE_OF_SPEAKER.get(speaker.lower(), speaker)
    if speaker.lower() in CALL_SPEAKERS:
        calls = message.pop("value", None)
        calls = decoded(calls, f"a {speaker} turn") if isinstance(calls, str) else calls
        calls = calls if isinstance(calls, list) else [calls]
        if not calls or not all(isinstance(call, dict) and ("name" in call or "function" in call) for call in calls):
            raise BadValue(f"a {speaker} turn names no function", 'write it as {"name": ..., "arguments": {...}}')
        message["content"] = ""
        message["tool_calls"] = [
            call if "function" in call else {"type": "function", "function": call} for call in calls
        ]


def _take_weight(turn: Turn, rest: dict[str, Any]) -> None:
    weight = rest.pop("weight", 1)
    if weight not in (0, 1):
        raise BadValue(f"a message's weight is {weight!r:.40}", "use 0 to leave it out of the loss, or 1")
    if weight == 0 and turn.role == "assistant":
        turn.trained = False
        turn.repairs.add(repairs.WEIGHT)


def _read_calls(calls: Any, made: set[str]) -> list[dict[str, Any]]:
    if isinstance(calls, str):
        calls = decoded(calls, "tool_calls")
        made.add(repairs.JSON_STRING)
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadValue("tool_calls is not a list of objects", "write each call as an object in a list")
    for call in calls:
        function = call.get("function", call)
        if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
            function["arguments"] = decoded(arguments, 'a tool call\'s "arguments"') if arguments.strip() else {}
            made.add(repairs.STRING_ARGUMENTS)
    return calls


def _take_content(turn: Turn, rest: dict[str, Any], has_content: bool) -> None:
    """Content that is not text, such as a tool's JSON result, stays in `rest` for the template."""
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    if content is None:
        if not rest.get("tool_calls"):
            raise BadValue(f"a message of role {turn.role!r:.40} has null content and no tool call", FILL_IT_IN)
        if not has_content:
            turn.content = ""
            turn.repairs.add(repairs.MISSING_CONTENT)
    elif _are_parts(content) and all(part["type"] == "text" for part in content) and (content or not _is_tool(turn)):
        turn.content = "".join(checked_text(part.get("text"), "a content part's text") for part in content)
        turn.repairs.add(repairs.TEXT_PARTS)
    elif _is_tool(turn) and not isinstance(content, str):
        rest["content"] = content
    elif _are_parts(content):
        if media := [part["type"] for part in content if any(word in part["type"] for word in _MEDIA)]:
            raise BadValue(f"a message has a content part of type {media[0]!r:.40}", "keep only text parts")
        rest["content"] = content
    else:
        turn.content = checked_text(content, "a message's content")


def _is_tool(turn: Turn) -> bool:
    return turn.role in _TOOL_ROLES


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("type"), str) for part in content
    )
