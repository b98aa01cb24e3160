"""Supervised examples to token ids and labels, before any length limit."""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import IGNORED
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans
from arrowfeed.rows.lists import after_prefix
from arrowfeed.schema.examples import Chats, Examples, TextPairs, Texts, Tokenized
from arrowfeed.schema.in_loss import left_out_in_part
from arrowfeed.schema.shapes import ExampleShape
from arrowfeed.tasks.scoring import reject_empty, scored, trained_where_scored
from arrowfeed.tasks.tokenizing import NEWEST, Rules, Tokenizing
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.tokens.reference import Offsets


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Which tokens are trained."""

    completion_only: bool = True
    assistant_only: bool = False
    last_turn_only: bool = False
    split_turns: bool = False

    @property
    def as_served(self) -> bool:
        """Whether each trained answer follows the prompt that the model's own template gives it at inference."""
        return self.split_turns or self.last_turn_only


class Labeller:
    def __init__(
        self, tokenizer: Any, shape: ExampleShape, loss: Loss, chat_template: str | None = None, rules: Rules = NEWEST
    ) -> None:
        """`chat_template` is TRL's training template. For answers as served, it is a spare beside the model's own."""
        self.loss = loss
        self._column = shape.names.get("completion") or shape.names.get("output") or shape.columns[0]
        self._spare_template = chat_template if loss.as_served else None
        self.tokenizing = Tokenizing(tokenizer, shape, None if loss.as_served else chat_template, rules)

    def settings(self) -> dict[str, Any]:
        names = ("completion_only_loss", "assistant_only_loss", "last_turn_only", "split_turns")
        loss = dict(zip(names, astuple(self.loss), strict=True))
        return {**loss, "training template": self._spare_template, **self.tokenizing.settings}

    def fit(self, examples: Examples, notes: Notes) -> Examples:
        """The examples in the form that the template reads. Rejects those without an answer."""
        # A completion may be another speaker's on purpose, as for a model that plays the user.
        is_paired = isinstance(examples, Chats) and examples.prompt_lengths is not None
        if not is_paired or self.loss.assistant_only:
            reject_empty(examples, self._column, notes)
        examples = scored(examples, notes, in_prompt=not self.loss.completion_only, only_last=self.loss.last_turn_only)
        return self.tokenizing.fit_answers([examples], notes)[0]

    def split(self, examples: Examples, notes: Notes) -> tuple[Examples, np.ndarray | None]:
        """The examples to label, and if they were split, the row that each came from."""
        if not (self.loss.as_served and isinstance(examples, Chats)):
            return examples, None
        conversations = trained_where_scored(examples.conversations)
        pieces, owners = self.tokenizing.renderer.split_turns(conversations, notes, self._spare_template)
        return Chats(pieces), owners

    def label(self, examples: Examples, notes: Notes) -> tuple[Ragged, np.ndarray | None]:
        """The ids, and whether each is trained. None stands for all."""
        if isinstance(examples, Tokenized):
            return examples.ids, examples.trained if examples.labels is None else examples.labels != IGNORED
        texts, ids, trained = self._encoded(examples, notes)
        has_prompt = isinstance(examples, TextPairs) or (
            isinstance(examples, Chats) and examples.prompt_lengths is not None
        )
        if has_prompt and self.loss.completion_only:
            assert not isinstance(examples, Texts)
            prompts = self.tokenizing.prompts(examples, notes)
            completion = after_prefix(ids, self.tokenizing.prompt_tokens(prompts, texts, ids, notes))
            trained = completion if trained is None else trained & completion
        return ids, trained

    def _encoded(
        self, examples: Texts | TextPairs | Chats, notes: Notes
    ) -> tuple[pa.LargeStringArray, Ragged, np.ndarray | None]:
        """Texts, ids, and which of the ids are trained, prompts aside. None stands for all."""
        tokenizing = self.tokenizing
        if isinstance(examples, Chats) and self.loss.assistant_only:
            conversations, are_split = examples.conversations, self.loss.as_served
            texts, spans = tokenizing.renderer.render_with_spans(conversations, notes, are_split=are_split)
            ids, trained = tokenizing.ids_and_mask(texts, spans, notes)
            if tokenizing.rules.masks_by_end_characters:
                count_misread_spans(texts, spans, ids.with_values(trained), tokenizing.encoder, notes)
            return texts, ids, trained
        texts = tokenizing.texts(examples, notes)
        if isinstance(examples, Chats) and left_out_in_part(examples.conversations).any():
            spans = tokenizing.renderer.spans_left_out(examples.conversations, notes)
            ids, left_out = tokenizing.ids_and_mask(texts, spans, notes)
            return texts, ids, ~left_out
        return texts, tokenizing.ids(texts, notes), None


SPAN_EDGE = "mask kept to its span"


def count_misread_spans(
    texts: pa.LargeStringArray, spans: Spans, trained: Ragged, encoder: Encoder, notes: Notes
) -> None:
    """`trained` has a flag for each token."""
    data = Ragged.from_strings(texts)
    for row in np.unique(spans.rows[_doubtful(data, spans, trained, encoder)]):
        text, own = data[row].tobytes(), spans.rows == row
        starts, stops = ([len(text[:at].decode()) for at in edges[own]] for edges in (spans.starts, spans.stops))
        misread = _mask_by_end_characters(encoder.offsets(text.decode()), starts, stops)
        notes.repaired(SPAN_EDGE, not np.array_equal(misread, trained[row]))


def _doubtful(data: Ragged, spans: Spans, trained: Ragged, encoder: Encoder) -> np.ndarray:
    trims_spaces, drops_whitespace = (_token_at(encoder.offsets(f"a{blank}b"), 1) is None for blank in " \n")
    first, last = (data.values[data.offsets[spans.rows] + at] for at in (spans.starts, spans.stops - 1))
    at_a_space = (first == ord(" ")) | (last == ord(" "))
    opens_trained = trained.slice_rows(0, 1).count_nonzero() > 0
    return (last > 127) | opens_trained[spans.rows] | (at_a_space & trims_spaces) | drops_whitespace


def _mask_by_end_characters(offsets: Offsets, starts: list[int], stops: list[int]) -> np.ndarray:
    mask = np.zeros(len(offsets), bool)
    for start, stop in zip(starts, stops, strict=True):
        if (first := _token_at(offsets, start)) is None:
            break
        last = _token_at(offsets, stop - 1) or len(offsets)  # Token 0 is taken for no token, too.
        mask[first : last + 1] = True
    return mask


def _token_at(offsets: Offsets, character: int) -> int | None:
    return next((token for token, (start, stop) in enumerate(offsets) if start <= character < stop), None)
