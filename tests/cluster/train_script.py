"""`arrowfeed`, but each rank lists what it trains on in each step, and stands still at the step in STALL."""

import json
import os
import sys
import time
from pathlib import Path

import transformers

from arrowfeed.cli.main import main

stock = transformers.Trainer.training_step


def training_step(self, model, inputs, *args, **kwargs):
    if str(self.state.global_step) == os.environ.get("STALL"):
        Path(self.args.output_dir, "stalled").touch()
        time.sleep(600)
    labels = [[label for label in row if label >= 0] for row in inputs["labels"].tolist()]
    with Path(self.args.output_dir, f"rows-{os.getpid()}.jsonl").open("a") as file:
        print(json.dumps([self.state.global_step, labels]), file=file)
    return stock(self, model, inputs, *args, **kwargs)


transformers.Trainer.training_step = training_step
main(sys.argv[1:])
