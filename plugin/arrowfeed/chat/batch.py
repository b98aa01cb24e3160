"""One batch of conversations on its way to text: each row gets the plan of its shape, or one of its own."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from arrowfeed.chat.bound import BoundTemplate, Goal
from arrowfeed.chat.compiler import planner
from arrowfeed.chat.compiler.planner import Compiler, Group
from arrowfeed.chat.compiler.plans import Plan, Written, write
from arrowfeed.chat.compiler.shapes import ChatStructures, codes_of, has_rare_tool_use
from arrowfeed.chat.derivation import NoSpans
from arrowfeed.chat.inlining_guard import ENOUGH_MESSAGES, inlining_is_exact
from arrowfeed.chat.kernels import Column, Values
from arrowfeed.chat.marks import UNKNOWN
from arrowfeed.chat.parts import division_of, has_several_parts, without_replies
from arrowfeed.chat.segments import NO_MESSAGE, Segments
from arrowfeed.chat.selection import Templates
from arrowfeed.chat.template import Message, Tools
from arrowfeed.chat.weighing import with_part_weights, with_prompts
from arrowfeed.core.errors import printable
from arrowfeed.core.names import ChatPart
from arrowfeed.core.notes import Notes
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.in_loss import has_any_weight

BY_TURN = "compiled turn by turn"
FAILED_GUARD = "Jinja: the faster code gave another result"
DERIVED = "spans derived from the template"
END_MARKER = "end marker added to the last answer"

_JOIN_THEM = "make one turn, with one loss flag, of the assistant's messages that follow each other, or "
MARK_IT = "use a chat template that puts each answer between {% generation %} and {% endgeneration %}"


class RenderBatch:
    def __init__(self, templates: Templates, compiler: Compiler, conversations: Conversations, notes: Notes) -> None:
        self._templates, self._compiler, self._conversations, self._notes = templates, compiler, conversations, notes
        self._first_messages = conversations.offsets[:-1]
        self._repaired: dict[str, list[np.ndarray]] = {}
        self._plans = [Plan([], [])]
        self._chosen = np.zeros(len(conversations), np.int64)

    def texts(self, goal: Goal) -> pa.LargeStringArray:
        return self.write(goal).texts

    def answers(self, written: Written, goal: Goal) -> Segments:
        """Return the segments of all the answers, also of those that are not trained."""
        texts, spans, answers = written
        conversations, is_known = self._conversations, answers != UNKNOWN
        messages = np.where(is_known, self._first_messages[spans.rows] + answers, NO_MESSAGE)
        weights = np.where(is_known, conversations.every_weight[messages], np.float32(1))
        parts = np.full(len(answers), ChatPart.ANSWER, np.int8)
        segments = Segments(spans.rows, spans.starts, spans.stops, messages, parts, weights, np.arange(len(answers)))
        segments = segments.take(spans.starts < spans.stops)
        if goal is Goal.ANSWERS and conversations.has_role("tool").any():
            for bound, rows in self._templates.groups(conversations):
                if bound.around_replies:
                    segments = without_replies(texts, segments, rows, *bound.around_replies)
        segments = self._with_parts(texts, segments)
        if conversations.part_weights is None:
            return segments
        return with_part_weights(texts, segments, conversations, self._notes)

    def segments(self, written: Written, goal: Goal) -> Segments:
        """Return the segments of the answers and of all that lies between them."""
        lengths = Column.of(written.texts).sizes
        return with_prompts(self.answers(written, goal), lengths, self._conversations, self._notes)

    def _with_parts(self, texts: pa.LargeStringArray, segments: Segments) -> Segments:
        """Divide the answers that have reasoning or calls."""
        conversations = self._conversations
        has_several = has_several_parts(conversations) & conversations.has_role("assistant")
        if not has_several.any():
            return segments
        is_known = segments.messages != NO_MESSAGE
        is_doubtful = ~is_known & (conversations.count_per_row(has_several) > 0)[segments.rows]
        segments = replace(segments, parts=np.where(is_doubtful, np.int8(ChatPart.OTHER), segments.parts))
        is_divided = is_known & has_several[segments.messages]
        groups, column = [segments.take(~is_divided)], Column.of(texts)
        for bound, rows in self._templates.groups(conversations):
            own = segments.take(is_divided & np.isin(segments.rows, rows))
            origins, is_first = column.starts[own.rows], own.are_first
            starts, stops = origins + own.starts, origins + own.stops
            answers = Column(column.buffer, starts[is_first], stops[np.roll(is_first, -1)])
            bounds, parts = division_of(answers, conversations, own.messages[is_first], bound.habits.part_markers)
            numbers = np.cumsum(is_first) - 1
            inner = [(each[numbers] - origins).clip(own.starts, own.stops) for each in bounds.T]
            for (first, last), part in zip(pairwise([own.starts, *inner, own.stops]), parts[numbers].T, strict=True):
                groups.append(replace(own, starts=first, stops=last, parts=part))
        return Segments.joined(groups)

    def write(self, goal: Goal) -> Written:
        conversations = self._conversations
        self._compiler.earn(len(conversations.roles))
        templates = self._templates.of_rows(conversations, self._notes)
        usable = templates.astype(bool)
        varied = usable & has_rare_tool_use(conversations, planner.ENOUGH_ROWS)
        shapes = ChatStructures(conversations, usable & ~varied)
        values, left = Values(shapes.source), {planner.TOO_FEW: [np.flatnonzero(varied)]}
        for shape, rows in shapes.groups():
            bound = templates[rows[0]]
            group = Group(bound, conversations.tools_of(rows[0]), shape, goal, values, self._first_messages)
            for outcome, alike in self._compiler.plan(group, rows):
                if isinstance(outcome, Plan):
                    self._follow([outcome], alike, bound, goal, "compiled")
                else:
                    left.setdefault(outcome, []).append(alike)
        for reason, groups in left.items():
            self._run_each(np.concatenate(groups), templates, goal, reason)
        for label, groups in self._repaired.items():
            self._notes.mark("repaired", label, np.concatenate(groups))
        return write(self._plans, self._chosen, self._first_messages, values)

    def _run_each(self, rows: np.ndarray, templates: np.ndarray, goal: Goal, reason: str) -> None:
        """Run the template on each row, given why there is no plan. Their JSON is parsed in bulk."""
        if len(rows) == 0:
            return
        own, bounds = self._conversations.take(rows), templates[rows].tolist()
        path = _path(own, bounds, goal, reason)
        messages, (codes, texts) = own.flat_messages(), codes_of(own.tools, len(own))
        tools = self._templates.tool_lists.parsed(texts)
        planned: dict[BoundTemplate, dict[int, Plan]] = {}
        for row, bound, code, (start, stop) in zip(
            rows.tolist(), bounds, codes.tolist(), pairwise(own.offsets.tolist()), strict=True
        ):
            if plan := self._plan_of(bound, tools[code], messages[start:stop], goal, row, inlined=path == BY_TURN):
                planned.setdefault(bound, {})[row] = plan
        for bound, plans in planned.items():
            self._follow(list(plans.values()), np.array(list(plans)), bound, goal, path)

    def _plan_of(
        self, bound: BoundTemplate, tools: Tools, messages: list[Message], goal: Goal, row: int, *, inlined: bool
    ) -> Plan | None:
        if inlined:
            with suppress(Exception):  # Only plain Jinja decides that a row is bad.
                return Plan.of_text(bound.inlined.parts(tools, messages, goal))
        try:
            return Plan.of_text(bound.parts(tools, messages, goal))
        except NoSpans as error:
            cause = f"the chat template does not show which text is the assistant's: {printable(str(error))}"
            in_a_row = ("assistant", "assistant") in pairwise(message["role"] for message in messages)
            self._notes.reject([row], column=None, cause=cause, fix=_JOIN_THEM * in_a_row + MARK_IT)
        except Exception as error:
            cause = f"the chat template fails on it ({type(error).__name__}: {printable(str(error))})"
            self._notes.reject(
                [row], column=None, cause=cause, fix="correct the row, or use a template that accepts it"
            )
        return None

    def _follow(self, plans: list[Plan], rows: np.ndarray, bound: BoundTemplate, goal: Goal, path: str) -> None:
        """One plan for all the rows, or one for each."""
        self._chosen[rows] = len(self._plans) + np.arange(len(plans))
        self._plans += plans
        if goal.has_spans and self._has_weights.any():
            unknown = np.array([any(answer == UNKNOWN for _, _, answer in plan.spans) for plan in plans])
            rows = self._without(rows, unknown & self._has_weights[rows])
        self._notes.count("template", path, len(rows))
        if goal.has_spans and not bound.template.has_marks:
            self._repaired.setdefault(DERIVED, []).append(rows)
        if goal is Goal.TURNS and bound.adds_end_marker:
            self._repaired.setdefault(END_MARKER, []).append(rows)

    @cached_property
    def _has_weights(self) -> np.ndarray:
        conversations = self._conversations
        return conversations.count_per_row(has_any_weight(conversations)) > 0

    def _without(self, rows: np.ndarray, unmarked: np.ndarray) -> np.ndarray:
        self._chosen[rows[unmarked]] = 0
        self._notes.reject(
            rows[unmarked],
            column=None,
            cause="some messages have a weight or must stay out of the loss, "
            "but the chat template does not mark each answer separately",
            fix=MARK_IT,
        )
        return rows[~unmarked]


def _path(conversations: Conversations, bounds: list[BoundTemplate], goal: Goal, reason: str) -> str:
    """Return how rows without a plan are rendered. What the compiler does not understand is left to plain Jinja."""
    if reason not in (planner.TOO_FEW, planner.SEVERAL_RUNS) or len(conversations.roles) < ENOUGH_MESSAGES:
        return f"Jinja: {reason}"
    return BY_TURN if inlining_is_exact(conversations, bounds, goal) else FAILED_GUARD
