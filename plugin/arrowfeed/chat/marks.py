"""The trained parts of a text, from the template's `{% generation %}` blocks."""

from typing import Any, NamedTuple

from arrowfeed.chat.template import Mark, Message, Transcript

UNKNOWN = -1
"""In place of a message's index: trained, but the template does not show for which answer."""


class Part(NamedTuple):
    """Some text, and the index of the answer that it is trained for, if it is trained."""

    text: Any
    answer: int | None = None


def marked_parts(transcript: Transcript) -> list[Part]:
    # Some templates pass through an empty block for every message.
    marks = [mark for mark in transcript.marks if is_answer(mark.visit.item) or mark.text]
    blocks, answers = transcript.blocks, _answers_of_marks(marks, transcript.messages)
    parts, done = [], 0
    for (start, text, _), answer in zip(marks, answers, strict=True):
        if not done <= start < len(blocks) or blocks[start] is not text:
            return _parts_by_position(transcript, marks, answers)
        parts += [Part(transcript.join(blocks[done:start])), Part(text, answer)]
        done = start + 1
    return [*parts, Part(transcript.join(blocks[done:]))]


def _parts_by_position(transcript: Transcript, marks: list[Mark], answers: list[int]) -> list[Part]:
    """For blocks inside a macro or another block, which transformers places after the text written so far."""
    text, positions = transcript.text, [0]
    for block in transcript.blocks:
        positions.append(positions[-1] + len(block))
    parts, done = [], 0
    for mark, answer in zip(marks, answers, strict=True):
        start = max(done, positions[mark.start])
        stop = max(start, positions[mark.start] + len(mark.text))
        parts += [Part(text[done:start]), Part(text[start:stop], answer)]
        done = stop
    return [*parts, Part(text[done:])]


def _answers_of_marks(marks: list[Mark], messages: list[Message]) -> list[int]:
    """Blocks of one visit belong to one answer, and a block after the loop, such as a final EOS, to the last."""
    items: list[Any] = []
    turns, latest = [], None
    for mark in marks:
        if mark.visit.item is not None and mark.visit is not latest:
            items.append(mark.visit.item)
            latest = mark.visit
        elif latest is None:
            items.append(None)
        turns.append(len(items) - 1)
    answers = answers_of(items, messages)
    return [UNKNOWN if answers is None else answers[turn] for turn in turns]


def answers_of(items: list[Any], messages: list[Message]) -> list[int] | None:
    """The index of the assistant message that each loop item stands for, if there is one item for each.

    Items that are not the messages themselves, such as copies or indices, are taken to be in the messages' order.
    """
    answers = [index for index, message in enumerate(messages) if is_answer(message)]
    if len(items) != len(answers):
        return None
    indices = {id(messages[index]): index for index in answers}
    found = [indices[id(item)] for item in items if id(item) in indices]
    if len(found) < len(items):
        return answers
    return found if sorted(found) == answers else None


def is_answer(item: Any) -> bool:
    return isinstance(item, dict) and item.get("role") == "assistant"
