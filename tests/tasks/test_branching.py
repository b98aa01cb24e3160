"""Split conversations: each answer's context is the served one, and abridged rows give the tokens of whole ones."""

import random
import re
from functools import cache

import numpy as np
import pytest

from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import table_from_rows
from arrowfeed.engine.job import Run
from arrowfeed.engine.steps import tokenize, whole_window
from arrowfeed.hosts.tokenizer import training_template
from arrowfeed.schema import repairs
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from arrowfeed.tasks import branching
from arrowfeed.tasks.sft import Lengths, SFTJob
from arrowfeed.tasks.sft_labels import Labeller, Loss
from arrowfeed.tasks.tokenizing import Tokenizing
from tests.chat.reference import SHIPPED, shipped
from tests.support import sentence, small_tokenizer

MARKER = re.compile(r"<\|[\w]+\|?>|<\w+\|>|<｜[^<>\s]+｜>|</?(?:think|tool_call|assistant|user)>|\[/?INST\]")
REASONING = [name for name, text in SHIPPED.items() if re.search("think|reason", text) and "_training" not in name]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "f",
            "description": "F",
            "parameters": {
                "type": "object",
                "properties": {"x": {"type": "string", "description": "X"}},
                "required": ["x"],
            },
        },
    }
]
LOSSES = {
    "true": Loss(assistant_only=True, split_turns=True),
    "auto": Loss(split_turns="auto"),
    "auto, answers only": Loss(assistant_only=True, split_turns="auto"),
}


@cache
def with_markers():
    """As a real model's does, it has a token for each marker of its template."""
    tokenizer = small_tokenizer()
    tokenizer.add_tokens(sorted({marker for name in REASONING for marker in MARKER.findall(SHIPPED[name])}), True)
    return tokenizer


def job_for(template, rows, loss):
    tokenizer = with_markers()
    tokenizer.chat_template = template
    spare, shape = training_template(tokenizer), detect_shape(table_from_rows(rows), ShapeSettings())
    labeller = Labeller(tokenizer, shape, loss, spare if loss.assistant_only else None, spare_template=spare)
    return SFTJob(shape, labeller, Lengths())


def tokens_of(job, rows):
    notes = Notes()
    return tokenize(table_from_rows(rows), job, Run(), notes, None), notes


def examples_of(job, rows):
    tokens, notes = tokens_of(job, rows)
    window = whole_window(tokens, len(rows))
    ids, trained = window.lists("input_ids"), window.lists("trained")
    return [(ids[at], trained[at] > 0) for at in range(len(ids))], notes


def trace(kinds, *, inline=False, text=lambda: ""):
    """`q` is a question, `a` an answer, and `c` a call with its result. A capital has reasoning."""
    messages = []
    for number, kind in enumerate(kinds):
        message = {"role": "user" if kind == "q" else "assistant", "content": f"{text()}{kind.lower()}{number}z"}
        if kind in "cC":
            function = {"name": "f", "arguments": {"x": message["content"]}}
            message |= {
                "content": "",
                "tool_calls": [{"id": f"call{number:05}", "type": "function", "function": function}],
            }
        if kind.isupper() and inline:
            message["content"] = f"<think>\nr{number}z\n</think>\n\n{message['content']}"
        elif kind.isupper():
            message["reasoning_content"] = f"r{number}z{text()}"
        messages.append(message)
        if kind in "cC":
            messages.append(
                {"role": "tool", "content": f"t{number}z{text()}", "tool_call_id": f"call{number:05}", "name": "f"}
            )
    return messages


def random_trace(rng):
    rounds = ("q" + "".join(rng.choices("cC", k=rng.choice([0, 0, 1, 4]))) + rng.choice("AAAa") for _ in range(8))
    kinds = "".join(kinds[:-1] if len(kinds) > 2 and rng.random() < 0.15 else kinds for kinds in rounds)
    messages = trace(kinds + rng.choice(["", "", "q", "qC"]), text=lambda: sentence(rng, 4))
    for message in messages:
        if message["role"] == "assistant" and rng.random() < 0.1:
            message["weight"] = 0
    return [{"role": "system", "content": sentence(rng)}] * (rng.random() < 0.5) + messages


