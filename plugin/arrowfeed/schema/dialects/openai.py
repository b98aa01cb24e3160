"""OpenAI's three formats: chat completions, the function calls that came before tools, and Responses."""

from arrowfeed.core.names import ITEM_TYPES
from arrowfeed.schema import repairs
from arrowfeed.schema.dialects.dialect import FRAGMENT, Dialect, Object, Piece, call, reasoning, result, text, texts_of
from arrowfeed.schema.fields import Fields
from arrowfeed.schema.values import BadValue, decoded


def _refusal_as_content(message: Fields) -> list[Object] | None:
    if not message.get("refusal") or message.get("content"):
        return None
    rest = message.take_rest()
    return [rest | {"content": rest.pop("refusal")}]


def _text(part: Fields) -> Piece:
    """LLaMA-Factory keeps the text under `value`."""
    return text(part.take("text", "value"))


CHAT = Dialect(
    label=repairs.TEXT_PARTS,
    message=_refusal_as_content,
    typed_parts={"text": _text, "refusal": lambda part: text(part.take("refusal"))},
    keyed_parts={"text": _text},
)


def _function_call_as_tool_call(message: Fields) -> list[Object] | None:
    if not message.get("function_call") or message.get("tool_calls"):
        return None
    rest = message.take_rest()
    function = rest.pop("function_call")
    function = decoded(function, "function_call") if isinstance(function, str) else function
    if not isinstance(function, dict):
        raise BadValue("function_call is not an object", 'write it as {"name": ..., "arguments": ...}')
    calls = [call(message.inner("function_call", function)).value] if function else []
    return [rest | {"content": rest.get("content", ""), "tool_calls": calls}]


LEGACY = Dialect(label=repairs.LEGACY_CALL, message=_function_call_as_tool_call)


def _item_as_message(item: Fields) -> list[Object] | None:
    if item.get("type") == "message":
        item.take("type")
        return [{key: item.take(key) for key in list(item) if key not in ("id", "status", "phase")}]
    if "role" in item or item.get("type") not in ITEM_TYPES:
        return None
    return [{"role": "assistant", "content": [item.take_rest()], FRAGMENT: True}]


def _reasoning(part: Fields) -> Piece:
    """An item has its whole reasoning as `content`, or else a `summary`. A plain part has one text."""
    key = next(filter(part.get, ("content", "summary", "text", "value", "reasoning")), None)
    if key is None:
        return Piece("encrypted" if part.get("encrypted_content") else "nothing")
    given = part.take(key)
    return reasoning("\n\n".join(texts_of(part, key, given)) if isinstance(given, list) else given)


def _flat_tool(tool: Object) -> list[Object] | None:
    if tool.get("type") != "function" or "name" not in tool or "function" in tool:
        return None
    return [{"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}]


RESPONSES = Dialect(
    label=repairs.RESPONSES,
    message=_item_as_message,
    typed_parts={
        "input_text": _text,
        "output_text": _text,
        "reasoning": _reasoning,
        "reasoning_text": _reasoning,
        "function_call": lambda item: call(item, item.take("call_id")),
        "function_call_output": lambda item: result(item.take("output"), item.take("call_id")),
    },
    tools=_flat_tool,
)
