"""The log says which share of the time went to waiting for batches. The clock here moves only when it is told to."""

import accelerate.data_loader
import pytest
import transformers
from datasets import Dataset

import arrowfeed
from arrowfeed.trainers.trl import data_wait
from tests.training.folding.test_same_training import rows_for, trainer_of


class Clock(transformers.TrainerCallback):
    now = 1.0

    def passing(self, seconds, function):
        def slow(*args, **kwargs):
            self.now += seconds
            return function(*args, **kwargs)

        return slow

    def on_step_end(self, *_, **__):
        self.now += 3


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(data_wait, "perf_counter", lambda: clock.now)
    return clock


def waits(trainer):
    trainer.train()
    return [entry["data_wait"] for entry in trainer.state.log_history if "data_wait" in entry]


@pytest.mark.parametrize("form", ["stored", "streamed"])
def test_the_share_is_that_of_the_time_since_the_last_log(small, tmp_path, clock, form):
    data = Dataset.from_list(rows_for("SFT", 40))
    given = {"train_dataset": data if form == "stored" else data.to_iterable_dataset()}
    settings = {"max_steps": 4, "logging_steps": 2, "per_device_train_batch_size": 1, "packing": True, "max_length": 64}
    trainer = trainer_of(arrowfeed, "SFT", small, tmp_path, given=given, **settings)
    trainer.data_collator.torch_call = clock.passing(1, trainer.data_collator.torch_call)
    trainer.add_callback(clock)
    # accelerate's loader collates one batch more at its start.
    assert waits(trainer) == pytest.approx([3 / 9 if form == "stored" else 2 / 8, 2 / 8])


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_the_copy_to_the_device_is_no_wait_for_data(small, tmp_path, monkeypatch, clock, kind):
    send = clock.passing(5, accelerate.data_loader.send_to_device)
    monkeypatch.setattr(accelerate.data_loader, "send_to_device", send)
    trainer = trainer_of(arrowfeed, kind, small, tmp_path, eval_strategy="steps", per_device_eval_batch_size=4)
    assert waits(trainer) == [0] and clock.now > 1
    assert accelerate.data_loader.send_to_device is send
