"""`prepare --format messages`, read back by `load_dataset` and prepared by stock TRL."""

import datetime
import json
from pathlib import Path

import numpy as np
import pytest
import trl
import yaml
from datasets import Dataset, load_dataset, load_from_disk
from tokenizers.processors import TemplateProcessing

import arrowfeed
from arrowfeed import DataError, prepare_dataset
from arrowfeed.io.files import as_path
from arrowfeed.plain import sets
from tests.chat.reference import SHIPPED
from tests.support import small_tokenizer, tiny_llama

pytestmark = pytest.mark.filterwarnings("error:On a sample of what is written", "error:The training set is in")

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"default": 0.7}}}}}]


def say(role, text, **others):
    return {"role": role, "content": text, **others}


def chat(name, *weights):
    turns = []
    for turn, weight in enumerate(weights):
        own = {} if weight == 1 else {"weight": weight}
        turns += [say("user", f"Why {name} {turn}?"), say("assistant", f"Because {name} {turn}.", **own)]
    return {"messages": turns}


def sharegpt(number):
    return {"conversations": [{"from": "human", "value": f"Ask {number}"}, {"from": "gpt", "value": f"Say {number}"}]}


def alpaca(number):
    return {"instruction": f"Count to {number}", "input": "", "output": "one " * number + "done"}


def with_a_call(name, arguments):
    call = {"function": {"name": name, "arguments": arguments}}
    turns = [say("user", "Go"), say("assistant", "", tool_calls=[call]), say("tool", "3"), say("assistant", "It is 3")]
    return {"messages": turns, "tools": TOOLS}


def tokenizer(template="qwen2_5"):
    own = small_tokenizer()
    own.chat_template = SHIPPED[template]
    return own


def lines_of(file):
    return [json.loads(line) for line in as_path(file).read_text(encoding="utf-8").splitlines()]


def settings_on_card(folder, config="default"):
    header = yaml.safe_load(Path(folder, "README.md").read_text(encoding="utf-8").split("---\n")[1])
    [entry] = [entry for entry in header["arrowfeed_settings"] if entry["config_name"] == config]
    return {name: value for name, value in entry.items() if name not in ("config_name", "files")}


def by_stock_trl(folder, kind="sft", split="train", config="default", template="qwen2_5"):
    """Return the rows of TRL's own trainer, under the settings that the folder's card gives."""
    rows = load_dataset(str(folder), config, split=split, cache_dir="datasets-cache")
    title, own = {"reward": "Reward"}.get(kind, kind.upper()), tokenizer(template)
    args = getattr(trl, f"{title}Config")("run", use_cpu=True, bf16=False, **settings_on_card(folder, config))
    model = tiny_llama(own)
    if kind == "reward":
        from transformers import LlamaForSequenceClassification

        model.config.num_labels = 1
        model = LlamaForSequenceClassification(model.config)
    others = {"ref_model": tiny_llama(own)} if kind in ("dpo", "kto") else {}
    trainer = getattr(trl, f"{title}Trainer")(model, args=args, train_dataset=rows, processing_class=own, **others)
    return trainer.train_dataset


def values(dataset, *columns):
    return list(zip(*(dataset[name] for name in columns or ("input_ids", "labels")), strict=True))


def trained_in_context(dataset):
    """Return each trained token with all that precedes it, which is all that the loss depends on."""
    return sorted(ids[: at + 1] for ids, labels in values(dataset) for at in np.flatnonzero(np.array(labels) != -100))


def test_a_mixture_gives_stock_trl_our_rows_in_our_order_with_its_splits(jsonl, monkeypatch):
    monkeypatch.setattr(sets, "CHUNK_BYTES", 500)
    chats = [sharegpt(number % 30) for number in range(40)] + [{"conversations": []}]
    sources = [
        {"path": str(jsonl(chats, "chats.jsonl")), "share": 0.5, "max_repeats": 3},
        {"path": str(jsonl(map(alpaca, range(60)), "tasks.jsonl")), "share": 0.5, "as_chat": True},
    ]
    choosing = {"dedup": "exact", "test_split_size": 0.2, "on_bad_row": "skip", "on_too_long": "drop"}
    ours = prepare_dataset(sources, tokenizer(), assistant_only_loss=True, max_length=110, **choosing)
    assert {"duplicate", "bad row", "longer than max_length"} <= ours.report.dropped.keys()
    assert ours.report.sources["chats"].repeats > 1
    ours.save_messages("out")
    assert {file.name for file in Path("out").iterdir()} == {
        *("README.md", "train.jsonl", "test.jsonl", "chats.jsonl", "tasks.jsonl")
    }
    assert {tuple(row) for row in lines_of("out/train.jsonl")} == {("messages",)}
    assert values(by_stock_trl("out")) == values(ours.dataset)
    held_out = values(ours.eval_datasets["chats"]) + values(ours.eval_datasets["tasks"])
    assert values(by_stock_trl("out", split="test")) == held_out


