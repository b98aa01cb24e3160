"""A template's own sandbox, taught what to do with symbols.

Every value that is not a symbol goes to the original attribute lookup, filter or test, under the original rules.
A symbol offers a fixed list of `str`'s methods, and reaches only the filters and tests listed here.
"""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from functools import partial, wraps
from typing import Any

import jinja2
from jinja2.runtime import Undefined

from arrowfeed.chat.compiler.filters import FILTERS, text_of, text_of_all
from arrowfeed.chat.compiler.symbols import NotCompilable, Symbol, Text, concat, refusing
from arrowfeed.chat.template import VISIT, Template

_METHODS = frozenset(("endswith", "lstrip", "removeprefix", "rstrip", "split", "startswith", "strip"))
_BY_VALUE = ("capitalize", "lower", "removesuffix", "replace", "title", "upper")

# These only move values about, or use them through their operators, the environment's lookups and other filters.
_BLIND_FILTERS = frozenset(
    {"d", "default", "first", "items", "last", "list", "map", "reject", "rejectattr", "select", "selectattr", VISIT}
)
_BLIND_TESTS = frozenset(("!=", "<", "<=", "==", ">", ">=", "eq", "equalto", "ge", "gt", "in", "le", "lt", "ne"))
_TYPE_TESTS = frozenset(
    {"boolean", "callable", "defined", "escaped", "false", "float", "integer", "iterable", "mapping", "none", "number"}
    | {"sequence", "string", "true", "undefined"}
)


def with_symbols(template: Template) -> jinja2.Template:
    plain = template.environment
    environment: Any = plain.overlay()
    environment.concat, environment.text_of, environment.text_of_all = _concat, text_of, text_of_all
    environment.getattr, environment.getitem = partial(_getattr, environment), partial(_getitem, environment)
    environment.binop_table = {"%": _without_symbols("the operator %", plain.binop_table["%"])}
    environment.filters = {name: _filter(name, function) for name, function in plain.filters.items()}
    environment.tests = {name: _test(name, function) for name, function in plain.tests.items()}
    environment.filters["random"] = jinja2.pass_context(refusing("is random"))
    environment.globals = {**plain.globals, "lipsum": refusing("is random")}
    return template.bound_to(environment)


def _concat(texts: Iterable[Any]) -> Any:
    # Unlike `+`, joining takes Markup for the plain text that it holds.
    return concat(str(text) if isinstance(text, str) else text for text in texts)


class _Method(Symbol):
    stand_in = len

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)


def _getattr(environment: jinja2.Environment, value: Any, name: str) -> Any:
    if not isinstance(value, Symbol):
        return type(environment).getattr(environment, value, name)
    if not hasattr(value.stand_in, name):
        return type(environment).getattr(environment, value.stand_in, name)
    if isinstance(value, Text) and name in _METHODS:
        return _Method(partial(_call, value, name))
    if isinstance(value, Text) and name in _BY_VALUE:
        return _Method(partial(value.apply, getattr(str, name)))
    raise NotCompilable(f"the template uses .{name} of a message")


def _call(text: Text, name: str, *arguments: Any, **keywords: Any) -> Any:
    getattr("", name)(*arguments, **keywords)  # Arguments that `str` refuses are refused.
    return getattr(text, name)(*arguments, **keywords)


def _getitem(environment: jinja2.Environment, value: Any, key: Any) -> Any:
    if isinstance(key, Symbol):
        raise NotCompilable("the template looks up a message's text")
    if not isinstance(value, Symbol):
        return type(environment).getitem(environment, value, key)
    if type(key) is str:
        return _getattr(environment, value, key)
    if isinstance(value, Text) and type(key) is int:
        return value[key : key + 1 or None] or type(environment).getitem(environment, "", key)
    raise NotCompilable("the template picks a character of a message")


def _test(name: str, function: Callable[..., bool]) -> Callable[..., bool]:
    if name in _BLIND_TESTS:
        return function
    if name in _TYPE_TESTS:
        return lambda value: function(value.stand_in if isinstance(value, Symbol) else value)
    return _without_symbols(f"the test {name}", function)


def _filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if name in _BLIND_FILTERS:
        return function
    guarded = _without_symbols(f"the filter {name}", function)
    if name not in FILTERS:
        return guarded
    passed = _passed(function)

    @wraps(function)
    def symbolic(*arguments: Any, **keywords: Any) -> Any:
        return FILTERS[name](partial(guarded, *arguments[:passed]), *arguments[passed:], **keywords)

    return symbolic


def _without_symbols(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    passed = _passed(function)

    @wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        checked = {key: _checked(name, value) for key, value in keywords.items()}
        return function(*arguments[:passed], *(_checked(name, value) for value in arguments[passed:]), **checked)

    return guarded


def _passed(function: Callable[..., Any]) -> int:
    """How many arguments Jinja passes before the value."""
    return int(hasattr(function, "jinja_pass_arg"))


def _checked(name: str, value: Any) -> Any:
    """The value, if it holds no symbol at any depth."""
    if isinstance(value, list | tuple | dict | ItemsView | KeysView | ValuesView):
        for item in value.values() if isinstance(value, dict) else value:
            if _checked(name, item) is not item:
                raise NotCompilable(f"the template applies {name} to nested loops")
    elif isinstance(value, Iterator) and not isinstance(value, jinja2.runtime.LoopContext):
        return (_checked(name, item) for item in value)
    elif not isinstance(value, str | int | float | range | Undefined | None):
        raise NotCompilable(f"the template applies {name} to a message")
    return value
