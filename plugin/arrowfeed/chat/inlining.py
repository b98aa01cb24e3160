"""A template as Python code that does the usual things itself, and asks Jinja's sandbox only about the rest.

Nine tenths of a sandboxed run go to deciding, again and again, that reading a key of a dict or stripping a string is
allowed. Here each such step is written out behind a check of the value's exact type, so a turn costs a few microseconds
whatever the conversation around it. Any other value takes the sandbox's own way.

This code runs only on a batch for which `chat.inlining_guard` has compared it with plain Jinja.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from keyword import iskeyword
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from arrowfeed.chat.compat import MACRO_BODY, json_encoder

NodesByType = defaultdict[type, list[Any]]

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = {
    **{name: f"{{0}}.{name}" for name in ("index0", "length", "nextitem", "previtem")},
    "first": "{0}.index0 == 0",
    "index": "{0}.index0 + 1",
    "last": "{0}.index0 + 1 == len({0}.items)",
}
# The sandbox allows all of these. It wraps `format`, and refuses a dict's other methods, which change it.
_OWNER_OF_METHOD = {
    **dict.fromkeys(("endswith", "lower", "lstrip", "replace", "rstrip", "split", "startswith", "strip"), "str"),
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
}
_LISTS = frozenset((list, range, type({}.items())))
_SCHEMA_KEYS, _MOST_SCHEMAS = frozenset(("function", "parameters", "properties")), 4096
_PLAIN_FUNCTIONS = frozenset(("namespace", "range"))
_HIDDEN_PARAMETERS = frozenset(("caller", "kwargs", "varargs"))

# For a filter without arguments: a type, and the result for a value `{0}` of that type.
_FILTERS = {
    "dictsort": ("dict", "environment.sorted_items({0})"),
    "items": ("dict", "iter({0}.items())"),
    "length": ("list", "len({0})"),
    "string": ("str", "{0}"),
    "trim": ("str", "{0}.strip()"),
    "upper": ("str", "{0}.upper()"),
}
# For a test: the type that passes it, and common ones that do not.
_TESTS = {"mapping": ("dict", "str, list"), "string": ("str", "Undefined, dict, list")}
_WHOLE_TESTS = {"defined": ("not isinstance(", ", Undefined)"), "none": ("", " is None")}


class Fields(Namespace):
    """`namespace()`, whose fields Python itself reads and writes."""

    __getattribute__, __setitem__ = object.__getattribute__, object.__setattr__

    def __init__(self, /, **fields: Any) -> None:
        self.__dict__ = fields

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class ListLoop(LoopContext):
    """`loop` over a list, which needs no look ahead. Only a template that just reads its fields gets one."""

    def __init__(self, items: list[Any], undefined: Any) -> None:
        self.items, self._absent = items, undefined

    def __iter__(self) -> Any:
        for index, item in enumerate(self.items):
            self.index0 = index
            yield item, self

    @property
    def length(self) -> int:
        return len(self.items)

    @property
    def previtem(self) -> Any:
        return self.items[self.index0 - 1] if self.index0 else self._absent("there is no previous item")

    @property
    def nextitem(self) -> Any:
        return self.items[self.index] if self.index < len(self.items) else self._absent("there is no next item")


def nodes_by_type(tree: nodes.Template) -> NodesByType:
    """In one walk, because a walk of a large template takes milliseconds."""
    found: NodesByType = defaultdict(list)
    for node in tree.find_all(nodes.Node):
        found[type(node)].append(node)
    return found


def inline(environment: Any, found: NodesByType) -> None:
    """Sets an overlay of transformers' environment up to compile the tree of these nodes."""
    environment.nodes_by_type = found
    environment.code_generator_class, environment.fields, environment.sorted_items = _Generator, Fields, _sorted_items
    environment.method, environment.list_loop, environment.loop_over = _method, ListLoop, _loop_over
    # Jinja lets `{% set x.key %}...{% endset %}` change a dict, whose JSON then cannot be kept.
    if not any(isinstance(block.target, nodes.NSRef) for block in found[nodes.AssignBlock]):
        environment.filters["tojson"] = _with_one_encoder(environment.filters["tojson"])
    if _has_plain_namespaces(found):
        environment.globals = {**environment.globals, "namespace": Fields}


