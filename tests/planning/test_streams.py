"""The driver for streams: its positions, its loader workers and its epochs, for one source and for several."""

import json
from collections import Counter
from itertools import islice

import pytest
from datasets import Dataset, IterableDataset, concatenate_datasets
from PIL import Image
from torch.utils.data import DataLoader, get_worker_info

from arrowfeed import DataError
from tests.planning.sources import prepare, rows, tags
from tests.support import skip_before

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
    prepared = prepare(data, small, **settings).dataset
    for stream in [prepared] if plan == "alone" else [prepared, prepared.shard(2, 1)]:
        whole, resumed = list(stream), []
        assert len(whole) > 5
        while len(resumed) <= len(whole) and (more := list(islice(stream, 3))):
            resumed += more
            stream.load_state_dict(json.loads(json.dumps(stream.state_dict())))
        assert resumed == whole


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


def by_worker(stream, tokenizer, workers=2):
    loader = DataLoader(
        stream, batch_size=None, num_workers=workers, collate_fn=lambda row: (get_worker_info().id, row)
    )
    found = list(loader)
    return [tags([row for sender, row in found if sender == worker], tokenizer) for worker in range(workers)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow(every=5)
def test_every_loader_worker_mixes_rows_of_its_own(small, form, shuffle):
    stream = prepare(mixed(form, 64, 64, 1), small, share_of="rows", shuffle_dataset=shuffle).dataset
    first, second = by_worker(stream, small)
    assert [Counter(shape for shape, _ in own) for own in (first, second)] == [{"text": 32, "chat": 32}] * 2
    assert sorted(first + second) == sorted(tags(stream, small))


def test_workers_share_the_total_and_the_repeats_of_a_source_with_one_row(small):
    stream = prepare(mixed("one shard", 200, 1, 1000), small, total_tokens=6000).dataset
    lengths = [len(row["input_ids"]) for row in DataLoader(stream, batch_size=None, num_workers=2)]
    assert 6000 <= sum(lengths) < 6000 + 2 * max(lengths)
    assert all(("chat", 0) in own for own in by_worker(stream, small))


def test_workers_refuse_a_source_that_gives_nothing(small):
    entries = mixed("one shard")
    entries[1]["path"] = generated([row | {"weight": 0} for row in rows("chat", 10)])
    with pytest.raises(DataError, match="chat dataset has nothing to train on"):
        by_worker(prepare(entries, small).dataset, small)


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
    assert (joined.num_shards, list(joined)) == (6, list(expected))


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
    assert list(joined) == list(expected)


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
