"""Examples of every shape to token ids and a loss mask. Each text is rendered once and tokenized once."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.base.notes import Notes
from arrowfeed.base.ragged import Ragged, ranges
from arrowfeed.base.spans import Spans
from arrowfeed.chat.renderer import Renderer
from arrowfeed.draft import markers
from arrowfeed.draft.answers import own_markers, render_with_markers
from arrowfeed.draft.delegation import SpecForgeParser
from arrowfeed.draft.templates import NamedTemplate
from arrowfeed.draft.turns import as_specforge_reads, count_per_row, has_role
from arrowfeed.rows.labels import IGNORED, after_prefix
from arrowfeed.sources.cells import TEXT
from arrowfeed.sources.conversations import Conversations
from arrowfeed.sources.examples import Chats, Examples, TextPairs, Texts, Tokenized
from arrowfeed.tokens.encoder import Encoder

NO_ANSWER_FOUND = "no answer found by the template's markers"

Masked = tuple[Ragged, np.ndarray]
"""Token ids, and for each of their values whether it is trained."""


class Masker:
    def __init__(
        self, tokenizer: Any, template: NamedTemplate | None, *, preformatted: bool, last_turn_only: bool
    ) -> None:
        self._encoder, self._renderer = Encoder(tokenizer), Renderer(tokenizer)
        self._template, self._preformatted, self._last_turn_only = template, preformatted, last_turn_only
        self._parser = SpecForgeParser(tokenizer, template, last_turn_only) if template and template.delegated else None

    def identity(self) -> Any:
        stages = [stage and stage.identity for stage in (self._encoder, self._renderer, self._parser)]
        return [stages, self._template and asdict(self._template), self._preformatted, self._last_turn_only]

    def encode(self, examples: Examples, notes: Notes) -> Masked:
        if isinstance(examples, Tokenized):
            return examples.ids, _supplied_mask(examples)
        if isinstance(examples, TextPairs):
            return self._pairs(examples, notes)
        if isinstance(examples, Texts) and not self._preformatted:
            ids = self._encoder.encode(examples.texts, notes, add_special_tokens=True)
            return ids, np.ones(len(ids.values), bool)
        if self._parser:
            return self._parser.encode(examples, notes)
        texts, spans = self._answers(examples, notes)
        spans = markers.last_of_each_row(spans) if self._last_turn_only else spans
        for ignored in self._template.ignored if self._template else ():
            spans = markers.without(spans, Ragged.from_strings(texts), ignored)
        return self._encoder.encode_with_spans(texts, spans, notes)

    def _answers(self, examples: Chats | Texts, notes: Notes) -> tuple[pa.LargeStringArray, Spans]:
        template = self._template
        if isinstance(examples, Texts):
            texts, scanned = examples.texts, Ragged.from_strings(examples.texts)
            header, end = (template.header, template.end) if template else own_markers(self._renderer)
            spans, expected = markers.answers(scanned, header, end), scanned.lengths > 0
        elif template is None:
            return self._renderer.render_with_spans(_without_prompt_answers(examples), notes)
        else:
            conversations = as_specforge_reads(_without_prompt_answers(examples), template, notes)
            texts, spans = render_with_markers(conversations, self._renderer, template, notes)
            trained = True if conversations.trained is None else conversations.trained
            expected = count_per_row(conversations, has_role(conversations, "assistant") & trained) > 0
        expected[spans.rows] = False
        notes.count("noticed", NO_ANSWER_FOUND, np.count_nonzero(expected & notes.usable(len(expected))))
        return texts, spans

    def _pairs(self, pairs: TextPairs, notes: Notes) -> Masked:
        texts = pc.binary_join_element_wise(pairs.prompts, pairs.completions, pa.scalar("", TEXT))
        ids = self._encoder.encode(texts, notes, add_special_tokens=True)
        shared, _ = self._encoder.shared_prefix(pairs.prompts, texts, ids, notes, add_special_tokens=True)
        return ids, after_prefix(ids, shared)


def _supplied_mask(examples: Tokenized) -> np.ndarray:
    if examples.labels is not None:
        return examples.labels != IGNORED
    return np.ones(len(examples.ids.values), bool) if examples.trained is None else examples.trained


def _without_prompt_answers(chats: Chats) -> Conversations:
    """Answers inside the prompt of a prompt-completion row are not trained."""
    conversations = chats.conversations
    if chats.prompt_lengths is None:
        return conversations
    in_prompt = np.zeros(len(conversations.roles), bool)
    in_prompt[ranges(conversations.offsets[:-1], chats.prompt_lengths)] = True
    trained = ~(in_prompt & has_role(conversations, "assistant"))
    trained = trained if conversations.trained is None else trained & conversations.trained
    return conversations if trained.all() else replace(conversations, trained=trained)
