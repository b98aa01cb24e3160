import csv
import json

import pyarrow as pa
import pytest

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import table_from_rows
from arrowfeed.engine.load import load_data
from arrowfeed.schema import messages, repairs, values
from arrowfeed.schema.clean_rows import clean_rows
from arrowfeed.schema.dialects.sharegpt import SHAREGPT
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from tests.schema.forms import ARROW_FORMS, EXACT_FORMS, FORMS, assistant, table_in, user

CHAT = [user("Hi"), assistant("Yo")]
SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def call(arguments, content=""):
    return assistant(content, tool_calls=[{"type": "function", "function": {"name": "add", "arguments": arguments}}])


def turns(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def read(table, **settings):
    shape, notes = detect_shape(table, ShapeSettings(**settings)), Notes()
    return shape, clean_rows(shape.read(table, notes)), notes


def same(first, second):
    """Unlike `==`, this tells 2 from 2.0."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


PAIR = {"prompt": [user("Hi")], "completion": [assistant("Yo")]}
ALPACA = {"instruction": "Add", "input": "1 2", "output": "3"}
ROUTE = {"prompt": '{"from": "Paris"}', "completion": '{"from": "Paris", "to": "Rome"}'}
MAIL = dict.fromkeys(("prompt", "completion"), '{"from": "ann@example.org", "content": "Hi"}')
# Name: a row, its clean form, the repairs counted, and the settings.
CASES = {
    "text": ({"text": "é", "id": 1}, {"text": "é"}, [], {}),
    "text field": ({"body": "a", "text": "b"}, {"text": "a"}, [], {"text_field": "body"}),
    "chat": ({"messages": CHAT}, {"messages": CHAT}, [], {}),
    "chat pair": (PAIR, PAIR, [], {}),
    "sharegpt": ({"conversations": turns(("human", "Hi"), ("gpt", "Yo"))}, {"messages": CHAT}, [SHAREGPT.label], {}),
    "sharegpt in capitals, with a system column": (
        {"conversations": turns(("Human", "Hi"), ("GPT", "Yo")), "system": "Be brief."},
        {"messages": [SYSTEM, *CHAT]},
        [SHAREGPT.label, repairs.SYSTEM_COLUMN],
        {},
    ),
    "sharegpt tools": (
        {
            "conversations": turns(
                ("human", "Hi"), ("function_call", '{"name": "add", "arguments": {"a": 0.7}}'), ("observation", "1")
            ),
            "tools": json.dumps(TOOLS),
        },
        {
            "messages": [user("Hi"), call({"a": 0.7}), {"role": "tool", "content": "1"}],
            "tools": json.dumps(TOOLS, separators=(",", ":")),
        },
        [SHAREGPT.label],
        {},
    ),
    "roles spelled otherwise": (
        {"messages": [{"role": "human", "content": "Hi"}, {"role": "Assistant", "content": "Yo"}]},
        {"messages": CHAT},
        [repairs.ROLE_NAME],
        {},
    ),
    "a weight on a role spelled otherwise": (
        {"messages": [{"role": "GPT", "content": "No", "weight": 0}, {"role": "model", "content": "Yo", "weight": 1}]},
        {"messages": [assistant("No", weight=0), assistant("Yo")]},
        [repairs.ROLE_NAME, repairs.WEIGHT],
        {},
    ),
    "conversations with roles": ({"conversations": CHAT}, {"messages": CHAT}, [repairs.CONVERSATIONS], {}),
    "alpaca": (ALPACA, {"prompt": [user("Add\n\n1 2")], "completion": [assistant("3")]}, [repairs.ALPACA], {}),
    "alpaca without a template": (
        ALPACA,
        {"prompt": "Add\n\n1 2", "completion": "3"},
        [repairs.ALPACA],
        {"has_chat_template": False},
    ),
    "alpaca with history and no input": (
        ALPACA | {"input": "", "system": "Be brief.", "history": [["Hi", "Yo"]]},
        {"prompt": [SYSTEM, *CHAT, user("Add")], "completion": [assistant("3")]},
        [repairs.ALPACA, repairs.SYSTEM_COLUMN],
        {},
    ),
    "mapped columns": (
        {"question": "a", "answer": "b", "text": "c"},
        {"prompt": "a", "completion": "b"},
        [repairs.RENAMED, repairs.SPARE_COLUMN],
        {"columns": {"prompt": "question", "completion": "answer"}},
    ),
    "a mapped system column makes a chat": (
        {"prompt": "Hi", "completion": "Yo", "system": "Be brief."},
        {"prompt": [SYSTEM, user("Hi")], "completion": [assistant("Yo")]},
        [repairs.AS_MESSAGE, repairs.SYSTEM_COLUMN],
        {"columns": {"system": "system"}},
    ),
    "a mapped system column without a template": (
        {"prompt": "Hi", "completion": "Yo", "system": "Be brief."},
        {"prompt": "Be brief.\n\nHi", "completion": "Yo"},
        [repairs.SYSTEM_COLUMN],
        {"columns": {"system": "system"}, "has_chat_template": False},
    ),
    "names in another case": (
        {"Prompt": "a", "COMPLETION": "b"},
        {"prompt": "a", "completion": "b"},
        [repairs.RENAMED],
        {},
    ),
    "names written as words": (
        {"messages": CHAT, "System Prompt": "Be brief."},
        {"messages": [SYSTEM, *CHAT]},
        [repairs.RENAMED, repairs.SYSTEM_COLUMN],
        {},
    ),
    "keys in another case": (
        {"messages": [{"Role": each["role"], "Content": each["content"]} for each in CHAT]},
        {"messages": CHAT},
        [repairs.RENAMED],
        {},
    ),
    "spare prompt": ({"messages": CHAT, "prompt": "Hi"}, {"messages": CHAT}, [repairs.SPARE_COLUMN], {}),
    "spare text": (
        {"prompt": "a", "completion": "b", "text": "ab"},
        {"prompt": "a", "completion": "b"},
        [repairs.SPARE_COLUMN],
        {},
    ),
    "a plain completion for a chat": (PAIR | {"completion": "Yo"}, PAIR, [repairs.AS_MESSAGE], {}),
    "one message for a list": (PAIR | {"completion": assistant("Yo")}, PAIR, [repairs.AS_MESSAGE], {}),
    "messages as the text to learn": (
        {"prompt": "Write a chat.", "completion": json.dumps(CHAT)},
        {"prompt": "Write a chat.", "completion": json.dumps(CHAT)},
        [],
        {},
    ),
    "JSON with a message's key is text": (ROUTE, ROUTE, [], {}),
    "JSON with a message's keys but no speaker is text": (MAIL, MAIL, [], {}),
    "a system prompt in quoted parts": (
        {"messages": CHAT, "system": json.dumps({"parts": [{"text": "Be brief."}]})},
        {"messages": [SYSTEM, *CHAT]},
        [repairs.SYSTEM_COLUMN],
        {},
    ),
    **{
        f"the system prompt {text}": (
            {"messages": CHAT, "system": text},
            {"messages": [SYSTEM | {"content": text}, *CHAT]},
            [repairs.SYSTEM_COLUMN],
            {},
        )
        for text in ('[{"text": "a", "label": "b"}]', '{"role": "tutor", "format": "text"}', '[{"text": ...}] only.')
    },
    "text parts": (
        {"messages": [each | {"content": [{"type": "text", "text": c} for c in each["content"]]} for each in CHAT]},
        {"messages": CHAT},
        [repairs.TEXT_PARTS],
        {},
    ),
    "string arguments stay as they are spelled": (
        {"messages": [call('{"a":1}', None)]},
        {"messages": [call('{"a":1}', None)]},
        [],
        {},
    ),
    "arguments encoded twice": (
        {"messages": [call(json.dumps('{"a": 1, "b": 1.5e-12}'), None)]},
        {"messages": [call({"a": 1, "b": 1.5e-12}, None)]},
        [repairs.STRING_ARGUMENTS],
        {},
    ),
    "weights": (
        {"messages": [user("Hi") | {"weight": 0}, assistant("No", weight=0), assistant("Yo", weight=1)]},
        {"messages": [user("Hi"), assistant("No", weight=0), assistant("Yo")]},
        [repairs.WEIGHT],
        {},
    ),
    "loss mask": (
        {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]},
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
        [repairs.SUPPLIED_MASK],
        {},
    ),
    "completion mask": (
        {"input_ids": [5, 6, 7], "completion_mask": [False, False, True]},
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        [repairs.SUPPLIED_MASK],
        {},
    ),
    "masks turned off": (
        {"input_ids": [5, 6], "completion_mask": [0, 1], "loss_mask": [0, 1]},
        {"input_ids": [5, 6], "labels": [5, 6]},
        [],
        {"completion_only_loss": False},
    ),
    "labels outrank masks": (
        {"input_ids": [5, 6], "labels": [5, -100], "loss_mask": [0, 1]},
        {"input_ids": [5, 6], "labels": [5, -100]},
        [],
        {},
    ),
    "padding on both sides": (
        {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0], "labels": [0, -100, 6, 0]},
        {"input_ids": [5, 6], "labels": [-100, 6]},
        [repairs.TOKEN_PADDING],
        {},
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_each_shape_reads_as_its_clean_form_and_counts_its_repairs(case, form, tmp_path):
    row, clean, made, settings = CASES[case]
    shape, rows, notes = read(table_in(form, [row] * 3, tmp_path), **settings)
    assert same(rows, [clean] * 3)
    assert (notes.counts["repaired"], notes.faults) == (dict.fromkeys(made, 3), {})
    assert shape.native or made


@pytest.mark.parametrize("form", ARROW_FORMS)
def test_tool_calls_do_not_get_each_others_arguments(form, tmp_path):
    given = [{"messages": [user("Hi"), call(arguments)]} for arguments in ({"a": 1}, {"b": [{"c": "d"}, {"e": "f"}]})]
    _, rows, notes = read(table_in(form, given, tmp_path))
    assert same(rows, given)
    assert notes.counts["repaired"] == {repairs.NULL_PADDING: 2}


@pytest.mark.parametrize("form", EXACT_FORMS)
def test_arguments_keep_their_types_digits_nulls_and_order(form, tmp_path):
    arguments = [{"x": 0.7, "a": None}, {"x": 1.5e-12}, {"x": 2}, {"x": 2**70}, {"z": "2", "x": 2.0}]
    given = [{"messages": [user("Hi"), call(each)]} for each in arguments]
    _, rows, notes = read(table_in(form, given, tmp_path))
    assert json.dumps(rows) == json.dumps(given)
    assert not notes.counts["repaired"]


@pytest.mark.parametrize("form", EXACT_FORMS)
def test_strings_stay_strings_beside_a_list_of_parts(form, tmp_path):
    given = [{"messages": [user(content)]} for content in ([{"type": "text", "text": "Hi"}], "42", '{"ok": true}')]
    assert read(table_in(form, given, tmp_path))[1] == [{"messages": [user("Hi")]}, *given[1:]]


@pytest.mark.parametrize("form", FORMS)
def test_completions_that_look_like_dates_stay_strings(form, tmp_path):
    given = [{"prompt": "When?", "completion": date} for date in ("2024-01-02", "2024-03-04 05:06:07")]
    assert read(table_in(form, given, tmp_path))[1] == given


@pytest.mark.parametrize("form", FORMS)
def test_null_template_kwargs_mean_none(form, tmp_path):
    given = [{"messages": CHAT, "chat_template_kwargs": kwargs} for kwargs in (None, {"enable_thinking": False})]
    _, rows, notes = read(table_in(form, given, tmp_path))
    assert [row["chat_template_kwargs"] for row in rows] == [{}, {"enable_thinking": False}]
    assert notes.counts["repaired"] == {repairs.NULL_KWARGS: 1}


@pytest.mark.parametrize("row", [{"messages": CHAT}, PAIR, {"input_ids": [1, 2], "labels": [-100, 2]}])
def test_lists_in_the_cells_of_a_csv_are_decoded(row, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, map(json.dumps, row.values())])
    shape, rows, notes = read(load_data(tmp_path / "rows.csv").data.table)
    assert (rows, notes.counts["repaired"], shape.native) == ([row], {repairs.JSON_STRING: 1}, False)


def test_dictionary_and_view_columns_are_read():
    table = pa.table(
        {"prompt": pa.array(["a", "a"]).dictionary_encode(), "completion": pa.array("bc", pa.string_view())}
    )
    assert read(table)[1] == [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "c"}]


def test_an_unknown_item_is_named_although_it_opens_the_output():
    row = {"input": "Hi", "output": [{"type": "web_search_call"}, {"type": "message", **CHAT[1]}]}
    assert "of type 'web_search_call'" in read(table_from_rows([row]))[2].faults[0].cause


GOOD = {"text": "ok"}, {"messages": CHAT}, PAIR, {"input_ids": [1, 2], "labels": [1, 2]}
# A good row, what replaces one of its columns, the cause given, and whether Arrow can hold the two rows together.
BAD_ROWS = [
    (GOOD[0], {"text": None}, "is null", True),
    (GOOD[0], {"text": 7}, "is a number", False),
    (GOOD[0], {"text": "half \ud83d"}, "lone surrogate U+D83D", False),
    (GOOD[1], {"messages": None}, "are null", True),
    (GOOD[1], {"messages": []}, "is empty", True),
    (GOOD[1], {"messages": [user("Hi"), assistant(None)]}, "null content and no tool call", True),
    (GOOD[1], {"messages": [user("Hi"), None]}, "a message is null", True),
    (GOOD[1], {"messages": [{"content": "Hi"}]}, "has no role", True),
    (GOOD[1], {"messages": [assistant("Yo", weight=-0.5)]}, "weight is -0.5", True),
    (GOOD[1], {"messages": [call('{"a": ')]}, "not valid JSON", True),
    (GOOD[1], {"messages": [call("[" * 101 + "]" * 101)]}, "nested more than 100", True),
    (GOOD[1], {"messages": [user("\udc00"), assistant("Yo")]}, "lone surrogate U+DC00", False),
    (GOOD[1], {"messages": [user([{"type": "image_url"}])]}, "'image_url'", False),
    (GOOD[1], {"messages": 3}, "is a number", False),
    (GOOD[1], {"tools": "[1]"}, "not a list of objects", True),
    (GOOD[2], {"completion": None}, "are null", True),
    (GOOD[3], {"labels": [1]}, "1 values for 2 tokens", True),
    (GOOD[3], {"input_ids": [1, -1]}, "not a token id", True),
    (GOOD[3], {"input_ids": [1, 2.5]}, "not a token id", True),
    (GOOD[3], {"input_ids": [1, None]}, "is null", True),
]


@pytest.mark.parametrize(
    ("good", "change", "cause", "form"),
    [(*case, form) for *case, typed in BAD_ROWS for form in (FORMS if typed else EXACT_FORMS)],
)
def test_a_bad_row_is_rejected_with_its_column_and_cause_and_spares_the_others(good, change, cause, form, tmp_path):
    _, rows, notes = read(table_in(form, [good, good | change, good], tmp_path))
    assert list(notes.faults) == [1]
    assert [notes.faults[1].column] == list(change)
    assert cause in notes.faults[1].cause
    assert rows[0] == rows[2] == good
    assert not any(rows[1].values())


@pytest.mark.parametrize(
    ("columns", "mapping", "message"),
    [
        (["q", "a"], None, """columns ['q', 'a']. Expected text;"""),
        (["q", "a"], None, 'dataset_columns={"prompt": "q", "completion": "a"}'),
        (["q", "a"], {"prompt": "query"}, "maps 'prompt' to 'query', but the columns are ['q', 'a']"),
        (["q", "a"], {"q": "prompt"}, 'dataset_columns={"prompt": "q", "completion": "a"}'),
        (["Text", "TEXT"], None, "could each be 'text'"),
    ],
)
def test_columns_that_fit_no_shape_are_listed_with_the_setting_to_use(columns, mapping, message):
    with pytest.raises(DataError) as error:
        read(pa.table(dict.fromkeys(columns, ("x",))), columns=mapping)
    assert message in str(error.value)


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_rows_never_become_python_objects(form, tmp_path, monkeypatch):
    thinking = {"messages": [user('"é"\n🙂'), assistant("Yo", reasoning_content="Hm.")]}
    datasets = [[{"messages": CHAT}, thinking], *([CASES[case][0]] for case in ("sharegpt", "alpaca", "text"))]
    for module in (values, messages):
        monkeypatch.setattr(module, "values_of", lambda array: pytest.fail("The slow path ran."))
    results = [read(table_in(form, rows, tmp_path))[1] for rows in datasets]
    assert results == [datasets[0], *([CASES[case][1]] for case in ("sharegpt", "alpaca", "text"))]
