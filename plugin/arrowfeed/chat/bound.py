"""A template together with the variables that it is given."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import cached_property, partial
from itertools import dropwhile
from os.path import commonprefix
from typing import Any

import jinja2

from arrowfeed.chat import probes
from arrowfeed.chat.derivation import Derivation, NoSpans, parts_by_prefixes
from arrowfeed.chat.habits import SWITCHES, Habits, Spelling, ThinkBlocks
from arrowfeed.chat.marks import Part, marked_parts
from arrowfeed.chat.template import Message, Template, Tools, Transcript

AFTER_PROMPT = "\0after_prompt"
"""Among a row's `chat_template_kwargs`, this asks for an `AfterPrompt`. It is True, or the template of the answer."""


class Goal(Enum):
    TEXT = "the text"
    PROMPT = "the text and the generation prompt"
    ANSWERS = "the text, with its answers marked if that takes no further run of the template"
    SPANS = "the text and its trained parts"
    TURNS = "as SPANS, for the rows of a split conversation, whose last answer must learn to stop like any other"

    @property
    def has_spans(self) -> bool:
        return self in (Goal.SPANS, Goal.TURNS)


class BoundTemplate:
    """Rows that differ only in their messages and in which tools they have share one, and so share its probes.

    `apply` is the tokenizer's `apply_chat_template`, where that does more than run the template.
    """

    def __init__(
        self,
        template: Template,
        variables: dict[str, Any],
        habits: Habits,
        *,
        has_tools: bool,
        apply: Callable[..., str] | None = None,
    ) -> None:
        self.template, self.habits, self.apply, self._variables = template, habits, apply, variables
        self.has_tools, self.eos_token = has_tools, variables.get("eos_token")
        self._probe_tools = probes.TOOLS if has_tools else None
        self._derivation = Derivation(partial(self.run, self._probe_tools), self.eos_token)

    @cached_property
    def inlined(self) -> BoundTemplate:
        """The same on the template's inlined code. Use it only for rows that `inlining_is_exact` has passed."""
        template = self.template.inlined
        return type(self)(template, self._variables, self.habits, has_tools=self.has_tools, apply=self.apply)

    def spelled(self, messages: list[Message]) -> list[Message]:
        spelling = self.habits.spelling
        return messages if spelling == Spelling() else list(map(spelling.of, messages))

    def run(
        self, tools: Tools, messages: list[Message], prompt: bool, symbolic: jinja2.Template | None = None
    ) -> Transcript:
        variables = {"tools": tools, "documents": None, **self._variables, "add_generation_prompt": prompt}
        return self.template.run(self.spelled(messages), variables, symbolic)

    def probe_text(self, messages: list[Message], *, prompt: bool = False) -> str:
        """Render made-up messages, with made-up tools."""
        return self.parts(self._probe_tools, messages, Goal.PROMPT if prompt else Goal.TEXT)[0].text

    def text_if_accepted(self, messages: list[Message], *, prompt: bool = False) -> str | None:
        try:
            return self.probe_text(messages, prompt=prompt)
        except Exception:
            return None

    def prompts(self, goal: Goal) -> bool:
        return goal is Goal.PROMPT or bool(self._variables.get("add_generation_prompt"))

    def parts(self, tools: Tools, messages: list[Message], goal: Goal) -> list[Part]:
        """Run the template on one row."""
        prompt = self.prompts(goal)
        own_text = self.apply(self.spelled(messages), tools=tools, add_generation_prompt=prompt) if self.apply else None
        if own_text is not None and not goal.has_spans:
            return [Part(own_text)]
        transcript, run = self.run(tools, messages, prompt), partial(self.run, tools)
        parts = (
            self.parts_of(transcript, goal)
            or self._derivation.parts_around_replies(run, messages, transcript)
            or parts_by_prefixes(run, messages, transcript.text)
        )
        if own_text is None or own_text == transcript.text:
            return parts
        # A method that adds a system prompt or the like leaves all from the first answer on as it is.
        answers = list(dropwhile(lambda part: part.answer is None, parts))
        if not own_text.endswith(tail := "".join(part.text for part in answers)):
            raise NoSpans("`apply_chat_template` changes what it writes")
        return [Part(own_text.removesuffix(tail)), *answers]

    def parts_of(self, transcript: Transcript, goal: Goal) -> list[Part] | None:
        """None where one run of the template does not show the spans."""
        if goal is Goal.ANSWERS:
            parts = self._derivation.turns(transcript) if self.around_replies else self.parts_of(transcript, Goal.SPANS)
            return parts or [Part(transcript.text)]
        if not goal.has_spans:
            return [Part(transcript.text)]
        if self.template.has_marks:
            return marked_parts(transcript)
        return self._derivation.parts(transcript, closes=goal is Goal.TURNS)

    @property
    def around_replies(self) -> tuple[str, str] | None:
        """The markers around the tools' replies that the answers of `Goal.ANSWERS` still hold, if they hold any."""
        return None if self.template.has_marks else self._derivation.around_replies

    @cached_property
    def thinking_switch(self) -> str | None:
        """The variable that would turn thinking on, if the prompt has it off and the template can write reasoning."""

        def prompt(**switch: Any) -> str:
            return self.habits.text([probes.say("user", 1)], self._variables | {"add_generation_prompt": True} | switch)

        names = [name for name in SWITCHES if self.template.mentions(name)]
        if not names or self.habits.think_blocks is ThinkBlocks.FOREIGN:
            return None
        for name in sorted(names, key=lambda name: name not in self._variables):
            on, off = (prompt(**{name: value}) for value in SWITCHES[name])
            if on and prompt() == off != on:
                return name
        return None

    @property
    def switch_turned_off(self) -> str | None:
        """The variable with which the row itself turns thinking off, if it does."""
        return self.thinking_switch if self.thinking_switch in self._variables else None

    @cached_property
    def leaves_reasoning_unlabelled(self) -> bool:
        """Whether it writes a last answer's reasoning outside that answer's spans."""
        answer = {"role": "assistant", "content": "y", "reasoning_content": probes.label(0)}
        try:
            parts = self.parts(self._probe_tools, [{"role": "user", "content": "x"}, answer], Goal.SPANS)
        except Exception:
            return False
        return any(probes.label(0) in part.text and part.answer is None for part in parts)

    @property
    def adds_end_marker(self) -> bool:
        """Whether `Goal.TURNS` writes more than the template does."""
        return not self.template.has_marks and self._derivation.lacks_end_marker


