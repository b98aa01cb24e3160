"""Supervised examples to token ids and labels, before any length limit."""

from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from arrowfeed.chat.compiler.plans import Written
from arrowfeed.chat.history import PROMPT_KEPT, TRAILING, Cuts
from arrowfeed.chat.losses import may_lose_reasoning
from arrowfeed.chat.renderer import Renderer
from arrowfeed.chat.segments import Segments
from arrowfeed.chat.turns import Splits, Turns, rows_with_own_template, with_own_template
from arrowfeed.core.names import IGNORED
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans
from arrowfeed.engine.window import Tokens
from arrowfeed.rows.lists import after_prefix
from arrowfeed.schema.examples import Chats, Examples, TextPairs, Tokenized
from arrowfeed.schema.in_loss import has_any_weight
from arrowfeed.schema.repairs import SPLIT
from arrowfeed.schema.shapes import ExampleShape
from arrowfeed.tasks.scoring import reject_empty, scored, trained_where_scored, with_weights_in_loss
from arrowfeed.tasks.token_spans import Palette
from arrowfeed.tasks.tokenizing import NEWEST, Rules, Tokenizing
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.tokens.reference import Offsets


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Which tokens are trained."""

    completion_only: bool = True
    assistant_only: bool = False
    last_turn_only: bool = False
    split_turns: bool | str = False
    """With "auto", only the conversations that would lose reasoning are split."""

    @property
    def as_served(self) -> bool:
        """Whether each trained answer follows the prompt that the model's own template gives it at inference."""
        return self.split_turns is True or self.last_turn_only


class Labels(NamedTuple):
    ids: Ragged
    trained: np.ndarray | None
    """Whether each id is trained. None stands for all."""
    spans: Tokens
    """The columns of the parts and weights, which only chats have."""


