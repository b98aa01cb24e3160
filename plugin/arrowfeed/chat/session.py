"""What a `Renderer` learns about its templates, and the steps of a batch that use it."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_intdigest

from arrowfeed.chat.batch import RenderBatch
from arrowfeed.chat.bound import AFTER_PROMPT, BoundTemplate, Goal
from arrowfeed.chat.compiler.planner import Compiler
from arrowfeed.chat.fitting import fitted
from arrowfeed.chat.habits import SWITCHES, Habits
from arrowfeed.chat.history import PROMPT_KEPT, SPLIT, Cut, cuts_of
from arrowfeed.chat.losses import TEXT_LEFT_OUT, losses_of, shortened_rows
from arrowfeed.chat.markers import with_markers_as_text
from arrowfeed.chat.outlines import Outlines
from arrowfeed.chat.reasoning import THINKING_ON, reasons, with_mentions_as_text, with_variable
from arrowfeed.chat.selection import Templates
from arrowfeed.chat.unread import account_for_template_inputs
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Spans
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.in_loss import left_out_in_part
from arrowfeed.schema.values import TEXT

_MOST_ANSWERS = 100_000


class Session:
    def __init__(self, processing_class: Any, template: str | None, today: date) -> None:
        self._templates, self._compiler = Templates(processing_class, template, today), Compiler()
        self._answers: dict[tuple[Any, ...], Any] = {}

    def fit(self, conversations: Conversations, notes: Notes, decodes_arguments: bool) -> Conversations:
        for habits, mask in self._by_habits(conversations).items():
            conversations = fitted(conversations, mask, habits, notes, decodes_arguments=decodes_arguments)
        return conversations

    def with_thinking(self, sides: Sequence[Conversations], notes: Notes) -> Sequence[Conversations]:
        for bound, rows in list(self._templates.groups(sides[0])):
            if (name := bound.thinking_switch) and not bound.switch_turned_off:
                reasoning = np.logical_or.reduce([reasons(side, in_text=bound.habits.has_think_tags) for side in sides])
                notes.mark("repaired", THINKING_ON, rows := rows[reasoning[rows]])
                sides = [with_variable(side, rows.tolist(), name, SWITCHES[name][0]) for side in sides]
        return sides

    def with_markers_as_text(self, conversations: Conversations, notes: Notes) -> Conversations:
        for habits, mask in self._by_habits(conversations).items():
            conversations = with_markers_as_text(conversations, mask, habits.markers, notes)
            if habits.has_think_tags:
                conversations = with_mentions_as_text(conversations, mask[conversations.owners], notes)
        return conversations

    def _by_habits(self, conversations: Conversations) -> dict[Habits, np.ndarray]:
        """The mask of the rows for each template."""
        masks: dict[Habits, np.ndarray] = {}
        for bound, rows in self._templates.groups(conversations):
            masks.setdefault(bound.habits, np.zeros(len(conversations), bool))[rows] = True
        return masks

    def spelled(self, conversations: Conversations, row: int) -> list[dict[str, Any]]:
        messages = conversations.messages(row)
        return next(
            (bound.spelled(messages) for bound, _ in self._templates.groups(conversations.take(np.array([row])))),
            messages,
        )

    def render(self, conversations: Conversations, notes: Notes, add_generation_prompt: bool) -> pa.LargeStringArray:
        if add_generation_prompt:  # A prompt's losses are found in its whole conversation.
            return RenderBatch(self._templates, self._compiler, conversations, notes).texts(Goal.PROMPT)
        texts = self._checked_batch(conversations, notes, Goal.TEXT).texts(Goal.TEXT)
        self._notice_shortened(conversations, texts, notes)
        return texts

    def render_with_spans(
        self, conversations: Conversations, notes: Notes, are_split: bool
    ) -> tuple[pa.LargeStringArray, Spans]:
        goal = Goal.TURNS if are_split else Goal.SPANS
        texts, spans, trained = self._checked_batch(conversations, notes, goal).texts_and_answers(goal)
        self._notice_shortened(conversations, texts, notes)
        return texts, spans.where(trained)

    def spans_left_out(self, conversations: Conversations, notes: Notes) -> Spans:
        rows = np.flatnonzero(conversations.count_per_row(left_out_in_part(conversations)))
        with notes.only_faults(rows) as own:
            batch = RenderBatch(self._templates, self._compiler, conversations.take(rows), own)
            _, spans, trained = batch.texts_and_answers(Goal.SPANS)
        spans = spans.where(~trained)
        return replace(spans, rows=rows[spans.rows])

    def split_turns(
        self, conversations: Conversations, notes: Notes, spare_template: str | None
    ) -> tuple[Conversations, np.ndarray]:
        def with_kwarg(row: int, name: str, value: Any) -> str:
            return json.dumps({name: value} | conversations.template_kwargs_of(row))

        def with_spare(row: int) -> str:
            return with_kwarg(row, "chat_template", spare_template)

        def find_cuts(outlines: Outlines, at: int, bound: BoundTemplate, row: int) -> Any:
            spare = self._templates.choose(with_spare(row), bound.has_tools) if spare_template else None
            return cuts_of(outlines[at], bound, spare)

        plans = [[Cut(length, [])] for length in conversations.lengths.tolist()]
        noticed: dict[str, list[np.ndarray]] = {}
        for (cuts, notices), rows in self._by_outline(conversations, ("cuts", spare_template), find_cuts):
            for row in rows.tolist():
                plans[row] = cuts
            for label in notices:
                noticed.setdefault(label, []).append(rows)
        _mark(notes, noticed)
        counts = np.array(list(map(len, plans)), np.int64)
        notes.mark("repaired", SPLIT, np.flatnonzero(counts > 1))
        owners, cuts = np.repeat(np.arange(len(plans)), counts), [cut for plan in plans for cut in plan]
        lengths = np.array([cut.length for cut in cuts], np.int64)
        pieces = conversations.take(owners, lengths)
        trained = ~pieces.has_role("assistant")
        trained[
            [start + answer for start, cut in zip(pieces.offsets, cuts, strict=False) for answer in cut.answers]
        ] = True
        notes.mark("repaired", PROMPT_KEPT, owners[np.array([cut.after_prompt for cut in cuts], bool)])
        if any(cut.by_spare or cut.after_prompt for cut in cuts):
            own = [None] * len(cuts) if pieces.template_kwargs is None else pieces.template_kwargs.to_pylist()
            kwargs = [
                with_spare(row) if cut.by_spare else with_kwarg(row, AFTER_PROMPT, True) if cut.after_prompt else given
                for row, cut, given in zip(owners.tolist(), cuts, own, strict=True)
            ]
            pieces = replace(pieces, template_kwargs=pa.array(kwargs, TEXT))
        return replace(pieces, trained=None if trained.all() else trained), owners

    def _checked_batch(self, conversations: Conversations, notes: Notes, goal: Goal) -> RenderBatch:
        def find_losses(outlines: Outlines, at: int, bound: BoundTemplate, row: int) -> Any:
            return losses_of(outlines[at], bound, goal)

        kept = np.ones(len(conversations), bool)
        noticed: dict[str, list[np.ndarray]] = {}
        for losses, rows in self._by_outline(conversations, ("losses", goal), find_losses, notes):
            if losses.wrong:
                notes.reject(rows, column=None, cause=losses.wrong.cause, fix=losses.wrong.fix)
                kept[rows] = False
            for label in losses.notices:
                noticed.setdefault(label, []).append(rows)
        _mark(notes, noticed)
        conversations = conversations if kept.all() else conversations.first(conversations.lengths * kept)
        return RenderBatch(self._templates, self._compiler, conversations, notes)

    def _notice_shortened(self, conversations: Conversations, texts: pa.LargeStringArray, notes: Notes) -> None:
        for bound, rows in self._templates.groups(conversations):
            if roles := bound.habits.shortened_roles:
                shortened = shortened_rows(conversations.take(rows), texts.take(rows).to_pylist(), roles)
                notes.mark("noticed", TEXT_LEFT_OUT, rows[shortened])

    def _by_outline(
        self, conversations: Conversations, question: Any, answer: Callable[..., Any], notes: Notes | None = None
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """The answer for each outline, which is kept for later batches, and its rows.

        `notes` is given the keys and the variables that the template does not read.
        """
        for bound, rows in self._templates.groups(conversations):
            own = conversations if len(rows) == len(conversations) else conversations.take(rows)
            outlines = Outlines(own, bound)
            if notes is not None:
                with notes.of_pieces(rows) as own_notes:
                    account_for_template_inputs(own, outlines.unread_keys, bound, own_notes)
            for text, alike in outlines.groups():
                key = (question, bound, xxh3_128_intdigest(text.encode()))
                if (found := self._answers.get(key)) is None:
                    if len(self._answers) >= _MOST_ANSWERS:
                        self._answers.clear()
                    found = self._answers[key] = answer(outlines, alike[0], bound, rows[alike[0]])
                yield found, rows[alike]


def _mark(notes: Notes, noticed: dict[str, list[np.ndarray]]) -> None:
    for label, rows in noticed.items():
        notes.mark("noticed", label, np.concatenate(rows))
