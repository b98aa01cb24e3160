"""Shares, repeats, held-out rows and each source's own settings, measured on the rows that come out."""

import re
from collections import Counter

import numpy as np
import pytest
import trl
from datasets import Dataset, concatenate_datasets

from arrowfeed import DataError
from arrowfeed.hosts.sample_check import Mismatch
from arrowfeed.hosts.sft import SFTHost
from arrowfeed.tasks.sft import SFTJob
from tests.planning.sources import SUMS, prepare, rows, source, tags, written
from tests.trainers.trl.both import documents, examples, stock

SHARES = {"text": 0.5, "chat": 0.3, "sums": 0.2}
UNITS = {
    "tokens": lambda row: len(row["input_ids"]),
    "trained_tokens": lambda row: sum(label != -100 for label in row["labels"]),
    "rows": lambda row: 1,
}


def three(count=600, **keys):
    return [source(shape, count, share=share, **keys) for shape, share in SHARES.items()]


def shares(rows, tokenizer, unit="tokens"):
    totals = Counter()
    for row, (shape, _) in zip(rows, tags(rows, tokenizer), strict=True):
        totals[shape] += UNITS[unit](row)
    return {shape: amount / totals.total() for shape, amount in totals.items()}


def streamed(entries):
    return [entry | {"path": entry["path"].to_iterable_dataset()} for entry in entries]


@pytest.mark.parametrize("form", [list, streamed])
@pytest.mark.parametrize("unit", UNITS)
def test_shares_hold_after_cutting_and_in_every_stretch(small, unit, form):
    prepared = prepare(form(three(1200)), small, share_of=unit, max_length=90)
    made = list(prepared.dataset)
    got = shares(made, small, unit)
    assert got == pytest.approx(SHARES, abs=0.005)
    assert {alias: each.share_got for alias, each in prepared.report.sources.items()} == pytest.approx(got)
    assert prepared.report.tokens_out == sum(len(row["input_ids"]) for row in made)
    for start in range(0, len(made) - 400, 300):
        assert shares(made[start : start + 400], small, unit) == pytest.approx(SHARES, abs=0.01)
    used = Counter(shape for shape, _ in set(tags(made, small)))
    assert (used.total(), max(used.values())) == (len(made), 1200)  # As many as there can be without a repeat.


def test_each_source_is_prepared_as_it_would_be_alone(small):
    own = [{}, {"assistant_only_loss": True}, SUMS, {"completion_only_loss": False}]
    shapes = ("text", "chat", "sums", "alpaca")
    mixed = prepare([source(shape, 30, **keys) for shape, keys in zip(shapes, own, strict=True)], small)
    alone = [
        prepare(Dataset.from_list(rows(shape, 30)), small, **keys) for shape, keys in zip(shapes, own, strict=True)
    ]
    assert examples(mixed.dataset) == [example for each in alone for example in examples(each.dataset)]
    assert [each.trained_tokens for each in mixed.report.sources.values()] == [
        each.report.tokens_trained for each in alone
    ]


def test_the_configs_settings_reach_the_sources_that_they_suit(small):
    entries = [
        source("text", 5, assistant_only_loss=False),
        source("chat", 5),
        {"path": Dataset.from_list(rows("sums", 5))},
    ]
    prepared = prepare(entries, small, last_turn_only=True, **SUMS)
    assert [-100 in row["labels"] for row in prepared.dataset] == [False] * 5 + [True] * 10


@pytest.mark.parametrize("form", [list, streamed])
@pytest.mark.parametrize("setting", ["assistant_only_loss", "last_turn_only", "split_turns"])
def test_the_configs_loss_on_turns_is_for_the_chats_of_a_mixture(small, setting, form):
    def made(*own, **settings):
        entries = [source("text", 10, **own[0]), source("chat", 10, **own[1]), source("sums", 10, as_chat=False)]
        prepared = prepare(form(entries), small, test_split_size=0.1, **settings)
        return [examples(list(each)) for each in (prepared.dataset, *prepared.eval_datasets.values())]

    by_the_config = made({}, {}, **{setting: True})
    assert by_the_config == made({}, {setting: True})
    assert by_the_config != made({}, {})


def test_files_of_chats_and_of_text_train_together_with_the_loss_on_the_answers(small, tmp_path):
    files = [written(tmp_path / f"{shape}.jsonl", rows(shape, 3)) for shape in ("text", "chat")]
    prepared = prepare(files, small, assistant_only_loss=True)
    assert [-100 in row["labels"] for row in prepared.dataset] == [False] * 3 + [True] * 3


