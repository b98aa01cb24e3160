"""JSON in and out with no value changed: orjson where it is exact, the standard library where it is not.

orjson reads an integer beyond 64 bits as a float, refuses NaN and lone surrogates, and writes NaN as null and a date
as a string.
"""

import json
from contextlib import suppress
from itertools import chain
from typing import Any

import orjson

NESTING_LIMIT = 100
TOO_DEEP = f"it is nested more than {NESTING_LIMIT} levels deep"

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_INTEGER = b"0" * 19


def loads(text: str | bytes) -> Any:
    """Raises ValueError for text that is not JSON, or is nested beyond the limit."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    value = _parse(text, data)
    if is_too_deep(value, data.count(b"[") + data.count(b"{")):
        raise ValueError(TOO_DEEP)
    return value


def _parse(text: str | bytes, data: bytes) -> Any:
    if _LONG_INTEGER not in data.translate(_DIGITS_AS_ZEROS):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(data)
    try:
        return json.loads(text if isinstance(text, str) else text.decode())
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def is_container(text: str) -> bool:
    """Whether the text is an object or a list in JSON."""
    try:
        return isinstance(loads(text), dict | list)
    except ValueError:
        return False


def is_too_deep(value: Any, openings: int) -> bool:
    """`openings` counts the brackets of the value's text, which is nearly always enough to tell."""
    if openings <= NESTING_LIMIT:
        return False
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(NESTING_LIMIT):
        items = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return False
    return True


def dumps(value: Any) -> bytes:
    """UTF-8. Raises UnicodeEncodeError for a lone surrogate, and TypeError for what JSON cannot hold."""
    try:
        data = orjson.dumps(value, option=orjson.OPT_PASSTHROUGH_DATETIME)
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
