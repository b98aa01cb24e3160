"""Streaming through the real `datasets` code, from a Hub on loopback and from local files."""

import json
from itertools import islice

import datasets
import pytest
from datasets.packaged_modules.parquet.parquet import Parquet
from packaging.version import Version

from arrowfeed import IterableMLMDataset, StreamingMLMDataset
from arrowfeed.tasks.mlm import remote
from arrowfeed.tasks.mlm.remote import StreamCorpus
from tests.support import ROOT, run_python
from tests.training.mlm.tiny import plain, rows_of, texts, write_parquet

TEXTS = texts(90)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("hub")
    for number in range(3):
        write_parquet(scratch / "files" / f"train-{number}.parquet", TEXTS[30 * number : 30 * number + 30])
    return json.loads(run_python(ROOT / "tests/training/mlm/hub_script.py", scratch).stdout.splitlines()[-1])


def test_a_hub_dataset_is_streamed_in_order_and_only_as_far_as_needed(hub, tokenizer):
    assert (hub["cold"]["rows"], hub["cold"]["source"]) == (tokenizer(TEXTS).input_ids, "local/texts")
    assert (hub["few"]["rows"], hub["few"]["downloaded"]) == (hub["cold"]["rows"][:5], ["train-0.parquet"])


def test_cached_rows_are_not_downloaded_again_until_there_is_a_new_commit(hub, tokenizer):
    assert (hub["warm"]["rows"], hub["warm"]["built"]) == (hub["cold"]["rows"], 0)
    assert hub["warm"]["downloaded"] in ([], ["train-0.parquet"])  # `datasets` reads the first file's schema.
    assert hub["new commit"]["rows"] == tokenizer(TEXTS[:60] + texts(30, seed=1)).input_ids


def test_a_dropped_connection_is_retried_without_losing_or_repeating_a_row(hub):
    assert hub["dropped"]["retries"] > 0
    assert hub["dropped"]["rows"] == hub["cold"]["rows"]


def test_a_lost_connection_is_reported_and_the_rerun_keeps_the_finished_shards(hub):
    assert "Reading local/texts failed" in hub["gone"]["error"] and hub["gone"]["retries"] == 4
    assert (hub["back"]["rows"], hub["back"]["built"]) == (hub["cold"]["rows"], 2)


def test_ranks_stream_their_own_files(hub):
    rows = hub["cold"]["rows"]
    assert sorted(map(sorted, hub["shares"])) == sorted(sorted(rows[start : start + 30]) for start in (0, 30, 60))


def test_a_revision_names_the_commit_to_read(hub):
    assert hub["pinned"]["rows"] == hub["cold"]["rows"] != hub["new commit"]["rows"]


def test_a_stream_resumes_at_the_commit_of_its_state(hub):
    assert hub["resumed"] == hub["resumed early state"] == hub["unbroken"]
    assert len(hub["unbroken"]) == 80
    assert "belongs to other data" in hub["resumed with another seed"]
    assert f"Load the dataset with revision='{'a' * 40}'" in hub["resumed on some files"]


def test_the_command_resumes_after_a_commit_with_the_losses_of_an_unbroken_run(hub):
    unbroken, resumed = hub["losses"]
    assert resumed == unbroken and len(unbroken) == 3


def test_a_gated_dataset_says_at_once_how_to_get_access(hub):
    assert hub["refused 401"]["retries"] == hub["refused 403"]["retries"] == 0
    assert "Log in with `hf auth login`" in hub["refused 401"]["error"]
    assert "Ask for access" in hub["refused 403"]["error"]
    assert hub["refused later"].startswith("Reading local/texts was refused (HTTP 403)")


def test_a_break_in_the_middle_of_a_part_is_mended_and_other_errors_are_not_retried(tokenizer, monkeypatch):
    monkeypatch.setattr("arrowfeed.io.retries.RETRY_SECONDS", (0,))
    monkeypatch.setattr("arrowfeed.tasks.mlm.remote.PART_ROWS", 7)

    class Breaking:
        def __init__(self, errors):
            self.errors = errors

        def __iter__(self):
            for row, text in enumerate(TEXTS):
                if row in self.errors:
                    raise self.errors.pop(row)
                yield text

    with pytest.warns(UserWarning, match="Trying again"):
        dataset = StreamingMLMDataset(tokenizer, dataset=Breaking({10: ConnectionResetError(), 50: TimeoutError()}))
    assert rows_of(dataset) == tokenizer(TEXTS).input_ids
    with pytest.raises(KeyError):
        StreamingMLMDataset(tokenizer, dataset=Breaking({10: KeyError()}))


def test_resuming_a_parquet_stream_reads_only_the_row_groups_of_one_buffer(tokenizer, tmp_path, monkeypatch):
    file = write_parquet(tmp_path / "a.parquet", TEXTS)
    source = datasets.load_dataset("parquet", data_files=str(file), split="train", streaming=True, cache_dir=tmp_path)
    stream = IterableMLMDataset(tokenizer, 32, dataset=source, shuffle_buffer=8, epochs=1)
    items = iter(stream)
    list(islice(items, 83))
    state, rest = stream.state_dict(), plain(items)
    rows_read, read = [], StreamCorpus.read
    monkeypatch.setattr(StreamCorpus, "read", lambda *args: (rows_read.append(len(run)) or run for run in read(*args)))
    stream.load_state_dict(state)
    assert plain(stream) == rest and len(rest) == 7
    assert rows_read == [10, 10] or (rows_read == [90] and Version(datasets.__version__) < Version("5.2"))


def test_row_groups_are_not_used_where_datasets_would_repeat_their_rows(tokenizer, tmp_path, monkeypatch):
    def whole_file_for_each(self, files, row_groups_list):
        yield {"files": files * 2, "row_groups_list": [None, None]}

    monkeypatch.setattr(Parquet, "_generate_more_gen_kwargs", whole_file_for_each)
    monkeypatch.setattr(remote, "_reshards_correctly", remote._reshards_correctly.__wrapped__)
    file = str(write_parquet(tmp_path / "a.parquet", TEXTS))
    source = datasets.load_dataset("parquet", data_files=file, split="train", streaming=True, cache_dir=tmp_path)
    assert rows_of(StreamingMLMDataset(tokenizer, dataset=source)) == tokenizer(TEXTS).input_ids
