"""One batch of conversations on its way to text: each row gets a plan, from the compiler or from Jinja."""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from arrowfeed.chat.bound import Goal
from arrowfeed.chat.compiler.planner import Compiler, Group
from arrowfeed.chat.compiler.plans import Plan, Written, write
from arrowfeed.chat.compiler.shapes import ChatStructure, ChatStructures
from arrowfeed.chat.derivation import NoSpans
from arrowfeed.chat.kernels import Values
from arrowfeed.chat.marks import UNKNOWN
from arrowfeed.chat.selection import BadKwargs, Templates
from arrowfeed.core.errors import printable
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Spans
from arrowfeed.schema.examples import Conversations

DERIVED = "spans derived from the template"
END_MARKER = "end marker added to the last answer"

_JOIN_THEM = "make one turn, with one loss flag, of the assistant's messages that follow each other, or "
_MARK_IT = "use a chat template that puts each answer between {% generation %} and {% endgeneration %}"


class RenderBatch:
    def __init__(self, templates: Templates, compiler: Compiler, conversations: Conversations, notes: Notes) -> None:
        self._templates, self._compiler, self._conversations, self._notes = templates, compiler, conversations, notes
        self._shapes = ChatStructures(conversations)
        self._values = Values(self._shapes.source)
        self._first_messages = conversations.offsets[:-1]
        self._repaired: dict[str, list[np.ndarray]] = {}
        self._plans = [Plan([], [])]
        self._chosen = np.zeros(len(conversations), np.int64)

    def texts(self, goal: Goal) -> pa.LargeStringArray:
        return self._write(goal).texts

    def texts_and_spans(self, goal: Goal) -> tuple[pa.LargeStringArray, Spans]:
        texts, spans, answers = self._write(goal)
        kept = spans.starts < spans.stops
        if (trained := self._conversations.trained) is not None:
            kept &= (answers == UNKNOWN) | trained[self._first_messages[spans.rows] + answers]
        return texts, Spans(spans.rows[kept], spans.starts[kept], spans.stops[kept])

    def _write(self, goal: Goal) -> Written:
        self._compiler.earn(len(self._conversations.roles))
        for shape, rows in self._shapes.groups():
            try:
                bound = self._templates.choose(shape.template_kwargs, shape.tools is not None)
            except BadKwargs as error:
                self._notes.reject(rows, column="chat_template_kwargs", cause=str(error), fix="remove it")
                continue
            group = Group(bound, self._conversations.tools_of(rows[0]), shape, goal, self._values, self._first_messages)
            self._plan(group, rows)
        for label, groups in self._repaired.items():
            self._notes.mark("repaired", label, np.concatenate(groups))
        return write(self._plans, self._chosen, self._first_messages, self._values)

    def _plan(self, group: Group, rows: np.ndarray) -> None:
        for outcome, alike in self._compiler.plan(group, rows):
            if isinstance(outcome, Plan):
                self._follow(outcome, alike, group, "compiled")
                continue
            for row in alike[:, None]:
                if (plan := self._by_jinja(group, row)) is not None:
                    self._follow(plan, row, group, f"Jinja: {outcome}")

    def _by_jinja(self, group: Group, row: np.ndarray) -> Plan | None:
        try:
            return Plan.of(group.bound.parts(group.tools, self._conversations.messages(row[0]), group.goal))
        except NoSpans as error:
            cause = f"the chat template does not show which text is the assistant's: {printable(str(error))}"
            roles = [message["role"] for message in self._conversations.messages(row[0])]
            in_a_row = ("assistant", "assistant") in pairwise(roles)
            self._notes.reject(row, column=None, cause=cause, fix=_JOIN_THEM * in_a_row + _MARK_IT)
        except Exception as error:
            cause = f"the chat template fails on it ({type(error).__name__}: {printable(str(error))})"
            self._notes.reject(row, column=None, cause=cause, fix="correct the row, or use a template that accepts it")
        return None

    def _follow(self, plan: Plan, rows: np.ndarray, group: Group, path: str) -> None:
        if self._conversations.trained is not None and any(answer == UNKNOWN for _, _, answer in plan.spans):
            rows = self._without_untrained_answers(group.shape, rows)
        self._chosen[rows] = len(self._plans)
        self._plans.append(plan)
        self._notes.count("template", path, len(rows))
        if group.goal.has_spans and not group.bound.template.has_marks:
            self._repaired.setdefault(DERIVED, []).append(rows)
        if group.goal is Goal.TURNS and group.bound.adds_end_marker:
            self._repaired.setdefault(END_MARKER, []).append(rows)

    def _without_untrained_answers(self, shape: ChatStructure, rows: np.ndarray) -> np.ndarray:
        assert self._conversations.trained is not None
        answers = np.flatnonzero([message.role == "assistant" for message in shape.messages])
        trained = self._conversations.trained[self._first_messages[rows, None] + answers].all(axis=1)
        self._notes.reject(
            rows[~trained],
            column=None,
            cause="some answers must stay out of the loss, but the chat template does not mark each answer separately",
            fix=_MARK_IT,
        )
        return rows[trained]