@pytest.mark.parametrize("settings", [{}, {"packing": True}, {"packing": True, "shuffle_dataset": True}], ids=str)
def test_without_shares_the_sources_are_joined_as_in_trl(small, settings):
    parts = [Dataset.from_list(rows("text", 700)[start:stop]) for start, stop in ((0, 300), (300, 700))]
    ours = prepare(parts, small, max_length=64, **settings).dataset
    theirs = stock(concatenate_datasets(parts), small, max_length=64, **settings).train_dataset
    read = documents if settings else examples
    assert (read(ours), len(ours) <= len(theirs)) == (read(theirs), True)


def test_fractions_and_slices_take_the_rows_that_trl_takes(small, tmp_path):
    files = [
        written(tmp_path / f"{shape}.jsonl", [{"text": f"<{shape}-{at}>", "id": at} for at in range(count)])
        for shape, count in (("a", 50), ("b", 17))
    ]
    entries = [
        {"path": "json", "data_files": files[0], "split": "train[10:]", "columns": ["text"], "fraction": 3},
        {"path": "json", "data_files": files[1], "columns": ["text"], "fraction": 2},
    ]
    theirs = trl.get_dataset(trl.DatasetMixtureConfig(datasets=[dict(entry) for entry in entries]))["train"]
    assert list(prepare(entries, small).dataset["text"]) == list(theirs["text"])


def test_rows_are_drawn_by_the_seed(small):
    drawn = [tags(prepare(three(), small, total_tokens=9000, seed=seed).dataset, small) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1]
    assert set(drawn[0]) != set(drawn[2])
    assert max(number for _, number in drawn[0]) > 500


def test_a_new_share_tokenizes_nothing(small, monkeypatch):
    prepare(Dataset.from_list(rows("text", 600)), small)
    prepare(three()[1:], small)
    monkeypatch.setattr(SFTJob, "tokenize", None)
    assert prepare(three(max_repeats=2), small, packing=True, max_length=256).report.fill > 0.98


def test_the_largest_total_that_the_error_gives_is_possible(small):
    entries = three()
    entries[2]["max_repeats"] = 0.1
    with pytest.raises(DataError, match=r"largest total possible is [\d,]+: the source 'sums'") as raised:
        prepare(entries, small, total_tokens=10**9)
    most = int(re.search(r"possible is ([\d,]+)", str(raised.value))[1].replace(",", ""))
    assert prepare(entries, small, total_tokens=most).report.tokens_out == pytest.approx(most, rel=0.005)
    with pytest.raises(DataError, match="largest total"):
        prepare(entries, small, total_tokens=most + 1)


def test_held_out_rows_are_never_trained_on_and_repeats_are_even(small):
    prepared = prepare(
        [source("text", 400, share=0.5), source("sums", 50, share=0.5, max_repeats=3.5)], small, test_split_size=0.1
    )
    trained = Counter(tags(prepared.dataset, small))
    held = {alias: tags(dataset, small) for alias, dataset in prepared.eval_datasets.items()}
    assert {alias: len(own) for alias, own in held.items()} == {"text": pytest.approx(40, abs=12), "sums": 5}
    assert trained.keys().isdisjoint([*held["text"], *held["sums"]])
    assert {count for (shape, _), count in trained.items() if shape == "sums"} == {3, 4}
    assert -100 in prepared.eval_datasets["sums"][0]["labels"]


def test_a_number_of_rows_is_held_out_of_one_dataset_or_of_several(small):
    assert {
        name: len(own) for name, own in prepare(source("text")["path"], small, test_split_size=7).eval_datasets.items()
    } == {"eval": 7}
    several = prepare(
        [source("text", 300), source("chat", 3)], small, test_split_size=10, eval_dataset=source("alpaca", 4)["path"]
    )
    assert {name: len(own) for name, own in several.eval_datasets.items()} == {"text": 9, "chat": 1, "test": 4}


def test_a_tiny_share_gives_a_row_and_a_share_of_zero_none(small):
    entries = [source("text", 2000, share=1), source("chat", share=1e-9), source("alpaca", share=0)]
    assert Counter(shape for shape, _ in tags(prepare(entries, small).dataset, small)) == {"text": 2000, "chat": 1}


@pytest.mark.parametrize("as_folder", [False, True])
def test_files_of_different_shapes_train_together(small, tmp_path, as_folder):
    files = [written(tmp_path / "data" / f"{shape}.jsonl", rows(shape, 20)) for shape in ("alpaca", "chat")]
    Dataset.from_list(rows("text", 20)).to_parquet(tmp_path / "data" / "text.parquet")
    prepared = prepare(tmp_path / "data" if as_folder else [*files, tmp_path / "data" / "text.parquet"], small)
    assert tags(prepared.dataset, small) == [
        (shape, number) for shape in ("alpaca", "chat", "text") for number in range(20)
    ]
    assert list(prepared.report.sources) == ["alpaca", "chat", "text"]


