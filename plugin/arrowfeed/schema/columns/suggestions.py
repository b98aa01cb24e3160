"""For columns that fit no layout: a mapping to suggest, which has been tried on the first rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.schema.columns.first_rows import first_messages, first_roles, first_values, unquoted
from arrowfeed.schema.columns.layouts import ColumnError, as_setting
from arrowfeed.schema.columns.logs import refuse_logs
from arrowfeed.schema.values import read_flag

ShapeUnderMapping = Callable[[Mapping[str, str]], Any]
"""The shape of the table under a mapping."""

_WORDS = {
    "prompt": "prompt|question|query|problem|instruction|input|source|user|human",
    "completion": "completion|answer|response|output|solution|target|reply|assistant",
    "chosen": "chosen|good|better|best|win|positive|accepted|^preferred",
    "rejected": "rejected|bad|worse|worst|los|negative|(non_?|dis)preferred",
    "text": "text|content|body|document",
}
_IDENTIFIER = re.compile(r"(.*[_ ])?(id|idx|index|uuid|key|url)", re.IGNORECASE)
# Names that say what a column holds. Others, such as `source` and `user`, are also those of facts about a row.
_TELLING = re.compile(
    "prompt|question|query|problem|instruction|input|completion|answer|response|output|solution|reply|"
    "chosen|rejected|text|content|body|document",
    re.IGNORECASE,
)
_METADATA = re.compile(
    r"(.*[_ ])?(role|speaker|sender|author|name|model|type|kind|status|reason|category|topic|lang|language|licen[cs]e"
    r"|split|version|date|time|timestamp|at|tokens|file|path|meta|metadata)",
    re.IGNORECASE,
)
_CODE = re.compile(r"[\w.:/@+-]{3,}|[\d\s.:/+TZ-]+", re.ASCII)
"""A name, an id, a number or a time."""


def with_suggestion(
    error: ColumnError, table: pa.Table, layouts: Sequence[tuple[str, ...]], detect: ShapeUnderMapping
) -> DataError:
    """`layouts` lists the parts of each kind of mapping to try."""
    refuse_logs(table, error.mapping)
    for mapping in _guesses(table, error.mapping, layouts):
        notes = Notes()
        try:
            shape = detect(mapping)
            shape.read(table, notes)
        except DataError:
            continue
        if not notes.faults:
            chat = " To train it as a chat, also set as_chat=True." * shape.could_be_chat
            return DataError(f"{error} Say which columns to use, for example {as_setting(mapping)}.{chat}")
    return DataError(f"{error} If your columns hold these parts under other names, name them in `dataset_columns`.")


def _guesses(table: pa.Table, sound: Mapping[str, str], layouts: Sequence[tuple[str, ...]]) -> list[dict[str, str]]:
    """Parts go by the columns' names, and the rest by their order if just enough are left. Most named come first."""

    def free(mapping: dict[str, str], part: str) -> list[str]:
        return [name for name in table.column_names if name not in mapping.values() and _fits(table, name, part)]

    guesses = []
    for parts in layouts:
        mapping = dict(sound)
        for part in (part for part in parts if part not in sound):
            if named := [name for name in free(mapping, part) if re.search(_WORDS.get(part, ""), name, re.IGNORECASE)]:
                mapping[part] = part if part in named else named[0]
        missing = [part for part in parts if part not in mapping]
        for left, part in zip(range(len(missing), 0, -1), missing, strict=True):
            if len(choices := free(mapping, part)) == left:
                mapping[part] = choices[0]
        if mapping.keys() >= set(parts):
            guesses.append((len(parts) - len(missing), {key: mapping[key] for key in (*parts, *mapping)}))
    return [mapping for _, mapping in sorted(guesses, key=lambda guess: -guess[0])]


def _fits(table: pa.Table, name: str, part: str) -> bool:
    values = first_values(table, name)
    if _IDENTIFIER.fullmatch(name) or (part in ("chosen", "rejected") and re.fullmatch(_WORDS["prompt"], name.lower())):
        return False
    if all(read_flag(value) is not None for value in values):
        return part == "label"
    if first_messages(table, name, quoted=True):
        return _messages_fit(first_roles(table, name), part)
    texts = [value for value in values if isinstance(value, str)]
    return part not in ("messages", "label") and bool(texts) and _texts_fit(texts, name, part)


def _messages_fit(roles: list[str], part: str) -> bool:
    if part == "messages":
        return "assistant" in roles and len(set(roles)) > 1
    if part == "prompt":
        return set(roles) != {"assistant"}
    return part not in ("text", "label") and (part != "completion" or roles[:1] != ["user"])


def _texts_fit(texts: list[str], name: str, part: str) -> bool:
    """Return whether the cells could be what a model reads or writes, rather than facts about their rows."""
    if _METADATA.fullmatch(name):
        return False
    if part == "text" and re.fullmatch(_WORDS["completion"], name, re.IGNORECASE):  # It lacks its question.
        return False
    if _TELLING.search(name):
        return True
    if all(_CODE.fullmatch(text) or isinstance(unquoted(text), dict | list) for text in texts):
        return part != "text" and part != "prompt" and bool(re.search(_WORDS[part], name, re.IGNORECASE))
    return True
