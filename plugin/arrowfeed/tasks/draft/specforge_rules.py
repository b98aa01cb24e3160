"""SpecForge's rules for which messages of a conversation are rendered, and with which of their keys.

They are applied to whole columns. Only a message with tool calls or other extra keys passes through Python.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import offsets_of
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.in_loss import answers_in_loss
from arrowfeed.schema.messages import as_messages, join_conversations
from arrowfeed.schema.values import TEXT
from arrowfeed.tasks.draft.templates import NamedTemplate

ANSWER_KEPT = "answer after an answer kept"


def as_specforge_reads(conversations: Conversations, template: NamedTemplate, notes: Notes) -> Conversations:
    if conversations.reasoning is not None and not template.keeps_reasoning:
        reasoned = conversations.count_per_row(pc.binary_length(conversations.reasoning).fill_null(0).to_numpy() > 0)
        notes.count(
            "noticed", f"SpecForge's template {template.name!r} leaves out reasoning", np.count_nonzero(reasoned)
        )
    conversations = _with_standard_keys(_in_valid_order(conversations, notes), template.keeps_reasoning)
    lacking = conversations.lengths > 0
    lacking[lacking] = ~conversations.has_role("system")[conversations.offsets[:-1][lacking]]
    if not template.system_prompt or not lacking.any():
        return conversations
    system = as_messages("system", pa.repeat(pa.scalar(template.system_prompt, TEXT), len(lacking)), lacking)
    joined = join_conversations([system, conversations])
    scored = joined.has_role("assistant")
    scored[scored] = answers_in_loss(conversations)[conversations.has_role("assistant")]
    return replace(joined, scored=scored, tools=conversations.tools, template_kwargs=conversations.template_kwargs)


def _in_valid_order(conversations: Conversations, notes: Notes) -> Conversations:
    """A leading system message, then from the first user message up to the first message that is out of place."""
    system, user, assistant, tool = (conversations.has_role(role) for role in ("system", "user", "assistant", "tool"))
    row_starts = np.repeat(conversations.offsets[:-1], conversations.lengths)

    def so_far(flags: np.ndarray) -> np.ndarray:
        totals = offsets_of(flags)
        return totals[1:] > totals[row_starts]

    def note(section: str, label: str, flags: np.ndarray) -> None:
        notes.count(section, label, np.count_nonzero(conversations.count_per_row(flags)))

    started = so_far(user)
    out_of_place = (tool & ~np.roll(assistant | tool, 1)) | (assistant & ~np.roll(user | assistant | tool, 1))
    ended = so_far(started & out_of_place)
    early = ~started & ~(system & (row_starts == np.arange(len(row_starts))))
    kept = ~early & ~ended
    note("noticed", "messages before the first user message are left out", early)
    note("noticed", "the conversation is ended at a message out of place", ended)
    note("repaired", ANSWER_KEPT, kept & assistant & np.roll(assistant, 1))
    if kept.all():
        return conversations
    return conversations.with_messages(np.flatnonzero(kept), conversations.count_per_row(kept))


def _with_standard_keys(conversations: Conversations, keeps_reasoning: bool) -> Conversations:
    if not keeps_reasoning:
        conversations = replace(conversations, reasoning=None)
    if conversations.extras is None:
        return conversations
    # A content that is not a string stands among the extras.
    keys = ("content", "tool_calls", *(("reasoning_content", "name", "tool_call_id") if keeps_reasoning else ()))
    distinct = conversations.extras.dictionary_encode()
    extras = pa.array([_standard_extras(json.loads(text), keys) for text in distinct.dictionary.to_pylist()], TEXT)
    return replace(conversations, contents=conversations.contents.fill_null(""), extras=extras.take(distinct.indices))


def _standard_extras(extras: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    kept = {key: value for key, value in extras.items() if key in keys}
    if kept.get("tool_calls"):
        kept["tool_calls"] = [_standard_call(call) for call in kept["tool_calls"]]
    return json.dumps(kept, ensure_ascii=False) if kept else None


def _standard_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    named = {"name": function.get("name", ""), "arguments": function.get("arguments", {})}
    return {"id": call.get("id", ""), "type": call.get("type", "function"), "function": named}
