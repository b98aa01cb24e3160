"""Accounts for the keys of messages and the template variables that a chat template does not read."""

from typing import Any

import numpy as np

from arrowfeed.chat.bound import BoundTemplate
from arrowfeed.core import exact_json
from arrowfeed.core.notes import Notes
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.flat_fields import fields_of_values
from arrowfeed.schema.in_loss import answers_in_loss
from arrowfeed.schema.unused import ADVICE_FOR_KEYS, ExampleText, Holds, account, agrees_with_training, names_text

# These are arguments of `apply_chat_template`, which no template need mention.
_OPTIONS = ("chat_template", "continue_final_message", "add_generation_prompt", "tools")


def account_for_template_inputs(
    conversations: Conversations, unread_keys: list[tuple[int, str, Any]], bound: BoundTemplate, notes: Notes
) -> None:
    """`unread_keys` is that of the conversations' `Outlines`."""
    example = ExampleText.of_conversations([conversations], len(conversations))
    if unread_keys:
        _account_for_keys(conversations, unread_keys, example, notes)
    if conversations.template_kwargs is not None and bound.apply is None:
        _account_for_variables(conversations, bound, example, notes)


def _account_for_keys(
    conversations: Conversations, unread_keys: list[tuple[int, str, Any]], example: ExampleText, notes: Notes
) -> None:
    by_key: dict[str, list[tuple[int, Any]]] = {}
    for place, key, value in unread_keys:
        by_key.setdefault(key, []).append((place, value))
    owners, in_loss = conversations.owners.tolist(), answers_in_loss(conversations)
    for key, items in by_key.items():
        fields = fields_of_values((owners[place], f"messages.{key}", value) for place, value in items)
        found = account(fields, example, notes, is_part="." not in key and names_text(key, items[0][1]))
        # A flag matters only on an answer that is trained, and there under any name.
        trained = [(owners[place], value) for place, value in items if in_loss[place]]
        named = np.intersect1d(found.pop(Holds.FLAG, []), [row for row, _ in trained])
        flagged = [row for row, value in trained if type(value) is bool and not agrees_with_training(key, value)]
        found[Holds.FLAG] = np.union1d(named, flagged).astype(np.int64)
        for holds, rows in found.items():
            label = f"the chat template does not read the key {key!r} of a message, which holds {holds.value}"
            notes.mark("noticed", f"{label}. {ADVICE_FOR_KEYS[holds]}", rows)


def _account_for_variables(
    conversations: Conversations, bound: BoundTemplate, example: ExampleText, notes: Notes
) -> None:
    by_name: dict[str, list[tuple[int, str, Any]]] = {}
    for row, variables in enumerate(exact_json.loads_all(conversations.template_kwargs)):
        for name, value in (variables or {}).items():
            if name.isprintable() and name not in _OPTIONS and not bound.template.mentions(name):
                by_name.setdefault(name, []).append((row, f"chat_template_kwargs.{name}", value))
    for name, items in by_name.items():
        for holds, rows in account(fields_of_values(items), example, notes).items():
            if holds is not Holds.FLAG:
                label = f"the chat template does not read the variable {name!r}, which holds {holds.value}"
                notes.mark("noticed", f"{label}. Move it into a message, or use a template that reads it", rows)
