"""A template together with the variables that it is given."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import jinja2

from arrowfeed.chat import probes
from arrowfeed.chat.derivation import Derivation, NoSpans, parts_by_prefixes
from arrowfeed.chat.marks import Part, marked_parts
from arrowfeed.chat.template import Message, Template, Tools, Transcript


class Goal(Enum):
    TEXT = "the text"
    PROMPT = "the text and the generation prompt"
    SPANS = "the text and its trained parts"


class Dialect:
    """Rows that differ only in their messages and in which tools they have share one, and so share its probes.

    `host` is the tokenizer's `apply_chat_template`, where that does more than run the template.
    """

    def __init__(
        self, template: Template, variables: dict[str, Any], *, has_tools: bool, host: Callable[..., str] | None = None
    ) -> None:
        self.template, self.host, self._variables = template, host, variables
        self.run_probe = partial(self.run, probes.TOOLS if has_tools else None)
        self._derivation = Derivation(self.run_probe, variables.get("eos_token"))

    def run(
        self, tools: Tools, messages: list[Message], prompt: bool, bound: jinja2.Template | None = None
    ) -> Transcript:
        variables = {"tools": tools, "documents": None, **self._variables, "add_generation_prompt": prompt}
        return self.template.run(messages, variables, bound)

    def prompts(self, goal: Goal) -> bool:
        return goal is Goal.PROMPT or bool(self._variables.get("add_generation_prompt"))

    def parts(self, tools: Tools, messages: list[Message], goal: Goal) -> list[Part]:
        """One row, by Jinja."""
        prompt = self.prompts(goal)
        hosted = self.host(messages, tools=tools, add_generation_prompt=prompt) if self.host else None
        if hosted is not None and goal is not Goal.SPANS:
            return [Part(hosted)]
        transcript = self.run(tools, messages, prompt)
        if hosted is not None and hosted != transcript.text:
            raise NoSpans("`apply_chat_template` changes what it writes")
        return self.parts_of(transcript, goal) or parts_by_prefixes(partial(self.run, tools), messages, transcript.text)

    def parts_of(self, transcript: Transcript, goal: Goal) -> list[Part] | None:
        """None where one run of the template does not show the spans."""
        if goal is not Goal.SPANS:
            return [Part(transcript.text)]
        return marked_parts(transcript) if self.template.has_marks else self._derivation.parts(transcript)