def test_files_of_one_shape_stay_one_dataset(small, tmp_path):
    files = [
        written(tmp_path / "a.jsonl", rows("chat", 3)),
        written(tmp_path / "b.jsonl", [row | {"id": 1} for row in rows("chat", 3)]),
    ]
    prepared = prepare(files, small)
    assert (prepared.report.sources, list(prepared.dataset["id"])) == ({}, [None] * 3 + [1] * 3)


def test_a_bad_row_is_named_with_its_source_and_skipped_for_that_source_alone(small, tmp_path):
    file = written(tmp_path / "notes.jsonl", [*rows("text", 30), {"text": None}])
    with pytest.raises(DataError, match=r"In the source 'notes': .*notes.jsonl line 31"):
        prepare([source("chat"), {"path": file}], small)
    report = prepare([source("chat"), {"path": file, "on_bad_row": "skip"}], small).report
    assert (report.rows_out, report.dropped, len(report.skipped)) == (230, {"bad row": 1}, 1)


@pytest.mark.parametrize("kind", ["dpo", "kto", "reward"])
def test_preference_sources_keep_their_examples(small, kind):
    def ids(dataset):
        names = [name for name in dataset.column_names if name.endswith("_ids") and not name.startswith("KL")]
        return sorted(zip(*(dataset[name] for name in sorted(names)), strict=True))

    entries = [source("pairs", 40, share=0.5), source("chatpairs", 40, share=0.5)]
    mixed = prepare(entries, small, kind, share_of="rows").dataset
    assert ids(mixed) == sorted(each for entry in entries for each in ids(prepare(entry["path"], small, kind).dataset))


def test_columns_that_a_trainer_reads_survive_a_source_without_them(small):
    margins = {"path": Dataset.from_list([row | {"margin": 0.5} for row in rows("pairs", 2)])}
    assert list(prepare([source("chatpairs", 2), margins], small, "reward").dataset["margin"]) == [0, 0, 0.5, 0.5]
    numbers = {"path": Dataset.from_list([{"question": "1+1?", "answer": 2, "level": 1}]), **SUMS}
    prompts = prepare([source("chat", 1), numbers], small, "grpo").dataset
    assert (list(prompts["answer"]), list(prompts["level"])) == (
        [rows("chat")[0]["messages"][1]["content"], 2],
        [None, 1],
    )


@pytest.mark.parametrize("settings", [{}, {"packing": True}, {"join_temp_data_context_window": 64}], ids=str)
@pytest.mark.parametrize("form", [list, streamed])
def test_texts_for_masked_language_modelling_mix(form, settings):
    from tests.support import fresh_tokenizer

    tokenizer = fresh_tokenizer("answerdotai/ModernBERT-base")
    entries = [
        source("text", 300, share=0.75),
        {"path": Dataset.from_list(rows("sums")), "dataset_text_field": "question", "share": 0.25},
    ]
    prepared = prepare(
        form(entries), tokenizer, "mlm", share_of="rows", mlm_probability=0.01, max_length=256, **settings
    )
    whole = [
        np.where(item["labels"] == -100, item["input_ids"], item["labels"])
        for item in map(prepared.dataset.__getitem__, range(len(prepared.dataset)))
    ]
    found = Counter(re.findall(r"<(text|sums)-", tokenizer.decode(np.concatenate(whole), skip_special_tokens=True)))
    assert found == pytest.approx({"text": 300, "sums": 100}, abs=3)


def test_a_stream_repeats_and_ends_at_its_total(small):
    entries = streamed([source("text", 2500, share=0.8), source("sums", 100, share=0.2, max_repeats=4)])
    prepared = prepare(entries, small, total_tokens=100_000, packing=True, max_length=256)
    made = list(prepared.dataset)
    assert made == list(prepared.dataset)
    assert 100_000 <= sum(len(row["input_ids"]) for row in made) < 100_256
    assert max(Counter(tags(made, small)).values()) == 3
    with pytest.warns(UserWarning, match="the streams allow only"):
        list(prepare(entries, small, total_tokens=10**7).dataset)


@pytest.mark.parametrize("shares", [(0.5, 0.5), (1, 0)])
def test_streams_that_end_with_a_window(small, shares):
    entries = [source(shape, 100, share=share) for shape, share in zip(("text", "chat"), shares, strict=True)]
    assert len(list(prepare(streamed(entries), small, share_of="rows").dataset)) == 100 + 100 * (shares[1] > 0)


