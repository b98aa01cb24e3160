"""Conversations to text, and to the byte spans that are trained."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from datetime import date
from itertools import pairwise
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import xxhash

from arrowfeed.chat.compat import has_own_method, is_processor, tokenizer_of
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Spans
from arrowfeed.schema.columns.extras import TEMPLATE_VARIABLES
from arrowfeed.schema.examples import Conversations

if TYPE_CHECKING:
    from arrowfeed.chat.session import Session


def has_marks(template: str) -> bool:
    """Whether the template has a `{% generation %}` block. One that is only mentioned in a comment does not count."""
    import jinja2

    try:
        tokens = [token for token in jinja2.Environment().lex(template) if token[1] != "whitespace"]
    except jinja2.TemplateSyntaxError:
        return False
    return any(kind == "block_begin" and name == "generation" for (_, kind, _), (_, _, name) in pairwise(tokens))


def variables_read(processing_class: Any) -> tuple[str, ...]:
    """Those of the variables that a column can set which the chat template, or one of several, mentions."""
    words = set(re.findall(r"\w+", str(processing_class.chat_template)))
    return tuple(name for name in TEMPLATE_VARIABLES if name in words)


class Renderer:
    """Gives the text of `apply_chat_template`. A row that is rejected, or has no messages, gets an empty one.

    `template` is a template or the name of one of the tokenizer's. Calls may come from several threads at once.
    """

    def __init__(self, processing_class: Any, template: str | None = None) -> None:
        self._owner, self._template, self._today = processing_class, template, date.today()
        self._lock = Lock()
        self._started: Session | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderer, (self._owner, self._template), {"_today": self._today}

    @property
    def identity(self) -> str:
        """Changes with everything but the rows that changes the text, unless the renderer `runs_own_code`."""
        import transformers

        own = self._owner.chat_template
        templates = json.dumps([self._template, own if self._template is None or isinstance(own, dict) else None])
        today = self._today.isoformat() if "strftime_now" in templates else None
        # transformers rewrites messages before the template sees them, in ways that change between releases.
        rewriter = [is_processor(self._owner), transformers.__version__]
        parts = [templates, tokenizer_of(self._owner).special_tokens_map, today, rewriter]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())

    @property
    def runs_own_code(self) -> bool:
        """Whether `apply_chat_template` is the user's, so that only its result can show what it does."""
        return has_own_method(self._owner)

    def fit(self, conversations: Conversations, notes: Notes, *, decodes_arguments: bool = False) -> Conversations:
        """Canonical conversations in the form that the template reads."""
        return self._session.fit(conversations, notes, decodes_arguments)

    def with_thinking(self, sides: Sequence[Conversations], notes: Notes) -> Sequence[Conversations]:
        """Turn thinking on where the template has it off by default, and an answer in the loss has reasoning.

        The sides of a pair have one prompt, so they are changed alike.
        """
        return self._session.with_thinking(sides, notes)

    def with_markers_as_text(self, conversations: Conversations, notes: Notes) -> Conversations:
        """Break the template's markers inside messages. Only a `ChatEncoder` can encode the result."""
        return self._session.with_markers_as_text(conversations, notes)

    def spelled(self, conversations: Conversations, row: int) -> list[dict[str, Any]]:
        """One row of fitted conversations as the template is given it."""
        return self._session.spelled(conversations, row)

    def split_turns(
        self, conversations: Conversations, notes: Notes, spare_template: str | None
    ) -> tuple[Conversations, np.ndarray]:
        """Rows in which each trained answer has its context of inference, and the row that each came from."""
        return self._session.split_turns(conversations, notes, spare_template)

    def render(
        self, conversations: Conversations, notes: Notes, *, add_generation_prompt: bool = False
    ) -> pa.LargeStringArray:
        return self._session.render(conversations, notes, add_generation_prompt)

    def render_with_spans(
        self, conversations: Conversations, notes: Notes, *, are_split: bool = False
    ) -> tuple[pa.LargeStringArray, Spans]:
        """`are_split` is for the rows of `split_turns`."""
        return self._session.render_with_spans(conversations, notes, are_split)

    def spans_left_out(self, conversations: Conversations, notes: Notes) -> Spans:
        """Where the answers and the parts of weight 0 lie in the texts that `render` gives."""
        return self._session.spans_left_out(conversations, notes)

    @property
    def _session(self) -> Session:
        # Imported late, because a run that finds its data in the cache renders nothing.
        from arrowfeed.chat.session import Session

        with self._lock:
            self._started = self._started or Session(self._owner, self._template, self._today)
        return self._started
