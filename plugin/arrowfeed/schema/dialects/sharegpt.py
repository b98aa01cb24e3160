"""ShareGPT, and the formats that LLaMA-Factory and ms-swift have made of it."""

import re
from typing import Any

from arrowfeed.core.names import EXCHANGE_KEYS
from arrowfeed.schema import repairs
from arrowfeed.schema.dialects.dialect import FRAGMENT, Dialect, Object, Piece, call
from arrowfeed.schema.examples import is_call_role, role_of_speaker, usual_role
from arrowfeed.schema.fields import Untaken
from arrowfeed.schema.values import BadValue, checked_text, decoded

_THOUGHT = re.compile(r"\s*<think>\n?(.*?)\n?</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def _speaker_as_role(message: Untaken) -> list[Object] | None:
    if "role" in message or "from" not in message:
        return None
    speaker = checked_text(message.take("from"), 'a message\'s "from"')
    if is_call_role(speaker):
        return [_calling_turn(message, speaker)]
    if "value" in message and "content" not in message:
        message["content"] = message.take("value")
    return [message.take_rest() | {"role": role_of_speaker(speaker)}]


def _calling_turn(message: Untaken, role: str) -> Object:
    """The assistant's message for one whose content is a call or a list of calls, perhaps after a thought."""
    key, what = "content" if "content" in message else "value", f"a {role.strip()} turn"
    given = message.take(key)
    turn = message.take_rest() | {"role": "assistant", "content": "", FRAGMENT: True}
    if turn.get("tool_calls"):
        return turn | {"content": given or ""}
    if isinstance(given, str):
        if thought := _THOUGHT.match(given):
            turn["reasoning_content"], given = thought[1], given[thought.end() :]
        if not given.lstrip().startswith(("{", "[")) and (tagged := _TAGGED_CALL.findall(given)):
            turn["content"], given = _TAGGED_CALL.sub("", given).strip(), f"[{','.join(tagged)}]"
        given = decoded(given, what)
    calls = given if isinstance(given, list) and given else [given]
    return turn | {"tool_calls": [_call_under(message, key, each, what).value for each in calls]}


def _call_under(holder: Untaken, key: str, given: Any, what: str) -> Piece:
    given = decoded(given, what) if isinstance(given, str) else given
    return _call(holder.inner(key, given) if isinstance(given, dict) else Untaken(), what)


def _call(given: Untaken, what: str) -> Piece:
    given.take("type")
    function = given.open("function") if isinstance(given.get("function"), dict) else given
    if "name" not in function:
        raise BadValue(f"{what} names no function", 'write it as {"name": ..., "arguments": {...}}')
    return call(function, given.take("id"))


def _call_part(part: Untaken) -> Piece:
    what = "a tool_call part"
    return _call_under(part, "value", part.take("value"), what) if "value" in part else _call(part, what)


SHAREGPT_DIALECT = Dialect(label=repairs.SHAREGPT, message=_speaker_as_role)
LLAMA_FACTORY_DIALECT = Dialect(
    label=repairs.CALL_IN_CONTENT,
    typed_parts={"tool_call": _call_part},
)


def _swift_message(message: Untaken) -> list[Object] | None:
    if isinstance(role := message.get("role"), str):
        return [_calling_turn(message, role)] if is_call_role(role) else None
    if message.keys() not in EXCHANGE_KEYS:
        return None
    return [{"role": usual_role(key), "content": message.take(key)} for key in sorted(message, key="assistant".__eq__)]


SWIFT_DIALECT = Dialect(label=repairs.SWIFT, message=_swift_message)
