"""arrowfeed's SFTTrainer against the installed TRL's."""

import json
import random
from pathlib import Path

import pytest
import torch
import trl
from datasets import ClassLabel, Dataset, IterableDataset, concatenate_datasets
from trl.chat_template_utils import qwen3_chat_template

from arrowfeed import DataError
from arrowfeed.core.names import TRACE
from tests.support import fresh_tokenizer
from tests.trainers.trl.both import (
    SHAPES,
    assistant,
    documents,
    examples,
    ours,
    rows_of,
    stock,
    user,
    with_template,
)

pytestmark = pytest.mark.filterwarnings("ignore:max_length=", "ignore:The `'keep_end'`")


def random_settings(rng, shape):
    return {
        "max_length": rng.choice([None, 48, 64, 1024]),
        "truncation_mode": rng.choice(["keep_start", "keep_end"]),
        "shuffle_dataset": rng.random() < 0.5,
        "completion_only_loss": rng.choice([None, False]),
        "assistant_only_loss": shape.startswith("chat") and rng.random() < 0.6,
        "seed": rng.randrange(100),
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES)
def test_rows_and_their_order_are_trls(shape, seed):
    tokenizer, data = with_template(qwen3_chat_template) if seed else fresh_tokenizer(), rows_of(shape, seed=seed)
    settings = random_settings(random.Random(f"{shape}{seed}"), shape)
    if seed == 0:  # TRL needs marks, and releases differ in whether they have them for this template.
        settings["assistant_only_loss"] = False
    expected = examples(stock(data, tokenizer, **settings).train_dataset)
    assert examples(ours(data, tokenizer, **settings).train_dataset) == expected


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split"])
@pytest.mark.parametrize("shape", ["text", "chat_pairs"])
def test_best_fit_rows_hold_trls_documents_in_no_more_rows(small, shape, strategy):
    data, settings = rows_of(shape, 80), {"packing": True, "packing_strategy": strategy, "max_length": 64}
    theirs, mine = stock(data, small, **settings).train_dataset, ours(data, small, **settings).train_dataset
    assert documents(mine) == [document for document in documents(theirs) if set(document[1]) != {-100}]
    assert len(mine) <= len(theirs)


@pytest.mark.parametrize("shuffle", [False, True])
def test_wrapped_rows_are_trls(small, shuffle):
    settings = {"packing": True, "packing_strategy": "wrapped", "max_length": 32, "shuffle_dataset": shuffle}
    expected = examples(stock(rows_of("text_pairs"), small, **settings).train_dataset)
    assert examples(ours(rows_of("text_pairs"), small, **settings).train_dataset) == expected


def test_the_fast_engines_do_the_work():
    report = ours(rows_of("chat"), with_template(qwen3_chat_template), assistant_only_loss=True).prepare_reports[
        "train"
    ]
    assert (report.tokenizer, report.template) == ({"gigatoken": 40}, {"compiled": 40})


