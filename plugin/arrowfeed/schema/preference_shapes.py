"""Which columns hold preference data, and in what shape."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from arrowfeed.schema import repairs
from arrowfeed.schema.columns.first_rows import first_roles, first_values, holds_messages, quotes_messages, unquoted
from arrowfeed.schema.columns.layouts import CHAT_EXTRAS, LABELLED, PREFERRED, ColumnLayout, match_layout, no_layout
from arrowfeed.schema.preferences import Method, PreferenceShape
from arrowfeed.schema.shapes import (
    ExampleShape,
    ShapeSettings,
    detected,
    has_other_kind,
    is_renamed,
    shape_of,
    with_other_columns,
)
from arrowfeed.schema.unused import STRUCTURE

_SIDES = ("chosen", "rejected")
_OPENINGS = ("prompt", "conversations", "messages", "instruction")
_QUESTIONS = ("question", "query", "problem", "input")
_TOKENIZED = (ColumnLayout(("chosen_ids", "rejected_ids")), ColumnLayout(("chosen_input_ids", "rejected_input_ids")))
_LAYOUTS = {"dpo": (PREFERRED,), "kto": (PREFERRED, *LABELLED), "reward": (*_TOKENIZED, PREFERRED)}
_READ_BY_TRAINERS = {
    "dpo": ("ref_chosen_logps", "ref_rejected_logps"),
    "kto": ("ref_logps", "ref_KL_logps", "reference_logps", "reference_KL_logps"),
    "reward": ("margin",),
}
_SUGGESTED = (("prompt", "completion", "label"), ("messages", "label"), ("prompt", *_SIDES), _SIDES)


def detect_preferences(table: pa.Table, settings: ShapeSettings, method: Method) -> PreferenceShape:
    """`table` holds the first rows. Raises DataError if no shape fits."""
    return detected(table, settings, partial(_detect, method=method), _SUGGESTED)


def _detect(table: pa.Table, settings: ShapeSettings, method: Method) -> PreferenceShape:
    mapping = settings.columns or {}
    expected = "prompt, completion and label; messages and label; or " * (method == "kto")
    names = match_layout(table, _LAYOUTS[method], mapping, f"{expected}chosen and rejected, with or without a prompt")
    opening, replaces_answer = None, False
    if "chosen" in names:
        names = _with_question(table, names)
        opening = _opening(table, names, mapping)
        sides = tuple(shape_of(table, _side_names(table, names, opening, side), settings) for side in _SIDES)
        replaces_answer = _is_whole(table, names["chosen"]) and _is_answer(table, names["rejected"]) and not opening
        if replaces_answer:
            plain = ("messages",) * (sides[1].kind == "text")
            sides = (
                sides[0],
                ExampleShape(kind="chat", names={"messages": names["rejected"]}, native=False, plain_columns=plain),
            )
    elif "label" in names:
        sides = (shape_of(table, {key: name for key, name in names.items() if key != "label"}, settings),)
    else:
        sides = tuple(ExampleShape(kind="tokenized", names={"input_ids": name}, native=True) for name in names.values())
    if len({side.kind for side in sides}) > 1:
        raise no_layout(table.column_names, mapping, "chosen and rejected to be both text or both messages")

    read = {name for side in sides for name in side.columns}
    names = {key: name for key, name in names.items() if name in read or key == "label"}
    spare, is_text = set(table.column_names) - read, sides[0].kind != "tokenized"
    applies = {
        repairs.RENAMED: is_renamed(names, settings),
        repairs.PROMPT_COLUMN: opening in ("conversations", "messages"),
        repairs.LAST_MESSAGE: len(sides) == 1 and sides[0].kind == "chat",
        repairs.REJECTED_ANSWER: replaces_answer,
        repairs.SPARE_COLUMN: is_text and ("prompt" in spare or has_other_kind(table, sides[0], spare)),
    }
    labels = [label for side in sides for label in side.repairs] + [label for label in applies if applies[label]]
    made = tuple(dict.fromkeys(labels))
    shape = PreferenceShape(
        method=method,
        names=names,
        sides=sides,
        native=not made and all(side.native for side in sides) and not _has_text_labels(table, names),
        repairs=made,
        notices=sides[0].notices,
    )
    return with_other_columns(shape, table, settings, _READ_BY_TRAINERS[method])


def _with_question(table: pa.Table, names: dict[str, str]) -> dict[str, str]:
    """Without a prompt, a column that plainly is one stands in, unless both answers repeat it."""
    free = [name for name in table.column_names if name not in (names["chosen"], names["rejected"])]
    questions = [name for word in _QUESTIONS for name in free if name.strip().lower() == word]
    if "instruction" in names:  # Then `input` is Alpaca's.
        return names
    for name in questions * names.keys().isdisjoint(_OPENINGS):
        rows = zip(*(first_values(table, column) for column in (name, names["chosen"], names["rejected"])), strict=True)
        new = [not _is_in_each(text, answers) for text, *answers in rows if isinstance(text, str) and text]
        if 2 * sum(new) > len(new):
            return {key: column for key, column in names.items() if column != name} | {"prompt": name}
    return names


def _is_in_each(question: str, answers: list[Any]) -> bool:
    texts, wholes = list(_texts(question)), [" ".join(_texts(answer)) for answer in answers]
    return bool(texts) and all(text in whole for text in texts for whole in wholes)


def _texts(value: Any) -> Iterator[str]:
    value = unquoted(value)
    if isinstance(value, str):
        yield " ".join(value.split())
    elif isinstance(value, list | dict):
        for item in value if isinstance(value, list) else (value[key] for key in value if key not in STRUCTURE):
            yield from _texts(item)


def _opening(table: pa.Table, names: dict[str, str], mapping: Mapping[str, str]) -> str | None:
    """Return the part that holds the prompt, unless the answers do."""
    present = sorted((key for key in _OPENINGS if key in names), key=lambda key: key not in mapping)
    for key in present:
        if key == "prompt" and holds_messages(table, names[key]):
            return key
        # Public sets often repeat the prompt as text, or the chosen conversation as `messages`.
        repeats_prompt = _is_whole(table, names["chosen"])
        if key in ("conversations", "messages"):
            repeats_prompt |= first_roles(table, names[key])[-1:] in ([], ["assistant"])
        if not repeats_prompt:
            return key
    return None


def _is_whole(table: pa.Table, name: str) -> bool:
    roles = first_roles(table, name)
    return len(roles) > 1 and roles[0] in ("system", "developer", "user")


def _is_answer(table: pa.Table, name: str) -> bool:
    roles = first_roles(table, name)
    return "user" not in roles and (roles[0] == "assistant" if roles else not _is_chat(table, name))


def _is_chat(table: pa.Table, name: str) -> bool:
    return holds_messages(table, name) or quotes_messages(table, name)


def _side_names(table: pa.Table, names: dict[str, str], opening: str | None, side: str) -> dict[str, str]:
    """Return one answer's columns, by the names that supervised data has for them."""
    extras = {key: names[key] for key in CHAT_EXTRAS if key in names and key != "reasoning"}
    if opening == "instruction":
        return {key: names[key] for key in ("instruction", "input") if key in names} | {"output": names[side]} | extras
    if opening:
        return {"prompt": names[opening], "completion": names[side]} | extras
    return {"messages": names[side]} | extras if _is_chat(table, names[side]) else {"text": names[side]}


def _has_text_labels(table: pa.Table, names: dict[str, str]) -> bool:
    return "label" in names and any(isinstance(value, str) for value in first_values(table, names["label"]))
