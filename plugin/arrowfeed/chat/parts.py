"""Which bytes of a written answer are its reasoning, its text and its calls.

The message says which of these an answer has. Probes show the markers that a template writes after reasoning and after
a text. A part ends at the first such marker that leaves room for it, and before which its last bytes stand.
No mention of a marker can therefore move a bound. Only answers with reasoning or calls are searched.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowfeed.chat import kernels
from arrowfeed.chat.kernels import PYTHON_WHITESPACE, Column
from arrowfeed.chat.markers import TAG
from arrowfeed.chat.probes import CallForm, exchange, label, say
from arrowfeed.chat.segments import Segments
from arrowfeed.chat.template import Message
from arrowfeed.core.names import ChatPart
from arrowfeed.core.ragged import Ragged, common_lengths
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.think_blocks import CLOSING, OPENING, parted

_CALL_OPENING, _CALL_CLOSING = "<tool_call>", "</tool_call>"
"""Many datasets spell their calls in the answer's text, between these."""
_TEXT_FIRST = np.array([ChatPart.REASONING, ChatPart.ANSWER, ChatPart.TOOL_CALL], np.int8)
_CALLS_FIRST = _TEXT_FIRST[[0, 2, 1]]
_COMPARED_BYTES = 32
_PROBED = f'{label(10)} "é"\n\n{label(11)}'
"""A template that escapes texts or joins their lines would change this one."""


@dataclass(frozen=True, kw_only=True)
class PartMarkers:
    """The markers are None if the template writes a part that cannot be found again, and empty if it writes none."""

    after_reasoning: tuple[str, ...] | None
    after_text: tuple[str, ...] | None
    """What follows the text of an answer that also has calls."""
    calls_come_first: bool

    @classmethod
    def of(cls, write: Callable[[list[Message]], str], form: CallForm) -> "PartMarkers":
        question, call, result, answer = exchange(form._replace(content=_PROBED), label(0))
        silent_call = exchange(form, label(0))[1]
        reasoned = [write([question, each | {"reasoning_content": _PROBED}]) for each in (answer, silent_call)]
        called = [write([question, call, *rest]) for rest in ([], [result, answer], [result, answer, say("user", 5)])]
        reasons_last = any(0 <= each.find(label(2)) < each.find(label(10)) for each in reasoned)
        return cls(
            after_reasoning=None if reasons_last else _markers_in(reasoned),
            after_text=_markers_in([each.partition(label(2))[0] for each in called]),  # The next answer may adjoin.
            calls_come_first=any(0 <= each.find(label(4)) < each.find(label(10)) for each in called),
        )


def _markers_in(texts: list[str]) -> tuple[str, ...] | None:
    """Return what follows the probed text wherever it is written, or None if it is changed or runs into the next."""
    found = [re.search(rf"{re.escape(_PROBED)}\s*({TAG}|[^\s\d]+|\Z)", text) for text in texts if label(10) in text]
    return tuple(dict.fromkeys(marker[1] for marker in found if marker)) if all(found) else None


class Division(NamedTuple):
    """Each answer as three stretches, of which any may be empty."""

    bounds: np.ndarray
    """For each answer, the two places in the buffer at which one stretch gives way to the next."""
    parts: np.ndarray
    """For each answer, the `ChatPart` of the three."""


def has_several_parts(conversations: Conversations) -> np.ndarray:
    """Return which messages may hold more than a plain text."""
    contents = Column.of(conversations.contents)
    found = kernels.contains(contents, CLOSING) | kernels.contains(contents, _CALL_CLOSING)
    if conversations.reasoning is not None:
        found |= kernels.has_text(Column.of(conversations.reasoning))
    if conversations.extras is not None:
        found |= _has_calls(Column.of(conversations.extras)) | ~is_valid(conversations.contents)
    return found


def division_of(written: Column, conversations: Conversations, messages: np.ndarray, markers: PartMarkers) -> Division:
    """Divide answers. `written` has what the template wrote for each of these messages.

    Where the markers are known, a part that is not found is one that the template has dropped.
    """
    contents, reasoning, extras = (
        _taken(conversations.texts(name), messages) for name in ("contents", "reasoning", "extras")
    )
    (block, text), thought, has_calls = _without_block(contents), _stripped(reasoning), _has_calls(extras)
    room = replace(written, stops=np.maximum(written.stops - text.sizes * ~has_calls, written.starts))
    closings = markers.after_reasoning or ()
    reasoning_stops = np.maximum(
        _ending(room, block, [CLOSING, *closings]).stops, _ending(room, thought, closings).stops
    )

    spells_calls = ~has_calls & kernels.ends_with(text, _CALL_CLOSING) & kernels.contains(text, _CALL_OPENING)
    before_calls = np.where(spells_calls, kernels.before(text, _CALL_OPENING).stops, text.stops)
    text = _stripped(replace(text, stops=np.where(has_calls | spells_calls, before_calls, text.starts)))
    after_text = [*(markers.after_text or ()), _CALL_OPENING]
    if markers.calls_come_first:  # The marker after such a text may belong to the next turn.
        after_text.append("")
    ending = _ending(replace(written, starts=reasoning_stops), text, after_text)
    has_both = ending.stops > reasoning_stops
    calls_lead = (has_calls & markers.calls_come_first) | ((has_calls | spells_calls) & ~has_both)
    middles = np.where(calls_lead, ending.text_stops - text.sizes, ending.marker_starts)
    parts = np.where(calls_lead[:, None], _CALLS_FIRST, _TEXT_FIRST)

    # A content that is given to the template in parts stands among the extras, where it is not searched.
    in_parts = is_valid(conversations.texts("parts"))[messages] & ~kernels.has_text(contents)
    is_unknown = in_parts & (has_calls | kernels.contains(extras, CLOSING))
    if markers.after_text is None:
        is_unknown |= kernels.has_text(text) & ~has_both
    if markers.after_reasoning is None:
        is_unknown |= kernels.has_text(thought) | (kernels.has_text(block) & (reasoning_stops == written.starts))
    parts[is_unknown, 1:] = ChatPart.OTHER
    return Division(np.column_stack([reasoning_stops, np.where(has_both, middles, written.stops)]), parts)


