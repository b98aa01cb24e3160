"""A row's side follows from its content and the seed: stored or streamed, on arrowfeed's path or on TRL's."""

import json
import pickle
import warnings
from itertools import count, islice

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset, IterableDataset
from datasets.distributed import split_dataset_by_node

from arrowfeed import DataError
from arrowfeed.core.ragged import Ragged
from arrowfeed.images.files import load
from arrowfeed.planning import look_ahead
from arrowfeed.planning.stream_source import NOT_EVALUATED
from arrowfeed.rows.held_out import draws_of
from arrowfeed.rows.identity import openings_of
from arrowfeed.schema.examples import Texts
from tests.planning.sources import SUMS, prepare, rows, source, tags, written
from tests.planning.test_training import trainer_of
from tests.support import skip_before
from tests.trainers.trl.both import assistant, user

NONE = np.empty(0, np.uint64)


def stored(rows):
    return Dataset.from_list(rows)


def streamed(rows):
    return Dataset.from_list(rows).to_iterable_dataset()


def sides(data, tokenizer, kind="sft", **settings):
    """Return the tags of the training rows and of the held-out rows."""
    prepared = prepare(data, tokenizer, kind, **settings)
    held = [tag for dataset in prepared.eval_datasets.values() for tag in tags(dataset, tokenizer)]
    return tags(prepared.dataset, tokenizer), held


WAYS = {
    "stored": (stored, {}),
    "streamed": (streamed, {}),
    "stored, by TRL": (stored, {"fast_prepare": False}),
    "streamed, by TRL": (streamed, {"fast_prepare": False}),
}


@pytest.mark.parametrize("size", [0.2, 0.02, 7])
@pytest.mark.parametrize(("shape", "kind"), [("text", "sft"), ("chat", "sft"), ("pairs", "dpo")])
def test_every_way_holds_out_the_same_rows_and_loses_none(small, shape, kind, size):
    data = rows(shape, 150)
    found = [sides(form(data), small, kind, test_split_size=size, **settings) for form, settings in WAYS.values()]
    trained, held = found[0]
    assert sorted(trained + held) == [(shape, number) for number in range(150)]
    assert len(held) == {0.2: pytest.approx(30, abs=12), 0.02: 3, 7: 7}[size]
    assert found == [found[0]] * len(WAYS)


def test_no_row_moves_when_a_source_grows_or_is_reordered_or_renamed(small):
    data = rows("text", 1800)
    before = set(sides(stored(data[:900]), small, test_split_size=0.05)[1])
    for grown in (data[:901], data[::-1]):
        entries = [{"path": stored(grown), "alias": "other"}, source("chat", 30)]
        held = sides(entries, small, test_split_size=0.05)[1]
        assert {(shape, number) for shape, number in held if shape == "text" and number < 900} == before
    assert set(sides(stored(data[:900]), small, test_split_size=0.05, data_seed=1)[1]) != before


def test_with_a_number_of_rows_no_trained_row_becomes_a_held_out_one(small):
    data = rows("text", 600)
    trained = sides(stored(data[:300]), small, test_split_size=30)[0]
    held = sides(stored(data), small, test_split_size=30)[1]
    assert (len(held), set(trained) & set(held)) == (30, set())


def test_a_rows_draw_is_the_same_in_every_release():
    texts = Texts(pa.array(["a", "The same row.", "同一行"], pa.large_string()))
    assert (draws_of(openings_of(texts), NONE, 42) >> 48).tolist() == [44799, 57966, 11633]


