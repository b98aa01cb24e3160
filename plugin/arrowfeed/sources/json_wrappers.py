"""A JSON file that is one object with the rows inside, such as {"version": 2, "data": [...]}."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from arrowfeed.base.errors import DataError
from arrowfeed.sources import raw
from arrowfeed.sources.json_document import Document
from arrowfeed.sources.layouts import PARTS
from arrowfeed.sources.turns import is_message


def key_of_rows(path: Path) -> str | None:
    """The key of the object's only list of rows. None if there is no such list, or the object is a row itself."""
    lists, others = [], set()
    with closing(raw.read_chunks(path)) as chunks:
        document = Document(path, raw.as_utf8(path, chunks))
        try:
            for key in _keys(document):
                if _is_row(_skip_value(document)):
                    lists.append(key)
                else:
                    others.add(key)
            is_alone = not document.peek()
        except DataError:  # Reading it as a row then says where it is broken.
            return None
    return lists[0] if is_alone and len(lists) == 1 and not others & PARTS and lists[0] != "tools" else None


def row_starts_under(document: Document, wanted: str) -> Iterator[int]:
    """Stops before each row, which the caller then takes."""
    for key in _keys(document):
        if key == wanted:
            yield from document.items("[", "]")
        else:
            _skip_value(document)


def _is_row(value: Any) -> bool:
    return (
        any(map(is_message, value[:1]))
        if isinstance(value, list)
        else isinstance(value, dict) and not is_message(value)
    )


def _skip_value(document: Document) -> Any:
    """Gives the first item of a list, which is passed an item at a time, since it may be of any size."""
    if document.peek() != "[":
        document.value()
        return None
    first = None
    for index, _ in enumerate(document.items("[", "]")):
        value, _ = document.value()
        first = first if index else value
    return first


def _keys(document: Document) -> Iterator[str]:
    """Stops before each value, which the caller then takes."""
    for _ in document.items("{", "}"):
        key, _ = document.value()
        if not isinstance(key, str) or not document.take(":") or not document.peek():
            raise document.broken("expected a key and a colon")
        yield key
