"""Examples of every shape to token ids and a loss mask. Each text is rendered once and tokenized once."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.chat.renderer import Renderer
from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans, offsets_of, ranges
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import Chats, Conversations, Examples, Texts
from arrowfeed.schema.shapes import ExampleShape
from arrowfeed.tasks.answers import scored
from arrowfeed.tasks.draft import markers
from arrowfeed.tasks.draft.answers import own_markers, render_with_markers
from arrowfeed.tasks.draft.delegation import SpecForgeParser
from arrowfeed.tasks.draft.templates import NamedTemplate
from arrowfeed.tasks.draft.turns import as_specforge_reads
from arrowfeed.tasks.sft_labels import Labeller, Loss
from arrowfeed.tokens.encoder import Encoder

NO_ANSWER_FOUND = "no answer found by the template's markers"

Masked = tuple[Ragged, np.ndarray]
"""Token ids, and for each of their values whether it is trained."""


class AnswerMasker:
    """For conversations and preformatted text, in which only the answers are trained."""

    def __init__(
        self, tokenizer: Any, template: NamedTemplate | None, *, preformatted: bool, last_turn_only: bool
    ) -> None:
        if template is None and not tokenizer.chat_template:
            raise DataError(
                "The tokenizer has no chat template, so the answers cannot be found. "
                "Set `tokenizer.chat_template`, or install SpecForge and set chat_template to one of its names."
            )
        self._encoder, self._renderer = Encoder(tokenizer), Renderer(tokenizer)
        self._has_template = bool(tokenizer.chat_template)
        self.runs_own_code = self._renderer.runs_own_code
        self._template, self._preformatted, self._last_turn_only = template, preformatted, last_turn_only
        self._parser = SpecForgeParser(tokenizer, template, last_turn_only) if template and template.delegated else None

    def identity(self) -> Any:
        stages = [stage and stage.identity for stage in (self._encoder, self._renderer, self._parser)]
        return [stages, self._template and asdict(self._template), self._preformatted, self._last_turn_only]

    def encode(self, examples: Examples, notes: Notes) -> Masked:
        assert isinstance(examples, Chats | Texts)
        scored(examples, notes, only_last=self._last_turn_only)  # It rejects the answers that were cut off.
        if isinstance(examples, Chats) and self._has_template:
            # SpecForge decodes arguments, whatever the template does with their text.
            conversations = self._renderer.fit(examples.conversations, notes, decodes_arguments=bool(self._template))
            examples = replace(examples, conversations=conversations)
        if isinstance(examples, Chats) and self._template and (flags := examples.conversations.part_flags) is not None:
            cause = "a part of an answer is not to be trained, but SpecForge's templates mark whole answers"
            fix = "leave chat_template out, or keep the whole message out of the loss"
            notes.reject(examples.conversations.owners[is_valid(flags)], column=None, cause=cause, fix=fix)
        if self._parser:
            return self._parser.encode(examples, notes)
        if isinstance(examples, Chats) and self._template is None:
            conversations = _with_trained_answers(examples, self._last_turn_only)
            return self._encoder.encode_with_spans(*self._renderer.render_with_spans(conversations, notes), notes)
        texts, spans = self._by_markers(examples, notes)
        spans = markers.last_of_each_row(spans) if self._last_turn_only else spans
        for ignored in self._template.ignored if self._template else ():
            spans = markers.without(spans, Ragged.from_strings(texts), ignored)
        return self._encoder.encode_with_spans(texts, spans, notes)

    def _by_markers(self, examples: Chats | Texts, notes: Notes) -> tuple[pa.LargeStringArray, Spans]:
        template = self._template
        if isinstance(examples, Texts):
            texts, scanned = examples.texts, Ragged.from_strings(examples.texts)
            header, end = (template.header, template.end) if template else own_markers(self._renderer)
            spans, expected = markers.answers(scanned, header, end), scanned.lengths > 0
        else:
            assert template is not None
            conversations = as_specforge_reads(_with_trained_answers(examples), template, notes)
            texts, spans = render_with_markers(conversations, self._renderer, template, notes)
            trained = True if conversations.trained is None else conversations.trained
            expected = conversations.count_per_row(conversations.has_role("assistant") & trained) > 0
        expected[spans.rows] = False
        notes.count("noticed", NO_ANSWER_FOUND, np.count_nonzero(expected & notes.usable(len(expected))))
        return texts, spans


class PlainMasker:
    """For plain text, prompt-completion text and token ids, which are trained where fine-tuning would train them."""

    runs_own_code = False

    def __init__(self, tokenizer: Any, shape: ExampleShape) -> None:
        self._labeller = Labeller(tokenizer, shape, Loss())

    def identity(self) -> Any:
        return self._labeller.settings()

    def encode(self, examples: Examples, notes: Notes) -> Masked:
        ids, trained = self._labeller.label(examples, notes)
        return ids, np.ones(len(ids.values), bool) if trained is None else trained


def _with_trained_answers(chats: Chats, last_only: bool = False) -> Conversations:
    """Answers inside the prompt of a prompt-completion row are not trained."""
    conversations = chats.conversations
    answers = conversations.has_role("assistant")
    left_out = np.zeros(len(answers), bool)
    if chats.prompt_lengths is not None:
        left_out[ranges(conversations.offsets[:-1], chats.prompt_lengths)] = True
    if last_only:
        seen = offsets_of(answers)
        left_out |= seen[1:] < np.repeat(seen[conversations.offsets[1:]], conversations.lengths)
    trained = ~(left_out & answers) & (True if conversations.trained is None else conversations.trained)
    return conversations if trained.all() else replace(conversations, trained=trained)
