"""SpecForge's hang at 32,769 tokens, in a process whose torch has used its threads. Prints one line per finding."""

import os
import signal
import tempfile

import multiprocess
import numpy as np
import torch
from datasets import Dataset
from PIL import Image

from arrowfeed import build_eagle3_dataset, fork_safe
from tests.support import small_tokenizer
from tests.training.eagle3.chats import dataset_of, rows_of, specforges, turns

TOKENS = 32_769
PATIENCE_SECONDS = 4


def normalized(row):
    pixels = torch.from_numpy(np.array(Image.new("RGB", (224, 224), (row["shade"],) * 3)))
    return {"shade": round(255 * pixels.float().div(255).mean().item())}


def give_up(*_):
    print("found: stock SpecForge is still waiting", flush=True)
    for worker in multiprocess.active_children():
        worker.kill()
    os._exit(0)


torch.set_num_threads(2)
torch.ones(2**20).add(1)
tokenizer, forks = small_tokenizer(), []
os.register_at_fork(before=lambda: forks.append(True))
chats = dataset_of([turns("Count", start + " 1" * 17_000) for start in "AB"])

results = []
for num_proc in (None, 1, 8):
    with tempfile.TemporaryDirectory() as empty_cache:
        prepared = build_eagle3_dataset(chats, tokenizer, "qwen", TOKENS, num_proc=num_proc, cache_dir=empty_cache)
        results.append(rows_of(prepared))
print("found: lengths", [len(row["input_ids"][0]) for rows in results for row in rows], "forks", len(forks))

with fork_safe(2):
    theirs = rows_of(specforges(chats, tokenizer, "qwen", max_length=TOKENS, num_proc=2))
    images = Dataset.from_dict({"shade": [10, 200]}).map(normalized, num_proc=2)
print("found: equal", [rows == theirs for rows in results], "shades", list(images["shade"]), "forked", bool(forks))

torch.ones(2**20).add(1)
signal.signal(signal.SIGALRM, give_up)
signal.alarm(PATIENCE_SECONDS)
specforges(chats, tokenizer, "qwen", max_length=TOKENS, num_proc=2)
