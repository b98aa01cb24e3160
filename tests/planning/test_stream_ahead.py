"""A stream makes its next window while the current one is used, and nothing that a user can see tells of that."""

import copy
import gc
import json
import os
import random
import signal
import threading
import time
import warnings
from itertools import count, islice

import pyarrow as pa
import pytest
from datasets import Dataset, IterableDataset, load_dataset
from torch.utils.data import DataLoader

from arrowfeed import DataError, IterableMLMDataset, prepare_dataset
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.load import stream_data
from arrowfeed.planning import stream_source
from arrowfeed.planning.stream_ahead import Ahead, made_ahead
from arrowfeed.planning.stream_source import StreamSource
from arrowfeed.planning.stream_values import python_rows
from arrowfeed.training.mlm import buffers
from tests.planning.sources import prepare, rows, written
from tests.support import fresh_tokenizer

WINDOW = 20
PACKED = {"packing": True, "max_length": 60}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("arrowfeed.engine.streams.PACKING_WINDOW_ROWS", WINDOW)
    monkeypatch.setattr("arrowfeed.engine.streams.TRL_BATCH_ROWS", WINDOW)


@pytest.fixture
def made(monkeypatch):
    """The first row of each window that has been made, and whether that was in the background."""
    found, make = [], StreamSource._made

    def noting(self, window):
        found.append((window.start.row, threading.current_thread() is not threading.main_thread()))
        return make(self, window)

    monkeypatch.setattr(StreamSource, "_made", noting)
    return found


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "arrowfeed-ahead"]


def settle():
    for thread in threads():
        thread.join(30)


def of_a_file(data, folder):
    file = written(folder / "rows.jsonl", data)
    return load_dataset("json", data_files=file, split="train", streaming=True, cache_dir=folder)


def stored(data, folder=None):
    return Dataset.from_list(data).to_iterable_dataset(2)


