"""Conversations as the Renderer takes them, and what transformers makes of them."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from transformers.utils import chat_template_utils

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import offsets_of
from arrowfeed.core.tables import table_from_rows
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from tests.support import is_at_least

SHIPPED = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
}


def shipped(name):
    if name not in SHIPPED and not is_at_least("trl", 1, 21):
        pytest.skip(f"this release of TRL does not ship the template {name}")
    return SHIPPED[name]


def chat(*turns):
    """From `"role: content"` strings and whole messages."""
    return [
        dict(zip(("role", "content"), turn.split(": ", 1), strict=True)) if isinstance(turn, str) else turn
        for turn in turns
    ]


def conversations_of(chats, tools=None, kwargs=None, trained=None):
    messages = [message for messages in chats for message in messages]

    def column(values):
        return pa.array(values, pa.large_string()) if any(value is not None for value in values) else None

    def as_json(values):
        return column([json.dumps(value) if value else None for value in values or []])

    def extras(message):
        own = ("role", "reasoning_content") + (() if isinstance(message["content"], list) else ("content",))
        return {key: value for key, value in message.items() if key not in own}

    return Conversations(
        offsets=offsets_of(np.array([len(messages) for messages in chats], np.int64)),
        roles=pa.array([message["role"] for message in messages], pa.large_string()),
        contents=pa.array(
            [m["content"] if isinstance(m["content"], str) else None for m in messages], pa.large_string()
        ),
        reasoning=column([message.get("reasoning_content") for message in messages]),
        extras=as_json([extras(message) for message in messages]),
        tools=as_json(tools),
        template_kwargs=as_json(kwargs),
        weights=None if trained is None else np.array(trained, np.float32),
    )


def rendered(renderer, chats, **columns):
    """The texts, each row's spans in characters, and the notes."""
    notes = Notes()
    texts, spans = renderer.render_with_spans(conversations_of(chats, **columns), notes)
    texts.validate(full=True)
    texts, by_row = texts.to_pylist(), [[] for _ in chats]
    for row, start, stop in zip(spans.rows, spans.starts, spans.stops, strict=True):
        by_row[row].append(tuple(len(texts[row].encode()[:end].decode()) for end in (start, stop)))
    return texts, by_row, notes


def fitted_text(renderer, row):
    """One row of a file, read, fitted and rendered, and the notes."""
    table, notes = table_from_rows([row]), Notes()
    conversations = detect_shape(table, ShapeSettings()).read(table, notes).conversations
    return renderer.render(renderer.fit(conversations, notes), notes)[0].as_py(), notes


def trained_texts(renderer, messages, **columns):
    (text,), (spans,), notes = rendered(renderer, [messages], **columns)
    assert not notes.faults
    return [text[start:stop] for start, stop in spans]


_NEED_PARTS = {template for name, template in SHIPPED.items() if name.startswith(("idefics", "llava", "smolvlm"))}


def in_parts(messages):
    return [
        each | {"content": [{"type": "text", "text": each["content"]}]}
        if isinstance(each.get("content"), str)
        else each
        for each in messages
    ]


def with_reasoning_aliases(messages):
    """Early releases of transformers do not give a template the reasoning under the name that it reads."""
    if is_at_least("transformers", 5, 27):
        return messages
    return [
        {"thinking": each["reasoning_content"]} | each if each.get("reasoning_content") is not None else each
        for each in messages
    ]


def expected_text(tokenizer, template, messages, **options):
    """None where the template fails."""
    messages = with_reasoning_aliases(in_parts(messages) if template in _NEED_PARTS else messages)
    try:
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    except Exception:
        return None


def expected_spans(tokenizer, template, messages, **options):
    """In characters, which `apply_chat_template` only shows as a mask over tokens."""
    probe = [{"role": "user", "content": None}]
    if expected_text(tokenizer, "{{ messages[0].content is defined }}", probe) == "False":
        messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
    messages = with_reasoning_aliases(in_parts(messages) if template in _NEED_PARTS else messages)
    variables = {**tokenizer.special_tokens_map, **options}
    _, (spans,) = chat_template_utils.render_jinja_template(
        [messages], chat_template=template, return_assistant_tokens_mask=True, **variables
    )
    return [(start, stop) for start, stop in spans if start < stop]
