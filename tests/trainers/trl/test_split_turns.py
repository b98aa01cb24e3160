"""`split_turns` trains every answer once, after exactly the prompt that the model's own template gives it."""

import random
from itertools import groupby

import pytest
from datasets import Dataset
from transformers import HfArgumentParser

import arrowfeed
from arrowfeed import DataError
from arrowfeed.chat import history
from arrowfeed.hosts import sft_check
from arrowfeed.hosts.sample_check import Mismatch
from arrowfeed.schema import repairs
from tests.chat.reference import shipped, with_reasoning_aliases
from tests.schema.dialects import conversation
from tests.schema.forms import write_jsonl
from tests.trainers.trl.both import (
    assistant,
    build,
    documents,
    examples,
    ours,
    stock,
    trained_text,
    user,
    with_template,
)

pytestmark = pytest.mark.filterwarnings("ignore:For .* rows", "ignore:.* are dropped")

THREE = [turn for n in "123" for turn in (user(f"q{n}"), assistant(f"a{n}", reasoning_content=f"r{n}"))]
SPLIT = {"split_turns": True, "tree_rows": False, "max_length": 4096}


@pytest.fixture(scope="module")
def qwen():
    return with_template(shipped("qwen3"))


def trained_runs(trainer):
    """(the text before it, its text) for each stretch of trained tokens."""
    decode = trainer.processing_class.decode
    for ids, labels in examples(trainer.train_dataset):
        for is_trained, run in groupby(range(len(ids)), lambda at, labels=labels: labels[at] != -100):
            if is_trained and (places := list(run)):
                yield decode(ids[: places[0]]), decode(ids[places[0] : places[-1] + 1])


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "qwen2_5", "gptoss", "glm4moe", "llama3_1", "gemma4_v10", "nemotron_3_nano"]
)
def test_each_answer_is_trained_once_after_its_prompt_of_inference(name, tmp_path):
    rng, tokenizer = random.Random(name), with_template(shipped(name))
    reasons = name in ("qwen3", "qwen3_5_think", "gptoss", "glm4moe")
    rows = [conversation(rng, reasons=reasons, parallel=False, speaks_beside_calls=False) for _ in range(10)]
    variables = {"enable_thinking": False} if name.startswith("nemotron") else {}
    file = write_jsonl(tmp_path / "rows.jsonl", [row | {"chat_template_kwargs": variables} for row in rows])
    trainer = build(arrowfeed, str(file), tokenizer, **SPLIT)
    answers = [
        (row, at) for row in rows for at, message in enumerate(row["messages"]) if message["role"] == "assistant"
    ]
    runs = list(trained_runs(trainer))
    assert len(runs) == len(answers)
    for (before, text), (row, at) in zip(runs, answers, strict=True):
        options = {"tools": row["tools"], "tokenize": False, "add_generation_prompt": True, **variables}
        prompt, answer = (
            tokenizer.apply_chat_template(with_reasoning_aliases(row["messages"][:at]), **options),
            row["messages"][at],
        )
        # A token can straddle the prompt's end, and a line break after the prompt's own is not asked for.
        assert (before + text).startswith(prompt)
        assert abs(len(before) - len(prompt)) <= 2
        assert answer["content"].strip() in text
        assert answer.get("reasoning_content", "").strip() in text
    report = trainer.prepare_reports["train"]
    assert (report.path, report.noticed, report.training_template) == ("fast", {}, False)
    assert report.rows_out == report.rows_in + report.rows_added


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3", "phi3", "gemma3"])
def test_a_template_that_keeps_history_splits_nothing(name):
    tokenizer, rows = (
        with_template(shipped(name) + "{# own #}"),
        [{"messages": [*THREE, user("q4")]}, {"messages": THREE}],
    )
    whole = ours(rows, tokenizer, assistant_only_loss=True)
    assert examples(ours(rows, tokenizer, **SPLIT).train_dataset) == examples(whole.train_dataset)


