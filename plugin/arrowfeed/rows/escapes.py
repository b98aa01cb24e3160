"""Text as it read before it was quoted for JSON, a program, a web page or an address."""

import html
import re
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ANY_ESCAPE = r"\\[nrtux]|\\U0|&[#A-Za-z][0-9A-Za-z]{1,8};|%[0-9A-Fa-f]{2}"
_BACKSLASHED = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|x([0-9A-Fa-f]{2})|U(000[0-9A-Fa-f]{5})|([nrt\\]))")
_ENTITY = re.compile(r"&[#A-Za-z][0-9A-Za-z]{1,8};")


def has_escapes(texts: pa.LargeStringArray) -> np.ndarray:
    return pc.match_substring_regex(texts, _ANY_ESCAPE).to_numpy(zero_copy_only=False)


def unescaped(texts: pa.LargeStringArray) -> pa.LargeStringArray:
    """Undo one level of quoting. An escaped line break or tab becomes a space."""
    return pa.array(map(_unescaped, texts.to_pylist()), texts.type)


def _unescaped(text: str) -> str:
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _BACKSLASHED.sub(_character, text))
    # JSON writes a rare character as two halves, which UTF-16 joins.
    return unquote(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _character(escape: re.Match[str]) -> str:
    if digits := escape[1] or escape[2] or escape[3]:
        return chr(int(digits, 16))
    return "\\" if escape[4] == "\\" else " "
