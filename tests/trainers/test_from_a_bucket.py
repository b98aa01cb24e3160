"""Training on a prepared folder at a URL. `memory://` stands for a bucket, and tests/cluster has a real one."""

import json
import uuid
from collections import Counter
from itertools import chain
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from datasets import Dataset, load_dataset
from safetensors.torch import load_file
from transformers import LlamaForSequenceClassification

import arrowfeed
from arrowfeed import DataError
from arrowfeed.cli.main import main
from arrowfeed.core.names import TRACE
from arrowfeed.engine import blobs
from arrowfeed.engine.stored import StoredDataset
from arrowfeed.hosts import trl as trl_host
from arrowfeed.training.shard_order import ShardOrder
from tests.schema.forms import write_jsonl
from tests.support import fresh_tokenizer, tiny_llama
from tests.trainers.trl.both import assistant, build, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:max_length=", "ignore:The data has")
MEMORY = fsspec.filesystem("memory")
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": [assistant("No.")]}
    for row in rows_of("chat_pairs", 150)
]


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr("arrowfeed.engine.export._SMALLEST_SHARD", 1)
    yield f"memory://{uuid.uuid4().hex}"
    MEMORY.store.clear()


@pytest.fixture
def downloads(monkeypatch):
    names, real = [], blobs.read_object
    monkeypatch.setattr(blobs, "read_object", lambda path: names.append(path.name) or real(path))
    return names


@pytest.fixture
def ready(bucket, small):
    rows = [{"input_ids": [3 + number] * (2 + number % 7)} for number in range(203)]
    arrowfeed.prepare_dataset(Dataset.from_list(rows), small).save(f"{bucket}/ready")
    return arrowfeed.load_data(f"{bucket}/ready")


def config(ranks=1, batch=8, accumulation=1, **others):
    usual = {"seed": 1, "data_seed": None, "ignore_data_skip": False, "dataloader_drop_last": False}
    sizes = {"world_size": ranks, "train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    return SimpleNamespace(accelerator_config=SimpleNamespace(split_batches=False), **usual | sizes | others)


def test_passes_follow_one_another_and_mix_their_shards(ready):
    order = list(chain.from_iterable(ShardOrder(ready, config(), lambda at=step: at) for step in (0, 26, 52)))
    passes = [order[start : start + 203] for start in (0, 203, 406)]
    assert (len(order), [sorted(each) for each in passes]) == (3 * 208, [list(range(203))] * 3)
    assert passes[0] != passes[1]
    owners = ready.stored_shards.owners(np.array(passes[0]))
    assert (np.diff(owners) != 0).mean() > 0.8
    assert abs(np.corrcoef(owners, range(203))[0, 1]) < 0.4


def test_a_resumed_order_downloads_only_what_is_left_and_keeps_few_copies(ready, downloads, cache_dir, monkeypatch):
    monkeypatch.setenv("ARROWFEED_DOWNLOAD_LIMIT", "1")
    order = list(ShardOrder(ready, config(2, 2, 2), lambda: 13))
    assert len(ready.stored_shards.shards) / 3 < len(downloads) < len(ready.stored_shards.shards) * 0.75
    assert len(list(cache_dir.glob("v1/downloads/*/"))) <= blobs.KEPT_SHARDS + 4
    assert order == list(ShardOrder(ready, config(), lambda: 0))


def seen_by(trainer):
    steps, collate = [], trainer.data_collator
    trainer.data_collator = lambda rows: steps.extend(row["input_ids"][0] for row in rows) or collate(rows)
    return steps


@pytest.mark.parametrize("stop", [3, 7, 9])
@pytest.mark.parametrize("place", ["bucket", "disk"])
@pytest.mark.slow(every=5)
def test_a_run_resumes_with_another_division_of_its_batch(ready, bucket, small, tmp_path, stop, place, recwarn):
    MEMORY.get(f"{bucket}/ready", str(tmp_path / "ready"), recursive=True)
    data = f"{bucket}/ready" if place == "bucket" else str(tmp_path / "ready")
    settings = {
        "num_train_epochs": 2,
        "output_dir": tmp_path / "run",
        "fold_batches": False,
        "pad_to_multiple_of": None,
    }
    whole = build(
        arrowfeed, data, small, per_device_train_batch_size=32, save_strategy="steps", save_steps=stop, **settings
    )
    resumed = build(arrowfeed, data, small, per_device_train_batch_size=16, gradient_accumulation_steps=2, **settings)
    expected, rest = seen_by(whole), seen_by(resumed)
    whole.train()
    resumed.train(str(tmp_path / "run" / f"checkpoint-{stop}"))
    assert rest == expected[32 * stop - (21 if place == "disk" and stop >= 7 else 0) :]
    assert not [each for each in recwarn if "checkpoint" in str(each.message)]


def test_another_global_batch_is_a_warning(ready, small, tmp_path):
    build(arrowfeed, ready, small, max_steps=1, save_strategy="steps", output_dir=tmp_path).train()
    with pytest.warns(UserWarning, match="had 8 rows on all ranks, and now has 16"):
        build(arrowfeed, ready, small, max_steps=2, gradient_accumulation_steps=2).train(str(tmp_path / "checkpoint-1"))


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "Reward"])
@pytest.mark.slow(every=2)
def test_each_of_trls_trainers_starts_after_a_few_shards(bucket, small, downloads, tmp_path, kind, monkeypatch):
    rows = rows_of("chat", 150) if kind == "SFT" else PAIRS
    made = arrowfeed.prepare_dataset(
        Dataset.from_list(rows), small, kind.lower(), eval_dataset=Dataset.from_list(rows[:4])
    )
    for folder in (f"{bucket}/ready", tmp_path / "ready"):
        made.save(folder)
        model = (
            tiny_llama(small)
            if kind != "Reward"
            else LlamaForSequenceClassification(tiny_llama(small, num_labels=1, pad_token_id=2).config)
        )
        given = {"eval_dataset": f"{folder}/test"} | (
            {"ref_model": tiny_llama(small)} if kind in ("DPO", "KTO") else {}
        )
        trainer = build(arrowfeed, f"{folder}/train", small, kind=kind, model=model, given=given, max_steps=1)
        assert trainer.train().training_loss > 0
        assert trainer.evaluate()["eval_loss"] > 0
        assert len(downloads) < 30
        assert trainer.prepare_reports["train"].rows_out == len(made.dataset)
    assert list(trainer.train_dataset) == made.dataset.to_list()
    assert set(Counter(downloads).values()) == {1}


