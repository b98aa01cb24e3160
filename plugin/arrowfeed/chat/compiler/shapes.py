"""Rows grouped by shape: by everything about them except the text of their messages.

A message's shape is its role and its keys, down to the keys of a tool call's arguments. Its strings and numbers are
sources: columns with one value per message.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.chat.kernels import Column
from arrowfeed.chat.template import Message
from arrowfeed.core.ragged import Ragged, groups_of
from arrowfeed.schema.examples import Conversations

SlotSource = str | int
"""`"contents"`, `"reasoning"`, or the number of a leaf among a message's other keys."""


class MessageShape(NamedTuple):
    role: str
    has_content: bool
    has_reasoning: bool
    skeleton: Any
    """The other keys, or None. An object is `(dict, *pairs)`, a list `(list, *items)` and a leaf its type."""

    def message(self, value: Callable[[SlotSource, type], Any]) -> Message:
        """As `Conversations.messages` gives it, with the values of the sources that `value` makes."""
        message = {"role": self.role, "content": value("contents", str) if self.has_content else None}
        if self.has_reasoning:
            message["reasoning_content"] = value("reasoning", str)
        return message if self.skeleton is None else message | _filled(self.skeleton, value, [])


class ChatStructure(NamedTuple):
    messages: tuple[MessageShape, ...]
    tools: str | None


class ChatStructures:
    def __init__(self, conversations: Conversations, chosen: np.ndarray) -> None:
        """Only the rows in the mask are looked at."""
        self._conversations, self._chosen = conversations, chosen & (conversations.lengths > 0)
        own = (
            None
            if conversations.extras is None
            else pc.if_else(chosen[conversations.owners], conversations.extras, None)
        )
        self._extras, extras = codes_of(own, len(conversations.roles))
        self._leaves: list[list[str]] = [[] for _ in extras]
        self._skeletons = [
            text and _skeleton(json.loads(text), found) for text, found in zip(extras, self._leaves, strict=True)
        ]

    def source(self, source: SlotSource) -> Column:
        if isinstance(source, str):
            texts = getattr(self._conversations, source)
            return Column.of(pa.nulls(len(self._extras), pa.large_string()) if texts is None else texts)
        leaves = [leaves[source] if source < len(leaves) else "" for leaves in self._leaves]
        return Column.of(pa.array(leaves, pa.large_string()).take(self._extras))

    def groups(self) -> Iterator[tuple[ChatStructure, np.ndarray]]:
        """Each shape with its rows, the commonest first. Rows without messages are left out."""
        conversations, rows = self._conversations, np.flatnonzero(self._chosen)
        if len(rows) == 0:
            return
        codes, kinds = self._message_shapes()
        tools, tools_texts = codes_of(conversations.tools, len(conversations))
        kwargs, kwargs_texts = codes_of(conversations.template_kwargs, len(conversations))
        keys = (_sequences(codes, conversations) * len(tools_texts) + tools) * len(kwargs_texts) + kwargs
        for places in sorted(groups_of(keys[rows]).values(), key=len, reverse=True):
            row = rows[places[0]]
            own = codes[conversations.offsets[row] : conversations.offsets[row + 1]].tolist()
            yield ChatStructure(tuple(kinds[code] for code in own), tools_texts[tools[row]]), rows[places]

    def _message_shapes(self) -> tuple[np.ndarray, list[MessageShape]]:
        conversations, count = self._conversations, len(self._extras)
        roles, names = codes_of(conversations.roles, count)
        numbers: dict[Any, int] = {}
        skeletons = np.array([numbers.setdefault(skeleton, len(numbers)) for skeleton in self._skeletons])[self._extras]
        contents, reasoning = _is_present(conversations.contents, count), _is_present(conversations.reasoning, count)
        keys = ((skeletons * len(names) + roles) * 2 + contents) * 2 + reasoning
        _, examples, codes = np.unique(keys, return_index=True, return_inverse=True)
        return codes, [
            MessageShape(names[roles[at]], bool(contents[at]), bool(reasoning[at]), self._skeletons[self._extras[at]])
            for at in examples
        ]


def has_rare_tool_use(conversations: Conversations, enough: int) -> np.ndarray:
    """The rows with tools or calls whose roles and tools few others have. Finding their shapes would be wasted."""
    rows, count = len(conversations), len(conversations.roles)
    uses_tools = _is_present(conversations.tools, rows) | (
        conversations.count_per_row(_is_present(conversations.extras, count)) > 0
    )
    if not uses_tools.any():
        return uses_tools
    tools = np.zeros(rows, np.int64) if conversations.tools is None else _codes(conversations.tools)
    keys = _sequences(_codes(conversations.roles), conversations) * rows + tools
    _, kinds, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return uses_tools & (sizes[kinds] < min(enough, rows / 2)) & (conversations.lengths > 0)


def _sequences(codes: np.ndarray, conversations: Conversations) -> np.ndarray:
    """A number for each row's sequence of its messages' codes."""
    as_bytes = Ragged(codes.astype(np.int32).view(np.uint8), conversations.offsets * 4)
    return _codes(as_bytes.to_strings().view(pa.large_binary()))


def _codes(column: pa.Array) -> np.ndarray:
    return column.dictionary_encode(null_encoding="encode").indices.to_numpy().astype(np.int64)


def codes_of(column: pa.Array | None, count: int) -> tuple[np.ndarray, list[Any]]:
    """A number for each value, and the value of each number."""
    if column is None:
        return np.zeros(count, np.int64), [None]
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist()


def _is_present(column: pa.Array | None, count: int) -> np.ndarray:
    return np.zeros(count, bool) if column is None else column.is_valid().to_numpy(zero_copy_only=False)


def _skeleton(value: Any, leaves: list[str]) -> Any:
    kind = type(value)
    if kind is dict:
        return (dict, *[(key, _skeleton(item, leaves)) for key, item in value.items()])
    if kind is list:
        return (list, *[_skeleton(item, leaves) for item in value])
    # JSON and Python spell infinity and NaN differently.
    if value is None or kind is bool or (kind is float and not math.isfinite(value)):
        return value
    leaves.append(str(value))
    return kind


def _filled(skeleton: Any, value: Callable[[SlotSource, type], Any], leaves: list[Any]) -> Any:
    if isinstance(skeleton, type):
        leaves.append(value(len(leaves), skeleton))
        return leaves[-1]
    if not isinstance(skeleton, tuple):
        return skeleton
    if skeleton[0] is dict:
        return {key: _filled(item, value, leaves) for key, item in skeleton[1:]}
    return [_filled(item, value, leaves) for item in skeleton[1:]]
