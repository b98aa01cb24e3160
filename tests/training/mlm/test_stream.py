"""The iterable form: shares, shuffling, masks and resume."""

import copy
import json
import pickle
from itertools import chain, count, islice

import datasets
import pytest
from tokenizers import normalizers
from torch.utils.data import DataLoader

from arrowfeed import DataError, IterableMLMDataset, StreamingMLMDataset
from arrowfeed.tasks.mlm.corpus import FileCorpus
from tests.training.mlm.tiny import original, plain, rows_of, table, texts, write_jsonl, write_parquet

TEXTS = texts(200)
SOURCES = {
    "many files": lambda folder: [write_parquet(folder / f"{at}.parquet", TEXTS[at::13], 4) for at in range(13)],
    "many parts": lambda folder: write_parquet(folder / "a.parquet", TEXTS, 3),
    "one part": lambda folder: write_parquet(folder / "a.parquet", TEXTS, 200),
    "lines": lambda folder: write_jsonl(folder / "a.jsonl", TEXTS),
    "table": lambda folder: table(TEXTS),
    "stream": lambda folder: table(TEXTS).to_iterable_dataset(6),
    "shuffled stream": lambda folder: table(TEXTS).to_iterable_dataset(4).shuffle(0, buffer_size=10),
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("arrowfeed.io.reader.PART_BYTES", 500)
    for module in ("corpus", "remote"):
        monkeypatch.setattr(f"arrowfeed.tasks.mlm.{module}.PART_ROWS", 7)


def in_order(items):
    return sorted(plain(items), key=json.dumps)


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.slow(every=2)
def test_ranks_and_workers_share_out_every_row_once_with_the_same_masks(tokenizer, tmp_path, kind):
    def stream(**seat):
        return IterableMLMDataset(tokenizer, 32, dataset=source, shuffle_buffer=16, epochs=1, **seat)

    source = SOURCES[kind](tmp_path)
    alone = list(stream())
    assert sorted(map(original, alone)) == sorted(tokenizer(TEXTS).input_ids)
    for size in (3, 4):
        shares = [list(stream(rank=rank, world_size=size)) for rank in range(size)]
        assert in_order(chain(*shares)) == in_order(alone)
        assert min(map(len, shares)) > 0.7 * 200 / size
    loaders = [DataLoader(stream(rank=rank, world_size=2), None, num_workers=2, timeout=60) for rank in range(2)]
    assert in_order(chain(*loaders)) == in_order(alone)


def test_no_rank_runs_out_and_each_epoch_has_its_own_order_and_masks(tokenizer):
    for rank in range(3):
        stream = IterableMLMDataset(tokenizer, 32, dataset=table(texts(10)), rank=rank, world_size=3)
        assert len(list(islice(stream, 50))) == 50
    items = list(IterableMLMDataset(tokenizer, 32, dataset=table(TEXTS), epochs=2))
    first, second = items[:200], items[200:]
    assert rows_of(first) != rows_of(second) and sorted(rows_of(first)) == sorted(rows_of(second))
    assert in_order(first) != in_order(second)


def test_the_buffer_mixes_rows_from_distant_parts(tokenizer, tmp_path):
    stream = IterableMLMDataset(tokenizer, 32, dataset=write_parquet(tmp_path / "a.parquet", TEXTS), shuffle_buffer=50)
    parts = [tokenizer(TEXTS).input_ids.index(row) // 10 for row in rows_of(islice(stream, 50))]
    assert len(set(parts)) == 5 and max(parts) > 5 and len(set(parts[:10])) > 2


@pytest.mark.parametrize(
    "layout", [{}, {"join_temp_data_context_window": 20, "join_temp_data_min_remainder_tokens": 1}]
)
def test_unshuffled_it_gives_the_rows_of_the_cached_dataset(tokenizer, layout):
    stream = IterableMLMDataset(
        tokenizer, 12, dataset=table(TEXTS), shuffle=False, shuffle_buffer=9, epochs=1, **layout
    )
    assert rows_of(stream) == rows_of(StreamingMLMDataset(tokenizer, 12, dataset=table(TEXTS), **layout))


def test_the_first_row_of_an_endless_source_comes_after_one_buffer(tokenizer):
    made = []

    class Endless:
        def __iter__(self):
            return (made.append(row) or {"text": f"{row} the cat sat on"} for row in count())

    next(iter(IterableMLMDataset(tokenizer, 32, dataset=Endless(), shuffle_buffer=70)))
    assert len(made) == 70


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("many files", {}),
        ("many parts", {"packing": True}),
        ("one part", {"join_temp_data_context_window": 40, "join_temp_data_min_remainder_tokens": 1}),
        ("lines", {"split_long_texts": True, "final_mlm_probability": 0.9, "schedule_rows": 300}),
        ("stream", {"packing": True}),
    ],
)
@pytest.mark.slow(every=2)
def test_resuming_from_every_step_gives_the_same_rows(tokenizer, tmp_path, kind, layout):
    source = SOURCES[kind](tmp_path)
    settings = {"dataset": source, "shuffle_buffer": 8, "epochs": 2, "rank": 1, "world_size": 4, **layout}
    stream, resumed = (IterableMLMDataset(tokenizer, 18, **settings) for _ in range(2))
    states, items = [json.dumps(stream.state_dict())], []
    for item in stream:
        items += plain([item])
        states.append(json.dumps(stream.state_dict()))
    assert len(items) > 30
    for step, state in enumerate(states):
        resumed.load_state_dict(json.loads(state))
        assert plain(islice(resumed, 12)) == items[step : step + 12]
    assert plain(pickle.loads(pickle.dumps(resumed))) == items


