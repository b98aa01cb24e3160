"""Conversations to text, and to the byte spans that are trained."""

from __future__ import annotations

import json
from datetime import date
from itertools import pairwise
from threading import Lock
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import xxhash

from arrowfeed.base.notes import Notes
from arrowfeed.base.spans import Spans
from arrowfeed.sources.conversations import Conversations

if TYPE_CHECKING:
    from arrowfeed.chat.batch import Batch
    from arrowfeed.chat.compiler import Compiler
    from arrowfeed.chat.dialects import Dialects


def has_marks(template: str) -> bool:
    """Whether the template has a `{% generation %}` block. One that is only mentioned in a comment does not count."""
    import jinja2

    try:
        tokens = [token for token in jinja2.Environment().lex(template) if token[1] != "whitespace"]
    except jinja2.TemplateSyntaxError:
        return False
    return any(kind == "block_begin" and name == "generation" for (_, kind, _), (_, _, name) in pairwise(tokens))


class Renderer:
    """Gives the text of `apply_chat_template`. A row that is rejected, or has no messages, gets an empty one.

    `template` is a template or the name of one of the tokenizer's. Calls may come from several threads at once.
    """

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self._tokenizer, self._template, self._today = tokenizer, template, date.today()
        self._lock = Lock()
        self._state: tuple[Dialects, Compiler] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderer, (self._tokenizer, self._template), {"_today": self._today}

    @property
    def identity(self) -> str:
        """Changes with everything but the rows that changes the text."""
        import transformers

        tokenizer = self._tokenizer
        own = tokenizer.chat_template
        templates = json.dumps([self._template, own if self._template is None or isinstance(own, dict) else None])
        today = self._today.isoformat() if "strftime_now" in templates else None
        # transformers rewrites messages before the template sees them, in ways that change between releases.
        host = [type(tokenizer).apply_chat_template.__qualname__, transformers.__version__]
        parts = [templates, tokenizer.special_tokens_map, today, host]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())

    def render(
        self, conversations: Conversations, notes: Notes, *, add_generation_prompt: bool = False
    ) -> pa.LargeStringArray:
        return self._batch(conversations, notes).texts(add_generation_prompt)

    def render_with_spans(self, conversations: Conversations, notes: Notes) -> tuple[pa.LargeStringArray, Spans]:
        return self._batch(conversations, notes).texts_and_spans()

    def _batch(self, conversations: Conversations, notes: Notes) -> Batch:
        # Imported late, because a run that finds its data in the cache renders nothing.
        from arrowfeed.chat.batch import Batch
        from arrowfeed.chat.compiler import Compiler
        from arrowfeed.chat.dialects import Dialects

        with self._lock:
            self._state = self._state or (Dialects(self._tokenizer, self._template, self._today), Compiler())
        return Batch(*self._state, conversations, notes)
