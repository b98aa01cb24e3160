"""Run by test_rank_warnings.py on two processes. Each writes the warnings that it showed to FOLDER/RANK.json."""

import gc
import json
import os
import sys
import warnings
from pathlib import Path

import torch.distributed as distributed
from datasets import Dataset

import arrowfeed
from arrowfeed.core.errors import warn_on_this_rank
from arrowfeed.engine.load import stream_data
from tests.support import small_tokenizer
from tests.trainers.trl.both import build, rows_of

folder, rank, tokenizer = Path(sys.argv[1]), int(os.environ["RANK"]), small_tokenizer()
gc.freeze()  # Each `train()` collects garbage, and need not look at all that is imported.


def quick_start():
    """It comes first, when there is no process group yet."""
    arrowfeed.SFTTrainer(sys.argv[2], train_dataset=Dataset.from_list([{"text": "word " * 2000}] * 4))


def settings():
    build(arrowfeed, rows_of("text"), tokenizer, dataset_kwargs={"executer": "threads"})


def file_that_both_read():
    build(arrowfeed, str(folder / "repeated.csv"), tokenizer)


def stream_that_both_read():
    stream = Dataset.from_list([{"text": "word " * 50}] * 8).to_iterable_dataset()
    build(arrowfeed, stream, tokenizer, max_length=8, max_steps=1).train()


def own_stream():
    stream = Dataset.from_list([{"text": "word " * (1 + 60 * rank)}] * 32).to_iterable_dataset()
    build(arrowfeed, stream, tokenizer, max_length=8, max_steps=1).train()


def own_file_of_a_stream():
    list(stream_data(folder / f"lines{rank}.jsonl", on_bad_row="skip"))


def own_csv_file():
    if rank == 1:
        arrowfeed.load_data(folder / "titled.csv")


def forked_worker():
    """It cannot ask the other ranks, and must leave its parent's connection usable."""
    if (worker := os.fork()) == 0:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            warn_on_this_rank("From a worker.")
        os._exit(0 if seen else 1)
    assert os.waitpid(worker, 0)[1] == 0
    warn_on_this_rank("From a worker.")


CASES = (
    quick_start,
    settings,
    file_that_both_read,
    stream_that_both_read,
    own_stream,
    own_file_of_a_stream,
    own_csv_file,
    forked_worker,
)
os.chdir(folder)
shown = {}
for case in CASES:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        case()
    shown[case.__name__] = [str(each.message) for each in caught if "arrowfeed" in Path(each.filename).parts]
    distributed.barrier()
(folder / f"{rank}.json").write_text(json.dumps(shown))
