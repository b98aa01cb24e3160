"""Supervised examples to token ids and labels, before any length limit."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.base.errors import DataError
from arrowfeed.base.notes import Notes
from arrowfeed.base.ragged import Ragged, offsets_of
from arrowfeed.base.spans import Spans
from arrowfeed.chat.renderer import Renderer
from arrowfeed.prepare.plain_text import TextEnds, joined
from arrowfeed.rows.labels import after_prefix, labels_from
from arrowfeed.sources.conversations import Conversations
from arrowfeed.sources.examples import Chats, Examples, TextPairs, Texts, Tokenized
from arrowfeed.sources.shapes import Shape
from arrowfeed.tokens.encoder import Encoder

PROMPT_DIVERGES = "the prompt alone is tokenized differently from the start of prompt + completion"

Labelled = tuple[Ragged, np.ndarray]
"""Ids, and the labels of their flat values: the very same array where every token is trained."""


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Which tokens are trained."""

    completion_only: bool = True
    assistant_only: bool = False
    last_turn_only: bool = False


class Labeller:
    def __init__(self, tokenizer: Any, shape: Shape, loss: Loss, chat_template: str | None = None) -> None:
        self.loss = loss
        self._column = shape.columns[0]
        self._encoder = Encoder(tokenizer)
        self._identity: list[Any] = [asdict(loss)]
        if shape.kind in ("text", "text_pairs"):
            self.ends = TextEnds.of(tokenizer)
            self._identity += [self._encoder.identity, asdict(self.ends)]
        elif shape.kind != "tokenized":
            if chat_template is None and tokenizer.chat_template is None:
                raise DataError(
                    f"Column {self._column!r} holds conversations, but the tokenizer has no chat template. "
                    "Set `chat_template_path` to a template file or to a model that has one."
                )
            self._renderer = Renderer(tokenizer, chat_template)
            self._identity += [self._encoder.identity, self._renderer.identity]

    def identity(self) -> list[Any]:
        return self._identity

    def label(self, examples: Examples, notes: Notes) -> Labelled:
        match examples:
            case Texts(texts):
                ids = self._encode_plain(self.ends.with_eos(self.ends.without_bos(texts, notes)), notes)
                return ids, ids.values
            case TextPairs(prompts, completions):
                return self._text_pairs(self.ends.without_bos(prompts, notes), self.ends.with_eos(completions), notes)
            case Chats(conversations, prompt_lengths):
                return self._chats(conversations, prompt_lengths, notes)
            case Tokenized(ids, labels, trained):
                return ids, _masked(ids, trained) if labels is None else labels

    def _encode_plain(self, texts: pa.LargeStringArray, notes: Notes) -> Ragged:
        return self.ends.with_one_eos(self._encoder.encode(texts, notes, add_special_tokens=True), notes)

    def _text_pairs(self, prompts: pa.LargeStringArray, completions: pa.LargeStringArray, notes: Notes) -> Labelled:
        texts = joined(prompts, completions)
        ids = self._encoder.encode(texts, notes, add_special_tokens=True)
        single = self.ends.with_one_eos(ids, notes)
        if not self.loss.completion_only:
            return single, single.values
        shared = self._prompt_tokens(prompts, texts, ids, notes, add_special_tokens=True)
        # An EOS that the tokenizer adds to the prompt alone can match the completion's own, if that is all there is.
        return single, _masked(single, after_prefix(single, np.minimum(shared, single.lengths)))

    def _chats(self, conversations: Conversations, prompt_lengths: np.ndarray | None, notes: Notes) -> Labelled:
        trained: np.ndarray | None = None
        if self.loss.assistant_only:
            texts, spans = self._renderer.render_with_spans(self._with_trained_turns(conversations, notes), notes)
            ids, trained = self._encoder.encode_with_spans(texts, spans, notes)
        elif conversations.trained is not None and not conversations.trained.all():
            texts = self._renderer.render(conversations, notes)
            ids, left_out = self._encoder.encode_with_spans(texts, self._spans_left_out(conversations, notes), notes)
            trained = ~left_out
        else:
            texts = self._renderer.render(conversations, notes)
            ids = self._encoder.encode(texts, notes, add_special_tokens=False)
        if prompt_lengths is not None and self.loss.completion_only:
            with notes.only_faults() as uncounted:
                prompts = self._renderer.render(
                    conversations.first(prompt_lengths), uncounted, add_generation_prompt=True
                )
            completion = after_prefix(ids, self._prompt_tokens(prompts, texts, ids, notes, add_special_tokens=False))
            trained = completion if trained is None else trained & completion
        return ids, _masked(ids, trained)

    def _prompt_tokens(
        self,
        prompts: pa.LargeStringArray,
        texts: pa.LargeStringArray,
        ids: Ragged,
        notes: Notes,
        *,
        add_special_tokens: bool,
    ) -> np.ndarray:
        with notes.only_faults() as uncounted:
            shared, alone = self._encoder.shared_prefix(
                prompts, texts, ids, uncounted, add_special_tokens=add_special_tokens
            )
        closing = add_special_tokens and self.ends.added_eos_id is not None
        notes.count("noticed", PROMPT_DIVERGES, (shared < alone - closing).sum())
        return shared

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
            _, spans = self._renderer.render_with_spans(replace(conversations, trained=left_out).take(rows), uncounted)
        return replace(spans, rows=rows[spans.rows])


def _is_assistant(conversations: Conversations) -> np.ndarray:
    return pc.equal(conversations.roles, "assistant").to_numpy(zero_copy_only=False)


def _masked(ids: Ragged, trained: np.ndarray | None) -> np.ndarray:
    return ids.values if trained is None else labels_from(ids.values, trained)
