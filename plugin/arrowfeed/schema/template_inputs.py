"""The `tools` and `chat_template_kwargs` columns, as JSON text. Text that repeats is checked once."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core import exact_json
from arrowfeed.core.exact_json import kind_of
from arrowfeed.core.tables import distinct_values, is_padded, is_valid
from arrowfeed.schema import repairs
from arrowfeed.schema.dialects import DIALECTS, FOREIGN
from arrowfeed.schema.dialects.atif import is_agent
from arrowfeed.schema.dialects.dialect import Object, without_null_keys
from arrowfeed.schema.values import TEXT, BadValue, Reading, checked_json, decoded, is_missing

Read = Callable[[Any], tuple[bytes | None, bool]]
"""From a cell to its JSON, and whether that says it differently."""

_TOOL_READERS = [dialect.tools for dialect in DIALECTS if dialect.tools]
_DESCRIBED_TYPES = ("function", "custom", "namespace")
_SCHEMA_KEYS = {"parameters", "input_schema", "inputSchema", "properties", "description"}
# Those of Gemini and Bedrock, which have no type.
_BUILT_IN_KEYS = re.compile(
    r"(?i)google_?(search\w*|maps)|code_?execution|url_?context|computer_?use|file_?search|retrieval|systemTool"
)


def read_tools(reading: Reading, name: str) -> pa.LargeStringArray | None:
    """Bare schemas stay bare in rows that TRL can read, since many templates write whatever they are given."""
    tools = reading.once(_read_json, name, _tools, repairs.TOOL_SCHEMAS)
    if tools is None:
        return None
    is_foreign = reading.repaired([*FOREIGN, repairs.CONVERSATIONS]) | (name.lower() != "tools")
    tools, changed = reshaped_tools(tools, is_foreign, wrapped=True)
    reading.repair(repairs.TOOL_SCHEMAS, changed)
    return tools


def describes_tools(value: Any) -> bool:
    """Return whether a cell holds the schema of a tool, rather than names or other facts about functions."""
    if is_agent(_unquoted(value)[0]):  # Later rows may have tools where the first have none.
        return True
    functions = [tool.get("function", tool) for tool in exact_json.loads(_tools(value)[0] or b"[]")]
    return any(
        isinstance(each, dict) and "name" in each and each.keys() & {"description", "parameters"} for each in functions
    )


def reshaped_tools(tools: pa.LargeStringArray, rows: np.ndarray, *, wrapped: bool) -> tuple[pa.Array, np.ndarray]:
    """Move the masked rows' schemas into or out of {"type": "function", ...}. Also return which rows changed."""

    def reshaped(tool: Object) -> Object:
        if wrapped:
            return {"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool
        return tool["function"] if isinstance(tool.get("function"), dict) else tool

    def rewritten(text: str) -> bytes | None:
        given = exact_json.loads(text)
        return None if (new := list(map(reshaped, given))) == given else exact_json.dumps(new)

    distinct = pc.if_else(rows, tools, None).dictionary_encode()
    new = pa.array(map(rewritten, distinct.dictionary.to_pylist()), TEXT).take(distinct.indices)
    return pc.coalesce(new, tools), is_valid(new)


def read_template_kwargs(reading: Reading, name: str) -> pa.LargeStringArray | None:
    reading.repair(repairs.NULL_KWARGS, ~is_valid(reading.column(name)))
    return _read_json(reading, name, _template_kwargs, repairs.JSON_STRING)


def _read_json(reading: Reading, name: str, read: Read, label: str) -> pa.LargeStringArray | None:
    column = reading.column(name)
    reading.repair(repairs.NULL_PADDING, is_padded(column))
    values, indices = distinct_values(column)
    results = []
    for index, value in enumerate(values):
        try:
            results.append(read(value))
        except BadValue as bad:
            reading.reject(indices == index, name, bad.cause, bad.fix)
            results.append((None, False))
    texts = [text for text, _ in results]
    reading.repair(label, np.array([has_changed for _, has_changed in results], bool)[indices])
    return pa.array(texts, TEXT).take(indices) if any(texts) else None


def _tools(value: Any) -> tuple[bytes | None, bool]:
    given, is_literal = _unquoted(value)
    if is_agent(given):
        given = given.get("tool_definitions") or None
    if type(given) is list and given and all(type(tool) is dict and "function" in tool for tool in given):
        return checked_json(given, "a tool"), is_literal
    if not given:
        return None, is_literal
    entries = given.get("tools", [given]) if isinstance(given, dict) else given  # Bedrock's toolConfig holds the list.
    if isinstance(entries, list):
        entries = [_unquoted(entry)[0] for entry in entries]
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadValue("the tools are not a list of objects", "write a list with one JSON schema per tool")
    tools = [tool for entry in entries for tool in _canonical(entry)]
    return checked_json(tools, "a tool") if tools else None, is_literal or tools != given


def _canonical(entry: Object) -> list[Object]:
    if "function" in entry:
        return [entry]
    filled = without_null_keys(entry)
    if built_in := _built_in_tool(filled):
        cause = f"the tool {built_in!r:.40} is built into a vendor's models, and has no schema"
        raise BadValue(cause, "write it as a function with its parameters, or remove it if it is never called")
    return next((tools for read in _TOOL_READERS if (tools := read(filled)) is not None), [entry])


def _built_in_tool(entry: Object) -> str | None:
    """Return the name of a tool that only its vendor can describe, or None for any other."""
    kind = entry.get("type")
    if isinstance(kind, str) and kind not in _DESCRIBED_TYPES and not entry.keys() & _SCHEMA_KEYS:
        return kind
    return next((key for key in entry if _BUILT_IN_KEYS.fullmatch(key) and "name" not in entry), None)


def _template_kwargs(value: Any) -> tuple[bytes | None, bool]:
    kwargs, _ = _unquoted(value)
    if kwargs and not isinstance(kwargs, dict):
        raise BadValue(f"the value is {kind_of(kwargs)}", "write an object of template variables")
    return checked_json(kwargs, "a template variable") if kwargs else None, isinstance(value, str)


def _unquoted(value: Any) -> tuple[Any, bool]:
    """Return the value, and whether it was text that is not JSON."""
    if not isinstance(value, str):
        return None if is_missing(value) else value, False
    try:
        return exact_json.loads(value), False
    except ValueError:
        return decoded(value, "the value") if value.strip() else None, True
