"""Ordinary inputs that stock TRL gets wrong: each must give what TRL makes of the clean form."""

import json
import re

import pytest
from datasets import Dataset
from tokenizers.processors import TemplateProcessing
from trl.chat_template_utils import qwen2_5_chat_template, qwen3_chat_template

import arrowfeed
from arrowfeed import DataError
from arrowfeed.chat import batch, fitting, history, markers, reasoning
from arrowfeed.schema import repairs
from arrowfeed.schema.columns import extras
from arrowfeed.schema.dialects import DIALECTS
from arrowfeed.tasks.images import encoding
from tests.support import ROOT, fresh_tokenizer
from tests.tokens.families import stand_in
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

HELLO = {"messages": [user("Hi"), assistant("Yo")]}


@pytest.fixture(scope="module")
def qwen():
    return with_template(qwen3_chat_template)


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [user("Go"), assistant("", tool_calls=[call])]}


def turns(*pairs):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in pairs]}


def parts(text):
    return [{"type": "text", "text": text}]


def assert_listed(report):
    assert report.repaired
    table = (ROOT / "docs" / "differences.md").read_text()
    assert [label for label in report.repaired if f"`{label}`" not in table] == []


REPAIRS = {
    "sharegpt": ([turns(("human", "Hi"), ("gpt", "Yo"))], [HELLO]),
    "sharegpt in capitals": ([turns(("Human", "Hi"), ("GPT", "Yo"))], [HELLO]),
    "sharegpt tools": (
        [turns(("human", "Go"), ("function_call", '{"name": "f", "arguments": {"a": 1}}'), ("observation", "2"))],
        [{"messages": [*calling("f", {"a": 1})["messages"], {"role": "tool", "content": "2"}]}],
    ),
    "conversations with roles": ([{"conversations": HELLO["messages"]}], [HELLO]),
    "alpaca": (
        [{"instruction": "Add", "input": "1 2", "output": "3"}],
        [{"prompt": [user("Add\n\n1 2")], "completion": [assistant("3")]}],
    ),
    "spare prompt": ([HELLO | {"prompt": "Hi"}], [HELLO]),
    "spare text": ([{"prompt": "a", "completion": " b", "text": "a b"}], [{"prompt": "a", "completion": " b"}]),
    "content parts": ([{"messages": [user(parts("Hi")), assistant(parts("Yo"))]}], [HELLO]),
    "null kwargs": (
        [HELLO | {"chat_template_kwargs": None}, HELLO | {"chat_template_kwargs": {"enable_thinking": False}}],
        [HELLO, HELLO | {"chat_template_kwargs": {"enable_thinking": False}}],
    ),
    "null padding": ([calling("f", {"a": 1}), calling("g", {"b": 2})],) * 2,
    "string arguments": ([calling("f", '{"a": 1}')], [calling("f", {"a": 1})]),
}


@pytest.mark.parametrize("fault", REPAIRS)
def test_a_repaired_input_gives_trls_result_for_the_clean_one(qwen, fault):
    given, clean = REPAIRS[fault]
    trainer = ours(given, qwen)
    assert examples(trainer.train_dataset) == [examples(stock([row], qwen).train_dataset)[0] for row in clean]
    assert_listed(trainer.prepare_reports["train"])


def test_alpaca_is_plain_text_without_a_chat_template():
    trainer = ours([{"instruction": "Add", "input": "1 2", "output": "3"}], with_template(None))
    assert trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]).startswith("Add\n\n1 2")
    assert trained_text(trainer).lstrip() == "3<|im_end|>"


def test_other_column_names_need_a_mapping_and_the_error_shows_it(small):
    data = [{"question": "Why?", "answer": " So."}]
    with pytest.raises(DataError, match=r"\['question', 'answer'\].*dataset_columns=") as raised:
        ours(data, small)
    mapping = json.loads(re.search(r"dataset_columns=(\{.*\})", str(raised.value))[1])
    assert trained_text(ours(data, small, dataset_columns=mapping)) == " So.<|im_end|>"


def test_a_role_that_the_template_leaves_out_is_named():
    data = [{"messages": [{"role": "narrator", "content": "Once"}, *HELLO["messages"]]}]
    with pytest.raises(DataError, match=r"row 0.*narrator"):
        ours(data, with_template(qwen2_5_chat_template))


FILE_VALUES = {
    "numbers": [calling("f", {"a": 0.7}), calling("f", {"a": 1.5e-12}), calling("f", {"a": 2})],
    "strings that look like JSON": [{"messages": [user(text), assistant("Yo")]} for text in ("42", '{"ok": true}')],
    "dates": [{"prompt": "When? ", "completion": "2024-01-02"}] * 2,
}