def test_a_tiny_stream_does_not_spoil_packing(small):
    entries = streamed([source("text", 2000, share=0.7), source("sums", 2, share=0.3, max_repeats=150)])
    prepared = prepare(entries, small, packing=True, max_length=512)
    assert len(list(prepared.dataset)) > 50
    assert prepared.report.fill > 0.97


def test_a_file_without_examples_is_skipped_only_if_bad_rows_are(small, tmp_path):
    files = [written(tmp_path / "chat.jsonl", rows("chat", 50)), written(tmp_path / "about.jsonl", [{"version": 1}])]
    with pytest.raises(DataError, match="In the source 'about'"):
        prepare(files, small)
    with pytest.warns(UserWarning, match="No examples were found in .*about.jsonl"):
        report = prepare(files, small, on_bad_row="skip").report
    assert (report.rows_out, report.dropped) == (50, {"bad row": 1})


def test_a_source_of_one_row_keeps_it_and_an_empty_setting_is_not_set(small):
    entries = [source("chat", 20, assistant_only_loss=None), source("text", 1, assistant_only_loss=False)]
    prepared = prepare(entries, small, test_split_size=0.1, assistant_only_loss=True)
    assert [(each.rows, each.held_out) for each in prepared.report.sources.values()] == [(18, 2), (1, 0)]
    assert -100 in prepared.dataset[0]["labels"]


def test_streams_without_shares_follow_one_another(small):
    made = prepare(streamed([source("chat", 1100), source("text", 5)]), small).dataset
    assert tags(made, small) == [("chat", number) for number in range(1100)] + [("text", number) for number in range(5)]


def test_after_a_failed_sample_check_trl_prepares_the_same_choice(small, monkeypatch):
    def check(*_):
        raise Mismatch("made up")

    expected = sorted(examples(prepare(three(40), small).dataset))
    monkeypatch.setattr(SFTHost, "compare", check)
    with pytest.warns(UserWarning, match="made up"):
        prepared = prepare(three(40), small)
    assert (prepared.report.path, sorted(examples(prepared.dataset))) == ("host", expected)


PACKED = {"path": Dataset.from_dict({"input_ids": [[5, 6, 7]], "seq_lengths": [[1, 2]]})}
MISTAKES = {
    "Unknown setting weight in entry 1 of the mixture. Did you mean share, loss_weight or max_repeats": (
        [source("text", weight=1)],
        {},
    ),
    "Entry 2 of the mixture has no `share`": ([source("text", share=1), source("chat")], {}),
    "`share` is '50%' in entry 1": ([source("text", share="50%")], {}),
    "`max_repeats` is 0 in entry 1": ([source("text", max_repeats=0)], {}),
    "`as_chat` is 'yes' in entry 1": ([source("text", as_chat="yes")], {}),
    "either `share` or TRL's `fraction`": ([source("text", share=1, fraction=1)], {}),
    "The alias 'test' cannot name": ([source("text", alias="test")], {}),
    "Several sources have the alias 'text'": ([source("text"), source("text")], {}),
    "In the source 'text': `assistant_only_loss` needs conversations": (
        [source("chat"), source("text", assistant_only_loss=True)],
        {"assistant_only_loss": True},
    ),
    "In the source 'text': `last_turn_only` needs conversations": (
        [source("text"), source("sums", as_chat=False)],
        {"last_turn_only": True},
    ),
    "In the source 'sums': No training examples": ([source("chat"), source("sums", dataset_columns=None)], {}),
    "would hold out all 201 usable rows": ([source("text"), source("chat", 1)], {"test_split_size": 500}),
    "Give each a `share`": (streamed([source("text"), source("chat")]), {"total_tokens": 100}),
    "`columns` names 'txt'": ([source("text", columns=["txt"])], {}),
    "Did you mean alias?": ([{"path": __file__, "name": "chat"}], {}),
    "`dedup` needs all rows at once": (streamed([source("text")]), {"dedup": "near"}),
    "`dedup` is True": ([source("text")], {"dedup": True}),
    "applies share, and it is not used here (fast_prepare=False)": (
        [source("text", share=1), source("chat", share=1)],
        {"fast_prepare": False},
    ),
    "gives rows that are already packed": ([source("text"), PACKED], {}),
    "`decontaminate` reads text": ([PACKED], {"decontaminate": source("sums")["path"]}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(small, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        prepare(MISTAKES[message][0], small, **MISTAKES[message][1])
