"""Says which part of an example is the answer, and rejects the rows that have none or only a part of one.

What else is wrong with a chat's answers depends on its template, and is found in `chat.answers`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import is_valid
from arrowfeed.schema import repairs
from arrowfeed.schema.examples import Chats, Conversations, TextPairs
from arrowfeed.schema.in_loss import answers_in_loss, has_other_weight

WEIGHT_UNUSED = "a message that is not the assistant's has a weight, but these settings do not train it"
_NO_ANSWER = (
    "add the assistant's answer. If it is in another column, name the messages as `prompt` and that column as "
    "`completion` in `dataset_columns`. Prompts alone are data for GRPO"
)


def scored(
    examples: Any, notes: Notes, rows: np.ndarray | None = None, *, in_prompt: bool = False, only_last: bool = False
) -> Any:
    """Mark the assistant's turns that the loss is meant for, in the rows of the mask. Only chats are changed.

    A row in which such a turn was cut off is rejected.
    """
    if not isinstance(examples, Chats):
        return examples
    conversations = examples.conversations
    answers, owners = conversations.has_role("assistant"), conversations.owners
    if only_last:
        places = np.flatnonzero(answers)
        answers[places[:-1][owners[places[:-1]] == owners[places[1:]]]] = False
    if examples.prompt_lengths is not None and not in_prompt:
        answers &= np.arange(len(answers)) >= (conversations.offsets[:-1] + examples.prompt_lengths)[owners]
    if rows is not None:
        answers &= rows[owners]
    conversations = replace(conversations, scored=answers)
    _reject_cut_off(conversations, notes)
    return replace(examples, conversations=conversations)


def trained_where_scored(conversations: Conversations) -> Conversations:
    """Keep every answer that `scored` has not marked out of the loss."""
    trained = answers_in_loss(conversations) | ~conversations.has_role("assistant")
    return conversations.with_weights(conversations.every_weight * trained)


def with_weights_in_loss(chats: Chats, notes: Notes, *, answers_only: bool, completion_only: bool) -> Chats:
    """Keep only those weights of prompts that meet trained tokens, and count the rows whose loss is weighted."""
    conversations = chats.conversations
    if conversations.weights is None and conversations.part_weights is None:
        return chats
    owners, is_answer = conversations.owners, conversations.has_role("assistant")
    in_loss = ~is_answer & (not answers_only)
    if completion_only and chats.prompt_lengths is not None:
        in_loss &= np.arange(len(owners)) >= (conversations.offsets[:-1] + chats.prompt_lengths)[owners]
    weights, is_weighted = conversations.every_weight, has_other_weight(conversations)
    notes.mark("repaired", repairs.WEIGHT, owners[in_loss & (weights == 0)])
    notes.mark("noticed", WEIGHT_UNUSED, owners[is_weighted & ~is_answer & ~in_loss])
    notes.mark("totals", "weighted", owners[is_weighted & (in_loss | answers_in_loss(conversations))])
    return replace(chats, conversations=conversations.with_weights(np.where(is_answer | in_loss, weights, 1)))


def _reject_cut_off(conversations: Conversations, notes: Notes) -> None:
    """A template ends every answer, so training one that was cut off would teach the model to stop there."""
    if conversations.cut_off is None:
        return
    places = np.flatnonzero(is_valid(conversations.cut_off) & answers_in_loss(conversations))
    fix = 'complete that answer, or remove it. With "weight": 0, an earlier answer stays as context'
    for row, sign in zip(conversations.owners[places], conversations.cut_off.take(places).to_pylist(), strict=True):
        notes.reject([row], column=None, cause=f"an answer is incomplete, since {sign}", fix=fix)


def reject_empty(examples: Any, column: str | None, notes: Notes, rows: np.ndarray | bool = True) -> None:
    """Reject the rows of the mask that have no answer at all."""
    if isinstance(examples, TextPairs):
        is_blank = ~pc.match_substring_regex(examples.completions, r"\S").to_numpy(zero_copy_only=False)
        cause = "the answer is empty, so the model would learn to say nothing"
        notes.reject(np.flatnonzero(is_blank & rows), column=column, cause=cause, fix="fill it in or remove the row")
    elif isinstance(examples, Chats):
        conversations = examples.conversations
        is_unanswered = conversations.count_per_row(conversations.has_role("assistant")) == 0
        cause = "the conversation has no assistant turn, so there is no answer to train on"
        notes.reject(np.flatnonzero(is_unanswered & rows), column=column, cause=cause, fix=_NO_ANSWER)
