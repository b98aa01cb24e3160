"""Streams resume from a checkpoint with the batches that an unbroken run gets."""

import json
import multiprocessing
import os
from itertools import islice

import pytest
import trl
from datasets import Dataset

import arrowfeed
from arrowfeed.tasks.sft import SFTJob
from arrowfeed.trainers.stream_loader import ResumableStream, StreamLoader
from tests.planning.sources import prepare
from tests.support import run_ranks, skip_before
from tests.trainers.trl.both import build, ours, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:max_length=")


def stream(shards):
    return Dataset.from_list(rows_of("text_pairs", 24)).to_iterable_dataset(shards)


def mixture(rows=30):
    sources = {"text_pairs": 0.6, "text": 0.4}
    return tuple(
        {"path": Dataset.from_list(rows_of(shape, rows)).to_iterable_dataset(2), "alias": shape, "share": share}
        for shape, share in sources.items()
    )


def batches_seen(
    data,
    tokenizer,
    output,
    *,
    steps,
    resume_at=None,
    steps_before=None,
    save_steps=1,
    base=None,
    path="fast",
    **settings,
):
    seen = []

    class Recording(base or arrowfeed.SFTTrainer):
        def training_step(self, model, inputs, *args):
            seen.append(inputs["input_ids"].tolist())
            if steps_before is not None:
                steps_before.append(self.state.global_step)
            return super().training_step(model, inputs, *args)

    saving = {"save_strategy": "no" if resume_at else "steps", "save_steps": save_steps, "output_dir": str(output)}
    settings = {"packing": True, "max_length": 96, "per_device_train_batch_size": 1, "max_steps": steps} | settings
    trainer = build(arrowfeed, data, tokenizer, trainer=Recording, **saving | settings)
    assert trainer.prepare_reports["train"].path == path
    trainer.train(resume_from_checkpoint=resume_at and f"{output}/checkpoint-{resume_at}")
    return seen


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("arrowfeed.engine.streams.PACKING_WINDOW_ROWS", 7)


