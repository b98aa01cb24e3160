"""The driver for streams: its positions, its loader workers and its epochs, for one source and for several."""

import json
from collections import Counter
from itertools import chain, islice

import pytest
from datasets import Dataset, IterableDataset, concatenate_datasets
from PIL import Image
from torch.utils.data import DataLoader, get_worker_info

from arrowfeed import DataError
from tests.planning.sources import prepare, rows, tags
from tests.support import skip_before, without_trace

pytestmark = pytest.mark.filterwarnings("ignore:.*worker")


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("arrowfeed.engine.streams.PACKING_WINDOW_ROWS", 7)
    monkeypatch.setattr("arrowfeed.engine.streams.TRL_BATCH_ROWS", 7)


def generated(data):
    return IterableDataset.from_generator(lambda: iter(data))


FORMS = {
    "one shard": lambda data: Dataset.from_list(data).to_iterable_dataset(),
    "three shards": lambda data: Dataset.from_list(data).to_iterable_dataset(3),
    "many shards": lambda data: Dataset.from_list(data).to_iterable_dataset(min(32, len(data))),
    "generated": generated,
    "mapped": lambda data: Dataset.from_list(data).to_iterable_dataset(2).map(dict, batched=True, batch_size=5),
    "shuffled": lambda data: Dataset.from_list(data).to_iterable_dataset(2).shuffle(0, buffer_size=6),
    "cut": lambda data: Dataset.from_list(data + data).to_iterable_dataset().take(len(data)),
}


def mixed(form, text=40, chat=10, repeats=4):
    return [
        {"path": FORMS[form](rows("text", text)), "alias": "text", "share": 0.5},
        {"path": FORMS[form](rows("chat", chat)), "alias": "chat", "share": 0.5, "max_repeats": repeats},
    ]


PLANS = {
    "alone": lambda form: (FORMS[form](rows("text", 40)), {"packing": True, "max_length": 200}),
    "by share": lambda form: (mixed(form), {"share_of": "rows"}),
    "to a total": lambda form: (mixed(form), {"total_tokens": 3000, "packing": True, "max_length": 200}),
    "in turn": lambda form: ([{"path": each["path"], "max_repeats": 2} for each in mixed(form, 33)], {}),
}


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow(every=3)
def test_a_stream_goes_on_from_its_state_at_any_row_again_and_again(small, form, plan):
    data, settings = PLANS[plan](form)
    stream = prepare(data, small, **settings).dataset
    whole, resumed = list(stream), []
    assert len(whole) > 5
    while len(resumed) <= len(whole) and (more := list(islice(stream, 3))):
        resumed += more
        stream.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    assert resumed == whole


STATES_OF_0_2_0 = {
    "mixture": ({"shard_idx": 0, "shard_example_idx": 31, "type": "ExamplesIterable"}, 31),
    "finished mixture": ({"shard_idx": 1, "shard_example_idx": 0, "type": "ExamplesIterable"}, 80),
    "one source": (
        {
            "examples_iterable": {"shard_idx": 0, "shard_example_idx": 21, "type": "ExamplesIterable"},
            "previous_state": {"shard_idx": 0, "shard_example_idx": 14, "type": "ExamplesIterable"},
            "num_examples_since_previous_state": 3,
            "previous_state_example_idx": 14,
            "type": "MappedExamplesIterable",
        },
        17,
    ),
}


@pytest.mark.parametrize("case", STATES_OF_0_2_0)
def test_a_state_that_a_users_loop_saved_with_0_2_0_loads(small, case):
    data = generated(rows("text", 40)) if case == "one source" else mixed("generated")
    stream, (state, given) = prepare(data, small, share_of="rows").dataset, STATES_OF_0_2_0[case]
    whole = list(stream)
    stream.load_state_dict({"examples_iterable": state, "epoch": 0})
    assert list(islice(stream, 5)) == whole[given : given + 5]
    stream.load_state_dict(stream.state_dict())
    assert list(stream) == whole[given + 5 :]


def test_a_mixture_reads_none_of_its_earlier_shards_again(small):
    skip_before("datasets", 5, 2, because="a source's state is not exact")
    read = []
    entries = mixed("many shards", 200, 200, 1)
    entries[0]["path"] = entries[0]["path"].map(lambda row: read.append(row["text"]) or row)
    stream = prepare(entries, small, share_of="rows").dataset
    expected = list(stream)[300:]
    list(islice(stream, 300))
    stream.load_state_dict(stream.state_dict())
    read.clear()
    assert list(stream) == expected
    assert len(read) < 70


def loaded(stream, workers=2):
    return list(DataLoader(stream, batch_size=None, num_workers=workers, timeout=60))


def uneven_shards():
    text = rows("text", 320)
    shards = [text[start:stop] for at in range(0, 320, 20) for start, stop in ((at, at + 2), (at + 2, at + 20))]
    stream = IterableDataset.from_generator(lambda shards: chain(*shards), gen_kwargs={"shards": shards})
    return [entry | {"path": stream} if entry["alias"] == "text" else entry for entry in mixed("one shard", 1, 320, 1)]


def tiny_source():
    return [entry | {"share": share} for entry, share in zip(mixed("one shard", 400, 3, 1), (0.99, 0.01), strict=True)]


UNEVEN = {
    "uneven shards": lambda: (uneven_shards(), {"share_of": "rows"}),
    "a tiny source": lambda: (tiny_source(), {"share_of": "rows"}),
    "to a total": lambda: PLANS["to a total"]("three shards"),
    "shuffled sources": lambda: (mixed("shuffled", 60), {}),
}


@pytest.mark.parametrize("case", UNEVEN)
def test_a_mixture_has_the_same_rows_in_the_same_order_with_any_number_of_workers(small, case):
    data, settings = UNEVEN[case]()
    stream = prepare(data, small, **settings).dataset
    assert loaded(stream, 2) == loaded(stream, 3) == list(stream)


