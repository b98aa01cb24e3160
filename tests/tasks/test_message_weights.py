"""Weights on messages and their parts, as they reach the tokens."""

import json
import random

import numpy as np
import pytest
from datasets import Dataset

from arrowfeed.core.errors import DataError
from arrowfeed.tasks import branching
from arrowfeed.tasks.scoring import WEIGHT_UNUSED
from arrowfeed.tokens import encoder, engine
from arrowfeed.tokens.reference import Copy
from tests.support import sentence, small_tokenizer
from tests.tasks.checks import call, prepared, say, tokenizer_for
from tests.tasks.spans import by_weight, for_each_token, weights_of

ASK = say("user", "Qone?")
ONLY_ANSWERS = {"assistant_only_loss": True}
MODES = [{}, ONLY_ANSWERS, {"split_turns": True}, {"split_turns": True, **ONLY_ANSWERS}]


def text(value, **keys):
    return {"type": "text", "text": value, **keys}


def answered(*answers, template="qwen3", **settings):
    return prepared([{"messages": [ASK, *answers]}], template, **settings)


@pytest.mark.parametrize("by_the_reference", [False, True])
@pytest.mark.parametrize("settings", [{}, ONLY_ANSWERS], ids=str)
def test_every_token_has_the_weight_that_the_tokenizers_own_offsets_give(settings, by_the_reference, monkeypatch):
    if by_the_reference:
        monkeypatch.setattr(encoder, "_shared_engine", lambda snapshot, _: engine.Engine(Copy(snapshot), "a test"))
    rng, tokenizer, rows, expected = random.Random(0), tokenizer_for("qwen2_5"), [], []
    for _ in range(150):  # More distinct weights than a byte can number.
        messages, pieces = [say("system", "S")], [("<|im_start|>system\nS<|im_end|>\n", None)]
        for _ in range(rng.randint(1, 3)):
            weight = rng.choice([0, 1, rng.uniform(0.1, 3)])
            parts = [(sentence(rng, 3), factor) for factor in rng.sample([0, 0.5, 1, 2], 3)]
            messages += [ASK, say("assistant", [text(own, weight=factor) for own, factor in parts], weight=weight)]
            pieces += [("<|im_start|>user\nQone?<|im_end|>\n<|im_start|>assistant\n", None)]
            pieces += [*((own, weight * factor) for own, factor in parts), ("<|im_end|>\n", weight)]
        by_character = [weight for own, weight in pieces for _ in own]
        encoded = tokenizer("".join(own for own, _ in pieces), return_offsets_mapping=True)
        touched = [set(by_character[start:stop]) - {None} for start, stop in encoded["offset_mapping"]]
        if settings:
            weights = [max(own, default=0) for own in touched]
        else:
            weights = [0 if 0 in own else max(own, default=1) for own in touched]
        rows.append({"messages": messages})
        expected.append((encoded["input_ids"], weights))
    outcome = prepared(rows, tokenizer, **settings)
    assert any("a test" in label for label in outcome.report.tokenizer) == by_the_reference
    for row, (ids, weights) in zip(outcome.rows, expected, strict=True):
        assert row["input_ids"] == ids
        np.testing.assert_allclose(for_each_token(row)[1], weights, rtol=1e-6)
    assert outcome.report.weighted == sum(bool(set(weights) - {0, 1}) for _, weights in expected)


@pytest.mark.parametrize(
    "answer",
    [
        say("assistant", "Aone", weight=0.5),
        say("assistant", "Aone", loss_scale=0.5, loss=True),
        say("assistant", "Aone", loss_weight="0.5"),
        say("assistant", "Aone", weight=0.5, loss_scale=0.5),
        say("assistant", [text("Aone", weight=0.25)], weight=2),
        say("assistant", "Aone", train_detail=[{"begin_offset": 0, "end_offset": 3, "train": None, "weight": 0.5}]),
        {"from": "gpt", "value": "Aone", "weight": 0.5},
        {"role": "model", "parts": [{"text": "Aone"}], "weight": 0.5},
        {"type": "ai", "data": {"content": "Aone", "additional_kwargs": {"weight": 0.5}}},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Aone"}], "weight": 0.5},
        {"step_id": 2, "source": "agent", "message": "Aone", "weight": 0.5},
        {"role": "assistant", "channel": "final", "content": "Aone", "weight": 0.5},
    ],
    ids=json.dumps,
)
def test_each_spelling_weighs_the_answer_and_its_end(answer):
    outcome = answered(answer, template="qwen2_5", **ONLY_ANSWERS)
    assert by_weight(outcome)[1:] == [(0.5, "Aone<|im_end|>\n")]
    assert outcome.report.weighted == 1


