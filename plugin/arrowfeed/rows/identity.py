"""Hashes that say which rows are equal, from the loosest to the strictest.

openings   what a row says up to each of its answers. They decide its side of the held-out split
task       what a GRPO row's other columns add to its prompt. It counts towards the openings
content    the core of what a row says, part by part
manner     how it is trained. Two rows are near duplicates only if they have one manner
tokens     its stored ids and labels, which exact duplicates share

A value that is null or empty hashes to 0, so a hash does not depend on which optional columns its batch has.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from arrowfeed.core.ragged import Ragged, offsets_of, ranges
from arrowfeed.core.tables import is_string, plain, values_of
from arrowfeed.rows.lists import labels_from
from arrowfeed.rows.trace import SPAN_COLUMNS
from arrowfeed.rows.words import ODD, mixed
from arrowfeed.schema.content import PARTS, canonical_json, is_bookkeeping, is_context, is_empty, switches_of, turns_of
from arrowfeed.schema.examples import Chats, Conversations
from arrowfeed.schema.preferences import Labelled, Preferred
from arrowfeed.schema.values import TEXT

_ANSWERS = ("answer", "ground_truth", "solution")
_SEED = re.compile(r"(.*_)?seeds?|env(ironment)?(_.*)?", re.IGNORECASE)
_ORIGIN = re.compile(r"(data_?)?source|origin|dataset|subset|split|url|license", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class TrainedTurns:
    """Which answers of a conversation the settings of its source train."""

    completion_only: bool = True
    last_only: bool = False


def openings_of(examples: Any) -> Ragged:
    """Hash each row up to the end of each of its turns. The last hash is that of the whole row."""
    turns, tools = turns_of(examples)
    rows = Ragged(_text_hashes(turns.values, len(turns.values)), turns.offsets.to_numpy())
    numbers = ranges(np.zeros(len(rows), np.int64), rows.lengths).astype(np.uint64)
    sums = _sums(np.where(numbers == 0, rows.values, mixed(rows.values + numbers)))
    of_rows = mixed(_text_hashes(tools, len(rows))) - sums[rows.offsets[:-1]]
    return with_added(rows.with_values(sums[1:]), of_rows)


def with_added(openings: Ragged, hashes: np.ndarray) -> Ragged:
    """Make one further hash of each row count towards all its openings."""
    return openings.with_values(openings.values + np.repeat(hashes, openings.lengths))


def task_hashes(columns: Mapping[str, Any], rows: int) -> np.ndarray:
    """Hash what the columns beside a GRPO prompt say about its task, since many tasks may have one prompt.

    That is a row's answer and its environment's seed. In a row without an answer any column may hold the task, except
    one that numbers the row or says where it is from.
    """
    answers, seeds, others = np.zeros((3, rows), np.uint64)
    for name in reversed(_ANSWERS):
        if name in columns:
            hashes = value_hashes("answer", columns[name])
            answers = np.where(hashes != 0, hashes, answers)
    for name, values in columns.items():
        if _SEED.fullmatch(name):
            seeds += value_hashes(name, values)
        elif not (answers.all() or is_bookkeeping(name) or _ORIGIN.fullmatch(name)):
            others += value_hashes(name, values)
    return seeds + np.where(answers != 0, answers, others)


def token_hashes(columns: Mapping[str, Ragged | np.ndarray]) -> np.ndarray:
    """Hash each example of these stored columns. Labels give one hash, whether they are ids, a mask or implied."""
    columns = dict(columns)
    ids, mask = columns.get("input_ids"), columns.pop("trained", None)
    if isinstance(ids, Ragged) and isinstance(mask, Ragged):
        columns.setdefault("labels", ids.with_values(labels_from(ids.values.astype(np.int32), mask.values != 0)))
    elif ids is not None:
        columns.setdefault("labels", ids)
    # The same tokens may have parts in one source and none in another.
    lengths, _, weights = (columns.pop(name, None) for name in SPAN_COLUMNS)
    hashes = []
    if isinstance(lengths, Ragged) and isinstance(weights, Ragged):
        hashes.append(_weights_of_tokens(lengths, weights))
    for name, column in columns.items():
        if isinstance(column, Ragged):  # Shards store their ids in different widths.
            column = _hashes(column.values.astype(np.int32), column.offsets[:-1], column.offsets[1:])
        hashes.append(_named(name, column.astype(np.uint64)))
    return mixed(np.add.reduce(hashes))


def part_hashes(parts: Ragged) -> np.ndarray:
    """Hash each row's values, and where its parts end."""
    values = _hashes(parts.values, parts.offsets[:-1:PARTS], parts.offsets[PARTS::PARTS])
    return values + parts.lengths.astype(np.uint64).reshape(-1, PARTS) @ ODD[:PARTS]


