"""What a dialect's reader gives: messages in OpenAI's chat layout, the pieces of a content, and tool schemas."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from arrowfeed.schema.fields import Untaken
from arrowfeed.schema.values import BadValue, checked_text, decoded

Object = dict[str, Any]

FRAGMENT = "\0fragment"
"""The key of a message that holds only calls or only reasoning, and is one turn with the answer beside it."""
PREAMBLE = "\0preamble"
"""The key of a message that the format marks as a remark on the way to the answer."""
REPLY = "\0reply"
"""The key for the id of the reply, which all its pieces have."""
CONTENT_KEYS = ("content", "value", "parts")
ENDING_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason", "status")
"""Where the formats say why an answer ended."""

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = ("name", "type", "id", "call_id", "tool_call_id", "toolUseId", "index", "status", "cache_control", "extra")


class Parts(list[Any]):
    """A content that its dialect says is parts, although they may look like a tool's own records."""


class Piece(NamedTuple):
    """What one content part holds. The value of a call is its canonical form, and that of a result a tool message."""

    kind: Literal["text", "reasoning", "call", "result", "image", "encrypted", "summary", "nothing"]
    value: Any = None
    weight: float = 1.0


ReadPart = Callable[[Untaken], Piece]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """`message` and `tools` give None for a value that is not in this dialect.

    The readers of messages and parts take the keys that they use out of their `Untaken`. The rest is left out.
    """

    label: str
    """Under which the report counts the rows."""
    message: Callable[[Untaken], list[Object] | None] | None = None
    typed_parts: Mapping[str, ReadPart] = field(default_factory=dict)
    """By the part's `type`."""
    keyed_parts: Mapping[str, ReadPart] = field(default_factory=dict)
    """For a part without a `type`, by the key that holds its value."""
    tools: Callable[[Object], list[Object] | None] | None = None


def text(value: Any) -> Piece:
    return Piece("text", checked_text(value, "a content part's text"))


def reasoning(value: Any) -> Piece:
    return Piece("reasoning", checked_text(value, "a content part's reasoning"))


def texts_of(holder: Untaken, key: str, parts: list[Any]) -> list[str]:
    """Return the text of each of the parts that were taken from under this key."""
    texts = []
    for part in parts:
        if isinstance(part, dict):
            fields = holder.inner(key, part)
            fields.take("type")
            part = fields.take("text", "value", "content")
        texts.append(text(part).value)
    return texts


def call(function: Untaken, call_id: Any = None) -> Piece:
    name = checked_text(function.take("name"), "a tool call's name")
    taken = {"name": name, "arguments": decoded_arguments(function.take(arguments_key(function)))}
    return Piece("call", without_null_keys({"id": call_id, "type": "function", "function": taken}))


def listed_call(given: Untaken, what: str) -> Piece:
    """Read a call whose name and arguments stand either beside its id or under "function"."""
    given.take("type")
    function = given.open("function") if isinstance(given.get("function"), dict) else given
    if "name" not in function:
        raise BadValue(f"{what} names no function", 'write it as {"name": ..., "arguments": {...}}')
    return call(function, given.take("id"))


def arguments_key(function: Object) -> str:
    """Any dialect may spell it as another does. A call without one must hold nothing that could be its arguments."""
    given = [key for key in _ARGUMENT_KEYS if function.get(key) is not None]
    if not given and (others := [key for key, value in function.items() if value and key not in _CALL_KEYS]):
        raise BadValue(f"a tool call has no arguments, but has the key {others[0]!r:.40}", 'put them under "arguments"')
    return next(filter(function.get, given), given[0] if given else "arguments")


def result(content: Any, call_id: Any = None, **others: Any) -> Piece:
    message = {"role": "tool", "content": "" if content is None else content, "tool_call_id": call_id, **others}
    return Piece("result", without_null_keys(message))


def tool(source: Object, parameters: Any) -> Object:
    """Return the canonical schema of the function that `source` names and describes."""
    function = {"name": source.get("name"), "description": source.get("description"), "parameters": parameters}
    return {"type": "function", "function": without_null_keys(function)}


def decoded_arguments(arguments: Any) -> Any:
    """Take the arguments out of as many layers of JSON text as there are."""
    while isinstance(arguments, str):
        arguments = decoded(arguments, 'a tool call\'s "arguments"') if arguments.strip() else None
    return {} if arguments is None else arguments


def objects_at(holder: Untaken, key: str) -> list[Untaken]:
    """Take the list of objects under this key, which a table may hold as JSON text."""
    given = decoded(holder.take(key) or [], key)
    if not isinstance(given, list):
        raise BadValue(f"{key!r} does not hold a list", "write it as the format defines it")
    return [holder.inner(key, each) for each in given]


def object_at(holder: Object, key: str) -> Object:
    if not isinstance(value := holder[key], dict):
        raise BadValue(f"{key!r} does not hold an object", "write it as the format defines it")
    return value


def without_null_keys(value: Object) -> Object:
    return {key: item for key, item in value.items() if item is not None}
