"""A message in any dialect is read whole, or refused."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import table_from_rows
from arrowfeed.schema import turns
from arrowfeed.schema.messages import read_messages
from arrowfeed.schema.values import Reading
from tests.schema.forms import assistant, user
from tests.schema.test_shapes import call, read

ASK, ARGUMENTS = user("Hi"), {"a": 1}
MCP_IMAGE = {"type": "image", "data": "AA==", "mimeType": "image/png"}


def outcome(*messages):
    """The messages after the question, and the notes."""
    _, (row,), notes = read(table_from_rows([{"messages": [ASK, *messages]}]))
    return row["messages"][1:], notes


def cause(*messages):
    return outcome(*messages)[1].faults[0].cause


def tool(content, **more):
    return {"role": "tool", "content": content, **more}


CALLS = {
    "chat": lambda function: assistant("", tool_calls=[{"type": "function", "function": function}]),
    "legacy": lambda function: assistant("", function_call=function),
    "responses": lambda function: {"type": "function_call", "status": "completed", **function},
    "anthropic": lambda function: assistant([{"type": "tool_use", **function}]),
    "bedrock": lambda function: assistant([{"toolUse": function}]),
    "gemini": lambda function: {"role": "model", "parts": [{"functionCall": function}]},
    "sharegpt": lambda function: {"from": "function_call", "value": json.dumps(function)},
    "langchain": lambda function: assistant([{"type": "tool_call", **function}]),
}


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
@pytest.mark.parametrize("dialect", CALLS)
def test_every_dialect_reads_every_spelling_of_the_arguments(dialect, key):
    assert outcome(CALLS[dialect]({"name": "add", "arguments": {}} | {key: ARGUMENTS}))[0] == [call(ARGUMENTS)]


@pytest.mark.parametrize("dialect", CALLS)
def test_a_call_without_arguments_is_refused_only_if_it_holds_something_else(dialect):
    assert outcome(CALLS[dialect]({"name": "add"}))[0] == [call({})]
    assert "has the key 'params'" in cause(CALLS[dialect]({"name": "add", "params": ARGUMENTS}))


@pytest.mark.parametrize(
    "records",
    [
        [{"text": "one"}, {"text": "two"}],
        [{"json": {"a": 1}}],
        [{"type": "file", "name": "a.txt"}],
        [{"type": "profile", "name": "Ann"}],
        [{"type": "document", "source": "wiki", "title": "Tides"}],
        [{"document": {"title": "Tides"}}],
        [{"type": "image", "url": "a.png", "title": "A pier"}],
        [{"type": "text", "text": "Low.", "url": "a.org"}],
        [{"type": "text", "value": 3}],
        [{"type": "reasoning", "text": "Hm.", "score": 1}],
    ],
    ids=json.dumps,
)
def test_a_tools_records_stay_data(records):
    assert outcome(tool(records))[0] == [tool(records)]
    assert outcome(user([{"type": "tool_result", "content": records}]))[0] == [tool(records)]


@pytest.mark.parametrize(
    "message",
    [
        tool([{"type": "text", "text": "Low.", "annotations": {"priority": 1}}]),
        tool([{"type": "tool_result", "content": "Low."}]),
        user([{"toolResult": {"content": [{"text": "Low."}]}}]),
        {"role": "function", "parts": [{"text": "Low."}]},
    ],
)
def test_a_result_in_parts_is_its_text(message):
    assert outcome(message)[0] == [tool("Low.")]


@pytest.mark.parametrize(
    "message",
    [
        tool([{"type": "text", "text": "See:"}, MCP_IMAGE]),
        tool([{"type": "document", "title": "Tides", "source": {"type": "base64", "data": "AA=="}}]),
        tool([{"type": "image_url", "image_url": {"url": "a.png"}}]),
        user([{"toolResult": {"content": [{"image": {"format": "png"}}]}}]),
        {"role": "user", "parts": [{"text": "See:", "inlineData": {"data": "AA=="}}]},
    ],
)
def test_media_is_never_trained_as_text_or_dropped(message):
    assert "without its data" in cause(message)


def test_the_thought_before_a_sharegpt_call_may_mention_its_closing_tag():
    thought = "I end with `</think>` and then call."
    value = f"<think>\n{thought}\n</think>\n\n" + json.dumps({"name": "add", "arguments": ARGUMENTS})
    assert outcome({"from": "function_call", "value": value})[0] == [call(ARGUMENTS) | {"reasoning_content": thought}]


def test_a_results_text_part_without_its_text_is_refused():
    assert "text is null" in cause(tool([{"type": "text", "text": None}]))


def test_a_part_with_a_text_and_a_call_gives_both():
    part = {"text": "Wait.", "functionCall": {"name": "add", "args": ARGUMENTS}, "thoughtSignature": "AA=="}
    assert outcome({"role": "model", "parts": [part]})[0] == [call(ARGUMENTS, "Wait.")]


@pytest.mark.parametrize(
    "message",
    [
        assistant("", parts=[{"text": "Yo"}]),
        assistant("", value="Yo"),
        {"from": "gpt", "value": "Yo", "content": ""},
        {"from": "gpt", "content": "Yo", "value": ""},
        assistant({"text": "Yo"}),
    ],
)
def test_the_content_is_read_from_the_key_that_is_filled(message):
    assert outcome(message)[0] == [assistant("Yo")]


def test_an_empty_function_call_is_no_call():
    messages, notes = outcome(assistant("Yo", function_call=""))
    assert (messages, notes.faults, notes.counts["repaired"]) == ([assistant("Yo", function_call="")], {}, {})


@pytest.mark.parametrize(("key", "value"), [("loss_mask", 2.0), ("train", "often"), ("loss", 0.37)])
def test_a_loss_key_that_is_no_flag_is_trained_with_a_notice(key, value):
    messages, notes = outcome(assistant("Yo", **{key: value}))
    assert (messages, notes.counts["noticed"]) == ([assistant("Yo")], {turns.UNWEIGHTED[key]: 1})


@pytest.mark.parametrize("failed", [False, True])
def test_a_result_that_is_marked_as_an_error_is_noticed(failed):
    status = "error" if failed else "success"
    for message in (
        user([{"type": "tool_result", "content": "No.", "is_error": failed}]),
        user([{"toolResult": {"content": [{"text": "No."}], "status": status}}]),
        tool("No.", status=status),
    ):
        assert list(outcome(message)[1].counts["noticed"]) == ([turns.FAILED_RESULT] if failed else [])


def test_an_untrained_text_before_a_trained_call_stays_a_turn_of_its_own_with_a_notice():
    calling = {"role": "tool_call", "content": json.dumps({"name": "add", "arguments": ARGUMENTS}), "loss": True}
    messages, notes = outcome(assistant("Wait.", loss=False), calling)
    assert messages == [assistant("Wait.", weight=0), call(ARGUMENTS)]
    assert notes.counts["noticed"] == {turns.TWO_TURNS: 1}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("padded", [False, True])
def test_the_short_cut_for_usual_calls_and_results_reads_as_the_long_way_does(monkeypatch, seed, padded):
    rng = random.Random(seed)

    def message():
        arguments = rng.choice(['{"a": 1}', "[]", '"{}"', "", "{", *[{"a": None, "b": 2**70}, {}, None] * (not padded)])
        call = rng.choice([{"id": "1"}, {}]) | {"function": {"name": "f", "arguments": arguments}}
        choices = {
            "role": ["assistant", "assistant", "tool", "user", "Tool", "function_call"],
            "content": ["", "é", "x", None, *["\ud800", {"a": 1}] * (not padded)],
            "reasoning_content": ["", "so", None],
            "tool_calls": [[call], [call], [call, call], [], None],
            "tool_call_id": ["1", None],
            "name": ["f"],
        }
        return {
            key: rng.choice(own)
            for key, own in choices.items()
            if rng.random() < (0.4, 0.97)[key in ("role", "content")]
        }

    def read():
        conversations = read_messages(reading := Reading(table, notes := Notes()), "messages")
        reading.count()
        rows = [json.dumps(conversations.messages(row)) for row in np.flatnonzero(reading.usable)]
        return rows, {section: counts for section, counts in notes.counts.items() if counts}, notes.faults

    rows = [[message() for _ in range(rng.randint(1, 3))] for _ in range(600)]
    rows = [row for row in rows if seed % 2 or "\\ud800" not in json.dumps(row)]
    table = pa.table({"messages": rows}) if padded else table_from_rows([{"messages": row} for row in rows])
    taken = []
    monkeypatch.setattr(
        "arrowfeed.schema.messages.take_usual", lambda each: taken.append(turns.take_usual(each)) or taken[-1]
    )
    quick = read()
    monkeypatch.setattr("arrowfeed.schema.messages.take_usual", lambda each: None)
    assert quick == read()
    assert sum(map(bool, taken)) > 50
