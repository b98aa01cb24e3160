"""Run twice by test_run_record.py on two processes. The first run ends by a kill, and the second one resumes."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import torch.distributed as distributed
from transformers import TrainerCallback

import arrowfeed
from arrowfeed.trainers.trl import run_record
from tests.support import is_at_least, small_tokenizer
from tests.trainers.trl.both import build

if not is_at_least("transformers", 5, 27):
    # Earlier releases can ask torch to load a checkpoint onto "cpu:0", which it refuses.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
run_record._SECONDS_BETWEEN_WRITES = 0  # The record is then ahead of the last checkpoint.
distributed.init_process_group("gloo")


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 6:
            distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder, checkpoint=None, callbacks=(), files=".", **others):
    data = tuple({"path": f"{files}/{alias}.jsonl", "alias": alias} for alias in ("one", "two"))
    settings = {"save_strategy": "steps", "save_steps": 3, "logging_steps": 1, "num_train_epochs": 1}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    given = {"callbacks": list(callbacks)}
    trainer = build(arrowfeed, data, small_tokenizer(), output_dir=folder, given=given, **settings | others)
    trainer.train(checkpoint)
    Path(folder, f"log-{distributed.get_rank()}.json").write_text(json.dumps(trainer.state.log_history))


if sys.argv[1] == "killed":
    train("unbroken")
    train("run", callbacks=[Kill()])
else:
    train("run", checkpoint=True)
    (copy := Path(f"copy-{distributed.get_rank()}")).mkdir()
    for file in Path().glob("*.jsonl"):
        shutil.copy(file, copy)
    train("apart", files=copy, logging_steps=8)
