"""Text and numbers that stand for a value in every row of a shape.

Jinja runs a template on these as it would on strings. An operation either gives another symbol, or asks a question that
becomes a guard on the result, or raises `NotCompilable`. They are not `str` or `int`, and refuse to become one, so code
that does not know them cannot read a wrong value out of them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from arrowfeed.chat import kernels
from arrowfeed.chat.kernels import Formula, View

Ask = Callable[[View], bool]
"""Answers a question for the row being traced, and records it as a guard."""

MOST_SPLITS = 8


class NotCompilable(BaseException):
    """Not an `Exception`, which some of Jinja's own code would catch and turn into an answer."""


def refusing(action: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotCompilable(f"the template {action}")

    return refuse


class Symbol:
    stand_in: Any = None
    """A value of the type that this stands for."""

    __str__ = __repr__ = __format__ = refusing("formats a message as Python would")
    __hash__ = refusing("looks up a message's text")
    __iter__ = __reversed__ = refusing("loops over a message's characters")
    __len__ = __bool__ = __eq__ = __index__ = __int__ = __float__ = refusing("computes with a message")


class Text(Symbol):
    """Literals and views, joined. There is at least one view, and no literal is empty or next to another."""

    stand_in = ""

    def __init__(self, pieces: tuple[str | View, ...], ask: Ask) -> None:
        self.pieces, self._ask = pieces, ask

    def __add__(self, other: Any) -> Any:
        return concat((self, other))

    def __radd__(self, other: Any) -> Any:
        return concat((other, self))

    def __bool__(self) -> bool:
        if any(isinstance(piece, str) for piece in self.pieces):
            return True
        return any(self._of(piece).test(kernels.has_text) for piece in self.pieces)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Text):
            return self.pieces == other.pieces or self._ask(_comparison(self._view(), other._view()))
        if not isinstance(other, str):
            return False
        return self.test(kernels.equals, _literal(other)) if other else not self

    __hash__: Any = Symbol.__hash__

    def __contains__(self, needle: Any) -> bool:
        if any(_literal(needle) in piece for piece in ("", *self.pieces) if isinstance(piece, str)):
            return True
        return self.test(kernels.contains, needle)

    def __getitem__(self, bounds: Any) -> Any:
        if not isinstance(bounds, slice):
            raise NotCompilable("the template picks a character of a message")
        start, stop, step = (
            bound if bound is None else operator.index(bound) for bound in (bounds.start, bounds.stop, bounds.step)
        )
        head = self.pieces[0]
        if stop is step is None and isinstance(head, str) and 0 <= (start or 0) <= len(head):
            return self._of(head[start:], *self.pieces[1:])
        return self.apply(_slice, start, stop, step)

    def startswith(self, prefix: Any) -> bool:
        if isinstance(prefix, tuple):
            return any(self.startswith(option) for option in prefix)
        head, rest = self.pieces[0], self._of(*self.pieces[1:])
        if isinstance(head, str):
            return head.startswith(_literal(prefix)) or (
                prefix.startswith(head) and rest.startswith(prefix[len(head) :])
            )
        if not _literal(prefix):
            return True
        return (self._of(head) if self._head_decides(prefix) else self).test(kernels.starts_with, prefix)

    def endswith(self, suffix: Any) -> bool:
        if isinstance(suffix, tuple):
            return any(self.endswith(option) for option in suffix)
        rest, tail = self._of(*self.pieces[:-1]), self.pieces[-1]
        if isinstance(tail, str):
            return tail.endswith(_literal(suffix)) or (suffix.endswith(tail) and rest.endswith(suffix[: -len(tail)]))
        return self.test(kernels.ends_with, _literal(suffix))

    def removeprefix(self, prefix: Any) -> Any:
        if not _literal(prefix) or not self.startswith(prefix):
            return self
        head, rest = self.pieces[0], self._of(*self.pieces[1:])
        if isinstance(head, str):
            return head[len(prefix) :] + rest.removeprefix(prefix[len(head) :])
        if self._head_decides(prefix):
            return self._of(head).derive(kernels.remove_prefix, prefix) + rest
        return self.derive(kernels.remove_prefix, prefix)

    def removesuffix(self, suffix: Any) -> Any:
        if not _literal(suffix) or not self.endswith(suffix):
            return self
        if isinstance(tail := self.pieces[-1], str) and tail.endswith(suffix):
            return self._of(*self.pieces[:-1], tail.removesuffix(suffix))
        return self.apply(str.removesuffix, suffix)

    def strip(self, characters: Any = None) -> Any:
        return self.lstrip(characters).rstrip(characters)

    def lstrip(self, characters: Any = None) -> Any:
        characters = kernels.PYTHON_WHITESPACE if characters is None else _literal(characters)
        head, rest = self.pieces[0], self._of(*self.pieces[1:])
        kept = head.lstrip(characters) if isinstance(head, str) else self._of(head).derive(kernels.lstrip, characters)
        return kept + rest if len(self.pieces) == 1 or kept else rest.lstrip(characters)

    def rstrip(self, characters: Any = None) -> Any:
        characters = kernels.PYTHON_WHITESPACE if characters is None else _literal(characters)
        rest, tail = self._of(*self.pieces[:-1]), self.pieces[-1]
        kept = tail.rstrip(characters) if isinstance(tail, str) else self._of(tail).derive(kernels.rstrip, characters)
        return rest + kept if len(self.pieces) == 1 or kept else rest.rstrip(characters)

    def split(self, sep: Any = None, maxsplit: Any = -1) -> list[Any]:
        if not sep:
            raise NotCompilable("the template splits a message into words")
        parts: list[Any] = []
        rest = self
        while len(parts) != operator.index(maxsplit) and sep in rest:
            if len(parts) == MOST_SPLITS:
                raise NotCompilable("the template splits a message into many parts")
            parts.append(rest.derive(kernels.before, sep))
            rest = rest.derive(kernels.after, sep)
        return [*parts, rest]

    def apply(self, function: Callable[..., str], *arguments: Any) -> Text:
        """For a pure function that fails on every text or on none."""
        for argument in arguments:
            if type(argument) not in (int, bool, type(None)):
                _literal(argument)
        function("", *arguments)
        return self.derive(kernels.apply, function, *arguments)

    def derive(self, kernel: Callable[..., kernels.Column], *arguments: Any) -> Text:
        formula, message = self._view()
        return Text((View(Formula(kernel, (formula, *arguments)), message),), self._ask)

    def test(self, kernel: Callable[..., Any], *arguments: Any) -> bool:
        formula, message = self._view()
        return self._ask(View(Formula(kernel, (formula, *arguments)), message))

    def _head_decides(self, prefix: str) -> bool:
        """Whether the first piece alone shows if the text starts with `prefix`, which saves joining the pieces."""
        return len(self.pieces) == 1 or not self._of(self.pieces[0]).test(kernels.is_start_of, prefix)

    def _view(self) -> View:
        views = [piece for piece in self.pieces if isinstance(piece, View)]
        if len(self.pieces) == 1:
            return views[0]
        if any(view.message != views[0].message for view in views):
            raise NotCompilable("the template examines several messages as one text")
        parts = tuple(piece.formula if isinstance(piece, View) else _literal(piece) for piece in self.pieces)
        return View(Formula(kernels.join, parts), views[0].message)

    def _of(self, *pieces: str | View) -> Any:
        return _joined(pieces, self._ask)


