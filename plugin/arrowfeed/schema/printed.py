"""Lists and objects as Python and NumPy print them, which is how pandas and `Dataset.to_csv` fill a cell."""

import ast
import re
from typing import Any

_TOKEN = re.compile(
    r"""(?P<value>[bu]?'(?:[^'\\]|\\.)*'|[bu]?"(?:[^"\\]|\\.)*"|(?!array\(|list\()[\w.+-]+)"""
    r"|(?P<dtype>,\s*dtype=[^)]*)|(?P<open>array\(|list\(|[\[{(])|(?P<close>[\]})])|\S",
    re.DOTALL,
)


class LossyPrint(Exception):
    """NumPy's text may not say what the value was."""


def read_printed(text: str) -> Any:
    """Raises LossyPrint, or what `ast.literal_eval` raises."""
    literal, is_numpy = _as_literal(text)
    value = ast.literal_eval(literal)
    return _restored(value) if is_numpy else value


def _as_literal(text: str) -> tuple[str, bool]:
    """Add the commas that NumPy leaves out, and remove its `array(...)`. Also return whether there was any such."""
    tokens, is_numpy, previous = [], False, None
    for token in _TOKEN.finditer(text):
        kind, written = token.lastgroup, token[0]
        if previous in ("value", "close") and kind in ("value", "open"):
            tokens.append(",")
            is_numpy = True
        if kind == "open" and len(written) > 1:
            written, is_numpy = "(", True
        if kind != "dtype":
            tokens.append(written)
            previous = kind
    return " ".join(tokens), is_numpy


def _restored(value: Any) -> Any:
    """Such a value came through Arrow, where a null in an object is padding."""
    if value is Ellipsis:
        raise LossyPrint("its middle is left out")
    if isinstance(value, float) and value.is_integer():  # Some releases print integers so, if a null is among them.
        raise LossyPrint(f"its number {value} may have been an integer")
    if isinstance(value, dict):
        return {key: _restored(item) for key, item in value.items() if item is not None}
    if not isinstance(value, list):
        return value
    if float in map(type, value):
        raise LossyPrint("its numbers may have been rounded")
    return list(map(_restored, value))