def test_draws_are_spread_evenly_and_anew_for_each_seed():
    openings = Ragged(np.arange(100_000, dtype=np.uint64), np.arange(100_001))
    first, second = (draws_of(openings, NONE, seed) < 2**64 // 10 for seed in (0, 1))
    assert (first.mean(), (first & second).mean()) == (pytest.approx(0.1, abs=0.004), pytest.approx(0.01, abs=0.002))


def with_metadata(row, copy):
    """The same chat as another log would have it."""
    arguments = {"city": "Köln", "days": 2} if copy % 2 else json.dumps({"days": 2, "city": "Köln"})
    call = {"id": f"call_{copy}", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [
        row["messages"][0] | {"annotator": f"person {copy}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Rain.", "tool_call_id": call["id"]},
        row["messages"][1],
    ]
    return {"messages": messages, "source": f"crawl {copy}", "chat_template_kwargs": {"enable_thinking": copy > 1}}


@pytest.mark.parametrize("size", [0.3, 0.05, 20])
@pytest.mark.parametrize("way", WAYS)
def test_rows_that_differ_only_in_metadata_fall_on_one_side(small, tmp_path, way, size):
    from arrowfeed import load_data
    from tests.support import small_tokenizer

    if way == "streamed, by TRL":
        skip_before("datasets", 5, 2, because="a filtered stream does not decode its features")
    (
        tokenizer := small_tokenizer()
    ).chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_calls or '' }}<|im_end|>{% endfor %}"
    )
    data = load_data(written(tmp_path / "a.jsonl", [with_metadata(x, at) for at in range(3) for x in rows("chat", 60)]))
    data = data.to_iterable_dataset() if "streamed" in way else data
    trained, held = sides(data, tokenizer, test_split_size=size, max_length=None, **WAYS[way][1])
    assert (len(trained + held), bool(held), set(trained) & set(held)) == (180, True, set())


@pytest.mark.parametrize("size", [0.3, 0.05, 20])
@pytest.mark.parametrize("form", [stored, streamed])
def test_equal_rows_of_two_sources_and_two_formats_fall_on_one_side(small, form, size):
    sums = rows("sums", 300)
    chats = [{"messages": [user(row["question"]), assistant(row["answer"])]} for row in sums[:25]]
    entries = [{"path": form(sums), "alias": "sums", **SUMS}, {"path": form(chats), "alias": "chats"}]
    prepared = prepare(entries, small, test_split_size=size)
    held = {tag for dataset in prepared.eval_datasets.values() for tag in tags(dataset, small)}
    trained = set(tags(prepared.dataset, small))
    assert (list(prepared.eval_datasets), trained & held, len(trained | held)) == (["sums", "chats"], set(), 300)


def held_ids(data, tokenizer, kind="sft", **settings):
    """Return the column `id` of the held-out rows."""
    prepared = prepare(data, tokenizer, kind, **{"test_split_size": 0.1} | settings)
    return sorted(row["id"] for dataset in prepared.eval_datasets.values() for row in dataset)


TASKS = {
    "a seed": lambda at: {"prompt": [user(["Play wordle.", "Play sudoku."][at % 2])], "env_seed": at},
    "an answer": lambda at: {"prompt": [user("Guess the word.")], "answer": f"word {at}"},
    "a seed beside one answer": lambda at: {"prompt": "Play.", "answer": "win", "seed": at},
    "a nested column": lambda at: {"prompt": "Play.", "board": {"cells": [at, 0.5], "open": True}},
}


@pytest.mark.parametrize("case", TASKS)
def test_grpo_tasks_with_few_prompts_fall_one_by_one_on_every_way(small, case):
    from arrowfeed.hosts.held_out import HostOpenings, split_for_host

    data = [TASKS[case](at) | {"id": at} for at in range(300)]
    held = held_ids(stored(data), small, "grpo")
    assert len(held) == pytest.approx(30, abs=15)
    assert held_ids(streamed(data), small, "grpo") == held
    for form in (stored, streamed):
        _, test = split_for_host(form(data), "train", HostOpenings(kind="grpo", text_field="text"), 0.1, 42)
        assert list(test["id"]) == held
    others = [
        {"prompt": [user(f"{at}?")] if case in ("a seed", "an answer") else f"{at}?", "id": -1} for at in range(50)
    ]
    for grown in (stored(data + others), [stored(data), stored(others)]):
        assert [at for at in held_ids(grown, small, "grpo") if at >= 0] == held