def test_a_statistic_is_no_weight():
    outcome = answered(say("assistant", "Aone", loss=0.73))
    assert (weights_of(outcome, "Aone"), outcome.report.weighted) == ([1], 0)
    assert outcome.warned("loss is neither 0 nor 1")


@pytest.mark.parametrize("weight", [-1, float("inf"), 1e39, 1e-50, "high", [1]], ids=str)
def test_what_is_no_weight_makes_a_bad_row(weight):
    rows = [{"messages": [ASK, say("assistant", "Aone", weight=own)]} for own in (1, weight)]
    with pytest.raises(DataError, match=r"line 2, column 'messages': a message's weight is .*a number from 0 up"):
        prepared(rows, "qwen2_5")


REASONED = [{"type": "thinking", "thinking": "Rone", "weight": 0.25}, text("Aone")]
CALLING = {"type": "tool_use", "id": "call00001", "name": "tide", "input": {"port": "Cone"}}
AS_CALL = {"role": "tool_call", "content": json.dumps({"name": "tide", "arguments": {"port": "Cone"}})}


@pytest.mark.parametrize("settings", MODES, ids=str)
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gemma4_v10", "mistral_large_4"])
@pytest.mark.slow(every=5)
def test_reasoning_a_text_and_calls_each_have_their_own(template, settings):
    outcome = answered(
        say("assistant", [*REASONED, CALLING | {"weight": 4}], weight=0.5), template=template, **settings
    )
    assert weights_of(outcome, "Rone", "Aone", "Cone") == [0.125, 0.5, 2]


@pytest.mark.parametrize(
    ("answers", "weights"),
    [
        ([say("assistant", "Aone", loss_scale=0.5), AS_CALL | {"loss_scale": 2}], {"Aone": 0.5, "Cone": 2}),
        ([say("assistant", [text("Aone"), CALLING | {"train": False}])], {"Aone": 1, "Cone": 0}),
        (
            [say("assistant", "Rone", channel="analysis", weight=0), say("assistant", "Aone", channel="final")],
            {"<think>\nRone\n</think>": 0, "Aone": 1},
        ),
        (
            [say("assistant", [text("<think>Rone</think>", weight=0.5), text("Aone")])],
            {"<think>\nRone\n</think>": 0.5, "Aone": 1},
        ),
        (
            [say("assistant", "Aone", reasoning_content=[text("Rone", train=False), text(" Rtwo", weight=2)])],
            {"Rone": 0, "Rtwo": 2, "Aone": 1},
        ),
        ([say("assistant", [text("Aone", weight=2), text(" Atwo")], reasoning_content="Rone")], {"Rone": 1, "Aone": 2}),
    ],
)
def test_the_pieces_of_a_reply_keep_their_weights(answers, weights):
    assert weights_of(answered(*answers, **ONLY_ANSWERS), *weights) == list(weights.values())


@pytest.mark.parametrize(
    ("template", "parts", "trained"),
    [
        ("qwen2_5", [text("Aone."), text("\t\t", weight=0), text("1")], "Aone.1"),
        ("gemma3", [text("<think>Rone</think>Aone.", weight=0), text("1")], "1"),
    ],
)
def test_a_part_may_be_blank_or_hold_a_think_block_that_stays_text(template, parts, trained):
    assert answered(say("assistant", parts), template=template, **ONLY_ANSWERS).trained().startswith(trained)


def test_calls_of_one_answer_need_one_weight():
    with pytest.raises(DataError, match="the calls of one answer have different weights"):
        answered(AS_CALL | {"weight": 2}, AS_CALL)


@pytest.mark.parametrize("settings", [{}, ONLY_ANSWERS], ids=str)
@pytest.mark.parametrize("is_abridged", [True, False])
def test_each_turn_of_a_split_conversation_is_trained_once_with_its_weight(settings, is_abridged, monkeypatch):
    if not is_abridged:
        monkeypatch.setattr(branching, "_differing", lambda splits, *_: splits.owners)
    messages, weights = [], {}
    for turn in range(8):
        thought = {"type": "thinking", "thinking": f"R{turn}.", "weight": 0.5}
        messages += [say("user", f"Q{turn}?", weight=0.25), say("assistant", [thought, text(f"A{turn}.")], weight=turn)]
        weights |= {f"Q{turn}?": 0 if settings else 0.25, f"A{turn}.": turn}
        weights |= {f"R{turn}.": turn / 2} if turn else {}
    outcome = prepared([{"messages": messages}], "qwen3", tree_rows=False, **settings)
    assert len(outcome.rows) >= 7
    assert any(branching.DIFFERS in path for path in outcome.report.template) != is_abridged
    assert weights_of(outcome, *weights) == list(weights.values())


