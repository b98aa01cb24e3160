"""Gemini's `contents`, whose messages have `parts`. The API writes keys in camel case, the SDK in snake case."""

from functools import partial
from typing import Any

from arrowfeed.schema.dialects.dialect import Dialect, Object, Parts, Piece, call, reasoning, result, text, tool
from arrowfeed.schema.fields import Untaken
from arrowfeed.schema.values import BadValue

_SCHEMA_KEYS = ("parameters", "parametersJsonSchema", "parameters_json_schema")
_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def _parts_as_content(message: Untaken) -> list[Object] | None:
    if "parts" not in message or "content" in message:
        return None
    parts = message.take("parts")
    content = Parts(parts if isinstance(parts, list) else [parts])
    return [{"role": "user"} | message.take_rest() | {"content": content}]  # The API's default role.


def _thought(part: Untaken) -> Piece:
    read = reasoning if part.take("thought") else text
    return read(part.pop("text", ""))


def _call(key: str, part: Untaken) -> Piece:
    function = part.open(key)
    return call(function, function.take("id"))


def _response(key: str, part: Untaken) -> Piece:
    function = part.open(key)
    if function.get("parts"):
        raise BadValue("a function's response has media in its parts", "keep only its response")
    return result(function.take("response"), function.take("id"), name=function.take("name"))


def _tools(entry: Object) -> list[Object] | None:
    functions = entry.get("functionDeclarations", entry.get("function_declarations"))
    if functions is None:
        return None
    if not isinstance(functions, list) or not all(isinstance(function, dict) for function in functions):
        raise BadValue("the function declarations are not a list of objects", "write one object for each function")
    return [tool(each, _json_schema(next(filter(None, map(each.get, _SCHEMA_KEYS)), None))) for each in functions]


def _json_schema(schema: Any) -> Any:
    """Gemini names the types in capitals."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: item.lower() if key == "type" and item in _TYPES else _json_schema(item) for key, item in schema.items()
    }


GEMINI = Dialect(
    label="Gemini parts",
    message=_parts_as_content,
    keyed_parts={
        **{key: partial(_call, key) for key in ("functionCall", "function_call")},
        **{key: partial(_response, key) for key in ("functionResponse", "function_response")},
        "thought": _thought,
    },
    tools=_tools,
)