@pytest.mark.parametrize("form", [stored, streamed])
@pytest.mark.parametrize("columns", [("answer", "level", "solution"), ("tests", "source", "idx")], ids=str)
def test_one_grpo_task_falls_on_one_side_whatever_describes_it(small, form, columns):
    data = [{"prompt": f"<task-{at % 20}>"} | dict(zip(columns, (at % 20, at, at), strict=True)) for at in range(100)]
    trained, held = sides(form(data), small, "grpo", test_split_size=0.1)
    assert (len(held), set(trained) & set(held)) == (10, set())


def test_other_rows_that_widen_a_calls_arguments_move_no_row(small):
    from tests.support import small_tokenizer

    def calling(at, arguments):
        calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
        return {"messages": [user(f"Task {at}."), assistant("") | {"tool_calls": calls}], "id": at}

    tokenizer = small_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls or '' }}<|im_end|>{% endfor %}"
    data = [calling(at, {"days": at, "at": [{"x": 1}]}) for at in range(200)]
    wider = calling(-1, {"days": 1.5, "at": [{"x": 0.5, "y": 2}], "unit": "c"})
    assert set(held_ids(stored([*data, wider]), tokenizer)) - {-1} == set(held_ids(stored(data), tokenizer))


@pytest.mark.parametrize("empty", [[], {}, "", None], ids=repr)
def test_an_empty_template_variable_moves_no_row(small, tmp_path, empty):
    data = rows("chat", 60)
    file = written(tmp_path / "a.jsonl", [row | {"chat_template_kwargs": {"documents": empty}} for row in data])
    assert sides(file, small, test_split_size=0.3) == sides(stored(data), small, test_split_size=0.3)


STARTS = {
    "nothing": [],
    "a greeting": [user("Hi"), assistant("Hello! How can I help?")],
    "an assistant who speaks first": [assistant("Welcome.")],
    "worked examples": [
        message for row in rows("sums", 3) for message in (user(row["question"][9:]), assistant(row["answer"]))
    ],
}


def logged(start, conversations, calls=3):
    """Return a row for each call of the model in each conversation."""
    data = []
    for row in rows("chat", conversations):
        later = [message for at in range(calls) for message in (user(f"Step {at}."), assistant("Done."))]
        data += [{"messages": start + row["messages"] + later[: 2 * at]} for at in range(calls)]
    return data


@pytest.mark.parametrize("start", STARTS)
def test_the_calls_of_a_conversation_fall_on_one_side_however_all_chats_open(small, start):
    data = logged(STARTS[start], 150)
    found = [sides(form(data), small, test_split_size=0.2, **settings) for form, settings in WAYS.values()]
    trained, held = found[0]
    assert (len(trained + held), set(trained) & set(held), len(set(held))) == (450, set(), pytest.approx(30, abs=14))
    assert found == [found[0]] * len(WAYS)
    earlier = sides(stored(logged(STARTS[start], 100, calls=1)), small, test_split_size=0.2)[1]
    assert set(earlier) == {tag for tag in held if tag[1] < 100}


@pytest.mark.parametrize("start", ["nothing", "a greeting"])
def test_a_few_long_conversations_are_split_whole(small, start):
    trained, held = sides(stored(logged(STARTS[start], 5, calls=20)), small, test_split_size=0.2)
    assert (len(trained), len(held), len(set(held))) == (80, 20, 1)


@pytest.mark.parametrize("way", WAYS)
def test_a_share_that_copies_put_far_off_is_warned_of(small, way):
    form, settings = WAYS[way]
    with pytest.warns(UserWarning, match="holds out 200 of 400 rows of .*, where about 40 were asked for"):
        prepare(form(rows("text", 2) * 200), small, test_split_size=0.1, **settings)


def test_a_share_that_is_off_by_chance_is_not_warned_of():
    from arrowfeed.rows.held_out import split_of

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for total in (2, 30, 120, 5000):
            for seed in range(50):
                split_of({"a": Ragged(np.arange(total, dtype=np.uint64), np.arange(total + 1))}, 0.1, seed)
    assert seen == []


def test_a_number_of_rows_must_be_whole(small):
    with pytest.raises(ValueError, match=r"is 1.5, but must be .* whole number of rows. For 1.5%, give 0.015"):
        prepare(stored(rows("text", 20)), small, test_split_size=1.5)


