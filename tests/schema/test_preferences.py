import json
import random

import pyarrow as pa
import pytest
from trl.data_utils import extract_prompt

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import table_from_rows
from arrowfeed.schema import repairs
from arrowfeed.schema.clean_rows import clean_preferences
from arrowfeed.schema.dialects import sharegpt
from arrowfeed.schema.preference_shapes import detect_preferences
from arrowfeed.schema.shapes import ShapeSettings
from tests.schema.forms import FORMS, assistant, table_in, user

HI, YES, NO = user("Hi"), assistant("Yes"), assistant("No")
PLAIN = {"prompt": "Hi", "chosen": " Yes", "rejected": " No"}
CHAT = {"prompt": [HI], "chosen": [YES], "rejected": [NO]}
WHOLE = {"chosen": [HI, YES], "rejected": [HI, NO]}
LABELLED = {"prompt": [HI], "completion": [YES], "label": False}
IDS = {"chosen_ids": [1, 2], "rejected_ids": [3]}
SHAREGPT = {
    "conversations": [{"from": "human", "value": "Hi"}],
    "chosen": {"from": "gpt", "value": "Yes"},
    "rejected": {"from": "gpt", "value": "No"},
}

# Name: the method, a row, its clean form and the repairs counted.
CASES = {
    "plain": ("dpo", PLAIN, PLAIN, []),
    "chat": ("dpo", CHAT, CHAT, []),
    "implicit plain": ("dpo", {"chosen": "Hi Yes", "rejected": "Hi No"}, PLAIN, []),
    "implicit chat": ("dpo", WHOLE, CHAT, []),
    "nothing in common": (
        "dpo",
        {"chosen": "Yes ", "rejected": "No"},
        {"prompt": "", "chosen": "Yes ", "rejected": "No"},
        [repairs.COMMON_PREFIX],
    ),
    "sharegpt": ("dpo", SHAREGPT, CHAT, [repairs.PROMPT_COLUMN, sharegpt.SHAREGPT.label, repairs.AS_MESSAGE]),
    "prompt repeated as text": ("dpo", WHOLE | {"prompt": "Hi", "messages": [HI, YES]}, CHAT, [repairs.SPARE_COLUMN]),
    "chosen repeated as messages": ("dpo", WHOLE | {"messages": [HI, YES]}, CHAT, []),
    "text prompt for chat answers": ("dpo", CHAT | {"prompt": "Hi"}, CHAT, [repairs.AS_MESSAGE]),
    "text answers to a chat": ("dpo", CHAT | {"chosen": "Yes", "rejected": "No"}, CHAT, [repairs.AS_MESSAGE]),
    "alpaca": ("dpo", {"instruction": "Hi", "input": "", "chosen": "Yes", "rejected": "No"}, CHAT, [repairs.ALPACA]),
    "capitals": ("dpo", {"Prompt": "Hi", "chosen": " Yes", "rejected": " No"}, PLAIN, [repairs.RENAMED]),
    "cells of a csv": ("dpo", {key: json.dumps(value) for key, value in CHAT.items()}, CHAT, [repairs.JSON_STRING]),
    "weight in the prompt": (
        "dpo",
        CHAT | {"prompt": [assistant("Hm", weight=0)]},
        CHAT | {"prompt": [assistant("Hm")]},
        [],
    ),
    "reward with a prompt": ("reward", CHAT, CHAT, []),
    "reward chats stay whole": ("reward", WHOLE, WHOLE, []),
    "reward texts stay whole": (
        "reward",
        {"chosen": "ab", "rejected": "ac"},
        {"prompt": "", "chosen": "ab", "rejected": "ac"},
        [],
    ),
    "reward ids": ("reward", IDS | PLAIN, IDS, []),
    "reward ids by their old names": ("reward", {"chosen_input_ids": [1, 2], "rejected_input_ids": [3]}, IDS, []),
    "labelled": ("kto", LABELLED, LABELLED, []),
    "labelled by number": ("kto", LABELLED | {"label": 0}, LABELLED, []),
    "labelled in words": ("kto", LABELLED | {"label": "FALSE"}, LABELLED, [repairs.TEXT_LABEL]),
    "labelled conversation": ("kto", {"messages": [HI, YES], "label": False}, LABELLED, [repairs.LAST_MESSAGE]),
    "labelled alpaca": ("kto", {"instruction": "Hi", "output": "Yes", "label": False}, LABELLED, [repairs.ALPACA]),
    "pairs to unpair": ("kto", WHOLE, CHAT, []),
}


