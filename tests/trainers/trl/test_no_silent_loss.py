"""Columns that are not read, rows that are dropped, and checks that could not run are all said aloud."""

import json
import re
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import trl
from datasets import Dataset

import arrowfeed
from arrowfeed import DataError
from arrowfeed.schema.shapes import GLUED
from tests.chat.reference import shipped
from tests.schema.dialects import schema
from tests.schema.forms import write_jsonl
from tests.support import small_tokenizer, without_trace
from tests.trainers.trl import test_preferences as preferences
from tests.trainers.trl.both import assistant, build, examples, ours, stock, trained_text, user, with_template

pytestmark = pytest.mark.filterwarnings("ignore:The data has", "ignore:For .* rows", "ignore:.* are dropped")

CHAT = [user("Is it low tide?"), assistant("Yes.")]
SYSTEM = {"role": "system", "content": "Be brief."}
QA, MAPPING = {"question": "Is it low tide?", "answer": "Yes."}, {"prompt": "question", "completion": "answer"}


@contextmanager
def said():
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"text": "Yes.", "instruction": "Is it low tide?"}, "instruction"),
        ({"text": "Is it low tide?", "output": "Yes."}, "output"),
        ({"prompt": "Now?", "completion": " Yes.", "history": [["Hi", "Yo"]]}, "history"),
        ({"prompt": "Now?", "completion": " Yes.", "System": "Be brief."}, "System"),
        ({"messages": CHAT, "context": "Tide tables."}, "context"),
        ({"messages": [SYSTEM, *CHAT], "system": "Be long."}, "system"),
        ({"messages": CHAT, "image_url": "pier.png"}, "image_url"),
        ({"text": json.dumps(CHAT)}, "text"),
        ({"messages": CHAT, "rejected_response": "No."}, "rejected_response"),
        ({"prompt": "Now?", "completion": " Yes.", "label": False}, "label"),
    ],
)
def test_a_column_that_matters_is_named_for_the_rows_in_which_it_is_filled(small, row, column, packing):
    blank = row | {column: "Plain." if column == "text" else None}
    with said() as texts:
        ours([blank] * 20 + [row] * 2, small, packing=packing)
    assert [text for text in texts if f"For 2 rows of the train dataset, the column {column!r}" in text]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "prompt": "Is it  low tide?", "answer": "42", "source": "web"},
        {"text": "### Is it low tide?\n### Yes.", "instruction": "Is it low tide?", "input": "", "output": "Yes."},
        {"messages": [SYSTEM, *CHAT], "system": "Be brief.", "history": []},
        {"messages": CHAT, "chosen": CHAT, "label": True},
        {"text": '{"from": "Paris"}', "label": 0},
    ],
)
def test_a_column_that_is_empty_or_repeats_the_example_passes_in_silence(small, row):
    with said() as texts:
        ours([row] * 2, small)
    assert texts == []


@pytest.mark.parametrize(
    "more",
    [
        {"functions": ["foo"]},
        {"functions": [{"name": "foo", "line": 3}]},
        {"system": {"os": "linux"}},
        {"Tool Config": "v2"},
    ],
    ids=str,
)
def test_metadata_under_the_name_of_a_part_is_named_and_not_read(more):
    rows, tokenizer = [{"messages": CHAT} | more], with_template(shipped("qwen3"))
    with pytest.warns(UserWarning, match=f"the column {min(more)!r} is filled but not read"):
        assert examples(ours(rows, tokenizer).train_dataset) == examples(stock(rows, tokenizer).train_dataset)


@pytest.mark.parametrize("tools", [None, [schema("tide")]])
def test_geminis_tool_config_is_a_setting_and_not_a_tool(tools):
    row, tokenizer = {"messages": CHAT} | ({"tools": tools} if tools else {}), with_template(shipped("qwen3"))
    mine = ours([row | {"toolConfig": {"functionCallingConfig": {"mode": "AUTO"}}}], tokenizer)
    assert examples(mine.train_dataset) == examples(stock([row], tokenizer).train_dataset)
    assert mine.prepare_reports["train"].noticed == {}


def test_sft_on_pairs_names_the_answer_that_it_does_not_read(small):
    with said() as texts:
        ours([{"messages": CHAT, "chosen": CHAT, "rejected": [CHAT[0], assistant("No.")]}], small)
    assert ["'rejected' is filled but not read" in text and "DPO" in text for text in texts] == [True]


