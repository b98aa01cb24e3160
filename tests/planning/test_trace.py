"""Each token of a training row knows its file, its line and its weight, by every route."""

import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset, concatenate_datasets

from arrowfeed import DataError, load_data, prepare_dataset
from arrowfeed.core.names import TRACE, TREE_IDS
from arrowfeed.io.provenance import origins_in
from tests.chat.reference import shipped
from tests.images import image_chats, processor_of
from tests.planning.test_trees import chats
from tests.support import sentence
from tests.trainers.trl.both import with_template

pytestmark = pytest.mark.filterwarnings("ignore:For .* rows", "ignore:.* are dropped", "ignore:max_length=.* cuts")

QUIET = {"print_report": False, "disable_tqdm": True}
WEIGHTED = {"dataset_columns": {"weight": "w"}}
FORMS = {
    "padded": {},
    "cut at the start": {"max_length": 9, "truncation_mode": "keep_end"},
    "bfd": {"packing": True, "max_length": 48, "shuffle_dataset": True},
    "bfd_split": {"packing": True, "max_length": 9, "packing_strategy": "bfd_split"},
    "wrapped": {"packing": True, "max_length": 9, "packing_strategy": "wrapped"},
}


def write(path, rows):
    """Row `i` is on line `2 * i + 1`."""
    path.write_text("".join(json.dumps(row) + "\n\n" for row in rows))
    return str(path)


def numbered(first, count=30):
    """Every token of a row is its `n`, so a token alone says what its trace must be."""
    rng = random.Random(first)
    return [{"input_ids": [n] * rng.randint(2, 20), "n": n, "w": n % 4 / 2} for n in range(first, first + count)]


def by_token(dataset, ids="input_ids"):
    """Yield the id, source, file, line, weight and kept values of each token."""
    origins = origins_in(dataset)
    for row in dataset:
        trace = row[TRACE]
        weights = [1] * len(row[ids])
        if trace["span_weight"]:
            weights = np.repeat(trace["span_weight"], trace["span_length"])
        examples = np.repeat(np.arange(len(trace["length"])), trace["length"])
        for token, at, weight in zip(row[ids], examples, weights, strict=True):
            origin, kept = origins[trace["origin"][at]], trace.get("columns", {})
            yield token, origin.source, origin.file, trace["line"][at], weight, {k: v[at] for k, v in kept.items()}


@pytest.fixture
def mixture(tmp_path):
    return [
        {"path": write(tmp_path / "a.jsonl", numbered(100)), "loss_weight": 3, "max_repeats": 2},
        {"path": write(tmp_path / "b.jsonl", numbered(200))},
    ]


def check_mixed(dataset, mixture, aliases="ab"):
    seen = set()
    for token, source, file, line, weight, kept in by_token(dataset):
        at = token // 100 - 1
        assert (source, file, line) == (aliases[at], mixture[at]["path"], 2 * (token % 100) + 1)
        assert (weight, kept) == (token % 4 / 2 * (3, 1)[at], {"n": token})
        seen.add(token)
    assert seen == {n for n in (*range(100, 130), *range(200, 230)) if n % 4}


@pytest.mark.parametrize("form", FORMS)
def test_each_token_has_the_place_weight_and_columns_of_its_row(form, small, mixture):
    prepared = prepare_dataset(mixture, small, keep_columns=["n"], **WEIGHTED, **FORMS[form], **QUIET)
    check_mixed(prepared.dataset, mixture)
    assert prepared.report.weighted == 30 + sum(n % 2 for n in range(200, 230))


@pytest.mark.parametrize("form", ["padded", "bfd", "wrapped"])
def test_a_stream_has_the_weights_and_columns_of_its_rows(form, small, mixture):
    streams = [entry | {"path": load_data(entry["path"]).to_iterable_dataset()} for entry in mixture]
    rows = prepare_dataset(streams, small, keep_columns=["n"], **WEIGHTED, **FORMS[form], **QUIET).dataset
    found = {(token, weight, kept["n"]) for token, *_, weight, kept in by_token(rows)}
    assert found == {(n, n % 4 / 2 * (3 if n < 200 else 1), n) for n in (*range(100, 130), *range(200, 230)) if n % 4}


