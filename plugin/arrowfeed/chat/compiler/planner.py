"""Plans for whole groups of rows, found by tracing the template on symbols.

Tracing one row gives a plan, and the guards that were asked on the way to it. The plan is exact for every row of that
shape that answers the guards alike, because the template saw nothing else of the row. A shape's traces form a decision
tree, down which each batch's rows are sorted; a branch that is missing is traced, or left to Jinja.

Tracing costs a few runs of Jinja, so for branches that few rows reach it is rationed: after a start, to a small share
of the messages rendered.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import jinja2
import numpy as np

from arrowfeed.chat.bound import BoundTemplate, Goal
from arrowfeed.chat.compiler.plans import Plan
from arrowfeed.chat.compiler.sandbox import with_symbols
from arrowfeed.chat.compiler.shapes import ChatStructure, SlotSource
from arrowfeed.chat.compiler.symbols import NotCompilable, Opaque, Text
from arrowfeed.chat.kernels import Formula, Values, View
from arrowfeed.chat.template import Template, Tools

ENOUGH_ROWS = 32
# In messages traced: at the start, and for each message rendered.
FIRST_RATION, RATION_PER_MESSAGE = 500, 1 / 64
# The bound on the trees' memory, in messages. Rare branches may fill half of it.
MOST_TRACED, TOOL_BYTES_PER_MESSAGE = 100_000, 500
# Each formula costs a pass over every batch that uses it.
MOST_FORMULAS = 512

TOO_FEW, SEVERAL_RUNS = "too few rows have this shape", "the spans need a run for each answer"

PlanOrReason = Plan | str
"""A plan, or the reason why there is none."""


class Group(NamedTuple):
    """The rows of one shape in one batch."""

    bound: BoundTemplate
    tools: Tools
    shape: ChatStructure
    goal: Goal
    values: Values
    first_messages: np.ndarray

    def answers(self, guard: View, rows: np.ndarray | int) -> Any:
        return self.values[guard.formula][self.first_messages[rows] + guard.message]


@dataclass
class _Fork:
    guard: View
    branches: dict[Any, _Fork | PlanOrReason]


class Compiler:
    def __init__(self) -> None:
        self._trees: dict[Any, _Fork | PlanOrReason] = {}
        self._symbolic: dict[Template, jinja2.Template] = {}
        self._formulas: set[Formula] = set()
        self._ration, self._traced = float(FIRST_RATION), 0
        # Trees only ever gain finished branches, so reading them needs no lock.
        self._lock = Lock()

    def earn(self, messages: int) -> None:
        with self._lock:
            self._ration += messages * RATION_PER_MESSAGE

    def plan(self, group: Group, rows: np.ndarray) -> Iterator[tuple[PlanOrReason, np.ndarray]]:
        """Each outcome with its rows."""
        if group.bound.apply:
            yield "`apply_chat_template` does more than run the template", rows
            return
        if group.bound.template.escapes:
            yield "the template escapes HTML", rows
            return
        root = (group.bound, group.shape.messages, group.shape.tools, group.goal)
        pending: list[tuple[dict[Any, _Fork | PlanOrReason], Any, int, np.ndarray]] = [(self._trees, root, 0, rows)]
        while pending:
            branches, key, depth, rows = pending.pop()
            if len(rows) == 0:
                continue
            node = branches.get(key) or self._grow(branches, key, depth, group, rows)
            if not isinstance(node, _Fork):
                yield node, rows
                continue
            answers = group.answers(node.guard, rows)
            sides = sorted(((True, rows[answers]), (False, rows[~answers])), key=lambda side: len(side[1]))
            pending += [(node.branches, answer, depth + 1, side) for answer, side in sides]

    def _grow(
        self, branches: dict[Any, _Fork | PlanOrReason], key: Any, depth: int, group: Group, rows: np.ndarray
    ) -> _Fork | PlanOrReason:
        with self._lock:
            if key not in branches:
                rare = len(rows) < ENOUGH_ROWS
                if (rare and self._ration <= 0) or self._traced >= MOST_TRACED // (1 + rare):
                    return TOO_FEW
                self._ration -= rare * len(group.shape.messages)
                self._traced += len(group.shape.messages) + len(group.shape.tools or "") // TOOL_BYTES_PER_MESSAGE
                guards: dict[View, bool] = {}
                node: _Fork | PlanOrReason = self._trace(group, rows[0], guards)
                # The row came down the tree by the same first guards that its trace asked.
                for guard, answer in reversed(list(guards.items())[depth:]):
                    node = _Fork(guard, {answer: node})
                branches[key] = node
            return branches[key]

    def _trace(self, group: Group, row: int, guards: dict[View, bool]) -> PlanOrReason:
        def ask(guard: View) -> bool:
            if guard not in guards:
                guards[guard] = bool(group.answers(self._admitted(guard), row))
            return guards[guard]

        def symbol(message: int, source: SlotSource, kind: type) -> Text | Opaque:
            text = Text((View(Formula(None, (source,)), message),), ask)
            return text if kind is str else Opaque(text, kind)

        template = group.bound.template
        if template not in self._symbolic:
            self._symbolic[template] = with_symbols(template)
        messages = [shape.message(partial(symbol, index)) for index, shape in enumerate(group.shape.messages)]
        try:
            transcript = group.bound.run(
                group.tools, messages, group.bound.prompts(group.goal), self._symbolic[template]
            )
            if (parts := group.bound.parts_of(transcript, group.goal)) is None:
                return SEVERAL_RUNS
            plan = Plan.of(parts)
            for piece in plan.pieces:
                if isinstance(piece, View):
                    self._admitted(piece)
        except NotCompilable as reason:
            return str(reason)
        except Exception:
            return "the template does something that is not compiled"
        return plan

    def _admitted(self, view: View) -> View:
        if view.formula not in self._formulas and len(self._formulas) >= MOST_FORMULAS:
            raise NotCompilable("the template treats messages in too many ways")
        self._formulas.add(view.formula)
        return view
