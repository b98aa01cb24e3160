"""LangChain's messages, as `model_dump`, `messages_to_dict` and `dumpd` write them. The role is the `type`."""

from arrowfeed.core.names import langchain_role
from arrowfeed.schema.dialects.dialect import (
    ENDING_KEYS,
    REPLY,
    Dialect,
    Object,
    listed_call,
    objects_at,
    without_null_keys,
)
from arrowfeed.schema.fields import Untaken
from arrowfeed.schema.values import BadValue, is_filled
from arrowfeed.schema.weights import LOSS_KEYS

# What a provider's own message had, and LangChain has no field for.
_PROVIDER_KEYS = ("reasoning_content", "function_call", "refusal", "tool_calls", "name")
_OWN_KEYS = ("content", "name", "tool_call_id")
_STATISTICS = ("usage_metadata", "example", "artifact", "chunk_position")


def _message(given: Untaken) -> list[Object] | None:
    if "role" in given and given.get("type") != "chat":
        return None
    if (role := langchain_role(given)) is None:
        return None
    message = given
    if holder := next((key for key in ("kwargs", "data") if isinstance(given.get(key), dict)), None):
        message = given.open(holder)
        for key in ("lc", "type", "id"):
            given.take(key)
    message.take("type")
    if message.get("invalid_tool_calls"):
        raise BadValue("a message has invalid_tool_calls, which could not be parsed", "correct or remove that message")

    plain = {"role": message.pop("role", role), REPLY: message.take("id")}
    plain |= {key: message.take(key) for key in _OWN_KEYS}
    if message.take("status") == "error":
        plain["is_error"] = True
    provider = message.open("additional_kwargs")
    if calls := [listed_call(each, "a tool call").value for each in objects_at(message, "tool_calls")]:
        plain["tool_calls"] = calls
        provider.take("tool_calls")  # They are the same calls, before parsing.
    if message.get("tool_call_chunks"):
        raise BadValue("a message is a chunk with a part of a call", "add the chunks of each reply together first")
    plain |= {key: provider.take(key) for key in _PROVIDER_KEYS if provider.get(key) and not plain.get(key)}
    plain |= {key: provider.take(key) for key in sorted(LOSS_KEYS) if key in provider and key not in message}
    plain["role"] = provider.pop("__openai_role__", plain["role"])
    metadata = message.open("response_metadata")
    plain |= {key: metadata.take(key) for key in ENDING_KEYS}
    others = {key: message.take(key) for key in list(message) if key not in _STATISTICS and is_filled(message[key])}
    return [others | without_null_keys(plain)]


LANGCHAIN = Dialect(label="LangChain messages", message=_message)
