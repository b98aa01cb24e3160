"""Matching a table's column names to one of the known layouts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from arrowfeed.base.errors import DataError
from arrowfeed.sources.tables import is_list, plain, values_of
from arrowfeed.sources.tokenized import MASKS

_ROWS_LOOKED_AT = 16
_CHAT_EXTRAS = ("system", "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Layout:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


_TOKENIZED = Layout(("input_ids",), ("labels", "attention_mask", *MASKS))
_PAIRS = Layout(("prompt", "completion"), _CHAT_EXTRAS)
_MESSAGES = Layout(("messages",), _CHAT_EXTRAS)
_CONVERSATIONS = Layout(("conversations",), _CHAT_EXTRAS)
_TEXT = Layout(("text",))
_ALPACA = Layout(("instruction", "output"), ("input", "history", *_CHAT_EXTRAS))
_LAYOUTS = (_TOKENIZED, _PAIRS, _MESSAGES, _CONVERSATIONS, _TEXT, _ALPACA)
_CANONICAL = tuple(dict.fromkeys(key for layout in _LAYOUTS for key in layout.required + layout.optional))
PARTS = (*_CANONICAL, "chosen", "rejected", "label")


def find_layout(table: pa.Table, text_field: str, mapping: Mapping[str, str]) -> dict[str, str]:
    """The user's column for each canonical name of the layout that fits, the required ones first."""
    found = table.column_names
    wanted = {key: key for key in _CANONICAL} | {"text": text_field} | _checked_mapping(found, mapping)
    layouts = [layout for layout in _by_precedence(table) if set(mapping) <= {*layout.required, *layout.optional}]
    for any_case in (False, True):
        for layout in layouts:
            if all(wanted[key] in found or (any_case and _column(found, wanted[key])) for key in layout.required):
                names = {key: _column(found, wanted[key]) for key in layout.required + layout.optional}
                # A column that the user mapped does not also play the part that its own name suggests.
                taken = {wanted[key] for key in mapping}
                return {key: name for key, name in names.items() if name and (key in mapping or name not in taken)}
    raise DataError(_no_layout(found, text_field, mapping))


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
    if name not in table.column_names:
        return {}
    for value in values_of(plain(table[name][:_ROWS_LOOKED_AT])):
        message = value[0] if isinstance(value, list) and value else value
        if isinstance(message, dict) and {"role", "from"} & set(map(str.lower, message)):
            return message
    return {}


def _column(found: list[str], name: str) -> str | None:
    if name in found:
        return name
    alike = [column for column in found if column.strip().casefold() == name.casefold()]
    if len(alike) > 1:
        raise DataError(f"The columns {alike} could each be {name!r}. Choose one with {_setting({name: alike[0]})}.")
    return alike[0] if alike else None


def _checked_mapping(found: list[str], mapping: Mapping[str, str]) -> dict[str, str]:
    checked = {}
    for key, name in mapping.items():
        if key not in _CANONICAL:
            hint = f" Each key is a part and each value is your column: {_setting({name: key})}." * (name in _CANONICAL)
            raise DataError(f"dataset_columns has the key {key!r}, which is none of {', '.join(_CANONICAL)}.{hint}")
        if (column := _column(found, name)) is None:
            raise DataError(f"dataset_columns maps {key!r} to {name!r}, but the columns are {found}. Use one of them.")
        checked[key] = column
    return checked


def _no_layout(found: list[str], text_field: str, mapping: Mapping[str, str]) -> str:
    if len(found) == 1:
        example = {"text": found[0]}
    else:
        pair = found if len(found) == 2 else ["question", "answer"]
        example = dict(zip(_PAIRS.required, pair, strict=True))
    return (
        f"No training examples were found in the columns {found}{f' with {_setting(mapping)}' if mapping else ''}. "
        f"Expected {text_field}; prompt and completion; messages; conversations; instruction and output; or input_ids. "
        f"Say which columns to use, for example {_setting(example)}."
    )


def _setting(mapping: Mapping[str, str]) -> str:
    return f"dataset_columns={json.dumps(dict(mapping), ensure_ascii=False)}"