def without_anchors(monkeypatch):
    monkeypatch.setattr(Tokenizing, "anchors", lambda self, conversations: ())


def paths_of(notes):
    return " ".join(notes.counts["template"])


@pytest.mark.slow(every=11)
@pytest.mark.parametrize("name", REASONING)
def test_each_trained_answer_follows_its_prompt_of_inference(name):
    tokenizer, template, checked = with_markers(), shipped(name), 0
    inline = "reasoning_content" not in template and "</think>" in template + "</think>" * ("olmo" in name)
    for kinds in ("qAqAqAqAqAqA", "qCCAqAqCAqCCCAqA"):
        row = {"messages": trace(kinds, inline=inline), "chat_template_kwargs": {"enable_thinking": True}}
        row |= {"tools": TOOLS} if "C" in kinds else {}
        for loss in LOSSES.values():
            job = job_for(template, [row], loss)
            examples, notes = examples_of(job, [row])
            if notes.faults:
                assert "C" in kinds, notes.faults  # Not every template can write calls.
                continue
            fitted = job.read(table_from_rows([row]), Notes()).conversations
            messages, options = job.labeller.tokenizing.spell(fitted)[0], fitted.template_kwargs_of(0)
            answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
            words = [f"{kind.lower()}{number}z" for number, kind in enumerate(kinds) if kind != "q"]
            for at, word in zip(answers, words, strict=True):
                [(ids, _)] = [each for each in examples if word in tokenizer.decode(each[0][each[1]])]
                prompt = tokenizer.apply_chat_template(
                    messages[:at], tools=fitted.tools_of(0), add_generation_prompt=True, tokenize=False, **options
                )
                expected = tokenizer.encode(prompt, add_special_tokens=False)
                assert ids[: len(expected)].tolist() == expected, (loss, word)
                assert word not in prompt
                checked += 1
    assert checked


@pytest.mark.slow(every=5)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "gemma4_v10", "qwen3_5_think", "nemotron_3_nano"])
def test_abridged_rows_give_the_tokens_of_whole_ones(name, loss, monkeypatch):
    rng = random.Random(name + loss)
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    rows = [{"messages": random_trace(rng), **options} for _ in range(6)]
    monkeypatch.setattr(branching, "ROW_BYTES_AT_ONCE", rng.choice([5_000, 2**20]))
    ours, notes = tokens_of(job_for(shipped(name), rows, LOSSES[loss]), rows)
    assert branching.ABRIDGED in paths_of(notes)
    assert branching.WHOLE not in paths_of(notes)
    without_anchors(monkeypatch)
    plain, plain_notes = tokens_of(job_for(shipped(name), rows, LOSSES[loss]), rows)
    assert branching.ABRIDGED not in paths_of(plain_notes)
    assert ours.to_pydict() == plain.to_pydict()
    for section in ("repaired", "noticed", "dropped", "totals"):
        assert notes.counts[section] == plain_notes.counts[section]


@pytest.mark.slow(every=7)
@pytest.mark.parametrize("name", REASONING)
def test_rounds_that_end_in_a_result_give_the_tokens_of_whole_rows(name, monkeypatch):
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    rows = [{"messages": trace(kinds), **options} for kinds in ("qC" * 7, "qCqCCqcqCqAqCqCqaqC")]
    ours, _ = tokens_of(job_for(shipped(name), rows, LOSSES["true"]), rows)
    without_anchors(monkeypatch)
    assert ours.to_pydict() == tokens_of(job_for(shipped(name), rows, LOSSES["true"]), rows)[0].to_pydict()


TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}"
THINKS = "{% if m.reasoning_content and loop.last %}{{ m.reasoning_content }}{% endif %}"


def template_with(start="", turn=THINKS):
    loop = f"{{% for m in messages %}}{TURN}{turn}<|im_end|>\n{{% endfor %}}"
    return start + loop + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


