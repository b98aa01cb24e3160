"""The report, the warning and `inspect` give the same figures for what max_length cuts, and the data bears them out."""

import copy
import json
import warnings

import pytest

import arrowfeed
from tests.chat.reference import shipped
from tests.cli.test_trees import chat
from tests.schema.forms import write_jsonl
from tests.trainers.trl.both import assistant, rows_of

PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": [assistant("No. " * (number % 30))]}
    for number, row in enumerate(rows_of("chat_pairs", 60), 1)
    if number % 30
]
RECIPES = {
    "sft": ("chat", ""),
    "assistant turns": ("chat", "--assistant_only_loss"),
    "the end": ("chat", "--last_turn_only --truncation_mode keep_end"),
    "dropping": ("chat", "--on_too_long drop"),
    "packing": ("chat", "--assistant_only_loss --packing"),
    "dpo": (PAIRS, "--format dpo"),
    "dpo, the end": (PAIRS, "--format dpo --truncation_mode keep_end"),
    "kto": (PAIRS, "--format kto"),
    "reward": (PAIRS, "--format reward"),
    "draft": ("chat", "--format draft"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_inspect_predicts_what_the_report_of_another_max_length_says(run, tmp_path, name):
    def limits(max_length):
        summary = json.loads(
            run("inspect", "--dataset_name", file, *flags.split(), "--max_length", max_length, "--json")
        )
        return {line["max_length"]: line for line in summary["limits"]}, summary["report"]

    rows, flags = RECIPES[name]
    file = write_jsonl(tmp_path / "rows.jsonl", rows_of(rows, 60) if isinstance(rows, str) else rows)
    (predicted, _), (reported, report) = limits(128), limits(64)
    assert predicted[64] == reported[64]
    assert (reported[64]["examples_cut"], reported[64]["tokens_lost"]) == (report["rows_cut"], report["tokens_cut"])
    assert reported[64]["examples_cut"] + reported[64]["examples_dropped"] > 0


def test_inspect_counts_the_examples_of_a_packed_folder(run, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", rows_of("chat", 60))
    source = json.loads(run("inspect", "--dataset_name", file, "--json"))
    run("prepare", "--dataset_name", file, "--packing", "--output_dir", "ready")
    folder = json.loads(run("inspect", "--dataset_name", "ready", "--json"))
    assert (folder["lengths"], folder["limits"]) == (source["lengths"], [])
    assert folder["report"]["rows_out"] < folder["report"]["rows_in"] == 60


def prepared_with_its_warning(*args, **settings):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        prepared = arrowfeed.prepare_dataset(*args, **settings)
    [warning] = [
        str(each.message) for each in seen if " cuts " in str(each.message) and "train dataset" in str(each.message)
    ]
    return prepared, warning


def test_a_mixture_counts_the_rows_that_it_drew(small, tmp_path):
    def source(name, lengths):
        return write_jsonl(tmp_path / name, [{"input_ids": [10 + length] * length} for length in lengths])

    entries = [
        {"path": source("few.jsonl", range(15, 35)), "share": 0.7, "max_repeats": 3},
        {"path": source("many.jsonl", range(5, 200)), "share": 0.3},
    ]
    prepared, warning = prepared_with_its_warning(entries, small, max_length=20)
    lost = [max(row["input_ids"][0] - 10 - 20, 0) for row in prepared.dataset]
    rows, share = sum(map(bool, lost)), sum(lost) / sum(row["input_ids"][0] - 10 for row in prepared.dataset)
    assert (prepared.report.rows_cut, prepared.report.tokens_cut) == (rows, sum(lost))
    assert f"cuts {share:.1%} of the tokens" in warning
    assert f"from {rows} of {len(lost)} rows" in warning
    assert f"({share:.1%}) from {rows} rows" in str(prepared.report)


def test_dpo_gives_the_shares_of_the_pairs_that_are_trained_and_of_their_answers(small, tmp_path):
    prepared, warning = prepared_with_its_warning(write_jsonl(tmp_path / "a.jsonl", PAIRS), small, "dpo", max_length=72)
    sides = [
        (len(row["prompt_ids"]), len(row[side])) for row in prepared.dataset for side in ("chosen_ids", "rejected_ids")
    ]
    lost = sum(max(prompt + answer - 72, 0) for prompt, answer in sides)
    assert prepared.report.dropped
    for text in (warning, str(prepared.report)):
        assert f"{lost / sum(map(sum, sides)):.1%}" in text
        assert f"{lost / sum(answer for _, answer in sides):.1%} of the tokens to train on" in text


@pytest.mark.parametrize("as_mixture", [False, True])
@pytest.mark.parametrize("more", [0, -3], ids=["no kept row is cut", "one is"])
def test_the_turns_that_are_dropped_whole_count_as_cut(small, tmp_path, more, as_mixture):
    rows = [chat(6, question="Why, " * 30)]
    tokenizer, file = copy.deepcopy(small), write_jsonl(tmp_path / "a.jsonl", rows)
    tokenizer.chat_template = shipped("qwen3")
    whole = arrowfeed.prepare_dataset(file, tokenizer, assistant_only_loss=True, max_length=None)
    limit = len(whole.dataset[2]["input_ids"]) + more
    labels = list(whole.dataset["labels"])
    lost = sum(label != -100 for row in labels for label in row[limit:])
    data = [{"path": file}, {"path": write_jsonl(tmp_path / "b.jsonl", rows)}] if as_mixture else file
    prepared, warning = prepared_with_its_warning(data, tokenizer, assistant_only_loss=True, max_length=limit)
    assert prepared.report.dropped
    assert (prepared.report.trained_cut, bool(prepared.report.rows_cut)) == (lost * (1 + as_mixture), bool(more))
    for text in (warning, str(prepared.report)):
        assert f"{lost / whole.report.tokens_trained:.1%} of the tokens to train on" in text


@pytest.mark.filterwarnings("ignore:max_length=", "ignore:.*rows of the train dataset")
@pytest.mark.parametrize("answers_only", ["true", "false"])
def test_inspect_predicts_the_share_of_trained_tokens_that_trees_lose(run, tmp_path, answers_only):
    file = write_jsonl(tmp_path / "rows.jsonl", [chat(9), chat(1), chat(3, question="Why, " * 60)])
    flags = ["inspect", "--dataset_name", file, "--chat_template_path", "trl:qwen3"]
    flags += ["--assistant_only_loss", answers_only, "--max_length"]
    predicted, reported = (json.loads(run(*flags, limit, "--json")) for limit in (200, 100))
    report = reported["report"]
    share = report["trained_cut"] / (report["trained_cut"] + report["tokens_trained"])
    for summary in (predicted, reported):
        assert [line["share_trained_lost"] for line in summary["limits"] if line["max_length"] == 100] == [share]
    assert share > 0
    assert f"  {share:.1%}  " in run(*flags, 200).partition("trained tokens lost")[2]
