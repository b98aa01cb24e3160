"""The trained parts of a text whose template has no `{% generation %}` blocks.

An answer's turn is what the template writes while its loop is at that message. The turn is trained, except for the
opening that the generation prompt supplies, which probes reveal. That takes one run per conversation, and text is only
ever compared at the edge of a turn, so nothing in a message can pass for a header.

A template that writes a tool's reply inside the answer's turn is run twice more, to see which blocks are the reply.
One that does not write one turn per visit is run on prefixes of the conversation instead.
"""

import re
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from arrowfeed.chat.markers import TAG
from arrowfeed.chat.marks import Part, answers_of, is_answer, quick_part
from arrowfeed.chat.probes import CALL, REASONED, Render, label, probe
from arrowfeed.chat.template import Message, Transcript

_UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_LEADING_TAG = re.compile(rf"\s*(?:{TAG})")

# By the role before an answer, the shortest conversation that leads up to it.
_LEADS: dict[str | None, tuple[str, ...]] = {
    None: (),
    "system": ("system",),
    "user": ("user",),
    "assistant": ("user", "assistant"),
    "tool": ("user", CALL, "tool"),
}
_NOT_LAST = ("assistant", "user", "assistant")
# Templates open a turn differently when it is not the last, reasons or calls a tool.
_ENDINGS = (("assistant",), _NOT_LAST, (REASONED,), (CALL,))


class NoSpans(Exception):
    """The template does not show which text belongs to the assistant."""


class _Turn(NamedTuple):
    before: str
    text: str
    after: str


