"""Which of a batch's messages the loss covers."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.ragged import offsets_of
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import Conversations

_TURN_BYTES = 16  # A turn's markers take about as many tokens as so much text.


def answers_in_loss(conversations: Conversations) -> np.ndarray:
    """Return which messages are answers that are trained."""
    scored = np.zeros(len(conversations.roles), bool) if conversations.scored is None else conversations.scored
    return scored if conversations.trained is None else scored & conversations.trained


def left_out_in_part(conversations: Conversations) -> np.ndarray:
    """Return which messages are answers that are kept out of the loss, wholly or in part."""
    left_out = _with_a_part(conversations, lambda weight: weight == 0)
    return left_out if conversations.trained is None else left_out | ~conversations.trained


def has_other_weight(conversations: Conversations) -> np.ndarray:
    """Return which messages have a weight other than 0 and 1, wholly or in part."""
    weights = conversations.every_weight
    return (weights > 0) & ((weights != 1) | _with_a_part(conversations, lambda weight: weight not in (0, 1)))


def has_any_weight(conversations: Conversations) -> np.ndarray:
    """Return which messages have a weight other than 1, wholly or in part."""
    return (conversations.every_weight != 1) | is_valid(conversations.texts("part_weights"))


def _with_a_part(conversations: Conversations, is_wanted: Callable[[float], bool]) -> np.ndarray:
    found = np.zeros(len(conversations.roles), bool)
    if conversations.part_weights is not None:
        places = np.flatnonzero(is_valid(conversations.part_weights)).tolist()
        found[places] = [any(is_wanted(each.weight) for each in conversations.stretches(at)) for at in places]
    return found


def share_before_answer(conversations: Conversations) -> np.ndarray:
    """Estimate from the bytes of each row's messages what share of its text precedes the first answer."""
    ends = offsets_of(message_sizes(conversations))
    answers = np.append(np.flatnonzero(conversations.has_role("assistant")), len(conversations.roles))
    starts, stops = conversations.offsets[:-1], conversations.offsets[1:]
    firsts = np.minimum(answers[np.searchsorted(answers, starts)], stops)
    tools = tool_sizes(conversations)
    return (ends[firsts] - ends[starts] + tools) / np.maximum(ends[stops] - ends[starts] + tools, 1)


def message_sizes(conversations: Conversations) -> np.ndarray:
    """Estimate the bytes that a template writes for each message."""
    columns = (conversations.contents, conversations.reasoning, conversations.extras)
    return sum((_sizes(each) for each in columns if each is not None), np.full(len(conversations.roles), _TURN_BYTES))


def tool_sizes(conversations: Conversations) -> np.ndarray:
    return np.zeros(len(conversations), np.int64) if conversations.tools is None else _sizes(conversations.tools)


def _sizes(texts: pa.Array) -> np.ndarray:
    return pc.binary_length(texts).fill_null(0).to_numpy()
