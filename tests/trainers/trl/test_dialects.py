"""Files in every dialect, through the trainers, against stock TRL on the canonical form."""

import csv
import json
import random
import warnings

import pytest
from datasets import IterableDataset

import arrowfeed
from arrowfeed import DataError
from tests.chat.reference import shipped
from tests.schema.dialects import DIALECTS, conversation, schema, without
from tests.schema.forms import write_jsonl
from tests.trainers.trl import test_preferences as preferences
from tests.trainers.trl.both import assistant, examples, ours, stock, trained_text, user, with_template

pytestmark = pytest.mark.filterwarnings("ignore:The data has", "ignore:For .* rows", "ignore:.* are dropped")

ASK, YES, NO = user("Is it low tide?"), assistant("Yes."), assistant("No idea.")
SYSTEM = {"role": "system", "content": "Be brief."}
PAIR = {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}
LONG = {"max_length": 4096}
every_kind = pytest.mark.parametrize("kind", list(preferences.COLUMNS))


def as_it_is(rows):
    """A stream, in which Arrow gives no call the arguments of another."""
    return IterableDataset.from_generator(lambda: iter(rows))


def file_of(rows, tmp_path):
    return arrowfeed.load_data(write_jsonl(tmp_path / "rows.jsonl", rows))


def text_of(trainer):
    return trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])


@pytest.mark.parametrize("template", ["qwen3", "glm4moe", "qwen3_5_think"])
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.slow(every=2)
def test_random_conversations_in_each_dialect_get_the_tokens_of_the_canonical_form(dialect, template, tmp_path):
    write, choices, absent = DIALECTS[dialect]
    rng, tokenizer = random.Random(dialect + template), with_template(shipped(template))
    rows = [conversation(rng, **choices) for _ in range(12)]
    plain = [without(row, *absent) for row in rows]
    for message in (message for row in plain for message in row["messages"] if isinstance(message["content"], dict)):
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
    settings = LONG | {"assistant_only_loss": template != "glm4moe", "max_steps": 1}
    written = list(map(write, rows))
    if dialect == "llama-factory" and not settings["assistant_only_loss"]:  # It gives questions the weight 0.
        written = [row | {"messages": [each | {"loss_weight": 1} for each in row["messages"]]} for row in written]
    mine = ours(file_of(written, tmp_path), tokenizer, split_turns=False, **settings)
    assert examples(mine.train_dataset) == examples(stock(as_it_is(plain), tokenizer, **settings).train_dataset)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_labelled_conversation_in_each_dialect_trains_kto(dialect, tmp_path):
    write, choices, absent = DIALECTS[dialect]
    rng, tokenizer = random.Random(dialect), with_template(shipped("qwen3"))
    rows = [conversation(rng, **choices) for _ in range(6)]
    given = [write(row) | {"kto_tag": index % 2 == 0} for index, row in enumerate(rows)]
    plain = [without(row, *absent) | {"label": index % 2 == 0} for index, row in enumerate(rows)]
    mine, wanted = (preferences.ours("KTO", file_of(each, tmp_path), tokenizer, **LONG) for each in (given, plain))
    assert preferences.ids(mine, "KTO") == preferences.ids(wanted, "KTO")


