"""Which tokens of a chat are reasoning, calls and answers."""

import json
import re

import pytest

from arrowfeed.chat.compiler import planner
from arrowfeed.chat.renderer import Renderer
from arrowfeed.core.names import TRACE, ChatPart
from arrowfeed.core.notes import Notes
from tests.chat.reference import SHIPPED, conversations_of
from tests.support import small_tokenizer
from tests.tasks.checks import call, prepared, say, tokenizer_for
from tests.tasks.spans import by_part

OTHER, ANSWER, REASONING, TOOL_CALL = ChatPart
ASK = say("user", "Qone?")
RESULT = say("tool", "Zresult", tool_call_id="call00001", name="tide")
CHATS = [
    [ASK, say("assistant", "Aone"), say("user", "Qtwo <think> it </think>"), say("assistant", "Atwo")],
    [ASK, say("assistant", "Athree", reasoning_content="Rone")],
    [ASK, say("assistant", "<think>\nRtwo\n</think>\n\nAfour")],
    [ASK, say("assistant", "Afive", reasoning_content="Rthree"), ASK, say("assistant", "Asix")],
    [ASK, say("assistant", "", tool_calls=[call(port="Cone")]), RESULT, say("assistant", "Aseven")],
    [ASK, say("assistant", "Aeight", tool_calls=[call(port="Ctwo")]), RESULT, say("assistant", "Anine")],
    [ASK, say("assistant", "", reasoning_content="Rfour", tool_calls=[call(port="Cthree")])],
    [ASK, say("assistant", "Aten", reasoning_content="Rfive", tool_calls=[call(port="Cfour")])],
]
PART_OF_LETTER = {"Q": OTHER, "Z": OTHER, "A": ANSWER, "R": REASONING, "C": TOOL_CALL}
WORD = re.compile("[QZARC](?:one|two|three|four|five|six|seven|eight|nine|ten|result)")
OWN_TEMPLATES = [name for name in SHIPPED if not name.endswith("_training")]
MODES = [{}, {"assistant_only_loss": True}, {"split_turns": True}]


@pytest.mark.parametrize("name", OWN_TEMPLATES)
@pytest.mark.slow(every=32)
def test_every_word_that_a_shipped_template_writes_has_its_part(name):
    tokenizer = tokenizer_for(name)
    for settings in MODES:
        outcome = prepared([{"messages": chat} for chat in CHATS], tokenizer, on_bad_row="skip", **settings)
        found = [(word, part) for part, text in by_part(outcome).items() for word in WORD.findall(text)]
        wrong = [(word, part) for word, part in found if part != PART_OF_LETTER[word[0]]]
        # gpt-oss has no place for a text beside a call but its reasoning.
        assert set(wrong) <= ({("Aten", REASONING)} if name == "gptoss" else set()), settings
        assert ("Atwo", ANSWER) in found


@pytest.mark.parametrize("name", OWN_TEMPLATES)
@pytest.mark.slow(every=32)
def test_finding_the_answers_keeps_the_text_and_its_fast_path(name):
    renderer = Renderer(small_tokenizer(), SHIPPED[name])
    conversations = renderer.fit(conversations_of(CHATS), Notes())
    texts = renderer.render(conversations, plain := Notes())
    assert renderer.render_whole(conversations, marked := Notes())[0] == texts
    assert (marked.counts, marked.faults) == (plain.counts, plain.faults)


@pytest.mark.parametrize("traces_every_row", [False, True])
@pytest.mark.parametrize("settings", MODES, ids=str)
def test_a_part_has_its_markers_and_the_last_has_the_end_of_the_turn(settings, traces_every_row, monkeypatch):
    monkeypatch.setattr(planner, "FIRST_RATION", 500 if traces_every_row else -500)
    parts = by_part(prepared([{"messages": CHATS[-1]}], "qwen3", **settings))
    assert parts[REASONING] == "<think>\nRfive\n</think>"
    assert parts[ANSWER] == "\n\nAten\n"
    assert parts[TOOL_CALL] == '<tool_call>\n{"name": "tide", "arguments": {"port": "Cfour"}}\n</tool_call><|im_end|>\n'


