"""Conversations reduced to what a template can tell apart, so that a question about many rows is answered once.

An outline keeps the roles and the keys, which texts are empty, and the markers that the template looks for in a text,
such as `</think>`. All other text becomes holes. With a numbered label in each hole it is a conversation again, and
rendering that shows which of its parts the template writes, and where.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.chat import kernels
from arrowfeed.chat.kernels import Column
from arrowfeed.chat.probes import label
from arrowfeed.core import exact_json
from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.values import TEXT

_HOLE, _NUMBER = "\ue000", 73019
_IDS = ("id", "tool_call_id")
_OWN_KEYS = ("content", "tool_calls")
# Datasets keep much else beside a message, such as its language or its rating.
_HOLDS_TEXT = re.compile(
    r"(?!.*(_ids?|_count|_tokens|_type|(finish|stop)_reason|signature)$)"
    r".*(think|thought|reason|analysis|call|function|tool|result|response|text|content|refusal|^parts$|^value$)",
    re.IGNORECASE,
)


class Hole(NamedTuple):
    label: str
    message: int
    path: tuple[Any, ...]
    """The keys and indices that lead to its value in the message."""
    following: str
    """The outline of the rest of its text."""


class Outline:
    def __init__(self, outlines: Conversations, row: int) -> None:
        self.holes: list[Hole] = []
        self.messages = [self._filled(message, index, ()) for index, message in enumerate(outlines.messages(row))]
        own = slice(*outlines.offsets[row : row + 2])
        self.trained = [True] * len(self.messages) if outlines.trained is None else outlines.trained[own].tolist()

    def _filled(self, value: Any, message: int, path: tuple[Any, ...]) -> Any:
        if isinstance(value, dict):
            return {
                self._filled(key, message, path): self._filled(item, message, (*path, key))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._filled(item, message, (*path, index)) for index, item in enumerate(value)]
        if value == _NUMBER:
            return int(self._label(message, path, ""))
        if not isinstance(value, str) or path == ("role",):
            return value
        return re.sub(_HOLE, lambda hole: self._label(message, path, value[hole.end() :]), value)

    def _label(self, message: int, path: tuple[Any, ...], following: str) -> str:
        self.holes.append(Hole(label(len(self.holes)), message, path, following))
        return self.holes[-1].label


class Outlines:
    """Of the conversations of one batch. Without `keeps_arguments`, all objects of arguments are alike."""

    def __init__(self, conversations: Conversations, markers: Sequence[str], *, keeps_arguments: bool) -> None:
        reasoning = conversations.reasoning
        self._outlines = replace(
            conversations,
            contents=_of_texts(conversations.contents, markers),
            reasoning=None if reasoning is None else _of_texts(reasoning, markers),
            extras=_of_extras(conversations, keeps_arguments),
        )

    def groups(self) -> Iterator[tuple[str, np.ndarray]]:
        """A key for each outline, and its rows."""
        outlines = self._outlines
        columns = [outlines.roles, outlines.contents, outlines.reasoning, outlines.extras]
        columns += [None if outlines.trained is None else pc.if_else(outlines.trained, None, _text("0"))]
        filled = [_text("\2") if column is None else column for column in columns]
        messages = pc.binary_join_element_wise(*filled, _text("\0"), null_handling="replace", null_replacement="\2")
        keys = pc.binary_join(
            pa.LargeListArray.from_arrays(outlines.offsets, messages), _text("\1")
        ).dictionary_encode()
        codes = keys.indices.to_numpy()
        groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        return zip(keys.dictionary.to_pylist(), groups, strict=False)

    def __getitem__(self, row: int) -> Outline:
        return Outline(self._outlines, row)


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, TEXT)


def _of_texts(texts: pa.LargeStringArray, markers: Sequence[str]) -> pa.LargeStringArray:
    """Each text as its markers, with a hole for each stretch around them that is not blank."""
    column = Column.of(texts)
    owners, starts, stops, kinds = _stretches(column, markers)
    filled = kernels.is_filled(kernels.lstrip(Column(column.buffer, starts, stops), kernels.WHITESPACE))
    pieces = pa.array([hole + marker for marker in (*markers, "") for hole in ("", _HOLE)], TEXT)
    written = Ragged.from_strings(pieces.take(2 * kinds + filled))
    bounds = offsets_of(np.bincount(owners, minlength=len(texts)))
    outlines = Ragged(written.values, written.offsets[bounds]).to_strings()
    return pc.if_else(texts.is_valid(), outlines, None) if texts.null_count else outlines


def _stretches(column: Column, markers: Sequence[str]) -> tuple[np.ndarray, ...]:
    """The texts cut at their markers: each stretch's text, its bounds, and the number of the marker that ends it."""
    ends = [(np.arange(len(column.stops)), column.stops, column.stops, np.full(len(column.stops), len(markers)))]
    for kind, marker in enumerate(markers):
        found, size = column.buffer.find_all(marker.encode()), len(marker.encode())
        owners = np.searchsorted(column.starts, found, side="right") - 1
        inside = found + size <= column.stops[owners]
        ends.append((owners[inside], found[inside], found[inside] + size, np.full(inside.sum(), kind)))
    owners, stops, resumes, kinds = map(np.concatenate, zip(*ends, strict=True))
    if len(owners) == len(column.stops):
        return owners, column.starts, stops, kinds
    order = np.lexsort((-resumes, stops, owners))
    owners, stops, resumes, kinds = owners[order], stops[order], resumes[order], kinds[order]
    starts = np.maximum(column.starts[owners], np.maximum.accumulate(np.append(0, resumes[:-1])))
    apart = starts <= stops  # A marker inside another is none.
    return owners[apart], starts[apart], stops[apart], kinds[apart]


def _of_extras(conversations: Conversations, keeps_arguments: bool) -> pa.LargeStringArray | None:
    if (extras := conversations.extras) is None:
        return None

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
            return {name: item if name == "type" else outline(item, name) for name, item in value.items()}
        return [outline(item, key) for item in value] if key == "tool_calls" else data(value)

    def data(value: Any) -> Any:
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

    places, written, row = np.flatnonzero(is_valid(extras)), [], -1
    ids: dict[str, str] = {}
    for owner, text in zip(conversations.owners[places].tolist(), extras.take(places).to_pylist(), strict=True):
        if owner != row:
            row, ids = owner, {}
        message = {
            key: outline(value, key) if key in _OWN_KEYS or key in _IDS or _holds_text(key, value) else _sample(value)
            for key, value in exact_json.loads(text).items()
        }
        written.append(exact_json.dumps(message))
    return pc.replace_with_mask(extras, extras.is_valid(), pa.array(written, TEXT))


def _holds_text(key: str, value: Any) -> bool:
    """Also an object with such a key inside, like LangChain's `additional_kwargs`."""
    inner = value.items() if isinstance(value, dict) else ()
    return bool(_HOLDS_TEXT.match(key)) or any(item and _holds_text(name, item) for name, item in inner)


def _sample(value: Any) -> Any:
    """A value of the same kind, for a key that is not followed."""
    return "x" if value and isinstance(value, str) else value if isinstance(value, bool) else type(value)()
