"""ms-swift's messages: a role of its own for each call, and exchanges written as one object."""

from arrowfeed.core.names import EXCHANGE_KEYS
from arrowfeed.schema import repairs
from arrowfeed.schema.dialects.dialect import Dialect, Object
from arrowfeed.schema.dialects.sharegpt import calling_turn
from arrowfeed.schema.roles import is_call_role, usual_role


def _message(message: Object) -> list[Object] | None:
    if isinstance(role := message.get("role"), str):
        return [calling_turn(message, role)] if is_call_role(role) else None
    if message.keys() not in EXCHANGE_KEYS:
        return None
    return [{"role": usual_role(key), "content": message[key]} for key in sorted(message, key="assistant".__eq__)]


SWIFT = Dialect(label=repairs.SWIFT, message=_message)