PAIRS = {
    "openai": (
        {"input": {"messages": [ASK], "tools": []}, "preferred_output": [YES], "non_preferred_output": [NO]},
        PAIR,
    ),
    "openai with tools": (
        {
            "input": {"messages": [ASK], "tools": [schema("tide")]},
            "preferred_output": [YES],
            "non_preferred_output": [NO],
        },
        PAIR | {"tools": json.dumps([schema("tide")])},
    ),
    "a rejected response": ({"messages": [ASK, YES], "rejected_response": NO["content"]}, PAIR),
    "a rejected response as messages": ({"messages": [ASK, YES], "rejected_response": [NO]}, PAIR),
    "rejected messages": ({"messages": [ASK, YES], "rejected_messages": [ASK, NO]}, PAIR),
    "chosen and rejected messages": ({"chosen_messages": [ASK, YES], "rejected_messages": [ASK, NO]}, PAIR),
    "as Python prints them": ({"chosen": repr([ASK, YES]), "rejected": repr([ASK, NO])}, PAIR),
    "objects in strings": (
        {side: json.dumps({"messages": [ASK, *PAIR[side]]}) for side in ("chosen", "rejected")},
        PAIR,
    ),
    "a question": ({"question": ASK["content"], "chosen": [YES], "rejected": [NO]}, PAIR),
    "a plain input": (
        {"input": "Tide?", "chosen": " Yes", "rejected": " No"},
        {"prompt": "Tide?", "chosen": " Yes", "rejected": " No"},
    ),
    "a system column": (PAIR | {"system": "Be brief."}, PAIR | {"prompt": [SYSTEM, ASK]}),
}


@every_kind
@pytest.mark.parametrize("case", PAIRS)
@pytest.mark.slow(every=2)
def test_pairs_in_other_layouts_get_the_ids_of_trls_own(kind, case, tmp_path):
    given, plain = PAIRS[case]
    tokenizer = with_template(shipped("qwen2_5"))
    mine = preferences.ours(kind, file_of([given] * 2, tmp_path), tokenizer, **LONG)
    assert preferences.ids(mine, kind) == preferences.ids(preferences.stock(kind, [plain] * 2, tokenizer, **LONG), kind)


CHATS = {
    "a system column": ({"system": "Be brief.", "messages": [ASK, YES]}, [SYSTEM, ASK, YES]),
    "a padded role": ({"messages": [ASK | {"role": " user\n"}, YES]}, [ASK, YES]),
    "a refusal": ({"messages": [ASK, {"role": "assistant", "content": None, "refusal": "No idea."}]}, [ASK, NO]),
    "an empty list of calls": ({"messages": [ASK, YES | {"tool_calls": []}]}, [ASK, YES]),
    "exchanges": ({"conversation": [{"human": ASK["content"], "assistant": "Yes."}]}, [ASK, YES]),
    "query and response": (
        {"query": ASK["content"], "response": "Yes.", "history": [["Hi", "Yo"]]},
        [user("Hi"), assistant("Yo"), ASK, YES],
    ),
    "input and output": ({"input": ASK["content"], "output": [{"type": "message", **YES}]}, [ASK, YES]),
    "a bare list": ([ASK, YES], [ASK, YES]),
    "an object in a string": (
        {"messages": json.dumps({"system": "Be brief.", "messages": [ASK, YES]})},
        [SYSTEM, ASK, YES],
    ),
}


@pytest.mark.parametrize("case", CHATS)
def test_chats_in_other_layouts_get_the_text_of_the_plain_one(case, tmp_path):
    tokenizer = with_template(shipped("llama3_1"))
    text = text_of(ours(file_of([CHATS[case][0]] * 2, tmp_path), tokenizer))
    assert text == tokenizer.apply_chat_template(CHATS[case][1], tokenize=False)


@pytest.mark.parametrize("assistant_only_loss", [False, True])
@pytest.mark.parametrize("template", ["deepseekv4_1_flash", "inkling", "gemma3"])
def test_text_parts_get_trls_labels_where_the_template_reads_them(template, assistant_only_loss):
    parts = [{"type": "text", "text": text} for text in ("One. ", "Two.")]
    rows, tokenizer = [{"messages": [user(parts), assistant(parts)]}] * 20, with_template(shipped(template))
    mine, theirs = (side(rows, tokenizer, assistant_only_loss=assistant_only_loss) for side in (ours, stock))
    assert examples(mine.train_dataset) == examples(theirs.train_dataset)


