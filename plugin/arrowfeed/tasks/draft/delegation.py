"""Registry entries that only SpecForge's own parsers can apply: row by row, in this process, at SpecForge's speed."""

import threading
from importlib.metadata import version
from typing import Any

import numpy as np

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged
from arrowfeed.schema.examples import Chats, Conversations, Texts
from arrowfeed.schema.in_loss import left_out_in_part
from arrowfeed.tasks.draft.templates import NamedTemplate

# The parsers set the tokenizer's truncation on every call, which two threads must not do at once.
_ONE_AT_A_TIME = threading.Lock()
_UNLIMITED = 2**31 - 1


class SpecForgeParser:
    own_code = "SpecForge's parser reads this template"

    def __init__(self, tokenizer: Any, template: NamedTemplate, last_turn_only: bool) -> None:
        """The parser changes the tokenizer's truncation and its padding token."""
        self.identity = version("specforge")
        self._tokenizer, self._template, self._last_turn_only = tokenizer, template, last_turn_only

    def encode(self, examples: Chats | Texts, notes: Notes) -> tuple[Ragged, np.ndarray]:
        rows = range(len(examples.texts if isinstance(examples, Texts) else examples.conversations))
        if isinstance(examples, Chats):
            self._reject_untrained(examples.conversations, notes)
        with _ONE_AT_A_TIME:
            ids, masks = zip(_nothing(), *(self._encode_row(examples, row, notes) for row in rows), strict=True)
        notes.count("template", f"SpecForge: {self._template.delegated}", len(rows))
        lengths = np.array([len(row) for row in ids[1:]], np.int64)
        return Ragged.from_lengths(np.concatenate(ids), lengths), np.concatenate(masks)

    def _reject_untrained(self, conversations: Conversations, notes: Notes) -> None:
        is_wrong = left_out_in_part(conversations)
        if self._last_turn_only and conversations.scored is not None:
            is_wrong = is_wrong & conversations.scored
        cause = "an answer must stay out of the loss, but SpecForge's parser would train on it"
        fix = "leave chat_template out, to use the tokenizer's own"
        notes.reject(conversations.owners[is_wrong], column=None, cause=cause, fix=fix)

    def _encode_row(self, examples: Chats | Texts, row: int, notes: Notes) -> tuple[np.ndarray, np.ndarray]:
        try:
            return self.parse(examples, row)
        except Exception as error:  # A chat template may raise anything.
            notes.reject([row], column=None, cause=f"SpecForge's parser fails: {error}", fix="correct the row")
            return _nothing()

    def parse(self, examples: Chats | Texts, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the loss mask of one row."""
        from specforge.data.preprocessing import preprocess_conversations
        from specforge.data.template import ChatTemplate

        source, tools, variables = _inputs(examples, row)
        if not source:
            return _nothing()
        entry = ChatTemplate(**self._template.entry)
        variables = (
            {} if entry.parser_type == "openai-harmony" else {name: [value] for name, value in variables.items()}
        )
        settings = (_UNLIMITED, isinstance(examples, Texts), self._last_turn_only)
        parsed = preprocess_conversations(self._tokenizer, [source], entry, *settings, [tools], **variables)
        return parsed["input_ids"][0][0].numpy().astype(np.int32), parsed["loss_mask"][0][0].numpy().astype(bool)


def _inputs(examples: Chats | Texts, row: int) -> tuple[Any, list[Any], dict[str, Any]]:
    if isinstance(examples, Texts):
        return examples.texts[row].as_py(), [], {}
    chats = examples.conversations
    return chats.messages(row), chats.tools_of(row) or [], chats.template_kwargs_of(row)


def _nothing() -> tuple[np.ndarray, np.ndarray]:
    return np.empty(0, np.int32), np.empty(0, bool)
