"""The names by which a file reader can tell examples from other data, and the label that the loss ignores."""

from enum import IntEnum
from typing import Any

IGNORED = -100


class ChatPart(IntEnum):
    """What a span of a chat holds. Any other data is all `OTHER`."""

    OTHER = 0
    ANSWER = 1
    REASONING = 2
    TOOL_CALL = 3


IMAGE_REFS, IMAGE_TOKENS = "image_refs", "image_tokens"
"""The columns of a prepared row that give, for each of its images, where it lies and how many tokens it fills."""

PART_COLUMNS = frozenset(
    {"text", "prompt", "completion", "messages", "conversations", "instruction", "input", "output"}
    | {"chosen", "rejected", "label", "system", "history", "tools", "chat_template_kwargs"}
    | {"input_ids", "labels", "attention_mask", "assistant_masks", "completion_mask", "loss_mask"}
)
"""The usual name of each column that can be a part of an example."""
ITEM_TYPES = ("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output", "reasoning")
"""The items of OpenAI's Responses format that stand in a list of messages without a role."""
EXCHANGE_KEYS = ({"human", "assistant"}, {"user", "assistant"})
"""ms-swift can write a question and its answer as one object."""

_STEP_ROLES = {"system": "system", "user": "user", "agent": "assistant"}
_LANGCHAIN_ROLES = {
    "human": "user",
    "ai": "assistant",
    "function": "tool",
    **{role: role for role in ("system", "tool", "chat")},
}


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {key.lower() for key, item in value.items() if item is not None}
    if keys & {"role", "from", "parts"} or value.get("type") in ITEM_TYPES or keys in EXCHANGE_KEYS:
        return True
    return is_step(value) or langchain_role(value) is not None


def is_step(value: dict[str, Any]) -> bool:
    """Return whether this is a step of an ATIF trajectory."""
    return "step_id" in value and value.get("role") is None and step_role(value) is not None


def step_role(step: dict[str, Any]) -> str | None:
    return _STEP_ROLES.get(str(step.get("source")).strip().lower())


def langchain_role(value: dict[str, Any]) -> str | None:
    """Return the role of a message of LangChain's, or None for any other object."""
    kind, fields = value.get("type"), value.get("data") or value
    if kind == "constructor" and isinstance(value.get("id"), list) and value["id"]:
        kind, fields = value["id"][-1], value.get("kwargs")
    if not isinstance(kind, str) or not isinstance(fields, dict):
        return None
    if fields.get("content") is None and not fields.get("tool_calls"):
        return None
    role = _LANGCHAIN_ROLES.get(kind.strip().removesuffix("Chunk").removesuffix("Message").lower())
    return role if role != "chat" else str(fields["role"]) if fields.get("role") else None


TREE_IDS, BRANCH_STARTS, BRANCH_LENGTHS = "tree_ids", "branch_starts", "branch_lengths"
"""The columns of a tree row, beside `labels`. It has no `input_ids`, so that nothing takes it for a plain row."""

LOSS_WEIGHTS = "loss_weights"
"""In `keep_columns` it names no column, but asks for the weights in the batch."""

TRACE = "arrowfeed_trace"
"""The column of a training row that says where its examples are from, and what its spans are. See `rows/trace.py`."""
