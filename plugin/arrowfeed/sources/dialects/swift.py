"""ms-swift's messages: a role of its own for each call, and exchanges written as one object."""

from arrowfeed.sources import repairs
from arrowfeed.sources.dialects.dialect import Dialect, Object
from arrowfeed.sources.dialects.sharegpt import calling_turn
from arrowfeed.sources.roles import is_call_role, usual_role

EXCHANGE_KEYS = ({"human", "assistant"}, {"user", "assistant"})


def _message(message: Object) -> list[Object] | None:
    if isinstance(role := message.get("role"), str):
        return [calling_turn(message, role)] if is_call_role(role) else None
    if message.keys() not in EXCHANGE_KEYS:
        return None
    return [{"role": usual_role(key), "content": message[key]} for key in sorted(message, key="assistant".__eq__)]


SWIFT = Dialect(label=repairs.SWIFT, message=_message)
