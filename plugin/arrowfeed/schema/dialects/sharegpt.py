"""ShareGPT, and the formats that LLaMA-Factory and ms-swift have made of it."""

import re
from typing import Any

from arrowfeed.core.names import EXCHANGE_KEYS
from arrowfeed.schema.dialects.dialect import FRAGMENT, Dialect, Object, Piece, listed_call
from arrowfeed.schema.examples import is_call_role, role_of_speaker, usual_role
from arrowfeed.schema.fields import Untaken
from arrowfeed.schema.think_blocks import CLOSING, OPENING, parted
from arrowfeed.schema.values import checked_text, decoded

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
    """Return the assistant's message for one whose content is one or more calls, perhaps after a thought."""
    key, what = "content" if "content" in message else "value", f"a {role.strip()} turn"
    given = message.take(key)
    turn = message.take_rest() | {"role": "assistant", "content": "", FRAGMENT: True}
    if turn.get("tool_calls"):
        return turn | {"content": given or ""}
    if isinstance(given, str):
        if given.lstrip().startswith(OPENING) and CLOSING in given:
            turn["reasoning_content"], given = parted(given)
        if not given.lstrip().startswith(("{", "[")) and (tagged := _TAGGED_CALL.findall(given)):
            turn["content"], given = _TAGGED_CALL.sub("", given).strip(), f"[{','.join(tagged)}]"
        given = decoded(given, what)
    calls = given if isinstance(given, list) and given else [given]
    return turn | {"tool_calls": [_call_under(message, key, each, what).value for each in calls]}


def _call_under(holder: Untaken, key: str, given: Any, what: str) -> Piece:
    given = decoded(given, what)
    return listed_call(holder.inner(key, given) if isinstance(given, dict) else Untaken(), what)


def _call_part(part: Untaken) -> Piece:
    what = "a tool_call part"
    return _call_under(part, "value", part.take("value"), what) if "value" in part else listed_call(part, what)


SHAREGPT = Dialect(label="ShareGPT turns", message=_speaker_as_role)
LLAMA_FACTORY = Dialect(label="LLaMA-Factory parts", typed_parts={"tool_call": _call_part})


def _swift_message(message: Untaken) -> list[Object] | None:
    if isinstance(role := message.get("role"), str):
        return [_calling_turn(message, role)] if is_call_role(role) else None
    if message.keys() not in EXCHANGE_KEYS:
        return None
    return [{"role": usual_role(key), "content": message.take(key)} for key in sorted(message, key="assistant".__eq__)]


SWIFT = Dialect(label="ms-swift turns", message=_swift_message)
