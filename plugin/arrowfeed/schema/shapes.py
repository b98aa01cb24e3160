"""Which columns hold the examples, and in what shape.

The first layout whose columns are all there wins, in stock TRL's order. Names as TRL spells them are tried before
names in another letter case or of another dialect, so whatever TRL can read is read its way.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import IMAGE_REFS, IMAGE_TOKENS, TRACE
from arrowfeed.core.notes import Notes
from arrowfeed.schema import repairs
from arrowfeed.schema.alpaca import as_plain_text, read_requests, with_history
from arrowfeed.schema.columns.extras import (
    ENDING_COLUMNS,
    reject_cut_off,
    weight_column,
    with_reasoning,
    with_variables,
)
from arrowfeed.schema.columns.first_rows import (
    first_messages,
    first_roles,
    first_values,
    folded,
    holds_messages,
    quotes_messages,
    unquoted,
    wraps_messages,
)
from arrowfeed.schema.columns.layouts import CHAT_EXTRAS, ColumnError, find_layout
from arrowfeed.schema.columns.logs import refuse_logs
from arrowfeed.schema.columns.suggestions import with_suggestion
from arrowfeed.schema.columns.unread import ends_with_questions, notice_quoted_messages, unread_columns
from arrowfeed.schema.examples import Chats, Conversations, Examples, TextPairs, Texts, Tokenized
from arrowfeed.schema.in_loss import left_out_in_part
from arrowfeed.schema.messages import as_messages, join_conversations, read_messages, unwrap, with_system
from arrowfeed.schema.placeholders import filling_columns, reject_placeholders
from arrowfeed.schema.template_inputs import describes_tools, read_template_kwargs, read_tools
from arrowfeed.schema.tokenized import MASKS, read_tokenized
from arrowfeed.schema.turns import read_plain_text
from arrowfeed.schema.unused import account_for_left_out
from arrowfeed.schema.values import TEXT, BadValue, Reading, read_texts

ExampleKind = Literal["text", "text_pairs", "chat", "chat_pairs", "tokenized"]
_CHAT_KEYS = ("messages", "conversations", "prompt", "completion", "output")
# TRL decides whether data is conversational by looking at one of these, whichever a set yields first.
_TRL_KEYS = ("prompt", "completion", "chosen", "rejected", "messages")
# An `answer` beside a prompt is as often the bare result that a reward function checks.
_REPLIES = ("response", "completion", "output", "reply")
_READ_WITH_TOKENS = ("seq_lengths", IMAGE_REFS, IMAGE_TOKENS)
_SUGGESTED = (("prompt", "completion"), ("messages",), ("text",))

GLUED = (
    "the prompt and its answer are joined as plain text, without the tokenizer's chat template. "
    "For a user's and an assistant's turn, set as_chat=True"
)
NO_TURNS = "as_chat=True has no effect, because the text is not divided into a prompt and an answer"


@dataclass(frozen=True, kw_only=True)
class ShapeSettings:
    text_field: str = "text"
    columns: Mapping[str, str] | None = None
    """The user's column for each canonical name."""
    is_evaluation: bool = False
    """Then `columns` applies only as far as the table has them, since it was written for the training data."""
    as_chat: bool = False
    has_chat_template: bool = True
    completion_only_loss: bool | None = None
    """As the user set it: None honours supplied masks, False does not."""
    template_variables: tuple[str, ...] = ()
    """Those of `TEMPLATE_VARIABLES` that the chat template reads."""
    kept: tuple[str, ...] = ()
    """The columns that the user's own loss reads."""
    weight: str | None = None
    """The column that `columns` names as the rows' weight. `detected` moves it here."""
    suggests: bool = True
    """Whether an error suggests a mapping, which takes longer than finding a shape."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What the shapes of supervised and of preference data have in common."""

    names: dict[str, str]
    """The user's column for each canonical name that is read."""
    native: bool
    """Whether stock TRL reads these columns this way."""
    repairs: tuple[str, ...] = ()
    """The repairs that apply to every row."""
    notices: tuple[str, ...] = ()
    """What is noticed about every row."""
    unread: tuple[str, ...] = ()
    """The other columns, which the report accounts for."""
    weight: str | None = None
    """The column in which 0 leaves a row out."""
    weighs: bool = False
    """Whether the other values of that column multiply the row's loss."""
    ending: str | None = None
    """The column that says why the answer's generation ended."""
    variables: tuple[str, ...] = ()
    """The columns that set the template variable of their name."""

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.names.values()))

    @property
    def inputs(self) -> tuple[str, ...]:
        """Return the columns that can change a row's tokens, or whether it has any."""
        return (
            *self.columns,
            *self.variables,
            *filter(None, [self.weight, self.ending]),
            *filling_columns(self.unread),
        )

    @property
    def applied(self) -> tuple[str, ...]:
        """Return the columns that prepared rows must not keep, or they would be weighted twice if prepared again."""
        return (self.weight,) if self.weight and self.weighs else ()

    def settings(self) -> dict[str, Any]:
        """Return all of the shape that can change the tokens, as JSON values."""
        # A stream's checkpoint compares this value, so a field that earlier releases lacked appears only if it is set.
        values = asdict(self, dict_factory=lambda pairs: dict(pair for pair in pairs if pair != ("weighs", False)))
        return {name: value for name, value in values.items() if name != "unread"}

    def start_reading(self, table: pa.Table, notes: Notes, takes_images: bool) -> Reading:
        reading = Reading(table, notes, takes_images=takes_images)
        for label in self.repairs:
            reading.repair(label)
        for label in self.notices:
            reading.notice(label)
        return reading

    def finish_reading(self, reading: Reading, sides: Sequence[Any]) -> list[Any]:
        """Apply and check what concerns the row as a whole. `sides` has its example, or one for each answer."""
        sides, filling, rows = list(sides), filling_columns(self.unread), np.arange(reading.rows)
        for at, side in enumerate(sides):
            if isinstance(side, Chats):
                chats = with_variables(reading, side.conversations, self.variables)
                reject_placeholders(
                    reading, chats.contents, chats.owners, filling, is_asked=~chats.has_role("assistant")
                )
                sides[at] = replace(side, conversations=chats)
            elif isinstance(side, TextPairs):
                reject_placeholders(reading, side.prompts, rows, filling, is_asked=np.ones(reading.rows, bool))
                reject_placeholders(reading, side.completions, rows, filling, is_asked=np.zeros(reading.rows, bool))
            elif isinstance(side, Texts):
                reject_placeholders(reading, side.texts, rows, filling, is_asked=None)
        account_for_left_out(reading, [side.conversations for side in sides if isinstance(side, Chats)])
        return sides


