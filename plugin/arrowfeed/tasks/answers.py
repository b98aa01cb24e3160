"""Says which part of an example is the answer, and rejects the rows that have none.

What else is wrong with a chat's answers depends on its template, and is found in `chat.answers`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from arrowfeed.core.notes import Notes
from arrowfeed.schema.examples import Chats, TextPairs

_NO_ANSWER = (
    "add the assistant's answer. If it is in another column, name the messages as `prompt` and that column as "
    "`completion` in `dataset_columns`. Prompts alone are data for GRPO"
)


def scored(examples: Any, rows: np.ndarray | None = None, *, in_prompt: bool = False, only_last: bool = False) -> Any:
    """Mark the assistant's turns that the loss is meant for, in the rows of the mask. Only chats are changed."""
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
    return replace(examples, conversations=replace(conversations, scored=answers))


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
