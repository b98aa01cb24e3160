"""Each way in which a forked child is known to hang, in a process of its own with a timeout."""

import os
import subprocess

import pytest
import torch

from arrowfeed import fork_safe
from tests.support import run_python

THREADED = {"TOKENIZERS_PARALLELISM": "true", "OMP_NUM_THREADS": "2"}

POOLS_IN_USE = """
import contextlib, multiprocessing, sys
import torch
from tokenizers import Tokenizer, models
from arrowfeed import fork_safe

torch.set_num_threads(2)
tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
CASES = {"tokenizer": lambda: tokenizer.encode_batch(["a"] * 64), "torch": lambda: torch.ones(2**20).add(1).sum()}

def finishes(work, guard, patience):
    work()
    with guard:
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join(patience)
    finished = child.exitcode == 0
    child.kill()
    return finished

for name, work in CASES.items():
    print(name, finishes(work, contextlib.nullcontext(), 1), finishes(work, fork_safe(1), 60))
"""

TRAINING = """
import torch
from datasets import Dataset
from tokenizers import normalizers
import arrowfeed
from tests.support import small_tokenizer
from tests.trainers.trl.both import build, ours, rows_of

torch.set_num_threads(2)
tokenizer = small_tokenizer()
tokenizer(["warm"] * 64), torch.ones(2**20).add(1).sum(), arrowfeed.encode(tokenizer, ["warm"] * 64)
data = Dataset.from_list(rows_of("chat", 8))

def touching_torch(row):
    return f"{torch.ones(2**20).add(1).sum()}"

for num_proc in (None, 1, 8):
    print("fast", len(ours(data, tokenizer, dataset_num_proc=num_proc).train_dataset))
given = {"formatting_func": touching_torch}
on_the_host = build(arrowfeed, [{"a": 1}] * 2, tokenizer, fast_prepare=False, dataset_num_proc=2, given=given)
print("host", len(on_the_host.train_dataset))

refused = small_tokenizer()
refused.backend_tokenizer.normalizer = normalizers.Lowercase()
for engine in (tokenizer, refused):
    trainer = ours(data.to_iterable_dataset(2), engine, max_steps=1, dataloader_num_workers=2)
    print("workers", sum(len(batch["input_ids"]) for batch in trainer.get_train_dataloader()))
"""


def test_fork_safe_cures_the_hang_in_the_tokenizer_and_the_hang_in_torch():
    lines = run_python("-c", POOLS_IN_USE, env=THREADED).stdout.splitlines()
    assert lines == ["tokenizer False True", "torch False True"]


def test_no_preparation_hangs_after_the_pools_were_used():
    lines = run_python("-c", TRAINING, env=THREADED).stdout.splitlines()
    assert lines == ["fast 8"] * 3 + ["host 2"] + ["workers 8"] * 2


def settings():
    return os.environ.get("TOKENIZERS_PARALLELISM"), torch.get_num_threads()


@pytest.fixture(params=["true", None])
def threaded(request, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    if request.param is None:
        monkeypatch.delenv("TOKENIZERS_PARALLELISM")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield request.param, 2
    torch.set_num_threads(threads)


def test_settings_come_back_even_after_an_error(threaded):
    with pytest.raises(subprocess.SubprocessError), fork_safe(1):
        assert settings() == ("false", 1)
        raise subprocess.SubprocessError
    assert settings() == threaded


@pytest.mark.parametrize("num_proc", [None, 0])
def test_nothing_changes_when_nothing_will_fork(threaded, num_proc):
    with fork_safe(num_proc):
        assert settings() == threaded
