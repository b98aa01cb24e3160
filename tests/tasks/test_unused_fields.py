"""The check of the input: each filled field is used or named, and one that a model would learn from is a warning."""

import json
from datetime import date
from decimal import Decimal

import pytest
from datasets import Array2D, Dataset

from arrowfeed import DataError
from tests.schema.dialects import schema
from tests.tasks.checks import call, prepared, say, tokenizer_for

ASK, END = say("user", "Is it low tide?"), say("assistant", "It is.")
CHAT = {"messages": [ASK, END]}
PROSE = "The harbour drains twice a day"


@pytest.fixture(scope="module")
def qwen():
    return tokenizer_for("qwen3")


@pytest.mark.parametrize("as_text", [False, True])
def test_metadata_is_named_with_its_count_at_any_depth_and_gets_no_warning(qwen, as_text):
    meta = {"licence": "Creative Commons Attribution Share Alike 4.0", "scores": [{"judge": "gpt-4o", "value": 7}]}
    row = {
        "messages": [ASK | {"sent": "Mon, 02 Jan 2023 08:00:00 GMT"}, END | {"usage": {"tokens": 3}}],
        "id": "a1b2",
        "url": "https://example.org/tides.png",
        "is_correct": False,
        "meta": json.dumps(meta) if as_text else meta,
        "title": "A list of the tides in the bay",
        "skip_formatting": True,
        "blank": " ",
    }
    outcome = prepared([row, row, CHAT], qwen)
    paths = ["messages.sent", "messages.usage.tokens", "id", "url", "is_correct", "title", "skip_formatting"]
    paths += ["meta.licence", "meta.scores.judge", "meta.scores.value"]
    assert (outcome.report.unused, outcome.warnings) == (dict.fromkeys(paths, 2), [])
    assert "2: meta.scores.judge" in str(outcome.report)


@pytest.mark.parametrize("way", ["file", "packed", "stream", "mixture"])
@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"notes": PROSE}, ["'notes'", "holds text", "`dataset_columns`"]),
        ({"notes": "港口每天两次退潮船只都要等到涨潮"}, ["'notes'", "holds text"]),
        ({"meta": {"a": [{"b": PROSE}]}}, ["'meta'", "holds text"]),
        ({"earlier": [say("user", "hi"), say("assistant", "yo")]}, ["holds messages", '"history": "earlier"']),
        ({"tool_defs": [schema("tide")]}, ["holds tool schemas", '"tools": "tool_defs"']),
        ({"api": json.dumps([schema("tide")["function"]])}, ["holds tool schemas", '"tools": "api"']),
        ({"shot": "pier/001.JPG"}, ["images", '"images": "shot"']),
        ({"ignore": True}, ["'ignore'", "a flag"]),
        ({"use_for_training": "false"}, ["'use_for_training'", "a flag"]),
        ({"split": "test"}, ["'split'", "held out"]),
        ({"tables": "CREATE TABLE tides (id INT, height REAL);"}, ["'tables'", "holds text"]),
        ({"context": f"Is it low tide? It is. {PROSE}."}, ["'context'", "holds text"]),
    ],
    ids=range(12),
)
def test_a_column_that_a_model_would_learn_from_is_a_warning_however_late_it_is_filled(qwen, more, words, way):
    rows = [CHAT | dict.fromkeys(more)] * (1100 if way == "stream" else 40) + [CHAT | more] * 3
    if way == "stream":
        rows = Dataset.from_list(rows).to_iterable_dataset()
    settings = {"packed": {"packing": True, "max_length": 64}, "mixture": {"total_tokens": 100}}.get(way, {})
    assert prepared(rows, qwen, **settings).warned("For 3 rows", *words)


