"""Hashes that say which rows are equal, from the loosest to the strictest.

gist       the core of what a row says, without its verdict. Rows with one gist fall on one side of the held-out split
content    the core of what it says, part by part
manner     how it is trained. Two rows with one content are duplicates only if they also have one manner

A value that is null or empty hashes to 0, so a hash does not depend on which optional columns its batch has.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.core.tables import is_string, plain, values_of
from arrowfeed.rows.words import ODD, mixed
from arrowfeed.schema.content import PARTS, VERDICT, is_context, switches_of
from arrowfeed.schema.examples import Chats, Conversations, TextPairs, Tokenized
from arrowfeed.schema.preferences import Labelled, Preferred
from arrowfeed.schema.values import TEXT


@dataclass(frozen=True, kw_only=True)
class TrainedTurns:
    """Which answers of a conversation the settings of its source train."""

    completion_only: bool = True
    last_only: bool = False


def gists_of(content: pa.LargeStringArray) -> np.ndarray:
    parts = Ragged.from_strings(content)
    return _hashes(parts.values, parts.offsets[:-1:PARTS], parts.offsets[VERDICT::PARTS])


def part_hashes(parts: Ragged) -> np.ndarray:
    """Hash each row's values, and where its parts end."""
    values = _hashes(parts.values, parts.offsets[:-1:PARTS], parts.offsets[PARTS::PARTS])
    return values + parts.lengths.astype(np.uint64).reshape(-1, PARTS) @ ODD[:PARTS]


def manners_of(examples: Any, turns: TrainedTurns, *, exactly: bool) -> np.ndarray:
    """With `exactly`, every key of every message counts too, since a template may write any of them."""
    match examples:
        case Preferred(chosen, rejected):
            return combined(manners_of(side, turns, exactly=exactly) for side in (chosen, rejected))
        case Labelled(answers, _):
            return manners_of(answers, turns, exactly=exactly)
        case Chats(conversations, prompt_lengths):
            return _of_chats(conversations, prompt_lengths, turns, exactly)
        case Tokenized(ids, labels, trained):
            if labels is None:
                labels = ids.values if trained is None else np.where(trained, ids.values, -1)
            hashes = _hashes(np.maximum(labels.astype(np.int64), -1), ids.offsets[:-1], ids.offsets[1:])
            return hashes * np.uint64(exactly)
        case TextPairs(prompts, _):
            return np.zeros(len(prompts), np.uint64)
    return np.zeros(len(examples.texts), np.uint64)


def _of_chats(
    conversations: Conversations, prompt_lengths: np.ndarray | None, turns: TrainedTurns, exactly: bool
) -> np.ndarray:
    everything = np.ones(len(conversations.roles), bool)
    # A system message is not counted, so that two rows can be nearly alike though only one has it.
    numbers = _numbers_among(conversations, everything if exactly else ~is_context(conversations))
    of_messages = [_is_left_out(conversations, prompt_lengths, turns).astype(np.uint64)]
    fields = ["part_flags", *(("roles", "contents", "reasoning", "extras", "parts") if exactly else ())]
    of_messages += [_text_hashes(getattr(conversations, name), len(numbers)) for name in fields]
    messages = mixed(combined(of_messages) * (2 * numbers.astype(np.uint64) + 1))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(messages, dtype=np.uint64)])
    of_rows = [conversations.template_kwargs, conversations.tools] if exactly else [switches_of(conversations)]
    is_chat = np.ones(len(conversations), np.uint64)  # The same words as plain text are trained without a template.
    return combined([is_chat, np.diff(sums[conversations.offsets]), *(_text_hashes(x, len(is_chat)) for x in of_rows)])


def _is_left_out(conversations: Conversations, prompt_lengths: np.ndarray | None, turns: TrainedTurns) -> np.ndarray:
    """For each message, whether it is an answer that is not trained, or any message of weight 0."""
    is_answer, owners = conversations.has_role("assistant"), conversations.owners
    left_out = np.zeros(len(owners), bool) if conversations.trained is None else ~conversations.trained
    if prompt_lengths is not None and turns.completion_only:
        left_out |= is_answer & (np.arange(len(owners)) - conversations.offsets[owners] < prompt_lengths[owners])
    if turns.last_only:
        answers = conversations.count_per_row(is_answer)
        left_out |= is_answer & (_numbers_among(conversations, is_answer) + 1 < answers[owners])
    return left_out


def _numbers_among(conversations: Conversations, flags: np.ndarray) -> np.ndarray:
    """For each message, how many flagged ones come before it in its row."""
    before = offsets_of(flags)
    return before[:-1] - before[conversations.offsets[conversations.owners]]


def column_hashes(table: pa.Table, names: Iterable[str]) -> np.ndarray:
    """Hash each row's values in these columns, with the columns' names. A null counts as a missing column."""
    hashes = np.zeros(len(table), np.uint64)
    for name in set(names).intersection(table.column_names):
        column = plain(table[name])
        if not (is_string(column.type) or pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            column = pa.array(map(_text_of, values_of(column)), TEXT)
        hashes += value_hashes(name, column.cast(TEXT))
    return hashes


def batch_hashes(batch: dict[str, list[Any]], names: Iterable[str]) -> np.ndarray:
    """The same for Python values, which may be images."""
    hashes = np.zeros(len(next(iter(batch.values()))), np.uint64)
    for name in batch.keys() & set(names):
        hashes += value_hashes(name, pa.array(map(_text_of, batch[name]), TEXT))
    return hashes


def value_hashes(name: str, texts: pa.LargeStringArray) -> np.ndarray:
    return mixed(_text_hashes(texts, len(texts)) * np.uint64(xxh3_64_intdigest(name.encode()) | 1))


def combined(hashes: Iterable[np.ndarray]) -> np.ndarray:
    """One hash for several, whose order counts."""
    first, *others = hashes
    for other in others:
        first = mixed(first) * ODD[3] + other
    return first


def first_equal(hashes: np.ndarray) -> np.ndarray:
    """For each hash, the place of the first that equals it."""
    _, firsts, which = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[which]


def _text_of(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value and value.encode(errors="backslashreplace").decode()
    return json.dumps(value, sort_keys=True, default=_text_of_object)


def _text_of_object(value: Any) -> str:
    data = value.tobytes() if hasattr(value, "tobytes") else value
    return xxh3_64_hexdigest(data) if isinstance(data, bytes) else str(value)


def _text_hashes(texts: pa.LargeStringArray | None, count: int) -> np.ndarray:
    if texts is None:
        return np.zeros(count, np.uint64)
    data = Ragged.from_strings(texts.fill_null(""))
    return _hashes(data.values, data.offsets[:-1], data.offsets[1:])


def _hashes(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Hash each stretch `values[start:stop]`."""
    hashes, filled = np.zeros(len(starts), np.uint64), np.flatnonzero(stops > starts)
    stretches = map(values.data.__getitem__, map(slice, starts[filled].tolist(), stops[filled].tolist()))
    hashes[filled] = np.fromiter(map(xxh3_64_intdigest, stretches), np.uint64, len(filled))
    return hashes