SHAPES = {
    "text": ([{"body": "2024-01-01 was cold"}, {"body": "Salt."}], {"dataset_text_field": "body"}),
    "alpaca": ([alpaca(1), alpaca(2)], {}),
    "alpaca, all trained": ([alpaca(1), alpaca(2)], {"completion_only_loss": False}),
    "alpaca as chat": ([alpaca(1), alpaca(2)], {"as_chat": True}),
    "sharegpt, cut": ([sharegpt(1), sharegpt(2)], {"max_length": 30, "truncation_mode": "keep_end"}),
    "formatted": ([{"a": "x"}, {"a": "y"}], {"formatting_func": lambda row: row["a"] * 3}),
    "row of weight 0": ([chat("a", 1) | {"weight": 0}, chat("b", 1) | {"weight": 1}], {}),
    "tools": (
        [chat("a", 1), with_a_call("add", '{"a": 1}'), with_a_call("sub", {"b": None, "c": "2"})],
        {"assistant_only_loss": True},
    ),
    "variables": ([chat("a", 1), chat("b", 1) | {"chat_template_kwargs": {"mood": "odd"}}], {}),
    "first answer untrained": ([chat("a", 0, 1, 1), chat("b", 1, 1)], {"assistant_only_loss": True}),
}


@pytest.mark.parametrize("case", SHAPES)
def test_stock_trl_gives_our_ids_and_labels(jsonl, case):
    rows, settings = SHAPES[case]
    ours = prepare_dataset(jsonl(rows), tokenizer(), **settings)
    ours.save_messages("out")
    assert values(by_stock_trl("out")) == values(ours.dataset)


def test_an_answer_of_weight_0_goes_into_a_prompt(jsonl):
    ours = prepare_dataset(jsonl([chat("a", 1, 0, 1, 1, 0), chat("b", 1)]), tokenizer(), assistant_only_loss=True)
    ours.save_messages("out")
    rows = lines_of("out/train.jsonl")
    assert [(len(row["prompt"]), len(row["completion"])) for row in rows] == [(1, 1), (5, 3), (1, 1)]
    assert trained_in_context(by_stock_trl("out")) == trained_in_context(ours.dataset)


def test_packing_changes_nothing_that_is_written_and_kept_columns_stay(jsonl):
    file = jsonl([chat(name, 1) | {"level": 0.7, "id": name} for name in "abc"])
    prepare_dataset(file, tokenizer(), packing=True, keep_columns=["level"]).save_messages("out")
    assert lines_of("out/train.jsonl") == [chat(name, 1) | {"level": 0.7} for name in "abc"]


@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
def test_the_settings_on_the_card_keep_the_ends_that_packing_keeps(jsonl, strategy):
    file = jsonl([{"text": f"Salt {number}. " * 20} for number in range(3)])
    ours = prepare_dataset(file, tokenizer(), packing=True, packing_strategy=strategy, max_length=32)
    ours.save_messages("out")
    assert sorted(values(by_stock_trl("out"), "input_ids")) == sorted(values(ours.dataset, "input_ids"))


