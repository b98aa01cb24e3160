"""Says which part of an example is the answer, and rejects the rows that have none or only a part of one.

What else is wrong with a chat's answers depends on its template, and is found in `chat.answers`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import Chats, Conversations, TextPairs
from arrowfeed.schema.in_loss import answers_in_loss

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
    return replace(conversations, trained=None if trained.all() else trained)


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
