"""GRPO's prompts come from any shape, and a saved adapter is the next stage's model."""

import json
import re

import peft
import pytest
import torch
import trl
from datasets import Dataset

import arrowfeed
from arrowfeed.cli.main import main
from tests.schema.forms import write_jsonl
from tests.support import tiny_llama
from tests.trainers.trl.both import QUIET, assistant, user

SYSTEM = {"role": "system", "content": "Be brief."}
STEP = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 3}
SHAPES = {
    "TRL's": ({"prompt": [SYSTEM, user("1+1?")]}, {}, [SYSTEM, user("1+1?")]),
    "text": ({"prompt": "1+1="}, {}, "1+1="),
    "to be continued": ({"prompt": [user("1+1?"), assistant("It is")]}, {}, [user("1+1?"), assistant("It is")]),
    "messages": (
        {"messages": [user("a"), assistant("b"), user("1+1?"), assistant("2")]},
        {},
        [user("a"), assistant("b"), user("1+1?")],
    ),
    "ShareGPT": (
        {"system": "Be brief.", "conversations": [{"from": "human", "value": "1+1?"}, {"from": "gpt", "value": "2"}]},
        {},
        [SYSTEM, user("1+1?")],
    ),
    "Gemini": (
        {"contents": [{"role": "user", "parts": [{"text": "1+1?"}]}, {"role": "model", "parts": [{"text": "2"}]}]},
        {},
        [user("1+1?")],
    ),
    "Alpaca": ({"instruction": "1+1?", "input": "", "output": "2"}, {}, [user("1+1?")]),
    "pairs": (
        {"conversations": [{"from": "human", "value": "1+1?"}], "chosen": "2", "rejected": "3"},
        {},
        [user("1+1?")],
    ),
    "mapped": (
        {"question": "1+1?", "answer": "2"},
        {"dataset_columns": "prompt=question,completion=answer", "as_chat": True},
        [user("1+1?")],
    ),
}


def trained(data, tokenizer, folder, package=arrowfeed, **settings):
    def reward(prompts, completions, **columns):
        seen.update(columns, prompts=prompts)
        return [float(number) for number in range(len(prompts))]

    seen, args = {}, arrowfeed.GRPOConfig(str(folder), **QUIET | STEP | settings)
    trainer = package.GRPOTrainer(tiny_llama(tokenizer), reward, args, data, processing_class=tokenizer)
    trainer.train()
    return trainer, seen


@pytest.mark.parametrize("shape", SHAPES)
def test_the_prompt_is_found_and_other_columns_reach_the_rewards(small, tmp_path, shape):
    row, settings, prompt = SHAPES[shape]
    trainer, seen = trained(write_jsonl(tmp_path / "a.jsonl", [row | {"level": 0.7}] * 2), small, tmp_path, **settings)
    assert seen["prompts"] == [prompt] * 2
    assert seen["level"] == [0.7, 0.7] and "prompt_ids" not in seen
    assert seen.get("answer") == (["2", "2"] if shape in ("messages", "ShareGPT", "Gemini", "mapped") else None)
    assert (trainer.prepare_reports["train"].path, trainer.prepare_reports["train"].rows_out) == ("fast", 2)


def test_a_stream_evaluation_and_enable_take_the_same_shapes(small, tmp_path, request):
    row, _, prompt = SHAPES["ShareGPT"]
    request.addfinalizer(arrowfeed.disable)
    arrowfeed.enable()
    trainer, seen = trained(Dataset.from_list([row] * 4), small, tmp_path, trl, per_device_eval_batch_size=2)
    seen.clear()
    trainer.evaluate(write_jsonl(tmp_path / "a.jsonl", [row] * 2))
    assert seen["prompts"] == [prompt] * 2
    stream = arrowfeed.prepare_dataset(Dataset.from_list([row] * 4).to_iterable_dataset(), small, "grpo").dataset
    assert [each["prompt"] for each in stream] == [prompt] * 4


