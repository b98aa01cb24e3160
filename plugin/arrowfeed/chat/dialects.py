"""What `apply_chat_template` decides before it runs a template: which one, and with which variables."""

import json
from datetime import date
from functools import cache, lru_cache, partial
from typing import Any

import jinja2

from arrowfeed.base.errors import DataError
from arrowfeed.chat.dialect import Dialect
from arrowfeed.chat.omissions import Omissions
from arrowfeed.chat.template import Template

# Arguments of `apply_chat_template` that a row's `chat_template_kwargs` could hold beside the template's variables.
_TOKEN_OPTIONS = frozenset(("max_length", "padding", "sanitize_control_tokens", "tokenizer_kwargs", "truncation"))


class BadKwargs(Exception):
    """A row's `chat_template_kwargs` cannot be honoured."""


class Dialects:
    def __init__(self, tokenizer: Any, template: str | None, today: date) -> None:
        self._tokenizer, self._name = tokenizer, template
        self._variables = {**tokenizer.special_tokens_map, "strftime_now": lambda format: today.strftime(format)}
        self._compiled = cache(_compiled)
        self._dialect = lru_cache(maxsize=1024)(self._new_dialect)
        self._omissions = cache(self._new_omissions)
        self.choose = lru_cache(maxsize=1024)(self._choose)

    def _choose(self, template_kwargs: str | None, has_tools: bool) -> tuple[Dialect, Omissions]:
        kwargs = json.loads(template_kwargs or "{}")
        if options := sorted(_TOKEN_OPTIONS & kwargs.keys()):
            raise BadKwargs(f"{options[0]!r} is an option of the tokenizer, not a variable of the chat template")
        has_tools = kwargs["tools"] is not None if "tools" in kwargs else has_tools
        source = self._tokenizer.get_chat_template(kwargs.pop("chat_template", self._name), [] if has_tools else None)
        hosted = bool(kwargs.get("continue_final_message")) or _has_own_method(self._tokenizer)
        # A template reads only the variables that it names, so the others need not tell dialects apart.
        read = {name: value for name, value in kwargs.items() if hosted or name in source}
        return self._dialect(source, json.dumps(read), has_tools, hosted), self._omissions(source, has_tools)

    def _new_omissions(self, source: str, has_tools: bool) -> Omissions:
        return Omissions(Dialect(self._compiled(source), self._variables, has_tools=has_tools).run_probe)

    def _new_dialect(self, source: str, kwargs_text: str, has_tools: bool, hosted: bool) -> Dialect:
        kwargs = json.loads(kwargs_text)
        host = partial(self._host, {"chat_template": source, "tokenize": False, **kwargs}) if hosted else None
        return Dialect(self._compiled(source), self._variables | kwargs, has_tools=has_tools, host=host)

    def _host(self, fixed: dict[str, Any], messages: list[Any], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, **(options | fixed))


def _compiled(source: str) -> Template:
    try:
        return Template(source)
    except jinja2.TemplateSyntaxError as error:
        raise DataError(f"Line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None


def _has_own_method(tokenizer: Any) -> bool:
    return type(tokenizer).apply_chat_template.__module__ != "transformers.tokenization_utils_base"