@pytest.mark.parametrize(
    "template",
    [
        template_with(start="{{ messages|length // 7 }}"),
        template_with(start="{% if messages|length > 50 %}long{% endif %}"),
        template_with(turn=THINKS + "{{ loop.index }}"),
        template_with(turn=THINKS + "{% if loop.index > 45 %}late{% endif %}"),
        template_with(turn="{% if m.reasoning_content and loop.revindex < 8 %}{{ m.reasoning_content }}{% endif %}"),
        template_with(turn="{% if m.reasoning_content and messages|length < 45 %}{{ m.reasoning_content }}{% endif %}"),
        template_with(turn=THINKS + "{% if 'a21z' in messages|join and loop.index == 4 %}!{% endif %}"),
    ],
    ids=["count", "threshold", "numbers", "late turns", "last few", "late rewrite", "content"],
)
def test_a_template_that_looks_far_gets_whole_rows(template, monkeypatch):
    rows = [{"messages": trace("qA" * 30)}]
    ours, notes = tokens_of(job_for(template, rows, LOSSES["true"]), rows)
    assert branching.WHOLE in paths_of(notes)
    without_anchors(monkeypatch)
    assert ours.to_pydict() == tokens_of(job_for(template, rows, LOSSES["true"]), rows)[0].to_pydict()


@pytest.mark.parametrize("kinds", ["qA" * 50, "q" + "c" * 50 + "A", "qC" * 50], ids=["questions", "one loop", "calls"])
def test_the_work_grows_with_the_turns(kinds, monkeypatch):
    from arrowfeed.chat.batch import RenderBatch
    from arrowfeed.chat.template import Template

    def messages_rendered(rows):
        counts, run, write = [], Template.run, RenderBatch.write
        with monkeypatch.context() as patch:
            patch.setattr(Template, "run", lambda self, own, *rest: counts.append(len(own)) or run(self, own, *rest))
            patch.setattr(
                RenderBatch,
                "write",
                lambda self, goal: counts.append(len(self._conversations.roles)) or write(self, goal),
            )
            tokens, _ = tokens_of(job_for(shipped("qwen3"), rows, LOSSES["true"]), rows)
        return sum(counts), len(tokens["input_ids"].combine_chunks().values)

    longer = kinds[0] + kinds[1:-1] * 4 + kinds[-1] if "c" in kinds else kinds * 4
    short, long = (np.array(messages_rendered([{"messages": trace(each)}])) for each in (kinds, longer))
    assert (long < 4.5 * short).all()


def test_a_fault_names_its_message_in_the_whole_conversation():
    rows = [{"messages": trace("qA" * 10)} for _ in range(2)]
    rows[0]["messages"][15] |= {"content": "", "reasoning_content": None}
    examples, notes = examples_of(job_for(shipped("qwen3"), rows, LOSSES["auto"]), rows)
    assert (len(examples), list(notes.faults)) == (10, [0])
    assert notes.faults[0].cause.startswith("message 16 is an empty answer")


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "gemma4_v10"])
@pytest.mark.parametrize("kinds", ["qAqA", "qAq", "qCCAqAqaqCAqCqAqAq"])
def test_the_loss_on_all_tokens_trains_each_message_once(name, kinds):
    messages = [{"role": "system", "content": "s0z"}, *trace(kinds)]
    rows = [{"messages": messages, "chat_template_kwargs": {"enable_thinking": True}}]
    examples, notes = examples_of(job_for(shipped(name), rows, LOSSES["auto"]), rows)
    text = "".join(with_markers().decode(ids[trained]) for ids, trained in examples)
    assert sorted(re.findall(r"[sqacrt]\d+z", text)) == sorted(re.findall(r"[sqacrt]\d+z", str(messages)))
    assert (notes.counts["repaired"][repairs.SPLIT], dict(notes.counts["noticed"])) == (1, {})
    if name == "qwen3":
        assert text.count("<|im_start|>") == text.count("<|im_end|>\n") == len(messages)
