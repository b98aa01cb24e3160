"""Jinja's and transformers' filters, for values that are or hold symbols.

Each is given the real filter, which refuses symbols, and leaves to it every case that it does not know.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from jinja2.runtime import Markup

from arrowfeed.chat.compiler.symbols import Length, NotCompilable, Opaque, Text, concat

Real = Callable[..., Any]

# `json.dumps` writes a NUL as \u0000 whatever its options.
_HOLE, _WRITTEN_HOLE = "\0hole {}\0", re.compile(r'"\\u0000hole (\d+)\\u0000"')


def text_of(value: Any) -> Any:
    """`str(value)`"""
    if isinstance(value, Text):
        return value
    return value.text if isinstance(value, Opaque) else str(value)


def text_of_all(values: Iterable[Any]) -> Any:
    return concat(map(text_of, values))


def _length(real: Real, value: Any) -> Any:
    return Length(value) if isinstance(value, Text) else len(value)


def _string(real: Real, value: Any) -> Any:
    return text_of(value) if isinstance(value, Text) or _is_number(value) else real(value)


def _safe(real: Real, value: Any) -> Any:
    return Opaque(value, Markup) if isinstance(value, Text) else real(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, Opaque) and isinstance(value.stand_in, int | float)


def _trim(real: Real, value: Any, chars: Any = None) -> Any:
    return value.strip(chars) if isinstance(value, Text) else real(value, chars)


def _by_value(method: Callable[[str], str]) -> Callable[..., Any]:
    return lambda real, value: value.apply(method) if isinstance(value, Text) else real(value)


def _replace(real: Real, value: Any, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(value, Text) and len(arguments) == 2 and not keywords:
        return value.apply(str.replace, *arguments)
    return real(value, *arguments, **keywords)


def _join(real: Real, values: Any, d: Any = "", attribute: Any = None) -> Any:
    if attribute is not None:
        return real(values, d, attribute)
    return text_of_all([part for value in values for part in (d, value)][1:])


def _dictsort(real: Real, value: Any, *arguments: Any, **keywords: Any) -> Any:
    if type(value) is not dict or arguments or keywords:
        return real(value, *arguments, **keywords)
    return [(key, value[key]) for key, _ in real(dict.fromkeys(value))]


def _tojson(real: Real, value: Any, ensure_ascii: Any = False, *arguments: Any, **keywords: Any) -> Any:
    """The real filter lays the value out with a hole for each symbol, which is then filled."""
    fillings: list[Text] = []

    def with_holes(value: Any) -> Any:
        if type(value) is dict:
            return {key: with_holes(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return [with_holes(item) for item in value]
        if isinstance(value, Text):
            fillings.append(value.apply(_quoted, bool(ensure_ascii)))
        elif _is_number(value):
            fillings.append(value.text)
        else:
            return value
        return _HOLE.format(len(fillings) - 1)

    written = real(with_holes(value), ensure_ascii, *arguments, **keywords)
    parts = _WRITTEN_HOLE.split(written)
    if sorted(map(int, parts[1::2])) != list(range(len(fillings))):
        raise NotCompilable("the template writes JSON that looks like the compiler's own")
    parts[1::2] = [fillings[int(number)] for number in parts[1::2]]
    return concat(parts)


def _quoted(text: str, ensure_ascii: bool) -> str:
    return (json.encoder.encode_basestring_ascii if ensure_ascii else json.encoder.encode_basestring)(text)


FILTERS: dict[str, Callable[..., Any]] = {
    "capitalize": _by_value(str.capitalize),
    "count": _length,
    "dictsort": _dictsort,
    "join": _join,
    "length": _length,
    "lower": _by_value(str.lower),
    "replace": _replace,
    "safe": _safe,
    "string": _string,
    "tojson": _tojson,
    "trim": _trim,
    "upper": _by_value(str.upper),
}