PAIRS = [
    {
        "prompt": [say("user", f"Pick {number}")],
        "chosen": [say("assistant", "Yes")],
        "rejected": [say("assistant", bad)],
    }
    for number, bad in enumerate(["No", "Yes", "Never"])
]
IMPLICIT = [{"chosen": chat("a", 1)["messages"], "rejected": [say("user", "Why a 0?"), say("assistant", "No")]}]
LABELLED = [chat("a", 1) | {"label": "false"}, chat("b", 1, 1) | {"label": "true"}]
IDS = {
    "dpo": ("prompt_ids", "chosen_ids", "rejected_ids"),
    "kto": ("prompt_ids", "completion_ids", "label"),
    "reward": ("chosen_ids", "rejected_ids", "margin"),
}
PREFERENCES = [
    ("dpo", [PAIRS, IMPLICIT]),
    ("dpo", [[{"chosen": "The sky is blue", "rejected": "The sky is green"}]]),
    ("kto", [PAIRS, LABELLED]),
    ("reward", [[row | {"margin": 0.5} for row in PAIRS], IMPLICIT]),
    (
        "reward",
        [[{"chosen": "Blue", "rejected": "Green", "margin": 1}], [{"prompt": "A", "chosen": "b", "rejected": "c"}]],
    ),
]


@pytest.mark.parametrize(("kind", "files"), PREFERENCES)
def test_stock_trl_gives_our_preferences(jsonl, kind, files):
    sources = [{"path": str(jsonl(rows, f"source{at}.jsonl"))} for at, rows in enumerate(files)]
    ours = prepare_dataset(sources, tokenizer(), kind)
    ours.save_messages("out")
    assert sorted(values(by_stock_trl("out", kind), *IDS[kind])) == sorted(values(ours.dataset, *IDS[kind]))


def test_prompts_keep_the_columns_of_their_rewards():
    day = datetime.date(2024, 1, 2)
    rows = Dataset.from_list([{"question": f"{number} + 1?", "answer": number + 1, "day": day} for number in range(3)])
    ours = prepare_dataset(rows, tokenizer(), "grpo", dataset_columns={"prompt": "question"}, as_chat=True)
    ours.save_messages("out")
    read = load_dataset("out", split="train", cache_dir="datasets-cache")
    assert list(read) == list(ours.dataset.remove_columns("prompt_ids"))


def test_the_openai_dialect_has_weights_and_call_ids_and_gives_our_rows_again(jsonl):
    parts = [{"type": "text", "text": "Well, ", "weight": 0}, {"type": "text", "text": "yes", "weight": 1}]
    in_part = {"messages": [say("user", "So?"), say("assistant", parts)]}
    file = jsonl([chat("a", 1, 0, 1), in_part, with_a_call("add", {"a": 0.7})])
    ours = prepare_dataset(file, tokenizer(), assistant_only_loss=True)
    ours.save_messages("out", dialect="openai")
    weighted, parted, calling = lines_of("out/train.jsonl")
    assert [weighted, parted] == [chat("a", 1, 0, 1), in_part]
    [call], result = calling["messages"][1]["tool_calls"], calling["messages"][2]
    assert call == {
        "id": result["tool_call_id"],
        "type": "function",
        "function": {"name": "add", "arguments": '{"a": 0.7}'},
    }
    assert calling["tools"] == TOOLS
    assert values(prepare_dataset("out", tokenizer(), assistant_only_loss=True).dataset) == values(ours.dataset)
    assert len(load_dataset("out", split="train", cache_dir="datasets-cache")) == 3


def test_rows_of_several_forms_get_a_file_each_and_no_default(jsonl):
    sources = [
        {"path": str(jsonl([chat("a", 1)], "turns.jsonl")), "assistant_only_loss": True},
        {"path": str(jsonl([chat("b", 1)], "whole.jsonl"))},
        {"path": str(jsonl([{"text": "Salt."}], "notes.jsonl"))},
    ]
    ours = prepare_dataset(sources, tokenizer())
    with pytest.warns(UserWarning, match="train-messages.jsonl and train-messages_2.jsonl and train-text.jsonl"):
        ours.save_messages("out")
    theirs = [row for name in ("messages", "messages_2", "text") for row in values(by_stock_trl("out", config=name))]
    assert theirs == values(ours.dataset)
    with pytest.raises(ValueError, match="Config name is missing"):
        load_dataset("out", cache_dir="datasets-cache")


