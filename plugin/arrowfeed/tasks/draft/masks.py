"""Examples of every shape to token ids and a loss mask. Each text is rendered once and tokenized once."""

import copy
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.chat.kernels import Column
from arrowfeed.chat.markers import Markers, with_markers_as_text
from arrowfeed.chat.renderer import Renderer
from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import Chats, Conversations, Examples, Texts
from arrowfeed.schema.in_loss import answers_in_loss, has_other_weight
from arrowfeed.schema.shapes import ExampleShape
from arrowfeed.tasks.draft.delegation import SpecForgeParser
from arrowfeed.tasks.draft.scanning import own_markers, spans_between, spans_trained, spans_without
from arrowfeed.tasks.draft.specforge_rules import as_specforge_reads
from arrowfeed.tasks.draft.templates import NamedTemplate
from arrowfeed.tasks.scoring import scored, trained_where_scored
from arrowfeed.tasks.sft_labels import Labeller, Loss
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.tokens.literal import ChatEncoder

NO_ANSWER_FOUND = "no answer found by the template's markers"

Masked = tuple[Ragged, np.ndarray]
"""Token ids, and for each of their values whether it is trained."""


class AnswerMasker:
    """For conversations and preformatted text, in which only the answers are trained.

    A conversation takes the steps that it takes in fine-tuning, and so gets the same checks and repairs.
    """

    def __init__(
        self, tokenizer: Any, template: NamedTemplate | None, *, preformatted: bool, last_turn_only: bool
    ) -> None:
        if template is None and not tokenizer.chat_template:
            raise DataError(
                "The tokenizer has no chat template, so the answers cannot be found. "
                "Set `tokenizer.chat_template`, or install SpecForge and set chat_template to one of its names."
            )
        self._encoder, self._renderer = (Encoder if preformatted else ChatEncoder)(tokenizer), Renderer(tokenizer)
        self._has_template = bool(tokenizer.chat_template)
        self.runs_own_code = self._renderer.runs_own_code
        self._template, self._preformatted, self._last_turn_only = template, preformatted, last_turn_only
        self._parser = None
        if template and template.delegated:
            self._parser = SpecForgeParser(copy.deepcopy(tokenizer), template, last_turn_only)

    def identity(self) -> Any:
        stages = [stage and stage.identity for stage in (self._encoder, self._renderer, self._parser)]
        return [stages, self._template and asdict(self._template), self._preformatted, self._last_turn_only]

    def encode(self, examples: Examples, notes: Notes) -> Masked:
        assert isinstance(examples, Chats | Texts)
        if self._parser:
            return self._parser.encode(examples, notes)
        if isinstance(examples, Texts):
            texts, spans = examples.texts, self._scanned(examples.texts, None, notes)
        elif self._template is None:
            conversations = self._renderer.with_markers_as_text(trained_where_scored(examples.conversations), notes)
            texts, spans = self._renderer.render_with_spans(conversations, notes)
        else:
            conversations = as_specforge_reads(examples.conversations, self._template, notes)
            conversations = self._with_markers_as_text(conversations, self._template, notes)
            texts = self._renderer.render(conversations, notes)
            spans = self._scanned(texts, conversations, notes)
        return self._encoder.encode_with_spans(texts, spans, notes)

    def fit(self, chats: Examples, notes: Notes) -> Examples:
        """Return chats with their answers marked, in the form that the template reads. `encode` takes these."""
        if not isinstance(chats, Chats):
            return chats
        # The answers in a prompt are never trained. Of the others, a scan finds the last in the rendered text.
        chats = replace(chats, conversations=trained_where_scored(scored(chats, Notes()).conversations))
        conversations = scored(chats, notes, only_last=self._last_turn_only).conversations
        is_weighted = has_other_weight(conversations) & answers_in_loss(conversations)
        cause = "an answer has a weight other than 0 and 1, which a draft's loss cannot honour"
        notes.reject(conversations.owners[is_weighted], column=None, cause=cause, fix="remove the weight")
        # Only answers are trained, so the weights of other messages say nothing.
        is_answer = conversations.has_role("assistant")
        conversations = conversations.with_weights(np.where(is_answer, conversations.every_weight, 1))
        if self._has_template:
            # SpecForge decodes arguments, whatever the template does with their text.
            conversations = self._renderer.fit(conversations, notes, decodes_arguments=bool(self._template))
        if self._template and conversations.part_weights is not None:
            cause = "a part of an answer is not to be trained, but SpecForge's templates mark whole answers"
            fix = "leave chat_template out, or keep the whole message out of the loss"
            notes.reject(conversations.owners[is_valid(conversations.part_weights)], column=None, cause=cause, fix=fix)
        if self._template is None:
            [conversations] = self._renderer.with_thinking([conversations], notes)
        return Chats(conversations)

    def _with_markers_as_text(
        self, conversations: Conversations, template: NamedTemplate, notes: Notes
    ) -> Conversations:
        """The scan must not find its markers inside a message, even where they are no tokens of their own."""
        conversations = self._renderer.with_markers_as_text(conversations, notes)
        scanned = Markers(tokens=tuple(marker.strip() or marker for marker in (template.header, template.end)))
        return with_markers_as_text(conversations, np.ones(len(conversations), bool), scanned, notes)

    def _scanned(self, texts: pa.LargeStringArray, conversations: Conversations | None, notes: Notes) -> Spans:
        """Find the answers by the markers around them. Preformatted text has no `conversations`."""
        template, column = self._template, Column.of(texts)
        header, end = (template.header, template.end) if template else own_markers(self._renderer)
        spans = spans_between(column, header, end)
        if conversations is None:
            is_missed = column.sizes > 0
        else:
            spans = spans_trained(spans, conversations, notes)
            is_missed = conversations.count_per_row(answers_in_loss(conversations)) > 0
        is_missed[spans.rows] = False
        notes.count("noticed", NO_ANSWER_FOUND, np.count_nonzero(is_missed & notes.usable(len(texts))))
        if self._last_turn_only:
            spans = spans.where(np.diff(spans.rows, append=-1) != 0)
        for marker in template.ignored if template else ():
            spans = spans_without(spans, column, marker)
        return spans


class PlainMasker:
    """For plain text, prompt-completion text and token ids, which are trained where fine-tuning would train them."""

    runs_own_code = False

    def __init__(self, tokenizer: Any, shape: ExampleShape) -> None:
        self._labeller = Labeller(tokenizer, shape, Loss())

    def identity(self) -> Any:
        return self._labeller.settings()

    def fit(self, examples: Examples, notes: Notes) -> Examples:
        return self._labeller.fit(examples, notes)

    def encode(self, examples: Examples, notes: Notes) -> Masked:
        ids, trained, _ = self._labeller.label(examples, notes)
        return ids, np.ones(len(ids.values), bool) if trained is None else trained
