"""Which columns hold preference data, and in what shape."""

from collections.abc import Mapping

import pyarrow as pa

from arrowfeed.sources import repairs
from arrowfeed.sources.layouts import (
    CHAT_EXTRAS,
    LABELLED,
    PREFERRED,
    Layout,
    first_messages,
    first_values,
    holds_messages,
    match_layout,
    no_layout,
)
from arrowfeed.sources.preferences import Method, PreferenceShape
from arrowfeed.sources.shapes import Shape, ShapeSettings, has_other_kind, is_renamed, shape_of
from arrowfeed.sources.turns import ROLE_OF_SPEAKER

_SIDES = ("chosen", "rejected")
_OPENINGS = ("prompt", "conversations", "messages", "instruction")
_TOKENIZED = (Layout(("chosen_ids", "rejected_ids")), Layout(("chosen_input_ids", "rejected_input_ids")))
_LAYOUTS = {"dpo": (PREFERRED,), "kto": (PREFERRED, *LABELLED), "reward": (*_TOKENIZED, PREFERRED)}


def detect_preferences(table: pa.Table, settings: ShapeSettings, method: Method) -> PreferenceShape:
    """`table` holds the first rows. Raises DataError if no shape fits."""
    mapping = settings.columns or {}
    if not (names := match_layout(table.column_names, _LAYOUTS[method], mapping)):
        expected = "chosen and rejected, with or without a prompt"
        if method == "kto":
            expected = f"prompt, completion and label; messages and label; or {expected}"
        parts = LABELLED[0].required if method == "kto" else ("prompt", *_SIDES)
        raise no_layout(table.column_names, mapping, expected, parts)

    opening = None
    if "chosen" in names:
        opening = _opening(table, names, mapping)
        sides = tuple(shape_of(table, _side_names(table, names, opening, side), settings) for side in _SIDES)
    elif "label" in names:
        sides = (shape_of(table, {key: name for key, name in names.items() if key != "label"}, settings),)
    else:
        sides = tuple(Shape(kind="tokenized", names={"input_ids": name}, native=True) for name in names.values())
    if len({side.kind for side in sides}) > 1:
        raise no_layout(table.column_names, mapping, "chosen and rejected to be both text or both messages", _SIDES)

    read = {name for side in sides for name in side.columns}
    names = {key: name for key, name in names.items() if name in read or key == "label"}
    spare = set(table.column_names) - read
    applies = {
        repairs.RENAMED: is_renamed(names, settings),
        repairs.PROMPT_COLUMN: opening in ("conversations", "messages"),
        repairs.LAST_MESSAGE: len(sides) == 1 and sides[0].kind == "chat",
        repairs.SPARE_COLUMN: sides[0].kind != "tokenized"
        and ("prompt" in spare or has_other_kind(table, sides[0], spare)),
    }
    labels = [label for side in sides for label in side.repairs] + [label for label in applies if applies[label]]
    made = tuple(dict.fromkeys(labels))
    native = not made and all(side.native for side in sides) and not _has_text_labels(table, names)
    return PreferenceShape(method=method, names=names, sides=sides, native=native, repairs=made)


def _opening(table: pa.Table, names: dict[str, str], mapping: Mapping[str, str]) -> str | None:
    """The part that holds the prompt, unless the answers do."""
    answers = _messages(table, names["chosen"])
    present = sorted((key for key in _OPENINGS if key in names), key=lambda key: key not in mapping)
    for key in present:
        if key == "prompt" and holds_messages(table, names[key]):
            return key
        # Public sets often repeat the prompt as text, or the chosen conversation as `messages`.
        repeats_prompt = len(answers) > 1 and _role(answers[0]) in ("system", "user")
        if key in ("conversations", "messages"):
            messages = _messages(table, names[key])
            repeats_prompt |= not messages or _role(messages[-1]) == "assistant"
        if not repeats_prompt:
            return key
    return None


def _side_names(table: pa.Table, names: dict[str, str], opening: str | None, side: str) -> dict[str, str]:
    """One answer's columns, by the names that supervised data has for them."""
    extras = {key: names[key] for key in CHAT_EXTRAS if key in names}
    if opening == "instruction":
        alpaca = {key: names[key] for key in ("instruction", "input", "history") if key in names}
        return alpaca | {"output": names[side]} | extras
    if opening:
        return {"prompt": names[opening], "completion": names[side]} | extras
    is_chat = holds_messages(table, names[side]) or _messages(table, names[side])
    return {"messages": names[side]} | extras if is_chat else {"text": names[side]}


def _messages(table: pa.Table, name: str) -> list:
    return first_messages(table, name) or first_messages(table, name, quoted=True)


def _role(message: object) -> str:
    fields = {key.lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
    speaker = str(fields.get("role") or fields.get("from")).lower()
    return ROLE_OF_SPEAKER.get(speaker, speaker)


def _has_text_labels(table: pa.Table, names: dict[str, str]) -> bool:
    return "label" in names and any(isinstance(value, str) for value in first_values(table, names["label"]))