@pytest.mark.parametrize("form", FORMS)
def test_rows_that_are_prepared_again_keep_their_trace_and_are_weighted_once(form, small, mixture):
    settings = {"keep_columns": ["n"], **WEIGHTED, **QUIET}
    first = prepare_dataset(mixture, small, **settings).dataset
    check_mixed(prepare_dataset(first, small, **settings, **FORMS[form]).dataset, mixture)


def test_prepared_rows_in_a_mixture_take_its_aliases(small, mixture):
    settings = {"keep_columns": ["n"], **QUIET}
    entries = [
        {"path": prepare_dataset(entry["path"], small, **WEIGHTED, **settings).dataset, "alias": alias}
        for entry, alias in zip(mixture, "xy", strict=True)
    ]
    entries[0]["loss_weight"] = 3
    check_mixed(prepare_dataset(entries, small, **settings, **FORMS["bfd"]).dataset, mixture, "xy")


def test_the_rows_of_two_preparations_can_be_joined(small, mixture):
    parts = [prepare_dataset([entry], small, keep_columns=["n"], **WEIGHTED, **QUIET).dataset for entry in mixture]
    check_mixed(concatenate_datasets(parts), mixture)


@pytest.mark.parametrize("packing", [False, True])
def test_a_folder_has_the_weights_that_are_asked_for_once_or_is_refused(packing, small, mixture, tmp_path):
    path, settings = mixture[1]["path"], {"packing": packing, **QUIET}

    def weights(folder):
        return {
            (token, weight)
            for token, *_, weight, _ in by_token(prepare_dataset(folder, small, **WEIGHTED, **settings).dataset)
        }

    expected = {(n, n % 4 / 2) for n in range(200, 230) if n % 4}
    prepare_dataset(path, small, **WEIGHTED, **settings).save(tmp_path / "with")
    assert weights(tmp_path / "with") == expected
    prepare_dataset(path, small, **settings).save(tmp_path / "without")
    if packing:
        with pytest.raises(DataError, match="was prepared without the weights in 'w'"):
            weights(tmp_path / "without")
    else:
        assert weights(tmp_path / "without") == expected


def test_a_chat_with_a_message_in_each_row_has_its_weight(small, tmp_path):
    rows = [
        {"chat_id": n, "role": role, "content": "one", "w": n + 1} for n in range(3) for role in ("user", "assistant")
    ]
    prepared = prepare_dataset(write(tmp_path / "a.jsonl", rows), small, **WEIGHTED, **QUIET).dataset
    assert {(line, weight) for *_, line, weight, _ in by_token(prepared)} == {(1, 1), (5, 2), (9, 3)}


def test_weights_are_not_lost_when_the_tokens_were_changed(small, mixture):
    rows = prepare_dataset(mixture, small, **QUIET).dataset
    rows = rows.map(lambda row: {name: row[name][1:] for name in ("input_ids", "labels")}, keep_in_memory=True)
    with pytest.raises(DataError, match="have weights, but their tokens were changed"):
        prepare_dataset(rows, small, **QUIET)


def test_a_moved_row_is_not_taken_from_the_cache_with_its_old_line(small, tmp_path):
    path, rows = tmp_path / "a.jsonl", [{"text": "one two"}, {"text": "three"}]
    for text, lines in (("{}\n{}\n", [[1], [2]]), ("\n{}\n\n{}\n", [[2], [4]])):
        path.write_text(text.format(*map(json.dumps, rows)))
        assert [row[TRACE]["line"] for row in prepare_dataset(str(path), small, **QUIET).dataset] == lines


@pytest.mark.parametrize("packing", [False, True])
def test_a_tree_trains_each_token_under_its_conversations_line_and_weight(packing, tmp_path):
    tokenizer = with_template(shipped("qwen3"))
    path = write(tmp_path / "a.jsonl", [row | {"w": 1 + row["id"] % 3} for row in chats(12)])
    settings = {"split_turns": True, "max_length": 700, "keep_columns": ["id"], **WEIGHTED, **QUIET}

    def trained(rows, ids):
        labels = (label for row in rows for label in row["labels"])
        found = zip(by_token(rows, ids), labels, strict=True)
        return Counter(
            (token, line, weight, kept["id"]) for (token, _, _, line, weight, kept), label in found if label > 0
        )

    trees = prepare_dataset(path, tokenizer, tree_rows=True, packing=packing, **settings).dataset
    plain = trained(prepare_dataset(path, tokenizer, **settings).dataset, "input_ids")
    assert trained(trees, TREE_IDS) == plain
    assert {place[1:] for place in plain} == {(2 * n + 1, 1 + n % 3, n) for n in range(12)}
    assert all(len(set(row[TRACE]["line"])) == len(row[TRACE]["line"]) for row in trees if not packing)
    assert any(len(row["branch_starts"]) > len(row[TRACE]["line"]) for row in trees)


