"""Conversations to text, and to the byte spans that are trained."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import xxhash

from arrowfeed.chat import probes
from arrowfeed.chat.batch import RenderBatch
from arrowfeed.chat.bound import BoundTemplate, Goal
from arrowfeed.chat.compat import has_own_method, is_processor, tokenizer_of
from arrowfeed.chat.compiler.planner import Compiler
from arrowfeed.chat.compiler.plans import Written
from arrowfeed.chat.fitting import fitted
from arrowfeed.chat.habits import SWITCHES, Habits
from arrowfeed.chat.history import OTHER_OPENING, Cut, Cuts, Splitter
from arrowfeed.chat.inlining_guard import ENOUGH_MESSAGES, inlining_is_exact
from arrowfeed.chat.losses import TEXT_LEFT_OUT, loses_reasoning, losses_of, may_lose_reasoning, shortened_rows
from arrowfeed.chat.markers import with_markers_as_text
from arrowfeed.chat.outlines import Outline, Outlines
from arrowfeed.chat.owner import reduced
from arrowfeed.chat.reasoning import THINKING_ON, reasons, with_mentions_as_text, with_variable
from arrowfeed.chat.segments import NO_MESSAGE, Segments
from arrowfeed.chat.selection import Templates
from arrowfeed.chat.turns import Turns, bounds_of
from arrowfeed.chat.unread import account_for_template_inputs
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans, common_lengths
from arrowfeed.schema.columns.extras import TEMPLATE_VARIABLES
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.in_loss import has_any_weight

_MOST_VERDICTS = 100_000
_CHATS = ("qaqa", "qcca")


def has_marks(template: str) -> bool:
    """Whether the template has a `{% generation %}` block. One that is only mentioned in a comment does not count."""
    try:
        tokens = [token for token in jinja2.Environment().lex(template) if token[1] != "whitespace"]
    except jinja2.TemplateSyntaxError:
        return False
    return any(kind == "block_begin" and name == "generation" for (_, kind, _), (_, _, name) in pairwise(tokens))


def may_drop_reasoning(processing_class: Any) -> bool:
    """A template that has no word for reasoning treats every answer's alike."""
    return bool(re.search("think|thought|reason", str(processing_class.chat_template), re.IGNORECASE))


def variables_read(processing_class: Any) -> tuple[str, ...]:
    """Those of the variables that a column can set which the chat template, or one of several, mentions."""
    words = set(re.findall(r"\w+", str(processing_class.chat_template)))
    return tuple(name for name in TEMPLATE_VARIABLES if name in words)


