"""What examples say, in the same five parts whatever their shape, so that rows of any sources can be compared.

The content of `n` rows is `5 * n` texts. For each row they are its system messages and tools, what is asked, the
earlier answers, the last answer, and what tells it from a row with the same answers: a rejected one, or a label.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.schema.examples import Chats, Conversations, TextPairs, Texts, Tokenized
from arrowfeed.schema.preferences import Labelled, Preferred
from arrowfeed.schema.prompts import shared_messages, split_texts
from arrowfeed.schema.values import TEXT, Reading

PARTS = 5
CONTEXT, PROMPT, *ANSWERS = range(PARTS)

_NEWLINE = pa.scalar("\n", TEXT)


def content_of(examples: Any) -> pa.LargeStringArray:
    parts = _parts(examples)
    rows = len(parts[PROMPT])
    filled = [pa.repeat(pa.scalar("", TEXT), rows) if part is None else part.fill_null("") for part in parts]
    return pa.concat_arrays(filled).take(np.arange(PARTS * rows).reshape(PARTS, rows).T.ravel())


def questions_of(examples: Any) -> pa.LargeStringArray:
    """Of a conversation, the user's first message."""
    if not isinstance(examples, Chats):
        return _parts(examples)[PROMPT]
    conversations = examples.conversations
    is_asked = conversations.has_role("user")
    earlier = offsets_of(is_asked)
    return _joined(conversations, is_asked & (earlier[:-1] == earlier[conversations.offsets[conversations.owners]]))


def _parts(examples: Any) -> list[Any]:
    match examples:
        case Texts(texts):
            return [None, texts, None, None, None]
        case TextPairs(prompts, completions):
            return [None, prompts, None, completions, None]
        case Tokenized(ids, labels, trained):
            trained = trained if labels is None else labels >= 0
            if trained is None or trained.all():
                return _parts(Texts(_as_words(ids)))
            answers = Ragged.from_lengths(ids.values[trained], ids.with_values(trained).count_nonzero())
            return _parts(TextPairs(_as_words(ids), _as_words(answers)))
        case Chats(conversations):
            is_context = conversations.has_role("system") | conversations.has_role("developer")
            is_last = np.arange(len(is_context)) + 1 == conversations.offsets[1:][conversations.owners]
            is_answer = conversations.has_role("assistant")
            context = _lines(_joined(conversations, is_context), conversations.tools)
            chosen = (~is_context & ~is_answer, is_answer & ~is_last, is_answer & is_last)
            return [context, *(_joined(conversations, flags) for flags in chosen), None]
        case Labelled(answers, labels):
            return [*_parts(answers)[:-1], pa.array(labels).cast(TEXT)]
        case Preferred(Chats(chosen), Chats(rejected)):
            own = rejected.after(shared_messages(chosen, rejected))
            return [*_parts(examples.chosen)[:-1], _joined(own, np.ones(len(own.roles), bool))]
    # Reward data may have its prompt inside both answers.
    sides = [_lines(*_parts(side)[PROMPT:-1]) for side in (examples.chosen, examples.rejected)]
    first, second = split_texts(Reading(pa.table(sides[:1], ["text"]), Notes()), *sides)
    return [None, first.prompts, None, first.completions, second.completions]


def _as_words(ids: Ragged) -> pa.LargeStringArray:
    words = pa.LargeListArray.from_arrays(ids.offsets, pa.array(ids.values).cast(TEXT))
    return pc.binary_join(words, pa.scalar(" id", TEXT))


def _joined(conversations: Conversations, chosen: np.ndarray) -> pa.LargeStringArray:
    """For each row, the reasoning, the text and the calls of its chosen messages."""
    columns = (conversations.reasoning, conversations.contents, conversations.extras)
    messages = _lines(*(None if column is None else column.filter(chosen) for column in columns))
    offsets = offsets_of(conversations.count_per_row(chosen))
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, messages), _NEWLINE)


def _lines(*columns: Any) -> pa.LargeStringArray:
    """For each row, those of its texts that are not null."""
    first, *others = (column for column in columns if column is not None)
    for other in others:
        first = pc.coalesce(pc.binary_join_element_wise(first, other, _NEWLINE), first, other)
    return first.fill_null("")
