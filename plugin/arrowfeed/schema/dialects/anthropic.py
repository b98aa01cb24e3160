"""Anthropic's Messages format, in which calls and results are blocks of an assistant's or a user's content."""

from arrowfeed.schema.dialects.dialect import Dialect, Object, Piece, call, reasoning, result, texts_of, tool
from arrowfeed.schema.fields import Untaken


def _thinking(block: Untaken) -> Piece:
    key = "thinking" if "thinking" in block else "text"
    thinking = block.take(key)
    if isinstance(thinking, list):  # As Mistral writes the same block.
        thinking = "".join(texts_of(block, key, thinking))
    return reasoning(thinking)


def _tool_result(block: Untaken) -> Piece:
    content, has_failed = block.take("content"), block.take("is_error") or block.get("status") == "failed"
    return result("" if content == [] else content, block.take("tool_use_id"), is_error=has_failed or None)


def _tools(schema: Object) -> list[Object] | None:
    return [tool(schema, schema["input_schema"])] if "input_schema" in schema else None


ANTHROPIC = Dialect(
    label="Anthropic blocks",
    typed_parts={
        "thinking": _thinking,
        "redacted_thinking": lambda block: Piece("encrypted"),
        "tool_use": lambda block: call(block, block.take("id")),
        "tool_result": _tool_result,
    },
    tools=_tools,
)