@pytest.mark.parametrize("kind", ["many parts", "lines"])
def test_resuming_seeks(tokenizer, tmp_path, monkeypatch, kind):
    stream = IterableMLMDataset(tokenizer, 32, dataset=SOURCES[kind](tmp_path), shuffle_buffer=8)
    list(islice(stream, 190))
    stream.load_state_dict(stream.state_dict())
    rows_read, read = [], FileCorpus.read
    monkeypatch.setattr(FileCorpus, "read", lambda *args: (rows_read.append(len(run)) or run for run in read(*args)))
    next(iter(stream))
    assert 8 <= sum(rows_read) < 35


def test_a_state_is_refused_by_another_stream_or_reader(tokenizer):
    state = IterableMLMDataset(tokenizer, dataset=table(TEXTS)).state_dict()
    for change in ({"seed": 1}, {"max_length": 9}, {"shuffle_buffer": 9}, {"dataset": table(texts(9))}):
        with pytest.raises(ValueError, match="belongs to other data"):
            IterableMLMDataset(tokenizer, **{"dataset": table(TEXTS)} | change).load_state_dict(state)
    with pytest.raises(ValueError, match="saved by reader 0 of 1, and this is reader 1 of 2"):
        IterableMLMDataset(tokenizer, dataset=table(TEXTS), rank=1, world_size=2).load_state_dict(state)


def state_after(tokenizer, rows):
    """Return the state, and the rows that follow it."""
    items = iter(stream := IterableMLMDataset(tokenizer, 32, dataset=table(TEXTS), shuffle_buffer=8))
    list(islice(items, rows))
    return stream.state_dict(), rows_of(islice(items, 12))


def resumed_from(state, tokenizer):
    (stream := IterableMLMDataset(tokenizer, 32, dataset=table(TEXTS), shuffle_buffer=8)).load_state_dict(state)
    return rows_of(islice(stream, 12))


def test_a_position_holds_while_the_ids_are_the_same(tokenizer, monkeypatch):
    state, following = state_after(tokenizer, 3)
    monkeypatch.setattr("tokenizers.__version__", "0.99.0")
    (changed := copy.deepcopy(tokenizer)).backend_tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Replace("never there", ""), *filter(None, [tokenizer.backend_tokenizer.normalizer])]
    )
    assert resumed_from(state, changed) == following
    changed.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    with pytest.raises(ValueError, match="now give other token ids"):
        resumed_from(state, changed)
    changed.add_tokens(["<new>"])
    with pytest.raises(ValueError, match="another tokenizer"):
        resumed_from(state, changed)


def test_a_reader_without_rows_of_its_own_shares_those_of_the_others_and_resumes(tokenizer):
    stream, resumed = (IterableMLMDataset(tokenizer, dataset=table(texts(2)), rank=2, world_size=3) for _ in range(2))
    with pytest.warns(UserWarning, match="too short to give each reader rows"):
        items = iter(stream)
        assert len(list(islice(items, 3))) == 3
        resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
        expected, found = ([item["labels"].tolist() for item in islice(each, 5)] for each in (items, resumed))
    assert found == expected


@pytest.mark.filterwarnings("ignore:The stream is too short")
def test_a_stream_without_rows_fails_instead_of_spinning(tokenizer):
    with pytest.raises(DataError, match="gives no rows"):
        next(iter(IterableMLMDataset(tokenizer, dataset=table(["a", "b"]), rank=2, world_size=3)))


def test_skipped_rows_are_warned_of_and_listed(tokenizer):
    source = datasets.IterableDataset.from_generator(lambda: ({"text": text} for text in [*texts(3), 5]))
    stream = IterableMLMDataset(tokenizer, dataset=source, on_bad_row="skip", epochs=2)
    with pytest.warns(UserWarning, match="row 3, column 'text'"):
        assert len(list(stream)) == 6
    assert len(stream.report.skipped) == 1