VIEWS = {
    "sliced": lambda dataset: dataset.select(range(7, 29)),
    "shuffled": lambda dataset: dataset.shuffle(seed=1),
    "filtered": lambda dataset: dataset.filter(lambda row: len(row["messages"]) > 2),
    "chunked": lambda dataset: concatenate_datasets([dataset.select(range(20, 40)), dataset.select(range(9))]),
    "repeated": lambda dataset: dataset.select([3, 3, 0, 3]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_a_dataset_are_read_as_they_appear(small, view):
    data = VIEWS[view](Dataset.from_list(rows_of("chat")))
    assert examples(ours(data, small).train_dataset) == examples(stock(data, small).train_dataset)


def test_extra_columns_keep_their_values_and_features_beside_dropped_rows(small):
    data = Dataset.from_list(rows_of("text_pairs")).add_column("topic", [0, 1] * 20)
    data = data.cast_column("topic", ClassLabel(names=["a", "b"])).add_column("number", range(40))
    theirs, mine = (side(data, small, max_length=8).train_dataset for side in (stock, ours))
    assert 0 < len(mine) < 40
    assert set(mine.column_names) == {*theirs.column_names, TRACE}
    assert mine.select_columns(["topic", "number"]).to_list() == theirs.select_columns(["topic", "number"]).to_list()
    assert mine.features["topic"].names == ["a", "b"]


def test_a_torch_format_is_kept(small):
    prepared = ours(Dataset.from_list(rows_of("text")).with_format("torch"), small).train_dataset
    assert isinstance(prepared[0]["input_ids"], torch.Tensor)


def test_tools_and_template_variables_reach_the_template():
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [user("Add"), assistant("", tool_calls=[call]), {"role": "tool", "content": "1"}, assistant("One")]
    data = [
        {"prompt": turns[:3], "completion": turns[3:], "tools": json.dumps([tool] * number)}
        | {"chat_template_kwargs": {"enable_thinking": number == 1}}
        for number in (1, 2)
    ]
    tokenizer = with_template(qwen3_chat_template)
    prepared = ours(data, tokenizer).train_dataset
    assert examples(prepared) == examples(stock(data, tokenizer).train_dataset)
    assert tokenizer.decode(prepared[1]["input_ids"]).count('"name": "add"') == 3


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("packing", [False, True])
def test_a_formatting_function_gives_trls_text(small, packing, streamed):
    data = Dataset.from_list([{"q": row["prompt"], "a": row["completion"]} for row in rows_of("text_pairs")])
    data = data.to_iterable_dataset() if streamed else data
    settings = {
        "packing": packing,
        "max_steps": 1,
        "given": {"formatting_func": lambda row: f"Q: {row['q']} A: {row['a']}"},
    }
    view = documents if packing else examples
    assert view(ours(data, small, **settings).train_dataset) == view(stock(data, small, **settings).train_dataset)


def test_a_formatting_function_that_trl_ignores_is_warned_of(small):
    settings = {"given": {"formatting_func": lambda row: "unused"}}
    with pytest.warns(UserWarning, match="`formatting_func` has no effect"):
        prepared = ours(rows_of("chat"), small, **settings).train_dataset
    assert examples(prepared) == examples(stock(rows_of("chat"), small, **settings).train_dataset)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("shape", ["text", "chat_pairs", "tokenized"])
def test_a_stream_gives_trls_rows(small, shape, shuffle):
    stream = Dataset.from_list(rows_of(shape)).to_iterable_dataset(num_shards=2)
    settings = {"max_steps": 1, "max_length": 64, "shuffle_dataset": shuffle}
    expected = examples(stock(stream, small, **settings).train_dataset)
    assert examples(ours(stream, small, **settings).train_dataset) == expected


def test_a_stream_is_read_only_as_far_as_it_is_used(small):
    seen = []
    stream = Dataset.from_list(rows_of("text", 2500)).to_iterable_dataset().map(lambda row: seen.append(row) or row)
    trainer = ours(stream, small, max_steps=1)
    assert len(seen) < 100
    next(iter(trainer.train_dataset))
    assert trainer.prepare_reports["train"].rows_in == 1000


def test_evaluation_sets_follow_eval_packing_and_give_trls_loss(small):
    sets = {name: Dataset.from_list(rows_of(name, 6, seed=1)) for name in ("text", "chat")}
    settings = {"packing": True, "eval_packing": False, "given": {"eval_dataset": sets}}
    theirs, mine = stock(rows_of("text"), small, **settings), ours(rows_of("text"), small, **settings)
    assert list(mine.prepare_reports) == ["train", "text", "chat"]
    assert examples(mine.eval_dataset["chat"]) == examples(theirs.eval_dataset["chat"])
    assert mine.evaluate(sets["chat"])["eval_loss"] == theirs.evaluate(sets["chat"])["eval_loss"]
    assert mine.prepare_reports["eval"].rows_in == 6


def test_evaluating_a_dict_packs_each_set_once(small):
    trainer, held_out = ours(rows_of("text"), small, packing=True), Dataset.from_list(rows_of("text", 6, seed=1))
    assert trainer.evaluate({"one": held_out})["eval_one_loss"] == trainer.evaluate(held_out)["eval_loss"]


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("variant", ["plain", "padding_free", "lora"])
def test_training_has_trls_loss_at_every_step(small, variant):
    from peft import LoraConfig

    def run(side, **own):
        given = {"peft_config": LoraConfig(target_modules=["q_proj"])} if variant == "lora" else {}
        settings = {"max_steps": 4, "logging_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 0.01}
        if variant == "padding_free":  # Early releases of TRL refuse it beside a `max_length`.
            settings |= {"padding_free": True, "max_length": None}
        return losses(side(rows_of("chat_pairs", 8), small, given=given, **settings, **own))

    expected = run(stock)
    assert len(set(expected)) == 4
    assert run(ours, fold_batches=False) == expected
    assert run(ours) == pytest.approx(expected, rel=2e-7)  # A folded batch sums in another order.


def test_packed_tokens_have_the_loss_they_have_unpacked(small):
    def token_losses(trainer):
        batch = trainer.data_collator(list(trainer.train_dataset))
        labels = batch.pop("labels")[:, 1:]
        with torch.no_grad():
            logits = trainer.model(**batch, use_cache=False).logits[:, :-1]
        return torch.nn.functional.cross_entropy(
            logits[labels != -100], labels[labels != -100], reduction="none"
        ).sort()[0]

    packed, unpacked = (ours(rows_of("text_pairs", 12), small, packing=on, max_length=128) for on in (True, False))
    assert len(packed.train_dataset) < 12
    torch.testing.assert_close(token_losses(packed), token_losses(unpacked), atol=1e-5, rtol=0)


def test_a_tokenizer_that_the_fast_engine_refuses_still_gives_trls_ids():
    from tokenizers import normalizers

    tokenizer = fresh_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    trainer = ours(rows_of("chat_pairs"), tokenizer, config=trl.SFTConfig)
    assert examples(trainer.train_dataset) == examples(stock(rows_of("chat_pairs"), tokenizer).train_dataset)
    assert "gigatoken" not in trainer.prepare_reports["train"].tokenizer


def generated(rows):
    return IterableDataset.from_generator(lambda: iter(rows))


def test_a_column_that_first_appears_late_in_a_stream_is_read():
    tools = json.dumps([{"type": "function", "function": {"name": "add"}}])
    data = generated([*rows_of("chat", 20), {"messages": [user("Hi"), assistant("Yo")], "tools": tools}])
    tokenizer = with_template(qwen3_chat_template)
    prepared = examples(ours(data, tokenizer, max_steps=1).train_dataset)
    assert prepared == examples(stock(data, tokenizer, max_steps=1).train_dataset)
    assert '"name": "add"' in tokenizer.decode(prepared[-1][0])


def test_a_stream_that_changes_its_shape_is_refused(small):
    trainer = ours(generated(rows_of("text", 20) + rows_of("chat", 1)), small, max_steps=1)
    with pytest.raises(DataError, match=r"examples in \['messages'\], where its first rows have them in \['text'\]"):
        list(trainer.train_dataset)


def test_a_streams_spare_column_may_hold_anything(small):
    data = generated(
        [{"input_ids": [5, 6], "labels": [-100, number], "file": Path(f"{number}")} for number in (-100, 6)]
    )
    assert [row["file"] for row in ours(data, small, max_steps=1).train_dataset] == [Path("6")]


def test_a_stream_may_start_with_rows_that_are_all_dropped(small):
    data = generated([{"input_ids": [5], "labels": [-100]}] * 1001 + [{"input_ids": [5], "labels": [5]}])
    with pytest.warns(UserWarning, match="So far: The train dataset has nothing to train on"):
        assert examples(ours(data, small, max_steps=1).train_dataset) == [([5], [5])]


def test_the_training_data_alone_decides_whether_prompts_are_trained(small):
    data = generated([{"prompt": "a"}, {"prompt": "a", "completion": " b"}])
    assert next(iter(ours(data, small, max_steps=1, on_bad_row="skip").train_dataset))["labels"][0] == -100
    alpaca = Dataset.from_list([{"instruction": "Add", "output": "3"}])
    trainer = ours(rows_of("text", 2), small, given={"eval_dataset": {"train": alpaca}})
    assert (trainer.completion_only_loss, list(trainer.prepare_reports)) == (False, ["train", "eval_train"])
