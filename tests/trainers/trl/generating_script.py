"""Run on two processes with a kind of trainer and a folder. Each saves our outcomes and TRL's in FOLDER/RANK.pt."""

import gc
import sys
import warnings
from pathlib import Path

import torch
import trl
from datasets import Dataset

import arrowfeed
from tests.support import small_tokenizer
from tests.trainers.trl.generating import build, mixture
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import outcome, rows_for

kind, folder, tokenizer = sys.argv[1], Path(sys.argv[2]), small_tokenizer()
warnings.filterwarnings("error", "Batches are not folded")
gc.freeze()  # Each `train()` collects garbage, and need not look at all that is imported.
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
SETTINGS = {"gradient_accumulation_steps": 1, "pad_to_multiple_of": 16}  # Every batch then has padding to spare.


def from_a_mixture(package):
    (own := folder / f"files{rank}").mkdir(exist_ok=True)
    given = {"train_dataset": mixture(own, kind)} if package is arrowfeed else {}
    return outcome(build(package, kind, tokenizer, folder, given=given, **SETTINGS))


def with_a_teacher_that_one_rank_skips(package):
    rows = [row | {"teacher_id": "usual" if number else "rare"} for number, row in enumerate(rows_for(kind))]
    given = {"teacher_model": {"usual": tiny(seed=1), "rare": tiny(seed=2)}, "train_dataset": Dataset.from_list(rows)}
    return outcome(build(package, kind, tokenizer, folder, given=given, **SETTINGS))


cases = [from_a_mixture, with_a_teacher_that_one_rank_skips] if kind == "Distillation" else [from_a_mixture]
torch.save({case.__name__: (case(arrowfeed), case(trl)) for case in cases}, folder / f"{rank}.pt")
gc.collect()  # A DDP model that outlives the group can hang as it frees it.
torch.distributed.destroy_process_group()