def with_other_columns(shape: Any, table: pa.Table, settings: ShapeSettings, used: Sequence[str] = ()) -> Any:
    """Tell the shape of the table's other columns. The trainer itself reads those that are `used`."""
    others = unread_columns(table.column_names, [*shape.columns, *used, TRACE])
    variables = tuple(name for name in others if name in settings.template_variables and shape.is_conversational)
    if settings.weight in (*shape.columns, *used):
        raise DataError(
            f"dataset_columns maps 'weight' to {settings.weight!r}, which is also trained on. Map a copy of it."
        )
    weight = settings.weight or weight_column(table.select(others))
    has_one_answer = shape.kind not in ("text", "tokenized") and "chosen" not in shape.names
    ending = next((name for name in others if name in ENDING_COLUMNS and has_one_answer), None)
    unread = tuple(name for name in others if name not in (*variables, weight, ending, *settings.kept))
    return replace(
        shape, unread=unread, weight=weight, weighs=bool(settings.weight), ending=ending, variables=variables
    )


@dataclass(frozen=True, kw_only=True)
class ExampleShape(Shape):
    kind: ExampleKind
    plain_columns: tuple[str, ...] = ()
    """The side of a conversational pair that is only text."""
    wrappers: tuple[str, ...] = ()
    """The user's columns whose cells are objects with the messages inside."""
    new_masks: tuple[str, ...] = ()
    """The supplied masks that stock TRL would ignore."""

    @property
    def is_conversational(self) -> bool:
        return self.kind in ("chat", "chat_pairs")

    @property
    def could_be_chat(self) -> bool:
        return GLUED in self.notices

    def read(self, table: pa.Table, notes: Notes, *, takes_images: bool = False) -> Examples:
        reading = self.start_reading(table, notes, takes_images)
        [examples] = self.finish_reading(reading, [self.read_into(reading)])
        reject_cut_off(reading, self.ending)
        if isinstance(examples, Chats) and (left_out := left_out_in_part(examples.conversations)).any():
            reading.repair(repairs.WEIGHT, examples.conversations.owners[left_out])
        reading.count()
        return examples

    def read_into(self, reading: Reading) -> Examples:
        """Read the examples for a caller that reads more of the same rows, and counts the repairs itself."""
        names = self.names
        for column in reversed(dict.fromkeys(self.wrappers)):
            names = unwrap(reading, column, names)
        if self.kind == "tokenized":
            return read_tokenized(reading, names, self.new_masks)
        if self.kind == "text":
            return Texts(self._texts(reading, "text"))
        if self.kind == "chat":
            return _finished(reading, Chats(self._opening(reading, names)), names)
        answer = "output" if "output" in names else "completion"
        if self.kind == "text_pairs":
            alone = names.keys() == {"prompt", "completion"}
            prompts = self._texts(reading, "prompt") if alone else as_plain_text(self._opening(reading, names))
            return emptied(reading, TextPairs(prompts, self._texts(reading, answer)))
        opening = self._opening(reading, names)
        whole = join_conversations([opening, self._messages(reading, names, answer, "assistant")])
        return _finished(reading, Chats(whole, opening.lengths), names)

    def _texts(self, reading: Reading, key: str) -> pa.LargeStringArray:
        notice_quoted_messages(reading, self.names[key])
        return read_texts(reading, self.names[key])

    def _opening(self, reading: Reading, names: dict[str, str]) -> Conversations:
        """Return the prompt or the whole chat, after its system message and its history."""
        if "instruction" in names:
            messages = read_requests(reading, names)
        else:
            key = next(key for key in ("prompt", "messages", "conversations") if key in names)
            messages = self._messages(reading, names, key, "user" if key == "prompt" else "assistant")
        if "history" in names:
            messages, rows = with_history(reading, messages, names["history"])
            reading.repair(repairs.HISTORY_COLUMN, rows & ("instruction" not in names))
        return with_system(reading, messages, names["system"]) if "system" in names else messages

    def _messages(self, reading: Reading, names: dict[str, str], key: str, role: str) -> Conversations:
        if key in self.plain_columns or self.kind == "text_pairs":
            return as_messages(role, read_texts(reading, names[key]))
        return reading.once(read_messages, names[key])


