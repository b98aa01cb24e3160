"""Conversations to text, and to the byte spans that are trained."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from transformers.utils.chat_template_utils import render_jinja_template

from arrowfeed.base.notes import Notes
from arrowfeed.base.spans import Spans
from arrowfeed.sources.conversations import Conversations


class Renderer:
    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self._tokenizer, self._template = tokenizer, template

    @property
    def identity(self) -> str:
        parts = [self._template, self._tokenizer.chat_template, self._tokenizer.special_tokens_map]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())

    def render(
        self, conversations: Conversations, notes: Notes, *, add_generation_prompt: bool = False
    ) -> pa.LargeStringArray:
        return self._render(conversations, notes, add_generation_prompt, False)[0]

    def render_with_spans(self, conversations: Conversations, notes: Notes) -> tuple[pa.LargeStringArray, Spans]:
        return self._render(conversations, notes, False, True)

    def _render(
        self, conversations: Conversations, notes: Notes, prompt: bool, with_spans: bool
    ) -> tuple[pa.LargeStringArray, Spans]:
        texts, spans = [""] * len(conversations), []
        for row in np.flatnonzero(conversations.lengths):
            try:
                texts[row], found = self._row(conversations, row, prompt, with_spans)
            except Exception as error:
                notes.reject([row], column=None, cause=f"the chat template fails: {error}", fix="correct the row")
                continue
            notes.count("template", "Jinja: not compiled", 1)
            spans += [(row, *(len(texts[row][:end].encode()) for end in span)) for span in found]
        return pa.array(texts, pa.large_string()), Spans(*np.array(spans, np.int64).reshape(-1, 3).T.copy())

    def _row(self, conversations: Conversations, row: int, prompt: bool, with_spans: bool) -> tuple[str, list]:
        messages = [{k: v for k, v in m.items() if v is not None} for m in conversations.messages(row)]
        tools = conversations.tools_of(row)
        template = self._tokenizer.get_chat_template(self._template, tools)
        options = {"tools": tools, "chat_template": template, **self._tokenizer.special_tokens_map}
        options.update(conversations.template_kwargs_of(row))

        def text(count: int, prompt: bool) -> str:
            return render_jinja_template([messages[:count]], add_generation_prompt=prompt, **options)[0][0]

        if not with_spans:
            return text(len(messages), prompt), []
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if re.search(r"\{%-?\s*generation\s*-?%\}", template):
            (whole,), (spans,) = render_jinja_template([messages], return_assistant_tokens_mask=True, **options)
        else:
            whole, spans = text(len(messages), False), [(len(text(k, True)), len(text(k + 1, False))) for k in turns]
        if conversations.trained is not None:
            trained = conversations.trained[conversations.offsets[row] :]
            spans = [span for span, turn in zip(spans, turns, strict=True) if trained[turn]]
        return whole, spans