@pytest.mark.parametrize(
    "more",
    [
        {"prompt_text": "Is it  low\ntide?"},
        {"rendered": "### User: Is it low tide?\n### Assistant: It is."},
        {"copy": [ASK, END]},
        {"split": "train", "ignore": False, "train": True},
    ],
    ids=range(4),
)
@pytest.mark.parametrize("message", [END, END | {"id": 7}])
def test_a_column_that_repeats_the_example_or_agrees_with_training_it_is_only_named(qwen, more, message):
    outcome = prepared([{"messages": [ASK, message]} | more], qwen)
    assert outcome.warnings == []
    assert outcome.report.unused.keys() >= more.keys()


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (END | {"scratchpad": PROSE}, ["'scratchpad'", "holds text"]),
        (END | {"extra": {"steps": [PROSE]}}, ["'extra'", "holds text"]),
        (END | {"attachments": ["chart.png"]}, ["'attachments'", "images"]),
        (END | {"mask": 0}, ["'mask'", "a flag", '"weight": 0']),
        (END | {"approved": False}, ["'approved'", "a flag"]),
        (END | {"meta": {"trainable": False}}, ["'meta'", "a flag"]),
        (END | {"content": [{"type": "text", "text": "It is.", "draft": PROSE}]}, ["content.draft", "holds text"]),
        (END | {"tool_calls": [call() | {"why": PROSE}]}, ["tool_calls.why", "holds text"]),
    ],
    ids=range(8),
)
def test_a_key_of_a_message_that_matters_is_a_warning(qwen, message, words):
    assert prepared([CHAT] * 20 + [{"messages": [ASK, message]}], qwen).warned("For 1 rows", *words)


@pytest.mark.parametrize(
    "messages",
    [
        [ASK | {"mask": True}, END],
        [ASK, END | {"toxic": False}],
        [ASK, END | {"approved": False, "weight": 0}, ASK, END],
        [ASK, END | {"reasoning_content": PROSE, "reasoning_details": [{"text": PROSE}]}],
        [ASK, END | {"tool_calls": [call() | {"index": 1}]}],
    ],
    ids=range(5),
)
def test_a_key_that_changes_nothing_is_only_named(qwen, messages):
    outcome = prepared([{"messages": messages}], qwen)
    assert (len(outcome.report.unused), outcome.warnings) == (1, [])


def test_a_key_or_a_variable_that_the_template_reads_is_used(qwen):
    row = {"messages": [ASK, END | {"aside": PROSE}], "chat_template_kwargs": {"persona": "A pilot who knows the bay."}}
    outcome = prepared([row], qwen)
    assert outcome.warned("the variable 'persona'")
    assert outcome.warned("the key 'aside'")
    tokenizer = tokenizer_for("qwen3")
    tokenizer.chat_template = "{{ persona }}{% for m in messages %}{{ m.aside }}{{ m.content }}{% endfor %}"
    outcome = prepared([row], tokenizer)
    assert (outcome.report.unused, outcome.warnings, PROSE in outcome.text()) == ({}, [], True)


def test_the_columns_that_a_trainer_reads_are_used(qwen):
    row = {"chosen": [ASK, END], "rejected": [ASK, say("assistant", "No.")], "margin": 0.5, "critique": PROSE}
    outcome = prepared([row], qwen, "reward")
    assert (outcome.report.unused, outcome.warned("'critique'")) == ({"critique": 1}, True)


def test_a_change_to_an_unused_column_is_noticed_without_tokenizing_again(qwen):
    assert prepared([CHAT | {"notes": "n1"}], qwen).warnings == []
    outcome = prepared([CHAT | {"notes": PROSE}], qwen)
    assert outcome.warned("'notes'")
    assert "tokens from the cache" in str(outcome.report)


def test_an_object_that_is_keyed_by_ids_does_not_fill_the_report(qwen):
    rows = [CHAT | {"votes": {f"user{number}": 1}} for number in range(1000)]
    assert len(prepared(rows, qwen).report.unused) < 250