def without_replies(
    texts: pa.LargeStringArray, segments: Segments, rows: np.ndarray, opening: str, closing: str
) -> Segments:
    """Cut from the segments of these rows all that follows the first `opening`, up to the last `closing`."""
    column = Column.of(texts)
    origins, size = column.starts[segments.rows], len(closing.encode())
    starts = kernels.after(Column(column.buffer, origins + segments.starts, origins + segments.stops), opening).starts
    closings = np.append(0, column.buffer.find_all(closing.encode()) + size)
    stops = closings[np.searchsorted(closings, origins + segments.stops, "right") - 1]
    is_cut = np.isin(segments.rows, rows) & (starts < stops)
    before = replace(segments, stops=np.where(is_cut, starts - origins, segments.stops))
    return Segments.joined([before, replace(segments, starts=stops - origins).take(is_cut)])


class _Ending(NamedTuple):
    """Places in the buffer. For a text that was not found, all are where the search began."""

    text_stops: np.ndarray
    marker_starts: np.ndarray
    stops: np.ndarray


def _ending(written: Column, texts: Column, markers: Sequence[str]) -> _Ending:
    """Find where each text ends, before one of the markers. An empty marker stands for the end of what is written."""
    ending, is_sought = _Ending(*np.tile(written.starts, (3, 1))), kernels.has_text(texts)
    for marker in markers:
        at, size = np.flatnonzero(is_sought), len(marker.encode())
        places = written.starts[at] + texts.sizes[at]
        while len(at):  # Each round tries the marker's next occurrence.
            stops = written.stops[at]
            found = kernels.before(Column(written.buffer, places, stops), marker).stops if marker else stops
            fits = np.maximum(found, places) + size <= stops
            at, places = at[fits], found[fits]
            before = kernels.rstrip(Column(written.buffer, written.starts[at], places), PYTHON_WHITESPACE)
            sizes = np.minimum(texts.sizes[at], _COMPARED_BYTES) * (before.sizes >= texts.sizes[at])
            tails = _bytes_before(written, before.stops, sizes), _bytes_before(texts, texts.stops[at], sizes)
            is_found = (sizes > 0) & (common_lengths(*tails) == sizes)
            for column, values in zip(ending, (before.stops, places, places + size), strict=True):
                column[at[is_found]] = values[is_found]
            is_sought[at[is_found]] = False
            at, places = at[~is_found], places[~is_found] + 1
    return ending


def _bytes_before(column: Column, stops: np.ndarray, sizes: np.ndarray) -> Ragged:
    data = column.buffer.data
    return Ragged(data, np.array([0, len(data)])).gather(stops - sizes, stops)


def _without_block(contents: Column) -> tuple[Column, Column]:
    """Return the reasoning of the think block that each content starts with, and the rest, as `parted` does."""
    contents, closings = _stripped(contents), kernels.count(contents, CLOSING)
    text_starts = np.where(closings > 0, kernels.after(contents, CLOSING).starts, contents.starts)
    unusual = np.flatnonzero((closings > 0) & ~((closings == 1) & kernels.starts_with(contents, OPENING)))
    rests = [len(parted(text)[1].encode()) for text in contents.to_arrow(unusual).to_pylist()]
    text_starts[unusual] = contents.stops[unusual] - np.array(rests, np.int64)
    block = _stripped(Column(contents.buffer, contents.starts, text_starts))
    block = Column(block.buffer, block.starts, block.stops - len(CLOSING) * kernels.has_text(block))
    text = Column(contents.buffer, text_starts, contents.stops)
    return _stripped(kernels.remove_prefix(block, OPENING)), _stripped(text)


def _has_calls(extras: Column) -> np.ndarray:
    return kernels.contains(extras, '"tool_calls":') | kernels.contains(extras, '"function_calls":')


def _taken(texts: pa.LargeStringArray, at: np.ndarray) -> Column:
    column = Column.of(texts)
    return Column(column.buffer, column.starts[at], column.stops[at])


def _stripped(column: Column) -> Column:
    return kernels.rstrip(kernels.lstrip(column, PYTHON_WHITESPACE), PYTHON_WHITESPACE)