class Length(Symbol):
    """The length of a text, which can only be compared with a number."""

    stand_in = 0

    def __init__(self, text: Text) -> None:
        self._text = text

    def __bool__(self) -> bool:
        return bool(self._text)

    def __ge__(self, other: Any) -> bool:
        if type(other) is not int:
            raise NotCompilable("the template computes with a message's length")
        return other <= 0 or (bool(self._text) if other == 1 else self._text.test(kernels.has_at_least, other))

    def __gt__(self, other: Any) -> bool:
        return self >= other + 1

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __eq__(self, other: object) -> bool:
        return self >= other and self <= other

    __hash__: Any = Symbol.__hash__


class Opaque(Symbol):
    """A value that can only be written, as `text`: a number in a tool call, or a text made Markup."""

    def __init__(self, text: Text, kind: type) -> None:
        self.text, self.stand_in = text, kind()


def concat(texts: Iterable[Any]) -> Any:
    """`"".join(texts)`. Markup is refused, because adding to it escapes the other side."""
    pieces: list[str | View] = []
    ask = None
    for text in texts:
        if type(text) is Text:
            pieces += text.pieces
            ask = text._ask
        elif type(text) is str:
            pieces.append(text)
        else:
            raise NotCompilable("the template adds a message to something that is not plain text")
    return _joined(pieces, ask)


def _joined(pieces: Iterable[str | View], ask: Ask | None) -> Any:
    merged: list[Any] = []
    for piece in pieces:
        if isinstance(piece, str) and merged and isinstance(merged[-1], str):
            merged[-1] += piece
        elif piece:
            merged.append(piece)
    if ask is None or all(isinstance(piece, str) for piece in merged):
        return "".join(merged)
    return Text(tuple(merged), ask)


def _literal(value: Any) -> str:
    if type(value) is not str:
        raise NotCompilable("the template compares a message with something that is not a literal")
    value.encode()  # A lone surrogate must fail here, not in a kernel.
    return value


def _comparison(first: View, second: View) -> View:
    arguments = (first.formula, second.formula, second.message - first.message)
    return View(Formula(kernels.equals_neighbour, arguments), first.message)


def _slice(text: str, start: int | None, stop: int | None, step: int | None) -> str:
    return text[start:stop:step]
