"""Reasoning that the data writes in `<think>` tags, and the template variables that turn thinking on."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from arrowfeed.chat import kernels
from arrowfeed.chat.habits import ThinkBlocks
from arrowfeed.chat.kernels import WHITESPACE, Column
from arrowfeed.chat.markers import KEPT_AS_TEXT
from arrowfeed.chat.template import CLOSING, OPENING
from arrowfeed.core.breaks import broken
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import is_valid, with_values_at
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.in_loss import answers_in_loss
from arrowfeed.schema.values import TEXT

BLOCK_MOVED = "think block read as reasoning"
THINKING_ON = "thinking turned on for a row with reasoning"
FOREIGN_BLOCK = (
    "a <think> block is trained as a part of the answer, since the chat template marks its reasoning in another way"
)

_TAG = re.compile(f"{OPENING}|{CLOSING}")


def with_blocks_fitted(
    conversations: Conversations, chosen: np.ndarray, blocks: ThinkBlocks, notes: Notes
) -> Conversations:
    """Give the template each reasoning once, and in the text only if it looks for it there."""
    contents, owners = Column.of(conversations.contents), conversations.owners
    chosen = chosen & conversations.has_role("assistant")
    has_block = chosen & kernels.contains(contents, CLOSING)
    if blocks is ThinkBlocks.FOREIGN:
        notes.mark("noticed", FOREIGN_BLOCK, owners[has_block & _opens(contents)])
    has_no_tags = conversations.reasoning is None and not (has_block.any() or _opens(contents).any())
    if has_no_tags or blocks in (ThinkBlocks.TEXT, ThinkBlocks.FOREIGN):
        return conversations
    reasoning = pa.nulls(len(owners), TEXT) if conversations.reasoning is None else conversations.reasoning
    # A model may go from its reasoning straight to a call, and a server then leaves the open block in the text.
    ends_in_a_call = _with_calls(conversations, chosen & ~has_block & _opens(contents))
    suspect = ends_in_a_call | (has_block & (is_valid(reasoning) | (blocks is ThinkBlocks.APART)))
    places = np.flatnonzero(suspect | (chosen & kernels.contains(Column.of(reasoning), CLOSING)))
    texts, thoughts = {}, {}
    given_texts, given_thoughts = (column.take(places).to_pylist() for column in (conversations.contents, reasoning))
    for place, text, given in zip(places.tolist(), given_texts, given_thoughts, strict=True):
        block, answer = _parted(f"{text}\n{CLOSING}" if ends_in_a_call[place] else text or "")
        thought = _bare(given or "")
        if block and thought and block.split() != thought.split():
            cause = "an answer has a think block, and another reasoning under a key of its own"
            notes.reject([owners[place]], column=None, cause=cause, fix="keep one of them")
        elif block is not None or thought != (given or ""):
            texts[place], thoughts[place] = text and answer, thought or block
    if not texts:
        return conversations
    notes.mark("repaired", BLOCK_MOVED, owners[list(texts)])
    contents = with_values_at(conversations.contents, texts)
    return replace(conversations, contents=contents, reasoning=with_values_at(reasoning, thoughts))


def _opens(contents: Column) -> np.ndarray:
    if not (holds := kernels.contains(contents, OPENING)).any():
        return holds
    return kernels.starts_with(kernels.lstrip(contents, WHITESPACE), OPENING)


def _with_calls(conversations: Conversations, chosen: np.ndarray) -> np.ndarray:
    if conversations.extras is None or not chosen.any():
        return np.zeros(len(chosen), bool)
    return chosen & kernels.contains(Column.of(conversations.extras), '"tool_calls":')


def _parted(text: str) -> tuple[str | None, str]:
    """The reasoning that the text starts with, if any, and the rest."""
    if (end := _end_of_block(text)) is None:
        return None, text
    return text[: end.start()].strip().removeprefix(OPENING).strip(), text[end.end() :].lstrip()


def _bare(reasoning: str) -> str:
    block, rest = _parted(reasoning)
    return reasoning if block is None or rest else block


def _end_of_block(text: str) -> re.Match[str] | None:
    """A block may lack its opening, which many templates put in the prompt."""
    tags, is_opened = list(_TAG.finditer(text)), text.lstrip().startswith(OPENING)
    closings = [tag for tag in tags if tag[0] == CLOSING]
    end = next((tag for tag in closings if not _is_mention(tag)), None)
    if is_opened:
        return end or next(iter(closings), None)
    opens_later = end is not None and any(tag[0] == OPENING and tag.start() < end.start() for tag in tags)
    return None if opens_later else end


def _is_mention(tag: re.Match[str]) -> bool:
    """Whether the tag is quoted, or is a word of a sentence."""
    before, after = tag.string[max(0, tag.start() - 10) : tag.start()], tag.string[tag.end() : tag.end() + 10]
    if after.startswith("\n") or (before.endswith("\n") and not after.startswith(" ")):
        return False
    is_pair = before.endswith(OPENING) or after.startswith(CLOSING)
    if is_pair and tag.start() <= len(tag.string) - len(tag.string.lstrip()) + len(OPENING):
        return False
    return is_pair or bool(re.search(r"""[`'"(\[]$|[^.?!\s] $|(\.\.\.|…|\*\??\)?)$""", before))


def with_mentions_as_text(conversations: Conversations, chosen: np.ndarray, notes: Notes) -> Conversations:
    """For a template that cuts an answer at these tags. Break those that are not the ends of a block."""
    chosen, owners = chosen & conversations.has_role("assistant"), conversations.owners
    contents = Column.of(conversations.contents)
    openings, closings = (kernels.count(contents, tag) for tag in (OPENING, CLOSING))
    is_usual = (openings + closings == 0) | ((openings == 1) & (closings == 1) & _opens(contents))
    places = np.flatnonzero(chosen & ~is_usual)
    pairs = zip(places.tolist(), conversations.contents.take(places).to_pylist(), strict=True)
    texts = {place: new for place, text in pairs if (new := _with_broken_mentions(text)) != text}
    notes.mark("repaired", KEPT_AS_TEXT, owners[list(texts)])
    conversations = replace(conversations, contents=with_values_at(conversations.contents, texts))
    if conversations.reasoning is None:
        return conversations
    places = np.flatnonzero(chosen & kernels.contains(Column.of(conversations.reasoning), CLOSING))
    pairs = zip(places.tolist(), conversations.reasoning.take(places).to_pylist(), strict=True)
    thoughts = {place: text.replace(CLOSING, broken(CLOSING)) for place, text in pairs}
    notes.mark("repaired", KEPT_AS_TEXT, owners[places])
    return replace(conversations, reasoning=with_values_at(conversations.reasoning, thoughts))


def _with_broken_mentions(text: str) -> str:
    end, start = _end_of_block(text), len(text) - len(text.lstrip())

    def written(tag: re.Match[str]) -> str:
        is_of_block = (end is not None and tag.start() == end.start()) or (tag[0] == OPENING and tag.start() == start)
        is_inside = end is not None and tag.start() < end.start()
        return broken(tag[0]) if not is_of_block and (is_inside or _is_mention(tag)) else tag[0]

    return _TAG.sub(written, text)


def reasons(conversations: Conversations, *, in_text: bool) -> np.ndarray:
    """Which rows have reasoning in an answer that is trained. `in_text` says that a think block counts."""
    found = np.zeros(len(conversations.roles), bool)
    if conversations.reasoning is not None:
        found |= kernels.is_filled(kernels.lstrip(Column.of(conversations.reasoning), WHITESPACE))
    if in_text and (has_block := kernels.contains(Column.of(conversations.contents), CLOSING)).any():
        places = np.flatnonzero(has_block)
        found[places] |= np.array([bool(_parted(text)[0]) for text in conversations.contents.take(places).to_pylist()])
    return conversations.count_per_row(found & answers_in_loss(conversations)) > 0


def with_variable(conversations: Conversations, rows: Sequence[int], name: str, value: object) -> Conversations:
    given = conversations.template_kwargs
    kwargs = pa.nulls(len(conversations), TEXT) if given is None else given
    merged = {row: json.dumps(conversations.template_kwargs_of(row) | {name: value}) for row in rows}
    return replace(conversations, template_kwargs=with_values_at(kwargs, merged)) if merged else conversations
