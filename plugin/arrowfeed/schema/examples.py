"""The canonical forms of examples. Each has one entry for each input row, which is empty where the row was rejected."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core import exact_json
from arrowfeed.core.ragged import Ragged, offsets_of, ranges
from arrowfeed.core.tables import as_mask, is_valid, owners_of
from arrowfeed.schema.weights import Stretch

USUAL_ROLES = ("system", "user", "assistant", "tool")
STAND_INS = {"developer": "system", "observation": "tool", "ipython": "tool"}
"""Roles that some templates know. For the others, the usual role that stands in."""
TOOL_ROLES = ("tool", "observation", "ipython")

_CALL_ROLES = ("function_call", "tool_call")
_ROLE_OF_NAME = {
    **{role: role for role in (*USUAL_ROLES, *STAND_INS)},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function", "function_response", "tool_response", "tool_result"), "tool"),
}
KNOWN_NAMES = (*_ROLE_OF_NAME, *_CALL_ROLES)


TEXT_COLUMNS = ("roles", "contents", "reasoning", "extras", "parts", "part_weights", "cut_off")
_MESSAGE_FIELDS = (*TEXT_COLUMNS, "weights", "scored")
_ROW_FIELDS = ("tools", "template_kwargs")


@dataclass(frozen=True, kw_only=True)
class Conversations:
    """Row `i` holds messages `offsets[i]` up to `offsets[i + 1]`. A rejected row has no messages.

    An optional column is None when no row of the batch uses it.
    """

    offsets: np.ndarray
    roles: pa.LargeStringArray
    contents: pa.LargeStringArray
    """Null where the content is None, or is not a string and so stands in `extras`."""
    reasoning: pa.LargeStringArray | None = None
    """The `reasoning_content` key; null where a message lacks it."""
    extras: pa.LargeStringArray | None = None
    """A JSON object of the message's other keys, such as `tool_calls`; null where it has none."""
    parts: pa.LargeStringArray | None = None
    """A JSON list of the content's texts, with an object for each image; null unless it has several or an image."""
    part_weights: pa.LargeStringArray | None = None
    """A JSON list of an answer's `Stretch`es; null unless its parts differ in weight."""
    cut_off: pa.LargeStringArray | None = None
    """Says in words what shows that an answer is incomplete; null for any other message."""
    weights: np.ndarray | None = None
    """Each message's weight in the loss, as float32. With 0, none of its parts is trained either."""
    scored: np.ndarray | None = None
    """True for an assistant's message that a job's loss is meant for, and which is therefore checked as an answer."""
    tools: pa.LargeStringArray | None = None
    """Per row: a JSON list that is not empty, or null."""
    template_kwargs: pa.LargeStringArray | None = None
    """Per row: a JSON object of template variables, or null."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """Return the row of each message."""
        return owners_of(self.lengths)

    @property
    def every_weight(self) -> np.ndarray:
        return np.ones(len(self.roles), np.float32) if self.weights is None else self.weights

    @cached_property
    def trained(self) -> np.ndarray | None:
        """False for an assistant's message that must stay out of the loss. It is None if there is no such message."""
        if self.weights is None:
            return None
        trained = (self.weights > 0) | ~self.has_role("assistant")
        return None if trained.all() else trained

    def with_weights(self, weights: np.ndarray) -> Conversations:
        return replace(self, weights=None if (weights == 1).all() else weights.astype(np.float32, copy=False))

    def stretches(self, message: int) -> list[Stretch]:
        """Return the parts of the message at this flat place, if they differ in weight."""
        return list(map(Stretch._make, _parsed(self.part_weights, message) or ()))

    def has_role(self, role: str) -> np.ndarray:
        return as_mask(pc.equal(self.roles, role))

    def ends_with_reply(self, role: str) -> np.ndarray:
        """Return for each row whether it has several messages, of which the last has this role."""
        found = self.lengths > 1
        found[found] = as_mask(pc.equal(self.roles.take(self.offsets[1:][found] - 1), role))
        return found

    def starts_with_system(self) -> np.ndarray:
        found = self.lengths > 0
        found[found] = self.has_role("system")[self.offsets[:-1][found]]
        return found

    def texts(self, column: str) -> pa.LargeStringArray:
        """Return one of the `TEXT_COLUMNS`, which is all null if no message uses it."""
        texts = getattr(self, column)
        return pa.nulls(len(self.roles), pa.large_string()) if texts is None else texts

    def count_per_row(self, flags: np.ndarray) -> np.ndarray:
        """Return how many of each row's messages are flagged."""
        return np.diff(offsets_of(flags)[self.offsets])

    def messages(self, row: int) -> list[dict[str, Any]]:
        """Return one row as `apply_chat_template` takes it."""
        return self.flat_messages(slice(self.offsets[row], self.offsets[row + 1]))

    def messages_by_row(self) -> list[list[dict[str, Any]]]:
        messages = self.flat_messages()
        return [messages[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def flat_messages(self, places: slice = slice(None)) -> list[dict[str, Any]]:
        pairs = zip(self.roles[places].to_pylist(), self.contents[places].to_pylist(), strict=True)
        messages = [{"role": role, "content": content} for role, content in pairs]
        if self.reasoning is not None:
            for message, reasoning in zip(messages, self.reasoning[places].to_pylist(), strict=True):
                if reasoning is not None:
                    message["reasoning_content"] = reasoning
        if self.extras is not None and (extras := self.extras[places]).null_count < len(extras):
            filled = np.flatnonzero(is_valid(extras)).tolist()
            for place, others in zip(filled, exact_json.loads_all(extras.drop_null()), strict=True):
                messages[place].update(others)
        return messages

    def tools_of(self, row: int) -> list[dict[str, Any]] | None:
        return _parsed(self.tools, row)

    def template_kwargs_of(self, row: int) -> dict[str, Any]:
        return _parsed(self.template_kwargs, row) or {}

    def take(self, rows: np.ndarray, lengths: np.ndarray | None = None) -> Conversations:
        """Return these rows, whole or cut to these lengths."""
        lengths = self.lengths[rows] if lengths is None else lengths
        return self.of_messages(rows, ranges(self.offsets[rows], lengths), lengths)

    def of_messages(self, rows: np.ndarray, messages: np.ndarray, lengths: np.ndarray) -> Conversations:
        """Return these rows, refilled as by `with_messages`."""
        return replace(self.with_messages(messages, lengths), **self._taken(_ROW_FIELDS, rows))

    def first(self, counts: np.ndarray) -> Conversations:
        """Return every row cut to its first `count` messages."""
        counts = np.minimum(counts, self.lengths)
        return self.with_messages(ranges(self.offsets[:-1], counts), counts)

    def after(self, counts: np.ndarray) -> Conversations:
        """Return every row without its first `count` messages."""
        lengths = np.maximum(self.lengths - counts, 0)
        return self.with_messages(ranges(self.offsets[1:] - lengths, lengths), lengths)

    def with_messages(self, messages: np.ndarray, lengths: np.ndarray) -> Conversations:
        """Refill the rows with the messages at these flat positions, `lengths[i]` of them for row `i`."""
        return replace(self, offsets=offsets_of(lengths), **self._taken(_MESSAGE_FIELDS, messages))

    def _taken(self, fields: tuple[str, ...], positions: np.ndarray) -> dict[str, Any]:
        return {name: column.take(positions) for name in fields if (column := getattr(self, name)) is not None}


def _parsed(column: pa.LargeStringArray | None, row: int) -> Any:
    text = None if column is None else column[row].as_py()
    return None if text is None else exact_json.loads(text)


@dataclass(frozen=True)
class Texts:
    texts: pa.LargeStringArray


@dataclass(frozen=True)
class TextPairs:
    prompts: pa.LargeStringArray
    completions: pa.LargeStringArray


@dataclass(frozen=True)
class Chats:
    conversations: Conversations
    prompt_lengths: np.ndarray | None = None
    """For prompt-completion data, how many of each row's messages are the prompt."""

    def take(self, rows: np.ndarray) -> Chats:
        return Chats(self.conversations.take(rows), None if self.prompt_lengths is None else self.prompt_lengths[rows])


@dataclass(frozen=True)
class Tokenized:
    """Rows the user tokenized, with padding removed. `labels` and `trained` line up with `ids.values`."""

    ids: Ragged
    labels: np.ndarray | None = None
    """The supplied `labels` column, which overrides every mask."""
    trained: np.ndarray | None = None
    """Where all the supplied masks that apply are set."""


Examples = Texts | TextPairs | Chats | Tokenized


def usual_role(role: str) -> str:
    """An unknown role is only trimmed."""
    return _ROLE_OF_NAME.get(_plain(role), role.strip())


def role_of_speaker(speaker: str) -> str:
    """Return the role for ShareGPT's `from`, where an observation is always a tool's result."""
    return "tool" if _plain(speaker) in TOOL_ROLES else usual_role(speaker)


def is_call_role(role: str) -> bool:
    """Return whether the content of such a message is a tool call."""
    return _plain(role) in _CALL_ROLES


def _plain(role: str) -> str:
    return role.strip().lower().replace("-", "_")
