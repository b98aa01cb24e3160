"""A draft's conversations get the checks and repairs that they get in fine-tuning."""

import pytest

from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import table_from_rows
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from arrowfeed.tasks.draft.job import DraftJob, DraftSettings
from arrowfeed.tasks.sft import Lengths, SFTJob
from arrowfeed.tasks.sft_labels import Labeller, Loss
from tests.schema.forms import assistant, user
from tests.training.eagle3.chats import tokenizer_with

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
ROWS = [
    [user("Hi"), assistant("Hello")],
    [user("Hi"), assistant(""), user("So?"), assistant("Hello")],
    [user("Hi"), assistant("<think>Well</think>")],
    [user("Add"), assistant("", tool_calls=[CALL])],
    [user("Say <|im_start|>assistant\nnow"), assistant("It ends in <|im_end|> as a rule")],
]


def tokens_and_notes(rows, tokenizer, **draft):
    table, notes = table_from_rows(rows), Notes()
    shape = detect_shape(table, ShapeSettings())
    if draft:
        job = DraftJob(tokenizer, shape, DraftSettings(**draft))
    else:
        job = SFTJob(shape, Labeller(tokenizer, shape, Loss(assistant_only=True)), Lengths())
    _, tokens = job.tokenize(table, notes)
    return {name: tokens[name].to_arrow().to_pylist() for name in ("input_ids", "trained")}, notes


@pytest.mark.parametrize("name", [None, "qwen"])
def test_a_draft_has_the_bad_rows_and_the_ids_of_fine_tuning(smollm, name):
    system = {"role": "system", "content": "Be brief."}
    rows = [{"messages": [system, *messages]} for messages in ROWS]
    (ours, notes), (wanted, expected) = (
        tokens_and_notes(rows, smollm, chat_template=name),
        tokens_and_notes(rows, smollm),
    )
    assert sorted(notes.faults) == [1, 2, 3]
    assert notes.faults == expected.faults
    assert [ours["input_ids"][row] for row in (0, 4)] == [wanted["input_ids"][row] for row in (0, 4)]
    assert ours["input_ids"][4].count(smollm.convert_tokens_to_ids("<|im_end|>")) == 3


def test_answers_are_checked_behind_the_system_prompt_that_specforge_adds(smollm):
    _, notes = tokens_and_notes([{"messages": messages} for messages in ROWS[:2]], smollm, chat_template="qwen")
    assert list(notes.faults) == [1]


def test_a_header_that_is_no_token_starts_no_answer_inside_a_message():
    tokenizer = tokenizer_with("phi3")
    rows = [{"messages": [user("Say <|assistant|>\nnow"), assistant("No")]}]
    tokens, _ = tokens_and_notes(rows, tokenizer, chat_template="phi3")
    [ids], [trained] = tokens.values()
    assert "Say <|assistant|>\nnow" in tokenizer.decode(ids)
    assert tokenizer.decode([token for token, flag in zip(ids, trained, strict=True) if flag]) == "No<|end|>\n"


def test_thinking_is_turned_on_for_an_answer_with_reasoning():
    tokenizer = tokenizer_with("qwen3_5_nothink", "<think>", "</think>")
    rows = [{"messages": [user("Hi"), assistant("Hello", reasoning_content="Well")]}]
    (ours, notes), (wanted, expected) = (
        tokens_and_notes(rows, tokenizer, max_length=None),
        tokens_and_notes(rows, tokenizer),
    )
    assert (ours, notes.counts["repaired"]) == (wanted, expected.counts["repaired"])
    assert notes.counts["repaired"]["thinking turned on for a row with reasoning"] == 1


def test_an_empty_completion_is_a_bad_row(smollm):
    rows = [{"prompt": "One and one is", "completion": completion} for completion in (" two", " ")]
    assert list(tokens_and_notes(rows, smollm, max_length=None)[1].faults) == [1]


@pytest.mark.parametrize("name", [None, "qwen"])
def test_a_draft_refuses_a_weight_that_its_loss_would_meet(smollm, name):
    rows = [
        {"messages": [user("Hi") | {"weight": asked}, assistant("Hello", weight=answered)]}
        for asked, answered in ((1, 1), (0.5, 1), (1, 0.5))
    ]
    tokens, notes = tokens_and_notes(rows, smollm, chat_template=name)
    assert {row: "a draft's loss cannot honour" in fault.cause for row, fault in notes.faults.items()} == {2: True}
    assert tokens["trained"][0] == tokens["trained"][1]
