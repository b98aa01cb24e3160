"""Supervised examples to token ids and labels, before any length limit."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.base.notes import Notes
from arrowfeed.base.ragged import Ragged, offsets_of
from arrowfeed.base.spans import Spans
from arrowfeed.prepare.span_edges import count_misread_spans
from arrowfeed.prepare.tokenizing import NEWEST, Rules, Tokenizing
from arrowfeed.rows.labels import after_prefix, labels_from
from arrowfeed.sources.conversations import Conversations
from arrowfeed.sources.examples import Chats, Examples, TextPairs, Texts, Tokenized
from arrowfeed.sources.shapes import Shape

Labelled = tuple[Ragged, np.ndarray]
"""Ids, and the labels of their flat values: the very same array where every token is trained."""


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Which tokens are trained."""

    completion_only: bool = True
    assistant_only: bool = False
    last_turn_only: bool = False


class Labeller:
    def __init__(
        self, tokenizer: Any, shape: Shape, loss: Loss, chat_template: str | None = None, rules: Rules = NEWEST
    ) -> None:
        self.loss = loss
        self._column = shape.columns[0]
        self._tokenizing = Tokenizing(tokenizer, shape, chat_template, rules)

    def identity(self) -> list[Any]:
        return [asdict(self.loss), *self._tokenizing.identity]

    def label(self, examples: Examples, notes: Notes) -> Labelled:
        if isinstance(examples, Tokenized):
            return examples.ids, _masked(examples.ids, examples.trained) if examples.labels is None else examples.labels
        texts, ids, trained = self._encoded(examples, notes)
        has_prompt = isinstance(examples, TextPairs) or (
            isinstance(examples, Chats) and examples.prompt_lengths is not None
        )
        if has_prompt and self.loss.completion_only:
            assert not isinstance(examples, Texts)
            prompts = self._tokenizing.prompts(examples, notes)
            completion = after_prefix(ids, self._tokenizing.prompt_tokens(prompts, texts, ids, notes))
            trained = completion if trained is None else trained & completion
        return ids, _masked(ids, trained)

    def _encoded(
        self, examples: Texts | TextPairs | Chats, notes: Notes
    ) -> tuple[pa.LargeStringArray, Ragged, np.ndarray | None]:
        """Texts, ids, and which of the ids are trained, prompts aside. None stands for all."""
        tokenizing = self._tokenizing
        if isinstance(examples, Chats) and self.loss.assistant_only:
            conversations = self._with_trained_turns(examples.conversations, notes)
            texts, spans = tokenizing.renderer.render_with_spans(conversations, notes)
            ids, trained = tokenizing.encoder.encode_with_spans(texts, spans, notes)
            if tokenizing.rules.masks_by_end_characters:
                count_misread_spans(texts, spans, ids.with_values(trained), tokenizing.encoder, notes)
            return texts, ids, trained
        texts = tokenizing.texts(examples, notes)
        if isinstance(examples, Chats) and examples.conversations.trained is not None:
            spans = self._spans_left_out(examples.conversations, notes)
            ids, left_out = tokenizing.encoder.encode_with_spans(texts, spans, notes)
            return texts, ids, ~left_out
        return texts, tokenizing.ids(texts, notes), None

    def _with_trained_turns(self, conversations: Conversations, notes: Notes) -> Conversations:
        answers = np.flatnonzero(_is_assistant(conversations))
        answers_before = np.searchsorted(answers, conversations.offsets)
        answered = np.diff(answers_before) > 0
        notes.reject(
            np.flatnonzero(~answered),
            column=self._column,
            cause="the conversation has no assistant turn, so `assistant_only_loss` leaves nothing to train on",
            fix="add the assistant's answer",
        )
        if not self.loss.last_turn_only:
            return conversations
        last = np.zeros(len(conversations.roles), bool)
        last[answers[answers_before[1:][answered] - 1]] = True
        return replace(conversations, trained=last if conversations.trained is None else last & conversations.trained)

    def _spans_left_out(self, conversations: Conversations, notes: Notes) -> Spans:
        """The turns of weight 0, where every other token is trained. Only their rows need spans."""
        assert conversations.trained is not None
        left_out = ~conversations.trained
        rows = np.flatnonzero(np.diff(offsets_of(left_out)[conversations.offsets]))
        with notes.only_faults(rows) as uncounted:
            _, spans = self._tokenizing.renderer.render_with_spans(
                replace(conversations, trained=left_out).take(rows), uncounted
            )
        return replace(spans, rows=rows[spans.rows])


def _is_assistant(conversations: Conversations) -> np.ndarray:
    return pc.equal(conversations.roles, "assistant").to_numpy(zero_copy_only=False)


def _masked(ids: Ragged, trained: np.ndarray | None) -> np.ndarray:
    return ids.values if trained is None else labels_from(ids.values, trained)
