"""OpenAI's three formats: chat completions, the function calls that came before tools, and Responses."""

from typing import Any

from arrowfeed.core.names import ITEM_TYPES
from arrowfeed.schema import repairs
from arrowfeed.schema.dialects.dialect import (
    FRAGMENT,
    PREAMBLE,
    REPLY,
    Dialect,
    Object,
    Piece,
    call,
    object_at,
    reasoning,
    result,
    text,
    texts_of,
    tool,
    without_null_keys,
)
from arrowfeed.schema.fields import Untaken
from arrowfeed.schema.values import BadValue, checked_text, decoded


def _refusal_as_content(message: Untaken) -> list[Object] | None:
    if not message.get("refusal") or message.get("content"):
        return None
    rest = message.take_rest()
    return [rest | {"content": rest.pop("refusal")}]


def _text(part: Untaken) -> Piece:
    """LLaMA-Factory keeps the text under `value`, and OpenTelemetry and Oumi under `content`."""
    return text(part.take("text", "value", "content"))


def custom_call(custom: Untaken, call_id: Any) -> Piece:
    """A custom tool takes free text. Templates know only functions, so the text is the one argument `input`."""
    custom["arguments"] = {"input": checked_text(custom.pop("input", ""), "a custom tool call's input")}
    return call(custom, call_id)


def _custom_tool(custom: Object) -> Object:
    parameter = {"type": "string"}
    form = object_at(custom, "format") if custom.get("format") else {}
    grammar = object_at(form, "grammar") if form.get("grammar") else form
    if grammar.get("definition"):
        parameter["description"] = f"Text in this {grammar.get('syntax')} grammar:\n{grammar['definition']}"
    return tool(custom, {"type": "object", "properties": {"input": parameter}, "required": ["input"]})


CHAT = Dialect(
    label=repairs.TEXT_PARTS,
    message=_refusal_as_content,
    typed_parts={"text": _text, "refusal": lambda part: text(part.take("refusal"))},
    keyed_parts={"text": _text},
)


def _function_call_as_tool_call(message: Untaken) -> list[Object] | None:
    if not message.get("function_call") or message.get("tool_calls"):
        return None
    rest = message.take_rest()
    function = decoded(rest.pop("function_call"), "function_call")
    if not isinstance(function, dict):
        raise BadValue("function_call is not an object", 'write it as {"name": ..., "arguments": ...}')
    calls = [call(message.inner("function_call", function)).value] if function else []
    return [rest | {"content": rest.get("content", ""), "tool_calls": calls}]


LEGACY = Dialect(label="legacy function calls", message=_function_call_as_tool_call)


def _item_as_message(item: Untaken) -> list[Object] | None:
    if item.get("type") == "message":
        item.take("type")
        marks = {REPLY: item.take("id"), PREAMBLE: item.take("phase") == "commentary"}
        return [_take_unfinished(item) | item.take_rest() | marks]
    if "role" in item or item.get("type") not in ITEM_TYPES:
        return None
    ending = {} if item["type"].endswith("_output") else _take_unfinished(item)
    return [ending | {"role": "assistant", "content": [item.take_rest()], FRAGMENT: True}]


def _take_unfinished(item: Untaken) -> Object:
    """Only a status other than "completed" says something about the message."""
    status = item.take("status")
    return {} if status in (None, "completed") else {"status": status}


def _reasoning(part: Untaken) -> Piece:
    """An item has its whole reasoning as `content`. Its `summary` is another model's account of that."""
    key = next(filter(part.get, ("content", "text", "value", "reasoning")), None)
    has_summary = bool(part.take("summary"))
    if key is None:
        return Piece("summary" if has_summary else "encrypted" if part.get("encrypted_content") else "nothing")
    given = part.take(key)
    return reasoning("\n\n".join(texts_of(part, key, given)) if isinstance(given, list) else given)


def _qualified(item: Untaken) -> Untaken:
    """Put a call's namespace in its name, as `_tools` does for its schema."""
    if item.get("namespace") and "name" in item:
        item["name"] = f"{item.take('namespace')}.{item['name']}"
    return item


def _output(item: Untaken) -> Piece:
    output = item.take("output")
    return result("" if output == [] else output, item.take("call_id"))


def _tools(entry: Object) -> list[Object] | None:
    match entry.get("type"):
        case "function" if "name" in entry and "function" not in entry:
            return [{"type": "function", "function": {key: value for key, value in entry.items() if key != "type"}}]
        case "custom" if "input_schema" not in entry and "parameters" not in entry:
            return [_custom_tool(object_at(entry, "custom") if "custom" in entry else entry)]
        case "namespace" if isinstance(entry.get("tools"), list):
            return [_in_namespace(entry, each) for each in entry["tools"]]
    return None


def _in_namespace(namespace: Object, entry: Any) -> Object:
    if not isinstance(entry, dict) or entry.get("type") not in ("function", "custom") or not entry.get("name"):
        raise BadValue("a namespace holds something other than a named tool", "write it as the format defines it")
    function = (_tools(without_null_keys(entry)) or [entry])[0]["function"]
    description = "\n\n".join(str(each["description"]) for each in (namespace, function) if each.get("description"))
    named = {"name": f"{namespace.get('name')}.{entry['name']}", "description": description}
    return {"type": "function", "function": function | named}


RESPONSES = Dialect(
    label="typed items and parts",
    message=_item_as_message,
    typed_parts={
        "input_text": _text,
        "output_text": _text,
        "reasoning": _reasoning,
        "reasoning_text": _reasoning,
        "summary_text": lambda part: Piece("summary", part.take("text")),
        "function_call": lambda item: call(_qualified(item), item.take("call_id")),
        "custom_tool_call": lambda item: custom_call(_qualified(item), item.take("call_id")),
        "function_call_output": _output,
        "custom_tool_call_output": _output,
    },
    tools=_tools,
)