def test_a_training_set_that_is_left_to_trl_may_have_an_evaluation_set_that_is_not(small, tmp_path):
    data = Dataset.from_list([{"prompt": '[{"role": "user", "content": "a"}]', "prompt_ids": "mine"}] * 2)
    args = arrowfeed.GRPOConfig(str(tmp_path), **QUIET | STEP)
    trainer = arrowfeed.GRPOTrainer(tiny_llama(small), len, args, data.with_transform(dict), data, small)
    assert trainer.prepare_reports["train"].path == "host"
    assert trainer.eval_dataset.to_list() == data.to_list()


def test_reward_functions_get_columns_by_their_own_names_or_an_error_before_any_step(small, tmp_path):
    def is_right(completions, solution, **_):
        return [0.0] * len(completions)

    data = Dataset.from_list([SHAPES["messages"][0]] * 2)
    assert trained(data, small, tmp_path, dataset_columns="solution=answer")[1]["solution"] == ["2", "2"]
    with pytest.raises(arrowfeed.DataError, match=r"is_right takes 'solution'.* solution=COLUMN"):
        arrowfeed.GRPOTrainer(tiny_llama(small), is_right, arrowfeed.GRPOConfig(tmp_path, **QUIET), data, None, small)


def test_what_the_template_loses_of_a_prompt_and_a_missing_answer_are_counted(small):
    call = assistant("", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}])
    rows = [{"messages": [user("1+1?"), call, user("So?"), assistant("2")]}, {"messages": [user("1+1?")]}]
    noticed = " ".join(arrowfeed.prepare_dataset(Dataset.from_list(rows), small, "grpo").report.noticed)
    assert "call" in noticed and "does not end with an answer" in noticed


def test_bad_rows_are_named_or_skipped(small, tmp_path):
    rows = [{"messages": [user("1+1?"), assistant("2")]}] * 40 + [{"messages": [assistant("2")]}, {"messages": None}]
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(arrowfeed.DataError, match=r"a\.jsonl line 41, column 'messages'"):
        arrowfeed.prepare_dataset(file, small, "grpo")
    made = arrowfeed.prepare_dataset(file, small, "grpo", on_bad_row="skip")
    assert (len(made.dataset), len(made.report.skipped)) == (40, 2)
    assert small.decode(made.dataset[0]["prompt_ids"]).endswith("1+1?<|im_end|>\n<|im_start|>assistant\n")
    with pytest.raises(arrowfeed.DataError, match=r"prompt.*question"):
        arrowfeed.prepare_dataset(Dataset.from_list([{"question": "1+1?", "answer": "2"}]), small, "grpo")


def test_one_adapter_goes_through_sft_dpo_and_grpo(in_a_checkout, model_folder, tmp_path, capsys):
    def weights(stage):
        return peft.load_peft_weights(f"outputs/{stage}", device="cpu")

    def assert_folded(printed):
        """The adapter keeps the dropout that SFT gave it."""
        assert "folding    on\n" in printed.err
        assert float(re.findall(r"'computed_token_share': '?([\d.]+)", printed.out)[-1]) < 0.9

    short = ["--max_steps", "2", "--learning_rate", "0.01"]
    main(["sft", "--config", "recipes/sft/lora.yaml", "--output_dir", "outputs/sft", *short])
    main(["dpo", "--config", "recipes/preference/dpo.yaml", "--model_name_or_path", "outputs/sft", *short])
    printed = capsys.readouterr()
    assert "trained further with its own LoRA settings" in printed.err
    assert_folded(printed)
    grpo = ["--config", "recipes/grpo/lora.yaml", "--model_name_or_path", "outputs/dpo", "--max_completion_length", "4"]
    main(["grpo", *grpo, "--max_steps", "1", "--learning_rate", "0"])
    assert_folded(capsys.readouterr())
    assert weights("sft").keys() == weights("dpo").keys()
    assert not all(torch.equal(weights("sft")[name], weight) for name, weight in weights("dpo").items())
    assert all(torch.equal(weights("grpo")[name], weight) for name, weight in weights("dpo").items())
    capsys.readouterr()
    main(["inspect", "--format", "grpo", *grpo, "--json"])
    assert json.loads(capsys.readouterr().out)["samples"][0]["title"] == "prompt"