def _finished(reading: Reading, chats: Chats, names: dict[str, str]) -> Chats:
    """Add the reasoning, the tools and the template variables that have columns of their own."""
    conversations = chats.conversations
    if "reasoning" in names:
        conversations = with_reasoning(reading, conversations, names["reasoning"])
    if "tools" in names:
        conversations = replace(conversations, tools=read_tools(reading, names["tools"]))
    if "chat_template_kwargs" in names:
        kwargs = read_template_kwargs(reading, names["chat_template_kwargs"])
        conversations = replace(conversations, template_kwargs=kwargs)
    return emptied(reading, Chats(conversations, chats.prompt_lengths))


def emptied(reading: Reading, examples: Any) -> Any:
    """Return the examples with nothing in the rows that have been rejected so far."""
    if not reading.notes.faults:
        return examples
    usable = reading.usable
    match examples:
        case TextPairs(prompts, completions):
            return TextPairs(*(pc.if_else(usable, texts, pa.scalar("", TEXT)) for texts in (prompts, completions)))
        case Chats(conversations, prompt_lengths):
            kept = conversations.first(conversations.lengths * usable)
            return Chats(kept, None if prompt_lengths is None else prompt_lengths * usable)
        case Tokenized(ids):  # Only the sides of reward data get here, and those have no labels.
            return Tokenized(ids.slice_rows(0, ids.lengths * usable))


def detect_shape(table: pa.Table, settings: ShapeSettings) -> ExampleShape:
    """`table` holds the first rows. Raises DataError if no shape fits."""
    return detected(table, settings, _detect, _SUGGESTED)


def with_weight_apart(settings: ShapeSettings, table: pa.Table) -> ShapeSettings:
    """Take the weight out of the mapping, since it is no part of a layout. Evaluation needs none."""
    mapping = dict(settings.columns or {})
    for key in (key for key in mapping if key != "weight" and "weight" in key.lower()):
        raise DataError(f"dataset_columns has the key {key!r}. For the weight of each row, the key is 'weight'.")
    if (weight := mapping.pop("weight", None)) is None:
        return settings
    if weight not in table.column_names and not settings.is_evaluation:
        raise DataError(f"dataset_columns maps 'weight' to {weight!r}, but the columns are {table.column_names}.")
    return replace(settings, columns=mapping, weight=weight if weight in table.column_names else None)


