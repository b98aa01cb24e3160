"""Rows whose preparation has changed between releases, whether the sample check meets them or not."""

import json

import pytest

from arrowfeed.hosts import compat
from arrowfeed.tasks.sft_labels import SPAN_EDGE
from tests.tokens.families import masks_by_overlap
from tests.trainers.trl import test_preferences as preferences
from tests.trainers.trl.both import assistant, examples, ours, stock, trained_text, user, with_template
from tests.trainers.trl.test_input_faults import assert_listed

pytestmark = pytest.mark.filterwarnings("ignore:The data has", "ignore:For .* rows")

# The sample holds the first row of twelve, and not the second.
both_places = pytest.mark.parametrize("place", [0, 1], ids=["sampled", "not sampled"])
every_kind = pytest.mark.parametrize("kind", ["SFT", *preferences.COLUMNS])


def among(usual, unusual, place):
    return [unusual if row == place else usual for row in range(12)]


def example(kind, prompt, answer, other, **columns):
    answers = {"completion": answer} if kind == "SFT" else {"chosen": answer, "rejected": other}
    return {"prompt": prompt, **answers, **columns}


def assert_same(kind, data, tokenizer):
    if kind == "SFT":
        assert examples(ours(data, tokenizer).train_dataset) == examples(stock(data, tokenizer).train_dataset)
    else:
        mine, theirs = (side(kind, data, tokenizer) for side in (preferences.ours, preferences.stock))
        assert preferences.ids(mine, kind) == preferences.ids(theirs, kind)


@both_places
@every_kind
@pytest.mark.parametrize("answers", [("the end", "\nNo"), ("\nNo", "the end")], ids=["first", "second"])
def test_a_prompt_that_merges_with_its_answer_ends_where_trl_ends_it(small, kind, place, answers):
    usual, merging = example(kind, "A longer question:", " yes, it is", " no"), example(kind, "Say ", *answers)
    assert_same(kind, among(usual, merging, place), small)


@every_kind
def test_a_prompt_that_is_longer_alone_than_with_its_answer_is_trls(kind):
    tokenizer = with_template(
        "{% for m in messages %}{{ m.content }}{% endfor %}{{ ' so' * 9 * add_generation_prompt }}"
    )
    usual = example(kind, [user("Hi")], [assistant(" yes" * 20)], [assistant(" no" * 20)])
    assert_same(
        kind, among(usual, example(kind, [user("Hi")], [assistant("!")], [assistant(" no" * 20)]), 0), tokenizer
    )


@both_places
@every_kind
@pytest.mark.parametrize("written", [list, json.dumps])
def test_an_empty_list_of_tools_reaches_the_template_as_it_does_in_trl(kind, place, written):
    tokenizer = with_template("{{ tools }}{% for m in messages %}\n{{ m.content }}<|im_end|>{% endfor %}")
    row = example(kind, [user("Hi")], [assistant("Yes")], [assistant("No")])
    assert_same(kind, among(row | {"tools": written([{"name": "f"}])}, row | {"tools": written([])}, place), tokenizer)


@pytest.mark.parametrize("row", [{"body": "Hi there"}, {"prompt": "Hi", "completion": " there", "text": "spare"}])
def test_a_text_ends_in_eos_whatever_its_column_is_called(small, row):
    mine, theirs = (side([row], small, dataset_text_field="body") for side in (ours, stock))
    report = mine.prepare_reports["train"]
    assert small.decode(mine.train_dataset[0]["input_ids"]) == "Hi there<|im_end|>"
    assert examples(mine.train_dataset) == examples(theirs.train_dataset) and report.repaired == {}


@both_places
def test_a_character_of_several_tokens_is_trained_whole_and_is_counted_where_trls_is_not(place):
    tokenizer = with_template(
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}:"
        "{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|im_end|>{% endfor %}"
    )
    data = among(*({"messages": [user("Hi"), assistant(text)]} for text in ("A longer one", "Yo🙂")), place)
    mine, theirs = (side(data, tokenizer, assistant_only_loss=True) for side in (ours, stock))
    report = mine.prepare_reports["train"]
    assert trained_text(mine, place) == "Yo🙂"
    assert compat.RULES.masks_by_end_characters is not masks_by_overlap()
    if examples(mine.train_dataset) == examples(theirs.train_dataset):
        assert report.repaired == {}
    else:
        assert report.repaired == {SPAN_EDGE: 1}
        assert_listed(report)