BY_TURN = {"assistant_only_loss": True}
IN_PART = [{"type": "text", "text": "Well, ", "weight": 0}, {"type": "text", "text": "yes"}]
REFUSED = {
    "1 rows have a weight other": ([chat("a", 1) | {"w": 2}], {"dataset_columns": {"weight": "w"}}),
    "weight other than 0 and 1": ([chat("a", 1)], {"loss_weight": 0.5}),
    "line 2: an answer has the weight 0 while": ([chat("a", 1), chat("b", 0, 1)], {}),
    "line 1: a part of an answer": ([{"messages": [say("user", "So?"), say("assistant", IN_PART)]}], BY_TURN),
    "line 2: the chat opens with": ([chat("a", 0, 1), {"messages": [say("assistant", "Hello")]}], BY_TURN),
    "2 rows have a weight other": ([chat("a", 0.5), chat("b", 1), chat("c", 0, 2)], BY_TURN),
    "line 1: a question has the weight 0": ([{"messages": [say("user", "A", weight=0), say("assistant", "B")]}], {}),
    "is tokenized": ([{"input_ids": [5, 6]}], {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_plain_rows_cannot_say_is_refused_and_nothing_is_written(jsonl, message):
    rows, entry = REFUSED[message]
    ours = prepare_dataset([{"path": str(jsonl(rows)), **entry}], tokenizer())
    with pytest.raises(DataError, match=message):
        ours.save_messages("out")
    assert not list(Path("out").glob("*"))


def test_the_weights_of_pairs_that_were_prepared_before_are_refused_too(jsonl):
    file = jsonl([row | {"w": 2} for row in PAIRS])
    weighted = prepare_dataset(file, tokenizer(), "dpo", dataset_columns={"weight": "w"})
    weighted.save("folder")
    for data in (weighted.dataset, [{"path": "folder"}, {"path": str(jsonl(PAIRS, "others.jsonl"))}]):
        with pytest.raises(DataError, match="a weight other than 0 and 1"):
            prepare_dataset(data, tokenizer(), "dpo").save_messages("out")


@pytest.mark.parametrize("dialect", ["trl", "openai"])
def test_an_evaluation_set_is_written_unweighted_as_it_is_evaluated(jsonl, dialect):
    parts = [{"type": "text", "text": "Because ", "weight": 0.5}, {"type": "text", "text": "b 0."}]
    test = jsonl([chat("a", 0.5), {"messages": [say("user", "Why b 0?"), say("assistant", parts)]}], "test.jsonl")
    prepare_dataset(jsonl([chat("c", 1)]), tokenizer(), eval_dataset=test, **BY_TURN).save_messages("out", dialect)
    assert lines_of("out/test.jsonl") == [chat("a", 1), chat("b", 1)]


def test_images_streams_and_rows_that_trl_prepared_are_refused(jsonl, image_model_folder):
    file = jsonl([chat("a", 1)])
    with pytest.raises(DataError, match="has images"):
        prepare_dataset("examples/data/shapes.jsonl", image_model_folder).save_messages("out")
    with pytest.raises(ValueError, match="is a stream"):
        prepare_dataset(arrowfeed.load_data(file).to_iterable_dataset(), tokenizer()).save_messages("out")
    with pytest.raises(ValueError, match="fast_prepare=False"):
        prepare_dataset(file, tokenizer(), fast_prepare=False).save_messages("out")
    with pytest.raises(ValueError, match="Set assistant_only_loss=True"):
        prepare_dataset(file, tokenizer()).save_messages("out", dialect="openai")


def test_what_another_tool_would_train_otherwise_is_named(jsonl):
    thinking = chat("a", 1, 1)
    thinking["messages"][1]["reasoning_content"] = "Hm"
    with pytest.warns(UserWarning, match="1 conversations .* written whole"):
        prepare_dataset(jsonl([thinking]), tokenizer("qwen3"), **BY_TURN).save_messages("split")
    assert lines_of("split/train.jsonl") == [thinking]
    with pytest.warns(UserWarning, match="1 conversations spell a marker"):
        prepare_dataset(jsonl([chat("<|im_end|>", 1)]), tokenizer()).save_messages("marked")
    unknown = tokenizer()
    unknown.chat_template += " "
    with pytest.warns(UserWarning, match="stock TRL fails"):
        prepare_dataset(jsonl([chat("a", 1)]), unknown, **BY_TURN).save_messages("unknown")


def test_a_rare_row_that_trl_ends_otherwise_is_named_also_beside_another_warning(jsonl):
    """gpt-oss ends the last answer of a chat with a token of its own."""
    rows = [chat(f"{number:02}", 1, 1, 1) for number in range(40)]
    rows[3], rows[5] = chat("a", 1, 0), chat("<|end|>", 1)
    own = tokenizer("gptoss")
    own.add_tokens(["<|end|>", "<|start|>", "<|message|>"], special_tokens=True)
    with pytest.warns(UserWarning, match="spell a marker"), pytest.warns(UserWarning, match="On a sample of what"):
        prepare_dataset(jsonl(rows), own, **BY_TURN).save_messages("out")


def test_a_repair_of_the_tokens_is_named_for_pairs_too(jsonl):
    own = tokenizer()
    ending = [(own.eos_token, own.eos_token_id)]
    own.backend_tokenizer.post_processor = TemplateProcessing(single=f"$A {own.eos_token}", special_tokens=ending)
    ours = prepare_dataset(jsonl([{"chosen": "Blue", "rejected": "Green"}]), own, "reward")
    with pytest.warns(UserWarning, match="doubled EOS"):
        ours.save_messages("out")


def test_a_number_that_datasets_misreads_is_written_exactly_and_named(jsonl):
    ours = prepare_dataset(jsonl([with_a_call("add", {"a": 0.7}), with_a_call("add", {"a": 0.5})]), tokenizer())
    with pytest.warns(UserWarning, match="will change a number in a message of 1 rows"):
        ours.save_messages("out")
    theirs = prepare_dataset(arrowfeed.load_data("out/train.jsonl"), tokenizer(), fast_prepare=False)
    assert values(theirs.dataset) == values(ours.dataset)


def test_the_last_turn_alone_has_our_ids(jsonl):
    thinking = chat("a", 1, 1)
    thinking["messages"][1]["reasoning_content"] = thinking["messages"][3]["reasoning_content"] = "Hm"
    ours = prepare_dataset(jsonl([thinking]), tokenizer("qwen3"), last_turn_only=True)
    ours.save_messages("out")
    assert values(by_stock_trl("out", template="qwen3")) == values(ours.dataset)


@pytest.mark.parametrize("folder", ["out", "memory://messages/out"])
def test_another_export_replaces_only_its_own_files(jsonl, folder):
    file, place = jsonl([chat(number, 1) for number in range(20)]), as_path(folder)
    prepare_dataset(file, tokenizer(), test_split_size=0.3).save_messages(folder)
    (place / "notes.jsonl").write_text("{}")
    (place / "README.md").write_text((place / "README.md").read_text() + "My words.")
    prepare_dataset(file, tokenizer()).save_messages(folder)
    assert {own.name for own in place.iterdir()} == {"README.md", "notes.jsonl", "train.jsonl"}
    assert len(lines_of(place / "train.jsonl")) == 20 and (place / "README.md").read_text().endswith("My words.")
    with pytest.raises(FileExistsError, match=r"notes\.jsonl is in the way"):
        prepare_dataset(file, tokenizer(), eval_dataset={"notes": file}).save_messages(folder)
    with pytest.raises(ValueError, match="already exists"):
        prepare_dataset(file, tokenizer()).save_messages(place.parent)
    assert (place / "notes.jsonl").read_text() == "{}"


def test_load_dataset_does_not_give_its_copy_of_an_earlier_export(jsonl):
    for rows in ([chat("a", 1)], [chat("b", 1)]):
        prepare_dataset(jsonl(rows), tokenizer()).save_messages("out")
        assert list(load_dataset("out", split="train", cache_dir="datasets-cache")) == rows


def test_an_interrupted_export_leaves_no_training_set_beside_another_test_set(jsonl, monkeypatch):
    file, move = jsonl([chat(number, 1) for number in range(20)]), Path.replace
    prepare_dataset(file, tokenizer(), test_split_size=0.3, seed=1).save_messages("out")
    again = prepare_dataset(file, tokenizer(), test_split_size=0.3, seed=2)

    def move_one(source, target):
        move(source, target)
        if target.suffix == ".jsonl":
            assert source.is_relative_to(Path("out").resolve())  # The folder may be a disk of its own.
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", move_one)
        again.save_messages("out")
    assert {own.name for own in Path("out").iterdir()} == {"README.md", "test.jsonl"}
    with pytest.raises((FileNotFoundError, DataError), match="train"):
        prepare_dataset("out", tokenizer())
    again.save_messages("out")
    assert len(lines_of("out/train.jsonl")) == len(again.dataset)


@pytest.mark.parametrize(
    ("rows", "columns"), [(PAIRS, ["prompt", "chosen", "rejected"]), (LABELLED, ["prompt", "completion", "label"])]
)
def test_the_command_finds_the_kind_and_writes_the_test_split(run, jsonl, rows, columns):
    folder = jsonl(rows, "data/train.jsonl").parent
    jsonl(rows[:1], "data/test.jsonl")
    printed = run("prepare", "--format", "messages", "--dataset_name", folder, "--output_dir", "out")
    assert "train.jsonl: 2 rows, for TRL with max_length=1024" in printed
    assert [list(row) for row in lines_of("out/test.jsonl")] == [columns]


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (chat("a", 1) | {"label": "geography"}, "messages"),
        (chat("a", 1) | PAIRS[0], "messages"),
        ({"conversations": PAIRS[0]["prompt"], "chosen": "Yes", "rejected": "No"}, "rejected"),
    ],
)
def test_the_kind_is_sft_only_for_data_that_has_its_own_chats(run, jsonl, row, key):
    run("prepare", "--format", "messages", "--dataset_name", jsonl([row]), "--output_dir", "out")
    assert key in lines_of("out/train.jsonl")[0]


def test_the_command_says_what_it_lacks(run, jsonl):
    flags = ["prepare", "--format", "messages", "--dataset_name", jsonl(PAIRS)]
    with pytest.raises(SystemExit, match="--output_dir"):
        run(*flags)
    with pytest.raises(SystemExit, match="give --kind"):
        run(*flags, "--output_dir", "out", "--beta", 0.2)
    with pytest.raises(SystemExit, match="--kind is 'mlm'"):
        run(*flags, "--output_dir", "out", "--kind", "mlm")


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        ([alpaca(1), {"instruction": "Say nothing", "output": ""}, alpaca(2)], ["--on_bad_row", "skip"]),
        ([{"q": "One?", "a": "Two"}], ["--dataset_columns", '{"prompt": "q", "completion": "a"}', "--as_chat"]),
        (LABELLED, ["--format", "kto"]),
    ],
)
def test_compare_gives_trl_the_cleaned_rows_where_it_cannot_read_the_data(run, jsonl, rows, flags):
    printed = run("compare", "--dataset_name", jsonl(rows), *flags)
    assert "as arrowfeed has cleaned them" in printed and "No differences" in printed


