"""Whatever a template leaves out is counted by name."""

import itertools
import random
import re

import pytest

from arrowfeed.chat import losses
from arrowfeed.chat.renderer import Renderer
from arrowfeed.core.notes import Notes
from tests.chat.reference import chat, conversations_of, fitted_text, rendered, shipped
from tests.chat.test_fitting import ASK, END, call, calling, result
from tests.schema import dialects

THINKING = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nLow."}
REASONED = END | {"reasoning_content": "Hm."}
TWO_CALLS = calling(call({"a": "Tide?"}), call({"a": "Tide?"}, "wind"))


def loop(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def calls(body):
    return loop("{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}" + body + "{% endfor %}")


def noticed(tokenizer, template, messages, **columns):
    template = template if "{" in template else shipped(template)
    text, notes = fitted_text(Renderer(tokenizer, template), {"messages": messages, **columns})
    assert text
    return list(notes.counts["noticed"])


@pytest.mark.parametrize(
    ("template", "messages", "label"),
    [
        ("gptoss", [ASK, TWO_CALLS], losses.CALLS_LEFT_OUT),
        ("deepseek_r1_distill", [ASK, calling(call({}))], losses.CALLS_LEFT_OUT),
        ("llama3_1", [ASK, calling(call({}), content="Wait.")], losses.BESIDE_CALL_LEFT_OUT),
        ("llama3_1", [ASK, REASONED], losses.REASONING_LEFT_OUT),
        ("llama3_1", [ASK, REASONED, ASK, END], losses.REASONING_LEFT_OUT),
        ("deepseek_r1_distill", [ASK, THINKING], losses.REASONING_LEFT_OUT),
        ("qwen3", [ASK, THINKING, ASK, END], losses.CONTEXT_REASONING_LEFT_OUT),
        ("gptoss", [ASK, REASONED, ASK, END], losses.CONTEXT_REASONING_LEFT_OUT),
        ("qwen3", [ASK, END | {"content": "So<think>Hm.</think>Low."}], losses.TEXT_LEFT_OUT),
        (calls(""), [ASK, calling(call({"a": "Tide?"}))], losses.ARGUMENTS_LEFT_OUT),
        (
            calls("{{ c.function.arguments.values() | first }}"),
            [ASK, calling(call({"a": 1, "b": 2}))],
            losses.ARGUMENTS_LEFT_OUT,
        ),
        (
            calls("{% for k, v in c.function.arguments.items() if v %}{{ k }}{{ v }}{% endfor %}"),
            [ASK, calling(call({"a": False}))],
            losses.ARGUMENTS_LEFT_OUT,
        ),
        ("gemma4", [ASK, calling(call('["Tide?"]'))], losses.ARGUMENTS_LEFT_OUT),
        (loop("{{ m.content.split('NOTE:')[0] }}"), chat("user: Hi NOTE: more"), losses.TEXT_LEFT_OUT),
        (loop("{{ m.content[:100] }}"), chat("user: " + "long " * 30), losses.TEXT_LEFT_OUT),
        (loop("{{ m.content.split('\\n')[-1] }}"), chat("user: one\ntwo"), losses.TEXT_LEFT_OUT),
    ],
    ids=itertools.count(),
)
def test_a_part_that_is_left_out_is_named(smollm, template, messages, label):
    assert noticed(smollm, template, messages) == [label]


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        ("qwen3", [ASK, TWO_CALLS, result("1"), result("2"), THINKING]),
        ("qwen3", [ASK, END | {"content": "<think>\n\n</think>\n\nLow."}, ASK, END]),
        ("llama3_1", [ASK, END | {"reasoning_content": " ", "language": "en", "finish_reason": "stop"}]),
        ("qwen3", [ASK, calling(call('["Tide?"]')), END | {"additional_kwargs": {"refusal": None}}]),
        (loop("{{ m.content[:100] }}"), [ASK, END]),
        (loop("{{ m.content | upper | tojson }}"), chat('user: say "é"\n')),
    ],
    ids=itertools.count(),
)
def test_nothing_is_noticed_where_nothing_is_lost(smollm, template, messages):
    assert noticed(smollm, template, messages) == []