def test_a_csv_that_pandas_wrote_trains_as_its_lists(small, tmp_path):
    row = {"system": [{"text": "Be brief."}], "messages": [user('It\'s "low"?'), YES], "tools": [schema("tide")]}
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    tokenizer = with_template(shipped("qwen3"))
    wanted = tokenizer.apply_chat_template([SYSTEM, *row["messages"]], tools=row["tools"], tokenize=False)
    assert text_of(ours(str(tmp_path / "rows.csv"), tokenizer)) == wanted


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss_mask": 0}, {"loss_weight": 0.0}, {"train": "false"}], ids=str)
def test_each_spelling_of_weight_zero_keeps_a_turn_out_of_the_loss(small, flag, tmp_path):
    data = file_of([{"messages": [ASK, NO | flag, ASK, YES]}], tmp_path)
    assert trained_text(ours(data, small, assistant_only_loss=True)) == "Yes.<|im_end|>\n"


@pytest.mark.parametrize(
    ("message", "said"),
    [
        (user([{"type": "hologram", "text": "Hi"}]), "'hologram', which is not known"),
        (user([{"executableCode": {"code": "1"}}]), "'executableCode', which is not known"),
        (user([{"inlineData": {"data": "AA=="}}]), "without its data"),
        (user([{"type": "tool_result", "content": [{"type": "image", "source": {}}]}]), "without its data"),
        ({"type": "web_search_call", "status": "completed"}, "has no role"),
        (assistant("Yes.", weight=-0.5), "weight is -0.5"),
    ],
)
def test_what_cannot_be_read_is_a_bad_row_with_its_line(small, message, said, tmp_path):
    with pytest.raises(DataError, match=f"line 2, column 'messages': .*{said}"):
        ours(file_of([{"messages": [ASK, YES]}, {"messages": [ASK, message, YES]}], tmp_path), small)


def test_encrypted_reasoning_is_noticed(small, tmp_path):
    answer = assistant([{"type": "redacted_thinking", "data": "AA=="}, {"type": "text", "text": "Yes."}])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours(file_of([{"messages": [ASK, answer]}], tmp_path), small)
    assert any("encrypted" in str(each.message) for each in caught)


@pytest.mark.parametrize("name", ["gemma4_v10", "gemma4_v5", "gemma4"])
def test_an_edited_template_that_encloses_results_trains_what_trls_marks_train(name, tmp_path):
    rng = random.Random(name)
    # Where the prompt closes the thought channel, derived spans leave out its header. See docs/chat-templates.md.
    choices = {"reasons": name != "gemma4_v10"}
    rows = [
        conversation(rng, **choices) | {"chat_template_kwargs": {"enable_thinking": choices["reasons"]}}
        for _ in range(10)
    ]
    edited, known = (
        ours(file_of(rows, tmp_path), with_template(shipped(name) + end), assistant_only_loss=True, **LONG)
        for end in ("{# edited #}", "")
    )
    assert edited.prepare_reports["train"].repaired["spans derived from the template"] == 10
    assert [trained_text(edited, row) for row in range(10)] == [trained_text(known, row) for row in range(10)]


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_inside_one_object_are_unwrapped_with_their_lines(small, indent, tmp_path):
    file = tmp_path / "rows.json"
    file.write_text(json.dumps({"tags": ["a"], "data": [{"text": "a"}, {"text": None}], "version": 2}, indent=indent))
    assert arrowfeed.load_data(file).to_list() == [{"text": "a"}, {"text": None}]
    with pytest.raises(DataError, match=f"{'line 9' if indent else 'row 1'}, column 'text'"):
        ours(str(file), small)


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": [ASK, YES]}],
        [{"text": "a", "spans": [{"start": 0}]}],
        [{"id": 1, "data": [{"text": "a"}]}] * 2,
        [{"train": [{"text": "a"}], "test": [{"text": "b"}]}],
    ],
)
def test_an_object_that_may_be_a_row_stays_one(rows, tmp_path):
    assert arrowfeed.load_data(write_jsonl(tmp_path / "rows.json", rows)).to_list() == rows


def test_sharegpt_with_the_usual_roles_stays_on_the_fast_path(small):
    rows = [{"conversations": [{"from": "user", "value": "Hi"}, {"from": "assistant", "value": "Hello"}]}]
    assert examples(ours(rows, small).train_dataset) == examples(stock(rows, small).train_dataset)
