"""JSON text too large to hold, read a value at a time by the standard library, which can say where a value ends."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from arrowfeed.core import exact_json
from arrowfeed.core.errors import DataError
from arrowfeed.core.names import PART_COLUMNS, is_message
from arrowfeed.io import raw

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()
# A value that the end of the text cuts off fails no further back than this, unless it is a string.
_LONGEST_TOKEN = 16


class Document:
    """A window on a file's text, which moves on a value at a time."""

    def __init__(self, path: Path, chunks: Iterable[bytes]) -> None:
        self.path, self.line = path, 1
        self._pieces = codecs.iterdecode(chunks, "utf-8", "surrogateescape")
        self._text, self._at = "", 0

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[Any, str]:
        """The next value and its text."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text)
                if not (cut_off and self._read_more()):
                    self._move_to(error.pos)
                    raise self.broken(error.msg.removesuffix(" at")) from None
            except (RecursionError, ValueError) as error:
                raise self.broken(exact_json.TOO_DEEP if isinstance(error, RecursionError) else str(error)) from None
            else:  # Not under `try`, because what reading raises is a ValueError too.
                if end + _LONGEST_TOKEN < len(self._text) or not self._read_more():
                    break
        text = self._text[self._at : end]
        if len(text) > raw.ROW_BYTES_LIMIT:
            raise raw.too_large(self.path, self.line)
        self._move_to(end)
        return value, text

    def items(self, opening: str, closing: str) -> Iterator[int]:
        """Enters an array or an object and stops before each item, which the caller then takes. Yields its line."""
        self.take(opening)
        while not self.take(closing):
            yield self.line
            if not self.take(",") and self.peek() != closing:
                raise self.broken(f"expected a comma or the {'array' if closing == ']' else 'object'}'s end")

    def broken(self, problem: str) -> DataError:
        near = self._text[self._at : self._at + 30]
        return DataError(
            f"{self.path} line {self.line}: the text is not valid JSON ({problem}, "
            f"{f'at {near!r}' if near else 'at the end of the file'}). Correct it: nothing after it can be read."
        )

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long row is parsed only a few times."""
        held = len(self._text) - self._at
        if held > raw.ROW_BYTES_LIMIT:
            raise raw.too_large(self.path, self.line)
        if more := "".join(islice(self._pieces, 1 + held // raw.BLOCK_BYTES)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def row_starts(document: Document) -> Iterator[int]:
    """Stops before each row, which the caller then takes."""
    if document.peek() != "[":
        while document.peek():
            yield document.line
        return
    yield from document.items("[", "]")
    if document.peek():
        raise document.broken("more follows the array, but a file holds one array, or one object on each line")


def key_of_rows(path: Path) -> str | None:
    """The key of the object's only list of rows. None if there is no such list, or the object is a row itself."""
    lists, others = [], set()
    with closing(raw.read_chunks(path)) as chunks:
        document = Document(path, raw.as_utf8(path, chunks))
        try:
            for key in _keys(document):
                items = _items_of_value(document)
                if _is_row(next(items, None)):
                    lists.append(key)
                else:
                    others.add(key)
                if others & PART_COLUMNS or {"agent", "steps"} <= others:  # A trajectory may list its subagents' too.
                    return None
                _skip(items)
            is_alone = not document.peek()
        except DataError:  # Reading it as a row then says where it is broken.
            return None
    return lists[0] if is_alone and len(lists) == 1 and lists[0] != "tools" else None


def row_starts_under(document: Document, wanted: str) -> Iterator[int]:
    """Stops before each row, which the caller then takes."""
    for key in _keys(document):
        if key == wanted:
            yield from document.items("[", "]")
        else:
            _skip(_items_of_value(document))


def _is_row(value: Any) -> bool:
    return (
        any(map(is_message, value[:1]))
        if isinstance(value, list)
        else isinstance(value, dict) and not is_message(value)
    )


def _items_of_value(document: Document) -> Iterator[Any]:
    """Pass the next value. If it is a list, which may be of any size, yield its items one at a time."""
    if document.peek() != "[":
        document.value()
        return
    for _ in document.items("[", "]"):
        yield document.value()[0]


def _skip(items: Iterator[Any]) -> None:
    for _ in items:
        continue


def _keys(document: Document) -> Iterator[str]:
    """Stops before each value, which the caller then takes."""
    for _ in document.items("{", "}"):
        key, _ = document.value()
        if not isinstance(key, str) or not document.take(":") or not document.peek():
            raise document.broken("expected a key and a colon")
        yield key
