"""Examples written back as the plain rows that stock TRL reads."""

from collections.abc import Callable

import numpy as np

from arrowfeed.core.names import IGNORED
from arrowfeed.core.tables import Row
from arrowfeed.schema.examples import Chats, Conversations, Examples, TextPairs, Texts, Tokenized
from arrowfeed.schema.preferences import Labelled, Preferred

Spell = Callable[[Conversations], list[list[Row]]]
"""Gives the messages of each row."""


def clean_rows(examples: Examples, text_field: str = "text", spell: Spell = Conversations.messages_by_row) -> list[Row]:
    match examples:
        case Texts(texts):
            return [{text_field: text} for text in texts.to_pylist()]
        case TextPairs(prompts, completions):
            pairs = zip(prompts.to_pylist(), completions.to_pylist(), strict=True)
            return [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
        case Chats(conversations, prompt_lengths):
            return [_chat(conversations, row, prompt_lengths, own) for row, own in enumerate(spell(conversations))]
        case Tokenized(ids, labels, trained):
            if labels is None:
                labels = ids.values if trained is None else np.where(trained, ids.values, IGNORED)
            by_row = ids.with_values(labels)
            return [{"input_ids": ids[row].tolist(), "labels": by_row[row].tolist()} for row in range(len(ids))]


def template_inputs(conversations: Conversations, row: int) -> Row:
    """Return the row's tools and template variables, with a key only where some row of the batch has one."""
    inputs: Row = {} if conversations.tools is None else {"tools": conversations.tools[row].as_py()}
    if conversations.template_kwargs is not None:
        inputs["chat_template_kwargs"] = conversations.template_kwargs_of(row)
    return inputs


def _chat(conversations: Conversations, row: int, prompt_lengths: np.ndarray | None, messages: list[Row]) -> Row:
    if conversations.trained is not None:
        for message, trained in zip(messages, conversations.trained[conversations.offsets[row] :], strict=False):
            message.update({} if trained else {"weight": 0})
    if prompt_lengths is None:
        return {"messages": messages} | template_inputs(conversations, row)
    split = {"prompt": messages[: prompt_lengths[row]], "completion": messages[prompt_lengths[row] :]}
    return split | template_inputs(conversations, row)


def clean_preferences(examples: Preferred | Labelled, spell: Spell = Conversations.messages_by_row) -> list[Row]:
    """The prompt is explicit, unless no row has a message in it, as in reward data: TRL fails on an empty list."""
    if isinstance(examples, Labelled):
        labelled = zip(clean_rows(examples.answers, spell=spell), examples.labels.tolist(), strict=True)
        return [row | {"label": label} for row, label in labelled]
    pairs = zip(clean_rows(examples.chosen, spell=spell), clean_rows(examples.rejected, spell=spell), strict=True)
    if isinstance(examples.chosen, Tokenized):
        return [{"chosen_ids": chosen["input_ids"], "rejected_ids": other["input_ids"]} for chosen, other in pairs]
    rows = [{"chosen": chosen.pop("completion"), "rejected": other["completion"]} | chosen for chosen, other in pairs]
    if all(row["prompt"] == [] for row in rows):
        return [{name: value for name, value in row.items() if name != "prompt"} for row in rows]
    return rows