def read(table, method="dpo", **settings):
    shape, notes = detect_preferences(table, ShapeSettings(**settings), method), Notes()
    return shape, clean_preferences(shape.read(table.select(shape.columns), notes)), notes


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_each_shape_reads_as_its_clean_form_and_counts_its_repairs(case, form, tmp_path):
    method, row, clean, made = CASES[case]
    shape, rows, notes = read(table_in(form, [row] * 3, tmp_path), method)
    assert rows == [clean] * 3
    assert (notes.counts["repaired"], notes.faults) == (dict.fromkeys(made, 3), {})
    assert shape.native == (made in ([], [repairs.COMMON_PREFIX]))


def test_columns_can_be_mapped():
    table = table_from_rows([{"system": "Be brief.", "question": "Hi", "good": "Yes", "bad": "No"}])
    mapping = {"system": "system", "prompt": "question", "chosen": "good", "rejected": "bad"}
    assert read(table, columns=mapping)[1] == [CHAT | {"prompt": [{"role": "system", "content": "Be brief."}, HI]}]


def test_implicit_text_prompts_are_cut_where_trl_cuts_them_unless_it_wraps_around():
    rng = random.Random(0)

    def text(least=0):
        return "".join(rng.choices("a éè日旦🙂🙃", k=rng.randint(least, 3)))

    given = [{"chosen": (start := text()) + text(1), "rejected": start + text(1)} for _ in range(3000)]
    wraps = [row["chosen"][0] != row["rejected"][0] and row["chosen"][-1] == " " for row in given]
    _, rows, notes = read(table_from_rows(given))
    assert rows == [
        row | {"prompt": ""} if wrap else extract_prompt(row) for row, wrap in zip(given, wraps, strict=True)
    ]
    assert notes.counts["repaired"] == {repairs.COMMON_PREFIX: sum(wraps)}


def test_an_empty_answer_leaves_an_empty_prompt():
    given = [{"chosen": "a", "rejected": ""}, {"chosen": "", "rejected": ""}]
    assert read(table_from_rows(given))[1] == [row | {"prompt": ""} for row in given]


def test_implicit_chat_prompts_are_cut_where_trl_cuts_them():
    rng = random.Random(0)
    choices = [HI, YES, user("Yes"), assistant("Yes", reasoning_content="Hm"), assistant("Yes", name="a", rank=1)]
    choices += [assistant("Yes", rank=1, name="a"), assistant("Yes", name="b", rank=1)]

    def some(least):
        return rng.choices(choices, k=rng.randint(least, 2))

    given = [{"chosen": (start := some(1)) + some(1), "rejected": start + some(1)} for _ in range(500)]
    assert read(table_from_rows(given))[1] == list(map(extract_prompt, given))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("method", "good", "change", "cause"),
    [
        ("dpo", PLAIN, {"rejected": None}, "is null"),
        ("dpo", CHAT, {"rejected": []}, "is empty"),
        ("dpo", CHAT, {"chosen": [assistant("Yes", weight=0)]}, "weight 0"),
        ("dpo", WHOLE, {"rejected": [user("Ho"), NO]}, "no prompt"),
        ("dpo", WHOLE, {"rejected": None}, "are null"),
        ("dpo", {"chosen": "a b", "rejected": "a c"}, {"chosen": None}, "is null"),
        ("reward", IDS, {"rejected_ids": [-1]}, "not a token id"),
        ("kto", LABELLED, {"label": None}, "is null"),
        ("kto", LABELLED | {"label": 1}, {"label": -1}, "label is -1"),
        ("kto", LABELLED | {"label": "true"}, {"label": "good"}, "label is 'good'"),
        ("kto", {"messages": [HI, YES], "label": True}, {"messages": [YES, HI]}, "assistant's answer"),
        ("kto", {"messages": [HI, YES], "label": True}, {"messages": [YES]}, "assistant's answer"),
    ],
)
def test_a_bad_row_is_emptied_on_every_side_and_spares_the_others(method, good, change, cause, form, tmp_path):
    _, rows, notes = read(table_in(form, [good, good | change, good], tmp_path), method)
    assert list(notes.faults) == [1]
    assert cause in notes.faults[1].cause
    assert not any(rows[1].values())
    assert [rows[0]] == [rows[2]] == read(table_from_rows([good]), method)[1]


@pytest.mark.parametrize(
    ("method", "last", "part"), [("dpo", "x", "chosen"), ("reward", "x", "chosen"), ("kto", True, "completion")]
)
def test_other_columns_are_listed_with_the_setting_to_use(method, last, part):
    with pytest.raises(DataError, match=rf"""\['q', 'a', 'b'\].*dataset_columns=."prompt": "q", "{part}": "a","""):
        read(pa.table({"q": ["x"], "a": ["x"], "b": [last]}), method)
