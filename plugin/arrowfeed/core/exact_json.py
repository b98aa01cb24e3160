"""JSON in and out with no value changed: orjson where it is exact, the standard library where it is not.

orjson reads an integer beyond 64 bits as a float, refuses NaN and lone surrogates, and writes NaN as null and a date
as a string.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.ragged import Ragged

NESTING_LIMIT = 100
TOO_DEEP = f"it is nested more than {NESTING_LIMIT} levels deep"

_DIGITS_AND_OPENINGS = bytes.maketrans(b"123456789[", b"000000000{")
_LONG_INTEGER = b"0" * 19
_NO_DATES = orjson.OPT_PASSTHROUGH_DATETIME


def loads(text: str | bytes) -> Any:
    """Raises ValueError for text that is not JSON, or is nested beyond the limit."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    outline = data.translate(_DIGITS_AND_OPENINGS)
    value = _parse(text, data, may_hold_long_integer=_LONG_INTEGER in outline)
    if is_too_deep(value, outline.count(b"{")):
        raise ValueError(TOO_DEEP)
    return value


def loads_all(texts: pa.Array) -> list[Any]:
    """Return `loads` of each text, and None for a null."""
    texts = texts.cast(pa.large_string())
    given = texts.fill_null("null").view(pa.large_binary()).to_numpy(zero_copy_only=False)
    with suppress(orjson.JSONDecodeError):
        values = list(map(orjson.loads, given))
        for row in np.flatnonzero(needs_care(Ragged.from_strings(texts))).tolist():
            values[row] = loads(given[row])
        return values
    return list(map(loads, given))


def needs_care(texts: Ragged) -> np.ndarray:
    """Return which texts may hold an integer beyond 64 bits, or be nested too deeply."""
    data = texts.values
    openings = np.flatnonzero(data | 0x20 == ord("{"))  # "[" differs from "{" in that one bit.
    delicate = np.diff(np.searchsorted(openings, texts.offsets)) > NESTING_LIMIT
    # Any 19 digits in a row cover an aligned word of 8 bytes.
    is_digit = data[: len(data) // 8 * 8] - ord("0") < 10
    digits = np.flatnonzero(is_digit.view(np.uint64) == np.uint64(0x0101010101010101))
    delicate[np.searchsorted(texts.offsets, 8 * digits, side="right") - 1] = True
    return delicate


def _parse(text: str | bytes, data: bytes, *, may_hold_long_integer: bool) -> Any:
    if not may_hold_long_integer:
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(data)
    try:
        return json.loads(text if isinstance(text, str) else text.decode())
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def is_container(text: str) -> bool:
    """Return whether the text is an object or a list in JSON."""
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
    """Return UTF-8. Raises UnicodeEncodeError for a lone surrogate, and TypeError for what JSON cannot hold."""
    try:
        data = orjson.dumps(value, option=_NO_DATES)
        if b"null" not in data:
            return data
    except orjson.JSONEncodeError:
        pass
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def dumps_all(values: list[Any], dump: Callable[[Any], bytes] = dumps) -> pa.LargeStringArray:
    """Write each value with `dump`, which is `dumps` or `dumps_escaped`. None gives a null."""
    try:
        texts = [None if value is None else orjson.dumps(value, option=_NO_DATES) for value in values]
    except orjson.JSONEncodeError:
        return _as_array([None if value is None else dump(value) for value in values])
    written = _as_array(texts)
    with_null = pc.indices_nonzero(pc.match_substring_regex(written, "null")).to_pylist()  # It may stand for NaN.
    exact = {row: dump(values[row]) for row in with_null if orjson.loads(texts[row] or "") != values[row]}
    return _as_array([exact.get(row, text) for row, text in enumerate(texts)]) if exact else written


def _as_array(texts: list[bytes | None]) -> pa.LargeStringArray:
    return pa.array(texts, pa.large_binary()).view(pa.large_string())


def dumps_escaped(value: Any) -> bytes:
    """Write the value as `dumps` does, but keep a lone surrogate, as an escape."""
    try:
        return dumps(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


def kind_of(value: Any) -> str:
    """Return a value's type, in words for an error message."""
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