CASES = {
    "best fit": ({}, range(1, 20)),
    "wrapped": ({"packing_strategy": "wrapped"}, (3, 17)),
    "shuffled": ({"shuffle_dataset": True}, (3, 17)),
    "workers": ({"dataloader_num_workers": 2}, (3, 17)),
    "accumulated": ({"gradient_accumulation_steps": 2}, (3, 17)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow(every=5)
def test_a_resumed_run_sees_the_same_batches_also_after_the_stream_has_looped(small, tmp_path, case):
    settings, steps = CASES[case]
    whole, per_step = batches_seen(stream(2), small, tmp_path, steps=20, **settings), 1 + (case == "accumulated")
    assert len(ours(stream(2), small, packing=True, max_length=96, max_steps=1).train_dataset.take(99).to_list()) < 17
    for step in steps:
        assert (
            batches_seen(stream(2), small, tmp_path, steps=20, resume_at=step, **settings) == whole[step * per_step :]
        )


@pytest.mark.parametrize(
    "settings",
    [{}, {"shuffle_dataset": True}, {"gradient_accumulation_steps": 2}],
    ids=["in order", "shuffled anew in each pass", "with a batch left over"],
)
@pytest.mark.slow(every=3)
def test_an_unpacked_stream_resumes_in_any_pass(small, tmp_path, settings):
    settings = settings | {"packing": False, "per_device_train_batch_size": 5}
    steps_before = []
    whole = batches_seen(stream(2), small, tmp_path, steps=12, steps_before=steps_before, **settings)
    for step in (3, 4, 5, 7, 11):
        rest = whole[steps_before.index(step) :]
        assert batches_seen(stream(2), small, tmp_path, steps=12, resume_at=step, **settings) == rest


def test_resuming_seeks_instead_of_preparing_the_earlier_rows_again(small, tmp_path):
    skip_before("datasets", 5, 2, because="a source's state is not exact")
    read = []
    data = Dataset.from_list(rows_of("text_pairs", 200)).add_column("number", range(200)).to_iterable_dataset()
    data = data.map(lambda row: read.append(row["number"]) or row)
    batches_seen(data, small, tmp_path, steps=31, save_steps=30)
    furthest = max(read)
    read.clear()
    batches_seen(data, small, tmp_path, steps=31, resume_at=30)
    assert furthest > 60
    assert not set(read) & set(range(20, furthest - 20))


def test_another_number_of_workers_is_refused(small, tmp_path):
    batches_seen(stream(2), small, tmp_path, steps=1)
    with pytest.raises(ValueError, match="same dataloader_num_workers"):
        batches_seen(stream(2), small, tmp_path, steps=2, resume_at=1, dataloader_num_workers=2)


@pytest.mark.parametrize("packing", [True, False])
def test_a_looped_stream_resumes_under_enable_as_in_our_trainer(small, tmp_path, packing):
    settings = {"steps": 12, "save_steps": 9, "packing": packing, "per_device_train_batch_size": 5}
    whole = batches_seen(stream(2), small, tmp_path / "ours", **settings)
    settings |= {"base": trl.SFTTrainer, "config": trl.SFTConfig, "dataset_kwargs": {"fast_prepare": True}}
    arrowfeed.enable()
    try:
        assert batches_seen(stream(2), small, tmp_path, **settings) == whole
        assert batches_seen(stream(2), small, tmp_path, resume_at=9, **settings) == whole[9:]
    finally:
        arrowfeed.disable()


def test_a_run_that_enable_left_to_trainers_loader_goes_on_with_that(small, tmp_path, monkeypatch):
    settings = {"steps": 12, "save_steps": 9, "per_device_train_batch_size": 5, "base": trl.SFTTrainer}
    settings |= {"config": trl.SFTConfig, "dataset_kwargs": {"fast_prepare": True}}
    arrowfeed.enable()
    try:
        with monkeypatch.context() as released:
            released.setattr("arrowfeed.trainers.stream_resume._stream_of_trl", lambda *_: None)
            whole = batches_seen(stream(2), small, tmp_path, **settings)
        assert batches_seen(stream(2), small, tmp_path, resume_at=9, **settings) == whole[9:]
    finally:
        arrowfeed.disable()


@pytest.mark.parametrize("packing", [True, False])
def test_a_mixture_seeks_instead_of_tokenizing_the_earlier_rows_again(small, tmp_path, monkeypatch, packing):
    monkeypatch.setattr("arrowfeed.engine.streams.TRL_BATCH_ROWS", 7)
    settings = {"steps": 12, "save_steps": 11, "packing": packing, "per_device_train_batch_size": 16}
    tokenize, windows = SFTJob.tokenize, []
    monkeypatch.setattr(SFTJob, "tokenize", lambda *call: windows.append(len(call[1])) or tokenize(*call))
    whole = batches_seen(mixture(400), small, tmp_path, **settings)
    before, windows[:] = windows.count(7), []
    assert batches_seen(mixture(400), small, tmp_path, resume_at=11, **settings) == whole[11:]
    assert windows.count(7) < before / 2


WAYS_OF_A_MIXTURE = {
    "entries": {},
    "prepared": {},
    "prepared, and taken as it is": {"dataset_kwargs": {"skip_prepare_dataset": True}, "path": "host"},
    "prepared, and left to TRL": {"fast_prepare": False, "path": "host"},
}


@pytest.mark.parametrize("is_released", [False, True], ids=["saved now", "saved by Trainer's loader, as in 0.2.0"])
@pytest.mark.parametrize("way", WAYS_OF_A_MIXTURE)
@pytest.mark.filterwarnings("ignore:.*worker")
@pytest.mark.slow(every=3)
def test_a_mixture_with_workers_goes_on_through_every_resume(small, tmp_path, monkeypatch, way, is_released):
    data = mixture() if way == "entries" else prepare(list(mixture()), small).dataset
    settings = {"steps": 12, "packing": False, "per_device_train_batch_size": 5, "dataloader_num_workers": 2}
    settings |= {"save_steps": 4, "save_strategy": "steps"} | WAYS_OF_A_MIXTURE[way]
    with monkeypatch.context() as released:
        if is_released:
            released.setattr("arrowfeed.trainers.stream_resume._stream_of_trl", lambda *_: None)
        whole = batches_seen(data, small, tmp_path, **settings)
    for step in (4, 8):
        assert batches_seen(data, small, tmp_path, resume_at=step, **settings) == whole[step:]
    assert (tmp_path / "checkpoint-12" / "stream_state_0.json").exists() != is_released


@pytest.mark.filterwarnings("ignore:.*worker")
def test_one_worker_reads_a_mixture_and_the_others_collate_the_same_batches(small):
    def collate(rows):
        return [row["input_ids"] for row in rows], os.getpid()

    stream = ResumableStream(prepare(list(mixture()), small).dataset)
    expected = [ids for ids, _ in islice(StreamLoader(stream, 4, collate), 40)]
    batches, processes = zip(*islice(StreamLoader(stream, 4, collate, num_workers=3), 40), strict=True)
    assert list(batches) == expected
    assert len(set(processes) - {os.getpid()}) == 2
    assert not set(processes) & {child.pid for child in multiprocessing.active_children()}


@pytest.mark.filterwarnings("ignore:.*worker")
def test_workers_go_on_after_an_epoch_in_which_their_shard_has_no_rows(small, tmp_path):
    data = Dataset.from_dict({"text": ["A row to train on.", "gone"]}).to_iterable_dataset(2)
    data = data.filter(lambda row: row["text"] != "gone")
    assert len(batches_seen(data, small, tmp_path, steps=12, save_strategy="no", dataloader_num_workers=2)) == 12


def test_two_ranks_with_workers_take_equal_steps_and_resume_after_a_kill(tmp_path):
    def run(phase, **options):
        run_ranks(2, "-m", "tests.trainers.trl.stream_ranks_script", tmp_path, phase, **options)
        return [json.loads((tmp_path / f"{phase}-{rank}.json").read_text()) for rank in range(2)]

    whole = run("killed", check=False)
    assert not (tmp_path / "mixture" / "checkpoint-12").exists()
    for own, resumed in zip(whole, run("resumed"), strict=True):
        assert resumed.keys() == own.keys() == {"one row", "an empty shard", "mixture"}
        assert {case: batches[5:] for case, batches in own.items()} == resumed
        assert {len(batches) for batches in own.values()} == {12}
    assert not any(batch in whole[1]["mixture"][:4] for batch in whole[0]["mixture"][:4])
