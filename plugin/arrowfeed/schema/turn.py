"""One canonical message, and how the pieces of one reply become one."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from arrowfeed.core import exact_json
from arrowfeed.schema import repairs
from arrowfeed.schema.dialects.dialect import Object
from arrowfeed.schema.fields import Findings, Untaken
from arrowfeed.schema.values import BadValue, checked_json
from arrowfeed.schema.weights import Stretch, checked_weight, merged

TWO_TURNS = "a text and the call after it have different loss flags, so they are written as two turns"
ALTERNATIVES = (
    "two answers in a row are alternatives, such as the choices of one completion, and not one reply",
    "keep one of them, or give each a row of its own",
)
_GOES_ON = ("in_progress", "pause_turn")
# Several words, a sentence or a long run. A model seldom writes such a piece twice in a row.
_PHRASE = re.compile(r"[^\W\d]\S*\s+\S|[^\W\d]{2}[.!?]|\w[。！？]|[^\W\d]{12}")
CUT_OFF = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "incomplete", "in_progress"}
    | {"content_filter", "content_filtered", "safety", "recitation", "error", "abort", "aborted"}
)
"""The endings, in any format, at which the model had more to say."""


@dataclass
class Turn:
    """One entry of each of the columns of `Conversations`."""

    role: str
    content: str | None = None
    reasoning: str | None = None
    others: Object = field(default_factory=dict)
    """The other keys, and a content that is not text."""
    parts: bytes | None = None
    weight: float = 1.0
    weighed: list[Stretch] | None = None
    """Its reasoning, text and calls, if those differ in weight."""
    is_fragment: bool = False
    is_preamble: bool = False
    reply_id: Any = None
    ending: tuple[str, str] | None = None
    """The key that says why the answer ended, and its value."""
    if_appended: tuple[str | None, str | None] = (None, None)
    """The other reading of the content and of the reasoning, while it is open whether their pieces repeat."""
    image_part: str | None = None
    """The name of its first, if it has any."""

    def as_entries(self) -> tuple[Any, ...]:
        """Return its value for each of the columns, in their order."""
        extras = checked_json(self.others, "a message") if self.others else None
        part_weights = exact_json.dumps(list(map(list, self.weighed))) if self.weighed and self.trained else None
        cut_off = None
        if self.ending and self.is_cut_off and self.trained:
            cut_off = f"its {self.ending[0]} is {self.ending[1]!r}"
        return self.role, self.content, self.reasoning, extras, self.parts, part_weights, cut_off, self.weight

    def weigh(self, stretches: list[Stretch]) -> None:
        """Give the answer's parts these weights. One that all its parts have is that of the whole message."""
        stretches = merged(stretches)
        weights = {checked_weight(each.weight, "the product of a message's weights") for each in stretches}
        if len({each.weight for each in stretches if each.kind == "call"}) > 1:
            raise BadValue("the calls of one answer have different weights", "give them one weight")
        self.weighed = stretches if len(weights) > 1 else None
        if len(weights) == 1:
            self.weight = weights.pop()

    @property
    def trained(self) -> bool:
        return self.weight > 0

    @property
    def is_cut_off(self) -> bool:
        return self.ending is not None and self.ending[1].lower() in CUT_OFF

    @property
    def has_ended(self) -> bool:
        """A `status` may as well be about the message's delivery."""
        return self.ending is not None and self.ending[0] != "status" and self.ending[1].lower() not in _GOES_ON

    def stretches(self, *kinds: str) -> list[Stretch]:
        """Return what the answer holds of these kinds."""
        texts = {"reasoning": self.reasoning, "text": self.content}
        whole = [Stretch(kind, text or "", self.weight) for kind, text in texts.items()]
        whole += [Stretch("call", "", self.weight)] * ("tool_calls" in self.others)
        return [each for each in self.weighed or whole if each.kind in kinds]


def refuse_two_readings(turn: Turn) -> None:
    for once, appended in zip((turn.content, turn.reasoning), turn.if_appended, strict=True):
        if appended is not None:
            cause = f"the pieces of a reply give {once!r:.40} if each repeats the text so far, or else {appended!r:.40}"
            raise BadValue(cause, "write the reply as one message")


def append_turn(turns: list[Turn], turn: Turn, found: Findings) -> None:
    """Add the turn to a conversation, or join it to the reply of which it is a piece."""
    if turns and turn.role == "assistant" and not turn.image_part:
        last = len(turns) - 1
        if _are_alternatives(turns[last], turn):
            raise BadValue(*ALTERNATIVES)
        if _continues(turns[last], turn, found.labels):
            turns[last] = _joined(turns[last], turn, found)
            return
        # Some logs write each of several parallel calls just before its result.
        while last and turns[last].role == "tool":
            last -= 1
        if _is_only_calls(turn) and _are_one_reply(turns[last], turn) and turns[last].trained == turn.trained:
            turns[last] = _joined(turns[last], turn, found)
            return
    turns.append(turn)


