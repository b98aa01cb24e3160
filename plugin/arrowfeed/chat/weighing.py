"""Where the weights of an answer's parts, and those of the messages between answers, lie in the rendered text."""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from arrowfeed.chat.segments import NO_MESSAGE, Segments
from arrowfeed.core.names import ChatPart
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, groups_of
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.content import is_context
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.think_blocks import parted
from arrowfeed.schema.weights import Stretch

_Weighed = list[tuple[int, int, float]]
"""The start, the stop and the weight of some bytes of a text."""


def with_part_weights(
    texts: pa.LargeStringArray, segments: Segments, conversations: Conversations, notes: Notes
) -> Segments:
    """Cut the segments of trained answers wherever the weights of their parts change."""
    data = Ragged.from_strings(texts)
    has_parts = is_valid(conversations.texts("part_weights"))[segments.messages] & (segments.weights > 0)
    weighed = segments.take(has_parts & (segments.messages != NO_MESSAGE))
    pieces = []
    for message, at in groups_of(weighed.messages).items():
        own, row = weighed.take(at), weighed.rows[at[0]]
        text, stretches = data[row].tobytes(), conversations.stretches(message)
        if (found := _located(text, own, _with_block_apart(stretches))) is None:
            found = _located(text, own, stretches)  # The template may write a think block as it is.
        if found is None:
            cause = "a part of an answer has a weight of its own, but the chat template rewrites that answer's text"
            notes.reject([row], column=None, cause=cause, fix="give the weight to the whole message")
            continue
        edges = [edge for start, stop, _ in found for edge in (start, stop)]
        for number, first, last, usual in zip(at, own.starts, own.stops, own.weights, strict=True):
            for start, stop in pairwise(sorted({first, last, *(edge for edge in edges if first < edge < last)})):
                weight = next((weight for low, high, weight in found if low <= start < high), usual)
                pieces.append((number, start, stop, weight))
    numbers, starts, stops, weights = np.array(pieces, np.float64).reshape(-1, 4).T
    divided = replace(
        weighed.take(numbers.astype(np.int64)),
        starts=starts.astype(np.int64),
        stops=stops.astype(np.int64),
        weights=weights.astype(np.float32),
    )
    return Segments.joined([segments.take(~has_parts | (segments.messages == NO_MESSAGE)), divided])


def _with_block_apart(stretches: list[Stretch]) -> list[Stretch]:
    """Take a think block in the text for reasoning, since a template may write it in its own way, or drop it."""
    texts = [each for each in stretches if each.kind == "text"]
    whole = "".join(each.text for each in texts)
    thought, rest = parted(whole)
    if not thought:
        return stretches
    starts = accumulate((len(each.text) for each in texts), initial=0)
    placed = list(zip(starts, texts, strict=False))

    def between(kind: str, low: int, high: int) -> list[Stretch]:
        cut = (Stretch(kind, each.text[max(low - at, 0) : max(high - at, 0)], each.weight) for at, each in placed)
        return [each for each in cut if each.text]

    text_start = len(whole) - len(rest)
    block_stop = len(whole[:text_start].rstrip())
    thought_start = whole.rindex(thought, 0, whole.rindex("<", 0, block_stop))
    block = between("reasoning", thought_start, thought_start + len(thought))
    return [*(each for each in stretches if each.kind != "text"), *block, *between("text", block_stop, len(whole))]


def _located(text: bytes, own: Segments, stretches: list[Stretch]) -> _Weighed | None:
    """Return where the stretches of one answer lie, or None if one that matters cannot be found."""
    usual, found = own.weights[0], []
    for kind, part in (("reasoning", ChatPart.REASONING), ("call", ChatPart.TOOL_CALL), ("text", ChatPart.ANSWER)):
        given = [each for each in stretches if each.kind == kind]
        if all(np.float32(each.weight) == usual for each in given):
            continue
        region, is_known = own.take(own.parts == part), ChatPart.OTHER not in own.parts
        if kind != "text" and not is_known:
            return None
        if kind == "text":
            if len(region) == 0 or all(each.kind != "call" for each in stretches):  # The text may spell calls.
                region = own.take(own.parts != ChatPart.REASONING)
        elif len({each.weight for each in given}) == 1 or len(region) == 0:
            # The markers around reasoning or calls are theirs. An earlier turn's reasoning may not be written at all.
            found += [(start, stop, given[0].weight) for start, stop in zip(region.starts, region.stops, strict=True)]
            continue
        if len(region) == 0 or (within := _searched(text, region.starts[0], region.stops[-1], given, usual)) is None:
            return None
        found += within
    return found


def _searched(text: bytes, start: int, stop: int, stretches: list[Stretch], usual: float) -> _Weighed | None:
    """Find the stretches in `text[start:stop]`. One that has the usual weight may be missing."""
    whole = "".join(each.text for each in stretches).strip().encode()
    position = max(start, text.find(whole, start, stop))
    found: _Weighed = []
    for _, part, weight in stretches:
        given, bare = part.encode(), part.strip().encode()
        first, is_usual = text.find(bare, position, stop), np.float32(weight) == usual
        if first < 0 and not is_usual:
            return None
        if first < 0:
            continue
        last = first + len(bare)
        # White space belongs to the part as far as the template has kept it.
        if bare:
            leading, _, trailing = given.partition(bare)
        else:  # At the very start, it lies before the place where the search began.
            leading, trailing = (b"", given) if text.startswith(given, first, stop) else (given, b"")
        first -= len(leading) * text.endswith(leading, found[-1][1] if found else start, first)
        position = last + len(trailing) * text.startswith(trailing, last, stop)
        found += [] if is_usual else [(first, position, weight)]
    return found


def with_prompts(answers: Segments, lengths: np.ndarray, conversations: Conversations, notes: Notes) -> Segments:
    """Add all the bytes that are of no answer, in texts of these lengths, with the weight of the messages there."""
    gaps = answers.gaps(lengths)
    if conversations.weights is not None:
        gaps = replace(gaps, weights=_weights_of_gaps(gaps, answers, conversations, notes))
    return Segments.joined([answers, replace(gaps, messages=np.full(len(gaps), NO_MESSAGE))])


def _weights_of_gaps(gaps: Segments, answers: Segments, conversations: Conversations, notes: Notes) -> np.ndarray:
    """A template shows only where its answers lie, so the messages between two answers must have one weight."""
    weights, starts_run = conversations.every_weight, np.zeros(len(conversations.roles) + 1, bool)
    starts_run[conversations.offsets] = True
    starts_run[answers.messages[answers.messages != NO_MESSAGE]] = True
    runs = np.cumsum(starts_run) - 1
    # A system message that has no weight is often not from the data, and goes with the question.
    counts = ~conversations.has_role("assistant") & ~(is_context(conversations) & (weights == 1))
    lowest, highest = np.full(runs[-1] + 1, np.inf, np.float32), np.zeros(runs[-1] + 1, np.float32)
    np.minimum.at(lowest, runs[:-1][counts], weights[counts])
    np.maximum.at(highest, runs[:-1][counts], weights[counts])
    notes.reject(
        conversations.owners[(lowest < highest)[runs[:-1]]],
        column=None,
        cause="the messages between two answers have different weights",
        fix="give them one weight, or set assistant_only_loss=True",
    )
    own = runs[np.where(gaps.messages == NO_MESSAGE, conversations.offsets[gaps.rows], gaps.messages)]
    return np.where(np.isinf(lowest), np.float32(1), lowest)[own]
