"""The parts of a content, in any dialect, as pieces: texts, reasoning, calls, results and images."""

import re
from typing import Any

from arrowfeed.schema import repairs
from arrowfeed.schema.dialects import DIALECTS
from arrowfeed.schema.dialects.dialect import Parts, Piece, ReadPart, text, without_null_keys
from arrowfeed.schema.dialects.opentelemetry import OPENTELEMETRY
from arrowfeed.schema.fields import Findings, Untaken
from arrowfeed.schema.media import ONLY_TEXT_AND_IMAGES, media_piece, name_of_part, without_its_data
from arrowfeed.schema.values import BadValue
from arrowfeed.schema.weights import LOSS_KEYS, take_weight

_REMARKS = {"type", "annotations", "citations", "logprobs", "cache_control", "_meta", "detail", "partMetadata"}
"""The keys that the formats allow in a part beside its payload."""
_MEDIA = re.compile(r"(?:input_)?(?:(image|audio|video)|file|document|inline)(?:_url)?")
_TYPED = {name: (dialect.label, read) for dialect in DIALECTS for name, read in dialect.typed_parts.items()}
# In reverse, so that a plain "text" is tried after the keys that can stand beside it.
_KEYED = {name: (dialect.label, read) for dialect in DIALECTS[::-1] for name, read in dialect.keyed_parts.items()}


def read_parts(parts: list[Any], found: Findings, *, is_answer: bool) -> list[Piece]:
    """Only the parts of an answer have weights."""
    pieces = []
    for part in parts:
        if not isinstance(part, dict):
            found.labels.add(repairs.TEXT_PARTS)
            pieces.append(text(part))
            continue
        fields, weight = Untaken(without_null_keys(part)), 1.0
        if is_answer and not LOSS_KEYS.isdisjoint(fields):
            weight = take_weight(fields, "a part", found.labels)
        payloads = _take_payloads(fields)
        readable = [fields, *payloads] if not payloads or _reader_of(fields) else payloads
        for payload in readable:
            piece = _read_part(payload, found.labels)
            pieces.append(piece if weight == 1 else piece._replace(weight=weight))
        for rest in (fields, *payloads):
            found.leave_out(rest, part)
    return pieces


def are_text_parts(value: Any) -> bool:
    """Return whether it is nothing but text parts, or a message of them."""
    if isinstance(value, dict):
        keys = value.keys() - {"role"}
        value = value[min(keys)] if keys in ({"parts"}, {"content"}) else [value]
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(_is_text(part) or (isinstance(part, dict) and "cachePoint" in part) for part in parts)


def _reader_of(part: Any) -> tuple[str, ReadPart] | None:
    if not isinstance(part, dict):
        return None
    if part.get("type") is not None:
        return _TYPED.get(part["type"]) if isinstance(part["type"], str) else None
    return next((reader for key, reader in _KEYED.items() if part.get(key) is not None), None)


def _is_text(part: Any) -> bool:
    """Return whether it is a text part and nothing more."""
    if not isinstance(part, dict) or part.get("type") not in (None, "text", "input_text", "output_text"):
        return False
    keys = without_null_keys(part).keys() - _REMARKS
    return (keys == {"text"} or (keys in ({"value"}, {"content"}) and bool(part.get("type")))) and isinstance(
        part[min(keys)], str
    )


def _is_media(part: Any) -> bool:
    """Return whether it embeds media, or is no more than a pointer to a picture or a sound."""
    if not isinstance(part, dict) or not (kind := _MEDIA.fullmatch(str(part.get("type")))):
        return False
    keys, source = without_null_keys(part).keys() - _REMARKS, part.get("source")
    has_bytes = bool(keys & {"base64", "file_data"}) or ("data" in keys and bool(keys & {"mimeType", "mime_type"}))
    is_pointer = bool(kind[1]) and keys <= {kind[0], "image_url", "url", "path", "value", "source", "file_id"}
    return has_bytes or is_pointer or kind[0] == "input_file" or (isinstance(source, dict) and "type" in source)


def are_parts(content: Any) -> bool:
    """Tell content parts from a tool's own records, which can have a `type` or a `text` too."""

    def is_part(part: Any) -> bool:
        keys = without_null_keys(part).keys() if isinstance(part, dict) else set()
        if "type" not in keys:
            return keys in ({"toolResult"}, {"functionResponse"}, {"function_response"})
        is_result = part["type"] in ("tool_result", "function_call_output", "tool_call_response")
        is_emptied = keys == {"type"} and part["type"] == "text"
        return (
            _is_text(part)
            or is_emptied
            or (is_result and bool(keys & {"content", "tool_use_id", "output", "response"}))
        )

    if isinstance(content, Parts):
        return True
    if not isinstance(content, list) or not content:
        return False
    return any(map(_is_media, content)) or all(map(is_part, content))


def is_lone_part(content: Any) -> bool:
    """An object without a type that has several keys is rather data, and must not be cut down to its `text`."""
    keys = without_null_keys(content) if isinstance(content, dict) else {}
    return _is_media(content) or (bool(_reader_of(content)) and ("type" in keys or len(keys) == 1))


def _take_payloads(part: Untaken) -> list[Untaken]:
    """A part without a type can hold a call or an image beside its text. Each becomes a part of its own."""
    if "type" in part:
        return []
    keys = [key for key, item in part.items() if item and (isinstance(item, dict) or _MEDIA.fullmatch(key))]
    return [Untaken({key: part.take(key)}) for key in keys if key not in _REMARKS]


def _read_part(part: Untaken, labels: set[str]) -> Piece:
    is_known = isinstance(part.get("type"), str) and part["type"] in _TYPED
    if not is_known and (media := media_piece(part)):
        return media
    if reader := _reader_of(part):
        label, read = reader
        if OPENTELEMETRY.label not in labels:  # It borrows the readers of other formats.
            labels.add(label)
        part.take("type")
        return read(part)
    if part and part.keys() <= {"thoughtSignature", "thought_signature"}:  # Gemini can end a reply with such a part.
        return Piece("nothing")
    if _MEDIA.match(name := name_of_part(part)):
        raise without_its_data(name, f"remove it, {ONLY_TEXT_AND_IMAGES}")
    raise BadValue(
        f"a message has a content part of type {name!r:.40}, which is not known",
        "write it as a text part, or remove it",
    )
