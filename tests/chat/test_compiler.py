"""What is compiled equals Jinja, and what is not understood is left to it."""

import random
from collections import Counter

import pytest

from arrowfeed.chat.batch import BY_TURN
from arrowfeed.chat.compiler import planner
from arrowfeed.chat.renderer import Renderer
from arrowfeed.chat.template import Template
from arrowfeed.core.notes import Notes
from tests.chat import awkward
from tests.chat.reference import SHIPPED, chat, conversations_of, expected_text, rendered, shipped

# Each is the body of a template in which `a` and `b` are the contents of two messages.
COMPILED = [
    "{{ a | trim }}|{{ a.strip('a\n') }}|{{ a.lstrip() }}|{{ a.rstrip(' ') }}|{{ a | trim('b') }}|{{ a.strip('') }}",
    "{{ (' ' + a + ' ' + b + '\n') | trim }}|{{ (a ~ 1 ~ none ~ b).lstrip('1a') }}",
    "{{ a.split('a') | join('+') }}|{{ a.split('\n\n', 1)[-1] }}|{{ a.split(sep='b', maxsplit=0) | length }}",
    "{{ 'ab' in a }} {{ 'b<' in a + '<' + a }} {{ '' in a }} {{ a in ['a', 'b', 1] }} {{ a not in ('',) }}",
    "{{ a == b }} {{ a != 'a' }} {{ '' == a }} {{ a == none }} {{ 'x' + a == 'xa' }} {{ [a] == [b] }}",
    "{{ a.startswith(('a', ' ')) }} {{ (a + 'b').startswith('ab') }} {{ ('a' + a).startswith('aa ') }}",
    "{{ a.endswith('a') }} {{ (a + 'b').endswith('ab') }} {{ ('b' + a).endswith('ba') }} {{ a.endswith('') }}",
    "{{ (a + 'b').removeprefix('ab') }}|{{ ('x' + a).removeprefix('xa') }}|{{ a.removesuffix('a') }}",
    "{{ a[1:] }}|{{ a[:-1] }}|{{ a[::-1] }}|{{ ('xy' + a)[1:] }}|{{ ('xy' + a)[3:] }}|",
    "{{ a[0] }}|{{ a[-1] is defined }}|{{ a[2] }}",
    "{{ a | length > 0 }} {{ a | length == 2 }} {{ 3 > a | length }} {{ (a + 'é') | count <= 2 }} {{ not a | length }}",
    "{{ a | upper }}{{ a.lower() }}{{ a | capitalize }}{{ a.title() }}",
    "{{ a | replace('a', 'é') }}{{ a.replace('', '.') }}",
    "{{ a | tojson }}{{ {'k': [a, 1], 'a': b} | tojson(indent=2, sort_keys=true) }}{{ a | tojson(true) | safe }}",
    "{{ a or 'none' }}|{{ a and b }}|{{ a | default('d', true) }}|{{ 'y' if a + b else 'n' }}|{{ a | string }}",
    "{{ a is string }} {{ a is mapping }} {{ a is iterable }} {{ a is sequence }} {{ a is none }} {{ a is number }}",
    "{{ a.text is defined }} {{ a['type'] is defined }} {{ a.pieces }}{{ '{0.pieces}'.format(a) }}",
    "{{ messages | selectattr('content') | map(attribute='content') | map('trim') | join(', ') }}",
    "{{ messages | selectattr('content', 'equalto', 'a') | list | length }}",
    "{{ {'B': a, 'a': b} | dictsort | first | last }}",
    "{% macro twice(x) %} {{ x }}{{ x }} {% endmacro %}{% set t %}{{ twice(a) }}{% endset %}{{ t | trim }}",
    "{% set ns = namespace(t='') %}{% for m in messages if m.content %}{% set ns.t = ns.t + m.content %}"
    "{% if 'a' in m.content %}{% break %}{% endif %}{{ loop.last }}{% else %}-{% endfor %}{{ ns.t }}",
    "{% filter trim %} {{ a }}{% endfilter %}{% with a = b %}{{ a }}{% endwith %}{{ '<' | safe }}",
]
LEFT_TO_JINJA = [
    "{{ messages }}",
    "{{ '<' | safe + a }}",
    "{{ a | safe + '<' }}",
    "{{ a | safe | string + '<' }}",
    "{{ '%s!' % a }}",
    "{{ '{}'.format(a) }}",
    "{{ '-'.join([a, b]) }}",
    "{{ a | length }}",
    "{{ a * 2 }}",
    "{{ a < b }}",
    "{{ a in 'a b' }}",
    "{{ a in b }}",
    "{{ {'a': 1}[a] }}",
    "{{ a.split() }}",
    "{{ a.find('a') }}",
    "{{ a.startswith('a', 1) }}",
    "{{ a | int }}",
    "{{ a | e }}",
    "{{ a | indent }}",
    "{{ a | attr('pieces') }}",
    "{{ a is lower }}",
    "{{ [a, b] | map('trim') | sort | join }}",
    "{{ [a] | random }}",
    "{% for character in a %}{{ character }}.{% endfor %}",
    "{% autoescape true %}{{ a ~ '<' }}{% endautoescape %}",
]
FORBIDDEN = [
    "{{ a.__class__.__name__ }}",
    "{{ a['__class__'].__name__ }}",
    "{{ a.strip.__self__.upper() }}",
    "{{ a.strip._function() }}",
    "{{ a._ask(a) }}",
    "{{ a.pieces[0] }}",
    "{{ a.apply(range) }}",
    "{{ (a | length)._text.strip() }}",
    "{{ '{0.__class__.__name__}'.format(a) }}",
    "{{ messages.pop() }}",
    "{{ messages[0].update(role='system') }}",
    "{{ {'clear': 1}.clear() }}",
    "{{ strftime_now.__closure__[0] }}",
    "{{ range(10 ** 6) | length }}",
]


