"""Split conversations under templates with unusual openings, judged by `apply_chat_template`."""

import re

import pytest

import arrowfeed
from arrowfeed.chat import losses, selection
from arrowfeed.core.errors import DataError
from arrowfeed.engine.report import TRAINING_TEMPLATE
from arrowfeed.tasks import branching
from arrowfeed.tasks.sft_labels import Loss
from tests.chat.reference import shipped
from tests.schema.forms import write_jsonl
from tests.tasks.test_branching import LOSSES, examples_of, job_for, paths_of, trace, with_markers


def trained_words(examples):
    return [re.findall(r"[qacrt]\d+z", with_markers().decode(ids[trained])) for ids, trained in examples]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_template_without_a_generation_cue_trains_every_reasoning(loss):
    """DeepSeek-R1-0528 ends each question with the answer's opening, and writes no reasoning at all."""
    messages = trace("qA" * 5, inline=True)
    rows, tokenizer = [{"messages": messages}], with_markers()
    examples, notes = examples_of(job_for(shipped("deepseekv3_v2"), rows, LOSSES[loss]), rows)
    assert not notes.counts["noticed"]
    for at, (ids, _), words in zip(range(1, 10, 2), examples, trained_words(examples), strict=True):
        prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(ids).startswith(prompt + messages[at]["content"])
        assert words == [f"q{at - 1}z"] * (loss == "auto") + [f"r{at}z", f"a{at}z"]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", ["diffusion_gemma", "gemma4_v10"])
def test_results_inside_a_turn_are_trained_only_with_all_tokens(name, loss):
    rows = [{"messages": trace("qAqCCCAqA"), "chat_template_kwargs": {"enable_thinking": True}}]
    examples, _ = examples_of(job_for(shipped(name), rows, LOSSES[loss]), rows)
    results = [word for words in trained_words(examples) for word in words if word.startswith("t")]
    assert results == ["t3z", "t4z", "t5z"] * (loss == "auto")


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
def test_think_blocks_are_split_like_reasoning_under_its_own_key(name):
    def texts(inline):
        rows = [{"messages": trace("qAqAqA", inline=inline)}]
        examples, _ = examples_of(job_for(shipped(name), rows, LOSSES["auto, answers only"]), rows)
        return [with_markers().decode(ids) for ids, _ in examples]

    assert len(texts(inline=True)) == 3
    assert texts(inline=True) == texts(inline=False)


def test_a_greeting_that_the_template_refuses_alone_keeps_the_work_linear():
    rows = [{"messages": trace("a" + "qA" * 6)}]
    job = job_for(shipped("qwen3_5_think"), rows, LOSSES["true"])
    examples, notes = examples_of(job, rows)
    assert branching.WHOLE not in paths_of(notes)
    assert trained_words(examples) == [["a0z", "r2z", "a2z"], *([f"r{at}z", f"a{at}z"] for at in range(4, 13, 2))]
    for at, (ids, _) in zip(range(3, 14, 2), examples, strict=True):
        assert with_markers().decode(ids) == with_markers().apply_chat_template(
            rows[0]["messages"][:at], tokenize=False
        )


@pytest.mark.parametrize("turns", [3, 8])
@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v2", "deepseekv3_v6", "qwen3"])
def test_a_later_system_message_is_trained_or_makes_a_bad_row(name, turns):
    messages = [{"role": "system", "content": "s90z"}, *trace("qA" * turns, inline=True)]
    rows = [{"messages": [*messages[:5], {"role": "system", "content": "s91z"}, *messages[5:]]}, {"messages": messages}]
    examples, notes = examples_of(job_for(shipped(name), rows, LOSSES["auto"]), rows)
    if name == "qwen3":
        assert not notes.faults
        assert sum(with_markers().decode(ids[trained]).count("s91z") for ids, trained in examples) == 1
    else:
        assert (list(notes.faults), len(examples)) == ([0], turns)
        assert "moves message 6" in notes.faults[0].cause
    assert not examples_of(job_for(shipped(name), rows, LOSSES["auto, answers only"]), rows)[1].faults


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", ["lfm2_2_5_v4", "lfm2_2_5_vl_v2", "qwen3"])
def test_the_answer_after_blank_reasoning_follows_its_prompt(name, loss):
    messages, tokenizer = trace("qAqAqAqAqAqA"), with_markers()
    messages[3]["reasoning_content"], messages[7]["reasoning_content"] = " \n", ""
    rows = [{"messages": messages}]
    examples, _ = examples_of(job_for(shipped(name), rows, LOSSES[loss]), rows)
    for at in range(1, 12, 2):
        [ids] = [ids for ids, trained in examples if f"a{at}z" in tokenizer.decode(ids[trained])]
        prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(ids).startswith(prompt)


