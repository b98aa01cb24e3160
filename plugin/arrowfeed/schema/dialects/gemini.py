"""Gemini's `contents`, whose messages have `parts`. The API writes keys in camel case, the SDK in snake case."""

from functools import partial
from typing import Any

from arrowfeed.schema import repairs
from arrowfeed.schema.dialects.dialect import (
    Dialect,
    Object,
    Parts,
    Piece,
    call,
    object_at,
    reasoning,
    result,
    text,
    tool,
)
from arrowfeed.schema.values import BadValue

_SCHEMA_KEYS = ("parameters", "parametersJsonSchema", "parameters_json_schema")
_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def _parts_as_content(message: Object) -> list[Object] | None:
    if "parts" not in message or "content" in message:
        return None
    rest = {"role": "user"} | message  # The API's default.
    parts = rest.pop("parts")
    return [rest | {"content": Parts(parts if isinstance(parts, list) else [parts])}]


def _thought(part: Object) -> Piece:
    return reasoning(part.get("text", "")) if part["thought"] else text(part.get("text", ""))


def _call(key: str, part: Object) -> Piece:
    function = object_at(part, key)
    return call(function, function.get("id"))


def _response(key: str, part: Object) -> Piece:
    function = object_at(part, key)
    if function.get("parts"):
        raise BadValue("a function's response has media in its parts", "keep only its response")
    return result(function.get("response"), function.get("id"), name=function.get("name"))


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
    label=repairs.GEMINI,
    message=_parts_as_content,
    keyed_parts={
        **{key: partial(_call, key) for key in ("functionCall", "function_call")},
        **{key: partial(_response, key) for key in ("functionResponse", "function_response")},
        "thought": _thought,
    },
    tools=_tools,
)
