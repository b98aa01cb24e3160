"""Accounting for the keys of messages and parts.

A reader gets each object as `Untaken`, and removes the keys that it uses. Whatever is still there afterwards is listed
as left out, so a reader cannot drop a key without a trace.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from arrowfeed.schema.values import BadValue, is_filled


class Untaken(dict[str, Any]):
    """The keys of an object that no reader has taken yet."""

    _inner: tuple[tuple[str, Untaken], ...] = ()

    def take(self, *keys: str) -> Any:
        """Remove and return the first of these keys that is there. The others stay."""
        for key in keys:
            if key in self:
                return self.pop(key)
        return None

    def take_rest(self) -> dict[str, Any]:
        """Remove and return all keys, for a reader that hands them on."""
        rest = dict(self)
        self.clear()
        return rest

    def open(self, key: str) -> Untaken:
        """Take the object under this key, whose own keys are then accounted for."""
        return self.inner(key, self.pop(key, {}))

    def inner(self, key: str, value: Any) -> Untaken:
        """Account for an object that was found under this key, such as an item of its list."""
        if not isinstance(value, dict):
            raise BadValue(f"{key!r} does not hold an object", "write it as the format defines it")
        fields = Untaken({name: item for name, item in value.items() if item is not None})
        self._inner += ((key, fields),)
        return fields

    @property
    def may_have_more(self) -> bool:
        return bool(self or self._inner)

    def left_out(self) -> Iterator[tuple[str, Any]]:
        """Yield the path and the value of each filled key that was not taken. A path starts with a dot."""
        for key, value in self.items():
            if is_filled(value):
                yield f".{key}", value
        for key, fields in self._inner:
            for path, value in fields.left_out():
                yield f".{key}{path}", value


class Findings:
    """What reading some messages repaired, noticed and left out."""

    def __init__(self) -> None:
        self.labels: set[str] = set()
        self.left_out: list[tuple[str, Any]] = []
        self._message: Any = None
        self._paths: dict[int, str] | None = None

    def start(self, message: Any) -> None:
        """Paths now start at this message."""
        self._message, self._paths = message, None

    def leave_out(self, fields: Untaken, given: Any = None) -> None:
        """List what is left of the `given` object, which is the message unless it is found inside it."""
        if not fields.may_have_more:
            return
        for path, value in fields.left_out():
            self.left_out.append((self._path_of(given) + path, value))

    def _path_of(self, given: Any) -> str:
        if given is None:
            return ""
        if self._paths is None:
            self._paths = {}
            _add_paths(self._message, "", self._paths)
        return self._paths.get(id(given), "")


def _add_paths(value: Any, path: str, paths: dict[int, str]) -> None:
    if isinstance(value, dict):
        paths[id(value)] = path
        for key, item in value.items():
            if isinstance(item, dict | list):
                _add_paths(item, f"{path}.{key}", paths)
    elif isinstance(value, list):
        for item in value:
            _add_paths(item, path, paths)
