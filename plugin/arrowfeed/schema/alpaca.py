"""Alpaca's columns, which other shapes borrow: `instruction` with its `input`, and `history`."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.names import is_message
from arrowfeed.core.ragged import offsets_of
from arrowfeed.core.tables import is_list, items_of, plain, values_of, without_nulls
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.messages import as_messages, join_conversations, read_message_lists
from arrowfeed.schema.values import TEXT, BadValue, Reading, checked_text, read_lists, read_texts

_BLANK_LINE = pa.scalar("\n\n", TEXT)


def read_requests(reading: Reading, names: Mapping[str, str]) -> Conversations:
    requests = read_texts(reading, names["instruction"])
    if "input" in names:
        inputs = read_texts(reading, names["input"], required=False)
        both = pc.and_(pc.not_equal(requests, ""), pc.not_equal(inputs, ""))
        requests = pc.binary_join_element_wise(requests, inputs, pc.if_else(both, _BLANK_LINE, pa.scalar("", TEXT)))
    return as_messages("user", requests)


def as_plain_text(prompts: Conversations) -> pa.LargeStringArray:
    """Return the messages with blank lines between them, for a tokenizer without a chat template."""
    return pc.binary_join(pa.LargeListArray.from_arrays(prompts.offsets, prompts.contents.fill_null("")), _BLANK_LINE)


def with_history(reading: Reading, conversations: Conversations, name: str) -> tuple[Conversations, np.ndarray]:
    """Put the earlier turns after any system message. Also return which rows have some."""
    history = _read_history(reading, name)
    opened = conversations.starts_with_system()
    return join_conversations([conversations.first(opened), history, conversations.after(opened)]), history.lengths > 0


def _read_history(reading: Reading, name: str) -> Conversations:
    lists = read_lists(reading, name, "[request, answer] pairs")
    items = plain(items_of(lists))
    if not is_list(items.type) and any(map(is_message, values_of(without_nulls(items)[:1]))):
        return read_message_lists(reading, name, lists)
    rows = [texts or [] for texts in reading.each(name, values_of(lists), range(reading.rows), _history_texts)]
    contents = pa.array(chain.from_iterable(rows), TEXT)
    roles = pa.array(["user", "assistant"], TEXT).take(np.arange(len(contents)) % 2)
    return Conversations(offsets=offsets_of(np.array(list(map(len, rows)), np.int64)), roles=roles, contents=contents)


def _history_texts(pairs: list[Any] | None) -> list[str]:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs or []):
        raise BadValue("the history is not a list of pairs", "write each earlier exchange as [request, answer]")
    return [checked_text(text, "a text of the history") for pair in pairs or [] for text in pair]
