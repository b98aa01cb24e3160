"""Messages as applications log them: inside a record, or with another name for the speaker or the text."""

from arrowfeed.core.names import is_message
from arrowfeed.schema.columns.first_rows import unquoted
from arrowfeed.schema.dialects.dialect import CONTENT_KEYS, Dialect, Object
from arrowfeed.schema.fields import Untaken


def _message(record: Untaken) -> list[Object] | None:
    has_body = any(key in record for key in CONTENT_KEYS)
    held = None if has_body or "role" in record else unquoted(record.get("message"))
    if is_message(held):  # As in a choice of a chat completion, or a database's row.
        record.take("message")
        inner = record.inner("message", held)
        return [{key: record.take(key) for key in list(record) if key not in inner} | inner.take_rest()]
    if "role" not in record and isinstance(author := record.get("author"), dict) and "role" in author:
        speaker = record.open("author")
        return [record.take_rest() | {key: speaker.take(key) for key in ("role", "name") if key in speaker}]
    if not has_body and "role" in record and isinstance(record.get("text", record.get("message")), str):
        content = record.take("text", "message")
        return [record.take_rest() | {"content": content}]
    return None


RECORDS = Dialect(label="message read from a record", message=_message)
