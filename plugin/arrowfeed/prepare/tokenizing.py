"""Examples of one shape to text and to token ids, as every TRL trainer does it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.base.errors import DataError
from arrowfeed.base.notes import Notes
from arrowfeed.base.ragged import Ragged
from arrowfeed.chat.renderer import Renderer
from arrowfeed.prepare.plain_text import TextEnds, joined
from arrowfeed.sources.examples import Chats, TextPairs, Texts
from arrowfeed.sources.shapes import Shape
from arrowfeed.tokens.buffers import joined as joined_ids
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.tokens.prefixes import common_lengths

PROMPT_DIVERGES = "the prompt alone is tokenized differently from the start of prompt + completion"


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What differs between the host's releases. The defaults are the newest's."""

    whole_prompt: bool = False
    """A prompt has as many tokens as it has alone, also where the whole text starts with other ones."""
    masks_by_end_characters: bool = False
    """The host has the fault that `span_edges` counts."""


NEWEST = Rules()


class Tokenizing:
    """Plain text gets the tokenizer's special tokens and an EOS. A chat template writes its own."""

    def __init__(self, tokenizer: Any, shape: Shape, chat_template: str | None = None, rules: Rules = NEWEST) -> None:
        self.encoder, self.rules = Encoder(tokenizer), rules
        self.identity: list[Any] = []
        self._plain = shape.kind in ("text", "text_pairs")
        if self._plain:
            self._ends = TextEnds.of(tokenizer)
            self.identity = [self.encoder.identity, asdict(self._ends), asdict(rules)]
        elif shape.kind != "tokenized":
            if chat_template is None and tokenizer.chat_template is None:
                raise DataError(
                    f"Column {shape.columns[0]!r} holds conversations, but the tokenizer has no chat template. "
                    "Set `chat_template_path` to a template file or to a model that has one."
                )
            self.renderer = Renderer(tokenizer, chat_template)
            self.identity = [self.encoder.identity, self.renderer.identity, asdict(rules)]

    def texts(self, examples: Texts | TextPairs | Chats, notes: Notes) -> pa.LargeStringArray:
        match examples:
            case Texts(texts):
                return self._ends.with_eos(self._ends.without_bos(texts, notes))
            case TextPairs(prompts, completions):
                return self._ends.without_bos(joined(prompts, self._ends.with_eos(completions)), notes)
            case Chats(conversations):
                return self.renderer.render(conversations, notes)

    def prompts(self, examples: TextPairs | Chats, notes: Notes) -> pa.LargeStringArray:
        """Counts nothing, since the rows were counted with their whole texts."""
        with notes.only_faults() as uncounted:
            if isinstance(examples, TextPairs):
                return self._ends.without_bos(examples.prompts, uncounted)
            assert examples.prompt_lengths is not None
            opening = examples.conversations.first(examples.prompt_lengths)
            return self.renderer.render(opening, uncounted, add_generation_prompt=True)

    def ids(self, texts: pa.LargeStringArray, notes: Notes) -> Ragged:
        return self._with_one_eos(self.encoder.encode(texts, notes, add_special_tokens=self._plain), notes)

    def ids_like(
        self,
        texts: pa.LargeStringArray,
        notes: Notes,
        *,
        prompts: pa.LargeStringArray,
        known_texts: pa.LargeStringArray,
        known_ids: Ragged,
    ) -> Ragged:
        """As `ids`, without encoding again what `known_texts` start with too."""
        known = {"prompts": prompts, "known_texts": known_texts, "known_ids": known_ids}
        return self._with_one_eos(
            self.encoder.encode_like(texts, notes, add_special_tokens=self._plain, **known), notes
        )

    def prompt_tokens(
        self, prompts: pa.LargeStringArray, texts: pa.LargeStringArray, ids: Ragged, notes: Notes
    ) -> np.ndarray:
        """How many of each row's ids are its prompt: those that the prompt alone starts with too, as a rule."""
        shared, alone = self.encoder.shared_prefix(prompts, texts, ids, notes, add_special_tokens=self._plain)
        if self.rules.whole_prompt:
            notes.count("noticed", PROMPT_DIVERGES, (shared < alone).sum())
            return np.minimum(alone, ids.lengths)
        closing = self._plain and self._ends.added_eos_id is not None
        notes.count("noticed", PROMPT_DIVERGES, (shared < alone - closing).sum())
        # An EOS that the tokenizer adds to the prompt alone can match the completion's own, if that is all there is.
        return np.minimum(shared, alone - closing)

    def with_one_prompt(
        self, prompts: pa.LargeStringArray, texts: pa.LargeStringArray, sides: Sequence[Ragged], notes: Notes
    ) -> tuple[Sequence[Ragged], np.ndarray]:
        """Ids that all start with the same prompt ids, and how many those are. `texts` are the first side's."""
        if not self.rules.whole_prompt:
            shared = [common_lengths(sides[0], other) for other in sides[1:]]
            return sides, np.minimum.reduce([self.prompt_tokens(prompts, texts, sides[0], notes), *shared])
        with notes.only_faults() as uncounted:
            known = {"prompts": prompts, "known_texts": texts, "known_ids": sides[0]}
            alone = self.encoder.encode_like(prompts, uncounted, add_special_tokens=self._plain, **known)
        notes.count("noticed", PROMPT_DIVERGES, (common_lengths(alone, sides[0]) < alone.lengths).sum())
        return [joined_ids(alone, side.slice_rows(alone.lengths, side.lengths)) for side in sides], alone.lengths

    def _with_one_eos(self, ids: Ragged, notes: Notes) -> Ragged:
        return self._ends.with_one_eos(ids, notes) if self._plain else ids
