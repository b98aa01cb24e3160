"""For columns that fit no layout: a mapping to suggest, which has been tried on the first rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.schema.columns.first_rows import first_messages, first_roles, first_values
from arrowfeed.schema.columns.layouts import ColumnError, as_setting
from arrowfeed.schema.values import read_flag

Detect = Callable[[Mapping[str, str]], Any]
"""The shape of the table under a mapping."""

_WORDS = {
    "prompt": "prompt|question|query|problem|instruction|input|source|user|human",
    "completion": "completion|answer|response|output|solution|target|reply|assistant",
    "chosen": "chosen|good|better|best|win|positive|accepted|^preferred",
    "rejected": "rejected|bad|worse|worst|los|negative|(non_?|dis)preferred",
    "text": "text|content|body|document",
}
_IDENTIFIER = re.compile(r"(.*[_ ])?(id|idx|index|uuid|key|url)", re.IGNORECASE)


def with_suggestion(
    error: ColumnError, table: pa.Table, layouts: Sequence[tuple[str, ...]], detect: Detect
) -> DataError:
    """`layouts` lists the parts of each kind of mapping to try."""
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
        return part not in ("text", "label") and (part != "completion" or first_roles(table, name)[:1] != ["user"])
    return part not in ("messages", "label") and any(isinstance(value, str) for value in values)
