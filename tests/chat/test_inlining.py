"""A template's inlined code gives what transformers' sandbox gives, errors included."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils import chat_template_utils

from arrowfeed.chat import inlining
from arrowfeed.chat.batch import BY_TURN, FAILED_GUARD
from arrowfeed.chat.compiler import planner
from arrowfeed.chat.renderer import Renderer
from arrowfeed.chat.template import Template
from arrowfeed.core.notes import Notes
from tests.chat import awkward
from tests.chat.reference import (
    SHIPPED,
    chat,
    conversations_of,
    expected_spans,
    expected_text,
    rendered,
    shipped,
    trained_texts,
)

VALUES = [
    *("", " a B ", 0, 1.5, None, True, [], ["b", "A"], {}),
    {"b": 1, "A": None, "items": 2, "key": {"key": " x"}, "get": 3, "a b": 4, "{0}": 5, "first": 6},
]
# `x` is each of the values, and also undefined.
BODIES = [
    "{{ x.key }}|{{ x['key'] }}|{{ x.absent is defined }}|{{ x['a b'] }}|{{ x['{0}'] }}|{{ x['get'] is number }}",
    "{{ x.key.key }}",
    "{{ x.absent.other }}",
    "{{ x['absent'] + 1 }}",
    "{{ x['items'] is number }}|{{ x.items is callable }}|{{ x['keys'] is callable }}",
    "{{ x.get('b') }}{{ x.get('absent', 2) }}{{ x.items() | list }}{{ x.keys() | list }}{{ x.values() | list }}",
    "{{ x.strip() }}{{ x.split(sep=' ', maxsplit=1) }}{{ x.startswith((' ', 'a')) }}{{ x.replace('a', 'b').lower() }}",
    "{{ x.strip(1, 2) }}",
    "{{ x.split(*[' ']) }}{{ x.split(**{'sep': 'a'}) }}",
    "{{ x.pop('b') }}",
    "{{ x.__class__ }}",
    "{{ x | trim }}|{{ x | upper }}|{{ x | string }}|{{ x | safe | trim + '<' }}",
    "{{ x | length }}",
    "{{ x | dictsort }}{{ x | dictsort(true) }}",
    "{{ x | items | list }}{% for k, v in x | items %}{{ loop.length }}{{ k }}{% endfor %}",
    "{{ x | tojson }}{{ x | tojson(indent=1) }}{{ [x, 'é'] | tojson(true) }}{{ [x] | tojson(ensure_ascii=false) }}",
    "{{ x is mapping }}{{ x is string }}{{ x is none }}{{ x is not defined }}{{ not x is none }}{{ 1 is none }}",
    "{{ (x or 1) is none }}{{ (x if x) is defined }}{{ x | safe is string }}",
    "{% for y in x %}{{ loop.index }}{{ loop.first }}{{ loop.last }}{{ loop.previtem }}{{ loop.nextitem }}{% endfor %}",
    "{% for y in [1, 2] if x %}{{ loop.revindex }}{{ loop.cycle('a', 'b') }}{% else %}-{% endfor %}{{ loop }}",
    "{% for k, v in x.items() %}{{ loop.index0 }}{{ loop.last }}{{ loop.length }}{{ loop.nextitem }}{% endfor %}",
    "{% for y in range(2) %}{% for z in [1] %}{{ loop.last }}{% endfor %}{{ loop.previtem + 1 }}{% endfor %}",
    "{% for y in [[[]], []] recursive %}{{ loop.index }}{{ loop(y) }}{% endfor %}",
    "{% for i in [0, 1, 2, -1, -3, true, 'b', none] %}{{ x[i] }}|{% endfor %}{{ ['a'][x] }}",
    "{% macro f(a, b=a is defined, c=c is defined) %}{{ b }}{{ c }}{% endmacro %}{{ f() }}{{ f(x) }}",
    "{% macro f(loop) %}{{ loop.first }}{% endmacro %}{{ f(x) }}",
    "{% set ns = namespace(a=x, self=1) %}{% set ns.b = 2 %}{{ ns.a }}{{ ns['b'] }}{{ ns.c is defined }}{{ ns }}",
    "{% set ns = namespace(items=x) %}{% set ns.get = 1 %}{{ ns.items }}{{ ns.get }}{{ ns.__dict__ }}",
    "{% set ns = namespace(x) %}{% set ns.a = 1 %}{{ ns.b }}",
    "{% set ns = namespace() %}{% set ns._a = x %}",
    "{% set make = namespace %}{{ make({'a': x}).a }}",
    "{% set x.a = 1 %}",
    "{% macro f(a, b=a, c=3) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ f(x) }}{{ f(1, c=x) }}{{ f(c=1, a=x) }}{{ f() }}",
    "{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}",
    "{% macro f(a) %}{% endmacro %}{{ f(1, a=2) }}",
    "{% macro f(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1, x, class=2) }}",
    "{% macro f() %}{{ caller(x) }}{% endmacro %}{% call(a) f() %}{{ a }}{% endcall %}",
    "{% macro f(a) %}1{% endmacro %}{% macro g(a, b) %}2{% endmacro %}{% set f = g %}{{ f(1, 2) }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(2) }}",
    "{% if x %}{% macro f() %}1{% endmacro %}{% endif %}{{ f() }}",
    "{% set ns = namespace(n=0) %}{% macro up() %}{% set ns.n = ns.n + 1 %}{{ ns.n }}{% endmacro %}"
    "{% macro f(a, b) %}{{ a }}{{ b }}{% endmacro %}{{ f(b=up(), a=up()) }}",
    "{{ range(x) | list }}",
    "{% if x %}{% macro dict(a) %}own{% endmacro %}{% endif %}{{ dict(a=1) }}",
    "{% set d = {'function': 1} %}{{ d | tojson }}{% set d.a %}b{% endset %}{{ d | tojson }}",
    "{% set range = x %}{{ range(1) }}",
    "{% generation %}{% set y = x %}{{ y }}{% endgeneration %}{{ y is defined }}",
]


def outcome(render, variables):
    try:
        return render(variables)
    except Exception as error:
        return type(error), str(error) if type(error).__name__ == "UndefinedError" else None


@pytest.mark.parametrize("body", BODIES)
def test_each_inlined_step_is_the_sandboxes_for_values_of_every_type(body):
    plain, theirs = Template(body), chat_template_utils._compile_jinja_template(body)
    for variables in [{}, *({"x": value} for value in VALUES)]:
        for ours in (plain, plain.inlined):
            text = outcome(lambda given, ours=ours: ours.run([], given).text, variables)
            assert text == outcome(theirs.render, variables)


def agent_rows(rng, count):
    def tool():
        properties = {f"p{rng.randrange(99)}": {"type": rng.choice(["string", "integer"])} for _ in range(3)}
        parameters = {"type": "object", "properties": properties, "required": list(properties)[1:]}
        return {"type": "function", "function": {"name": "f", "description": text(), "parameters": parameters}}

    def text():
        return rng.choice(["é ", "\n", '"', "x"]) + str(rng.random())

    def step(number):
        function = {"name": "f", "arguments": {f"p{rng.randrange(99)}": text(), "n": [rng.random(), None]}}
        call = {"id": f"call{number:05}", "type": "function", "function": function}
        answer = {"role": "assistant", "content": "", "reasoning_content": text(), "tool_calls": [call]}
        return [answer, {"role": "tool", "content": text(), "tool_call_id": call["id"]}]

    chats = [
        chat("user: q", *(each for number in range(rng.randint(1, 9)) for each in step(number)), "assistant: a")
        for _ in range(count)
    ]
    return chats, [[tool(), tool()] for _ in chats]


AGENT_TEMPLATES = ["qwen3", "qwen3_5_think", "gptoss", "gemma4", "glm4moe"]


@pytest.mark.parametrize("name", AGENT_TEMPLATES)
def test_agent_rows_ask_the_sandbox_under_a_tenth_as_often_as_in_transformers(smollm, monkeypatch, name):
    asked = []

    def counted(method):
        return lambda *args, **kwargs: asked.append(method) or method(*args, **kwargs)

    for method in ("getattr", "getitem", "call"):
        monkeypatch.setattr(SandboxedEnvironment, method, counted(getattr(SandboxedEnvironment, method)))
    source, (chats, tools) = shipped(f"{name}_training"), agent_rows(random.Random(0), 10)
    template = Template(source).inlined
    for messages, own in zip(chats, tools, strict=True):
        template.run(messages, {"tools": own})
    ours = len(asked)
    for messages, own in zip(chats, tools, strict=True):
        expected_text(smollm, source, messages, tools=own)
    assert 10 * ours < len(asked) - ours


@pytest.mark.parametrize("name", AGENT_TEMPLATES)
def test_agent_rows_that_share_no_shape_get_the_text_and_spans_of_transformers(smollm, name):
    template, (chats, tools) = shipped(f"{name}_training"), agent_rows(random.Random(name), 30)
    texts, spans, notes = rendered(Renderer(smollm, template), chats, tools=tools)
    assert notes.counts["template"] == {BY_TURN: 30}
    for row, messages in enumerate(chats):
        aliased = [
            each | {"thinking": each["reasoning_content"]} if "tool_calls" in each else each for each in messages
        ]
        assert texts[row] == expected_text(smollm, template, aliased, tools=tools[row])
        assert spans[row] == expected_spans(smollm, template, aliased, tools=tools[row])


def with_wrong_json(tojson):
    return lambda value, *arguments, **keywords: tojson(value, True)


def with_calls_unseen(self, key):
    return "None" if key == "tool_calls" else f"environment.getitem({{0}}, {key!r})"


FAULTS = {
    "a filter writes other text": lambda patch: patch.setattr(inlining, "_with_one_encoder", with_wrong_json),
    "a loop counts from 1": lambda patch: patch.setitem(inlining._LOOP_ATTRIBUTES, "index0", "{0}.index0 + 1"),
    "calls vanish, so rows would be rejected": lambda patch: patch.setattr(
        inlining._Generator, "_value_at", with_calls_unseen
    ),
    "the text is right, but not the spans": lambda patch: patch.setattr(
        inlining._Generator, "visit_CallBlock", lambda self, node, frame: self.blockvisit(node.body, frame)
    ),
    "the code raises": lambda patch: patch.setitem(inlining._TESTS, "string", ("1 / 0", "dict")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_inlining_is_caught_and_the_rows_get_the_result_of_plain_jinja(smollm, monkeypatch, fault):
    template, (chats, tools) = shipped("qwen3_training"), agent_rows(random.Random(0), 60)
    scored = np.array([message["role"] == "assistant" for messages in chats for message in messages])
    conversations = replace(conversations_of(chats, tools), scored=scored)
    FAULTS[fault](monkeypatch)
    texts, spans = Renderer(smollm, template).render_with_spans(conversations, notes := Notes())
    assert (notes.counts["template"], notes.faults) == ({FAILED_GUARD: 60}, {})
    for row, (messages, text) in enumerate(zip(chats, texts.to_pylist(), strict=True)):
        assert text == expected_text(smollm, template, messages, tools=tools[row])
        own = spans.where(spans.rows == row)
        trained = [text.encode()[start:stop].decode() for start, stop in zip(own.starts, own.stops, strict=True)]
        assert trained == [text[slice(*span)] for span in expected_spans(smollm, template, messages, tools=tools[row])]


def test_the_guard_samples_a_kind_of_message_that_only_a_late_batch_has_in_one_row(smollm, monkeypatch):
    monkeypatch.setattr(inlining, "_with_one_encoder", with_wrong_json)
    monkeypatch.setattr(planner, "FIRST_RATION", -1000)
    renderer = Renderer(smollm, SHIPPED["qwen3"])
    chats = [chat("user: q", "assistant: a") * turns for turns in range(1, 20)]
    assert rendered(renderer, chats)[2].counts["template"] == {BY_TURN: 19}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"q": "é"}}}]}
    chats[15] = [*chats[15], *chat("user: q", call)]
    texts, _, notes = rendered(renderer, chats)
    assert notes.counts["template"] == {FAILED_GUARD: 19}
    assert texts == [expected_text(smollm, SHIPPED["qwen3"], messages) for messages in chats]


@pytest.mark.parametrize(("body", "path"), [("", "compiled"), ("{{ messages[0].content | length }}", "Jinja: ")])
def test_plans_and_the_fallback_use_no_inlined_code(smollm, monkeypatch, body, path):
    monkeypatch.delattr("arrowfeed.chat.template.inline")
    template, chats = body + SHIPPED["qwen3_training"], [chat("user: q", "assistant: a")] * 200
    texts, _, notes = rendered(Renderer(smollm, template), chats)
    assert texts == [expected_text(smollm, template, chats[0])] * 200
    assert [label.startswith(path) for label in notes.counts["template"]] == [True]


def test_one_batch_can_hold_rows_of_a_common_shape_and_rare_ones(smollm):
    chats, tools = agent_rows(random.Random(0), 30)
    chats, tools = (
        [*[chats[0]] * 40, *chats[1:], chat("user: q", "assistant: a")],
        [*[awkward.TOOLS] * 40, *tools[1:], None],
    )
    texts, _, notes = rendered(Renderer(smollm, SHIPPED["qwen3"]), chats, tools=tools)
    assert texts == [
        expected_text(smollm, SHIPPED["qwen3"], row, tools=own) for row, own in zip(chats, tools, strict=True)
    ]
    assert notes.counts["template"] == {"compiled": 41, BY_TURN: 29}


def test_tools_that_rows_of_many_shapes_share_are_serialized_once(smollm, monkeypatch):
    chats, tools = agent_rows(random.Random(0), 60)
    written, encode = [], json.JSONEncoder.encode
    monkeypatch.setattr(json.JSONEncoder, "encode", lambda self, value: written.append(value) or encode(self, value))
    texts, _, _ = rendered(Renderer(smollm, SHIPPED["qwen3"]), chats, tools=[tools[0]] * 60)
    assert written.count(tools[0][0]) <= 3  # Once for the rows, and twice for the guard's sample.
    assert texts == [expected_text(smollm, SHIPPED["qwen3"], messages, tools=tools[0]) for messages in chats]


BY_INDEX = (
    "{% for i in range(messages | length) %}<{{ messages[i].role }}>NUMBER{{ messages[i].content }}"
    "{{ messages[i].tool_calls | tojson if messages[i].tool_calls }}<end>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)


@pytest.mark.parametrize("numbered", [False, True])
def test_a_template_that_loops_over_indices_gets_its_spans_from_prefixes(smollm, numbered):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    messages = chat("user: q", *[call, "tool: r"] * 20)
    trained = trained_texts(Renderer(smollm, BY_INDEX.replace("NUMBER", "{{ i }}" * numbered)), messages)
    answer = '[{"function": {"name": "f", "arguments": {}}}]<end>'
    assert trained == [str(2 * at + 1) * numbered + answer for at in range(20)]


@pytest.mark.parametrize("turns", [5, 7])
def test_an_end_marker_that_a_distant_message_turns_on_is_part_of_each_answer(smollm, turns):
    template = (
        "{% set ns = namespace(on=false) %}{% for i in range(messages | length) %}{% set m = messages[i] %}"
        "{% set ns.on = ns.on or m.content == 'q1' %}<{{ m.role }}>{{ m.content }}"
        "{{ '<eot>' if m.role == 'assistant' and ns.on }}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    messages = chat(*(turn for at in range(turns) for turn in (f"user: q{at}", f"assistant: a{at}")))
    assert trained_texts(Renderer(smollm, template), messages) == [f"a{at}" + "<eot>" * (at > 0) for at in range(turns)]
