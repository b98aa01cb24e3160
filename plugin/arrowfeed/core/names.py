"""The names by which a file reader can tell examples from other data, and the label that the loss ignores."""

from typing import Any

IGNORED = -100

IMAGE_REFS, IMAGE_TOKENS = "image_refs", "image_tokens"
"""The columns of a prepared row that give, for each of its images, where it lies and how many tokens it fills."""

PARTS = frozenset(
    {"text", "prompt", "completion", "messages", "conversations", "instruction", "input", "output"}
    | {"chosen", "rejected", "label", "system", "history", "tools", "chat_template_kwargs"}
    | {"input_ids", "labels", "attention_mask", "assistant_masks", "completion_mask", "loss_mask"}
)
"""The usual name of each column that can be a part of an example."""
ITEM_TYPES = ("function_call", "function_call_output", "reasoning")
"""The items of OpenAI's Responses format that stand in a list of messages without a role."""
EXCHANGE_KEYS = ({"human", "assistant"}, {"user", "assistant"})
"""ms-swift can write a question and its answer as one object."""


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {key.lower() for key, item in value.items() if item is not None}
    return bool(keys & {"role", "from", "parts"}) or value.get("type") in ITEM_TYPES or keys in EXCHANGE_KEYS
