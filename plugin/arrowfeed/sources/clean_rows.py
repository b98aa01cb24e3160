"""Examples written back as the plain rows that stock TRL reads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from arrowfeed.sources.conversations import Conversations
from arrowfeed.sources.examples import Chats, Examples, TextPairs, Texts, Tokenized
from arrowfeed.sources.tokenized import IGNORED

Row = dict[str, Any]
Spell = Callable[[Conversations, int], list[Row]]
"""Gives the messages of one row."""


def clean_rows(examples: Examples, text_field: str = "text", spell: Spell = Conversations.messages) -> list[Row]:
    match examples:
        case Texts(texts):
            return [{text_field: text} for text in texts.to_pylist()]
        case TextPairs(prompts, completions):
            pairs = zip(prompts.to_pylist(), completions.to_pylist(), strict=True)
            return [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
        case Chats(conversations, prompt_lengths):
            return [_chat(conversations, row, prompt_lengths, spell) for row in range(len(conversations))]
        case Tokenized(ids, labels, trained):
            if labels is None:
                labels = ids.values if trained is None else np.where(trained, ids.values, IGNORED)
            by_row = ids.with_values(labels)
            return [{"input_ids": ids[row].tolist(), "labels": by_row[row].tolist()} for row in range(len(ids))]


def template_inputs(conversations: Conversations, row: int) -> Row:
    """The row's tools and template variables, with a key only where some row of the batch has one."""
    inputs: Row = {} if conversations.tools is None else {"tools": conversations.tools[row].as_py()}
    if conversations.template_kwargs is not None:
        inputs["chat_template_kwargs"] = conversations.template_kwargs_of(row)
    return inputs


def _chat(conversations: Conversations, row: int, prompt_lengths: np.ndarray | None, spell: Spell) -> Row:
    messages = spell(conversations, row)
    if conversations.trained is not None:
        for message, trained in zip(messages, conversations.trained[conversations.offsets[row] :], strict=False):
            message.update({} if trained else {"weight": 0})
    if prompt_lengths is None:
        return {"messages": messages} | template_inputs(conversations, row)
    split = {"prompt": messages[: prompt_lengths[row]], "completion": messages[prompt_lengths[row] :]}
    return split | template_inputs(conversations, row)
