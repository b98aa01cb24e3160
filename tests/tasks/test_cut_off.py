"""An answer that was cut off is a bad row only where the loss would teach it."""

import pytest
from datasets import Dataset

from arrowfeed import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import table_from_rows
from arrowfeed.regenerate.chats import read_chats
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from arrowfeed.tasks.draft.masks import AnswerMasker
from tests.schema.forms import assistant, user
from tests.tasks.checks import prepared, tokenizer_for

ASK, CUT, WHOLE = user("Hi"), assistant("It is", finish_reason="length"), assistant("Low.")
CONTINUED = {"messages": [ASK, CUT, user("Go on"), WHOLE]}


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_for("qwen2_5")


@pytest.mark.parametrize(
    "message",
    [
        CUT,
        {"type": "message", "status": "incomplete", **assistant("It is")},
        {"type": "function_call", "status": "incomplete", "name": "f", "arguments": "{}"},
        assistant([{"type": "text", "text": "It is"}], type="message", stop_reason="max_tokens"),
        {"role": "model", "parts": [{"text": "It is"}], "finishReason": "MAX_TOKENS"},
        {"type": "ai", "content": "It is", "response_metadata": {"finish_reason": "length"}},
        {"type": "ai", "content": "It is", "finish_reason": "length"},
        {"type": "ai", "data": {"content": "It is"}, "finish_reason": "length"},
        {"index": 0, "message": assistant("It is"), "finish_reason": "length"},
    ],
)
def test_every_format_can_say_so(message, tokenizer):
    with pytest.raises(DataError, match="an answer is incomplete"):
        prepared([{"messages": [ASK, message]}], tokenizer)


@pytest.mark.parametrize(
    ("kind", "row", "settings"),
    [
        ("sft", CONTINUED, {}),
        ("sft", {"prompt": CONTINUED["messages"][:3], "completion": [WHOLE]}, {"completion_only_loss": False}),
        ("dpo", {"prompt": [ASK], "chosen": [CUT], "rejected": [WHOLE]}, {}),
        ("kto", {"prompt": [ASK], "completion": [CUT], "label": True}, {}),
        ("kto", {"prompt": [ASK], "completion": [WHOLE], "label": True, "finish_reason": "length"}, {}),
    ],
)
def test_it_is_refused_in_the_loss(kind, row, settings, tokenizer):
    with pytest.raises(DataError, match=r"is incomplete, since its finish_reason is 'length'|was cut off"):
        prepared([row], tokenizer, kind, **settings)


@pytest.mark.parametrize(
    ("kind", "row", "settings"),
    [
        ("sft", CONTINUED, {"last_turn_only": True}),
        ("sft", {"messages": [ASK, CUT | {"weight": 0}, user("Go on"), WHOLE]}, {}),
        ("sft", {"prompt": CONTINUED["messages"][:3], "completion": [WHOLE]}, {}),
        ("dpo", {"prompt": [ASK], "chosen": [WHOLE], "rejected": [CUT]}, {}),
        ("dpo", {"chosen": CONTINUED["messages"], "rejected": [*CONTINUED["messages"][:3], CUT]}, {}),
        ("reward", {"chosen": [ASK, WHOLE], "rejected": [ASK, CUT]}, {}),
        ("kto", {"prompt": [ASK], "completion": [CUT], "label": False}, {}),
        ("kto", {"prompt": [ASK], "completion": [WHOLE], "label": False, "finish_reason": "length"}, {}),
    ],
)
def test_it_is_kept_anywhere_else(kind, row, settings, tokenizer):
    assert len(prepared([row, row], tokenizer, kind, **settings).rows) == 2


@pytest.mark.parametrize(("last_turn_only", "bad"), [(False, [0, 1]), (True, [1])])
def test_a_draft_is_not_trained_on_it(last_turn_only, bad, tokenizer):
    table, notes = table_from_rows([CONTINUED, {"messages": [ASK, CUT]}]), Notes()
    chats = detect_shape(table, ShapeSettings()).read(table, notes)
    AnswerMasker(tokenizer, None, preformatted=False, last_turn_only=last_turn_only).fit(chats, notes)
    assert list(notes.bad_rows()) == bad


def test_regenerate_asks_for_a_new_answer_in_its_place():
    (chat,) = read_chats(Dataset.from_list([{"messages": [ASK, CUT]}]), None, "error")
    assert chat.first_prompt() == {"messages": [ASK]}
