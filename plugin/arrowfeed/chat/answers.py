"""What would be wrong with training on a conversation's answers, whatever format they came from.

It is judged on the outline, so once for all the rows that share it.
"""

import re
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from arrowfeed.chat.bound import BoundTemplate
from arrowfeed.chat.outlines import Hole, Outline
from arrowfeed.chat.probes import labels_in
from arrowfeed.chat.template import Message
from arrowfeed.schema.think_blocks import CLOSING, OPENING

IN_A_ROW = (
    "two assistant turns stand in a row, so the model learns to stop and then to answer again. "
    "If they are one reply, join them"
)
UNLABELLED_REASONING = (
    "reasoning is in the tokens but is not trained, because the chat template's {% generation %} blocks leave it out. "
    "To train it, use a template whose blocks include it"
)

_AFTER_A_BLOCK = re.compile(rf"{CLOSING}\s*{OPENING}\s*\d+")


class Wrong(NamedTuple):
    """The clauses of a bad row."""

    cause: str
    fix: str


def wrong_answer(outline: Outline, bound: BoundTemplate, text: str, written: Collection[str]) -> Wrong | None:
    """Return the first fault of an answer that is trained. `text` is the outline's, and `written` its labels."""
    after_a_closed_block = labels_in(" ".join(_AFTER_A_BLOCK.findall(text)))
    for at in outline.answers:
        message, number = outline.messages[at], at + 1
        if not _says_something(message, written):
            what = "has reasoning but no answer" if reasoning_of(message) else "is an empty answer"
            return Wrong(f"message {number} {what}, so the model would learn to stop there", "fill it in or remove it")
        if bound.switch_turned_off and any(label in written for label in reasoning_of(message)):
            return Wrong(
                f"message {number} has reasoning, but `{bound.switch_turned_off}` turns thinking off in its prompt",
                "turn thinking on for the row, or remove the reasoning",
            )
        if after_a_closed_block and after_a_closed_block & reasoning_of(message):
            return Wrong(
                f"message {number} has reasoning, but the chat template closes the reasoning before it",
                "take out of its prompt whatever turns thinking off, or remove the reasoning",
            )
    for at, (first, second) in enumerate(pairwise(outline.messages)):
        if first["role"] == second["role"] == "assistant" and first.get("tool_calls") and at + 1 in outline.answers:
            return Wrong(
                f"messages {at + 1} and {at + 2} are assistant turns in a row, with no result of the first one's calls",
                "add the result, or make them one message",
            )
    return None


def doubts_about_answers(
    outline: Outline, bound: BoundTemplate, written: Collection[str], *, by_spans: bool
) -> list[str]:
    """Return what may well be intended. `by_spans` says that only the template's spans are trained."""
    doubts = []
    if any(at > 0 and outline.messages[at - 1]["role"] == "assistant" for at in outline.answers):
        doubts.append(IN_A_ROW)
    reasoning = (label for at in outline.answers for label in reasoning_of(outline.messages[at]))
    if by_spans and bound.leaves_reasoning_unlabelled and any(label in written for label in reasoning):
        doubts.append(UNLABELLED_REASONING)
    return doubts


def lost_from_answer(hole: Hole, outline: Outline) -> Wrong | None:
    """Return the fault, if the template leaves out a call or some of the text of an answer that is trained."""
    if hole.message not in outline.answers:
        return None
    if hole.path[0] == "tool_calls":
        what = "a tool call" if hole.path[-1] == "name" and "arguments" not in hole.path else "arguments of a tool call"
        return Wrong(
            f"the chat template leaves out {what} in message {hole.message + 1}, so the model would learn to omit it",
            "set `chat_template_path` to a template that writes all the calls",
        )
    if hole.path[0] == "content" and not outline.messages[hole.message].get("tool_calls"):
        return Wrong(
            f"the chat template cuts the text of message {hole.message + 1}",
            f"give the answer one {OPENING} block at most, at its start, or use another chat template",
        )
    return None


def _says_something(message: Message, written: Collection[str]) -> bool:
    if message.get("content") or message.get("tool_calls"):
        return True
    others = [value for key, value in message.items() if key not in ("role", "content", "reasoning_content", "name")]
    return any(label in written for label in labels_in(str(others)))


def reasoning_of(message: Message) -> set[str]:
    content = message.get("content")
    block = content.partition(CLOSING)[0] if isinstance(content, str) and CLOSING in content else ""
    return labels_in(block + (message.get("reasoning_content") or ""))
