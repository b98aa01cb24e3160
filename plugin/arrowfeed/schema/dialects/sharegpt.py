"""ShareGPT, and the formats that LLaMA-Factory and ms-swift have made of it."""

import re
from typing import Any

from arrowfeed.core.names import EXCHANGE_KEYS
from arrowfeed.schema import repairs
from arrowfeed.schema.dialects.dialect import FRAGMENT, Dialect, Object, Piece, call
from arrowfeed.schema.examples import is_call_role, role_of_speaker, usual_role
from arrowfeed.schema.values import BadValue, checked_text, decoded

_THOUGHT = re.compile(r"\s*<think>\n?(.*?)\n?</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def _speaker_as_role(message: Object) -> list[Object] | None:
    if "role" in message or "from" not in message:
        return None
    rest = {"content" if key == "value" and "content" not in message else key: value for key, value in message.items()}
    speaker = checked_text(rest.pop("from"), 'a message\'s "from"')
    return [calling_turn(rest, speaker) if is_call_role(speaker) else rest | {"role": role_of_speaker(speaker)}]


def calling_turn(message: Object, role: str) -> Object:
    """The assistant's message for one whose content is a call or a list of calls, perhaps after a thought."""
    turn = message | {"role": "assistant", "content": "", FRAGMENT: True}
    given = message.get("content")
    if message.get("tool_calls"):
        return turn | {"content": given or ""}
    if isinstance(given, str):
        if thought := _THOUGHT.match(given):
            turn["reasoning_content"], given = thought[1], given[thought.end() :]
        if not given.lstrip().startswith(("{", "[")) and (tagged := _TAGGED_CALL.findall(given)):
            turn["content"], given = _TAGGED_CALL.sub("", given).strip(), f"[{','.join(tagged)}]"
        given = decoded(given, f"a {role.strip()} turn")
    calls = given if isinstance(given, list) and given else [given]
    return turn | {"tool_calls": [_call(each, f"a {role.strip()} turn").value for each in calls]}


def _call(given: Any, what: str) -> Piece:
    given = decoded(given, what) if isinstance(given, str) else given
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise BadValue(f"{what} names no function", 'write it as {"name": ..., "arguments": {...}}')
    return call(function, given.get("id"))


SHAREGPT = Dialect(label=repairs.SHAREGPT, message=_speaker_as_role)
LLAMA_FACTORY = Dialect(
    label=repairs.CALL_IN_CONTENT,
    typed_parts={"tool_call": lambda part: _call(part.get("value", part), "a tool_call part")},
)


def _swift_message(message: Object) -> list[Object] | None:
    if isinstance(role := message.get("role"), str):
        return [calling_turn(message, role)] if is_call_role(role) else None
    if message.keys() not in EXCHANGE_KEYS:
        return None
    return [{"role": usual_role(key), "content": message[key]} for key in sorted(message, key="assistant".__eq__)]


SWIFT = Dialect(label=repairs.SWIFT, message=_swift_message)
