"""Matching a table's column names to one of the known layouts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.schema.columns.first_rows import (
    SPAN_INPUTS,
    first_messages,
    first_values,
    folded,
    holds_messages,
    is_span,
    unquoted,
)
from arrowfeed.schema.tokenized import MASKS

CHAT_EXTRAS = ("system", "history", "tools", "chat_template_kwargs", "reasoning")


class ColumnError(DataError):
    """The columns fit no layout. `mapping` is what is sound of the user's, from which a better one can be guessed."""

    def __init__(self, message: str, mapping: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.mapping = mapping or {}


@dataclass(frozen=True)
class ColumnLayout:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def parts(self) -> tuple[str, ...]:
        return self.required + self.optional


_TOKENIZED = ColumnLayout(("input_ids",), ("labels", "attention_mask", *MASKS))
_PAIRS = ColumnLayout(("prompt", "completion"), CHAT_EXTRAS)
_MESSAGES = ColumnLayout(("messages",), CHAT_EXTRAS)
_CONVERSATIONS = ColumnLayout(("conversations",), CHAT_EXTRAS)
_TEXT = ColumnLayout(("text",))
_ALPACA = ColumnLayout(("instruction", "output"), ("input", *CHAT_EXTRAS))
_LAYOUTS = (_TOKENIZED, _PAIRS, _MESSAGES, _CONVERSATIONS, _TEXT, _ALPACA)

PREFERRED = ColumnLayout(
    ("chosen", "rejected"), ("prompt", "conversations", "messages", "instruction", *_ALPACA.optional)
)
LABELLED = tuple(
    ColumnLayout((*each.required, "label"), each.optional) for each in (_PAIRS, _MESSAGES, _CONVERSATIONS, _ALPACA)
)

_OTHER_NAMES = {
    "messages": ("contents", "conversation", "input", "steps"),
    "prompt": ("input",),
    "completion": ("output",),
    "instruction": ("query",),
    "output": ("response",),
    "system": ("systemInstruction", "system_instruction", "system_prompt", "instructions"),
    "tools": ("functions", "toolConfig", "tool_config", "agent"),
    "chosen": ("preferred_output", "chosen_messages", "messages", "conversations"),
    "rejected": ("non_preferred_output", "rejected_messages", "rejected_response"),
    "label": ("kto_tag",),
}
"""What the dialects call each part."""
_SPAN_NAMES = {part: [key, f"attributes.{key}"] for part, (key,) in SPAN_INPUTS.items()}
# These are everyday words too, so each counts only if one of the columns listed for it holds messages.
_CHAT_EVIDENCE = {
    **{name: (name,) for name in ("contents", "conversation")},
    **dict.fromkeys(("input", "output", "instructions"), ("input", "output")),
    **dict.fromkeys(("steps", "agent"), ("steps",)),
}


def find_layout(table: pa.Table, text_field: str, mapping: Mapping[str, str]) -> dict[str, str]:
    """Return the user's column for each part of the supervised layout that fits, the required ones first."""
    expected = f"{text_field}; prompt and completion; messages; conversations; instruction and output; or input_ids"
    try:
        return match_layout(table, _by_precedence(table), mapping, expected, text_field)
    except ColumnError:
        for name in () if mapping else table.column_names:
            if any(is_span(unquoted(value)) for value in first_values(table, name)):
                return {"prompt": name, "completion": name}
        raise


def match_layout(
    table: pa.Table,
    layouts: Sequence[ColumnLayout],
    mapping: Mapping[str, str],
    expected: str,
    text_field: str = "text",
) -> dict[str, str]:
    """Return the user's column for each part of the first layout that fits. `expected` describes the layouts."""
    found, parts = table.column_names, list(dict.fromkeys(key for layout in layouts for key in layout.parts))
    mapping = _checked_mapping(found, mapping, parts)
    # A column that the user mapped does not also play the part that its own name suggests.
    free = [name for name in found if name not in mapping.values()]
    usual = {key: [text_field if key == "text" else key] for key in parts}
    others = {key: usual[key] + _other_names(table, key) for key in parts}
    for spellings, any_case in ((usual, False), (usual, True), (others, True)):
        for layout in (layout for layout in layouts if set(mapping) <= set(layout.parts)):
            names = {key: mapping.get(key) or _column(free, key, spellings[key], any_case) for key in layout.required}
            if all(names.values()):
                for key in layout.optional:
                    rest = [name for name in free if name not in names.values()]
                    names[key] = mapping.get(key) or _column(rest, key, others[key])
                return {key: name for key, name in names.items() if name is not None}
    raise no_layout(found, mapping, expected)


def _other_names(table: pa.Table, part: str) -> list[str]:
    return [name for name in _OTHER_NAMES.get(part, ()) if _counts(table, name)] + _SPAN_NAMES.get(part, [])


def _counts(table: pa.Table, name: str) -> bool:
    if name not in _CHAT_EVIDENCE:
        return True
    return name in table.column_names and any(first_messages(table, each, quoted=True) for each in _CHAT_EVIDENCE[name])


def _by_precedence(table: pa.Table) -> list[ColumnLayout]:
    """Return the layouts in TRL's order, which depends on what the chat columns hold."""
    layouts = list(_LAYOUTS)
    if any({"from", "value"} <= message.keys() for message in first_messages(table, "conversations")[:1]):
        layouts.insert(2, layouts.pop(3))
    elif "conversations" in table.column_names:
        layouts.insert(4, layouts.pop(3))
    for layout in (_MESSAGES, _CONVERSATIONS):
        if layout.required[0] in table.column_names and not holds_messages(table, layout.required[0]):
            layouts.append(layouts.pop(layouts.index(layout)))
    return layouts


def _column(found: list[str], part: str, names: Sequence[str], any_case: bool = True) -> str | None:
    for name in names:
        if name in found:
            return name
        alike = [column for column in found if any_case and folded(column) == folded(name)]
        if len(alike) > 1:
            raise ColumnError(f"The columns {alike} could each be {name!r}.", {part: alike[0]})
        if alike:
            return alike[0]
    return None


def _checked_mapping(found: list[str], mapping: Mapping[str, str], parts: list[str]) -> dict[str, str]:
    checked = {key: column for key, name in mapping.items() if key in parts and (column := _column(found, key, [name]))}
    for key, name in mapping.items():
        if key not in parts:
            swapped = {part: column for column, part in mapping.items() if part in parts and column in found}
            hint = " Each key is a part and each value is your column." * bool(swapped)
            problem = f"dataset_columns has the key {key!r}, which is none of {', '.join(parts)}.{hint}"
            raise ColumnError(problem, swapped | checked)
        if key not in checked:
            raise ColumnError(f"dataset_columns maps {key!r} to {name!r}, but the columns are {found}.", checked)
    return checked


def no_layout(found: list[str], mapping: Mapping[str, str], expected: str) -> ColumnError:
    given = f" with {as_setting(mapping)}" if mapping else ""
    return ColumnError(f"No training examples were found in the columns {found}{given}. Expected {expected}.", mapping)


def as_setting(mapping: Mapping[str, str]) -> str:
    return f"dataset_columns={json.dumps(dict(mapping), ensure_ascii=False)}"
