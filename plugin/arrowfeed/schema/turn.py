"""One canonical message, and how the pieces of one reply become one."""

from dataclasses import dataclass, field
from typing import Any

from arrowfeed.core import exact_json
from arrowfeed.schema.dialects.dialect import Object
from arrowfeed.schema.fields import Fields, Findings
from arrowfeed.schema.loss_flags import FlaggedTexts, merged
from arrowfeed.schema.values import checked_json

TWO_TURNS = "a text and the call after it have different loss flags, so they are written as two turns"


@dataclass
class Turn:
    """One entry of each of the columns of `Conversations`."""

    role: str
    content: str | None = None
    reasoning: str | None = None
    others: Object = field(default_factory=dict)
    """The other keys, and a content that is not text."""
    parts: bytes | None = None
    flagged: FlaggedTexts | None = None
    """The content's stretches, if some of them are not trained."""
    trained: bool = True
    is_fragment: bool = False
    image_part: str | None = None
    """The name of its first, if it has any."""

    def as_entries(self) -> tuple[Any, ...]:
        """Return its value for each of the columns, in their order."""
        extras = checked_json(self.others, "a message") if self.others else None
        part_flags = exact_json.dumps(self.flagged) if self.flagged and self.trained else None
        return self.role, self.content, self.reasoning, extras, self.parts, part_flags, self.trained

    def flag_texts(self, texts: FlaggedTexts) -> None:
        """Keep some of the content out of the loss, or the whole message if that leaves nothing to train."""
        texts = merged(texts)
        if all(trained for _, trained in texts):
            return
        if any(trained for _, trained in texts) or self.reasoning or "tool_calls" in self.others:
            self.flagged = texts
        else:
            self.trained = False

    def texts(self) -> FlaggedTexts:
        return self.flagged or [(self.content or "", True)]


def are_one_turn(first: Turn, second: Turn, labels: set[str]) -> bool:
    """Calls belong to the answer before them, and reasoning to the answer after it."""
    if not (first.role == second.role == "assistant") or first.image_part or second.image_part:
        return False
    if first.is_fragment and not first.content and "tool_calls" not in first.others:
        return True
    is_call = second.is_fragment and "tool_calls" in second.others and not second.reasoning
    if is_call and first.trained != second.trained:  # A turn is trained whole or not at all.
        labels.add(TWO_TURNS)
    return is_call and first.trained == second.trained


def joined(first: Turn, second: Turn, found: Findings) -> Turn:
    replaced = {key: value for key, value in first.others.items() if second.others.get(key, value) != value}
    replaced.pop("tool_calls", None)
    found.leave_out(Fields(replaced))
    gap = "\n\n" if first.content and second.content else ""
    calls = first.others.get("tool_calls", []) + second.others.get("tool_calls", [])
    turn = Turn(
        "assistant",
        content=(first.content or "") + gap + (second.content or ""),
        reasoning="\n\n".join(filter(None, (first.reasoning, second.reasoning))) or None,
        others=first.others | second.others | ({"tool_calls": calls} if calls else {}),
        trained=first.trained and second.trained,
        is_fragment=second.is_fragment,
    )
    turn.flag_texts([*first.texts(), (gap, second.texts()[0][1]), *second.texts()])
    return turn
