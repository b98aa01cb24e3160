"""Content parts that are not text. An image, however a format writes it, becomes one reference: a path or a URL."""

import base64
import mimetypes
import re
from typing import Any

from arrowfeed.core.exact_json import kind_of
from arrowfeed.schema.dialects.dialect import Object, Piece, without_null_keys
from arrowfeed.schema.fields import Untaken
from arrowfeed.schema.values import BadValue, checked_text

NEEDS_PROCESSOR = (
    "keep only the text, or use SFT or DPO with the processor of a model that takes images. "
    "For a stream that starts with text alone, also set image_dir"
)
ONLY_TEXT_AND_IMAGES = "since only text and images can be trained"

_KINDS = re.compile(r"(?:input_)?(image|audio|video)(?:_url|_path|_binary)?")
_MIME_KEYS = ("mimeType", "mime_type", "media_type")
_HOLDERS = ("inlineData", "inline_data", "fileData", "file_data")
_BYTES_KEYS = ("bytes", "data", "base64", "binary")
_POINTER_KEYS = (
    *("image", "image_url", "url", "path", "value", "content", "source"),
    *("s3Location", "uri", "fileUri", "file_uri"),
    *_HOLDERS,
)
# JPEG, PNG, GIF and WebP.
_BASE64_STARTS = ("/9j/", "iVBORw0KGg", "R0lGOD", "UklGR")


def name_of_part(part: Object) -> str:
    return str(part.get("type") or ", ".join(without_null_keys(part)))


def without_its_data(name: str, fix: str) -> BadValue:
    return BadValue(f"a message has a content part of type {name!r:.40}, which would be trained without its data", fix)


def media_piece(part: Untaken) -> Piece | None:
    """Return None for a part that is no media. An image's value is the part's name and any reference that it has."""
    holder: Object = next((part[key] for key in _HOLDERS if isinstance(part.get(key), dict)), {})
    mimes = [str(holder[key]).partition("/")[0] for key in _MIME_KEYS if key in holder]
    names = [str(part["type"])] if "type" in part else mimes or [key for key in part if "text" not in part]
    if part.get("type") in ("blob", "uri", "file") and "modality" in part:  # As OpenTelemetry writes media.
        names = [str(part["modality"])]
    if not (kind := next(filter(None, map(_KINDS.fullmatch, names)), None)):
        return None
    if kind[1] != "image":
        raise without_its_data(name_of_part(part), f"remove the {kind[1]}, {ONLY_TEXT_AND_IMAGES}")
    if (reference := reference_in(part)) is None and part.keys() & {"file_id", *_POINTER_KEYS}:
        raise without_its_data(name_of_part(part), "give the image's path, URL or bytes")
    name = name_of_part(part)
    _take_image_keys(part)
    return Piece("image", (name, reference))


def _take_image_keys(part: Untaken) -> None:
    for key in part.keys() & {"type", "format", "modality", *_MIME_KEYS, *_BYTES_KEYS, *_POINTER_KEYS}:
        if isinstance(part[key], dict):
            _take_image_keys(part.open(key))
        else:
            part.take(key)


def reference_in(value: Any) -> str | None:
    if isinstance(value, bytes):
        return data_url(value)
    if isinstance(value, str):
        text = checked_text(value, "an image").strip()
        return data_url(text) if text.startswith(_BASE64_STARTS) and "." not in text else text or None
    if not isinstance(value, dict):
        raise BadValue(f"an image is {kind_of(value)}", "give its path or URL")
    for data in filter(None, map(value.get, _BYTES_KEYS)):
        return data_url(data) if isinstance(data, str) and not data.startswith("data:") else reference_in(data)
    return next(filter(None, map(reference_in, filter(None, map(value.get, _POINTER_KEYS)))), None)


def kind_of_media(value: Any) -> str | None:
    """Return what a cell seems to hold: "image", "audio", "video", or "media" if it does not say which."""
    if isinstance(value, list):
        return next(filter(None, map(kind_of_media, value)), None)
    if isinstance(value, dict) and any(key.startswith("<image") for key in value):
        return "image"
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        data = value.get("bytes")
        is_image = isinstance(data, bytes) and base64.b64encode(data[:9]).decode().startswith(_BASE64_STARTS)
        return "image" if is_image else kind_of_media(value.get("path")) or "media"
    if not isinstance(value, str):
        return "image" if hasattr(value, "getbands") else None if isinstance(value, int | float | None) else "media"
    name = value[:2048].strip()
    kind = "image" if name.lower().endswith(".webp") else str(mimetypes.guess_type(name)[0]).partition("/")[0]
    return kind if kind in ("image", "audio", "video") else "media" if re.match(r"\w+://\S+$", name) else None


def data_url(data: bytes | str) -> str:
    """Return a data URL of these bytes, which may already be in base64."""
    return "data:;base64," + (data if isinstance(data, str) else base64.b64encode(data).decode())