class Renderer:
    """Gives the text of `apply_chat_template`. A row that is rejected, or has no messages, gets an empty one.

    `template` is a template or the name of one of the tokenizer's. Calls may come from several threads at once.
    """

    def __init__(
        self,
        processing_class: Any,
        template: str | None = None,
        today: date | None = None,
        *,
        has_row_kwargs: bool = True,
    ) -> None:
        self._has_row_kwargs = has_row_kwargs
        self._owner, self._template, self._today = processing_class, template, today or date.today()
        self._templates, self._compiler = Templates(processing_class, template, self._today), Compiler()
        self._verdicts: dict[tuple[Any, ...], Any] = {}
        self._splitter = lru_cache(maxsize=1024)(Splitter)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Renderer, has_row_kwargs=self._has_row_kwargs), (self._owner, self._template, self._today)

    def reduce_for_a_worker(self) -> tuple[Any, ...]:
        """Rows' own `chat_template_kwargs` may ask for what only the real tokenizer does.

        A stream's may first appear late, so only the workers of stored data get a stand-in.
        """
        return Renderer, (self._owner if self._has_row_kwargs else reduced(self._owner), self._template, self._today)

    @property
    def identity(self) -> str:
        """Changes with everything but the rows that changes the text, unless the renderer `runs_own_code`."""
        import transformers

        own = self._owner.chat_template
        templates = json.dumps([self._template, own if self._template is None or isinstance(own, dict) else None])
        today = self._today.isoformat() if "strftime_now" in templates else None
        # transformers rewrites messages before the template sees them, in ways that change between releases.
        rewriter = [is_processor(self._owner), transformers.__version__]
        parts = [templates, tokenizer_of(self._owner).special_tokens_map, today, rewriter]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())

    @property
    def runs_own_code(self) -> bool:
        """Whether `apply_chat_template` is the user's, so that only its result can show what it does."""
        return has_own_method(self._owner)

    def fit(self, conversations: Conversations, notes: Notes, *, decodes_arguments: bool = False) -> Conversations:
        """Return canonical conversations in the form that the template reads."""
        for habits, mask in self._by_habits(conversations).items():
            conversations = fitted(conversations, mask, habits, notes, decodes_arguments=decodes_arguments)
        return conversations

    def with_thinking(self, sides: Sequence[Conversations], notes: Notes) -> Sequence[Conversations]:
        """Turn thinking on where the template has it off by default, and an answer in the loss has reasoning.

        The sides of a pair have one prompt, so they are changed alike.
        """
        for bound, rows in list(self._templates.groups(sides[0])):
            if (name := bound.thinking_switch) and not bound.switch_turned_off:
                reasoning = np.logical_or.reduce([reasons(side, in_text=bound.habits.has_think_tags) for side in sides])
                notes.mark("repaired", THINKING_ON, rows := rows[reasoning[rows]])
                sides = [with_variable(side, rows, name, SWITCHES[name][0]) for side in sides]
        return sides

    def with_markers_as_text(self, conversations: Conversations, notes: Notes) -> Conversations:
        """Break the template's markers inside messages. Only a `ChatEncoder` can encode the result."""
        for habits, mask in self._by_habits(conversations).items():
            conversations = with_markers_as_text(conversations, mask, habits.markers, notes)
            if habits.has_think_tags:
                conversations = with_mentions_as_text(conversations, mask[conversations.owners], notes)
        return conversations

    def spelled(self, conversations: Conversations) -> list[list[dict[str, Any]]]:
        """Return each row of fitted conversations as the template is given it."""
        bounds, rows = self._templates.of_rows(conversations, Notes()), conversations.messages_by_row()
        return [bound.spelled(own) if bound else own for bound, own in zip(bounds, rows, strict=True)]

    def probe_text(self, conversations: Conversations) -> str:
        """Return a made-up chat as the templates of these rows write it, which shows their markers."""
        bounds = [bound for bound, _ in self._templates.groups(conversations)]
        chats = ((bound, probes.conversation(kinds, bound.habits.usual_call)) for bound in bounds for kinds in _CHATS)
        return "".join(dict.fromkeys(bound.text_if_accepted(messages) or "" for bound, messages in chats))

    def drops_reasoning(self, conversations: Conversations, spare_template: str | None) -> np.ndarray:
        """Return the rows that lose the reasoning of an earlier answer that is trained, unless they are split."""
        if len(rows := may_lose_reasoning(conversations)) == 0:
            return rows
        own, drops = conversations.take(rows), np.zeros(len(rows), bool)

        def judge(outline: Outline, bound: BoundTemplate, runner: BoundTemplate, row: int) -> Any:
            spare = self._spare(own, row, bound, spare_template)
            return loses_reasoning(outline, runner, [bound, spare] if spare else [bound])

        for verdict, alike in self._by_outline(own, ("drops", spare_template), judge):
            drops[alike] = verdict
        return rows[drops]

    def cuts(
        self, conversations: Conversations, notes: Notes, spare_template: str | None, *, abridges: bool
    ) -> list[Cuts]:
        """Return for each conversation the rows in which each trained answer has its context of inference."""

        def find_cuts(outline: Outline, bound: BoundTemplate, runner: BoundTemplate, row: int) -> Any:
            splitter = self._splitter(bound, self._spare(conversations, row, bound, spare_template))
            return splitter.cuts(outline, runner, abridges=abridges)

        plans = [Cuts([Cut(length)]) for length in conversations.lengths.tolist()]
        for cuts, rows in self._by_outline(conversations, ("cuts", spare_template, abridges), find_cuts):
            for row in rows.tolist():
                plans[row] = cuts
        notes.mark("noticed", OTHER_OPENING, np.flatnonzero([plan.has_other_opening for plan in plans]))
        return plans

    def _spare(
        self, conversations: Conversations, row: int, bound: BoundTemplate, source: str | None
    ) -> BoundTemplate | None:
        kwargs = conversations.template_kwargs_of(row)
        if source is None or kwargs.get("chat_template"):
            return None
        return self._templates.choose(json.dumps(kwargs | {"chat_template": source}), bound.has_tools)

    def render(
        self, conversations: Conversations, notes: Notes, *, add_generation_prompt: bool = False
    ) -> pa.LargeStringArray:
        if add_generation_prompt:  # A prompt's losses are found in its whole conversation.
            return RenderBatch(self._templates, self._compiler, conversations, notes).texts(Goal.PROMPT)
        return self._written(conversations, notes, Goal.TEXT)[1].texts

    def render_with_spans(self, conversations: Conversations, notes: Notes) -> tuple[pa.LargeStringArray, Spans]:
        """Return the texts and their trained spans."""
        texts, answers = self.render_answers(conversations, notes)
        return texts, answers.take(answers.weights > 0).as_spans()

    def render_answers(self, conversations: Conversations, notes: Notes) -> tuple[pa.LargeStringArray, Segments]:
        """Return the texts and the segments of their answers. A row whose answers cannot be found is rejected."""
        batch, written = self._written(conversations, notes, Goal.SPANS)
        return written.texts, batch.answers(written, Goal.SPANS)

    def render_whole(self, conversations: Conversations, notes: Notes) -> tuple[pa.LargeStringArray, Segments]:
        """Return what `render` does, with the segments of the answers that are cheap to find.

        A row that has any weight gets all its segments, or is rejected.
        """
        rows = np.flatnonzero(conversations.count_per_row(has_any_weight(conversations)))
        batch, written = self._written(replace(conversations, part_weights=None), notes, Goal.ANSWERS)
        answers = batch.answers(written, Goal.ANSWERS)
        if len(rows) == 0:
            return written.texts, answers
        with notes.only_faults(rows) as own:
            batch = RenderBatch(self._templates, self._compiler, conversations.take(rows), own)
            exact = batch.segments(batch.write(Goal.SPANS), Goal.SPANS)
        exact = replace(exact, rows=rows[exact.rows], messages=np.full(len(exact), NO_MESSAGE))
        exact = exact.take(Ragged.from_strings(written.texts).lengths[exact.rows] > 0)  # A rejected row has no text.
        return written.texts, Segments.joined([answers.take(~np.isin(answers.rows, rows)), exact])

    def render_turns(self, turns: Turns, notes: Notes, *, answers_only: bool) -> tuple[Written, Segments]:
        """Return the rows of split conversations. What no row before has trained lies in segments with a weight.

        Without `answers_only`, that is all from the answer at which the row before ends up to the row's own last.
        An answer that stands there again is not trained again, with its reasoning or without.
        """
        batch, written = self._written(turns.conversations, notes, Goal.TURNS)
        if answers_only:
            return written, batch.answers(written, Goal.TURNS)
        texts, rows = Ragged.from_strings(written.texts), np.arange(len(turns.previous))
        starts = bounds_of(written, rows, turns.previous)[0]
        if turns.prompts is not None:
            prompts = self.render(turns.prompts, Notes(), add_generation_prompt=True)
            starts = np.maximum(starts, common_lengths(Ragged.from_strings(prompts), texts))
        stops = bounds_of(written, rows, turns.conversations.lengths - 1)[1]
        stops = np.where(turns.is_last | (stops == 0), texts.lengths, stops)
        whole = batch.segments(written, Goal.TURNS)
        within = replace(
            whole, starts=np.maximum(whole.starts, starts[whole.rows]), stops=np.minimum(whole.stops, stops[whole.rows])
        )
        return written, within.take(within.starts < within.stops)

    def unchecked_turns(self, turns: Turns) -> pa.LargeStringArray:
        """Return just the texts of `render_turns`."""
        return RenderBatch(self._templates, self._compiler, turns.conversations, Notes()).texts(Goal.TURNS)

    def _written(self, conversations: Conversations, notes: Notes, goal: Goal) -> tuple[RenderBatch, Written]:
        batch = self._checked_batch(conversations, notes, goal)
        written = batch.write(goal)
        self._notice_shortened(conversations, written.texts, notes)
        return batch, written

    def _by_habits(self, conversations: Conversations) -> dict[Habits, np.ndarray]:
        """Return the mask of the rows for each template."""
        masks: dict[Habits, np.ndarray] = {}
        for bound, rows in self._templates.groups(conversations):
            masks.setdefault(bound.habits, np.zeros(len(conversations), bool))[rows] = True
        return masks

    def _checked_batch(self, conversations: Conversations, notes: Notes, goal: Goal) -> RenderBatch:
        def find_losses(outline: Outline, bound: BoundTemplate, runner: BoundTemplate, row: int) -> Any:
            return losses_of(outline, bound, runner, goal)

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
        self, conversations: Conversations, question: Any, judge: Callable[..., Any], notes: Notes | None = None
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield the verdict on each outline, which is kept for later batches, and its rows.

        `judge` gets the outline, its template, the form of that template with which to render it, and one of its rows.
        `notes` is given the keys and the variables that the template does not read.
        """
        if len(self._verdicts) >= _MOST_VERDICTS:
            self._verdicts.clear()
        for bound, rows in self._templates.groups(conversations):
            own = conversations if len(rows) == len(conversations) else conversations.take(rows)
            outlines = Outlines(own, bound)
            if notes is not None:
                with notes.of_pieces(rows) as own_notes:
                    account_for_template_inputs(own, outlines.unread_keys, bound, own_notes)
            groups = {(question, bound, digest): alike for digest, alike in outlines.groups()}
            new_rows = np.array([alike[0] for key, alike in groups.items() if key not in self._verdicts], np.int64)
            runner = _runner_for(own, new_rows, bound)
            for key, alike in groups.items():
                if (verdict := self._verdicts.get(key)) is None:
                    verdict = self._verdicts[key] = judge(outlines[alike[0]], bound, runner, rows[alike[0]])
                yield verdict, rows[alike]


def _runner_for(conversations: Conversations, rows: np.ndarray, bound: BoundTemplate) -> BoundTemplate:
    """Return the form of the template that renders the outlines of these rows. In agent data, most have their own."""
    if bound.apply or conversations.lengths[rows].sum() < ENOUGH_MESSAGES:
        return bound
    return bound.inlined if inlining_is_exact(conversations.take(rows), [bound] * len(rows), Goal.TEXT) else bound


def _mark(notes: Notes, noticed: dict[str, list[np.ndarray]]) -> None:
    for label, rows in noticed.items():
        notes.mark("noticed", label, np.concatenate(rows))