def test_a_tool_loop_stays_in_one_row_and_a_new_question_starts_another(qwen, tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    loop = [user("q0"), assistant("", reasoning_content="r0", tool_calls=[call]), {"role": "tool", "content": "t"}]
    trainer = ours(str(write_jsonl(tmp_path / "rows.jsonl", [{"messages": loop + THREE[1:4], "id": 7}])), qwen, **SPLIT)
    assert [("r0" in text, "r1" in text, "r2" in text) for text in (trained_text(trainer, row) for row in (0, 1))] == [
        (True, True, False),
        (False, False, True),
    ]
    assert list(trainer.train_dataset["id"]) == [7, 7]
    assert trainer.prepare_reports["train"].repaired[repairs.SPLIT] == 1


def test_a_last_answer_learns_to_stop_where_the_template_has_no_end_marker():
    trainer = build(arrowfeed, [{"messages": THREE}], with_template(shipped("glm4moe")), **SPLIT)
    assert [trained_text(trainer, row)[-10:] for row in range(3)] == [f"a{n}<|user|>" for n in "123"]


def test_weights_prompts_and_last_turn_only_choose_among_the_answers(qwen):
    def reasons(row, **settings):
        trainer = ours([row], qwen, **SPLIT, **settings)
        return [trained_text(trainer, at).split("\n")[1] for at in range(len(trainer.train_dataset))]

    assert reasons({"messages": [THREE[0], THREE[1] | {"weight": 0}, *THREE[2:]]}) == ["r2", "r3"]
    assert reasons({"prompt": THREE[:3], "completion": THREE[3:]}) == ["r2", "r3"]
    assert reasons({"messages": THREE}, last_turn_only=True) == ["r3"]


def test_packing_streams_and_length_policies_see_the_same_pieces(qwen):
    rows = [{"messages": THREE}, {"messages": THREE[:2]}]
    pieces = examples(ours(rows, qwen, **SPLIT).train_dataset)
    assert documents(ours(rows, qwen, packing=True, **SPLIT).train_dataset) == sorted(pieces)
    assert (
        examples(ours(Dataset.from_list(rows).to_iterable_dataset(), qwen, max_steps=1, **SPLIT).train_dataset)
        == pieces
    )
    short = SPLIT | {"max_length": len(pieces[1][0])}
    assert examples(ours(rows, qwen, on_too_long="drop", **short).train_dataset) == pieces[:2] + pieces[3:]
    with pytest.raises(DataError, match="row 1, "):
        ours(rows[::-1], qwen, on_too_long="error", **short)


def test_a_bad_row_is_skipped_with_all_its_pieces(qwen):
    rows = [{"messages": [*THREE[:4], {"role": "critic", "content": "Hm"}, *THREE[4:]]}, {"messages": THREE}]
    trainer = ours(rows, qwen, on_bad_row="skip", **SPLIT)
    assert (len(trainer.train_dataset), trainer.prepare_reports["train"].dropped) == (3, {"bad row": 1})


def test_what_cannot_be_trained_as_at_inference_is_noticed(qwen):
    assert list(ours([{"messages": [*THREE, user("q4")]}], qwen, **SPLIT).prepare_reports["train"].noticed) == [
        history.TRAILING
    ]
    other_cue = with_template(shipped("qwen3") + "{{ 'Answer: ' if add_generation_prompt }}")
    assert history.OTHER_OPENING in ours([{"messages": THREE}], other_cue, **SPLIT).prepare_reports["train"].noticed
    with pytest.raises(DataError, match=r"`split_turns` needs conversations.*as_chat=True"):
        ours([{"prompt": "a", "completion": "b"}], qwen, **SPLIT)


def test_without_it_the_report_says_that_trl_has_swapped_the_template(qwen):
    rows = [{"messages": THREE}]
    swapped = ours(rows, qwen, assistant_only_loss=True, split_turns=False)
    assert "TRL's training template" in str(swapped.prepare_reports["train"])
    assert examples(swapped.train_dataset) == examples(stock(rows, qwen, assistant_only_loss=True).train_dataset)
    assert "training template" not in str(ours(rows, qwen).prepare_reports["train"])


LAST_REASONS = [user("q1"), assistant("a1"), *THREE[2:4]]


def trained_texts(trainer):
    return [trained_text(trainer, row) for row in range(len(trainer.train_dataset))]


@pytest.mark.parametrize("settings", [{}, {"assistant_only_loss": True}], ids=str)
def test_by_default_only_conversations_that_would_lose_reasoning_are_split(qwen, settings):
    untrained = [THREE[0], THREE[1] | {"weight": 0}, *THREE[2:4]]
    whole = [{"messages": LAST_REASONS}, {"messages": THREE[:2]}]
    trainer = ours([whole[0], {"messages": THREE}, whole[1]], qwen, tree_rows=False, **settings)
    rows = examples(trainer.train_dataset)
    assert [rows[0], rows[4]] == examples(stock(whole, qwen, **settings).train_dataset)
    assert [ids for ids, _ in rows[1:4]] == [qwen.apply_chat_template(THREE[:n], return_dict=False) for n in (2, 4, 6)]
    question = "" if settings else "<|im_start|>user\nq{n}<|im_end|>\n<|im_start|>assistant\n"
    expected = [(question + "<think>\nr{n}\n</think>\n\na{n}<|im_end|>\n").format(n=n) for n in "123"]
    assert trained_texts(trainer)[1:4] == expected
    report = trainer.prepare_reports["train"]
    assert (report.repaired[repairs.SPLIT], report.noticed) == (1, {})
    assert "same ids and labels as TRL on a sample of 2 whole" in report.check
    assert repairs.SPLIT not in ours([{"messages": untrained}], qwen, **settings).prepare_reports["train"].repaired


def test_a_prompt_stays_out_of_the_loss_of_a_split_completion(qwen):
    row = {"prompt": THREE[:1], "completion": THREE[1:4]}
    first, second = trained_texts(ours([row], qwen, tree_rows=False))
    assert (first, second[:19]) == ("<think>\nr1\n</think>\n\na1<|im_end|>\n", "<|im_start|>user\nq2")
    assert "q1" in trained_text(ours([row], qwen, tree_rows=False, completion_only_loss=False))
    assert len(ours([{"prompt": THREE[:3], "completion": THREE[3:4]}], qwen, tree_rows=False).train_dataset) == 1


@pytest.mark.parametrize("settings", [{"split_turns": False}, {"fast_prepare": False}], ids=str)
@pytest.mark.parametrize("assistant_only_loss", [False, True])
def test_splitting_can_be_turned_off(qwen, settings, assistant_only_loss):
    rows, loss = [{"messages": THREE}], {"assistant_only_loss": assistant_only_loss}
    trainer = build(arrowfeed, rows, qwen, **settings, **loss)
    assert examples(trainer.train_dataset) == examples(stock(rows, qwen, **loss).train_dataset)


@pytest.mark.filterwarnings("ignore:.*sample")
def test_after_a_failed_check_trl_gets_whole_conversations_and_a_warning_says_so(qwen, monkeypatch):
    def differ(*_):
        raise Mismatch("the input_ids differ")

    monkeypatch.setattr(sft_check, "require_equal", differ)
    rows = [{"conversation": THREE}]
    with pytest.warns(UserWarning, match="splits no conversation"):
        trainer = build(arrowfeed, rows, qwen, assistant_only_loss=True, dataset_columns={"messages": "conversation"})
    expected = stock([{"messages": THREE}], qwen, assistant_only_loss=True)
    assert examples(trainer.train_dataset) == examples(expected.train_dataset)


def test_a_stream_that_was_not_split_resumes_only_unsplit(qwen, tmp_path):
    def train(steps, **settings):
        rows = Dataset.from_list([{"messages": THREE}] * 8).to_iterable_dataset()
        run = {"output_dir": str(tmp_path), "per_device_train_batch_size": 1, "save_strategy": "steps"}
        trainer = build(arrowfeed, rows, qwen, max_steps=steps, **run, **settings)
        return trainer.train(resume_from_checkpoint=steps > 1).global_step

    train(1, split_turns=False)
    with pytest.raises(DataError, match="split_turns was False and is now 'auto'"):
        train(2)
    assert train(2, split_turns=False) == 2


def test_a_folder_is_refused_only_if_the_config_would_not_have_split_its_rows(qwen, tmp_path):
    def saved(name, messages, **settings):
        rows = Dataset.from_list([{"messages": messages}])
        arrowfeed.prepare_dataset(rows, qwen, assistant_only_loss=True, **settings).save(tmp_path / name)
        return str(tmp_path / name)

    def rows_in(folder, **settings):
        return len(build(arrowfeed, folder, qwen, assistant_only_loss=True, **settings).train_dataset)

    assert rows_in(saved("whole", THREE, split_turns=False)) == 1
    assert rows_in(saved("short", THREE[:2]), split_turns=False) == 1
    split = saved("split", THREE)
    assert rows_in(split) == 3
    with pytest.raises(DataError, match="prepared with split_turns='auto', but this run has split_turns=False"):
        rows_in(split, split_turns=False)


@pytest.mark.parametrize(
    ("flags", "value"), [([], "auto"), (["--split_turns"], True), (["--split_turns=false"], False)]
)
def test_the_flag_needs_no_value(flags, value):
    [config] = HfArgumentParser(arrowfeed.SFTConfig).parse_args_into_dataclasses([*flags, "--bf16=false", "--use_cpu"])
    assert config.split_turns == value
