"""What a template leaves out of a conversation, by name.

One check serves every template: the conversation's outline is rendered, and each label that does not reach the text is
a part that the model never sees. A message that vanishes whole makes a bad row, and so does the loss of a call or of
text from an answer that is trained. Any other loss is noticed.
"""

import json
import re
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from arrowfeed.chat import kernels, probes
from arrowfeed.chat.answers import Wrong, doubts_about_answers, lost_from_answer, wrong_answer
from arrowfeed.chat.bound import BoundTemplate, Goal
from arrowfeed.chat.outlines import Hole, Outline
from arrowfeed.core.errors import printable
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import USUAL_ROLES, Conversations
from arrowfeed.schema.in_loss import answers_in_loss
from arrowfeed.schema.think_blocks import OPENING

_LEAVES_OUT = "the chat template leaves out"
CALLS_LEFT_OUT = f"{_LEAVES_OUT} tool calls, so use a template that writes them"
TOOLS_LEFT_OUT = f"{_LEAVES_OUT} the list of tools, so use a template that writes it"
ARGUMENTS_LEFT_OUT = f"{_LEAVES_OUT} arguments of a tool call"
REASONING_LEFT_OUT = f"{_LEAVES_OUT} reasoning, so it is not trained"
EARLIER_REASONING_LEFT_OUT = f'{_LEAVES_OUT} the reasoning of earlier turns. In SFT, split_turns="auto" trains it'
CONTEXT_REASONING_LEFT_OUT = f"{_LEAVES_OUT} the reasoning of earlier turns that are only context, as at inference"
BESIDE_CALL_LEFT_OUT = f"{_LEAVES_OUT} the text beside a tool call"
TEXT_LEFT_OUT = f"{_LEAVES_OUT} a part of a message's text or of a tool's result"
OUT_OF_ORDER = "tool results are not in the order of their calls, and the chat template writes no link. Sort them"

_ENDS_REASONING = re.compile("(</|\\[/|<\\|?end)[^\ue000]*(think|thought|reason)|<channel\\|>", re.IGNORECASE)


_MOVE_IT = "move its text to a message that the template writes, or use another chat template"


class Losses(NamedTuple):
    notices: tuple[str, ...] = ()
    wrong: Wrong | None = None
    """Why the row cannot be used, if so."""


def losses_of(outline: Outline, bound: BoundTemplate, runner: BoundTemplate, goal: Goal) -> Losses:
    """Judge the outline, which is rendered by `runner`: either `bound` or its inlined form.

    For `Goal.TURNS`, answers that are not trained are history, which the template may shorten as at inference.
    """
    trained_only = goal is Goal.TURNS
    roles = dict.fromkeys(message["role"] for message in outline.messages)
    unknown = [role for role in roles if role not in USUAL_ROLES and not bound.habits.knows_role(role)]
    try:
        text = runner.probe_text(outline.messages)
    except Exception as error:
        for role in (*unknown, *(role for role in bound.habits.refused_roles if role in roles)):
            cause = f"the chat template does not know the role {_quoted(role)} ({printable(str(error))})"
            return Losses(wrong=Wrong(cause, _MOVE_IT))
        return Losses()  # The row's own run reports the failure.
    written = probes.labels_in(text)
    holes = [] if written.issuperset(outline.labels) else outline.holes
    lost = [hole for hole in holes if hole.label not in written and (outline.trained[hole.message] or not trained_only)]
    notices = _names(lost, outline, bound, goal) if lost else []
    with_text = {hole.message for hole in holes if hole.label in written and hole.path[0] == "content"}
    # A call that is lost whole is named before its arguments, in whichever order they are stored.
    for hole, name in sorted(zip(lost, notices, strict=True), key=lambda pair: "arguments" in pair[0].path):
        if name == TEXT_LEFT_OUT and hole.message not in with_text:
            role = _quoted(outline.messages[hole.message]["role"])
            return Losses(wrong=Wrong(f"{_LEAVES_OUT} message {hole.message + 1}, whose role is {role}", _MOVE_IT))
        is_reasoning = name in (REASONING_LEFT_OUT, EARLIER_REASONING_LEFT_OUT, CONTEXT_REASONING_LEFT_OUT)
        if not is_reasoning and (wrong := lost_from_answer(hole, outline)):
            return Losses(wrong=wrong)
    if wrong := wrong_answer(outline, bound, text, written):
        return Losses(wrong=wrong)
    notices += doubts_about_answers(outline, bound, written, by_spans=goal.has_spans)
    if bound.has_tools and probes.TOOL_LABEL not in text:
        notices.append(TOOLS_LEFT_OUT)
    if _is_out_of_order(outline) and not bound.habits.links_results:
        notices.append(OUT_OF_ORDER)
    notices += [
        f"the chat template does not know the role {_quoted(role)}, and writes it as it is" for role in unknown[:1]
    ]
    return Losses(tuple(dict.fromkeys(notices)))


