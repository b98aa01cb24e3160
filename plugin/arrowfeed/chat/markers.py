"""A template's own markers, and what becomes of them where the data's text spells one.

A marker that the template is about to write in the same place is written once. Anywhere else it stays text: it is
broken, so that it cannot become the token that ends a turn or opens another.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.chat import kernels
from arrowfeed.chat.kernels import Column
from arrowfeed.chat.probes import label
from arrowfeed.core.breaks import broken
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import with_values_at
from arrowfeed.schema.examples import TOOL_ROLES, Conversations

WRITTEN_ONCE = "marker that the template also writes removed"
KEPT_AS_TEXT = "marker inside a message kept as text"

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
# An answer may spell its calls with these on purpose.
_OF_CALLS = re.compile(r"tool|^</?\w+>$|^\[/?\w+\]$|^\W+$", re.IGNORECASE)
_OF_REASONING = re.compile("think|thought|reason", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Markers:
    tokens: tuple[str, ...] = ()
    """The added tokens that open and close turns."""
    searched: tuple[str, ...] = ()
    """What the template itself looks for in an answer, with one of those tokens in it. That stays as it is."""
    endings: tuple[str, ...] = ()
    """What closes an answer."""
    cue: str = ""
    """What opens an answer."""
    user_opening: str = ""
    around_result: tuple[str, str] | None = None

    @classmethod
    def of(
        cls,
        *,
        chat: str,
        system: str,
        exchange: str,
        cue: str,
        added: Collection[str],
        ends: Sequence[Any],
        searched: Sequence[str],
    ) -> "Markers":
        """Find them in the texts of the probes that `Habits.markers` renders. `ends` has the BOS and the EOS."""
        # A default system prompt may speak of other tokens, so only those beside the system message count.
        before, _, after = system.partition(label(0))
        turns = _tags(before)[-1:] + _tags(after)[:1] + _tags(chat.partition(label(1))[2]) + _tags(cue)
        to_result = _tags(exchange.partition(label(4))[2].partition(label(2))[0])

        def tokens(tags: Sequence[Any]) -> tuple[str, ...]:
            return tuple(tag for tag in dict.fromkeys(tags) if tag in added and not _OF_REASONING.search(tag))

        closing = re.match(rf"\s*({TAG})", chat.rpartition(label(4))[2])
        result = re.search(rf"(<(\w+)>)\s*{label(0)}\s*(</\2>)", exchange)
        return cls(
            tokens=tokens([*turns, *ends, *(tag for tag in to_result if not _OF_CALLS.search(tag))]),
            searched=tuple(marker for marker in searched if any(token in marker for token in tokens(turns))),
            endings=tuple(dict.fromkeys(filter(None, (closing and closing[1], ends[1])))),
            cue=_opening(cue, "assistant|model"),
            user_opening=_opening(chat.partition(label(2))[2].partition(label(3))[0], "user"),
            around_result=(result[1], result[3]) if result else None,
        )


def _tags(text: str) -> list[str]:
    return re.findall(TAG, text)


def _opening(text: str, role: str) -> str:
    """The marker that names the role, such as `<|user|>`, or the one before its name."""
    found = re.search(rf"(?:{TAG})(?:{role})(?:<\|end_header_id\|>)?|<[|｜](?:{role})[|｜]>", text, re.IGNORECASE)
    return found[0] if found else ""


def without_doubled(conversations: Conversations, chosen: np.ndarray, markers: Markers, notes: Notes) -> Conversations:
    """Remove from the chosen messages what the template writes around them anyway."""
    column, owners = Column.of(conversations.contents), conversations.owners
    is_answer = chosen & conversations.has_role("assistant")
    suspect = is_answer & _holding(column, [*markers.endings, markers.cue])
    if markers.around_result:
        is_result = np.logical_or.reduce([conversations.has_role(role) for role in TOOL_ROLES])
        suspect |= chosen & is_result & _holding(column, markers.around_result[:1])
    if markers.user_opening and markers.cue:
        asked = np.flatnonzero(chosen & ~is_answer & _holding(column, [markers.user_opening]))
        texts = conversations.contents.take(asked).to_pylist()
        notes.reject(
            owners[asked[np.array([_is_rendered(text, markers) for text in texts], bool)]],
            column=None,
            cause="a message already has the chat template's markers around it, so they would be written twice",
            fix="give each message its text alone, or train the whole row as `text`",
        )
    places, written = np.flatnonzero(suspect), {}
    for place, text in zip(places.tolist(), conversations.contents.take(places).to_pylist(), strict=True):
        bare = _bare_answer(text, markers) if is_answer[place] else _bare_result(text, markers)
        if bare != text:
            written[place] = bare
    notes.mark("repaired", WRITTEN_ONCE, owners[list(written)])
    return replace(conversations, contents=with_values_at(conversations.contents, written))


def _is_rendered(text: str, markers: Markers) -> bool:
    first = re.match(rf"\s*({TAG})", text)
    opens = first is not None and first[1] not in markers.endings
    return opens and re.search(rf"{re.escape(markers.cue)}\s*(</?think>\s*)*$", text) is not None


def _bare_answer(text: str, markers: Markers) -> str:
    if markers.cue and text.lstrip().startswith(markers.cue):
        text = text.lstrip().removeprefix(markers.cue).lstrip("\n")
    # An ending such as `</s>` may close an element of HTML.
    endings = [each for each in markers.endings if not (each.startswith("</") and each.replace("/", "") in text)]
    if not endings:
        return text
    # After a space, the marker is a word of the sentence, unless that has ended.
    return re.sub(rf"(?:(?<! )|(?<=[.?!]) )(?:(?:{'|'.join(map(re.escape, endings))})\s*)+\Z", "", text)


def _bare_result(text: str, markers: Markers) -> str:
    assert markers.around_result is not None
    opening, closing = markers.around_result
    if not (text.strip().startswith(opening) and text.strip().endswith(closing)):
        return text
    return text.strip().removeprefix(opening).removesuffix(closing).strip("\n")


def with_markers_as_text(
    conversations: Conversations, rows: np.ndarray, markers: Markers, notes: Notes
) -> Conversations:
    """Break the turn markers in all that the rows of the mask give to the template."""
    owners, is_answer = conversations.owners, conversations.has_role("assistant")
    is_judged = is_answer & _holding(Column.of(conversations.contents), markers.searched)
    changed: dict[str, Any] = {}
    for name in ("contents", "reasoning", "extras", "part_weights"):
        changed[name], places = _broken_in(getattr(conversations, name), rows[owners] & ~is_judged, markers.tokens)
        notes.mark("repaired", KEPT_AS_TEXT, owners[places])
    changed["tools"], places = _broken_in(conversations.tools, rows, markers.tokens)
    notes.mark("repaired", KEPT_AS_TEXT, places)
    if (kwargs := conversations.template_kwargs) is not None:
        # A template of the row's own, or a variable such as `eos_token`, means the markers that it spells.
        is_meant = _holding(Column.of(kwargs), ['"chat_template":', '_token":'])
        changed["template_kwargs"], places = _broken_in(kwargs, rows & ~is_meant, markers.tokens)
        notes.mark("repaired", KEPT_AS_TEXT, places)
    return replace(conversations, **changed)


def _broken_in(texts: Any, chosen: np.ndarray, tokens: Sequence[str]) -> tuple[Any, np.ndarray]:
    """The texts, and the places of those that were changed."""
    if texts is None or not tokens:
        return texts, np.empty(0, np.int64)
    chosen = chosen & _holding(Column.of(texts), tokens)
    if not chosen.any():
        return texts, np.empty(0, np.int64)
    own = texts.filter(chosen)
    for token in tokens:
        own = pc.replace_substring(own, token, broken(token))
    return pc.replace_with_mask(texts, pa.array(chosen), own), np.flatnonzero(chosen)


def _holding(column: Column, needles: Sequence[str]) -> np.ndarray:
    holding = np.zeros(len(column.starts), bool)
    for needle in filter(None, needles):
        holding |= kernels.contains(column, needle)
    return holding