class Derivation:
    def __init__(self, run: Render, eos_token: str | None) -> None:
        self._run, self._eos = run, [eos_token] if isinstance(eos_token, str) and eos_token else []
        self._openings: dict[str | None, list[str]] = {}

    def parts(self, transcript: Transcript, *, closes: bool = False) -> list[Part] | None:
        """None if the transcript does not show one turn for each answer, and nothing else in it.

        With `closes`, a last answer that has no end marker gets the one that would follow it.
        """
        if any(map(_is_reply, transcript.messages)) and self._encloses_replies:
            return None
        parts = self.turns(transcript)
        if parts and closes and self.lacks_end_marker and (answer := parts[-1].answer) is not None:
            ending = (CALL, "tool") if transcript.messages[answer].get("tool_calls") else _NOT_LAST
            if not parts[-1].text.endswith(tuple(self._ends)):
                parts[-1] = Part(parts[-1].text + (self._tag_after(ending) or self._ends[0]), answer)
        return parts

    def parts_around_replies(self, run: Render, messages: list[Message], transcript: Transcript) -> list[Part] | None:
        """For a template that writes replies inside the turn of their call. None for any other."""
        if not self._encloses_replies or (turns := self.turns(transcript)) is None:
            return None
        changed = [each | {"content": label(0)} if _is_reply(each) else each for each in messages]
        others = [run(changed, False), run([each for each in messages if not _is_reply(each)], False)]
        own, relabelled, unanswered = (
            [blocks for blocks, item in each.blocks_by_visit() if is_answer(item)] for each in (transcript, *others)
        )
        answers = [index for index, message in enumerate(messages) if is_answer(message)]
        if not len(answers) == len(own) == len(relabelled) == len(unanswered):
            return None
        replies = dict(zip(answers, map(_reply_in, own, relabelled, unanswered), strict=True))
        parts = []
        openings = {at: self._opening("".join(blocks), messages, at) for at, blocks in zip(answers, own, strict=True)}
        for text, answer in turns:
            if answer is None or (reply := replies[answer]) is None:
                parts.append(Part(text, answer))
                continue
            start, stop = (edge - len(openings[answer] or "") for edge in reply)
            if start < 0:
                return None
            parts += [Part(text[:start], answer), Part(text[start:stop]), Part(text[stop:], answer)]
        return parts

    @cached_property
    def around_replies(self) -> tuple[str, str] | None:
        """The markers before and after the replies inside a turn, if the template writes them there."""
        transcript = probe(self._run, ("user", CALL, "tool", "assistant")) if self._encloses_replies else None
        parts = transcript and self.parts_around_replies(self._run, transcript.messages, transcript)
        for call, reply in pairwise(parts or ()):
            before, after = (re.search(rf"({TAG})\Z", each.text) for each in (call, reply))
            if label(2) in reply.text and before and after:
                return before[1], after[1]
        return None

    def turns(self, transcript: Transcript) -> list[Part] | None:
        """As `parts`, but an answer keeps any replies that the template writes inside its turn."""
        stretches, messages = transcript.stretches(), transcript.messages
        places = [place for place, (_, item) in enumerate(stretches) if is_answer(item)]
        if (answers := answers_of([stretches[place][1] for place in places], messages)) is None:
            return None
        texts, parts = [text for text, _ in stretches], list[Any]()
        between = transcript.join(texts[: places[0]] if places else texts)
        for (place, following), answer in zip(pairwise([*places, len(texts)]), answers, strict=True):
            if (opening := self._opening(texts[place], messages, answer)) is None:
                return None
            before, text = between + opening, texts[place].removeprefix(opening)
            between = transcript.join(texts[place + 1 : following])
            is_last = following > place + 1 and stretches[place + 1][1] is None  # The loop is over.
            if (self._ends or is_last) and (end := _first_start(between, self._ends + self._eos * is_last)):
                text, between = text + end, between.removeprefix(end)
            elif self._ends_with_a_space and text.endswith(" "):
                text, between = text.removesuffix(" "), " " + between
            parts += quick_part((before, None)), quick_part((text, answer))
        return [*parts, Part(between)] if between or not parts else parts

    def _opening(self, turn: Any, messages: list[Message], answer: int) -> str | None:
        return _first_start(turn, self._openings_after(messages[answer - 1]["role"] if answer else None))

    def _openings_after(self, role: str | None) -> list[str]:
        """What the generation prompt supplies of an answer's turn, longest first. Empty if that is not known."""
        role = role if role in _LEADS else "user"
        if role not in self._openings:
            openings = self._prompted(_LEADS[role]) or (self._borrowed(_LEADS[role]) if role != "user" else set())
            self._openings[role] = sorted(openings, key=len, reverse=True)
        return self._openings[role]

    def _prompted(self, lead: tuple[str, ...]) -> set[str]:
        prompt = probe(self._run, lead, prompt=True) if lead else None
        plain, *others = (self._turn(lead, ending) for ending in _ENDINGS)
        if prompt is None or plain is None or not prompt.text.startswith(plain.before):
            return set()
        cue = prompt.text.removeprefix(plain.before)
        shared = {_shared_start(cue, turn.text) for turn in (plain, *others) if turn}
        # After a tool's reply, Gemma 4 prompts for reasoning, but writes an answer without any at once.
        needs_none = not cue.strip() or (lead[-1] == "tool" and plain.text.startswith(label(len(lead))))
        shared = {opening for opening in shared if opening.strip() or needs_none}
        return shared and shared | {cue}

    def _borrowed(self, lead: tuple[str, ...]) -> set[str]:
        """Where no generation prompt applies, a turn must open as it does after a user, perhaps after other text."""
        usual, turn = self._turn(_LEADS["user"], _NOT_LAST), self._turn(lead, _NOT_LAST)
        if usual is None or turn is None:
            return set()
        usual_head, head = usual.text.partition(label(1))[0], turn.text.partition(label(len(lead)))[0]
        if not head.endswith(usual_head):
            return set()
        return {head.removesuffix(usual_head) + opening for opening in self._openings_after("user")}

    @cached_property
    def _ends(self) -> list[str]:
        """Where turns have no end marker of their own, the markers that follow them, at which the model must stop."""
        followed = self._turn(("user",), _NOT_LAST)
        if followed is None or followed.text.partition(label(1))[2].strip():
            return []
        return [*filter(None, map(self._tag_after, (_NOT_LAST, ("assistant", "system"), (CALL, "tool")))), *self._eos]

    @cached_property
    def _ends_with_a_space(self) -> bool:
        """After its end marker. That space starts the next turn's first token, which must not be trained."""
        turn = self._turn(("user",), _NOT_LAST)
        return turn is not None and bool(re.search(rf"({TAG}) \Z", turn.text))

    @property
    def lacks_end_marker(self) -> bool:
        return bool(self._ends)

    def _tag_after(self, ending: tuple[str, ...]) -> str | None:
        turn = self._turn(("user",), ending)
        return tag[0] if turn and (tag := _LEADING_TAG.match(turn.after)) else None

    @cached_property
    def _encloses_replies(self) -> bool:
        transcript = probe(self._run, ("user", CALL, "tool", "assistant"))
        return transcript is not None and any(
            is_answer(item) and label(2) in text for text, item in transcript.stretches()
        )

    def _turn(self, lead: tuple[str, ...], ending: tuple[str, ...]) -> _Turn | None:
        """The turn of the answer that follows `lead`, if it holds that answer and no other message."""
        if (transcript := probe(self._run, lead + ending)) is None:
            return None
        stretches = transcript.stretches()
        places = [place for place, (_, item) in enumerate(stretches) if is_answer(item)]
        answers = answers_of([stretches[place][1] for place in places], transcript.messages)
        if answers is None:
            return None
        texts, place = [text for text, _ in stretches], places[answers.index(len(lead))]
        held = [index for index in range(len(lead + ending)) if label(index) in texts[place]]
        if held != ([] if ending[0] == CALL else [len(lead)]):
            return None
        return _Turn("".join(texts[:place]), texts[place], "".join(texts[place + 1 :]))


