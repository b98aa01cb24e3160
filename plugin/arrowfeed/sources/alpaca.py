"""Alpaca columns: `instruction` and `output`, with `input`, `system` and `history` where present."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.base.ragged import offsets_of
from arrowfeed.sources.cells import TEXT, BadValue, Reading, checked_text, read_lists, read_texts
from arrowfeed.sources.conversations import Conversations
from arrowfeed.sources.messages import as_messages, join, with_system
from arrowfeed.sources.tables import values_of

_BLANK_LINE = pa.scalar("\n\n", TEXT)


def read_alpaca_prompts(reading: Reading, names: Mapping[str, str]) -> Conversations:
    requests = read_texts(reading, names["instruction"])
    if "input" in names:
        inputs = read_texts(reading, names["input"], required=False)
        both = pc.and_(pc.not_equal(requests, ""), pc.not_equal(inputs, ""))
        requests = pc.binary_join_element_wise(requests, inputs, pc.if_else(both, _BLANK_LINE, pa.scalar("", TEXT)))
    prompts = as_messages("user", requests)
    if "history" in names:
        prompts = join([_read_history(reading, names["history"]), prompts])
    return with_system(reading, prompts, names["system"]) if "system" in names else prompts


def as_plain_text(prompts: Conversations) -> pa.LargeStringArray:
    """For a tokenizer without a chat template: the messages with blank lines between them."""
    return pc.binary_join(pa.LargeListArray.from_arrays(prompts.offsets, prompts.contents), _BLANK_LINE)


def _read_history(reading: Reading, name: str) -> Conversations:
    histories = values_of(read_lists(reading, name, "[request, answer] pairs"))
    rows = [texts or [] for texts in reading.each(name, histories, range(reading.rows), _history_texts)]
    contents = pa.array(chain.from_iterable(rows), TEXT)
    roles = pa.array(["user", "assistant"], TEXT).take(np.arange(len(contents)) % 2)
    return Conversations(offsets=offsets_of(np.array(list(map(len, rows)), np.int64)), roles=roles, contents=contents)


def _history_texts(pairs: list[Any] | None) -> list[str]:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs or []):
        raise BadValue("the history is not a list of pairs", "write each earlier exchange as [request, answer]")
    return [checked_text(text, "a text of the history") for pair in pairs or [] for text in pair]