def test_tools_unknown_keys_and_unknown_roles_are_named(smollm):
    assert noticed(smollm, "llama3", [ASK, END], tools=[dialects.schema("tide")]) == [losses.TOOLS_LEFT_OUT]
    assert "the key 'thought'" in noticed(smollm, "qwen3", [ASK, END | {"thought": "Hm."}])[0]
    assert "the role 'critic'" in noticed(smollm, "llama3", [ASK, *chat(" critic : Hm"), END])[0]


@pytest.mark.parametrize(
    "more", [{"parts": [{"text": "High."}]}, {"value": "High."}, {"additional_kwargs": {"reasoning_content": "Hm."}}]
)
def test_a_text_under_a_second_key_is_named(smollm, more):
    assert f"the key {min(more)!r}" in noticed(smollm, "qwen3", [ASK, END | more])[0]


@pytest.mark.parametrize(
    ("name", "ids", "warns"), [("qwen3", "ba", True), ("qwen3", "ab", False), ("gemma4_v10", "ba", False)]
)
def test_results_out_of_order_are_noticed_where_only_their_order_links_them_to_the_calls(smollm, name, ids, warns):
    calls = calling(call({}, id="a"), call({}, "wind", id="b"))
    messages = [ASK, calls, *(result("3", tool_call_id=id) for id in ids), END]
    assert noticed(smollm, name, messages) == [losses.OUT_OF_ORDER] * warns


def test_answers_in_a_row_that_the_template_merges_are_refused_with_the_advice_to_join_them(smollm):
    renderer, messages = Renderer(smollm, shipped("gemma4_v10")), [ASK, END, calling(call({})), result("3"), END]
    *_, notes = rendered(renderer, [messages], trained=[True, False, True, True, True])
    assert notes.faults[0].fix.startswith("make one turn, with one loss flag")


def test_a_template_that_keeps_only_recent_turns_rejects_just_the_long_rows(smollm):
    notes, template = Notes(), "{% for m in messages[-6:] %}{{ m.content }}{% endfor %}"
    Renderer(smollm, template).render(conversations_of([[ASK, END] * 3, [ASK, END] * 4]), notes)
    assert [(row, "leaves out message 1" in fault.cause) for row, fault in notes.faults.items()] == [(1, True)]


def test_rows_are_counted_one_by_one_and_once(smollm):
    notes, renderer = Notes(), Renderer(smollm, shipped("qwen3"))
    batch = conversations_of([[ASK, END, ASK, END], [ASK, THINKING, ASK, THINKING], [ASK, THINKING]] * 50)
    for _ in range(2):
        renderer.render(batch, notes)
    assert notes.counts["noticed"] == {losses.CONTEXT_REASONING_LEFT_OUT: 50}


@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "glm4moe", "llama3_1", "deepseekv3", "phi4_mini", "smollm2"],
)
def test_a_row_is_noticed_or_refused_exactly_when_one_of_its_words_is_missing(smollm, monkeypatch, name):
    numbers, renderer, rng, outcomes = itertools.count(), Renderer(smollm, shipped(name)), random.Random(name), set()
    monkeypatch.setattr(dialects, "words", lambda rng: f"w{next(numbers)}w")
    for _ in range(25):
        row = {"messages": dialects.conversation(rng, reasons=rng.random() < 0.5)["messages"]}
        text, notes = fitted_text(renderer, row)
        missing = [word for word in re.findall(r"w\d+w", str(row)) if word not in text]
        assert bool(missing) == bool(notes.faults or notes.counts["noticed"]), row
        outcomes.add(bool(missing))
    assert outcomes == {False, True}