@pytest.mark.parametrize(
    ("text", "reasoning", "calls"),
    [
        ("<think>Hm.</think> So.", "<think>Hm.</think>", ""),
        ("Hm.\n</think> So.", "Hm.\n</think>", ""),
        ("<think>Is `</think>` a tag?</think> So.", "<think>Is `</think>` a tag?</think>", ""),
        ("<think>\n\n</think> So.", "", ""),
        ("So. Write `<think>` and `</think>`, or <tool_call>{}</tool_call> too.", "", ""),
        ("So.\n<tool_call>{}</tool_call>", "", "<tool_call>{}</tool_call><|im_end|>\n"),
        ("<think>" + "日本語 🙂 " * 9 + "</think> So.", "<think>" + "日本語 🙂 " * 9 + "</think>", ""),
    ],
)
def test_parts_that_the_text_spells_need_no_tokens_of_their_own(text, reasoning, calls):
    parts = by_part(prepared([{"messages": [say("user", text), say("assistant", text)]}], small_tokenizer()))
    assert (parts[REASONING], parts[TOOL_CALL]) == (reasoning, calls)
    assert "So." in parts[ANSWER]
    assert text in parts[OTHER]


def test_a_marker_that_a_part_mentions_does_not_end_it():
    answer = say("assistant", "A <tool_call> is next, so wait for it.", tool_calls=[call()])
    answer["reasoning_content"] = "A </think> ends this, but not yet."
    parts = by_part(prepared([{"messages": [ASK, answer]}], "qwen3", assistant_only_loss=True))
    assert (parts[REASONING][-13:], parts[ANSWER].strip()) == ("yet.\n</think>", answer["content"])


def test_a_text_may_end_with_the_marker_that_follows_it():
    answer = say("assistant", "Next is <tool_call>", tool_calls=[call()])
    parts = by_part(prepared([{"messages": [ASK, answer]}], "qwen3", assistant_only_loss=True))
    assert parts[ANSWER] == "<think>\n\n</think>\n\nNext is <tool_call>\n"


def test_an_answer_that_ends_as_its_dropped_reasoning_is_no_reasoning():
    chat = [ASK, say("assistant", "It is 4", reasoning_content="4"), ASK, say("assistant", "Yes")]
    assert by_part(prepared([{"messages": chat}], "gptoss", split_turns=False))[REASONING] == ""


def test_reasoning_that_the_template_rewrites_is_of_no_part():
    tokenizer = small_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}{{ m.reasoning_content | tojson }} {% endif %}{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    parts = by_part(prepared([{"messages": chat} for chat in CHATS[:2]], tokenizer))
    assert (WORD.findall(parts[ANSWER]), parts[REASONING]) == (["Aone", "Atwo"], "")


def test_a_template_that_does_not_show_its_answers_still_trains_whole():
    tokenizer = small_tokenizer()
    tokenizer.chat_template = "{{ messages | map(attribute='content') | reverse | join(' ') }}"
    outcome = prepared([{"messages": CHATS[1][:1] + CHATS[0][1:2]}], tokenizer)
    assert (outcome.trained(), outcome.rows[0][TRACE]["span_part"]) == ("Aone Qone?", [])
    assert outcome.report.repaired == {}


def test_the_answers_of_a_prompt_are_of_no_part():
    parts = by_part(prepared([{"prompt": CHATS[0][:3], "completion": CHATS[0][3:]}], "qwen2_5"))
    assert parts == {OTHER: "", ANSWER: "Atwo<|im_end|>\n", REASONING: "", TOOL_CALL: ""}


def test_a_chat_and_its_own_ids_are_exact_duplicates_although_only_one_has_parts(tmp_path):
    tokenizer, chat = tokenizer_for("qwen2_5"), CHATS[0][:2]
    rows = [{"messages": chat}, {"input_ids": tokenizer.apply_chat_template(chat, return_dict=False)}]
    for number, row in enumerate(rows):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps(row))
    assert len(prepared(str(tmp_path / "*.jsonl"), tokenizer, dedup="exact").rows) == 1
