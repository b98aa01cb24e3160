"""Amazon Bedrock's Converse format, in which a block has no `type` and its one key says what it is."""

import json

from arrowfeed.schema.dialects.dialect import (
    Dialect,
    Object,
    Parts,
    Piece,
    call,
    object_at,
    objects_at,
    reasoning,
    result,
    text,
    tool,
    without_null_keys,
)
from arrowfeed.schema.fields import Untaken
from arrowfeed.schema.values import BadValue


def _tool_use(block: Untaken) -> Piece:
    use = block.open("toolUse")
    return call(use, use.take("toolUseId"))


def _tool_result(block: Untaken) -> Piece:
    given = block.open("toolResult")
    match content := given.take("content"):
        case [{"json": value}] if value is not None and len(without_null_keys(content[0])) == 1:
            content = value
        case list():
            content = Parts(content)
    return result(content, given.take("toolUseId"), is_error=given.take("status") == "error" or None)


def _reasoning(block: Untaken) -> Piece:
    content = block.open("reasoningContent")
    if "reasoningText" not in content:
        return Piece("encrypted")
    return reasoning(content.open("reasoningText").take("text"))


def _guarded(block: Untaken) -> Piece:
    """The model sees this text like any other. The block only marks it for a guardrail."""
    content = block.open("guardContent")
    if "text" not in content:
        raise BadValue("a guardContent block holds no text", "write its image as an image block")
    return text(content.open("text").take("text"))


def _cited(block: Untaken) -> Piece:
    parts = objects_at(block.open("citationsContent"), "content")
    return text("".join(text(part.take("text")).value for part in parts))


def _tools(entry: Object) -> list[Object] | None:
    if "toolSpec" not in entry:
        return [] if "cachePoint" in entry else None
    spec = object_at(entry, "toolSpec")
    return [tool(spec, object_at(spec, "inputSchema").get("json") if "inputSchema" in spec else None)]


BEDROCK = Dialect(
    label="Bedrock blocks",
    keyed_parts={
        "toolUse": _tool_use,
        "toolResult": _tool_result,
        "reasoningContent": _reasoning,
        "guardContent": _guarded,
        "citationsContent": _cited,
        "json": lambda block: text(json.dumps(block.take("json"), ensure_ascii=False)),
        "cachePoint": lambda block: Piece("nothing"),
    },
    tools=_tools,
)