@pytest.mark.parametrize("kind", FILE_VALUES)
def test_values_in_a_file_reach_the_model_unchanged(qwen, tmp_path, kind):
    given = clean = FILE_VALUES[kind]
    if kind.startswith("strings"):
        given, clean = [*given, {"messages": [user(parts("Hi")), assistant("Yo")]}], [*clean, HELLO]
    file = tmp_path / "data.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in given))
    assert examples(ours(file, qwen).train_dataset) == [examples(stock([row], qwen).train_dataset)[0] for row in clean]


def test_a_first_tool_call_late_in_a_file_is_trained(qwen, tmp_path):
    file = tmp_path / "data.jsonl"
    filler = json.dumps(HELLO | {"note": "x" * 2**20}) + "\n"
    file.write_text(filler * 11 + json.dumps(calling("f", {"a": 1})) + "\n")
    assert '"arguments": {"a": 1}' in trained_text(ours(file, qwen), 11)


def test_bos_and_eos_appear_once():
    tokenizer = fresh_tokenizer("FacebookAI/roberta-base")
    trainer = ours([{"text": text} for text in ("Hi", "<s>Hi", "Hi</s>", "<s>Hi</s>")], tokenizer)
    assert [tokenizer.decode(ids) for ids, _ in examples(trainer.train_dataset)] == ["<s>Hi</s>"] * 4
    assert_listed(trainer.prepare_reports["train"])


@pytest.mark.parametrize("family", ["metaspace-first", "llama2", "llama3"])
@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("SFT", {"text": "<s>the model learns"}),
        ("SFT", {"prompt": "<s>the model", "completion": " learns"}),
        ("DPO", {"prompt": "<s>the model", "chosen": " learns", "rejected": " 1024"}),
        ("KTO", {"prompt": "<s>the model", "completion": " learns", "label": True}),
        ("Reward", {"chosen": "<s>the model learns", "rejected": "<s>the model 1024"}),
    ],
)
def test_a_text_that_starts_with_bos_is_tokenized_as_it_is_written(family, kind, row):
    adding, bare = (stand_in(family, bos_token="<s>", eos_token="</s>", pad_token="</s>") for _ in range(2))
    bare.backend_tokenizer.post_processor = TemplateProcessing("$A")
    got, expected = (
        arrowfeed.prepare_dataset(Dataset.from_list([row] * 2), each, kind=kind.lower()) for each in (adding, bare)
    )
    assert got.report.path == "fast"
    assert got.report.repaired["doubled BOS removed"] >= 2
    assert got.dataset.to_list() == expected.dataset.to_list()


TWO_ANSWERS = [user("assistant\nNo"), assistant("One"), user("And?"), assistant("Two")]


def test_an_unknown_template_gives_the_spans_of_its_marked_twin():
    known, data = with_template(qwen2_5_chat_template), [{"messages": TWO_ANSWERS}]
    trainer = ours(data, with_template("{# edited #}" + qwen2_5_chat_template), assistant_only_loss=True)
    assert trained_text(trainer).replace("\n", "") == "One<|im_end|>Two<|im_end|>"
    assert trainer.train_dataset[0]["input_ids"] == stock(data, known).train_dataset[0]["input_ids"]
    assert_listed(trainer.prepare_reports["train"])


@pytest.mark.parametrize("assistant_only", [True, False])
def test_a_message_of_weight_zero_is_not_trained(small, assistant_only):
    messages = [user("Hi"), assistant("Wrong", weight=0), user("Again"), assistant("Right", weight=1)]
    trainer = ours([{"messages": messages}], small, assistant_only_loss=assistant_only)
    text = trained_text(trainer)
    assert ("Wrong" in text, "Right<|im_end|>" in text, "Again" in text) == (False, True, not assistant_only)
    assert_listed(trainer.prepare_reports["train"])


def test_the_last_turn_can_be_trained_alone(small):
    assert trained_text(ours([{"messages": TWO_ANSWERS}], small, last_turn_only=True)).strip() == "Two<|im_end|>"


@pytest.mark.parametrize("mask", ["loss_mask", "completion_mask"])
def test_supplied_masks_are_honoured_unless_turned_off(small, mask):
    data = [{"input_ids": [5, 6, 7], mask: [0, 1, 1]}]
    trainer = ours(data, small)
    assert trainer.train_dataset[0]["labels"] == [-100, 6, 7]
    assert ours(data, small, completion_only_loss=False).train_dataset[0]["labels"] == [5, 6, 7]
    assert_listed(trainer.prepare_reports["train"])


def test_padding_is_removed(small):
    data = [
        {"input_ids": [5, 6, 2], "attention_mask": [1, 1, 0]},
        {"input_ids": [2, 8, 9], "attention_mask": [0, 1, 1]},
    ]
    trainer = ours(data, small)
    assert examples(trainer.train_dataset) == [([5, 6], [5, 6]), ([8, 9], [8, 9])]
    assert_listed(trainer.prepare_reports["train"])


LONG_PROMPT, SHORT = {"prompt": "word " * 30, "completion": "end"}, {"prompt": "a", "completion": " b"}


