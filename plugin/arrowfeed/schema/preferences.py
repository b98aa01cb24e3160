"""Preference data: a chosen and a rejected answer, or one answer with a label.

Each answer is read as a supervised prompt and completion, so every shape and repair of those applies here too.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import as_mask, is_valid, values_of
from arrowfeed.schema import repairs
from arrowfeed.schema.columns.extras import reject_cut_off
from arrowfeed.schema.examples import Chats, Conversations, Examples, TextPairs, Texts, Tokenized
from arrowfeed.schema.in_loss import has_other_weight, left_out_in_part
from arrowfeed.schema.messages import join_conversations
from arrowfeed.schema.prompts import shared_messages, split_texts
from arrowfeed.schema.shapes import ExampleShape, Shape, emptied
from arrowfeed.schema.values import FILL_IT_IN, TEXT, BadValue, Reading, read_flag

Method = Literal["dpo", "kto", "reward"]
Answers = TextPairs | Chats | Tokenized
"""Chats always have `prompt_lengths`. Only reward data can be tokenized."""


@dataclass(frozen=True)
class Preferred:
    """Both are of one type, with the same prompts. Reward data without a prompt column has empty prompts."""

    chosen: Answers
    rejected: Answers


@dataclass(frozen=True)
class Labelled:
    answers: Answers
    labels: np.ndarray
    """True where the answer is desirable."""


@dataclass(frozen=True, kw_only=True)
class PreferenceShape(Shape):
    """Made by `preference_shapes.detect_preferences`."""

    method: Method
    sides: tuple[ExampleShape, ...]
    """How to read the chosen and the rejected answer, or the labelled one."""

    @property
    def kind(self) -> str:
        return "tokenized" if self.sides[0].kind == "tokenized" else "preferences"

    @property
    def is_paired(self) -> bool:
        return len(self.sides) == 2

    @property
    def is_conversational(self) -> bool:
        return self.sides[0].is_conversational

    @property
    def could_be_chat(self) -> bool:
        return self.sides[0].could_be_chat

    def read(self, table: pa.Table, notes: Notes, *, takes_images: bool = False) -> Preferred | Labelled:
        """Return one entry per input row, empty where it was rejected."""
        reading = self.start_reading(table, notes, takes_images)
        answers = self._with_prompts(reading, [side.read_into(reading) for side in self.sides])
        answers = [self._unweighted(reading, each) if isinstance(each, Chats) else each for each in answers]
        answers = self.finish_reading(reading, answers)
        labels = None if self.is_paired else _read_labels(reading, self.names["label"])
        if labels is not None:
            reject_cut_off(reading, self.ending, labels)
        answers = [emptied(reading, each) for each in answers]  # A side does not know of the other side's faults.
        reading.count()
        return Preferred(*answers) if labels is None else Labelled(answers[0], labels & reading.usable)

    def _with_prompts(self, reading: Reading, sides: list[Examples]) -> list[Any]:
        column = self.sides[0].columns[0]
        match sides:
            case [Texts(chosen), Texts(rejected)] if self.method == "reward":
                return [TextPairs(pa.repeat(pa.scalar("", TEXT), reading.rows), texts) for texts in (chosen, rejected)]
            case [Texts(chosen), Texts(rejected)]:
                return split_texts(reading, chosen, rejected)
            case [Chats(whole, None), Chats(answer, None)] if repairs.REJECTED_ANSWER in self.repairs:
                return _with_other_answer(reading, whole, answer, column)
            case [Chats(first, None), Chats(second, None)] if self.method == "reward":
                return [Chats(side, np.zeros(reading.rows, np.int64)) for side in (first, second)]
            case [Chats(first, None), Chats(second, None)]:
                shared = shared_messages(first, second)
                cause = "the two conversations do not start with the same message, so there is no prompt"
                reading.reject(shared == 0, column, cause, "start both with the prompt, or add a prompt column")
                return [Chats(first, shared), Chats(second, shared)]
            case [Chats(_, None) as labelled]:
                return [_last_as_completion(reading, labelled, column)]
        return sides

    def _unweighted(self, reading: Reading, chats: Chats) -> Chats:
        """These losses cover whole answers and no prompt, so a weight either changes nothing or cannot be honoured."""
        conversations = chats.conversations
        if conversations.weights is None and conversations.part_weights is None:
            return chats
        if self.method != "reward" and chats.prompt_lengths is not None:
            answers = conversations.after(chats.prompt_lengths)
            untrained = answers.owners[left_out_in_part(answers)]
            cause = "a message or a part of the answer has weight 0, but preference training scores whole answers"
            reading.notes.reject(untrained, column=None, cause=cause, fix="remove the weight")
        if chats.prompt_lengths is not None:
            scored = conversations if self.method == "reward" else conversations.after(chats.prompt_lengths)
            cause = "a message or a part has a weight, but preference training scores whole answers"
            fix = 'remove it. To weight the whole row, map a column to "weight" in `dataset_columns`'
            reading.notes.reject(scored.owners[has_other_weight(scored)], column=None, cause=cause, fix=fix)
        return replace(chats, conversations=replace(conversations, weights=None, part_weights=None))


def _with_other_answer(reading: Reading, whole: Conversations, answer: Conversations, column: str) -> list[Chats]:
    """As in ms-swift, the rejected answer takes the place of all that follows the last user's message."""
    asked, users = np.zeros(len(whole), np.int64), np.flatnonzero(whole.has_role("user"))
    np.maximum.at(asked, whole.owners[users], users - whole.offsets[whole.owners[users]] + 1)
    cause = "the messages are not a prompt followed by the chosen answer"
    reading.reject((asked == 0) | (asked == whole.lengths), column, cause, "end them with that answer")
    return [Chats(whole, asked), Chats(join_conversations([whole.first(asked), answer]), asked)]


def _last_as_completion(reading: Reading, chats: Chats, column: str) -> Chats:
    conversations = chats.conversations
    cause = "the messages are not a prompt followed by an assistant's answer"
    reading.reject(
        ~conversations.ends_with_reply("assistant"), column, cause, "end them with the answer that the label is about"
    )
    return Chats(conversations, np.maximum(conversations.lengths - 1, 0))


def _read_labels(reading: Reading, name: str) -> np.ndarray:
    column = reading.column(name)
    reading.reject(~is_valid(column), name, "the label is null", FILL_IT_IN)
    if pa.types.is_boolean(column.type):
        return as_mask(column)
    values = values_of(column)
    reading.repair(repairs.TEXT_LABEL, np.array([isinstance(value, str) for value in values], bool))
    return np.array(reading.each(name, values, range(reading.rows), _label), bool)


def _label(value: Any) -> bool:
    if (label := read_flag(value)) is None:
        raise BadValue(f"the label is {value!r:.40}", "use true for a desirable answer and false for another")
    return label
