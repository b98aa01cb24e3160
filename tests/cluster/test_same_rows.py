"""Every kind of data gets the rows on Ray that it gets on threads."""

import random
import tempfile

import pytest
from datasets import Dataset, load_from_disk

import arrowfeed
from arrowfeed.engine.stored import StoredDataset
from arrowfeed.io.provenance import origins_in
from tests.chat.reference import shipped
from tests.cluster.servers import offline_ray
from tests.cluster.test_end_to_end import lines
from tests.images import image_chats, processor_of
from tests.planning.test_trees import chats
from tests.support import ROOT, fresh_tokenizer, run_python, sentence
from tests.trainers.trl.both import assistant, build, rows_of, with_template

pytestmark = [pytest.mark.cluster, pytest.mark.filterwarnings("ignore")]
CHATS, TEXTS = rows_of("chat", 2500), rows_of("text", 2500)
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": [assistant("No.")]}
    for row in rows_of("chat_pairs", 2500)
]
CASES = {
    "chats": ("sft", CHATS, {"assistant_only_loss": True}),
    "a message in each row": (
        "sft",
        [{"chat_id": at, **each} for at, row in enumerate(CHATS) for each in row["messages"]],
        {},
    ),
    "packed text": ("sft", TEXTS, {"packing": True, "max_length": 128}),
    "shuffled and packed": ("sft", CHATS, {"packing": True, "max_length": 256, "shuffle_dataset": True}),
    "formatted": ("sft", [{"q": row["text"]} for row in TEXTS], {"formatting_func": lambda row: row["q"].upper()}),
    "near duplicates": ("sft", CHATS + CHATS[:300], {"dedup": "near", "test_split_size": 0.1}),
    "dpo": ("dpo", PAIRS, {}),
    "kto": ("kto", PAIRS, {}),
    "reward": ("reward", PAIRS, {}),
    "grpo": ("grpo", CHATS, {}),
    "draft": ("draft", CHATS, {"max_length": 256}),
    "mlm": ("mlm", TEXTS, {"max_length": 64, "packing": True, "dataset_kwargs": {"batch_size": 400}}),
    "joined mlm": ("mlm", TEXTS, {"join_temp_data_context_window": 64, "dataset_kwargs": {"batch_size": 500}}),
    "some mlm": ("mlm", TEXTS, {"max_length": 64, "max_samples": 777, "dataset_kwargs": {"batch_size": 100}}),
}


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr("arrowfeed.engine.load.FILE_BYTES_PER_SHARD", 100_000)
    monkeypatch.setattr("arrowfeed.engine.chain.SHARD_BYTES", 100_000)
    monkeypatch.setattr("arrowfeed.engine.window._FEW_SHARDS", 2)
    monkeypatch.setattr(StoredDataset, "downloaded", property(lambda self: pytest.fail("the driver read every row")))


def assert_same_on_both(source, tokenizer, kind, bucket, tmp_path, cache=None, **settings):
    on_ray = {"executor": "ray", "prepare_cache_dir": cache or f"{bucket}/cache"}
    theirs, ours = (arrowfeed.prepare_dataset(source, tokenizer, kind, **settings, **own) for own in ({}, on_ray))
    theirs.save(tmp_path / "threads")
    ours.save(f"{bucket}/ready")
    expected, saved = load_from_disk(tmp_path / "threads"), load_from_disk(f"{bucket}/ready")
    assert {name: rows.to_list() for name, rows in saved.items()} == {
        name: rows.to_list() for name, rows in expected.items()
    }
    assert origins_in(ours.dataset) == origins_in(theirs.dataset)
    counts = (
        "rows_in",
        "rows_out",
        "tokens_out",
        "tokens_trained",
        "dropped",
        "repaired",
        "skipped",
        "sources",
        "path",
    )
    assert [getattr(ours.report, name) for name in counts] == [getattr(theirs.report, name) for name in counts]
    return ours


def in_files(s3, bucket, rows):
    s3.pipe({f"{bucket}/data/{start:05}.jsonl": lines(rows[start : start + 600]) for start in range(0, len(rows), 600)})
    return f"{bucket}/data"


@pytest.mark.parametrize(("kind", "rows", "settings"), CASES.values(), ids=CASES)
def test_each_kind(kind, rows, settings, bucket, s3, small, tmp_path):
    tokenizer = fresh_tokenizer("google-bert/bert-base-uncased") if kind == "mlm" else small
    assert_same_on_both(in_files(s3, bucket, rows), tokenizer, kind, bucket, tmp_path, **settings)


def test_a_mixture_with_a_dataset_of_the_drivers_and_a_benchmark(bucket, s3, small, tmp_path):
    rng = random.Random(0)
    agents = Dataset.from_list(
        [
            {"conversations": [{"from": "human", "value": sentence(rng)}, {"from": "gpt", "value": sentence(rng)}]}
            for _ in range(300)
        ]
    )
    sources = [{"path": in_files(s3, bucket, CHATS), "share": 0.8}, {"path": agents, "share": 0.2, "max_repeats": 3}]
    benchmark = Dataset.from_list([{"question": max((row["messages"][0]["content"] for row in CHATS), key=len)}])
    settings = {
        "packing": True,
        "max_length": 256,
        "dedup": "exact",
        "decontaminate": [benchmark],
        "test_split_size": 20,
    }
    assert_same_on_both(sources, small, "sft", bucket, tmp_path, **settings)


@pytest.mark.parametrize("packing", [False, True])
def test_trees(bucket, s3, tmp_path, packing):
    source, tokenizer = in_files(s3, bucket, chats(1500).to_list()), with_template(shipped("qwen3"))
    settings = {"split_turns": True, "tree_rows": True, "packing": packing, "max_length": 512}
    report = assert_same_on_both(source, tokenizer, "sft", bucket, tmp_path, **settings).report
    assert report.tokens_in_rows < report.tokens_out / 2


def test_images_and_a_cache_that_all_nodes_share(bucket, s3, tmp_path):
    rows = image_chats(tmp_path, 40)
    ours = assert_same_on_both(
        in_files(s3, bucket, rows), processor_of("llava"), "sft", bucket, tmp_path, tmp_path / "shared", packing=True
    )
    assert ours.report.images == 40


def test_a_second_run_builds_nothing_and_a_trainer_takes_the_rows_from_the_cache(bucket, s3, proxy, small):
    source, settings = in_files(s3, bucket, CHATS), {"executor": "ray", "prepare_cache_dir": f"{bucket}/cache"}
    arrowfeed.prepare_dataset(source, small, **settings)
    proxy.requests.clear()
    trainer = build(arrowfeed, source, small, max_steps=2, **settings)
    assert not proxy.shards("PUT")
    assert trainer.train().training_loss > 0


def test_without_an_address_a_local_cluster_starts(tmp_path, model_folder, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    flags = ["--model_name_or_path", model_folder, "--dataset_name", "examples/data/chat.jsonl", "--executor", "ray"]
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        said = run_python(
            "-m", "arrowfeed", "prepare", *flags, "--output_dir", tmp_path / "ready", env=offline_ray(home)
        )
    assert "Started a local Ray instance" in said.stderr
    assert len(load_from_disk(tmp_path / "ready")["train"]) == len(
        arrowfeed.load_data(ROOT / "examples/data/chat.jsonl")
    )