class _Generator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        found = self.environment.nodes_by_type  # type: ignore[attr-defined]
        macros = found[nodes.Macro]
        assigned = Counter(name.name for name in found[nodes.Name] if name.ctx != "load")
        assigned.update(macro.name for macro in macros)
        self._functions = _PLAIN_FUNCTIONS - assigned.keys()
        assigned.update(self.environment.globals.keys())  # A macro that is defined only sometimes may stand for one.
        self._macros = {macro.name: macro for macro in macros if assigned[macro.name] == 1 and _is_plain(macro)}
        self._namespaces = {field.name for field in found[nodes.NSRef]}
        self._absent: dict[str, str] = {}
        super().visit_Template(node, frame)
        if _only_reads_loops(found):
            self.writeline("LoopContext = environment.loop_over")
        for key, name in self._absent.items():
            self.writeline(f"{name} = environment.undefined(obj={{}}, name={key!r})")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name, owner = node.attr, getattr(node.node, "name", None)
        usual = f"environment.getattr({{0}}, {name!r})"
        if owner == "loop" and name in _LOOP_ATTRIBUTES:
            self._by_type(node.node, frame, "environment.list_loop", _LOOP_ATTRIBUTES[name], usual)
        elif owner in self._namespaces and name.isidentifier():
            field = f"{{0}}.__dict__[{name!r}] if {name!r} in {{0}}.__dict__ else {usual}"
            self._by_type(node.node, frame, "environment.fields", field, usual)
        elif self._is_key(name):
            self._by_type(node.node, frame, "dict", self._value_at(name), usual)
        else:
            super().visit_Getattr(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and self._is_key(key := node.arg.value):
            self._by_type(node.node, frame, "dict", self._value_at(key), f"environment.getitem({{0}}, {key!r})")
        elif isinstance(node.arg, nodes.Name):
            name = frame.symbols.ref(node.arg.name)
            usual = f"environment.getitem({{0}}, undefined(name={node.arg.name!r}) if {name} is missing else {name})"
            self._by_type(
                node.node,
                frame,
                "list",
                f"{{0}}[{name}] if type({name}) is int and 0 <= {name} < len({{0}}) else {usual}",
                usual,
            )
        else:
            super().visit_Getitem(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        callee, name = node.node, node.node.name if isinstance(node.node, nodes.Name) else None
        if forward_caller or node.dyn_args or node.dyn_kwargs or any(iskeyword(each.key) for each in node.kwargs):
            super().visit_Call(node, frame, forward_caller=forward_caller)
        elif isinstance(callee, nodes.Getattr) and callee.attr in _OWNER_OF_METHOD:
            usual = f"environment.method(context, {{0}}, {callee.attr!r})"
            self._by_type(callee.node, frame, _OWNER_OF_METHOD[callee.attr], f"{{0}}.{callee.attr}", usual)
            self._arguments(node, frame)
        elif name in self._functions:
            self.visit(callee, frame)
            self._arguments(node, frame)
        elif name in self._macros and (arguments := _in_order(node, self._macros[name])) is not None:
            self.visit(callee, frame)
            self.write(f".{MACRO_BODY}(")
            for argument in arguments:
                self.write("missing") if argument is None else self.visit(argument, frame)
                self.write(", ")
            self.write(")")
        else:
            super().visit_Call(node, frame)

    def visit_CallBlock(self, node: nodes.CallBlock, frame: Frame) -> None:
        """Calls a block's body straight from the function that records a `{% generation %}` block."""
        if not (isinstance(node.call.node, nodes.EnvironmentAttribute) and _is_plain(node)):
            return super().visit_CallBlock(node, frame)
        self.macro_body(node, frame)
        self.start_write(frame, node)
        self.write(f"environment.{node.call.node.name}(context, macro)")
        self.end_write(frame)

    def visit_Filter(self, node: nodes.Filter, frame: Frame) -> None:
        if node.name in _FILTERS and node.node is not None and not _has_arguments(node):
            self._by_type(node.node, frame, *_FILTERS[node.name], f"{self.filters[node.name]}({{0}})")
        else:
            super().visit_Filter(node, frame)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name in _TESTS and not _has_arguments(node):
            passes, fail = _TESTS[node.name]
            self._by_type(
                node.node, frame, passes, "True", f"type({{0}}) not in ({fail}) and {self.tests[node.name]}({{0}})"
            )
        elif node.name == "defined" and isinstance(node.node, nodes.Name):  # Spares making an `Undefined`.
            name = frame.symbols.ref(node.node.name)
            self.write(f"({name} is not missing and not isinstance({name}, Undefined))")
        elif node.name in _WHOLE_TESTS and not _has_arguments(node) and not isinstance(node.node, nodes.Literal):
            before, after = _WHOLE_TESTS[node.name]
            self.write(f"({before}")
            self.visit(node.node, frame)
            self.write(f"{after})")
        else:
            super().visit_Test(node, frame)

    def _by_type(self, value: nodes.Node, frame: Frame, kind: str, direct: str, usual: str) -> None:
        """Writes `direct` for a value of exactly this type, and `usual` for any other. `{0}` stands for the value."""
        name = self.temporary_identifier()
        self.write(f"(({direct.format(name)}) if type({name} := ")
        self.visit(value, frame)
        self.write(f") is {kind} else {usual.format(name)})")

    def _arguments(self, node: nodes.Call, frame: Frame) -> None:
        self.write("(")
        for argument in (*node.args, *node.kwargs):
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")

    def _is_key(self, name: Any) -> bool:
        """Whether a dict can have nothing else under this name. Only such names are written into the code."""
        return isinstance(name, str) and name.isidentifier() and name not in _DICT_ATTRIBUTES

    def _value_at(self, key: str) -> str:
        return f"{{0}}.get({key!r}, {self._absent.setdefault(key, f'absent_{len(self._absent)}')})"


def _has_arguments(node: nodes.Filter | nodes.Test) -> bool:
    return bool(node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)


def _is_plain(macro: nodes.Macro | nodes.CallBlock) -> bool:
    """Whether its function takes just the parameters that are written down."""
    return not any(name.name in _HIDDEN_PARAMETERS for name in macro.find_all(nodes.Name))


def _in_order(call: nodes.Call, macro: nodes.Macro) -> list[nodes.Expr | None] | None:
    """An argument or None for each parameter, if that evaluates them in the order in which they are written."""
    named = {keyword.key: keyword.value for keyword in call.kwargs}
    rest = [parameter.name for parameter in macro.args[len(call.args) :]]
    fits = len(call.args) <= len(macro.args) and [key for key in rest if key in named] == [k.key for k in call.kwargs]
    return [*call.args, *map(named.get, rest)] if fits else None


def _has_plain_namespaces(found: NodesByType) -> bool:
    """Whether all their fields are named in the template, and none is private, which transformers would refuse."""
    calls = [call for call in found[nodes.Call] if getattr(call.node, "name", None) == "namespace"]
    uses = sum(name.name == "namespace" for name in found[nodes.Name])
    fields = [field.attr for field in found[nodes.NSRef]] + [each.key for call in calls for each in call.kwargs]
    by_keywords = not any(call.args or call.dyn_args or call.dyn_kwargs for call in calls)
    return uses == len(calls) and by_keywords and not any(field.startswith("_") for field in fields)


def _only_reads_loops(found: NodesByType) -> bool:
    reads = (each for each in found[nodes.Getattr] if each.attr in _LOOP_ATTRIBUTES)
    uses = sum(name.name == "loop" for name in found[nodes.Name])
    return uses == sum(getattr(each.node, "name", None) == "loop" for each in reads)


def _loop_over(items: Any, undefined: Any, *recursion: Any) -> Any:
    return ListLoop(list(items), undefined) if type(items) in _LISTS else LoopContext(items, undefined, *recursion)


def _method(context: Any, value: Any, name: str) -> Callable[..., Any]:
    return partial(context.environment.call, context, context.environment.getattr(value, name))


def _sorted_items(value: dict[Any, Any]) -> list[tuple[Any, Any]]:
    return sorted(value.items(), key=lambda item: item[0].lower() if isinstance(item[0], str) else item[0])


def _with_one_encoder(tojson: Callable[..., str]) -> Callable[..., str]:
    """Making an encoder for each value, as `json.dumps` does, costs more than encoding a tool call's arguments.

    Rows that have the same tools are given the same objects, so those are written once.
    """
    encode = json_encoder()
    if tojson(sample := {"b": ["é<'", 1.0], "a": None}) != encode(sample):
        return tojson

    schemas: dict[int, tuple[Any, str]] = {}

    def written(value: Any, ensure_ascii: Any = False, *arguments: Any, **keywords: Any) -> str:
        if ensure_ascii or arguments or keywords:
            return tojson(value, ensure_ascii, *arguments, **keywords)
        if type(value) is not dict or _SCHEMA_KEYS.isdisjoint(value):
            return encode(value)
        if (known := schemas.get(id(value))) is None:
            if len(schemas) >= _MOST_SCHEMAS:
                schemas.clear()
            known = schemas[id(value)] = value, encode(value)  # Holding the value keeps its id from reuse.
        return known[1]

    return written
