"""Every template that TRL ships, against transformers."""

import os
import random
import re
from contextlib import suppress
from functools import cache

import pytest

from arrowfeed.chat.compiler import planner
from arrowfeed.chat.renderer import Renderer, has_marks
from arrowfeed.core.notes import Notes
from tests.chat import awkward
from tests.chat.reference import (
    SHIPPED,
    chat,
    conversations_of,
    expected_spans,
    expected_text,
    fitted_text,
    rendered,
)
from tests.schema.dialects import DIALECTS, conversation, without

SEED = os.environ.get("ARROWFEED_TEST_SEED", "0")
FAMILIES = ("llama3", "qwen2_5", "qwen3", "gemma", "mistral", "phi", "deepseek", "gptoss")
ORDINARY = [
    chat("user: Hi there", "assistant: Hello."),
    chat("user: One?", "assistant: 1", "user: Two?", "assistant: 2"),
    chat(
        "user: One?", "assistant: <think>\nHm.\n</think>\n\n1", "user: Two?", "assistant: <think>\nSo.\n</think>\n\n2"
    ),
    chat("user: One?", {"role": "assistant", "content": "1", "reasoning_content": "Hm."}),
]
TOOL_USE = [awkward.message(random.Random(3), kind, lambda _: "x") for kind in ("user", "caller", "tool", "assistant")]


@pytest.fixture(scope="module")
def renderer_of(smollm):
    """Compiling the templates is most of these tests' time, so they share the renderers."""
    return cache(lambda name: Renderer(smollm, SHIPPED[name]))


@pytest.fixture(autouse=True)
def every_row_is_traced(monkeypatch):
    monkeypatch.setattr(planner, "ENOUGH_ROWS", 1)


def separates_parts(tokenizer, template):
    def text(*parts):
        content = [{"type": "text", "text": part} for part in parts]
        messages = [{"role": role, "content": content} for role in ("user", "assistant")]
        with suppress(Exception):
            return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)

    two = text("a ", "b")
    return two is not None and "'type'" not in two and two != text("a b")


def covered(spans):
    return {position for start, stop in spans for position in range(start, stop)}


def agrees(derived, marked):
    return covered(derived) == covered(marked)


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.slow(every=6)
def test_awkward_conversations_get_the_text_and_spans_of_transformers(smollm, renderer_of, monkeypatch, name):
    template, renderer = SHIPPED[name], renderer_of(name)
    chats, tools, kwargs = zip(*awkward.rows(random.Random(SEED + name), per_shape=5), strict=True)
    texts, spans, notes = rendered(renderer, chats, tools=tools, kwargs=kwargs)
    prompt_notes = Notes()
    prompts = renderer.render(conversations_of(chats, tools, kwargs), prompt_notes, add_generation_prompt=True)
    marked = has_marks(template)
    for row, messages in enumerate(chats):
        options = {"tools": tools[row], **(kwargs[row] or {})}
        for got, faults, prompt in (
            (texts[row], notes.faults, False),
            (prompts[row].as_py(), prompt_notes.faults, True),
        ):
            expected = expected_text(smollm, template, messages, add_generation_prompt=prompt, **options)
            if row not in faults:
                assert got == expected
            elif expected is not None:
                cause = faults[row].cause
                assert "leaves out" in cause or ("which text is the assistant's" in cause and not (marked or prompt))
        if marked and row not in notes.faults:
            assert covered(spans[row]) == covered(expected_spans(smollm, template, messages, **options))

    monkeypatch.setattr(planner.Compiler, "plan", lambda self, group, rows: [("switched off", rows)])
    jinja_texts, jinja_spans, jinja_notes = rendered(renderer, chats, tools=tools, kwargs=kwargs)
    assert (texts, spans, notes.faults) == (jinja_texts, jinja_spans, jinja_notes.faults)


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.slow(every=4)
def test_a_dialect_gets_the_canonical_forms_text_which_is_stocks_unless_a_fit_is_counted(
    smollm, renderer_of, monkeypatch, name
):
    """Each template meets the dialects that `ARROWFEED_TEST_SEED` picks for it."""
    if separates_parts(smollm, SHIPPED[name]):  # Then a text in two parts is another input than the whole text.
        monkeypatch.setattr("tests.schema.dialects.FIRST_PART", 0)
    rng, renderer = random.Random(SEED + name), renderer_of(name)
    for write, choices, absent in rng.sample(list(DIALECTS.values()), 2):
        row = conversation(rng, **choices)
        plain = without(row, *absent)
        (text, _), (plain_text, notes) = (fitted_text(renderer, each) for each in (write(row), plain))
        assert text == plain_text
        if not (notes.faults or notes.counts["repaired"]):
            assert text == expected_text(smollm, SHIPPED[name], plain["messages"], tools=plain["tools"])


@pytest.mark.slow
def test_ordinary_and_reasoning_chats_compile_for_nine_templates_in_ten_and_all_of_the_main_families(renderer_of):
    compiled = {
        name
        for name in SHIPPED
        if rendered(renderer_of(name), ORDINARY)[2].counts["template"]["compiled"] == len(ORDINARY)
    }
    assert len(compiled) >= 0.9 * len(SHIPPED)
    assert {name for name in SHIPPED if name.startswith(FAMILIES)} <= compiled


def test_derived_spans_are_those_of_the_training_templates(smollm, renderer_of):
    """Wherever the two templates write the same text. docs/chat-templates.md explains the exceptions."""
    same, different = set(), set()
    for name in SHIPPED:
        if (training := SHIPPED.get(f"{name}_training")) is None or has_marks(SHIPPED[name]):
            continue
        chats = [*ORDINARY, chat("system: Be brief.", "user: Hi", "assistant: Yo"), TOOL_USE]
        texts, spans, notes = rendered(renderer_of(name), chats)
        for row, messages in enumerate(chats):
            if row not in notes.faults and texts[row] == expected_text(smollm, training, messages):
                agree = agrees(spans[row], expected_spans(smollm, training, messages))
                (same if agree else different).add(name)
    assert len(same) >= 50
    explained = ("nemotron_3", "qwen3_5_nothink", "minicpmv4_7", "gemma4_v10", "diffusion_gemma", "tinyllama")
    assert [name for name in different if not name.startswith(explained)] == []


@pytest.mark.slow
def test_a_training_template_without_its_marks_gets_them_back(smollm):
    same, different = set(), set()
    for name in (name for name in SHIPPED if name.endswith("_training")):
        unmarked = re.sub(r"(\{%-?\s*)generation(?=\s*-?%\})", r"\1if true", SHIPPED[name])
        unmarked = re.sub(r"(\{%-?\s*)endgeneration(?=\s*-?%\})", r"\1endif", unmarked)
        _, (spans,), notes = rendered(Renderer(smollm, unmarked), [ORDINARY[1]])
        if notes.counts["repaired"]["spans derived from the template"]:
            agree = agrees(spans, expected_spans(smollm, SHIPPED[name], ORDINARY[1]))
            (same if agree else different).add(name)
    assert len(same) >= 80
    assert [name for name in different if not name.startswith(("nemotron_3", "tinyllama"))] == []
