"""A chat template, compiled by Jinja in transformers' sandbox, that records where it is as it writes.

Two things are added to the syntax tree, and neither writes any text: the outermost loops report each item they visit,
and `{% generation %}` blocks report what they wrote. Text is converted and joined through attributes of the
environment, so that the same code can be bound to a second environment in which text is symbolic.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, str_join

from arrowfeed.chat.compat import OutputThroughEnvironment, message_rewrites, template_environment
from arrowfeed.chat.inlining import NodesByType, inline, nodes_by_type
from arrowfeed.schema.think_blocks import CLOSING, OPENING

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

# Templates cannot spell these names.
_TRANSCRIPT, VISIT = "the transcript", "record visit"

_CUTTING = ("split", "rsplit", "partition", "rpartition", "find", "rfind", "index", "startswith", "endswith")


# Plain tuples, because a run makes some for each turn.
Visit = tuple[int, Any]
"""From this block on, an outermost loop is at this item. None stands for no loop."""
Mark = tuple[int, Any, Visit]
"""When so many blocks had been written, a `{% generation %}` block wrote this text, during this visit."""


@dataclass
class Transcript:
    """One run of a template. The text is the blocks, joined."""

    messages: list[Message]
    join: Callable[[Iterable[Any]], Any]
    blocks: list[Any] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=lambda: [(0, None)])
    marks: list[Mark] = field(default_factory=list)

    @property
    def text(self) -> Any:
        return self.join(self.blocks)

    def blocks_by_visit(self) -> list[tuple[list[Any], Any]]:
        stops = [*(start for start, _ in self.visits[1:]), len(self.blocks)]
        return [(self.blocks[start:stop], item) for (start, item), stop in zip(self.visits, stops, strict=True)]

    def stretches(self) -> list[tuple[Any, Any]]:
        """The text written during each visit, with the item visited. Visits that wrote nothing are left out."""
        blocks, join, visits = self.blocks, self.join, pairwise([*self.visits, (None, None)])
        return [(text, item) for (start, item), (stop, _) in visits if (text := join(blocks[start:stop]))]


class Template:
    """Unless `is_inlined`, every step of a run is taken by Jinja's own code."""

    def __init__(self, source: str, *, is_inlined: bool = False) -> None:
        self.source = source
        environment: Any = template_environment().overlay()
        environment.filters = {**environment.filters, VISIT: _record_visit}
        environment.record_mark = _record_mark
        tree = environment.parse(source)
        found = nodes_by_type(tree)
        self.escapes = bool(found[nodes.EvalContextModifier] or found[nodes.ScopedEvalContextModifier])
        if is_inlined:
            inline(environment, found)
        elif not self.escapes:
            environment.code_generator_class, environment.intercepted_binops = OutputThroughEnvironment, frozenset("%")
            environment.text_of, environment.text_of_all = str, str_join
        self.failed_guard = False
        """Whether the inlined form has been seen to give another result."""
        self._words = frozenset(re.findall(r"\w+", source))
        self.markers = _markers(found, source)
        """What it may look for in a text, such as `</think>`."""
        marks = [block for block in found[nodes.CallBlock] if isinstance(block.call.node, nodes.ExtensionAttribute)]
        for block in marks:
            block.call.node = nodes.EnvironmentAttribute("record_mark")
        tree.body = _with_visits(tree.body)
        self.has_marks, self.environment = bool(marks), environment
        self._code = environment.compile(tree.set_environment(environment))
        self._bound = self.bound_to(environment)

    @cached_property
    def inlined(self) -> Template:
        """The same template as faster code, which is made from the source again and so shares nothing with this."""
        return self if self.escapes else Template(self.source, is_inlined=True)

    def mentions(self, name: str) -> bool:
        """Whether its source has this word. It can read no variable that it does not mention."""
        return name in self._words

    def bound_to(self, environment: jinja2.Environment) -> jinja2.Template:
        return jinja2.Template.from_code(environment, self._code, dict(environment.globals))

    def run(
        self, messages: list[Message], variables: dict[str, Any], bound: jinja2.Template | None = None
    ) -> Transcript:
        bound = bound or self._bound
        transcript = Transcript(messages := _rewritten(messages), bound.environment.concat)
        context = bound.new_context({**bound.globals, **variables, "messages": messages, _TRANSCRIPT: transcript}, True)
        transcript.blocks.extend(bound.root_render_func(context))  # One at a time, so visits can count them.
        context.parent.clear()  # Macros form cycles with the context, which would keep the messages alive.
        return transcript


def _rewritten(messages: list[Message]) -> list[Message]:
    """As `apply_chat_template` hands them to the template. A role and a text alone stay as they are."""
    drops_none, with_aliases = message_rewrites()
    places = [at for at, each in enumerate(messages) if len(each) != 2 or each.get("content") is None]
    messages, others = list(messages), [messages[at] for at in places]
    if drops_none:
        others = [{key: item for key, item in each.items() if item is not None} for each in others]
    for at, message in zip(places, with_aliases(others), strict=True):
        messages[at] = message
    return messages


def _markers(found: NodesByType, source: str) -> tuple[str, ...]:
    """The constants that it cuts a text at or searches one for, also by way of a variable."""
    methods = [call for call in found[nodes.Call] if getattr(call.node, "attr", None) in _CUTTING]
    cutting = [argument for call in methods for argument in call.args[:1]]
    searched = [test.expr for test in found[nodes.Compare] if test.ops[0].op in ("in", "notin")]
    constants = {
        getattr(each.target, "name", None): each.node
        for each in found[nodes.Assign]
        if isinstance(each.node, nodes.Const)
    }

    def values(expressions: list[nodes.Expr]) -> list[str]:
        given = (constants.get(each.name) if isinstance(each, nodes.Name) else each for each in expressions)
        return [each.value.strip() for each in given if isinstance(each, nodes.Const) and isinstance(each.value, str)]

    # A word before `in` is a key of a message.
    markers = values(cutting) + [value for value in values(searched) if not value.isidentifier()]
    markers += [OPENING, CLOSING] if "think>" in source else []
    return tuple(dict.fromkeys(marker for marker in markers if len(marker) > 2))


def _with_visits(body: list[nodes.Node]) -> list[nodes.Node]:
    statements = []
    for node in body:
        statements.append(node)
        if isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body, branch.else_ = _with_visits(branch.body), _with_visits(branch.else_)
        elif isinstance(node, nodes.For) and isinstance(node.target, nodes.Name) and _writes_as_it_goes(node):
            node.body.insert(0, _visit(nodes.Name(node.target.name, "load"), node.lineno))
            statements.append(_visit(nodes.Const(None), node.lineno))
    return statements


def _writes_as_it_goes(loop: nodes.For) -> bool:
    return not loop.recursive and loop.find(nodes.Output) is not None


def _visit(item: nodes.Expr, line: int) -> nodes.Node:
    return nodes.ExprStmt(nodes.Filter(item, VISIT, [], [], None, None)).set_lineno(line)


@jinja2.pass_context
def _record_visit(context: Context, item: Any) -> None:
    transcript = context.parent[_TRANSCRIPT]
    transcript.visits.append((len(transcript.blocks), item))


@jinja2.pass_context
def _record_mark(context: Context, caller: Callable[[], Any]) -> Any:
    text, transcript = caller(), context.parent[_TRANSCRIPT]
    transcript.marks.append((len(transcript.blocks), text, transcript.visits[-1]))
    return text
