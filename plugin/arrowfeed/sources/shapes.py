"""Which columns hold the examples, and in what shape.

The first layout whose columns are all there wins, in stock TRL's order. Names as TRL spells them are tried before
names in another letter case, so whatever TRL can read is read its way.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.base.notes import Notes
from arrowfeed.sources import repairs
from arrowfeed.sources.alpaca import as_plain_text, read_alpaca_prompts
from arrowfeed.sources.cells import TEXT, Reading, read_texts
from arrowfeed.sources.conversations import Conversations
from arrowfeed.sources.examples import Chats, Examples, TextPairs, Texts
from arrowfeed.sources.layouts import CHAT_EXTRAS, find_layout, first_messages, first_values, holds_messages
from arrowfeed.sources.messages import as_messages, finished, join, read_messages, with_system
from arrowfeed.sources.tokenized import MASKS, read_tokenized

Kind = Literal["text", "text_pairs", "chat", "chat_pairs", "tokenized"]
_CHAT_KEYS = ("messages", "conversations", "prompt", "completion", "output")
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
    keeps_empty_tools: bool = False
    """Whether the template gets an empty list of tools as it is, rather than None."""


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
    keeps_empty_tools: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.names.values()))

    @property
    def is_conversational(self) -> bool:
        return self.kind in ("chat", "chat_pairs")

    def read(self, table: pa.Table, notes: Notes) -> Examples:
        reading = Reading(table, notes)
        for label in self.repairs:
            reading.repair(label)
        examples = self.read_into(reading)
        reading.count_repairs()
        return examples

    def read_into(self, reading: Reading) -> Examples:
        """For a caller that reads more of the same rows, and counts the repairs itself."""
        if self.kind == "tokenized":
            return read_tokenized(reading, self.names, self.new_masks)
        if self.kind == "text":
            return Texts(read_texts(reading, self.names["text"]))
        if self.kind == "chat":
            key = "messages" if "messages" in self.names else "conversations"
            return Chats(finished(reading, self._opening(reading, key), self.names, self.keeps_empty_tools))
        alpaca = read_alpaca_prompts(reading, self.names) if "instruction" in self.names else None
        answer = "completion" if alpaca is None else "output"
        if self.kind == "text_pairs":
            texts = self._plain_prompts(reading) if alpaca is None else as_plain_text(alpaca)
            return TextPairs(*emptied(reading, texts, read_texts(reading, self.names[answer])))
        prompts = self._opening(reading, "prompt") if alpaca is None else alpaca
        whole = join([prompts, self._messages(reading, answer, "assistant")])
        conversations = finished(reading, whole, self.names, self.keeps_empty_tools)
        return Chats(conversations, prompts.lengths * reading.usable)

    def _plain_prompts(self, reading: Reading) -> pa.LargeStringArray:
        texts = read_texts(reading, self.names["prompt"])
        if "system" not in self.names:
            return texts
        return as_plain_text(with_system(reading, as_messages("user", texts), self.names["system"]))

    def _opening(self, reading: Reading, key: str) -> Conversations:
        conversations = self._messages(reading, key, "user")
        return with_system(reading, conversations, self.names["system"]) if "system" in self.names else conversations

    def _messages(self, reading: Reading, key: str, role: str) -> Conversations:
        if key in self.plain_columns:
            return as_messages(role, read_texts(reading, self.names[key]))
        return read_messages(reading, self.names[key])


def emptied(reading: Reading, *columns: pa.LargeStringArray) -> Iterator[pa.LargeStringArray]:
    for texts in columns:
        yield pc.if_else(reading.usable, texts, pa.scalar("", TEXT)) if reading.notes.faults else texts


def detect_shape(table: pa.Table, settings: ShapeSettings) -> Shape:
    """`table` holds the first rows. Raises DataError if no shape fits."""
    names = find_layout(table, settings.text_field, settings.columns or {})
    if "input_ids" in names:
        return _tokenized_shape(table, names, settings)
    shape = shape_of(table, names, settings)
    applies = {
        repairs.RENAMED: is_renamed(shape.names, settings),
        repairs.SPARE_COLUMN: _has_misleading_column(table, shape, settings),
    }
    made = tuple(label for label, needed in applies.items() if needed)
    return replace(shape, native=shape.native and not made, repairs=shape.repairs + made)


def shape_of(table: pa.Table, names: dict[str, str], settings: ShapeSettings) -> Shape:
    """The shape of text or chats in these columns, whatever they are called and whatever others there are."""
    kind, plain_columns = _kind_of(table, names, settings)
    if kind in ("text", "text_pairs"):
        names = {key: name for key, name in names.items() if key not in _TEMPLATE_INPUTS}
    chats = [names[key] for key in _CHAT_KEYS if key in names and key not in plain_columns] * ("chat" in kind)
    firsts = [(first_messages(table, name) or first_messages(table, name, quoted=True))[:1] for name in chats]
    sharegpt = any(key.lower() == "from" for first in firsts for message in first for key in message)
    if not (sharegpt or "conversations" in names or "instruction" in names or "system" in (settings.columns or {})):
        names = {key: name for key, name in names.items() if key != "system"}  # TRL ignores it, and is not wrong to.

    applies = {
        repairs.ALPACA: "instruction" in names,
        repairs.CONVERSATIONS: "conversations" in names and not sharegpt,
        repairs.AS_MESSAGE: bool(plain_columns) and "instruction" not in names,
    }
    made = tuple(label for label, needed in applies.items() if needed)
    native = (
        _are_lists(table, chats) and not made and "system" not in names and (not sharegpt or "conversations" in names)
    )
    shape = Shape(kind=kind, names=names, native=native, repairs=made, plain_columns=plain_columns)
    return replace(shape, keeps_empty_tools=settings.keeps_empty_tools)


def _kind_of(table: pa.Table, names: dict[str, str], settings: ShapeSettings) -> tuple[Kind, tuple[str, ...]]:
    if "instruction" in names:
        if holds_messages(table, names["output"]):
            return "chat_pairs", ()
        return ("chat_pairs", ("output",)) if settings.has_chat_template else ("text_pairs", ())
    if "prompt" not in names:
        return ("text" if "text" in names else "chat"), ()
    sides = ("prompt", "completion")
    # One side alone may well be JSON that the model is to read or write. Both are chats in the cells of a CSV.
    if all(first_messages(table, names[key], quoted=True) for key in sides):
        return "chat_pairs", ()
    plain_columns = tuple(key for key in sides if not holds_messages(table, names[key]))
    wants_template = settings.has_chat_template and not set(CHAT_EXTRAS).isdisjoint(settings.columns or {})
    return ("text_pairs", ()) if plain_columns == sides and not wants_template else ("chat_pairs", plain_columns)


def _tokenized_shape(table: pa.Table, names: dict[str, str], settings: ShapeSettings) -> Shape:
    unwanted = MASKS if "labels" in names else MASKS[1:] if settings.completion_only_loss is False else ()
    names = {key: name for key, name in names.items() if key not in unwanted}
    has_pairs = {"prompt", "completion"} <= set(table.column_names)
    ignored_by_trl = MASKS[2:] if settings.completion_only_loss or has_pairs else MASKS[1:]
    new_masks = tuple(key for key in ignored_by_trl if key in names)
    made = (repairs.RENAMED,) if is_renamed(names, settings) else ()
    native = not (made or new_masks) and _are_lists(table, names.values())
    return Shape(kind="tokenized", names=names, native=native, repairs=made, new_masks=new_masks)


def _are_lists(table: pa.Table, columns: Iterable[str]) -> bool:
    return not any(isinstance(value, str | dict) for name in columns for value in first_values(table, name))


def is_renamed(names: dict[str, str], settings: ShapeSettings) -> bool:
    return any(name != (settings.text_field if key == "text" else key) for key, name in names.items())


def _has_misleading_column(table: pa.Table, shape: Shape, settings: ShapeSettings) -> bool:
    """Whether a column that is not read would send stock TRL down the wrong branch."""
    spare = set(table.column_names) - set(shape.columns)
    if "prompt" in spare or (shape.kind == "text_pairs" and settings.text_field in spare):
        return True
    return (shape.kind == "text" and shape.names["text"] == "prompt") or has_other_kind(table, shape, spare)


def has_other_kind(table: pa.Table, shape: Shape, spare: set[str]) -> bool:
    """Whether stock TRL could take one of the spare columns for proof that chats are plain text, or the reverse."""
    return any(holds_messages(table, name) != shape.is_conversational for name in spare & set(_TRL_KEYS))