def test_a_mapped_question_is_noticed_until_it_is_a_chat(small):
    assert ours([QA], small, dataset_columns=MAPPING).prepare_reports["train"].noticed[GLUED] == 1
    assert GLUED not in ours([QA], with_template(None), dataset_columns=MAPPING).prepare_reports["train"].noticed
    row = QA | {"system": "Be brief.", "history": [["Hi", "Yo"]]}
    mine = ours([row], small, dataset_columns=MAPPING, as_chat=True)
    plain = {"prompt": [SYSTEM, user("Hi"), assistant("Yo"), CHAT[0]], "completion": CHAT[1:]}
    assert examples(mine.train_dataset) == examples(stock([plain], small).train_dataset)
    assert (trained_text(mine), mine.prepare_reports["train"].noticed) == ("Yes.<|im_end|>\n", {})


@pytest.mark.parametrize("kind", list(preferences.COLUMNS))
def test_as_chat_makes_turns_of_a_plain_pair(small, kind):
    mine = preferences.ours(kind, [{"prompt": "Now?", "chosen": "Yes.", "rejected": "No."}] * 2, small, as_chat=True)
    plain = {"prompt": [user("Now?")], "chosen": [assistant("Yes.")], "rejected": [assistant("No.")]}
    assert preferences.ids(mine, kind) == preferences.ids(preferences.stock(kind, [plain] * 2, small), kind)


def test_as_chat_reads_quoted_messages_and_says_where_it_cannot_apply(small):
    wanted = examples(stock([{"messages": CHAT}], small).train_dataset)
    assert examples(ours([{"text": json.dumps(CHAT)}], small, as_chat=True).train_dataset) == wanted
    with pytest.warns(UserWarning, match="as_chat=True has no effect"):
        ours([{"text": "Plain."}], small, as_chat=True)
    with pytest.raises(DataError, match="needs a chat template"):
        ours([{"prompt": "a", "completion": "b"}], with_template(None), as_chat=True)


def test_a_mapping_leaves_an_evaluation_set_with_the_usual_names_alone(small):
    sets = {"usual": [{"prompt": QA["question"], "completion": QA["answer"]}], "mapped": [QA]}
    given = {"eval_dataset": {name: Dataset.from_list(rows) for name, rows in sets.items()}}
    trainer = ours([QA], small, dataset_columns=MAPPING, as_chat=True, given=given)
    assert [examples(each) for each in trainer.eval_dataset.values()] == [examples(trainer.train_dataset)] * 2
    with pytest.raises(DataError, match="maps 'prompt' to 'question'"):
        ours(sets["usual"], small, dataset_columns=MAPPING)


@pytest.mark.parametrize(
    ("kind", "row", "wanted"),
    [
        ("SFT", QA, MAPPING),
        (
            "SFT",
            {"id": "a1", "answer": "Yes.", "problem": "Now?", "level": 3},
            {"prompt": "problem", "completion": "answer"},
        ),
        ("SFT", {"dialog": CHAT, "topic": "sea"}, {"messages": "dialog"}),
        ("SFT", {"version": 2, "data": [1, 2]}, None),
        (
            "DPO",
            {"q": "Now?", "worse": "No.", "better": "Yes."},
            {"prompt": "q", "chosen": "better", "rejected": "worse"},
        ),
        ("DPO", QA, None),
        ("KTO", {"dialog": CHAT, "ok": True}, {"messages": "dialog", "label": "ok"}),
        ("KTO", {"dialog": CHAT[:1], "ok": True}, None),
    ],
)
def test_a_mapping_is_suggested_only_if_it_works(small, kind, row, wanted):
    prepare = partial(ours if kind == "SFT" else partial(preferences.ours, kind), [row] * 2, small)
    with pytest.raises(DataError, match="dataset_columns") as error:
        prepare()
    assert re.findall(r"dataset_columns=(\{.*?\})", str(error.value)) == [json.dumps(wanted)] * bool(wanted)
    assert wanted is None or len(prepare(dataset_columns=wanted).train_dataset) == 2


