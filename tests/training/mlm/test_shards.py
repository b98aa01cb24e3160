"""The cache: never stale, resumed after a kill, mended when damaged."""

import signal

import pytest

from arrowfeed import StreamingMLMDataset
from tests.support import run_python
from tests.training.mlm.tiny import plain, rows_of, table, texts, wordpiece, write_jsonl, write_parquet

KILLED_BUILD = """
import os, signal, sys
from arrowfeed import StreamingMLMDataset
from arrowfeed.tasks.mlm.rows import UnmaskedRows as Rows
from tests.training.mlm.tiny import wordpiece

written, to_arrow = [], Rows.to_arrow

def die_inside_the_fourth_shard(rows):
    written.append(rows)
    if len(written) == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    return to_arrow(rows)

Rows.to_arrow = die_inside_the_fourth_shard
sizes = {"batch_size": 10, "max_batch_in_memory": 5, "join_temp_data_context_window": 24}
StreamingMLMDataset(wordpiece(), dataset=sys.argv[1], **sizes)
"""


def test_a_build_killed_with_sigkill_resumes_and_gives_the_same_rows(tokenizer, tmp_path, cache_dir):
    file = write_parquet(tmp_path / "a.parquet", [text if row % 7 else "short" for row, text in enumerate(texts(75))])
    assert run_python("-c", KILLED_BUILD, file, check=False).returncode == -signal.SIGKILL
    assert len(list(cache_dir.rglob("*.partial"))) == 1
    settings = {"batch_size": 10, "max_batch_in_memory": 5, "join_temp_data_context_window": 24, "dataset": file}
    resumed = StreamingMLMDataset(tokenizer, **settings)
    assert (resumed.report.shards, resumed.report.shards_built) == (8, 5)
    assert plain(resumed) == plain(StreamingMLMDataset(tokenizer, cache_dir=tmp_path / "other", **settings))
    assert not list(cache_dir.rglob("*.partial"))


def test_a_damaged_shard_is_rebuilt_alone(tokenizer, cache_dir):
    StreamingMLMDataset(tokenizer, 32, batch_size=10, dataset=table(texts(35)))
    file = next(cache_dir.rglob("rows.arrow"))
    content = bytearray(file.read_bytes())
    content[-40] ^= 1
    file.write_bytes(content)
    with pytest.warns(UserWarning, match="damaged"):
        dataset = StreamingMLMDataset(tokenizer, 32, batch_size=10, dataset=table(texts(35)))
    assert dataset.report.shards_built == 1
    assert rows_of(dataset) == tokenizer(texts(35)).input_ids


def test_whatever_changes_the_tokens_changes_the_key_and_nothing_else_does(tokenizer, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", texts(20))

    def built(tokenizer=tokenizer, **settings):
        return StreamingMLMDataset(tokenizer, dataset=file, **settings).report.shards_built

    assert built() == 1
    assert built(mlm_probability=0.3, seed=1, whole_word_masking=True, num_workers=2, max_samples=5) == 0
    assert built(max_length=9) == built(packing=True) == built(packing=True, max_batch_in_memory=5) == 1
    assert built(join_temp_data_context_window=9) == built(split_long_texts=True) == built(wordpiece(["10"])) == 1
    file.write_text(file.read_text().replace("cat", "dog"))
    assert built() == 1


def test_equal_shards_in_other_places_do_not_mislead_the_reading(tokenizer):
    given = texts(5) * 3 + texts(7, seed=1)
    dataset = StreamingMLMDataset(tokenizer, 32, batch_size=5, dataset=table(given))
    assert rows_of(dataset) == tokenizer(given).input_ids
    assert (dataset.report.shards, dataset.report.shards_built) == (5, 3)


def test_very_long_texts_end_a_shard_early(tokenizer, monkeypatch):
    monkeypatch.setattr("arrowfeed.tasks.mlm.reading.CORPUS_BLOCK_BYTES", 100)
    dataset = StreamingMLMDataset(tokenizer, 32, dataset=table(["the cat " * 5] * 10))
    assert (len(dataset), dataset.get_stats()["completed_batches"]) == (10, 4)


def test_cleanup_removes_only_the_datasets_own_shards(tokenizer, cache_dir):
    own, other = (StreamingMLMDataset(tokenizer, batch_size=4, dataset=table(texts(6, seed=seed))) for seed in (0, 1))
    (note := cache_dir / "notes.pkl").write_text("mine")
    own.cleanup_cache()
    assert note.exists() and len(list(cache_dir.rglob("rows.arrow"))) == other.report.shards == 2
    assert StreamingMLMDataset(tokenizer, batch_size=4, dataset=table(texts(6, seed=1))).report.shards_built == 0