def detected(
    table: pa.Table, settings: ShapeSettings, detect: Callable[..., Any], suggested: Sequence[tuple[str, ...]]
) -> Any:
    """Return what `detect` finds. Its error gets a mapping to suggest, for one of the `suggested` sets of parts."""
    settings = with_weight_apart(settings, table)
    refuse_logs(table, settings.columns, settings.text_field)
    if settings.as_chat and not settings.has_chat_template:
        raise DataError("as_chat=True needs a chat template, but the tokenizer has none. Give it one, or turn it off.")
    mapping = settings.columns or {}

    def under(columns: Mapping[str, str]) -> Any:
        # Mapping what only a chat has asks for one.
        as_chat = settings.as_chat or (settings.has_chat_template and any(key in mapping for key in CHAT_EXTRAS))
        return detect(table, replace(settings, columns=columns, as_chat=as_chat))

    try:
        return under(mapping)
    except ColumnError as error:
        for columns in (error.mapping, {}) if settings.is_evaluation else ():
            with suppress(ColumnError):
                if columns != mapping:
                    return under(columns)
        raise with_suggestion(error, table, suggested if settings.suggests else (), under) from None


def _detect(table: pa.Table, settings: ShapeSettings) -> ExampleShape:
    names = find_layout(table, settings.text_field, settings.columns or {})
    if "input_ids" in names:
        return with_other_columns(_tokenized_shape(table, names, settings), table, settings, _READ_WITH_TOKENS)
    if settings.as_chat and "text" in names and quotes_messages(table, names["text"]):
        names = {"messages": names["text"]}
    names = _with_answer_column(table, names)
    shape = shape_of(table, names, settings)
    applies = {
        repairs.RENAMED: is_renamed(shape.names, settings),
        repairs.SPARE_COLUMN: _has_misleading_column(table, shape, settings),
    }
    made = tuple(label for label, needed in applies.items() if needed)
    shape = replace(shape, native=shape.native and not made, repairs=shape.repairs + made)
    return with_other_columns(shape, table, settings)


def _with_answer_column(table: pa.Table, names: dict[str, str]) -> dict[str, str]:
    """Messages that end with the question are a prompt, if a column beside them is plainly the reply."""
    key = next((key for key in ("messages", "conversations") if key in names), None)
    replies = [name for name in table.column_names if folded(name) in _REPLIES and name not in names.values()]
    if key is None or len(replies) != 1 or not ends_with_questions(table, names[key]):
        return names
    if not any(isinstance(value, str | list | dict) and value for value in first_values(table, replies[0])):
        return names
    return {"prompt": names[key], "completion": replies[0]} | {part: names[part] for part in names if part != key}


def shape_of(table: pa.Table, names: dict[str, str], settings: ShapeSettings) -> ExampleShape:
    """Return the shape of text or chats in these columns, whatever they are called and whatever others there are."""
    kind, plain_columns = _kind_of(table, names, settings)
    names = {key: name for key, name in names.items() if _is_read(table, key, names, kind, plain_columns, settings)}
    chats = [names[key] for key in _CHAT_KEYS if key in names and key not in plain_columns] * ("chat" in kind)
    firsts = [message for name in chats for message in first_messages(table, name, quoted=True)[:1]]
    sharegpt = any(key.lower() == "from" for message in firsts for key in message)
    wrappers = tuple(filter(partial(wraps_messages, table), chats))
    applies = {
        repairs.ALPACA: "instruction" in names,
        repairs.CONVERSATIONS: "conversations" in names and not sharegpt,
        repairs.AS_MESSAGE: bool(plain_columns) and "instruction" not in names,
        repairs.WRAPPER: bool(wrappers),
    }
    made = tuple(label for label, needed in applies.items() if needed)
    is_question = kind == "text_pairs" and names.get("prompt", "prompt").strip().lower() != "prompt"
    noticed = {GLUED: is_question and settings.has_chat_template, NO_TURNS: kind == "text" and settings.as_chat}
    return ExampleShape(
        kind=kind,
        names=names,
        native=_are_lists(table, chats) and not made and (not sharegpt or "conversations" in names),
        repairs=made,
        notices=tuple(label for label, needed in noticed.items() if needed),
        plain_columns=plain_columns,
        wrappers=wrappers,
    )


