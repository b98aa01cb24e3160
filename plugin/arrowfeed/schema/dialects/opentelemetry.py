"""OpenTelemetry's messages for generative AI. Their texts, reasoning and calls are read as other formats' are."""

from arrowfeed.schema import repairs
from arrowfeed.schema.dialects.dialect import Dialect, Piece, result
from arrowfeed.schema.fields import Untaken


def _response(part: Untaken) -> Piece:
    """The conventions' early examples have `result` for `response`."""
    return result(part.take("response", "result"), part.take("id"), name=part.take("name"))


OPENTELEMETRY = Dialect(label=repairs.OPENTELEMETRY, typed_parts={"tool_call_response": _response})