@pytest.mark.parametrize(("long_rows", "warns"), [(1, False), (2, True)])
def test_dropping_over_a_twentieth_of_the_rows_is_warned_of(small, long_rows, warns):
    short, long = ({"prompt": "a " * words, "chosen": " b", "rejected": " c"} for words in (1, 50))
    with said() as texts:
        preferences.ours("DPO", [short] * (20 - long_rows) + [long] * long_rows, small, max_length=20)
    wanted = ["2 of the 20 rows of the train dataset (10.0%) are dropped (2: the prompt fills max_length)."]
    assert [text for text in texts if "dropped" in text] == wanted * warns


def test_pairs_that_differ_only_in_what_the_template_leaves_out_do_not_blame_max_length(small):
    row = {side: [assistant("Yes.", reasoning_content=side)] for side in ("chosen", "rejected")}
    with said() as texts, pytest.raises(DataError, match="written as the same text") as error:
        preferences.ours("DPO", [row | {"prompt": CHAT[:1]}] * 2, small)
    assert "max_length" not in str(error.value)
    assert any("leaves out reasoning" in text for text in texts)


def patch_trl(monkeypatch, change):
    original = trl.SFTTrainer._prepare_dataset

    def changed(self, dataset, processing_class, args, packing, formatting_func, dataset_name):
        return change(original(self, dataset, processing_class, args, packing, formatting_func, dataset_name))

    changed.__module__ = original.__module__
    monkeypatch.setattr(trl.SFTTrainer, "_prepare_dataset", changed)


def test_a_sample_on_which_trl_raises_is_warned_of(small, monkeypatch):
    patch_trl(monkeypatch, lambda dataset: 1 / 0)
    with pytest.warns(UserWarning, match="TRL fails on a sample of the train dataset .ZeroDivisionError"):
        report = build(arrowfeed, [{"messages": CHAT}], small).prepare_reports["train"]
    assert report.check.startswith("skipped")


@pytest.mark.parametrize("streamed", [False, True])
def test_bad_rows_are_counted_and_listed_on_trls_path(small, monkeypatch, tmp_path, streamed):
    patch_trl(monkeypatch, lambda dataset: dataset.map(lambda row: {"input_ids": row["input_ids"][::-1]}))
    data = arrowfeed.load_data(write_jsonl(tmp_path / "rows.jsonl", [{"text": "a"}] * 20 + [{"text": None}]))
    with pytest.warns(UserWarning, match="differently"):
        trainer = build(
            arrowfeed, data.to_iterable_dataset() if streamed else data, small, on_bad_row="skip", max_steps=1
        )
    report = trainer.prepare_reports["train"]
    assert (len(list(trainer.train_dataset)), report.path, report.dropped) == (20, "host", {"bad row": 1})
    assert len(report.skipped) == 1
    assert ("row 20 of the stream" if streamed else "rows.jsonl line 21") in report.skipped[0]


@pytest.mark.parametrize("on_the_instance", [False, True])
def test_a_users_own_apply_chat_template_runs_and_its_result_is_the_key(on_the_instance):
    tokenizer = small_tokenizer()
    base = type(tokenizer)

    def with_persona(self, messages, *args, **kwargs):
        return base.apply_chat_template(self, [{"role": "system", "content": self.persona}, *messages], *args, **kwargs)

    if on_the_instance:
        tokenizer.apply_chat_template = with_persona.__get__(tokenizer)
    else:
        tokenizer.__class__ = type("Persona", (base,), {"apply_chat_template": with_persona})
    for tokenizer.persona, built in (("A pilot.", 1), ("A diver.", 1), ("A pilot.", 0)):
        trainer = ours([{"messages": CHAT}], tokenizer, assistant_only_loss=True)
        assert tokenizer.persona in tokenizer.decode(trainer.train_dataset[0]["input_ids"])
        assert (trained_text(trainer), trainer.prepare_reports["train"].shards_built) == ("Yes.<|im_end|>\n", built)


def test_reward_ids_under_their_old_names_are_renamed_as_trl_renames_them(small):
    rows = [{"chosen_input_ids": [3, 4], "rejected_input_ids": [5], "margin": 0.5}] * 2
    mine, theirs = (side("Reward", rows, small).train_dataset for side in (preferences.ours, preferences.stock))
    assert without_trace(mine.to_list()) == theirs.to_list()
