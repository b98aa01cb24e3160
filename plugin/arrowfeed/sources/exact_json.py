"""JSON in and out with no value changed: orjson where it is exact, the standard library where it is not.

orjson reads an integer beyond 64 bits as a float, refuses NaN and lone surrogates, and writes NaN as null.
"""

import json
import re
from typing import Any

import orjson

LONG_INTEGER = re.compile(rb"[0-9]{19}")


def loads(text: str | bytes) -> Any:
    """Raises ValueError for text that is not JSON."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    if not LONG_INTEGER.search(data):
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(text if isinstance(text, str) else text.decode())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dumps(value: Any) -> bytes:
    """UTF-8. Raises UnicodeEncodeError for a lone surrogate, and TypeError for what JSON cannot hold."""
    try:
        data = orjson.dumps(value)
        if b"null" not in data:
            return data
    except orjson.JSONEncodeError:
        pass
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def dumps_escaped(value: Any) -> bytes:
    """Like `dumps`, but a lone surrogate is kept, as an escape."""
    try:
        return dumps(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


def kind_of(value: Any) -> str:
    """A value's type, in words for an error message."""
    words = {
        type(None): "null",
        bool: "a boolean",
        int: "a number",
        float: "a number",
        str: "a string",
        list: "a list",
        dict: "an object",
    }
    return words.get(type(value), f"of type {type(value).__name__}")
