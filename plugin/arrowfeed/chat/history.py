"""Where a conversation must be split, so that each answer is trained in the context that it has at inference.

An answer can share a row with later ones if their text starts with the text that ends at it. Otherwise the template
has rewritten history, and the answer ends a row of its own. This renders an outline twice for each of its answers.

An answer can also rewrite its own prompt: gpt-oss drops the reasoning of tool calls once their final answer is there.
Such a row is written as the prompt, followed by the answer.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from arrowfeed.chat.bound import AFTER_PROMPT, BoundTemplate
from arrowfeed.chat.outlines import Outline
from arrowfeed.chat.reasoning import with_variable
from arrowfeed.core.notes import Notes
from arrowfeed.schema.examples import Conversations

SPLIT = "conversation split where its history is rewritten"
PROMPT_KEPT = "answer written after its prompt, which the template would rewrite"
TRAILING = "the messages after the last trained answer are left out, because they would rewrite it"
OTHER_OPENING = (
    "an answer does not start as the chat template's generation prompt does, so its context differs from inference. "
    "See if `chat_template_kwargs`, such as enable_thinking, can make the two agree"
)


class Cut(NamedTuple):
    """One row: the first `length` messages, of which `answers` are trained."""

    length: int
    answers: list[int]
    by_spare: bool = False
    after_prompt: bool = False


def cuts_of(outline: Outline, own: BoundTemplate, spare: BoundTemplate | None) -> tuple[list[Cut], list[str]]:
    """The rows in order, and what is noticed.

    Some templates prompt with an opening that they never write in a finished turn. Where the `spare` one, TRL's
    training template, continues that prompt exactly, it writes the row.
    """
    messages, notices = outline.messages, []
    answers = [
        index for index, message in enumerate(messages) if message["role"] == "assistant" and outline.trained[index]
    ]
    text = own.text_if_accepted(messages)
    if not answers or text is None:
        return [Cut(len(messages), answers)], []
    cuts = [Cut(len(messages), [])]
    for index in reversed(answers):
        prompt, turn = (
            own.text_if_accepted(messages[:index], prompt=True) or "",
            own.text_if_accepted(messages[: index + 1]) or text,
        )
        by_spare = False
        if not turn.startswith(prompt):
            other = spare.text_if_accepted(messages[: index + 1]) if spare else None
            if other is not None and other.startswith(prompt):
                turn, by_spare = other, True
            elif _rewrites_its_prompt(own.text_if_accepted(messages[:index]) or "", prompt, turn):
                cuts.append(Cut(index + 1, [index], after_prompt=True))
                text = prompt
                continue
            else:
                notices = [OTHER_OPENING]
        if not text.startswith(_without_closing(turn, own.eos_token)):
            cuts.append(Cut(index + 1, [], by_spare))
            text = turn
        cuts[-1].answers.append(index)
    cuts = [cut for cut in reversed(cuts) if cut.answers]
    return cuts, notices + [TRAILING] * (cuts[-1].length < len(messages))


def split_rows(
    conversations: Conversations, plans: list[list[Cut]], spare_template: str | None, notes: Notes
) -> tuple[Conversations, np.ndarray]:
    """Return a row for each cut, and the row that it came from. `plans` has the cuts of each row."""
    counts = np.array(list(map(len, plans)), np.int64)
    owners, cuts = np.repeat(np.arange(len(plans)), counts), [cut for plan in plans for cut in plan]
    notes.mark("repaired", SPLIT, np.flatnonzero(counts > 1))
    pieces = conversations.take(owners, np.array([cut.length for cut in cuts], np.int64))
    trained = ~pieces.has_role("assistant")
    trained[[start + answer for start, cut in zip(pieces.offsets, cuts, strict=False) for answer in cut.answers]] = True
    by_spare, after_prompt = (
        np.flatnonzero([cut.by_spare for cut in cuts]),
        np.flatnonzero([cut.after_prompt for cut in cuts]),
    )
    notes.mark("repaired", PROMPT_KEPT, owners[after_prompt])
    pieces = with_variable(pieces, by_spare, "chat_template", spare_template)
    pieces = with_variable(pieces, after_prompt, AFTER_PROMPT, True)
    return replace(pieces, trained=None if trained.all() else trained), owners


def _rewrites_its_prompt(history: str, prompt: str, turn: str) -> bool:
    return prompt.startswith(history) and not turn.startswith(history) and prompt.removeprefix(history) in turn


def _without_closing(text: str, eos_token: str | None) -> str:
    """An EOS after the turn's own end marker closes the whole text. One right after a label is that end marker."""
    rest = text.rstrip().removesuffix(eos_token or "")
    return text if rest == text.rstrip() or rest.rstrip()[-1:].isdigit() else rest
