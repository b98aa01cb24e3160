"""Every filled key that a reader drops is listed, and a part's loss flag is kept."""

import json

import pytest
from datasets import Dataset

from arrowfeed import prepare_dataset
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import table_from_rows
from arrowfeed.schema import repairs
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from arrowfeed.schema.values import Reading
from tests.schema.forms import FORMS, assistant, table_in, user
from tests.support import SMOLLM

ASK = user("Hi")


def read(table, **settings):
    reading = Reading(table, Notes(), takes_images=True)
    return detect_shape(table, ShapeSettings(**settings)).read_into(reading).conversations, reading


def read_after_question(*messages):
    return read(table_from_rows([{"messages": [ASK, *messages]}]))


def text(value, /, **more):
    return {"type": "text", "text": value, **more}


@pytest.mark.parametrize(
    ("message", "path"),
    [
        (assistant([text("Yo", note="x")]), "content.note"),
        (assistant([text("Yo", value="x")]), "content.value"),
        (assistant([{"type": "thinking", "thinking": [text("Hm", note="x")]}]), "content.thinking.note"),
        (assistant([{"type": "tool_use", "name": "f", "input": {"a": 1}, "note": "x"}]), "content.note"),
        (assistant([{"toolUse": {"name": "f", "input": {"a": 1}, "note": "x"}}]), "content.toolUse.note"),
        (user([{"type": "tool_result", "content": [text("Yo", citations="x")]}]), "content.content.citations"),
        (user([{"type": "image_url", "image_url": {"url": "a.png", "detail": "x"}}]), "content.image_url.detail"),
        ({"role": "model", "parts": [{"functionCall": {"name": "f"}, "note": "x"}]}, "parts.note"),
        (assistant("", function_call={"name": "f", "arguments": "{}", "note": "x"}), "function_call.note"),
        ({"type": "function_call", "name": "f", "arguments": "{}", "id": "x"}, "id"),
        ({"type": "ai", "data": {"content": "Yo", "additional_kwargs": {"note": "x"}}}, "data.additional_kwargs.note"),
        ({"step_id": "x", "source": "agent", "message": "Yo"}, "step_id"),
        ({"from": "function_call", "value": '{"name": "f", "arguments": {}, "why": "x"}'}, "value.why"),
        (user("More") | {"train": "x"}, "train"),
    ],
)
def test_a_dropped_key_is_listed_with_its_path(message, path):
    assert read_after_question(message)[1].left_out == [(0, f"messages.{path}", "x")]


def test_keys_that_are_empty_used_or_handed_on_are_not_listed():
    parts = [text("Yo", citations=[], note=""), {"type": "tool_use", "id": "1", "name": "f", "input": {"a": {"b": 1}}}]
    assert read_after_question(assistant(parts, mood="calm"))[1].left_out == []


@pytest.mark.parametrize("form", FORMS)
def test_the_row_is_named_in_every_form(form, tmp_path):
    rows = [{"messages": [user([text("Hi")]), assistant([text("Yo", **more)])]} for more in ({}, {"cached": False})]
    assert read(table_in(form, rows, tmp_path))[1].left_out == [(1, "messages.content.cached", False)]


def test_the_keys_of_a_wrapper_and_of_system_blocks_are_listed():
    request = {"messages": [ASK, assistant("Yo")], "temperature": 0, "system": [text("Be brief.", note="x")]}
    _, reading = read(table_from_rows([{"request": request}]), columns={"messages": "request"})
    assert reading.left_out == [(0, "request.temperature", 0), (0, "request.system.note", "x")]


def flags_of(*messages):
    conversations, reading = read_after_question(*messages)
    assert (reading.notes.faults, reading.left_out) == ({}, [])
    texts = [[text, weight] for kind, text, weight in conversations.stretches(1) if kind == "text"]
    return texts or None, conversations.trained is None


@pytest.mark.parametrize("flag", [{"train": False}, {"weight": 0}, {"loss_mask": "0"}])
def test_a_part_with_a_flag_of_zero_is_not_trained(flag):
    parts = [text("No.", **flag), text(" Yes", weight=1), text(".")]
    assert flags_of(assistant(parts)) == ([["No.", False], [" Yes.", True]], True)
    assert flags_of(assistant(parts[1:])) == (None, True)
    assert flags_of(assistant(parts[:1])) == (None, False)
    assert flags_of(assistant(parts, weight=0)) == (None, False)


@pytest.mark.parametrize(
    ("answer", "counted"),
    [
        (assistant("Yo", weight=0), 1),
        (assistant([text("No.", weight=0), text(" Yes.")]), 1),
        (assistant("No. Yes.", train_detail=[{"begin_offset": 3, "end_offset": 7, "train": True}]), 1),
        (assistant([text("", weight=0), text("Yes.")]), 0),
    ],
)
def test_a_row_with_untrained_text_is_counted_once_under_one_label(answer, counted):
    rows = [{"messages": [ASK, answer, ASK, assistant("Bye")]}, {"messages": [ASK, assistant("Bye")]}]
    report = prepare_dataset(
        Dataset.from_dict({"messages": [json.dumps(row["messages"]) for row in rows]}), SMOLLM
    ).report
    weights = {label: count for label, count in report.repaired.items() if "weight" in label}
    assert weights == ({repairs.WEIGHT: 1} if counted else {})


def test_flags_outlive_the_join_with_a_call():
    call = {"type": "function_call", "name": "f", "arguments": "{}"}
    assert flags_of(assistant([text("No.", train=False), text("Yes.")]), call)[0] == [["No.", False], ["Yes.", True]]


def test_ranges_include_their_ends_and_leave_the_rest_untrained():
    ranges = [{"begin_offset": 0, "end_offset": 2, "train": False}, {"begin_offset": 3, "end_offset": 7, "train": True}]
    assert flags_of(assistant("No. Yes. So.", train_detail=ranges))[0] == [
        ["No.", False],
        [" Yes.", True],
        [" So.", False],
    ]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (assistant([text("Yo", weight=-0.5)]), "a part's weight is -0.5"),
        (assistant("Yo", train_detail=[{"begin_offset": 5, "end_offset": 9, "train": True}]), "text of 2 characters"),
    ],
)
def test_a_flag_that_cannot_be_followed_is_a_bad_row(message, cause):
    assert cause in read_after_question(message)[1].notes.faults[0].cause
