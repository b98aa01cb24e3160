"""Messages whose text a template silently leaves out.

The usual messages (system, user, assistant, and tool after a call) are probed once for each template.
A conversation with any other is run once for its shape, with labels in place of its texts.
"""

from functools import cache

from arrowfeed.chat.probes import CALL, Run, label, probe
from arrowfeed.chat.shapes import MessageShape
from arrowfeed.chat.template import Message

_EXCHANGE = ("user", "assistant")
_LATER_SYSTEM = "system, but not first"
_PROBES: dict[str, list[tuple[str, ...]]] = {
    "user": [_EXCHANGE * 2],
    "assistant": [_EXCHANGE * 2],
    "system": [("system", *_EXCHANGE * 2)],
    _LATER_SYSTEM: [
        ("system", "system", *_EXCHANGE, "system", *_EXCHANGE),
        (*_EXCHANGE, "system", *_EXCHANGE, "system"),
    ],
    "tool": [("user", CALL, "tool", "assistant")],
}


class Omissions:
    def __init__(self, run_probe: Run) -> None:
        self._run_probe = run_probe
        self._is_written = cache(self._probe)

    def are_possible(self, shapes: tuple[MessageShape, ...]) -> bool:
        places, called = set(), False
        for index, shape in enumerate(shapes):
            if shape.role not in _PROBES or (shape.role == "tool" and not called):
                return True
            places.add(_LATER_SYSTEM if index and shape.role == "system" else shape.role)
            called = shape.role == "tool" or shape.has_key("tool_calls")
        return not all(map(self._is_written, places))

    def _probe(self, place: str) -> bool:
        role = "system" if place == _LATER_SYSTEM else place
        return all(self._writes(role, kinds) for kinds in _PROBES[place])

    def _writes(self, role: str, kinds: tuple[str, ...]) -> bool:
        transcript = probe(self._run_probe, kinds)
        labels = [label(index) for index, kind in enumerate(kinds) if kind == role]
        return transcript is not None and all(text in transcript.text for text in labels)


def omitted(run: Run, messages: list[Message]) -> list[int]:
    """The indices of the messages whose text is left out. What is said beside a tool call does not count."""
    labels = {
        index: label(index)
        for index, message in enumerate(messages)
        if isinstance(message["content"], str) and not message.get("tool_calls")
    }
    labelled = [{**message, "content": labels.get(index, message["content"])} for index, message in enumerate(messages)]
    try:
        text = run(labelled, False).text
    except Exception:
        # Then the row's own run reports the failure.
        return []
    return [index for index in labels if labels[index] not in text]
