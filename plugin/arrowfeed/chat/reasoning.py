"""Reasoning that the data writes in `<think>` tags, and the template variables that turn thinking on."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa

from arrowfeed.chat import kernels
from arrowfeed.chat.habits import ThinkBlocks
from arrowfeed.chat.kernels import PYTHON_WHITESPACE, Column
from arrowfeed.chat.markers import KEPT_AS_TEXT
from arrowfeed.core import exact_json
from arrowfeed.core.breaks import broken
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import is_valid, with_values_at
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.in_loss import answers_in_loss
from arrowfeed.schema.think_blocks import CLOSING, OPENING, never_ends, parted, with_broken_mentions, without_tags
from arrowfeed.schema.values import TEXT

BLOCK_MOVED = "think block read as reasoning"
THINKING_ON = "thinking turned on for a row with reasoning"
FOREIGN_BLOCK = (
    "a <think> block is trained as a part of the answer, since the chat template marks its reasoning in another way"
)


def with_blocks_fitted(
    conversations: Conversations, chosen: np.ndarray, blocks: ThinkBlocks, notes: Notes
) -> Conversations:
    """Give the template each reasoning once, and in the text only if it looks for it there."""
    contents, owners = Column.of(conversations.contents), conversations.owners
    chosen = chosen & conversations.has_role("assistant")
    opens, closes = chosen & _opens(contents), chosen & kernels.contains(contents, CLOSING)
    if conversations.reasoning is None and not (opens | closes).any():
        return conversations
    calls = _with_calls(conversations, opens | closes)
    _reject_unanswered(conversations, (opens | closes) & ~calls & answers_in_loss(conversations), notes)
    if blocks is ThinkBlocks.FOREIGN:
        notes.mark("noticed", FOREIGN_BLOCK, owners[opens & closes])
    if blocks in (ThinkBlocks.TEXT, ThinkBlocks.FOREIGN):
        return conversations
    reasoning = pa.nulls(len(owners), TEXT) if conversations.reasoning is None else conversations.reasoning
    # A model may go from its reasoning straight to a call, and a server then leaves the open block in the text.
    ends_in_a_call = opens & ~closes & calls
    is_misplaced = closes & (is_valid(reasoning) | (blocks is ThinkBlocks.APART))
    is_tagged = chosen & (_opens(Column.of(reasoning)) | kernels.contains(Column.of(reasoning), CLOSING))
    places, texts, thoughts = np.flatnonzero(ends_in_a_call | is_misplaced | is_tagged), {}, {}
    given_texts, given_thoughts = (column.take(places).to_pylist() for column in (conversations.contents, reasoning))
    for place, text, given in zip(places.tolist(), given_texts, given_thoughts, strict=True):
        block, answer = parted(f"{text}\n{CLOSING}" if ends_in_a_call[place] else text or "")
        thought = without_tags(given or "")
        if block and thought and block.split() != thought.split():
            cause = "an answer has a think block, and another reasoning under a key of its own"
            notes.reject([owners[place]], column=None, cause=cause, fix="keep one of them")
        elif block is not None or thought != (given or ""):
            texts[place], thoughts[place] = text and answer, thought or block
    if not texts:
        return conversations
    notes.mark("repaired", BLOCK_MOVED, owners[list(texts)])
    new_contents = with_values_at(conversations.contents, texts)
    return replace(conversations, contents=new_contents, reasoning=with_values_at(reasoning, thoughts))


def _reject_unanswered(conversations: Conversations, chosen: np.ndarray, notes: Notes) -> None:
    """Reject the rows in which one of the chosen answers is nothing but a block."""
    contents = Column.of(conversations.contents)
    ends_closed = kernels.ends_with(kernels.rstrip(contents, PYTHON_WHITESPACE), CLOSING)
    places = np.flatnonzero(chosen & (ends_closed | ~kernels.contains(contents, CLOSING)))
    rows = conversations.owners[places]
    numbers = places - conversations.offsets[rows] + 1
    for row, number, text in zip(rows, numbers, conversations.contents.take(places).to_pylist(), strict=True):
        if never_ends(text):
            cause = f"the reasoning of message {number} never ends"
            notes.reject([row], column=None, cause=cause, fix=f"add {CLOSING} and the answer, or remove the row")
        elif not parted(text)[1]:
            cause = f"message {number} has reasoning but no answer, so the model would learn to stop there"
            notes.reject([row], column=None, cause=cause, fix="fill it in or remove it")


def _opens(contents: Column) -> np.ndarray:
    if not (holds := kernels.contains(contents, OPENING)).any():
        return holds
    return kernels.starts_with(kernels.lstrip(contents, PYTHON_WHITESPACE), OPENING)


def _with_calls(conversations: Conversations, chosen: np.ndarray) -> np.ndarray:
    if conversations.extras is None or not chosen.any():
        return np.zeros(len(chosen), bool)
    return chosen & kernels.contains(Column.of(conversations.extras), '"tool_calls":')


def with_mentions_as_text(conversations: Conversations, chosen: np.ndarray, notes: Notes) -> Conversations:
    """For a template that cuts an answer at these tags. Break those that are not the ends of a block."""
    chosen, owners = chosen & conversations.has_role("assistant"), conversations.owners
    contents = Column.of(conversations.contents)
    openings, closings = (kernels.count(contents, tag) for tag in (OPENING, CLOSING))
    is_usual = (openings + closings == 0) | ((openings == 1) & (closings == 1) & _opens(contents))
    places = np.flatnonzero(chosen & ~is_usual)
    pairs = zip(places.tolist(), conversations.contents.take(places).to_pylist(), strict=True)
    texts = {place: new for place, text in pairs if (new := with_broken_mentions(text)) != text}
    notes.mark("repaired", KEPT_AS_TEXT, owners[list(texts)])
    conversations = replace(conversations, contents=with_values_at(conversations.contents, texts))
    if conversations.reasoning is None:
        return conversations
    places = np.flatnonzero(chosen & kernels.contains(Column.of(conversations.reasoning), CLOSING))
    pairs = zip(places.tolist(), conversations.reasoning.take(places).to_pylist(), strict=True)
    thoughts = {place: text.replace(CLOSING, broken(CLOSING)) for place, text in pairs}
    notes.mark("repaired", KEPT_AS_TEXT, owners[places])
    return replace(conversations, reasoning=with_values_at(conversations.reasoning, thoughts))


def reasons(conversations: Conversations, *, in_text: bool) -> np.ndarray:
    """Which rows have reasoning in an answer that is trained. `in_text` says that a think block counts."""
    found = np.zeros(len(conversations.roles), bool)
    if conversations.reasoning is not None:
        found |= kernels.has_text(kernels.lstrip(Column.of(conversations.reasoning), PYTHON_WHITESPACE))
    if in_text and (has_block := kernels.contains(Column.of(conversations.contents), CLOSING)).any():
        places = np.flatnonzero(has_block)
        found[places] |= np.array([bool(parted(text)[0]) for text in conversations.contents.take(places).to_pylist()])
    return conversations.count_per_row(found & answers_in_loss(conversations)) > 0


def with_variable(conversations: Conversations, rows: np.ndarray, name: str, value: object) -> Conversations:
    """Give these rows a template variable, unless they have it."""
    given = conversations.template_kwargs
    kwargs = pa.nulls(len(conversations), TEXT) if given is None else given
    before = kwargs.take(rows).to_pylist()
    merged = {text: json.dumps({name: value} | exact_json.loads(text or "{}")) for text in set(before)}
    values = dict(zip(rows.tolist(), map(merged.get, before), strict=True))
    return replace(conversations, template_kwargs=with_values_at(kwargs, values)) if values else conversations
