"""Formulas over one message's text, and their values for all the messages of a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from arrowfeed.chat.kernels import Column


class Formula(NamedTuple):
    """A kernel and its arguments, which are constants or other formulas. Without a kernel, it names a source."""

    kernel: Callable[..., Any] | None
    arguments: tuple[Any, ...]


class View(NamedTuple):
    """A formula's value for the message with this index in its conversation."""

    formula: Formula
    message: int


class Values:
    """Each formula is computed once, for every message, however many shapes and turns use it."""

    def __init__(self, source: Callable[..., Column]) -> None:
        self._source = source
        self._known: dict[Formula, Any] = {}

    def __getitem__(self, formula: Formula) -> Any:
        if (value := self._known.get(formula)) is None:
            arguments = (
                self[argument] if isinstance(argument, Formula) else argument for argument in formula.arguments
            )
            value = self._known[formula] = (formula.kernel or self._source)(*arguments)
        return value
