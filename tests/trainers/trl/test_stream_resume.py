"""Streams resume from a checkpoint with the batches that an unbroken run gets."""

import pytest
from datasets import Dataset

import arrowfeed
from tests.trainers.trl.both import ours, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:max_length=")


def stream(shards):
    return Dataset.from_list(rows_of("text_pairs", 24)).to_iterable_dataset(shards)


def batches_seen(data, tokenizer, output, *, steps, resume_at=None, steps_before=None, save_steps=1, **settings):
    seen = []

    class Recording(arrowfeed.SFTTrainer):
        def training_step(self, model, inputs, *args):
            seen.append(inputs["input_ids"].tolist())
            if steps_before is not None:
                steps_before.append(self.state.global_step)
            return super().training_step(model, inputs, *args)

    saving = {"save_strategy": "no" if resume_at else "steps", "save_steps": save_steps, "output_dir": str(output)}
    settings = {"packing": True, "max_length": 96, "per_device_train_batch_size": 1, "max_steps": steps} | settings
    trainer = ours(data, tokenizer, trainer=Recording, **saving, **settings)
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