def test_the_look_ahead_draws_each_row_a_fixed_number_of_times(small, monkeypatch):
    from arrowfeed.rows import held_out

    drawn = []
    monkeypatch.setattr(held_out, "draws_of", lambda rows, *rest: drawn.append(len(rows)) or draws_of(rows, *rest))
    stream = IterableDataset.from_generator(lambda: ({"text": f"Row {at}."} for at in count()))
    assert len(prepare(stream, small, test_split_size=2000).eval_datasets["eval"]) == 2000
    assert 20_000 <= sum(drawn) <= 60_000


def test_a_stream_that_never_repeats_itself_is_refused(small):
    import uuid

    stream = IterableDataset.from_generator(lambda: ({"text": uuid.uuid4().hex} for _ in range(50)))
    with pytest.raises(ValueError, match="gives other rows each time it is read"):
        prepare(stream, small, test_split_size=5)


@pytest.mark.parametrize("way", WAYS)
def test_a_formatted_row_is_judged_by_its_text(small, way):
    form, settings = WAYS[way]
    data = [{"words": row["text"], "origin": str(copy)} for copy in range(2) for row in rows("text", 50)]
    settings = settings | {"formatting_func": lambda row: row["words"], "test_split_size": 0.1}
    trained, held = sides(form(data), small, **settings)
    assert (len(trained), sorted(held)) == (
        90,
        sorted(2 * sides(stored(rows("text", 50)), small, test_split_size=0.1)[1]),
    )


@pytest.mark.parametrize("form", [stored, streamed])
def test_no_evaluation_set_comes_out_empty_in_silence(small, form):
    assert len(sides(form(rows("text", 5)), small, test_split_size=1e-6)[1]) == 1
    assert len(sides(form(rows("text", 30)), small, test_split_size=0.999)[0]) == 1
    copies = {"path": form(rows("chat", 1) * 9), "alias": "copies"}
    with pytest.raises(DataError, match="cannot hold out any of the 9 usable rows"):
        prepare([copies], small, test_split_size=0.5)
    with pytest.warns(UserWarning, match="'copies' has only one distinct row"):
        assert list(prepare([source("text", 20), copies], small, test_split_size=0.1).eval_datasets) == ["eval"]


def endless():
    for number in count():
        yield {"text": f"<text-{number % 5000}>"}


@pytest.mark.parametrize("settings", [{}, {"fast_prepare": False}], ids=str)
@pytest.mark.parametrize("size", [0.1, 50])
def test_an_endless_stream_is_evaluated_on_its_first_held_out_rows_and_never_trains_on_them(
    small, monkeypatch, size, settings
):
    monkeypatch.setattr(look_ahead, "LEAST_ROWS", 2000)
    monkeypatch.setattr(look_ahead, "MOST_ROWS", 2000)
    prepared = prepare(IterableDataset.from_generator(endless), small, test_split_size=size, **settings)
    held = set(tags(prepared.eval_datasets["eval"], small))
    trained = set(tags(islice(prepared.dataset, 7000), small))
    assert trained.isdisjoint(held)
    if size > 1:
        assert (len(held), len(trained)) == (50, 4950)
        return
    whole = sides(stored(list(islice(endless(), 5000))), small, test_split_size=size)
    assert (trained, held) == (set(whole[0]), {tag for tag in whole[1] if tag[1] < 2000})
    assert settings or prepared.report.dropped[NOT_EVALUATED] >= len(whole[1]) - len(held)


def test_a_stream_that_is_shuffled_and_packed_has_the_same_sides_also_in_a_worker(small):
    data = rows("text", 300)
    prepared = prepare(streamed(data), small, test_split_size=0.1, packing=True, shuffle_dataset=True, max_length=256)
    trained, held = map(sorted, sides(stored(data), small, test_split_size=0.1))
    assert sorted(tags(prepared.eval_datasets["eval"], small)) == held
    assert sorted(tags(pickle.loads(pickle.dumps(prepared.dataset)), small)) == trained