class Labeller:
    def __init__(
        self,
        tokenizer: Any,
        shape: ExampleShape,
        loss: Loss,
        chat_template: str | None = None,
        rules: Rules = NEWEST,
        spare_template: str | None = None,
    ) -> None:
        """`chat_template` is TRL's training template, if TRL would use it.

        A row that is split has the model's own. The spare one, by default the same, writes the answers that it cannot.
        """
        self.loss = loss
        self.may_split = shape.is_conversational and (loss.as_served or loss.split_turns == "auto")
        self.most_rows: int | None = None
        """How many rows of a split conversation are made. The sample check needs only a few."""
        self._column = shape.names.get("completion") or shape.names.get("output") or shape.columns[0]
        self._spare_template = spare_template or chat_template
        self.tokenizing = Tokenizing(tokenizer, shape, None if loss.as_served else chat_template, rules)
        has_two = self.may_split and not loss.as_served and chat_template is not None
        self._own_renderer = Renderer(tokenizer, has_row_kwargs=self.tokenizing.has_row_kwargs) if has_two else None

    def settings(self) -> dict[str, Any]:
        names = ("completion_only_loss", "assistant_only_loss", "last_turn_only", "split_turns")
        loss = dict(zip(names, astuple(self.loss), strict=True))
        templates: dict[str, Any] = {"training template": self._spare_template if self.loss.as_served else None}
        if self.may_split and not self.loss.as_served:
            templates["templates of split rows"] = [
                self._own_renderer and self._own_renderer.identity,
                self._spare_template,
            ]
        return {**loss, **templates, **self.tokenizing.settings}

    def fit(self, examples: Examples, notes: Notes) -> Examples:
        """The examples in the form that the template reads. Rejects those without an answer."""
        # A completion may be another speaker's on purpose, as for a model that plays the user.
        is_paired = isinstance(examples, Chats) and examples.prompt_lengths is not None
        if not is_paired or self.loss.assistant_only:
            reject_empty(examples, self._column, notes)
        examples = self.scored(examples, notes)
        if self._own_renderer is not None and isinstance(examples, Chats):
            examples = self._with_own_template(examples, self._own_renderer)
        return self.tokenizing.fit_answers([examples], notes)[0]

    def scored(self, examples: Examples, notes: Notes) -> Examples:
        """Return the examples with their answers marked, and with only the weights that this loss meets."""
        loss = self.loss
        examples = scored(examples, notes, in_prompt=not loss.completion_only, only_last=loss.last_turn_only)
        if not isinstance(examples, Chats):
            return examples
        return with_weights_in_loss(
            examples, notes, answers_only=loss.assistant_only, completion_only=loss.completion_only
        )

    def _with_own_template(self, chats: Chats, own: Renderer) -> Chats:
        """Give the rows that will be split the model's own template, in the place of TRL's training template."""
        if len(rows := may_lose_reasoning(chats.conversations)) == 0:
            return chats
        [fitted] = own.with_thinking([own.fit(chats.conversations.take(rows), Notes())], Notes())
        rows = rows[own.drops_reasoning(own.with_markers_as_text(fitted, Notes()), self._spare_template)]
        return replace(chats, conversations=with_own_template(chats.conversations, rows))

    def rows_to_split(self, examples: Examples) -> np.ndarray:
        """Return the rows whose answers are trained as they are served."""
        if not (self.may_split and isinstance(examples, Chats)):
            return np.empty(0, np.int64)
        conversations = examples.conversations
        if self.loss.as_served:
            return np.arange(len(conversations))
        if self._own_renderer is None:
            return self.tokenizing.renderer.drops_reasoning(conversations, self._spare_template)
        return rows_with_own_template(conversations)

    def split(self, chats: Chats, rows: np.ndarray, notes: Notes, *, abridges: bool = True) -> Splits:
        """Return where these rows are cut."""
        conversations = trained_where_scored(chats.conversations)
        with notes.of_pieces(rows) as own:
            found = self.tokenizing.renderer.cuts(
                conversations.take(rows), own, self._spare_template, abridges=abridges
            )
        plans = [Cuts([])] * len(conversations)
        for row, plan in zip(rows.tolist(), found, strict=True):
            is_trailing = plan.ends_untrained and self.loss.assistant_only
            plans[row] = plan._replace(rows=plan.rows[: len(plan.rows) - is_trailing][: self.most_rows])
            if plan.moved is not None and not self.loss.assistant_only:
                cause = (
                    f"the chat template moves message {plan.moved + 1} before earlier answers, "
                    "so it cannot be trained when the conversation is split"
                )
                fix = "move its text into the next question, or set assistant_only_loss=True or split_turns=False"
                notes.reject([row], column=None, cause=cause, fix=fix)
        if self.loss.assistant_only:
            notes.mark("noticed", TRAILING, rows[[plan.ends_untrained for plan in found]])
        skips_prompt = self.loss.completion_only and not self.loss.assistant_only
        splits = Splits.of(conversations, plans, chats.prompt_lengths if skips_prompt else None)
        notes.mark("repaired", SPLIT, splits.owners[splits.starts > 0] if self.loss.as_served else rows)
        notes.mark("repaired", PROMPT_KEPT, splits.owners[splits.after_prompt.astype(bool)])
        return splits

    def render(self, turns: Turns, notes: Notes) -> tuple[Written, Segments]:
        return self.tokenizing.renderer.render_turns(turns, notes, answers_only=self.loss.assistant_only)

    def label(self, examples: Examples, notes: Notes) -> Labels:
        if isinstance(examples, Tokenized):
            return Labels(examples.ids, examples.trained if examples.labels is None else examples.labels != IGNORED, {})
        if isinstance(examples, Chats):
            return self._label_chats(examples, notes)
        texts = self.tokenizing.texts(examples, notes)
        ids = self.tokenizing.ids(texts, notes)
        prompts = self._prompt_tokens(examples, texts, ids, notes) if isinstance(examples, TextPairs) else None
        return Labels(ids, None if prompts is None else after_prefix(ids, prompts), {})

    def _label_chats(self, chats: Chats, notes: Notes) -> Labels:
        tokenizing, is_whole = self.tokenizing, not (isinstance(chats, Turns) or self.loss.assistant_only)
        if isinstance(chats, Turns):
            (texts, *_), segments = self.render(chats, notes)
        elif is_whole:
            texts, segments = tokenizing.renderer.render_whole(chats.conversations, notes)
        else:
            texts, segments = tokenizing.renderer.render_answers(chats.conversations, notes)
        palette, spans = Palette.of(segments, trains_rest=is_whole)
        is_needed = not is_whole or bool(has_any_weight(chats.conversations).any())
        ids, ranks = tokenizing.ids_and_mask(texts, spans, notes, is_needed=is_needed)
        if tokenizing.rules.masks_by_end_characters and not (is_whole or isinstance(chats, Turns)):
            answers = segments.take(segments.weights > 0).as_spans()
            count_misread_spans(texts, answers, ids.with_values(ranks > 0), tokenizing.encoder, notes)
        prompts = None if chats.prompt_lengths is None else self._prompt_tokens(chats, texts, ids, notes)
        return Labels(ids, *palette.labels(ids.with_values(ranks), prompts))

    def _prompt_tokens(
        self, examples: TextPairs | Chats, texts: pa.LargeStringArray, ids: Ragged, notes: Notes
    ) -> np.ndarray | None:
        """Return how many of each example's ids are its prompt, or None if prompts are trained."""
        if not self.loss.completion_only:
            return None
        return self.tokenizing.prompt_tokens(self.tokenizing.prompts(examples, notes), texts, ids, notes)


def with_mask(ids: Ragged, trained: np.ndarray | None) -> Tokens:
    """`trained` has a flag for each id. None stands for all."""
    mask = ids.with_values(np.ones(len(ids.values), np.int8) if trained is None else trained.view(np.int8))
    return {"input_ids": ids, "trained": mask, "targets": mask.count_nonzero()}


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