class AfterPrompt(BoundTemplate):
    """Writes the last answer after the prompt that it has at inference, whatever the template then makes of that."""

    @cached_property
    def _plain(self) -> BoundTemplate:
        return BoundTemplate(self.template, self._variables, self.habits, has_tools=self.has_tools, apply=self.apply)

    def parts(self, tools: Tools, messages: list[Message], goal: Goal) -> list[Part]:
        if not goal.has_spans:
            return [Part(_text_of(self.parts(tools, messages, Goal.SPANS)))]
        history, (prompt,) = (self._plain.parts(tools, messages[:-1], each) for each in (Goal.SPANS, Goal.PROMPT))
        if writer := self._variables.get(AFTER_PROMPT):
            whole, (before,) = writer.parts(tools, messages, goal), writer.parts(tools, messages[:-1], Goal.TEXT)
            start = answer_start(_text_of(history), prompt.text, before.text, _text_of(whole))
            answer = [] if start is None else _divided(whole, start)[1]
        else:
            whole = self._plain.parts(tools, messages, goal)
            answer = list(dropwhile(lambda part: part.answer != len(messages) - 1, whole))
        if all(part.answer != len(messages) - 1 for part in answer):
            raise NoSpans("it does not mark each answer separately")
        kept = _common_length(_text_of(history), prompt.text)
        return [*_divided(history, kept)[0], Part(prompt.text[kept:]), *answer]

    def parts_of(self, transcript: Transcript, goal: Goal) -> None:
        return None


def answer_start(history: str, prompt: str, before: str, turn: str) -> int | None:
    """Return where `turn` goes on after the cue with which `prompt` ends, or None if it lacks that.

    The first two texts may be of another template than the last two. `history` and `before` are without the answer.
    """
    if turn.startswith(prompt):
        return len(prompt)
    cue = prompt[_common_length(history, prompt) :]
    # The blanks after `<think>` may come from the data, and an outline has none.
    bare, kept = cue.rstrip(), _common_length(before, turn)
    # A template that ends each question with the answer's opening has no cue, so only `before` shows the place.
    if (found := turn.find(bare, kept)) < 0 or (not bare and kept < len(before)):
        return None
    return found + _common_length(cue, turn[found:])


def _common_length(first: str, second: str) -> int:
    return len(first if second.startswith(first) else commonprefix([first, second]))  # noqa: RUF071


def _text_of(parts: list[Part]) -> str:
    return "".join(part.text for part in parts)


def _divided(parts: list[Part], length: int) -> tuple[list[Part], list[Part]]:
    """Return the parts of the first `length` characters, and those of the rest."""
    for at, (text, answer) in enumerate(parts):
        if length < len(text):
            return [*parts[:at], Part(text[:length], answer)], [Part(text[length:], answer), *parts[at + 1 :]]
        length -= len(text)
    return parts, []