def test_compare_shows_what_trl_misreads_and_then_the_cleaned_rows(run, jsonl, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        run("compare", "--dataset_name", jsonl([sharegpt(1)]))
    as_given, _, cleaned = capsys.readouterr().out.partition("as arrowfeed has cleaned them")
    assert "Differences: 1" in as_given and "No differences" in cleaned


@pytest.mark.parametrize("entry", [{"dataset_columns": {"weight": "w"}}, {"loss_weight": 2}])
def test_compare_counts_weights_as_a_difference(run, jsonl, capsys, entry):
    sources = [{"path": str(jsonl([chat("a", 1) | {"w": 2}])), **entry}]
    with pytest.raises(SystemExit, match=r"^1$"):
        run("compare", "--datasets", json.dumps(sources))
    assert (
        "1 rows have a weight other than 0 and 1, which TRL does not apply\nDifferences: 1" in capsys.readouterr().out
    )


def test_a_folder_with_weights_opens_only_where_they_are_applied(jsonl, run):
    file = jsonl([chat("a", 1) | {"w": 2}, chat("b", 1) | {"w": 1}])
    prepare_dataset(file, small_tokenizer(), dataset_columns={"weight": "w"}).save("out")
    assert json.loads(Path("out/arrowfeed.json").read_text())["format"] > 2  # Release 0.2.0 reads 1 and 2.
    for load in (load_from_disk, load_dataset):
        with pytest.raises(FileNotFoundError, match="these rows have weights"):
            load("out")
    assert prepare_dataset("out", small_tokenizer()).report.weighted == 1
    assert len(arrowfeed.load_data("out/train")) == 2
    for data in (["out"], [file, "--dataset_columns", '{"weight": "w"}'], [jsonl([chat("a", 0.5)], "turns.jsonl")]):
        for trainer in ("specforge", "speculators"):
            with pytest.raises(SystemExit, match="weight"):
                run(
                    "prepare",
                    "--format",
                    trainer,
                    "--output_dir",
                    "drafts",
                    "--draft_vocab_size",
                    8,
                    "--dataset_name",
                    *data,
                )
