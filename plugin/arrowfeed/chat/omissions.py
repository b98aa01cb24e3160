"""Messages whose text a template silently leaves out.

The usual messages (a first system message, users, assistants, and tools after a call) are probed once for each dialect.
A conversation with any other is run once for its shape, with labels in place of its texts.
"""

from functools import cache

from arrowfeed.chat.probes import CALL, Run, label, probe
from arrowfeed.chat.shapes import MessageShape
from arrowfeed.chat.template import Message

_PLAIN = ("user", "assistant", "user", "assistant")
_USUAL = {
    "user": _PLAIN,
    "assistant": _PLAIN,
    "system": ("system", *_PLAIN),
    "tool": ("user", CALL, "tool", "assistant"),
}


class Omissions:
    def __init__(self, run_probe: Run) -> None:
        self._run_probe = run_probe
        self._is_written = cache(self._probe)

    def are_possible(self, shapes: tuple[MessageShape, ...]) -> bool:
        called = False
        for index, shape in enumerate(shapes):
            usual = {"user": True, "assistant": True, "system": index == 0, "tool": called}.get(shape.role)
            if not (usual and self._is_written(shape.role)):
                return True
            called = shape.role == "tool" or shape.has_key("tool_calls")
        return False

    def _probe(self, role: str) -> bool:
        kinds = _USUAL[role]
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
