"""Run twice by test_stream_resume.py on two processes. The first run ends by a kill, and the second one resumes."""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as distributed
from datasets import Dataset
from transformers import TrainerCallback

from arrowfeed.engine import streams
from tests.support import is_at_least, small_tokenizer
from tests.trainers.trl.test_stream_resume import batches_seen, mixture

if not is_at_least("transformers", 5, 27):
    # Earlier releases can ask torch to load a checkpoint onto "cpu:0", which it refuses.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"

folder, phase, tokenizer = Path(sys.argv[1]), sys.argv[2], small_tokenizer()
streams.PACKING_WINDOW_ROWS = 7
gc.freeze()  # Each `train()` collects garbage, and need not look at all that is imported.
distributed.init_process_group("gloo")

short = Dataset.from_dict({"text": ["A row.", "Another row.", "gone", "gone"]})
CASES = {
    "one row": (short.to_iterable_dataset(), 0),
    "an empty shard": (short.to_iterable_dataset(2).filter(lambda row: row["text"] != "gone"), 0),
    "mixture": (mixture(), 2),
}


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            os.kill(os.getpid(), signal.SIGKILL)


def train(case, output, **settings):
    data, workers = CASES[case]
    return batches_seen(data, tokenizer, folder / output, steps=12, dataloader_num_workers=workers, **settings)


if phase == "killed":
    seen = {case: train(case, "unbroken" if case == "mixture" else case, save_steps=5) for case in CASES}
else:
    seen = {case: train(case, case, resume_at=5) for case in CASES}
(folder / f"{phase}-{distributed.get_rank()}.json").write_text(json.dumps(seen))
if phase == "killed":
    train("mixture", "mixture", save_steps=5, given={"callbacks": [Kill()]})