@pytest.mark.parametrize("kind", ["mlm", "draft"])
@pytest.mark.usefixtures("in_a_checkout")
def test_the_other_commands_train_on_their_prepared_rows(bucket, downloads, model_folder, tmp_path, kind):
    encoder = {
        "model_type": "bert",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    own = {
        "mlm": [
            "--model_config",
            json.dumps(encoder),
            "--tokenizer_name_or_path",
            "google-bert/bert-base-uncased",
            "--packing",
        ],
        "draft": ["--model_name_or_path", model_folder, "--draft_vocab_size", "50", "--ttt_length", "2"],
    }
    source = write_jsonl(tmp_path / "rows.jsonl", rows_of("text" if kind == "mlm" else "chat", 300))
    flags = [
        *own[kind],
        "--max_length",
        "128",
        "--max_steps",
        "2",
        "--per_device_train_batch_size",
        "2",
        "--report_to",
        "none",
    ]
    weights = {}
    for name, data in {"source": source, "disk": "ready", "bucket": f"{bucket}/ready"}.items():
        if name != "source":
            main(["prepare", "--format", kind, *flags, "--dataset_name", str(source), "--output_dir", data])
        main([kind, *flags, "--dataset_name", str(data), "--output_dir", name])
        weights[name] = load_file(f"{name}/model.safetensors")
    assert all(value.equal(weights["disk"][name]) for name, value in weights["source"].items())
    assert kind == "mlm" or weights["bucket"]["d2t"].equal(weights["source"]["d2t"])
    assert 0 < len(downloads) < len(MEMORY.glob(f"{bucket}/ready/train/*.arrow")) / 2


def test_a_config_that_the_rows_do_not_follow_is_a_warning(ready, small):
    with pytest.warns(UserWarning, match="prepared with max_length=1024 and packing=False, and is used as it is"):
        build(arrowfeed, ready, small, max_length=4, packing=True)


def test_any_method_of_a_dataset_works(ready, downloads):
    some = ready.shuffle(seed=1).select(range(5, 9)).remove_columns("labels")
    assert (type(some), len(some), some.column_names, downloads) == (StoredDataset, 4, ["input_ids", TRACE], [])
    expected = ready.downloaded.shuffle(seed=1).select(range(5, 9)).remove_columns("labels")
    assert (list(some), some[-1], some[:2]) == (expected.to_list(), expected[-1], expected[:2])
    assert some.map(lambda row: {"n": len(row["input_ids"])})["n"] == list(map(len, expected["input_ids"]))
    assert some.with_format("numpy")[0]["input_ids"].tolist() == expected[0]["input_ids"]


def test_only_the_manifest_is_trusted(ready, bucket, tmp_path):
    rows, [first, second, *_] = list(ready), MEMORY.glob(f"{bucket}/ready/train/*.arrow")
    MEMORY.get(f"{bucket}/ready", str(folder := tmp_path / "ready"), recursive=True)
    assert load_dataset(str(folder), cache_dir=tmp_path / "hf")["train"].to_list() == rows
    (folder / "train" / f"{'0' * 32}.arrow").write_bytes(MEMORY.cat(first))
    (folder / "train" / "state.json").unlink()
    assert arrowfeed.load_data(folder).to_list() == rows
    (folder / "train" / first.rpartition("/")[2]).write_bytes(MEMORY.cat(second) + bytes(9000))
    with pytest.raises(DataError, match="has been changed"):
        arrowfeed.load_data(folder)


@pytest.mark.parametrize(
    "url",
    [
        "memory://key:hunter2@bucket/a",
        "memory://key:a/hunter2@bucket/a",
        "memory://a?X-Amz-Signature=hunter2",
        "memory://a?token=hunter2",
        "https://hunter2@127.0.0.1:1/a",
    ],
)
def test_a_url_with_a_secret_is_refused_without_repeating_it(url):
    with pytest.raises(ValueError, match="holds a password or a signature") as raised:
        arrowfeed.load_data(url)
    assert "hunter2" not in str(raised.value)


def test_a_split_opens_only_if_the_manifest_lists_it(bucket, small):
    rows = Dataset.from_list([{"input_ids": [3 + number] * 3} for number in range(9)])
    arrowfeed.prepare_dataset(rows, small, eval_dataset=rows).save(f"{bucket}/ready")
    arrowfeed.prepare_dataset(rows.select([0, 1]), small).save(f"{bucket}/ready")
    assert len(arrowfeed.load_data([f"{bucket}/ready/train", f"{bucket}/ready"])) == 4
    with pytest.raises(DataError, match="has no split 'test'"):
        arrowfeed.load_data(f"{bucket}/ready/test")
    MEMORY.mv(f"{bucket}/ready/arrowfeed.json", f"{bucket}/ready/arrowfeed.unfinished")
    with pytest.raises(DataError, match="has not finished"):
        arrowfeed.load_data(f"{bucket}/ready/train")


def test_an_altered_download_is_fetched_again(ready, bucket, cache_dir):
    rows = list(ready)
    for copy in cache_dir.glob("v1/downloads/*/rows.arrow"):
        copy.write_bytes(bytes(copy.stat().st_size))
    assert list(arrowfeed.load_data(f"{bucket}/ready")) == rows


def test_large_data_is_shuffled_in_blocks_wherever_it_lies(ready, monkeypatch):
    monkeypatch.setattr(trl_host, "_RUN_BYTES", 150)
    monkeypatch.setattr(trl_host, "_FEW_RUNS", 8)
    there, here = (trl_host.shuffled_as_trl(rows, 1) for rows in (ready, ready.downloaded))
    assert list(there) == here.to_list()
    assert sorted(there.positions) == list(range(203)) != list(there.positions)
    assert len(set(ready.stored_shards.owners(there.positions[:60]))) < 36


def test_mlm_takes_a_selection_of_prepared_rows(tmp_path):
    tokenizer = fresh_tokenizer("google-bert/bert-base-uncased")
    arrowfeed.prepare_dataset(Dataset.from_list(rows_of("text", 50)), tokenizer, "mlm").save(tmp_path / "ready")
    some = arrowfeed.load_data(tmp_path / "ready").select([9, 3, 20])
    masked = arrowfeed.prepare_dataset(some, tokenizer, "mlm").dataset
    assert [int(sum(masked[at]["attention_mask"])) for at in range(len(masked))] == list(map(len, some["input_ids"]))
