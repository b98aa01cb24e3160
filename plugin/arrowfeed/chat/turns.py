"""The rows of split conversations, and the text that each of them trains."""

import json
from dataclasses import dataclass, fields, replace

import numpy as np

from arrowfeed.chat.bound import AFTER_PROMPT
from arrowfeed.chat.compiler.plans import Written
from arrowfeed.chat.history import Cuts
from arrowfeed.chat.kernels import Column, contains
from arrowfeed.chat.reasoning import with_variable
from arrowfeed.core.ragged import offsets_of, ranges
from arrowfeed.schema.examples import Chats, Conversations
from arrowfeed.schema.in_loss import message_sizes, tool_sizes

_TO_SPLIT = "\0split"
"""A variable that no template can spell."""


@dataclass(frozen=True, kw_only=True)
class Turns(Chats):
    """Rows of split conversations. An answer that an earlier row trains is not trained again."""

    previous: np.ndarray
    """The message with which the row before ends, or -1."""
    is_last: np.ndarray
    prompts: Conversations | None = None
    """Of prompt-completion data, the prompt in a first row that is not to train it. The other rows are empty."""


@dataclass(frozen=True, kw_only=True)
class Splits:
    """Where conversations are cut. Each array has a value for each row, as `Cut` describes it.

    This takes memory for the distinct messages only, which `turns` does not.
    """

    conversations: Conversations
    owners: np.ndarray
    starts: np.ndarray
    """The length of the row before."""
    lengths: np.ndarray
    after_prompt: np.ndarray
    heads: np.ndarray
    since: np.ndarray
    is_last: np.ndarray
    obstacles: np.ndarray
    prompt_lengths: np.ndarray
    """How many messages are a prompt that is not trained."""

    @classmethod
    def of(cls, conversations: Conversations, plans: list[Cuts], prompt_lengths: np.ndarray | None) -> "Splits":
        counts = np.array([len(plan.rows) for plan in plans], np.int64)
        owners, cuts = np.repeat(np.arange(len(plans)), counts), [cut for plan in plans for cut in plan.rows]
        lengths, is_first = np.array([cut.length for cut in cuts], np.int64), np.diff(owners, prepend=-1) > 0
        return cls(
            conversations=conversations,
            owners=owners,
            starts=np.roll(lengths, 1) * ~is_first,
            lengths=lengths,
            after_prompt=np.array([cut.after_prompt for cut in cuts], object),
            heads=np.array([plan.head for plan in plans], np.int64)[owners],
            since=np.array([cut.since for cut in cuts], np.int64),
            is_last=np.roll(is_first, -1),
            obstacles=np.array([plan.obstacle for plan in plans], object)[owners],
            prompt_lengths=np.zeros_like(owners) if prompt_lengths is None else prompt_lengths[owners] * is_first,
        )

    def __len__(self) -> int:
        return len(self.owners)

    def take(self, rows: np.ndarray) -> "Splits":
        return replace(self, **{item.name: getattr(self, item.name)[rows] for item in fields(self)[1:]})

    def whole(self) -> "Splits":
        """Return the same rows, not abridged."""
        return replace(self, since=np.zeros_like(self.since))

    def places(self, messages: np.ndarray) -> np.ndarray:
        """Return where in each abridged row the given message after its head stands."""
        return np.where(self.since > 0, messages - self.since + self.heads, messages)

    def sizes(self) -> np.ndarray:
        """Estimate the bytes of each row's text."""
        ends, firsts = offsets_of(message_sizes(self.conversations)), self.conversations.offsets[self.owners]
        head = ends[firsts + self.heads * (self.since > 0)] - ends[firsts]
        return (
            head + ends[firsts + self.lengths] - ends[firsts + self.since] + tool_sizes(self.conversations)[self.owners]
        )

    def turns(self) -> Turns:
        heads, counts = self.heads * (self.since > 0), self.places(self.lengths)
        starts = np.column_stack([np.zeros_like(heads), self.since]).ravel()
        messages = ranges(starts, np.column_stack([heads, counts - heads]).ravel())
        places = np.repeat(self.conversations.offsets[self.owners], counts) + messages
        rows = self.conversations.of_messages(self.owners, places, counts)
        trained = ~rows.has_role("assistant") | (messages >= np.repeat(self.starts, counts))
        rows = rows.with_weights(rows.every_weight * trained)
        for value in filter(None, set(self.after_prompt)):
            rows = with_variable(rows, np.flatnonzero(self.after_prompt == value), AFTER_PROMPT, value)
        prompts = self.conversations.take(self.owners, self.prompt_lengths) if self.prompt_lengths.any() else None
        return Turns(rows, previous=self.places(self.starts - 1), is_last=self.is_last, prompts=prompts)


def with_own_template(conversations: Conversations, rows: np.ndarray) -> Conversations:
    """Have these rows rendered by the model's own template, unless they name one, and mark them as to be split."""
    return with_variable(with_variable(conversations, rows, "chat_template", None), rows, _TO_SPLIT, True)


def rows_with_own_template(conversations: Conversations) -> np.ndarray:
    if conversations.template_kwargs is None:
        return np.empty(0, np.int64)
    return np.flatnonzero(contains(Column.of(conversations.template_kwargs), json.dumps(_TO_SPLIT)))


def bounds_of(written: Written, rows: np.ndarray, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first byte of one answer in each of these rows, and the byte after its last. Without a span, 0."""
    width = int(max(written.answers.max(initial=0), answers.max(initial=0))) + 2
    keys = written.spans.rows * width + written.answers + 1
    order, wanted = np.argsort(keys, kind="stable"), rows * width + answers + 1
    first, stop = (np.searchsorted(keys[order], wanted, side) for side in ("left", "right"))
    found = np.flatnonzero((first < stop) & (answers >= 0))
    starts, stops = np.zeros((2, len(rows)), np.int64)
    starts[found], stops[found] = written.spans.starts[order[first[found]]], written.spans.stops[order[stop[found] - 1]]
    return starts, stops
