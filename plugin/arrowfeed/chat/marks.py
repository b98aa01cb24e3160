"""The trained parts of a text, from the template's `{% generation %}` blocks."""

from functools import partial
from operator import is_
from typing import Any, NamedTuple

from arrowfeed.chat.template import Mark, Message, Transcript

UNKNOWN = -1
"""In place of a message's index: trained, but the template does not show for which answer."""


class Part(NamedTuple):
    """Some text, and the index of the answer that it is trained for, if it is trained."""

    text: Any
    answer: int | None = None


quick_part = partial(tuple.__new__, Part)  # Three times as quick as `Part(...)`.


def marked_parts(transcript: Transcript) -> list[Part]:
    # Some templates pass through an empty block for every message.
    marks = [mark for mark in transcript.marks if is_answer(mark[2][1]) or mark[1]]
    blocks, join, answers = transcript.blocks, transcript.join, _answers_of_marks(marks, transcript.messages)
    parts: list[Any] = []
    done = 0
    for (start, text, _), answer in zip(marks, answers, strict=True):
        if not done <= start < len(blocks) or blocks[start] is not text:
            return _parts_by_position(transcript, marks, answers)
        parts += quick_part((join(blocks[done:start]), None)), quick_part((text, answer))
        done = start + 1
    return [*parts, Part(join(blocks[done:]))]


def _parts_by_position(transcript: Transcript, marks: list[Mark], answers: list[int]) -> list[Part]:
    """For blocks inside a macro or another block, which transformers places after the text written so far."""
    text, positions = transcript.text, [0]
    for block in transcript.blocks:
        positions.append(positions[-1] + len(block))
    parts, done = [], 0
    for (first, written, _), answer in zip(marks, answers, strict=True):
        start = max(done, positions[first])
        stop = max(start, positions[first] + len(written))
        parts += [Part(text[done:start]), Part(text[start:stop], answer)]
        done = stop
    return [*parts, Part(text[done:])]


def _answers_of_marks(marks: list[Mark], messages: list[Message]) -> list[int]:
    """Blocks of one visit belong to one answer, and a block after the loop, such as a final EOS, to the last."""
    items: list[Any] = []
    turns, latest = [], None
    for _, _, visit in marks:
        if visit[1] is not None and visit is not latest:
            items.append(visit[1])
            latest = visit
        elif latest is None:
            items.append(None)
        turns.append(len(items) - 1)
    answers = answers_of(items, messages)
    return [UNKNOWN] * len(turns) if answers is None else list(map(answers.__getitem__, turns))


def answers_of(items: list[Any], messages: list[Message]) -> list[int] | None:
    """The index of the assistant message that each loop item stands for, if there is one item for each.

    Items that are not the messages themselves, such as copies or indices, are taken to be in the messages' order.
    """
    answers = [index for index, message in enumerate(messages) if message.get("role") == "assistant"]
    if len(items) != len(answers):
        return None
    if all(map(is_, items, map(messages.__getitem__, answers))):
        return answers
    indices = {id(messages[index]): index for index in answers}
    found = [indices[id(item)] for item in items if id(item) in indices]
    if len(found) < len(items):
        return answers
    return found if sorted(found) == answers else None


def is_answer(item: Any) -> bool:
    return isinstance(item, dict) and item.get("role") == "assistant"