def _are_one_reply(first: Turn, second: Turn) -> bool:
    if first.role != "assistant" or first.image_part or first.others.get("name") != second.others.get("name"):
        return False
    return first.reply_id is not None and first.reply_id == second.reply_id


def _are_alternatives(first: Turn, second: Turn) -> bool:
    """Some logs repeat a reply's ending on each of its blocks, so reasoning, a text and calls may still be one."""
    if first.role != "assistant" or first.others.get("name") != second.others.get("name"):
        return False
    if first.reply_id != second.reply_id:
        return False
    earlier, later = first.others.get("index"), second.others.get("index")
    if type(earlier) is int and type(later) is int and earlier != later:
        return first.has_ended or (later < earlier and first.reply_id is not None)
    if first.reply_id is None:
        return first.has_ended and second.has_ended and bool(first.content or "tool_calls" in first.others)
    return first.has_ended and bool(first.content and second.content) and first.content != second.content


def _is_only_calls(turn: Turn) -> bool:
    return "tool_calls" in turn.others and not turn.content and not turn.reasoning


def _continues(first: Turn, second: Turn, labels: set[str]) -> bool:
    """Return whether two neighbours are one reply. Calls join the answer before them, and reasoning the one after."""
    if first.role != "assistant" or first.image_part:
        return False
    says_nothing = not first.content and "tool_calls" not in first.others
    if first.is_fragment and says_nothing:
        return True
    is_call = second.is_fragment and "tool_calls" in second.others and not second.reasoning
    if first.trained != second.trained:
        if is_call:
            labels.add(TWO_TURNS)
        return False
    if is_call or first.is_preamble or _are_one_reply(first, second):
        return True
    # Nothing in the format marks these as pieces, so they must be one speaker's, and the first must not have ended.
    if first.ending or first.others.get("name") != second.others.get("name"):
        return False
    return (says_nothing and bool(first.reasoning)) or _is_only_calls(second)


def _joined(first: Turn, second: Turn, found: Findings) -> Turn:
    if not (first.is_fragment or second.is_fragment):
        found.labels.add(repairs.PIECES)
    replaced = {key: value for key, value in first.others.items() if second.others.get(key, value) != value}
    replaced.pop("tool_calls", None)
    found.leave_out(Untaken(replaced))

    # The pieces of one reply join as its parts would, and separate messages as paragraphs.
    gap = "" if _are_one_reply(first, second) else "\n\n"
    earlier, later_texts = first.stretches("text"), second.stretches("text")
    texts, if_appended = earlier + later_texts, first.if_appended
    reasoning = gap.join(filter(None, [first.reasoning, second.reasoning]))
    if not gap:
        is_final = first.has_ended
        content, other_content = _streamed(first.content, if_appended[0], second.content, is_final)
        reasoning, other_reasoning = _streamed(first.reasoning, if_appended[1], second.reasoning, is_final)
        if_appended = other_content, other_reasoning
        if content != "".join(each.text for each in texts):
            weight = min((each.weight for each in earlier), default=first.weight)
            texts = [Stretch("text", content.removesuffix(second.content or ""), weight), *later_texts]
    elif first.content and second.content:
        texts = [*earlier, later_texts[0]._replace(text=gap), *later_texts]
    later = second.others.get("tool_calls", [])
    calls = [call for call in first.others.get("tool_calls", []) if gap or not call.get("id") or call not in later]
    turn = replace(
        second,
        content="".join(each.text for each in texts),
        reasoning=reasoning or None,
        if_appended=if_appended,
        others=first.others | second.others | ({"tool_calls": calls + later} if calls else {}),
        parts=None,
        ending=first.ending if first.is_cut_off and gap else second.ending or first.ending,
    )
    thoughts, calling = (first.stretches(kind) + second.stretches(kind) for kind in ("reasoning", "call"))
    if turn.trained:
        turn.weigh([*thoughts, *texts, *calling])
    return turn


def _streamed(so_far: str | None, if_appended: str | None, piece: str | None, is_final: bool) -> tuple[str, str | None]:
    """Return the text after this piece, and its other reading if it has two.

    Some logs write only what is new, and others the whole reply so far. "10" and "10" could be either, until a later
    piece shows which.
    """
    if not so_far or not piece:
        return so_far or piece or "", if_appended
    if so_far.isspace() or not piece.startswith(so_far):
        return (if_appended or so_far) + piece, None
    added = piece.removeprefix(so_far)
    ends_a_word = so_far[-1].isalpha() and bool(added) and not added[0].isalnum()
    grows_again = bool(added) and if_appended is not None
    if is_final or ends_a_word or grows_again or _PHRASE.search(so_far):
        return piece, None
    return piece, (if_appended or so_far) + piece