def noticed(row, loss, ending=""):
    return list(examples_of(job_for(shipped("qwen3") + ending, [row], loss), [row])[1].counts["noticed"])


def test_a_split_is_advised_only_where_it_would_train_the_reasoning():
    messages = trace("qAqA")
    assert noticed({"messages": messages}, Loss()) == [losses.EARLIER_REASONING_LEFT_OUT]
    assert noticed({"messages": messages}, LOSSES["auto"]) == []
    weightless = [messages[0], messages[1] | {"weight": 0}, *messages[2:]]
    for row in ({"messages": weightless}, {"prompt": messages[:3], "completion": messages[3:]}):
        for loss in (Loss(), LOSSES["auto"]):
            assert noticed(row, loss) == [losses.CONTEXT_REASONING_LEFT_OUT]
    # Qwen3's template writes no reasoning before the first question, and a changed one has no training template.
    assert noticed({"messages": trace("AqAqA")}, LOSSES["auto"], "{# mine #}") == [losses.REASONING_LEFT_OUT]


def prepared(name, chats, tmp_path, **settings):
    tokenizer = with_markers()
    tokenizer.chat_template = shipped(name)
    file = write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    return arrowfeed.prepare_dataset(file, tokenizer, max_length=None, **settings)


@pytest.mark.filterwarnings("ignore:.*rows of the train dataset")
@pytest.mark.parametrize(("kinds", "is_split"), [("qaqA", False), ("qAqA", True), ("qAq", True)])
def test_the_report_names_the_template_that_was_used(kinds, is_split, tmp_path):
    line = prepared("qwen3", [trace(kinds)], tmp_path, assistant_only_loss=True).report.lines()["template"][0]
    assert line.startswith("the model's own for split" if is_split else TRAINING_TEMPLATE)


@pytest.mark.parametrize("loss", ["auto", "auto, answers only"])
def test_chats_without_earlier_reasoning_compile_one_template(loss, monkeypatch):
    sources, compiled = [], selection._compiled
    monkeypatch.setattr(selection, "_compiled", lambda source: sources.append(source) or compiled(source))
    rows = [{"messages": trace(kinds, text=lambda: "<b>x</b> ")} for kinds in ("qaqaqa", "qaqA")]
    examples, _ = examples_of(job_for(shipped("qwen3"), rows, LOSSES[loss]), rows)
    assert (len(examples), len(sources)) == (2, 1)


@pytest.mark.filterwarnings("ignore:.*rows of the train dataset")
@pytest.mark.parametrize("answers_only", [False, True])
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("gemma4_v10", "qAqAAqA"),
        ("deepseekv3_v6", "qAqAAqA"),
        ("deepseekv3_v5", "aqAqA"),
        ("deepseekv3_v6", "aqAqA"),
        ("deepseekv3", "qAqCCAqA"),
    ],
)
def test_a_conversation_that_cannot_be_split_is_a_bad_row(name, kinds, answers_only, tmp_path):
    chats = [trace(each, inline=True) for each in ("qAqA", kinds, "qa")]
    with pytest.raises(DataError, match=r"chats\.jsonl\W+line 2.*split_turns=False.*on_bad_row"):
        prepared(name, chats, tmp_path, assistant_only_loss=answers_only)
    report = prepared(name, chats, tmp_path, assistant_only_loss=answers_only, on_bad_row="skip").report
    assert (report.path, report.dropped, report.rows_out) == ("fast", {"bad row": 1}, 3)
    assert "line 2" in report.skipped[0]