def test_rows_without_a_target_are_dropped_before_packing(small):
    trainer = ours([LONG_PROMPT, SHORT], small, packing=True, max_length=16)
    assert documents(trainer.train_dataset) == examples(stock([SHORT], small).train_dataset)
    assert trainer.prepare_reports["train"].dropped == {"no token to train on within max_length": 1}


def test_nothing_to_train_on_is_an_error_that_says_why(small):
    with pytest.raises(DataError, match=r"nothing to train on.*Raise `max_length`, which is 16"):
        ours([LONG_PROMPT], small, packing=True, max_length=16)
    with pytest.raises(DataError, match="has no rows"):
        ours(Dataset.from_dict({"text": []}), small)


def test_long_documents_are_cut_with_a_warning_dropped_or_refused(small):
    data = [{"input_ids": [5] * 10}, {"input_ids": [6] * 30}]
    with pytest.warns(UserWarning, match=r"cuts 50\.0% of the tokens"):
        report = ours(data, small, max_length=10).prepare_reports["train"]
    assert (report.tokens_in, report.tokens_out, report.tokens_cut, report.rows_cut) == (40, 20, 20, 1)
    assert examples(ours(data, small, max_length=10, on_too_long="drop").train_dataset) == [([5] * 10, [5] * 10)]
    with pytest.raises(DataError, match=r"row 1.*30 tokens, and max_length is 10"):
        ours(data, small, max_length=10, on_too_long="error", on_bad_row="skip")


BAD_ROWS = {
    "null text": ({"text": "fine"}, {"text": None}, "text"),
    "no messages": (HELLO, {"messages": []}, "messages"),
    "null messages": (HELLO, {"messages": None}, "messages"),
    "null content": (HELLO, {"messages": [user("Hi"), assistant(None)]}, "messages"),
    "no answer": (HELLO, {"messages": [user("Hi")]}, "messages"),
}


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("fault", BAD_ROWS)
def test_a_bad_row_is_named_or_skipped_and_listed(small, fault, position):
    good, bad, column = BAD_ROWS[fault]
    data, settings = [good] * position + [bad, good], {"assistant_only_loss": column == "messages"}
    with pytest.raises(DataError, match=rf"row {position}, column '{column}': .*on_bad_row"):
        ours(data, small, **settings)
    report = ours(data, small, on_bad_row="skip", **settings).prepare_reports["train"]
    assert (report.rows_out, report.dropped) == (position + 1, {"bad row": 1})
    assert report.skipped[0].startswith(f"row {position}, column '{column}'")


@pytest.mark.parametrize("line", ['{"text": "cut off', '{"text": "\\ud800"}', '{"text": null}'])
def test_a_bad_line_is_named_by_file_and_line(small, tmp_path, line):
    file = tmp_path / "data.jsonl"
    file.write_text(f'{{"text": "a"}}\n\n{line}\n{{"text": "b"}}\n')
    with pytest.raises(DataError, match=r"data\.jsonl.* line 3"):
        ours(file, small)
    report = ours(file, small, on_bad_row="skip").prepare_reports["train"]
    assert (report.rows_out, sum(report.dropped.values())) == (2, 1)
    assert "line 3" in report.skipped[0]


def test_assistant_only_loss_on_plain_text_is_refused(small):
    with pytest.raises(DataError, match="needs conversations"):
        build(arrowfeed, [{"text": "Hi"}], small, assistant_only_loss=True)


def test_tool_calls_that_the_template_leaves_out_are_a_bad_row(small, qwen):
    with pytest.raises(DataError, match="row 1: the chat template leaves out a tool call"):
        ours([HELLO, calling("f", {"a": 1})], small)
    assert ours([calling("f", {"a": 1})], qwen).prepare_reports["train"].noticed == {}


def test_wrapped_packing_is_warned_of_with_the_setting_to_change(small):
    with pytest.warns(UserWarning, match='see each other, which packing_strategy="bfd_split"'):
        ours([SHORT], small, packing=True, packing_strategy="wrapped")


def test_every_repair_is_in_the_table_of_differences():
    table = (ROOT / "docs" / "differences.md").read_text()
    labels = [label for module in (repairs, fitting) for name, label in vars(module).items() if name.isupper()]
    labels += [dialect.label for dialect in DIALECTS]
    labels += [batch.DERIVED, batch.END_MARKER, history.PROMPT_KEPT, encoding.TOOLS_WRITTEN]
    labels += [markers.WRITTEN_ONCE, markers.KEPT_AS_TEXT, reasoning.BLOCK_MOVED, reasoning.THINKING_ON]
    labels += [extras.WEIGHT_ZERO, extras.VARIABLE_COLUMN, extras.REASONING_COLUMN]
    assert [label for label in labels if isinstance(label, str) and f"`{label}`" not in table] == []
