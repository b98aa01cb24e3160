"""Examples of one shape to text and to token ids, as every TRL trainer does it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.chat.compat import adds_special_tokens, is_processor, tokenizer_of
from arrowfeed.chat.renderer import Renderer
from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans, common_lengths, ranges
from arrowfeed.schema.examples import Chats, Conversations, TextPairs, Texts
from arrowfeed.schema.messages import as_messages
from arrowfeed.schema.shapes import ExampleShape
from arrowfeed.tasks.plain_text import TextEnds, joined_texts
from arrowfeed.tokens.buffers import framed
from arrowfeed.tokens.encoder import Encoded, Encoder
from arrowfeed.tokens.literal import ChatEncoder

PROMPT_DIVERGES = "the prompt alone is tokenized differently from the start of prompt + completion"


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What differs between releases of transformers. The defaults are the newest's."""

    masks_by_end_characters: bool = False
    """transformers has the fault that `count_misread_spans` counts."""


NEWEST = Rules()


class Tokenizing:
    """Plain text gets the tokenizer's special tokens and an EOS. A chat template writes its own."""

    def __init__(
        self, processing_class: Any, shape: ExampleShape, chat_template: str | None = None, rules: Rules = NEWEST
    ) -> None:
        tokenizer = tokenizer_of(processing_class)
        self.encoder, self.rules = (ChatEncoder if shape.is_conversational else Encoder)(tokenizer), rules
        self.settings: dict[str, Any] = {}
        self._plain = shape.kind in ("text", "text_pairs")
        self.runs_own_code = False
        self._image_token: int | None = None
        if self._plain:
            self._adds_specials = adds_special_tokens(processing_class)
            self._ends = TextEnds.of(tokenizer, self._adds_specials)
            self.settings = {"special tokens": [asdict(self._ends), self._adds_specials]}
        elif shape.kind != "tokenized":
            if chat_template is None and processing_class.chat_template is None:
                owner = "processor" if is_processor(processing_class) else "tokenizer"
                raise DataError(
                    f"Column {shape.columns[0]!r} holds conversations, but the {owner} has no chat template. "
                    "Set `chat_template_path` to a template file or to a model that has one."
                )
            self.has_row_kwargs = "chat_template_kwargs" in shape.names
            self.renderer = Renderer(processing_class, chat_template, has_row_kwargs=self.has_row_kwargs)
            self.runs_own_code = self.renderer.runs_own_code
            self._frame = _frame_of_chats(processing_class, self.renderer)
            self._adds_specials = any(self._frame)
            self.settings = {"chat template": self.renderer.identity, "special tokens": self._frame}
        if self.settings:
            self.settings |= {"tokenizer": self.encoder.identity, "release of TRL": asdict(rules)}

    def refuse_token(self, image_token: int | None) -> None:
        self._image_token = image_token
        self.settings |= {} if image_token is None else {"image token": image_token}

    def reject_image_tokens(self, ids: Ragged, notes: Notes) -> None:
        """It would be trained without pixels, or take a part of another row's image."""
        if self._image_token is not None:
            rows = np.flatnonzero(ids.with_values(ids.values == self._image_token).count_nonzero())
            fix = 'remove it, or name the column of images with dataset_columns={"images": ...}'
            notes.reject(rows, column=None, cause="the text holds the image token, but no image", fix=fix)

    def fit(self, examples: Any, notes: Notes) -> Any:
        """Chats in the form that the template reads, and other examples as they are."""
        if not isinstance(examples, Chats):
            return examples
        return replace(examples, conversations=self.renderer.fit(examples.conversations, notes))

    def fit_answers(self, sides: Sequence[Any], notes: Notes) -> list[Any]:
        """As `fit`, for examples with one prompt whose answers are to be trained."""
        sides = [self.fit(side, notes) for side in sides]
        if not isinstance(sides[0], Chats):
            return sides
        thinking = self.renderer.with_thinking([side.conversations for side in sides], notes)
        return [replace(side, conversations=own) for side, own in zip(sides, thinking, strict=True)]

    def with_markers_as_text(self, examples: Any, notes: Notes) -> Any:
        """The last step before rendering. What it gives is only for `texts`, `prompts` and the encoder."""
        if not isinstance(examples, Chats):
            return examples
        return replace(examples, conversations=self.renderer.with_markers_as_text(examples.conversations, notes))

    def spell(self, conversations: Conversations) -> list[list[dict[str, Any]]]:
        return self.renderer.spelled(conversations)

    def ids_and_mask(
        self, texts: pa.LargeStringArray, spans: Spans, notes: Notes, *, is_needed: bool = True
    ) -> tuple[Ragged, np.ndarray]:
        """Return the ids of rendered chats, and for each of the flat ids the value of its span, or 0.

        A mask that is not needed for training has no spans in the rows for which it would be slow.
        """
        if is_needed:
            ids, mask = self.encoder.encode_with_spans(texts, spans, notes)
        else:
            ids = self.encoder.encode(texts, notes, add_special_tokens=False)
            mask = self.encoder.mask_where_known(texts, ids, spans)
        if not self._adds_specials:
            return ids, mask
        whole = framed(ids, *self._frame)
        inside = np.zeros(len(whole.values), mask.dtype)
        inside[ranges(whole.offsets[:-1] + len(self._frame[0]), ids.lengths)] = mask
        return whole, inside

    def anchors(self, conversations: Conversations) -> tuple[str, ...]:
        """Return the markers before which `ids_and_mask` may be given a chat's text in parts."""
        return () if self._adds_specials else self.encoder.anchors(self.renderer.probe_text(conversations))

    def texts(self, examples: Texts | TextPairs | Chats, notes: Notes) -> pa.LargeStringArray:
        match examples:
            case Texts(texts):
                return self._ends.with_eos(texts)
            case TextPairs(prompts, completions):
                return joined_texts(prompts, self._ends.with_eos(completions))
            case Chats(conversations):
                return self.renderer.render(conversations, notes)

    def prompts(self, examples: TextPairs | Chats, notes: Notes) -> pa.LargeStringArray:
        """Counts nothing, since the rows were counted with their whole texts."""
        if isinstance(examples, TextPairs):
            return examples.prompts
        with notes.only_faults() as uncounted:
            assert examples.prompt_lengths is not None
            opening = examples.conversations.first(examples.prompt_lengths)
            return self.renderer.render(opening, uncounted, add_generation_prompt=True)

    def ids(self, texts: pa.LargeStringArray, notes: Notes) -> Ragged:
        return self._with_single_ends(self.encoder.encode(texts, notes, add_special_tokens=self._adds_specials), notes)

    def ids_like(self, texts: pa.LargeStringArray, known: Encoded, notes: Notes) -> Ragged:
        """As `ids`, without encoding again what the known texts start with too."""
        ids = self.encoder.encode_like(texts, known, notes, add_special_tokens=self._adds_specials)
        return self._with_single_ends(ids, notes)

    def prompt_tokens(
        self, prompts: pa.LargeStringArray, texts: pa.LargeStringArray, ids: Ragged, notes: Notes
    ) -> np.ndarray:
        """How many of each row's ids are its prompt: those that the prompt alone starts with too, as a rule."""
        adds = self._adds_specials
        if self._plain and self._ends.added_bos_id is not None:
            with notes.only_faults() as uncounted:
                own = self._ends.with_one_bos(
                    self.encoder.encode(prompts, uncounted, add_special_tokens=adds), uncounted
                )
            shared, alone = common_lengths(own, ids), own.lengths
        else:
            shared, alone = self.encoder.shared_prefix(Encoded(prompts, texts, ids), notes, add_special_tokens=adds)
        closing = self._plain and self._ends.added_eos_id is not None
        notes.count("noticed", PROMPT_DIVERGES, (shared < alone - closing).sum())
        # An EOS that the tokenizer adds to the prompt alone can match the completion's own, if that is all there is.
        return np.minimum(shared, alone - closing)

    def _with_single_ends(self, ids: Ragged, notes: Notes) -> Ragged:
        return self._ends.with_one_eos(self._ends.with_one_bos(ids, notes), notes) if self._plain else ids


def _frame_of_chats(processing_class: Any, renderer: Renderer) -> tuple[list[int], list[int]]:
    """The ids before and after a chat's. Unlike a tokenizer, a processor adds them unless the template writes a BOS."""
    if not is_processor(processing_class):
        return [], []
    tokenizer = processing_class.tokenizer
    bare, framed = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (False, True))
    if bare == framed or not adds_special_tokens(processing_class):
        return [], []
    text = renderer.render(as_messages("user", pa.array(["a"], pa.large_string())), Notes())[0].as_py()
    if tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token):
        return [], []
    start = framed.index(bare[0])
    return framed[:start], framed[start + len(bare) :]
