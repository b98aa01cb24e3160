"""Amazon Bedrock's Converse format, in which a block has no `type` and its one key says what it is."""

import json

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


def _tool_use(block: Object) -> Piece:
    use = object_at(block, "toolUse")
    return call(use, use.get("toolUseId"))


def _tool_result(block: Object) -> Piece:
    given = object_at(block, "toolResult")
    match content := given.get("content"):
        case [{"json": value}] if value is not None:
            content = value
        case list():
            content = Parts(content)
    return result(content, given.get("toolUseId"), is_error=given.get("status") == "error" or None)


def _reasoning(block: Object) -> Piece:
    content = object_at(block, "reasoningContent")
    if content.get("reasoningText") is None:
        return Piece("encrypted")
    return reasoning(object_at(content, "reasoningText").get("text"))


def _tools(entry: Object) -> list[Object] | None:
    if "toolSpec" not in entry:
        return [] if "cachePoint" in entry else None
    spec = object_at(entry, "toolSpec")
    return [tool(spec, object_at(spec, "inputSchema").get("json") if "inputSchema" in spec else None)]


BEDROCK = Dialect(
    label=repairs.BEDROCK,
    keyed_parts={
        "toolUse": _tool_use,
        "toolResult": _tool_result,
        "reasoningContent": _reasoning,
        "json": lambda block: text(json.dumps(block["json"], ensure_ascii=False)),
        "cachePoint": lambda block: Piece("nothing"),
    },
    tools=_tools,
)