QUESTION, ANSWER, CONTEXT = "When does the ferry leave?", "At nine.", "The timetable changed on Monday."
USER, ASSISTANT = say("user", QUESTION), say("assistant", ANSWER)
LOOKUP = {"name": "timetable", "arguments": {"route": "harbour"}}
# Model-written layouts that no reader knows. Each has one thing that must not be lost, and a word that names it.
UNKNOWN_LAYOUTS = {
    "speaker and utterance": ({"messages": [{"speaker": "user", "utterance": QUESTION}]}, ANSWER, "speaker"),
    "author objects": (
        {"messages": [{"author": {"role": "user"}, "content": {"parts": [QUESTION]}}]},
        ANSWER,
        "content is an object",
    ),
    "text under message": ({"messages": [{"role": "user", "message": QUESTION}, ASSISTANT]}, QUESTION, "message"),
    "answer under body": ({"messages": [USER, say("assistant", "", body=ANSWER)]}, ANSWER, "empty answer"),
    "numbered roles": ({"messages": [say("0", QUESTION), say("1", ANSWER)]}, ANSWER + "<|im_end|>", "assistant"),
    "agent as a role": ({"messages": [say("customer", QUESTION), say("clerk", ANSWER)]}, "\0", "assistant"),
    "preamble": ({"messages": [USER, ASSISTANT], "preamble": CONTEXT}, CONTEXT, "preamble"),
    "retrieved passages": ({"messages": [USER, ASSISTANT], "hits": [{"score": 1, "body": CONTEXT}]}, CONTEXT, "hits"),
    "passages on a message": ({"messages": [USER | {"sources": [CONTEXT]}, ASSISTANT]}, CONTEXT, "sources"),
    "gold beside a prompt": ({"messages": [USER], "gold": ANSWER}, ANSWER, "another column"),
    "choices beside a request": (
        {"messages": [USER], "result": {"choices": [{"message": ASSISTANT}]}},
        ANSWER,
        "another column",
    ),
    "last answer in a column": (
        {"messages": [USER, say("assistant", "Which one?"), USER], "final": ANSWER},
        ANSWER,
        "final",
    ),
    "calls under actions": ({"messages": [USER, say("assistant", "", actions=[LOOKUP])]}, "timetable", "empty answer"),
    "calls beside a text": (
        {"messages": [USER, say("assistant", "One moment.", invocations=[LOOKUP])]},
        "timetable",
        "invocations",
    ),
    "result on its call": (
        {"messages": [USER, say("assistant", "", tool_calls=[call() | {"output": CONTEXT}]), USER, ASSISTANT]},
        CONTEXT,
        "output",
    ),
    "calls whose words are in the chat": (
        {"messages": [USER, ASSISTANT | {"did": [{"name": "ferry", "args": {"n": 1}}]}]},
        "\0",
        "'did'",
    ),
    "short answer to the last question": ({"messages": [USER, ASSISTANT, USER], "answer": "9"}, "9", "'answer'"),
    "monologue": ({"messages": [USER, ASSISTANT | {"inner_monologue": CONTEXT}]}, CONTEXT, "inner_monologue"),
    "corrected answer": ({"messages": [USER, say("assistant", "At ten.", edited=ANSWER)]}, ANSWER, "edited"),
    "toolbox": ({"messages": [USER, ASSISTANT], "env": {"toolbox": [schema("timetable")]}}, "timetable", "env"),
    "rationale": ({"prompt": [USER], "completion": [ASSISTANT], "rationale": CONTEXT}, CONTEXT, "rationale"),
    "options": ({"prompt": QUESTION, "completion": " B", "options": ["At eight.", ANSWER]}, ANSWER, "options"),
    "short options": ({"prompt": QUESTION, "completion": " B", "choices": ["eight", "nine"]}, "nine", "choices"),
    "body of a titled text": ({"text": "Ferries", "article": CONTEXT}, CONTEXT, "article"),
    "screenshot": ({"messages": [USER | {"screenshot": "s/1.png"}, ASSISTANT]}, "\0", "screenshot"),
    "rejected turn": ({"messages": [USER, ASSISTANT | {"thumbs_down": True}]}, "\0", "thumbs_down"),
    "turns to train by index": ({"messages": [USER, ASSISTANT] * 2, "train_turns": [3]}, "\0", "train_turns"),
    "mask for each message": ({"messages": [USER, ASSISTANT] * 2, "loss_mask": [0, 0, 0, 1]}, "\0", "loss_mask"),
}


@pytest.mark.parametrize("name", UNKNOWN_LAYOUTS)
def test_a_layout_that_no_reader_knows_is_trained_whole_or_its_cause_is_named(qwen, name):
    row, needed, word = UNKNOWN_LAYOUTS[name]
    try:
        outcome = prepared([row], qwen)
    except DataError as error:
        said = str(error)
    else:
        said = word if needed in outcome.text() else " ".join(outcome.warnings)
    assert word in said


def test_columns_of_any_type_are_accounted_for(qwen):
    grid, values = Array2D((2, 2), "int32"), {"day": date(2024, 1, 2), "price": Decimal("1.5"), "raw": b"\xff"}
    data = Dataset.from_list([{"text": "It is.", "weight": [[1, 2], [3, 4]], **values}]).cast_column("weight", grid)
    outcome = prepared(data, qwen)
    assert (outcome.report.unused, outcome.warnings) == (dict.fromkeys(["weight", *values], 1), [])
