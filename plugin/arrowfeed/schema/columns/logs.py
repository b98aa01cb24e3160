"""Telling logs from tables of examples: those with one message in each row, and the session files of coding agents."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import is_message
from arrowfeed.core.tables import rows_from_table
from arrowfeed.schema.columns.first_rows import ROWS_LOOKED_AT, first_values, folded, role_of, unquoted
from arrowfeed.schema.examples import USUAL_ROLES, role_of_speaker

# These names are `folded`.
_SPEAKERS = ("role", "from", "speaker", "sender", "author")
_BODIES = ("content", "value", "parts", "message", "text", "body", "utterance")
_EXAMPLE_COLUMNS = frozenset(("messages", "conversations", "prompt", "completion", "instruction", "inputids", "chosen"))
_CHAT_ID = re.compile(r"(conversation|conv|chat|thread|dialog|dialogue|session|episode|trajectory)(id|uuid)?")
_PLAIN_SPEAKERS = {
    **dict.fromkeys(("customer", "client", "caller", "visitor", "prompter"), "user"),
    **dict.fromkeys(("agent", "support", "operator", "chatbot", "llm"), "assistant"),
}

_CODEX_EVENTS = ("session_meta", "turn_context", "response_item", "event_msg")
_CONVERT = (
    "It records events, and not always the prompt and tools that the model saw. Convert it to chats first, for example "
    "with `pip install teich` and `teich convert FILE_OR_FOLDER -o chats.jsonl`, or to an ATIF trajectory."
)


@dataclass(frozen=True, kw_only=True)
class MessageColumns:
    """The columns of a table that has one message in each row."""

    keys: dict[str, str]
    """The key in a message of each column that is called otherwise."""
    speaker: str | None
    ids: tuple[str, ...]
    """The columns that tell the chats apart."""
    roles: frozenset[str]
    """Those of the first rows."""

    @property
    def has_known_roles(self) -> bool:
        sides = self.roles & {"user", "assistant"}
        return len(sides) == 2 or (bool(sides) and self.roles <= {*USUAL_ROLES, "developer"})

    def role_in(self, row: dict[str, Any]) -> str | None:
        """Return None if the row is no message."""
        message = {self.keys.get(name, name): value for name, value in row.items() if value is not None}
        if isinstance(message.get("role"), int):
            return str(message["role"])
        if not is_message(message):
            message = unquoted(message.get("message"))
        return role_of(message) if is_message(message) else None


def plain_speakers(speakers: Collection[str]) -> dict[str, str]:
    """Return the role of each speaker such as "customer" or "agent", unless another speaker has that role."""
    roles = {name: _PLAIN_SPEAKERS.get(folded(name)) for name in speakers}
    taken = set(map(role_of_speaker, speakers))
    return {name: role for name, role in roles.items() if role and role not in taken}


def message_columns(head: pa.Table, mapping: Mapping[str, str] | None, text_field: str) -> MessageColumns | None:
    """Return None unless each of these first rows is a message, and the user has not chosen a column to train."""
    names = {folded(name): name for name in head.column_names}
    is_chosen = text_field != "text" and text_field in head.column_names
    if is_chosen or set(mapping or ()) - {"system", "tools", "weight"} or _coding_agent_of(head):
        return None
    if not _EXAMPLE_COLUMNS.isdisjoint(names) or not any(key in names for key in (*_BODIES, "data", "kwargs")):
        return None
    speaker = next((names[key] for key in _SPEAKERS if key in names and _holds_speakers(head, names[key])), None)
    body = next((names[key] for key in _BODIES if key in names), None)
    keys = {}
    if speaker and body:
        keys = {speaker: "from" if folded(speaker) == "from" else "role"}
        keys[body] = "parts" if folded(body) == "parts" else "content"
    ids = tuple(name for key, name in names.items() if _CHAT_ID.fullmatch(key))
    columns = MessageColumns(keys=keys, speaker=speaker if keys else None, ids=ids, roles=frozenset())
    roles = [columns.role_in(row) for row in rows_from_table(head[:ROWS_LOOKED_AT])]
    if 2 * roles.count(None) >= len(roles):
        return None
    renamed = plain_speakers(set(filter(None, roles)))
    known = frozenset(renamed.get(role, role) for role in roles if role)
    # A corpus of texts may well name each one's author, or the role for which it was written.
    has_authors = folded(speaker or "") == "author"
    if has_authors and body == text_field and not ids:
        return None
    may_be_corpus = body == text_field or has_authors or len(known) == len(roles) > 2
    is_dialogue = bool(ids) and not has_authors and _has_several_speakers(first_values(head, ids[0]), roles)
    if may_be_corpus and not is_dialogue and not known >= {"user", "assistant"}:
        return None
    return replace(columns, roles=known)


def _has_several_speakers(chats: list[Any], roles: list[str | None]) -> bool:
    names = list(map(str, chats))
    return len(set(zip(names, roles, strict=True))) > len(set(names))


def refuse_logs(head: pa.Table, mapping: Mapping[str, str] | None, text_field: str = "text") -> None:
    """Raise DataError for a log that is still as it was written, since no choice of its columns would make sense."""
    if agent := _coding_agent_of(head):
        raise DataError(f"The data is a session log of {agent}. {_CONVERT}")
    if (columns := message_columns(head, mapping, text_field)) is None:
        return
    if not columns.has_known_roles:
        raise DataError(
            f"The data has one message in each row, from the speakers {sorted(columns.roles)!r:.100}. Call the one "
            'whose answers are to be trained "assistant", and the other "user". The rows are then read as chats. '
            'To train each text alone, name its column under "text" in dataset_columns.'
        )
    raise DataError(
        "The data has one message in each row. Such rows are joined into chats only when all are at hand, so turn "
        'streaming off, or write each chat as one row: {"messages": [...]}.'
    )


def _holds_speakers(head: pa.Table, name: str) -> bool:
    kinds = (str, int) if folded(name) == "speaker" else (str,)
    return any(type(value) in kinds for value in first_values(head, name))


def _coding_agent_of(head: pa.Table) -> str | None:
    names = set(head.column_names)
    if "type" not in names or "messages" in names:
        return None
    kinds = first_values(head, "type")
    if "payload" in names and any(kind in _CODEX_EVENTS for kind in kinds):
        return "Codex"
    if names & {"parentUuid", "leafUuid", "parent_tool_use_id"}:
        return "Claude Code"
    if "cwd" in names and any(kind in ("session", "session_start") for kind in kinds):
        return "a coding agent such as pi or Droid"
    return None