def manners_of(examples: Any, turns: TrainedTurns) -> np.ndarray | None:
    """Return None for rows that are no conversations, since all those have one manner."""
    match examples:
        case Preferred(Chats() as chosen, Chats() as rejected):
            return combined(_of_chats(side, turns) for side in (chosen, rejected))
        case Labelled(Chats() as chats, _) | (Chats() as chats):
            return _of_chats(chats, turns)
    return None


def _of_chats(chats: Chats, turns: TrainedTurns) -> np.ndarray:
    conversations = chats.conversations
    # A system message is not counted, so that two rows can be nearly alike though only one has it.
    numbers = _numbers_among(conversations, ~is_context(conversations))
    is_left_out = _is_left_out(conversations, chats.prompt_lengths, turns).astype(np.uint64)
    weights = conversations.every_weight
    of_weights = weight_hashes(np.where((weights == 0) | (is_left_out > 0), np.float32(1), weights))
    of_messages = combined([is_left_out, _text_hashes(conversations.part_weights, len(numbers)) + of_weights])
    sums = _sums(mixed(of_messages * (2 * numbers.astype(np.uint64) + 1)))
    is_chat = np.ones(len(conversations), np.uint64)  # The same words as plain text are trained without a template.
    switches = _text_hashes(switches_of(conversations), len(conversations))
    return combined([is_chat, np.diff(sums[conversations.offsets]), switches])


def weight_hashes(weights: np.ndarray) -> np.ndarray:
    """The weight 1 hashes to 0."""
    return mixed(weights.view(np.uint32).astype(np.uint64)) * (weights != 1)


def _weights_of_tokens(lengths: Ragged, weights: Ragged) -> np.ndarray:
    """Hash where each example's tokens have which weight, however its spans are divided."""
    edges = offsets_of(lengths.values)
    origins = np.repeat(edges[lengths.offsets[:-1]], lengths.lengths)
    starts, stops = (mixed((each - origins).astype(np.uint64)) for each in (edges[:-1], edges[1:]))
    return np.diff(_sums(weight_hashes(weights.values) * (stops - starts))[lengths.offsets])


def _sums(hashes: np.ndarray) -> np.ndarray:
    """Return the sum before each place, and that of all."""
    return np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes, dtype=np.uint64)])


def _is_left_out(conversations: Conversations, prompt_lengths: np.ndarray | None, turns: TrainedTurns) -> np.ndarray:
    """For each message, whether it is an answer that is not trained."""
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


def column_hashes(columns: Mapping[str, Any], rows: int) -> np.ndarray:
    """Hash each row's values in these columns, with the columns' names. A null counts as a missing column."""
    return sum((value_hashes(name, values) for name, values in columns.items()), np.zeros(rows, np.uint64))


def value_hashes(name: str, values: pa.ChunkedArray | list[Any]) -> np.ndarray:
    """A column gives the same hashes in Arrow as in Python, where it may also hold images."""
    if isinstance(values, list):
        texts = pa.array(map(_text_of, values), TEXT)
    elif is_string((column := plain(values)).type) or pa.types.is_integer(column.type):
        texts = column.cast(TEXT)
    else:
        return value_hashes(name, values_of(column))
    return _named(name, _text_hashes(texts, len(texts)))


def _named(name: str, hashes: np.ndarray) -> np.ndarray:
    return mixed(hashes * np.uint64(xxh3_64_intdigest(name.encode()) | 1))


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
    if is_empty(value):
        return None
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return canonical_json(value, _text_of_object)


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
