"""Conversations reduced to what a template can tell apart, so that a question about many rows is answered once.

An outline keeps the roles and the keys, which texts are empty, and the markers that the template looks for in a text,
such as `</think>`. All other text becomes holes. With a numbered label in each hole it is a conversation again, and
rendering that shows which of its parts the template writes, and where.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_intdigest

from arrowfeed.chat import kernels
from arrowfeed.chat.bound import BoundTemplate
from arrowfeed.chat.kernels import Column
from arrowfeed.chat.probes import label
from arrowfeed.core import exact_json
from arrowfeed.core.ragged import Ragged, groups_of, offsets_of
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import TOOL_ROLES, Conversations
from arrowfeed.schema.unused import names_text
from arrowfeed.schema.values import TEXT

_HOLE, _NUMBER = "\ue000", 73019
_IDS = ("id", "tool_call_id")
_OWN_KEYS = ("content", "tool_calls", *_IDS)
_EMPTY_PART = {"type": "text", "text": ""}
_CALL_KEYS = frozenset(("id", "type", "function"))
_IN_CALLS = _CALL_KEYS | {"name", "arguments"}
_FUNCTIONS: dict[type, Any] = {
    dict: {"name": _HOLE, "arguments": {"q": _HOLE}},
    str: {"name": _HOLE, "arguments": f'{{"q": "{_HOLE}"}}'},
}


class Hole(NamedTuple):
    label: str
    message: int
    number: int
    """Among the holes of its message."""
    path: tuple[Any, ...]
    """The keys and indices that lead to its value in the message."""
    following: str
    """The outline of the rest of its text."""


class Outline:
    def __init__(self, outlines: Conversations, row: int) -> None:
        own = slice(*outlines.offsets[row : row + 2])
        columns = (outlines.roles, outlines.contents, outlines.reasoning, outlines.extras)
        values = [repeat(None) if column is None else column[own].to_pylist() for column in columns]
        self._forms = list(map(_form_of, *values))
        self.labels = [label(number) for number in range(sum(len(form.holes) for form in self._forms))]
        self.messages = exact_json.loads(f"[{','.join(form.text for form in self._forms)}]" % tuple(self.labels))
        self.trained = [True] * len(self.messages) if outlines.trained is None else outlines.trained[own].tolist()
        self.answers = [] if outlines.scored is None else np.flatnonzero(outlines.scored[own] & self.trained).tolist()
        """The messages that are answers in the loss."""

    @property
    def forms(self) -> list[str]:
        """Return a text for each message, which is the same wherever in a row the message stands."""
        return [form.text for form in self._forms]

    @cached_property
    def holes(self) -> list[Hole]:
        places = ((at, number, *hole) for at, form in enumerate(self._forms) for number, hole in enumerate(form.holes))
        return [Hole(own, *place) for own, place in zip(self.labels, places, strict=True)]

    def alone(self, hole: Hole) -> tuple[str, str]:
        """The hole's message as JSON and its label there, which are the same wherever in a row the message stands."""
        form = self._forms[hole.message]
        return form.text % tuple(map(label, range(len(form.holes)))), label(hole.number)


class _Form(NamedTuple):
    text: str
    """A message's outline as JSON, with `%s` for each label."""
    holes: list[tuple[tuple[Any, ...], str]]


@lru_cache(maxsize=4096)
def _form_of(role: str, content: str | None, reasoning: str | None, extras: str | None) -> _Form:
    holes: list[tuple[tuple[Any, ...], str]] = []

    def written(value: Any, path: tuple[Any, ...]) -> str:
        if isinstance(value, dict):
            return (
                f"{{{','.join(f'{written(key, path)}:{written(item, (*path, key))}' for key, item in value.items())}}}"
            )
        if isinstance(value, list):
            return f"[{','.join(written(item, (*path, index)) for index, item in enumerate(value))}]"
        if value == _NUMBER:
            holes.append((path, ""))
            return "%s"
        text = json.dumps(value, ensure_ascii=False).replace("%", "%%")
        if not isinstance(value, str) or path == ("role",):
            return text
        holes.extend((path, value[hole.end() :]) for hole in re.finditer(_HOLE, value))
        return text.replace(_HOLE, "%s")

    message = {"role": role, "content": content} | ({} if reasoning is None else {"reasoning_content": reasoning})
    return _Form(written(message | exact_json.loads(extras or "{}"), ()), holes)