def test_a_row_with_a_test_question_is_on_neither_side(small):
    data = rows("text", 40)
    settings = {"test_split_size": 0.2, "decontaminate": [stored([{"question": row["text"]} for row in data[:20]])]}
    trained, held = sides(streamed(data), small, **settings)
    assert (trained, held) == sides(stored(data), small, **settings)
    assert (len(held), sorted(trained + held)) == (4, [("text", number) for number in range(20, 40)])


@pytest.mark.parametrize("is_stream", [False, True])
def test_images_that_are_left_to_trl_tell_rows_apart(is_stream):
    from arrowfeed.hosts.held_out import HostOpenings, split_for_host
    from tests.images import picture

    if is_stream:
        skip_before("datasets", 5, 2, because="a filtered stream does not decode its features")
    asked = [user([{"type": "image", "text": None}, {"type": "text", "text": "What is it?"}])]
    data = stored([{"prompt": asked, "image": picture(at % 20, (16 + at % 20, 16)), "id": at} for at in range(40)])
    data = data.to_iterable_dataset() if is_stream else data
    split = split_for_host(data, "train", HostOpenings(kind="grpo", text_field="text"), 0.1, 0)
    trained, held = ([row["image"].width for row in side] for side in split)
    assert (len(trained), len(held), set(trained) & set(held)) == (36, 4, set())


def test_a_stream_that_each_rank_sees_differently_is_refused(small):
    with pytest.raises(ValueError, match="already split between them"):
        prepare(split_dataset_by_node(streamed(rows("text", 30)), 0, 2), small, test_split_size=0.1)


def test_a_dataset_with_a_transform_keeps_it_on_both_sides(small, model_folder, tmp_path):
    data = stored([{"words": row["text"], "id": at} for at, row in enumerate(rows("text", 20) * 2)])
    data.set_transform(lambda batch: {"input_ids": small(batch["words"])["input_ids"]})
    settings = {"test_split_size": 0.1, "dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None}
    trainer = trainer_of("SFT", model_folder, data, tmp_path, **settings)
    trained, held = tags(trainer.train_dataset, small), tags(trainer.eval_dataset, small)
    assert (len(trained), len(held), set(trained) & set(held)) == (36, 4, set())


@pytest.mark.parametrize("kind", ["mlm", "draft"])
def test_streams_of_the_other_kinds_hold_out_what_their_stored_rows_do(small, kind):
    from tests.support import fresh_tokenizer

    tokenizer = fresh_tokenizer("answerdotai/ModernBERT-base") if kind == "mlm" else small
    data = rows("text" if kind == "mlm" else "chat", 40)
    found = [prepare(form(data), tokenizer, kind, test_split_size=0.1).eval_datasets for form in (stored, streamed)]
    ids = [[list(own["eval"][at]["input_ids"]) for at in range(len(own["eval"]))] for own in found]
    assert (len(ids[0]), ids[0]) == (4, ids[1])


@pytest.mark.parametrize("is_embedded", [False, True])
def test_rows_with_images_fall_by_those_wherever_the_data_lies(tmp_path, is_embedded):
    from datasets import Image

    from tests.images import picture, processor_of

    def held_out(folder, form):
        folder.mkdir()
        for at in range(20):
            picture(at, (16 + at, 16)).save(folder / f"{at}.png")
        files = [folder / f"{at % 20}.png" for at in range(40)]
        images = [{"bytes": file.read_bytes(), "path": None} if is_embedded else str(file) for file in files]
        data = Dataset.from_dict({"messages": [[user("What is it?"), assistant("Noise.")]] * 40, "image": images})
        if is_embedded:
            data.cast_column("image", Image()).save_to_disk(folder / "saved")
            data = Dataset.load_from_disk(folder / "saved")
        prepared = prepare(form(data), processor_of("smolvlm"), test_split_size=0.1, max_length=None)
        trained, held = (
            [load(row["image_refs"][0]).width for row in own]
            for own in (prepared.dataset, prepared.eval_datasets["eval"])
        )
        assert (len(trained), len(held), set(trained) & set(held)) == (36, 4, set())
        return held

    assert held_out(tmp_path / "here", lambda data: data) == held_out(tmp_path / "there", Dataset.to_iterable_dataset)