def test_a_completion_has_its_weights_and_its_prompt_none():
    prompt, completion = [ASK, say("assistant", "Aone", weight=3), ASK], [say("assistant", "Atwo", weight=0.5)]
    rows = [{"prompt": prompt, "completion": completion}, {"prompt": prompt, "completion": [say("assistant", "Asix")]}]
    outcome = prepared(rows, "qwen2_5")
    assert (weights_of(outcome, "Aone", "Atwo", "Asix"), outcome.report.weighted) == ([0, 0.5, 1], 1)
    assert weights_of(prepared(rows[:1], "qwen2_5", completion_only_loss=False), "Aone", "Atwo") == [3, 0.5]


@pytest.mark.parametrize("template", ["qwen2_5", "mistral_v2"])
def test_a_question_has_its_weight_where_questions_are_trained(template):
    questions = [say("user", "Qone", weight=0), say("user", "Qtwo", weight=0.5), say("user", "Qsix")]
    answers = [say("assistant", f"the {number}") for number in range(3)]
    rows = [
        {"messages": [say("system", "Sone"), *(each for pair in zip(questions, answers, strict=True) for each in pair)]}
    ]
    words = ("Sone", "Qone", "Qtwo", "Qsix", "the 0", "the 1")
    outcome = prepared(rows, template)
    assert (weights_of(outcome, *words), outcome.report.weighted) == ([0, 0, 0.5, 1, 1, 1], 1)
    outcome = prepared(rows, template, **ONLY_ANSWERS)
    assert (weights_of(outcome, *words), outcome.report.weighted) == ([0, 0, 0, 0, 1, 1], 0)
    assert outcome.warned(WEIGHT_UNUSED)


def test_messages_between_two_answers_need_one_weight():
    calling = say("assistant", "", tool_calls=[call()])
    with pytest.raises(DataError, match="between two answers have different weights"):
        answered(calling, say("tool", "Zone", weight=0), ASK, say("assistant", "Aone"))


def test_a_weight_is_refused_where_the_template_does_not_show_its_answer():
    tokenizer = small_tokenizer()
    tokenizer.chat_template = "{{ messages | map(attribute='content') | reverse | join(' ') }}"
    with pytest.raises(DataError, match="does not show which text is the assistant's"):
        answered(say("assistant", "Aone", weight=2), template=tokenizer)


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_rows_that_differ_in_a_weight_are_no_duplicates(dedup):
    first, second = "It is high at noon and low at six.", " So come at noon, and leave before six."
    answers = [say("assistant", first + second, weight=weight) for weight in (1, 0.5, 2, 0.5, None)]
    answers += [say("assistant", [text(first, weight=weight), text(second)]) for weight in (0.5, 2, 2)]
    outcome = prepared([{"messages": [ASK, answer]} for answer in answers], "qwen2_5", dedup=dedup)
    assert [max(for_each_token(row)[1], key=lambda own: abs(own - 1)) for row in outcome.rows] == [1, 0.5, 2, 0.5, 2]


def test_a_stream_has_the_same_weights():
    rows = [{"messages": json.dumps([ASK, say("assistant", REASONED, weight=weight)])} for weight in (1, 2, 0.5)]
    data = Dataset.from_list(rows)
    assert by_weight(prepared(data.to_iterable_dataset(), "qwen3")) == by_weight(prepared(data, "qwen3"))


@pytest.mark.parametrize("kind", ["dpo", "kto", "reward"])
@pytest.mark.parametrize("answer", [say("assistant", "Aone", weight=2), say("assistant", REASONED)], ids=json.dumps)
def test_preference_training_refuses_the_weight_of_a_message(kind, answer):
    with pytest.raises(DataError, match="preference training scores whole answers"):
        prepared([{"prompt": [ASK], "chosen": [answer], "rejected": [say("assistant", "Atwo")]}], "qwen3", kind)


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_a_table_may_pad_the_weights(missing):
    answers = [say("assistant", "Aone", weight=missing), say("assistant", [text("Atwo", weight=missing)], loss=missing)]
    outcome = prepared([{"messages": [ASK | {"weight": missing}, answer]} for answer in answers], "qwen2_5")
    assert (weights_of(outcome, "Aone", "Atwo"), outcome.report.weighted, outcome.warnings) == ([1, 1], 0, [])


def test_a_skipped_row_does_not_move_the_weights_of_split_questions():
    answer = say("assistant", "Aone", reasoning_content="Rone")
    bad = [ASK, say("critic", "Xone"), answer, ASK, answer]  # The template leaves out the second message.
    good = [say("user", "Qtwo", weight=0.5), answer, say("user", "Qsix", weight=2), answer, say("user", "Qten"), answer]
    outcome = prepared([{"messages": bad}, {"messages": good}], "qwen3", tree_rows=False, on_bad_row="skip")
    assert weights_of(outcome, "Qtwo", "Qsix", "Qten") == [0.5, 2, 1]