class Outlines:
    """Of the conversations of one batch, for one template."""

    def __init__(self, conversations: Conversations, bound: BoundTemplate) -> None:
        reasoning, markers = conversations.reasoning, bound.template.markers
        self.unread_keys: list[tuple[int, str, Any]] = []
        """The message, the path and the value of each key that the template does not read. Outlines lack them."""
        self._outlines = replace(
            conversations,
            contents=_of_texts(conversations.contents, markers),
            reasoning=None if reasoning is None else _of_reasoning(reasoning, markers),
            extras=_of_extras(conversations, bound, self.unread_keys),
        )

    def groups(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a hash of each outline, and its rows."""
        outlines = self._outlines
        columns = [outlines.roles, outlines.contents, outlines.reasoning, outlines.extras]
        for flags in (outlines.trained, outlines.scored):
            columns.append(None if flags is None else pc.if_else(flags, None, _text("0")))
        filled = [_text("\2") if column is None else column for column in columns]
        messages = pc.binary_join_element_wise(*filled, _text("\0"), null_handling="replace", null_replacement="\2")
        keys = pc.binary_join(
            pa.LargeListArray.from_arrays(outlines.offsets, messages), _text("\1")
        ).dictionary_encode()
        texts = keys.dictionary.to_pylist()
        for code, rows in groups_of(keys.indices.to_numpy()).items():
            yield xxh3_128_intdigest(texts[code].encode()), rows

    def __getitem__(self, row: int) -> Outline:
        return Outline(self._outlines, row)


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, TEXT)


def _of_texts(texts: pa.LargeStringArray, markers: Sequence[str]) -> pa.LargeStringArray:
    """Each text as its markers, with a hole for each stretch around them that is not blank."""
    column = Column.of(texts)
    owners, starts, stops, kinds = _stretches(column, markers)
    filled = kernels.has_text(kernels.lstrip(Column(column.buffer, starts, stops), kernels.PYTHON_WHITESPACE))
    pieces = pa.array([hole + marker for marker in (*markers, "") for hole in ("", _HOLE)], TEXT)
    written = Ragged.from_strings(pieces.take(2 * kinds + filled))
    bounds = offsets_of(np.bincount(owners, minlength=len(texts)))
    outlines = Ragged(written.values, written.offsets[bounds]).to_strings()
    return pc.if_else(texts.is_valid(), outlines, None) if texts.null_count else outlines


def _of_reasoning(texts: pa.LargeStringArray, markers: Sequence[str]) -> pa.LargeStringArray:
    """Blank reasoning stays blank, since a template may write a block for it and none for an empty one."""
    outlines = _of_texts(texts, markers)
    is_blank = pc.and_(pc.equal(outlines, _text("")), pc.not_equal(texts, _text("")))
    return pc.if_else(is_blank, _text(" "), outlines)


def _stretches(column: Column, markers: Sequence[str]) -> tuple[np.ndarray, ...]:
    """The texts cut at their markers: each stretch's text, its bounds, and the number of the marker that ends it."""
    ends = [(np.arange(len(column.stops)), column.stops, column.stops, np.full(len(column.stops), len(markers)))]
    for kind, marker in enumerate(markers):
        owners, found = kernels.occurrences(column, marker)
        ends.append((owners, found, found + len(marker.encode()), np.full(len(found), kind)))
    owners, stops, resumes, kinds = map(np.concatenate, zip(*ends, strict=True))
    if len(owners) == len(column.stops):
        return owners, column.starts, stops, kinds
    order = np.lexsort((-resumes, stops, owners))
    owners, stops, resumes, kinds = owners[order], stops[order], resumes[order], kinds[order]
    starts = np.maximum(column.starts[owners], np.maximum.accumulate(np.append(0, resumes[:-1])))
    apart = starts <= stops  # A marker inside another is none.
    return owners[apart], starts[apart], stops[apart], kinds[apart]


def _of_extras(
    conversations: Conversations, bound: BoundTemplate, unread: list[tuple[int, str, Any]]
) -> pa.LargeStringArray | None:
    """Adds to `unread`. All objects of arguments are alike, unless the template writes only some arguments."""
    if (extras := conversations.extras) is None:
        return None
    keeps_arguments = not bound.habits.writes_arguments_alike

    def outline(value: Any, key: Any = None) -> Any:
        if key in _IDS and isinstance(value, str):
            return ids.setdefault(value, f"call{len(ids) + 1:05}")
        if key == "arguments":
            is_text = isinstance(value, str)
            is_object = value.lstrip().startswith("{") if is_text else isinstance(value, dict)
            keeps = keeps_arguments or not is_object
            arguments = data(exact_json.loads(value) if is_text else value) if keeps else {"q": _HOLE}
            return json.dumps(arguments, ensure_ascii=False) if is_text else arguments
        if isinstance(value, dict) and key in ("tool_calls", "function"):
            for name in value.keys() - _IN_CALLS:
                if not (isinstance(value[name], str) and bound.template.mentions(name)):
                    unread.append((place, f"tool_calls.{name}", value.pop(name)))
            return {name: of_key_in_call(name, item) for name, item in value.items()}
        return [outline(item, key) for item in value] if key == "tool_calls" else data(value)

    def of_key_in_call(name: str, value: Any) -> Any:
        return value if name == "type" else outline(value, name) if name in _IN_CALLS else _sample(value)

    def is_read(role: str, key: str, value: Any) -> bool:
        if names_text(key, value) and bound.template.mentions(key):  # The outline shows if it is written.
            return True
        sample = f'"{label(5)}"' if type(value) is str else json.dumps(data(value))
        return bound.habits.reads_key(role, key, sample)

    def data(value: Any) -> Any:
        if value == _EMPTY_PART:
            return value
        if isinstance(value, dict):
            # Where the value cannot carry a label, its key does.
            return {
                key + _HOLE * (not item or item is True): item if key == "type" else data(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return list(map(data, value[:2]))
        if isinstance(value, str):
            return _HOLE if value.strip() else ""
        return _NUMBER if value and type(value) in (int, float) else value

    def of_call(call: Any) -> Any:
        """A short cut for what `outline` gives for nearly every call."""
        function = call.get("function") if type(call) is dict and call.keys() <= _CALL_KEYS else None
        if keeps_arguments or type(function) is not dict or tuple(function) != ("name", "arguments"):
            return outline(call, "tool_calls")
        name, arguments = function.values()
        if type(name) is not str or not name.strip() or not (type(arguments) is dict or str(arguments)[:1] == "{"):
            return outline(call, "tool_calls")
        own = call | {"function": _FUNCTIONS[type(arguments)]}
        return own | {"id": outline(call["id"], "id")} if "id" in call else own

    written, row = [], -1
    ids: dict[str, str] = {}
    places = np.flatnonzero(is_valid(extras))
    owners, roles = conversations.owners[places].tolist(), conversations.roles.take(places).to_pylist()
    messages = exact_json.loads_all(extras.drop_null())
    for place, owner, role, given in zip(places.tolist(), owners, roles, messages, strict=True):
        if owner != row:
            row, ids = owner, {}
        message = {}
        for key, value in given.items():
            if key == "tool_calls" and type(value) is list:
                message[key] = list(map(of_call, value))
            elif key in _OWN_KEYS and (key != "id" or role in TOOL_ROLES):
                message[key] = outline(value, key)
            elif is_read(role, key, value):
                message[key] = outline(value, key) if names_text(key, value) else _sample(value)
            else:
                unread.append((place, key, value))
        written.append(message)
    return pc.replace_with_mask(extras, extras.is_valid(), exact_json.dumps_all(written))


def _sample(value: Any) -> Any:
    """A value of the same kind, for a key that is not followed."""
    return "x" if value and isinstance(value, str) else value if isinstance(value, bool) else type(value)()
