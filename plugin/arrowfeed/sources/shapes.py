"""Which columns hold the examples, and in what shape.

The first layout whose columns are all there wins, in stock TRL's order. Names as TRL spells them are tried before
names in another letter case, so whatever TRL can read is read its way.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.base.notes import Notes
from arrowfeed.sources import repairs
from arrowfeed.sources.alpaca import as_plain_text, read_alpaca_prompts
from arrowfeed.sources.cells import TEXT, Reading, read_texts
from arrowfeed.sources.conversations import Conversations
from arrowfeed.sources.examples import Chats, Examples, TextPairs, Texts
from arrowfeed.sources.layouts import find_layout, first_message, holds_messages
from arrowfeed.sources.messages import as_messages, finished, join, read_messages, with_system
from arrowfeed.sources.tokenized import MASKS, read_tokenized

Kind = Literal["text", "text_pairs", "chat", "chat_pairs", "tokenized"]
_TEMPLATE_INPUTS = ("tools", "chat_template_kwargs")
# TRL decides whether data is conversational by looking at one of these, whichever a set yields first.
_TRL_KEYS = ("prompt", "completion", "chosen", "rejected", "messages")


@dataclass(frozen=True, kw_only=True)
class ShapeSettings:
    text_field: str = "text"
    columns: Mapping[str, str] | None = None
    """The user's column for each canonical name."""
    has_chat_template: bool = True
    completion_only_loss: bool | None = None
    """As the user set it: None honours supplied masks, False does not."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    kind: Kind
    names: dict[str, str]
    """The user's column for each canonical name that is read."""
    native: bool
    """Whether stock TRL reads these columns this way."""
    repairs: tuple[str, ...] = ()
    """The repairs that apply to every row."""
    plain_columns: tuple[str, ...] = ()
    """The side of a conversational pair that is only text."""
    new_masks: tuple[str, ...] = ()
    """The supplied masks that stock TRL would ignore."""

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.names.values()))

    def read(self, table: pa.Table, notes: Notes) -> Examples:
        reading = Reading(table, notes)
        for label in self.repairs:
            reading.repair(label)
        examples = self._read(reading)
        reading.count_repairs()
        return examples

    def _read(self, reading: Reading) -> Examples:
        if self.kind == "tokenized":
            return read_tokenized(reading, self.names, self.new_masks)
        if self.kind == "text":
            return Texts(read_texts(reading, self.names["text"]))
        if self.kind == "chat":
            key = "messages" if "messages" in self.names else "conversations"
            return Chats(finished(reading, self._opening(reading, key), self.names))
        alpaca = read_alpaca_prompts(reading, self.names) if "instruction" in self.names else None
        answer = "completion" if alpaca is None else "output"
        if self.kind == "text_pairs":
            texts = read_texts(reading, self.names["prompt"]) if alpaca is None else as_plain_text(alpaca)
            return TextPairs(*_emptied(reading, texts, read_texts(reading, self.names[answer])))
        prompts = self._opening(reading, "prompt") if alpaca is None else alpaca
        conversations = finished(reading, join([prompts, self._messages(reading, answer, "assistant")]), self.names)
        return Chats(conversations, prompts.lengths * reading.usable)

    def _opening(self, reading: Reading, key: str) -> Conversations:
        conversations = self._messages(reading, key, "user")
        return with_system(reading, conversations, self.names["system"]) if "system" in self.names else conversations

    def _messages(self, reading: Reading, key: str, role: str) -> Conversations:
        if key in self.plain_columns:
            return as_messages(role, read_texts(reading, self.names[key]))
        return read_messages(reading, self.names[key])


def _emptied(reading: Reading, *columns: pa.LargeStringArray) -> Iterator[pa.LargeStringArray]:
    for texts in columns:
        yield pc.if_else(reading.usable, texts, pa.scalar("", TEXT)) if reading.notes.faults else texts


def detect_shape(table: pa.Table, settings: ShapeSettings) -> Shape:
    """`table` holds the first rows. Raises DataError if no shape fits."""
    names = find_layout(table, settings.text_field, settings.columns or {})
    if "input_ids" in names:
        return _tokenized_shape(table, names, settings)
    kind, plain_columns = _kind_of(table, names, settings)
    if kind in ("text", "text_pairs"):
        names = {key: name for key, name in names.items() if key not in _TEMPLATE_INPUTS}
    opening = next(iter(names.values()))
    sharegpt = "from" in map(str.lower, first_message(table, opening))
    if not (sharegpt or "conversations" in names or "instruction" in names or "system" in (settings.columns or {})):
        names.pop("system", None)  # TRL ignores it, and is not wrong to.

    applies = {
        repairs.ALPACA: "instruction" in names,
        repairs.CONVERSATIONS: "conversations" in names and not sharegpt,
        repairs.RENAMED: _renamed(names, settings),
        repairs.SPARE_COLUMN: _has_misleading_column(table, kind, names, settings),
        repairs.AS_MESSAGE: bool(plain_columns) and "instruction" not in names,
    }
    made = tuple(label for label, needed in applies.items() if needed)
    if sharegpt and not made and "conversations" not in names:
        made = (repairs.SHAREGPT,)
    return Shape(kind=kind, names=names, native=not made, repairs=made, plain_columns=plain_columns)


def _kind_of(table: pa.Table, names: dict[str, str], settings: ShapeSettings) -> tuple[Kind, tuple[str, ...]]:
    if "instruction" in names:
        return ("chat_pairs", ("output",)) if settings.has_chat_template else ("text_pairs", ())
    if "prompt" in names:
        plain_columns = tuple(key for key in ("prompt", "completion") if not holds_messages(table, names[key]))
        return ("text_pairs", ()) if len(plain_columns) == 2 else ("chat_pairs", plain_columns)
    return ("text" if "text" in names else "chat"), ()


def _tokenized_shape(table: pa.Table, names: dict[str, str], settings: ShapeSettings) -> Shape:
    unwanted = MASKS if "labels" in names else MASKS[1:] if settings.completion_only_loss is False else ()
    names = {key: name for key, name in names.items() if key not in unwanted}
    has_pairs = {"prompt", "completion"} <= set(table.column_names)
    ignored_by_trl = MASKS[2:] if settings.completion_only_loss or has_pairs else MASKS[1:]
    new_masks = tuple(key for key in ignored_by_trl if key in names)
    made = (repairs.RENAMED,) if _renamed(names, settings) else ()
    return Shape(kind="tokenized", names=names, native=not (made or new_masks), repairs=made, new_masks=new_masks)


def _renamed(names: dict[str, str], settings: ShapeSettings) -> bool:
    return any(name != (settings.text_field if key == "text" else key) for key, name in names.items())


def _has_misleading_column(table: pa.Table, kind: Kind, names: dict[str, str], settings: ShapeSettings) -> bool:
    """Whether a column that is not read would send stock TRL down the wrong branch."""
    spare = set(table.column_names) - set(names.values())
    if "prompt" in spare or (kind == "text_pairs" and settings.text_field in spare):
        return True
    if kind == "text" and names["text"] == "prompt":
        return True
    return any(holds_messages(table, name) != (kind in ("chat", "chat_pairs")) for name in spare & set(_TRL_KEYS))