def parts_by_prefixes(run: Render, messages: list[Message], text: str) -> list[Part]:
    """Each answer is what it adds to the prompt before it, provided that later messages change neither."""
    parts, done = [], 0
    for index, message in enumerate(messages):
        if not is_answer(message):
            continue
        try:
            prompt, answered = run(messages[:index], True).text, run(messages[: index + 1], False).text
        except Exception as error:
            raise NoSpans(f"it fails on the conversation up to message {index + 1} ({error})") from error
        if not (done <= len(prompt) < len(answered) and answered.startswith(prompt) and text.startswith(answered)):
            raise NoSpans(f"what it writes for message {index + 1} does not simply continue the prompt before it")
        parts += [Part(text[done : len(prompt)]), Part(text[len(prompt) : len(answered)], index)]
        done = len(answered)
    return [*parts, Part(text[done:])]


def _is_reply(message: Message) -> bool:
    return message.get("role") == "tool"


def _reply_in(own: list[str], relabelled: list[str], unanswered: list[str]) -> tuple[int, int] | None:
    """The characters of a turn that are its tools' replies, given its blocks with other replies and with none.

    They start where the unanswered turn parts from it, and end where that turn goes on.
    """
    if own == relabelled:
        return None
    if unanswered[:1] != own[:1]:  # Without the reply before it, a turn may go on from the last one, with no opening.
        unanswered = [own[0], *unanswered]
    first, after = _shared_blocks(own, unanswered), len(own) - _shared_blocks(own[::-1], relabelled[::-1])
    after = next((index for index in range(after, len(own)) if own[index] in unanswered[first:]), len(own))
    start, stop = (sum(map(len, own[:index])) for index in (first, max(first, after)))
    # The marker with which an unanswered call ends is the one at which the model must stop.
    marker = unanswered[-1] if first < len(unanswered) and "".join(own[first:after]).startswith(unanswered[-1]) else ""
    return start + len(marker), stop


def _shared_blocks(first: list[str], second: list[str]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, first, second))))


def _first_start(text: Any, starts: list[str]) -> str | None:
    for start in starts:
        if text.startswith(start):
            return start
    return None


def _shared_start(cue: str, turn: str) -> str:
    """Their common prefix, in whole tags and words: `<think>` and `</think>` share nothing."""
    pairs = zip(_UNIT.findall(cue), _UNIT.findall(turn), strict=False)
    shared = "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    rest = turn.removeprefix(shared)
    # A run of line breaks is one token, and the model is never asked for a token that the prompt has begun.
    return shared + "\n" * (len(rest) - len(rest.lstrip("\n"))) if shared == cue and cue.endswith("\n") else shared
