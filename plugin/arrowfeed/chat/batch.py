"""One batch of conversations on its way to text: each row gets a plan, from the compiler or from Jinja."""

from functools import partial

import numpy as np
import pyarrow as pa

from arrowfeed.base.notes import Notes
from arrowfeed.base.printable import printable
from arrowfeed.base.spans import Spans
from arrowfeed.chat import kernels
from arrowfeed.chat.compiler import Compiler, Group
from arrowfeed.chat.derivation import NoSpans
from arrowfeed.chat.dialect import Goal
from arrowfeed.chat.dialects import BadKwargs, Dialects
from arrowfeed.chat.formulas import Formula, Values, View
from arrowfeed.chat.marks import UNKNOWN
from arrowfeed.chat.omissions import omitted
from arrowfeed.chat.plans import Plan, Written, write
from arrowfeed.chat.shapes import Shape, Shapes
from arrowfeed.sources.conversations import Conversations

DERIVED = "spans derived from the template"
CALLS_LEFT_OUT = "the chat template leaves out tool calls, so use a template that writes them"
TOOLS_LEFT_OUT = "the chat template leaves out the list of tools, so use a template that writes it"

_MARK_IT = "use a chat template that puts each answer between {% generation %} and {% endgeneration %}"
_TRIMMED = Formula(kernels.lstrip, (Formula(None, ("contents",)), kernels.WHITESPACE))
_HAS_TEXT = Formula(kernels.is_filled, (_TRIMMED,))


class Batch:
    def __init__(self, dialects: Dialects, compiler: Compiler, conversations: Conversations, notes: Notes) -> None:
        self._dialects, self._compiler, self._conversations, self._notes = dialects, compiler, conversations, notes
        self._shapes = Shapes(conversations)
        self._values = Values(self._shapes.source)
        self._first_messages = conversations.offsets[:-1]
        self._plans = [Plan([], [])]
        self._chosen = np.zeros(len(conversations), np.int64)

    def texts(self, add_generation_prompt: bool) -> pa.LargeStringArray:
        return self._write(Goal.PROMPT if add_generation_prompt else Goal.TEXT).texts

    def texts_and_spans(self) -> tuple[pa.LargeStringArray, Spans]:
        texts, spans, answers = self._write(Goal.SPANS)
        kept = spans.starts < spans.stops
        if (trained := self._conversations.trained) is not None:
            kept &= (answers == UNKNOWN) | trained[self._first_messages[spans.rows] + answers]
        return texts, Spans(spans.rows[kept], spans.starts[kept], spans.stops[kept])

    def _write(self, goal: Goal) -> Written:
        self._compiler.earn(len(self._conversations.roles))
        for shape, rows in self._shapes.groups():
            try:
                dialect, omissions = self._dialects.choose(shape.template_kwargs, shape.tools is not None)
            except BadKwargs as error:
                self._notes.reject(rows, column="chat_template_kwargs", cause=str(error), fix="remove it")
                continue
            group = Group(
                dialect, self._conversations.tools_of(rows[0]), shape, goal, self._values, self._first_messages
            )
            self._notice_unread_tools(shape, dialect.template.source, len(rows))
            doubtful = not dialect.host and omissions.are_possible(shape.messages)
            self._plan(group, self._without_omissions(group, rows) if doubtful else rows)
        return write(self._plans, self._chosen, self._first_messages, self._values)

    def _notice_unread_tools(self, shape: Shape, source: str, rows: int) -> None:
        if "tool_calls" not in source and any(message.has_key("tool_calls") for message in shape.messages):
            self._notes.count("noticed", CALLS_LEFT_OUT, rows)
        elif "tools" not in source and shape.tools not in (None, "[]"):
            self._notes.count("noticed", TOOLS_LEFT_OUT, rows)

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
            return Plan.of(group.dialect.parts(group.tools, self._conversations.messages(row[0]), group.goal))
        except NoSpans as error:
            cause = f"the chat template does not show which text is the assistant's: {printable(str(error))}"
            self._notes.reject(row, column=None, cause=cause, fix=_MARK_IT)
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
        if group.goal is Goal.SPANS and not group.dialect.template.has_marks:
            self._notes.repaired(DERIVED, len(rows))

    def _without_omissions(self, group: Group, rows: np.ndarray) -> np.ndarray:
        for index in omitted(partial(group.dialect.run, group.tools), self._conversations.messages(rows[0])):
            lost, role = group.answers(View(_HAS_TEXT, index), rows), group.shape.messages[index].role
            self._notes.reject(
                rows[lost],
                column=None,
                cause=f"the chat template leaves out message {index + 1}, whose role is {role!r}",
                fix="move its text to a message that the template writes, or use another chat template",
            )
            rows = rows[~lost]
        return rows

    def _without_untrained_answers(self, shape: Shape, rows: np.ndarray) -> np.ndarray:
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