def _is_read(
    table: pa.Table,
    key: str,
    names: dict[str, str],
    kind: ExampleKind,
    plain_columns: tuple[str, ...],
    settings: ShapeSettings,
) -> bool:
    if key not in CHAT_EXTRAS:
        return True
    is_mapped = key in (settings.columns or {})
    if key == "reasoning":  # Such a column may as well hold a judge's.
        return is_mapped and "chat" in kind
    if key in ("tools", "chat_template_kwargs"):
        is_meant = is_mapped or names[key].strip().lower() == key
        return "chat" in kind and (is_meant or _parses(table, names[key], describes_tools))
    if key == "history":  # Beside a list of messages, it may well repeat them.
        return is_mapped or "instruction" in names or "prompt" in plain_columns
    return is_mapped or (("chat" in kind or "instruction" in names) and _parses(table, names[key], read_plain_text))


def _parses(table: pa.Table, name: str, read: Callable[[Any], Any]) -> bool:
    """A column with such a name may be metadata instead, if none of its first filled cells can be read."""
    values = [value for value in first_values(table, name) if unquoted(value)]
    for value in values:
        with suppress(BadValue):
            if read(value):
                return True
    return not values


def _kind_of(table: pa.Table, names: dict[str, str], settings: ShapeSettings) -> tuple[ExampleKind, tuple[str, ...]]:
    if "instruction" in names:
        if holds_messages(table, names["output"]):
            return "chat_pairs", ()
        return ("chat_pairs", ("output",)) if settings.has_chat_template else ("text_pairs", ())
    if "prompt" not in names:
        return ("text" if "text" in names else "chat"), ()
    sides = ("prompt", "completion")
    listed = [key for key in sides if holds_messages(table, names[key])]
    quoted = [key for key in sides if quotes_messages(table, names[key])]
    # One side alone may well be JSON that the model is to read or write. Both are chats in the cells of a CSV.
    if len(quoted) == 2:
        return "chat_pairs", ()
    if not (listed or settings.as_chat):
        return "text_pairs", ()
    listed += [key for key in quoted if key == "prompt" or first_roles(table, names[key])[:1] == ["assistant"]]
    return "chat_pairs", tuple(key for key in sides if key not in listed)


def _tokenized_shape(table: pa.Table, names: dict[str, str], settings: ShapeSettings) -> ExampleShape:
    unwanted = MASKS if "labels" in names else MASKS[1:] if settings.completion_only_loss is False else ()
    names = {key: name for key, name in names.items() if key not in unwanted}
    has_pairs = {"prompt", "completion"} <= set(table.column_names)
    ignored_by_trl = MASKS[2:] if settings.completion_only_loss or has_pairs else MASKS[1:]
    new_masks = tuple(key for key in ignored_by_trl if key in names)
    made = (repairs.RENAMED,) if is_renamed(names, settings) else ()
    native = not (made or new_masks) and _are_lists(table, names.values())
    return ExampleShape(kind="tokenized", names=names, native=native, repairs=made, new_masks=new_masks)


def _are_lists(table: pa.Table, columns: Iterable[str]) -> bool:
    return not any(isinstance(value, str | dict) for name in columns for value in first_values(table, name))


def is_renamed(names: dict[str, str], settings: ShapeSettings) -> bool:
    return any(name != (settings.text_field if key == "text" else key) for key, name in names.items())


def _has_misleading_column(table: pa.Table, shape: ExampleShape, settings: ShapeSettings) -> bool:
    """Return whether a column that is not read would send stock TRL down the wrong branch."""
    spare = set(table.column_names) - set(shape.columns)
    if "prompt" in spare or (shape.kind == "text_pairs" and settings.text_field in spare):
        return True
    return (shape.kind == "text" and shape.names["text"] == "prompt") or has_other_kind(table, shape, spare)


def has_other_kind(table: pa.Table, shape: ExampleShape, spare: set[str]) -> bool:
    """Return whether a spare column could make stock TRL take chats for plain text, or the reverse."""
    return any(holds_messages(table, name) != shape.is_conversational for name in spare & set(_TRL_KEYS))
