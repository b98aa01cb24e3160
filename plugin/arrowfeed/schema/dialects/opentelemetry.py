"""OpenTelemetry's messages for generative AI. Their texts, reasoning and calls are read as other formats' are."""

from arrowfeed.schema.dialects.dialect import Dialect, Object, Parts, Piece, result
from arrowfeed.schema.fields import Untaken


def _message(message: Untaken) -> list[Object] | None:
    """Gemini's parts have no type, and other formats keep a text under `text`."""
    parts = message.get("parts")
    if "content" in message or "role" not in message or not isinstance(parts, list):
        return None
    if not all(isinstance(part, dict) and part.get("type") and not part.get("text") for part in parts):
        return None
    content = Parts(message.take("parts"))
    return [message.take_rest() | {"content": content}]


def _response(part: Untaken) -> Piece:
    """The conventions' early examples have `result` for `response`."""
    return result(part.take("response", "result"), part.take("id"), name=part.take("name"))


OPENTELEMETRY = Dialect(label="OpenTelemetry parts", message=_message, typed_parts={"tool_call_response": _response})