def _is_out_of_order(outline: Outline) -> bool:
    ids: list[object] = []
    for first, second in pairwise(outline.messages):
        ids = [call.get("id") for call in first.get("tool_calls") or []] or ids
        own, following = first.get("tool_call_id"), second.get("tool_call_id")
        if own and following and own in ids and following in ids[: ids.index(own)]:
            return True
    return False


def _names(lost: list[Hole], outline: Outline, bound: BoundTemplate, goal: Goal) -> list[str]:
    nameless = {(hole.message, hole.path[:2]) for hole in lost if "arguments" not in hole.path}
    last = max((at for at, message in enumerate(outline.messages) if message["role"] == "assistant"), default=0)
    in_loss = set(outline.answers)

    def name(hole: Hole) -> str:
        message, key = outline.messages[hole.message], hole.path[0]
        if key == "tool_calls":
            return CALLS_LEFT_OUT if (hole.message, hole.path[:2]) in nameless else ARGUMENTS_LEFT_OUT
        if _is_reasoning(hole):
            is_earlier = hole.message < last and _writes_as_last(bound, *outline.alone(hole))
            if not is_earlier or goal is Goal.TURNS:  # Such a row has been split already.
                return REASONING_LEFT_OUT
            return EARLIER_REASONING_LEFT_OUT if hole.message in in_loss else CONTEXT_REASONING_LEFT_OUT
        if key == "content":
            return BESIDE_CALL_LEFT_OUT if message.get("tool_calls") else TEXT_LEFT_OUT
        return f"{_LEAVES_OUT} what a message holds under the key {_quoted(key)}"

    return list(map(name, lost))


def may_lose_reasoning(conversations: Conversations) -> np.ndarray:
    """Return the rows that may have reasoning in a trained answer that is not their last message.

    This is a search alone, so that data without reasoning needs no template for it. The rows need not be fitted.
    """
    earlier = answers_in_loss(conversations).copy()
    earlier[conversations.offsets[1:][conversations.lengths > 0] - 1] = False
    if earlier.any():
        reasons = is_valid(conversations.texts("reasoning")).copy()
        contents = kernels.Column.of(conversations.contents)
        tagged = np.flatnonzero(earlier & (kernels.contains(contents, "<") | kernels.contains(contents, "[/")))
        pattern = f"{OPENING}|{_ENDS_REASONING.pattern}"
        found = pc.match_substring_regex(conversations.contents.take(tagged), pattern, ignore_case=True)
        reasons[tagged] |= found.to_numpy(zero_copy_only=False)
        earlier &= reasons
    return np.flatnonzero(conversations.count_per_row(earlier))


def loses_reasoning(outline: Outline, runner: BoundTemplate, writers: list[BoundTemplate]) -> bool:
    """Return whether an earlier answer that is trained lacks reasoning that one of the writers gives a last answer."""
    if (text := runner.text_if_accepted(outline.messages)) is None:
        return False
    written, earlier = probes.labels_in(text), set(outline.answers) - {len(outline.messages) - 1}
    lost = (hole for hole in outline.holes if hole.label not in written and hole.message in earlier)
    return any(
        _writes_as_last(writer, *outline.alone(hole)) for hole in filter(_is_reasoning, lost) for writer in writers
    )


def _is_reasoning(hole: Hole) -> bool:
    key = hole.path[0]
    return key == "reasoning_content" or (key == "content" and bool(_ENDS_REASONING.match(hole.following)))


@lru_cache(maxsize=4096)
def _writes_as_last(bound: BoundTemplate, answer: str, label: str) -> bool:
    return label in (bound.text_if_accepted([{"role": "user", "content": "x"}, json.loads(answer)]) or "")


def _quoted(name: str) -> str:
    return printable(repr(name[:40]))


def shortened_rows(conversations: Conversations, texts: list[str], roles: frozenset[str]) -> np.ndarray:
    """For a template that cuts texts by their length or their lines, which no outline shows. Row by row."""

    def is_written(content: object, text: str) -> bool:
        content = content.strip() if isinstance(content, str) else ""
        return content in text or json.dumps(content, ensure_ascii=False)[1:-1] in text

    return np.flatnonzero(
        [
            bool(text)
            and not all(
                is_written(each["content"], text) for each in conversations.messages(row) if each["role"] in roles
            )
            for row, text in enumerate(texts)
        ]
    )
