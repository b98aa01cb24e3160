"""What `apply_chat_template` decides before it runs a template: which one, and with which variables."""

import json
from collections.abc import Iterator
from datetime import date
from functools import cache, lru_cache, partial
from typing import Any

import jinja2
import numpy as np

from arrowfeed.chat.bound import AFTER_PROMPT, AfterPrompt, BoundTemplate
from arrowfeed.chat.compat import has_own_method, is_processor, tokenizer_of
from arrowfeed.chat.compiler.shapes import codes_of
from arrowfeed.chat.habits import Habits
from arrowfeed.chat.template import Template
from arrowfeed.chat.tool_lists import ToolLists
from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import groups_of
from arrowfeed.core.tables import is_valid
from arrowfeed.schema.examples import Conversations

# Arguments of `apply_chat_template` that a row's `chat_template_kwargs` could hold beside the template's variables.
_TOKEN_OPTIONS = frozenset(("max_length", "padding", "sanitize_control_tokens", "tokenizer_kwargs", "truncation"))


class BadKwargs(Exception):
    """A row's `chat_template_kwargs` cannot be honoured."""


class Templates:
    def __init__(self, processing_class: Any, template: str | None, today: date) -> None:
        self._owner, self._tokenizer, self._name = processing_class, tokenizer_of(processing_class), template
        self._variables = {**self._tokenizer.special_tokens_map, "strftime_now": lambda format: today.strftime(format)}
        self._compiled, self.tool_lists = cache(_compiled), ToolLists()
        self._bound = lru_cache(maxsize=1024)(self._bind)
        self._habits = cache(self._new_habits)
        self.choose = lru_cache(maxsize=1024)(self._choose)

    def of_rows(self, conversations: Conversations, notes: Notes) -> np.ndarray:
        """Return each row's template. It is None for a row without messages, and for one whose kwargs are rejected."""
        templates = np.full(len(conversations), None)
        for bound, rows in self.groups(conversations, notes):
            templates[rows] = bound
        return templates

    def groups(
        self, conversations: Conversations, notes: Notes | None = None
    ) -> Iterator[tuple[BoundTemplate, np.ndarray]]:
        """Yield each template with its rows. Rows without messages, and rows whose kwargs are refused, are left out."""
        codes, kwargs = codes_of(conversations.template_kwargs, len(conversations))
        keys = 2 * codes + (0 if conversations.tools is None else is_valid(conversations.tools))
        filled = np.flatnonzero(conversations.lengths > 0)
        chosen: dict[BoundTemplate, list[np.ndarray]] = {}
        for key, places in groups_of(keys[filled]).items():
            try:
                bound = self.choose(kwargs[key // 2], bool(key % 2))
            except BadKwargs as error:
                if notes is not None:
                    notes.reject(filled[places], column="chat_template_kwargs", cause=str(error), fix="remove it")
                continue
            chosen.setdefault(bound, []).append(filled[places])
        for bound, rows in chosen.items():
            yield bound, np.sort(np.concatenate(rows))

    def _choose(self, template_kwargs: str | None, has_tools: bool) -> BoundTemplate:
        kwargs = json.loads(template_kwargs or "{}")
        if options := sorted(_TOKEN_OPTIONS & kwargs.keys()):
            raise BadKwargs(f"{options[0]!r} is an option of the tokenizer, not a variable of the chat template")
        has_tools = kwargs["tools"] is not None if "tools" in kwargs else has_tools
        source = self._source(kwargs.pop("chat_template", self._name), has_tools)
        uses_method = bool(kwargs.get("continue_final_message")) or has_own_method(self._owner)
        # A template reads only the variables that it names, so the others need not tell rows apart.
        read = {name: value for name, value in kwargs.items() if uses_method or name in source or name == AFTER_PROMPT}
        return self._bound(source, json.dumps(read), has_tools, uses_method)

    def _source(self, name: str | None, has_tools: bool) -> Any:
        if not is_processor(self._owner):
            return self._tokenizer.get_chat_template(name, [] if has_tools else None)
        own = self._owner.chat_template  # A processor keeps its default also for rows with tools.
        return own.get(name or "default", name) if isinstance(own, dict) else name or own

    def _new_habits(self, source: str, has_tools: bool) -> Habits:
        return Habits(
            self._compiled(source),
            self._variables,
            has_tools=has_tools,
            prefers_parts=is_processor(self._owner),
            added_tokens=self._tokenizer.get_added_vocab,
        )

    def _bind(self, source: str, kwargs_text: str, has_tools: bool, uses_method: bool) -> BoundTemplate:
        kwargs = json.loads(kwargs_text)
        after_prompt = kwargs.pop(AFTER_PROMPT, False)
        apply = partial(self._apply, {"chat_template": source, "tokenize": False, **kwargs}) if uses_method else None
        habits, variables = self._habits(source, has_tools), self._variables | kwargs
        if isinstance(after_prompt, str):
            variables[AFTER_PROMPT] = self._bound(after_prompt, json.dumps(kwargs), has_tools, uses_method)
        bind = AfterPrompt if after_prompt else BoundTemplate
        return bind(self._compiled(source), variables, habits, has_tools=has_tools, apply=apply)

    def _apply(self, fixed: dict[str, Any], messages: list[Any], **options: Any) -> str:
        return self._owner.apply_chat_template(messages, **(options | fixed))


def _compiled(source: str) -> Template:
    try:
        return Template(source)
    except jinja2.TemplateSyntaxError as error:
        raise DataError(f"Line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None
