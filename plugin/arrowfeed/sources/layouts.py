"""Matching a table's column names to one of the known layouts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from arrowfeed.base.errors import DataError
from arrowfeed.sources import exact_json
from arrowfeed.sources.tables import is_list, plain, values_of
from arrowfeed.sources.tokenized import MASKS

_ROWS_LOOKED_AT = 16
CHAT_EXTRAS = ("system", "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Layout:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def parts(self) -> tuple[str, ...]:
        return self.required + self.optional


_TOKENIZED = Layout(("input_ids",), ("labels", "attention_mask", *MASKS))
_PAIRS = Layout(("prompt", "completion"), CHAT_EXTRAS)
_MESSAGES = Layout(("messages",), CHAT_EXTRAS)
_CONVERSATIONS = Layout(("conversations",), CHAT_EXTRAS)
_TEXT = Layout(("text",))
_ALPACA = Layout(("instruction", "output"), ("input", "history", *CHAT_EXTRAS))
_LAYOUTS = (_TOKENIZED, _PAIRS, _MESSAGES, _CONVERSATIONS, _TEXT, _ALPACA)

PREFERRED = Layout(("chosen", "rejected"), ("prompt", "conversations", "messages", "instruction", *_ALPACA.optional))
LABELLED = tuple(
    Layout((*each.required, "label"), each.optional) for each in (_PAIRS, _MESSAGES, _CONVERSATIONS, _ALPACA)
)
PARTS = frozenset(key for layout in (*_LAYOUTS, PREFERRED, *LABELLED) for key in layout.parts)


def find_layout(table: pa.Table, text_field: str, mapping: Mapping[str, str]) -> dict[str, str]:
    """The user's column for each canonical name of the supervised layout that fits, the required ones first."""
    if names := match_layout(table.column_names, _by_precedence(table), mapping, text_field):
        return names
    expected = f"{text_field}; prompt and completion; messages; conversations; instruction and output; or input_ids"
    raise no_layout(table.column_names, mapping, expected, ("text",) if table.num_columns == 1 else _PAIRS.required)


def match_layout(
    found: list[str], layouts: Sequence[Layout], mapping: Mapping[str, str], text_field: str = "text"
) -> dict[str, str] | None:
    """Like `find_layout`, for the first of these layouts that fits."""
    parts = list(dict.fromkeys(key for layout in layouts for key in layout.parts))
    wanted = {key: key for key in parts} | {"text": text_field} | _checked_mapping(found, mapping, parts)
    # A column that the user mapped does not also play the part that its own name suggests.
    taken = {wanted[key] for key in mapping}
    free = [name for name in found if name not in taken]
    for any_case in (False, True):
        for layout in (layout for layout in layouts if set(mapping) <= set(layout.parts)):
            if all(key in mapping or _has(free, wanted[key], any_case) for key in layout.required):
                names = {key: wanted[key] if key in mapping else _column(free, wanted[key]) for key in layout.parts}
                return {key: name for key, name in names.items() if name is not None}
    return None


def _has(found: list[str], name: str, any_case: bool) -> bool:
    return name in found or (any_case and _column(found, name) is not None)


def _by_precedence(table: pa.Table) -> list[Layout]:
    """TRL's order, which depends on what the chat columns hold."""
    layouts = list(_LAYOUTS)
    if {"from", "value"} <= first_message(table, "conversations").keys():
        layouts.insert(2, layouts.pop(3))
    elif "conversations" in table.column_names:
        layouts.insert(4, layouts.pop(3))
    for layout in (_MESSAGES, _CONVERSATIONS):
        if layout.required[0] in table.column_names and not holds_messages(table, layout.required[0]):
            layouts.append(layouts.pop(layouts.index(layout)))
    return layouts


def holds_messages(table: pa.Table, name: str) -> bool:
    """Judged by the first rows, since one column of JSON may hold any type."""
    if first_message(table, name):
        return True
    return is_list(table[name].type) and pa.types.is_struct(table[name].type.value_type)


def first_message(table: pa.Table, name: str) -> dict[str, Any]:
    """Empty if the column is missing or its first rows hold no message."""
    return next(iter(first_messages(table, name)), {})


def first_messages(table: pa.Table, name: str, *, quoted: bool = False) -> list[Any]:
    """Those of the first row that has any. With `quoted`, those of the first row that has them as JSON text."""
    for value in first_values(table, name):
        value = _unquoted(value) if quoted else value
        messages = value if isinstance(value, list) else [value]
        if messages and isinstance(messages[0], dict) and {"role", "from"} & set(map(str.lower, messages[0])):
            return messages
    return []


def first_values(table: pa.Table, name: str) -> list[Any]:
    return values_of(plain(table[name][:_ROWS_LOOKED_AT])) if name in table.column_names else []


def _unquoted(value: Any) -> Any:
    try:
        return exact_json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else None
    except ValueError:
        return None


def _column(found: list[str], name: str) -> str | None:
    if name in found:
        return name
    alike = [column for column in found if column.strip().casefold() == name.casefold()]
    if len(alike) > 1:
        raise DataError(f"The columns {alike} could each be {name!r}. Choose one with {_setting({name: alike[0]})}.")
    return alike[0] if alike else None


def _checked_mapping(found: list[str], mapping: Mapping[str, str], parts: list[str]) -> dict[str, str]:
    checked = {}
    for key, name in mapping.items():
        if key not in parts:
            hint = f" Each key is a part and each value is your column: {_setting({name: key})}." * (name in parts)
            raise DataError(f"dataset_columns has the key {key!r}, which is none of {', '.join(parts)}.{hint}")
        if (column := _column(found, name)) is None:
            raise DataError(f"dataset_columns maps {key!r} to {name!r}, but the columns are {found}. Use one of them.")
        checked[key] = column
    return checked


def no_layout(found: list[str], mapping: Mapping[str, str], expected: str, parts: tuple[str, ...]) -> DataError:
    """`parts` are those to show in the example."""
    example = dict(zip(parts, found if len(found) == len(parts) else ["COLUMN"] * len(parts), strict=True))
    return DataError(
        f"No training examples were found in the columns {found}{f' with {_setting(mapping)}' if mapping else ''}. "
        f"Expected {expected}. Say which columns to use, for example {_setting(example)}."
    )


def _setting(mapping: Mapping[str, str]) -> str:
    return f"dataset_columns={json.dumps(dict(mapping), ensure_ascii=False)}"