@pytest.mark.parametrize("packing", [False, True])
def test_rows_with_images_have_their_weights(packing, tmp_path):
    rows = Dataset.from_list([row | {"w": n + 1, "n": n} for n, row in enumerate(image_chats(tmp_path, 5))])
    settings = {"packing": packing, "max_length": 2048, "keep_columns": ["n"], **WEIGHTED, **QUIET}
    prepared = prepare_dataset(rows, processor_of("smolvlm"), **settings).dataset
    assert {(line, weight, kept["n"]) for *_, line, weight, kept in by_token(prepared)} == {
        (n, n + 1, n) for n in range(5)
    }


@pytest.mark.parametrize("kind", ["dpo", "kto", "reward"])
def test_a_pair_has_its_line_and_weight(kind, small, tmp_path):
    rng = random.Random(0)
    rows = [{"prompt": sentence(rng), "chosen": " yes", "rejected": " no", "n": n, "w": n / 2} for n in range(6)]
    entries = [{"path": write(tmp_path / "a.jsonl", rows), "loss_weight": 2}]
    prepared = prepare_dataset(entries, small, kind=kind, **WEIGHTED, **QUIET).dataset
    found = Counter((row["n"], *row[TRACE]["line"], *(row[TRACE]["span_weight"] or [1])) for row in prepared)
    assert found == {(n, 2 * n + 1, n): 2 if kind == "kto" else 1 for n in range(1, 6)}


@pytest.mark.parametrize("is_mixed", [False, True])
def test_labels_are_stored_only_if_some_token_is_not_trained(is_mixed, small):
    def prepared(weight):
        chat = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two", "weight": weight}]
        data = Dataset.from_dict({"messages": [chat * 2]})
        texts = Dataset.from_dict({"text": ["three"]})
        rows = prepare_dataset([data, texts] if is_mixed else data, small, **QUIET).dataset
        stored = pa.ipc.open_stream(rows.cache_files[0]["filename"]).schema.names
        return "labels" in stored, rows[0]["labels"] == rows[0]["input_ids"]

    assert [prepared(weight) for weight in (1, 0.5, 0)] == [(False, True), (False, True), (True, False)]


def test_a_formatted_row_has_its_weight(small):
    rows = Dataset.from_dict({"q": ["one", "two", "three"], "w": [0.5, 0, 2]})
    prepared = prepare_dataset(rows, small, formatting_func=lambda row: row["q"], **WEIGHTED, **QUIET).dataset
    assert [(row["q"], row[TRACE]["span_weight"]) for row in prepared] == [("one", [0.5]), ("three", [2])]


def test_weights_are_read_as_people_save_them(small, tmp_path):
    (path := tmp_path / "a.csv").write_text("text,w\na,0.5\nb,\nc, 2\nd,true\ne,0.0\nf,25e-2\n")
    prepared = prepare_dataset(str(path), small, **WEIGHTED, **QUIET).dataset
    found = {row["text"]: row[TRACE]["span_weight"] for row in prepared}
    assert found == {"a": [0.5], "b": [], "c": [2], "d": [], "f": [0.25]}


@pytest.mark.parametrize("weight", [-1, "heavy", float("inf"), [1], 1e300])
def test_what_is_no_weight_makes_a_bad_row(weight, small, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "one", "w": 2}, {"text": "two", "w": weight}])
    with pytest.raises(DataError, match=r"a.jsonl line 3, column 'w': the weight is .* Give a number from 0 up"):
        prepare_dataset(path, small, **WEIGHTED, **QUIET)


