"""Conversations to text and the spans of their answers, by the markers of a named template.

SpecForge scans the rendered text, and so mistakes a marker inside a message for the template's. A batch in which that
can happen has those rows rendered once more, with their markers disguised as other strings of the same length, and the
scan reads that copy. No conversation is rendered or tokenized once per turn.
"""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.chat.renderer import Renderer
from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans, ranges
from arrowfeed.schema.examples import Conversations
from arrowfeed.schema.values import TEXT
from arrowfeed.tasks.draft import markers
from arrowfeed.tasks.draft.templates import NamedTemplate

_JSON_COLUMNS = ("extras", "tools")


def render_with_markers(
    conversations: Conversations, renderer: Renderer, template: NamedTemplate, notes: Notes
) -> tuple[pa.LargeStringArray, Spans]:
    texts = renderer.render(conversations, notes)
    scanned = Ragged.from_strings(texts)
    both = (template.header, template.end)
    if len(quoting := _rows_quoting(conversations, both)):
        disguised = Ragged.from_strings(renderer.render(_disguised(conversations.take(quoting), both), Notes()))
        # A template that itself looks for a marker in a message may give another length. Then the real text is read.
        aligned = np.flatnonzero(disguised.lengths == scanned.lengths[quoting])
        rows, values = quoting[aligned], scanned.values.copy()
        values[ranges(scanned.offsets[rows], scanned.lengths[rows])] = disguised.take(aligned).values
        scanned = scanned.with_values(values)
        notes.repaired("marker inside a message", len(rows))
    spans = markers.answers(scanned, *both)
    return texts, spans if conversations.trained is None else _trained_only(spans, conversations, notes)


def own_markers(renderer: Renderer) -> tuple[str, str]:
    """The header and the end marker of an earlier answer, as the tokenizer's own template writes them."""
    roles = pa.array(["user", "assistant"] * 2, TEXT)
    probe = Conversations(offsets=np.array([0, 4]), roles=roles, contents=pa.array(list("①②③④"), TEXT))
    texts, spans = renderer.render_with_spans(probe, Notes())
    if len(spans.rows):
        text = texts[0].as_py().encode()
        end = text[spans.starts[0] : spans.stops[0]].decode().partition("②")[2]
        between = text[: spans.starts[0]].decode().partition("①")[2]
        if (header := between.removeprefix(end).lstrip()) and end:
            return header, end
    raise DataError(
        "The tokenizer's template does not show where answers start and end in preformatted text. "
        "Give the conversations as messages, or install SpecForge and set chat_template to one of its names."
    )


def _rows_quoting(conversations: Conversations, strings: tuple[str, ...]) -> np.ndarray:
    def found(name: str) -> np.ndarray:
        column = getattr(conversations, name)
        return np.empty(0, np.int64) if column is None else markers.holding(column, [_as_in(name, s) for s in strings])

    messages = np.concatenate([found(name) for name in ("contents", "reasoning", "extras")])
    return np.union1d(np.searchsorted(conversations.offsets, messages, side="right") - 1, found("tools"))


def _disguised(conversations: Conversations, strings: tuple[str, ...]) -> Conversations:
    for name in ("contents", "reasoning", *_JSON_COLUMNS):
        for string in strings:
            if (column := getattr(conversations, name)) is not None:
                column = pc.replace_substring(column, _as_in(name, string), _as_in(name, _disguise(string)))
                conversations = replace(conversations, **{name: column})
    return conversations


def _disguise(marker: str) -> str:
    """Changing the case of its letters keeps a marker's length, and how templates trim or escape it."""
    return "".join(character.swapcase() if character.isascii() else character for character in marker)


def _as_in(column: str, string: str) -> str:
    return json.dumps(string, ensure_ascii=False)[1:-1] if column in _JSON_COLUMNS else string


def _trained_only(spans: Spans, conversations: Conversations, notes: Notes) -> Spans:
    """Without the answers that must stay out of the loss. In a row with such answers, each needs its own span."""
    assert conversations.trained is not None
    assistant = conversations.has_role("assistant")
    matched = np.bincount(spans.rows, minlength=len(conversations)) == conversations.count_per_row(assistant)
    notes.reject(
        np.flatnonzero(~matched & (conversations.count_per_row(assistant & ~conversations.trained) > 0)),
        column=None,
        cause="some answers must stay out of the loss, but the template's markers do not tell the answers apart",
        fix="leave chat_template out, to use the tokenizer's own",
    )
    kept = np.ones(len(spans.rows), bool)
    kept[matched[spans.rows]] = conversations.trained[assistant & np.repeat(matched, conversations.lengths)]
    return markers.only(spans, kept)