def test_shuffle_dataset_leaves_a_mixture_its_rows_with_any_number_of_workers(small):
    stream = prepare(mixed("three shards", 60), small, shuffle_dataset=True).dataset
    assert sorted(tags(loaded(stream), small)) == sorted(tags(stream, small))


def test_take_without_workers_and_skip_with_them_give_each_row_once(small):
    skip_before("datasets", 5, 2, because="`skip` divides its count between workers that have no shard")
    stream = prepare(mixed("three shards", 60, 60, 1), small).dataset
    assert list(stream.take(25)) + loaded(stream.skip(25)) == list(stream)


def test_a_worker_reads_each_of_two_concatenated_mixtures_once(small):
    def note_worker(row):
        return row | {"shards": both.num_shards, "worker": get_worker_info().id}

    mixtures = [prepare(mixed("one shard", 10, 10, 1), small, share_of="rows").dataset for _ in range(2)]
    both = concatenate_datasets(mixtures)
    found = list(DataLoader(both, batch_size=None, num_workers=2, collate_fn=note_worker, timeout=60))
    assert Counter((row["shards"], row["worker"]) for row in found) == {(2, 0): 20, (2, 1): 20}


@pytest.mark.parametrize("inner", ["one shard", "three shards"])
@pytest.mark.parametrize("plan", ["alone", "split", "mixed"])
def test_a_stream_that_a_generator_reads_is_not_divided_between_workers(small, inner, plan):
    data, settings = generated(FORMS[inner](rows("text", 40))), {"test_split_size": 4} if plan == "split" else {}
    if plan == "mixed":
        data = [{"path": data, "alias": "text", "share": 0.5}, mixed("one shard")[1]]
    stream = prepare(data, small, **settings).dataset
    assert loaded(stream) == list(stream)


def test_a_stream_that_is_only_split_keeps_its_shards(small):
    stream = prepare(FORMS["three shards"](rows("text", 40)), small, test_split_size=4).dataset
    assert stream.num_shards == 3
    assert sorted(tags(loaded(stream), small)) == sorted(tags(stream, small))
    assert len(list(stream)) == 36


def test_workers_refuse_a_source_that_gives_nothing(small):
    entries = mixed("one shard")
    entries[1]["path"] = generated([row | {"weight": 0} for row in rows("chat", 10)])
    with pytest.raises(DataError, match="chat dataset has nothing to train on"):
        loaded(prepare(entries, small).dataset)


@pytest.mark.parametrize("settings", [{}, {"test_split_size": 4}])
def test_each_epoch_has_the_same_rows_in_an_order_of_its_own(small, settings):
    stream = prepare(FORMS["shuffled"](rows("text", 40)), small, **settings).dataset
    first = tags(stream, small)
    stream.set_epoch(1)
    assert first != tags(stream, small)
    assert sorted(first) == sorted(tags(stream, small))


def test_streams_that_are_alike_give_the_rows_and_shards_of_their_concatenation(small):
    streams = [FORMS["three shards"](own) for own in (rows("text", 40)[:17], rows("text", 40)[17:])]
    entries = [{"path": stream, "alias": alias} for stream, alias in zip(streams, "ab", strict=True)]
    joined, expected = (
        prepare(data, small, packing=True, max_length=200).dataset for data in (entries, concatenate_datasets(streams))
    )
    assert (joined.num_shards, without_trace(joined)) == (6, without_trace(expected))


def test_a_stream_beside_stored_rows_that_are_alike_stays_a_source_of_its_own(small):
    stored = Dataset.from_list(rows("text", 20))
    prepared = prepare([{"path": stored, "alias": "a"}, {"path": stored.to_iterable_dataset(), "alias": "b"}], small)
    assert len(list(prepared.dataset)) == 40
    assert {alias: source.rows for alias, source in prepared.report.sources.items()} == {"a": 20, "b": 20}


def test_streams_that_are_alike_keep_a_key_that_comes_late(small):
    skip_before("datasets", 5, 2, because="a concatenation needs one Arrow type for all rows")
    chats = rows("chat", 40)
    chats[-1]["messages"][1]["weight"] = 0
    chats[-1]["messages"] += rows("chat", 1)[0]["messages"]
    entries = [{"path": generated(own), "alias": alias} for own, alias in ((chats[:20], "a"), (chats[20:], "b"))]
    joined, expected = (prepare(data, small, assistant_only_loss=True).dataset for data in (entries, generated(chats)))
    assert without_trace(joined) == without_trace(expected)


@pytest.mark.parametrize("sources", [1, 2])
def test_a_users_objects_and_late_values_stay_with_their_rows(small, sources):
    data = [
        {"prompt": f"Row {at}", "size": at, "object": Image.new("L", (at, 1)), "late": at if at > 20 else None}
        for at in range(1, 30)
    ]
    entries = [{"path": generated(data), "alias": alias, "share": 1} for alias in "ab"[:sources]]
    made = list(prepare(entries, small, "grpo", share_of="rows").dataset)
    assert len(made) == sources * len(data)
    assert all(row["object"].width == row["size"] and row["late"] == data[row["size"] - 1]["late"] for row in made)


def test_a_source_of_a_mixture_is_told_of_its_test_rows_as_one_alone_is(small):
    stream = generated([row | {"split": "test"} for row in rows("text", 10)])
    alone, mixture = (
        prepare(data, small) for data in (stream, [{"path": stream}, mixed("generated")[1] | {"share": None}])
    )
    list(alone.dataset), list(mixture.dataset)
    assert alone.report.noticed
    assert alone.report.noticed.items() <= mixture.report.noticed.items()