def test_a_tiny_weight_stays_above_zero(small):
    entries = [{"path": Dataset.from_dict({"text": ["one"], "w": [1e-30]}), "loss_weight": 1e-30}]
    [weight] = prepare_dataset(entries, small, **WEIGHTED, **QUIET).dataset[0][TRACE]["span_weight"]
    assert 0 < weight < 1e-37


def test_a_column_weights_nothing_unless_it_is_named(small):
    with pytest.warns(UserWarning, match='add "weight": "weight" to `dataset_columns`'):
        prepared = prepare_dataset(Dataset.from_dict({"text": ["one"], "weight": [70]}), small, **QUIET)
    assert prepared.dataset[0][TRACE]["span_weight"] == []


def test_a_weight_applies_to_the_sources_that_have_it_whatever_their_layout(small):
    entries = [
        {"path": Dataset.from_dict({"q": ["one"], "a": [" two"]})},
        {"path": Dataset.from_dict({"text": ["three"], "w": [2]})},
    ]
    mapping = {"prompt": "q", "completion": "a", "weight": "w"}
    prepared = prepare_dataset(entries, small, dataset_columns=mapping, **QUIET).dataset
    assert [row[TRACE]["span_weight"] for row in prepared] == [[], [2]]


def test_a_source_with_no_weight_is_left_out(small, mixture):
    with pytest.warns(UserWarning, match="The loss_weight of 'a' is 0"):
        prepared = prepare_dataset([mixture[0] | {"loss_weight": 0}, mixture[1]], small, **QUIET).dataset
    assert {source for _, source, *_ in by_token(prepared)} == {"b"}


def test_a_kept_column_of_numbers_has_no_empty_cell(small, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "one", "n": 1, "note": "a"}, {"text": "two"}])
    assert len(prepare_dataset(path, small, keep_columns="note", **QUIET).dataset) == 2
    with pytest.raises(DataError, match=r"a\.jsonl line 3, column 'n': the cell is empty"):
        prepare_dataset(path, small, keep_columns="n", **QUIET)


def test_kept_columns_of_several_types_get_one(small):
    entries = [{"path": Dataset.from_dict({"text": ["one"], "n": [value]})} for value in (1, 0.5)]
    [row] = prepare_dataset(entries, small, keep_columns="n", packing=True, **QUIET).dataset
    assert sorted(row[TRACE]["columns"]["n"]) == [0.5, 1]


@pytest.mark.parametrize(
    ("entry", "settings", "message"),
    [
        ({}, {"dataset_columns": {"weight": "score"}}, "maps 'weight' to 'score', but the columns are"),
        ({}, {"keep_columns": ["score"]}, "keep_columns has 'score', but the columns of the train dataset are"),
        ({"loss_weight": -1}, {}, "`loss_weight` is -1 in entry 1"),
        ({"loss_weight": 3e38}, WEIGHTED, "multiply to 6e.38, which float32 cannot hold"),
        ({}, {"dataset_columns": {"weight": "prompt"}}, "maps 'weight' to 'prompt', which is also trained on"),
        ({}, {"dataset_columns": {"loss_weight": "w"}}, "For the weight of each row, the key is 'weight'"),
        ({"loss_weight": 0}, {}, "Every `loss_weight` of the mixture is 0"),
        ({"loss_weight": 2}, {"fast_prepare": False}, "Only arrowfeed's own preparation applies loss_weight"),
        ({}, {"fast_prepare": False, **WEIGHTED}, "Only arrowfeed's own preparation applies the weight"),
        ({}, {"fast_prepare": False, "packing": True, "keep_columns": ["w"]}, "applies keep_columns under packing"),
        *(({"loss_weight": 2}, {"kind": kind}, "cannot apply loss_weight") for kind in ("grpo", "mlm", "draft")),
        *(({}, {"kind": kind, **WEIGHTED}, "cannot apply a weight") for kind in ("rloo", "distill", "draft")),
        ({}, {"kind": "grpo", "keep_columns": ["w"]}, "cannot apply keep_columns"),
    ],
)
def test_what_cannot_be_applied_is_refused(entry, settings, message, small):
    rows = Dataset.from_dict({"text": ["one"], "prompt": ["one"], "completion": [" two"], "w": [2]})
    with pytest.raises((DataError, ValueError), match=message):
        prepare_dataset([{"path": rows, **entry}], small, **settings, **QUIET)