FORMS = {
    "file": of_a_file,
    "our reader": lambda data, folder: stream_data(written(folder / "rows.jsonl", data), on_bad_row="error"),
    "stored": stored,
    "shuffled": lambda data, folder: stored(data).shuffle(0, buffer_size=6),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_window_is_made_ahead_and_no_more(small, tmp_path, made, form):
    prepared = prepare(FORMS[form](rows("chat", 100), tmp_path), small, **PACKED)
    reader = iter(prepared.dataset)
    next(reader), settle()
    assert made == [(0, False), (WINDOW, True)]
    assert prepared.report.rows_in == WINDOW


def seen_at_each_row(data, tokenizer, **settings):
    prepared, seen = prepare(data, tokenizer, **settings), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            for row in prepared.dataset:
                settle()
                report = copy.deepcopy(prepared.report)
                report.seconds = 0
                shown = [str(each.message) for each in caught if each.category is UserWarning]
                seen.append((row, prepared.dataset.state_dict(), report, list(report.removed), shown))
        except DataError as error:
            seen.append(str(error))
    return seen


def with_a_bad_row():
    data = rows("chat", 100)
    data[70]["messages"] = []
    return data


def mixture(folder):
    chats = {"path": stored(rows("chat", 30)).map(dict), "alias": "chat", "share": 0.5, "max_repeats": 3}
    return [{"path": of_a_file(rows("text", 100), folder), "alias": "text", "share": 0.5}, chats]


CASES = {
    "packed": lambda folder: (of_a_file(rows("chat", 100), folder), PACKED),
    "held out": lambda folder: (stored(rows("text", 100)), {"test_split_size": 5}),
    "mixed": lambda folder: (mixture(folder), PACKED | {"share_of": "rows"}),
    "a bad row": lambda folder: (stored(with_a_bad_row()), {}),
    "a bad row after a map": lambda folder: (stored(with_a_bad_row()).map(dict), {}),
    "a skipped row": lambda folder: (stored(with_a_bad_row()), {"on_bad_row": "skip"}),
}


@pytest.mark.parametrize("case", CASES)
def test_rows_positions_counts_warnings_and_errors_are_those_without_a_thread(small, tmp_path, monkeypatch, made, case):
    data, settings = CASES[case](tmp_path)
    ahead = seen_at_each_row(data, small, **settings)
    assert any(in_background for _, in_background in made)
    assert isinstance(ahead[-1], str) == case.startswith("a bad row")
    monkeypatch.setattr(stream_source, "ahead_for", lambda part: Ahead.NOTHING)
    assert ahead == seen_at_each_row(data, small, **settings)


def test_a_skipped_line_is_counted_with_its_own_window(small, tmp_path):
    lines = [json.dumps(row) for row in rows("text", 60)]
    files = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    files[0].write_text("\n".join(lines[:30])), files[1].write_text("\n".join([*lines[30:], "{"]))
    prepared = prepare(stream_data(files, on_bad_row="skip"), small, on_bad_row="skip")
    reader = iter(prepared.dataset)
    next(reader), settle()
    assert not prepared.report.skipped
    with pytest.warns(UserWarning, match="Unreadable lines skipped: 1"):
        list(reader)
    assert len(prepared.report.skipped) == 1


def test_a_map_stays_on_the_callers_thread_and_a_seeded_run_repeats(small, made):
    callers = set()

    def noisy(row):
        callers.add(threading.current_thread())
        return {"text": f"{row['text']} {random.random()}"}

    def run(pause):
        random.seed(0)
        return [(row["text"], random.random(), time.sleep(pause)) for row in stream]

    stream = prepare(stored(rows("text", 100)).map(noisy), small).dataset
    assert run(0) == run(0.002)
    assert callers == {threading.main_thread()}
    assert made[:5] == [(0, False), (20, False), (40, True), (60, True), (80, True)]


def test_the_error_of_a_map_comes_after_the_rows_before_its_window(small):
    def failing(row, at):
        return {"share": 1 / (at - 65)}

    reader = iter(prepare(stored(rows("text", 100)).map(failing, with_indices=True), small).dataset)
    assert len(list(islice(reader, 60))) == 60
    with pytest.raises(ZeroDivisionError):
        next(reader)


def test_an_endless_generator_is_read_only_when_its_rows_are_needed(small):
    def endless():
        for number in count():
            os.environ["LATEST_ROW"] = str(number)  # `datasets` hashes a generator with all that it refers to.
            yield {"text": f"Row {number}"}

    reader = iter(prepare(IterableDataset.from_generator(endless), small).dataset)
    for window in range(1, 4):
        list(islice(reader, WINDOW)), settle()
        assert os.environ.pop("LATEST_ROW") == str(window * WINDOW - 1)


def test_a_tokenizer_with_its_own_code_is_not_called_in_the_background(made):
    tokenizer = fresh_tokenizer()

    class Own(type(tokenizer)):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    tokenizer.__class__ = Own
    for kind, shape in (("sft", "text"), ("dpo", "pairs"), ("reward", "chatpairs")):
        assert len(list(prepare(stored(rows(shape, 60)), tokenizer, kind).dataset)) == 60
    assert len(made) == 9 and not any(in_background for _, in_background in made)


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_the_thread_ends_with_an_iterator_over_an_endless_stream(small, ending):
    reader = iter(prepare(stored(rows("text", 30)).repeat(None), small).dataset)
    assert len(list(islice(reader, 70))) == 70
    if ending == "closed":
        reader.close()
    del reader
    gc.collect()
    assert not threads()


def test_ctrl_c_ends_the_wait_for_a_read_that_hangs_and_nothing_more_is_made():
    release, made = threading.Event(), []

    def hanging():
        yield 0
        release.wait(30)
        yield 1

    reader = made_ahead(made.append, hanging(), Ahead.ALL)
    next(reader)
    threading.Timer(0.1, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        next(reader)
    release.set(), settle()
    assert made == [0] and not threads()


@pytest.mark.filterwarnings("ignore:.*worker")
def test_a_loader_forks_only_once_the_thread_has_let_go_of_its_locks():
    lock, is_held = threading.Lock(), threading.Event()

    def make(item):
        with lock:
            if item:
                is_held.set(), time.sleep(0.3)
        return item

    reader = made_ahead(make, iter(range(3)), Ahead.ALL)
    next(reader), is_held.wait(30)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    assert list(DataLoader([0], collate_fn=lambda _: lock.locked(), **options)) == [False]
    assert list(reader) == [1, 2]


def test_a_second_reader_in_the_middle_of_a_pass_changes_neither(small, tmp_path):
    stream = prepare(of_a_file(rows("chat", 100), tmp_path), small, **PACKED).dataset
    whole, reader = list(stream), iter(stream)
    start = list(islice(reader, 15))
    assert list(stream) == whole == [*start, *reader]


def test_the_columns_of_a_table_give_the_rows_of_their_python_values(small):
    data = [
        row | {"number": at, "share": at / 2, "late": "x" if at > 30 else None, "tags": ["a"] * (at < 20)}
        for at, row in enumerate(rows("chat", 60))
    ]
    from_tables = prepare(Dataset.from_list(data).to_iterable_dataset(), small).dataset
    assert list(from_tables) == list(prepare(IterableDataset.from_generator(lambda: iter(data)), small).dataset)


def test_python_rows_are_those_of_the_whole_table():
    ids = [list(range(100, 200)), [-100, 0, 1] * 40, []]
    columns = {
        "ids": pa.array(ids, pa.large_list(pa.int32())),
        "large": [[2**40] * 200, [1], [2]],
        "low": [[-101] * 200, [1], [2]],
        "holes": [[None] * 99 + [1], None, [2]],
        "objects": [{"a": [1], "b": {"c": "x"}}, {"a": [], "b": {"c": None}}, {"a": [2, 3], "b": {"c": "y"}}],
        "missing": [{"a": 1}, None, {"a": None}],
        "json": pa.array(['{"a": null}', "[1]", "2"]).cast(pa.json_()),
    }
    table = pa.concat_tables([pa.table(columns)[1:], pa.table(columns)])
    assert repr(list(python_rows(table))) == repr(rows_from_table(table))


def test_the_iterable_mlm_dataset_makes_one_buffer_ahead_and_counts_it_when_it_is_used(small, monkeypatch):
    callers, tokenize = [], buffers.tokenize
    monkeypatch.setattr(
        buffers, "tokenize", lambda *args, **kw: callers.append(threading.current_thread()) or tokenize(*args, **kw)
    )
    data = Dataset.from_list(rows("text", 100))
    stream = IterableMLMDataset(small, dataset=data, apply_mlm_mask=False, shuffle_buffer=WINDOW)
    reader = iter(stream)
    next(reader), settle()
    assert [caller is threading.main_thread() for caller in callers] == [True, False]
    assert stream.report.rows_in == WINDOW and stream.state_dict()["position"]["place"] == [0, 0, 0]


def test_template_kwargs_that_first_appear_late_reach_the_tokenizer(smollm):
    chat = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}
    rows = [chat] * 1100 + [chat | {"chat_template_kwargs": {"continue_final_message": True}}]
    stream = prepare_dataset(IterableDataset.from_generator(lambda: iter(rows)), smollm).dataset
    *others, last = (smollm.decode(row["input_ids"]) for row in stream)
    assert len(others) == 1100 and last.endswith("assistant\na") and others[0].startswith(f"{last}<|im_end|>")
