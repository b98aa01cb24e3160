"""Anthropic's Messages format, in which calls and results are blocks of an assistant's or a user's content."""

from arrowfeed.schema import repairs
from arrowfeed.schema.dialects.dialect import Dialect, Object, Piece, call, reasoning, result, text, tool


def _thinking(block: Object) -> Piece:
    thinking = block.get("thinking", block.get("text"))
    if isinstance(thinking, list):  # As Mistral writes the same block.
        thinking = "".join(text(part.get("text") if isinstance(part, dict) else part).value for part in thinking)
    return reasoning(thinking)


def _tool_result(block: Object) -> Piece:
    return result(block.get("content"), block.get("tool_use_id"), is_error=block.get("is_error") or None)


def _tools(schema: Object) -> list[Object] | None:
    return [tool(schema, schema["input_schema"])] if "input_schema" in schema else None


ANTHROPIC = Dialect(
    label=repairs.ANTHROPIC,
    typed_parts={
        "thinking": _thinking,
        "redacted_thinking": lambda block: Piece("encrypted"),
        "tool_use": lambda block: call(block, block.get("id")),
        "tool_result": _tool_result,
    },
    tools=_tools,
)