@pytest.fixture(scope="module")
def pairs():
    rng = random.Random(0)
    alphabet = ["a", "a", "b", " ", "\n", "\n\n", "\u3000", "\x1c", "ß", "日", "<", '"', "\0"]
    texts = ["".join(rng.choices(alphabet, k=rng.randint(0, 4))) for _ in range(300)]
    return [chat(f"user: {a}", f"assistant: {b}") for a, b in zip(texts[::2], texts[1::2], strict=True)]


@pytest.fixture
def runs(monkeypatch):
    """The length of each conversation that a template is run on, traces and probes included."""
    lengths, run = [], Template.run
    monkeypatch.setattr(
        Template, "run", lambda self, messages, *rest: lengths.append(len(messages)) or run(self, messages, *rest)
    )
    return lengths


def render_body(tokenizer, body, chats):
    template = "{% set a, b = messages[0].content, messages[1].content %}" + body
    template += "{% for message in messages %}{{ message.content }}{% endfor %}"
    notes = Notes()
    texts = Renderer(tokenizer, template).render(conversations_of(chats), notes).to_pylist()
    return texts, [expected_text(tokenizer, template, messages) for messages in chats], notes


@pytest.mark.parametrize("body", COMPILED)
def test_an_operation_on_messages_is_compiled_exactly(smollm, pairs, body):
    texts, expected, notes = render_body(smollm, body, pairs)
    assert texts == expected
    assert notes.counts["template"] == {"compiled": len(pairs)}


@pytest.mark.parametrize("body", LEFT_TO_JINJA)
def test_an_operation_without_a_kernel_is_left_to_jinja(smollm, pairs, body):
    texts, expected, notes = render_body(smollm, body, pairs[:30])
    assert texts == expected
    assert all(label.startswith("Jinja: the template ") for label in notes.counts["template"])


@pytest.mark.parametrize("body", FORBIDDEN)
def test_what_the_sandbox_forbids_fails_as_it_does_in_transformers(smollm, pairs, body):
    _, expected, notes = render_body(smollm, body, pairs[:3])
    assert expected == [None] * 3
    assert sorted(notes.faults) == [0, 1, 2]


def test_plans_are_kept_between_batches(smollm, runs):
    renderer = Renderer(smollm, SHIPPED["qwen3"])
    rendered(renderer, [chat("user: a", "assistant: b"), chat("user: a", "assistant: <think>b</think>c")])
    runs.clear()
    _, _, notes = rendered(renderer, [chat("user: x", "assistant: <think>y</think>z"), chat("user: x", "assistant: y")])
    assert runs == []
    assert notes.counts["template"] == {"compiled": 2}


def test_shared_tools_are_rendered_once_although_the_calls_differ(smollm, runs):
    rng = random.Random(0)
    kinds = ("user", "caller", "tool", "assistant")
    chats = [
        [awkward.message(rng, kind, lambda rng: str(rng.random())) | {"content": "x"} for kind in kinds]
        for _ in range(200)
    ]
    renderer = Renderer(smollm, SHIPPED["qwen3_training"])
    rendered(renderer, chats[:20], tools=[awkward.TOOLS] * 20)
    runs.clear()
    texts, _, _ = rendered(renderer, chats, tools=[awkward.TOOLS] * 200)
    assert runs == []
    assert texts == [
        expected_text(smollm, SHIPPED["qwen3_training"], messages, tools=awkward.TOOLS) for messages in chats
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_training"])
def test_a_long_conversation_is_run_once_for_its_text_and_once_for_its_losses(smollm, runs, name):
    _, (spans,), _ = rendered(Renderer(smollm, shipped(name)), [chat("user: q", "assistant: a") * 110])
    assert len(spans) == 110
    assert [length for length in runs if length > 20] == [220, 220]


def test_rows_that_each_have_their_own_shape_are_mostly_not_traced(smollm, runs):
    rng = random.Random(0)
    chats = [chat(*rng.choices(["user: q", "assistant: a"], k=20)) for _ in range(400)]
    texts, _, notes = rendered(Renderer(smollm, shipped("smollm2_training")), chats)
    assert texts == [expected_text(smollm, shipped("smollm2_training"), messages) for messages in chats]
    assert notes.counts["template"][BY_TURN] >= 360
    assert 2 * 400 <= Counter(runs)[20] <= 2 * 400 + 8  # Each row, its outline, and the guard's samples.


def test_a_common_shape_is_compiled_when_the_ration_is_spent(smollm, monkeypatch):
    monkeypatch.setattr(planner, "FIRST_RATION", -1000)
    chats = [chat("user: q", "assistant: a")] * planner.ENOUGH_ROWS + [chat("user: q")]
    _, _, notes = rendered(Renderer(smollm), chats)
    assert notes.counts["template"] == {"compiled": planner.ENOUGH_ROWS, "Jinja: too few rows have this shape": 1}


def test_formulas_are_limited(smollm, pairs):
    body = "{% for number in range(600) %}{{ number | string in a }}{% endfor %}"
    texts, expected, notes = render_body(smollm, body, pairs[:2])
    assert texts == expected
    assert notes.counts["template"] == {"Jinja: the template treats messages in too many ways": 2}
