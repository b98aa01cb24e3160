"""Run by test_preference_losses.py on two processes, which compare weighted training with the loop's."""

import gc
import sys
from collections import defaultdict
from pathlib import Path

import torch
from accelerate.utils import gather_object

from tests.schema.forms import write_jsonl
from tests.support import small_tokenizer
from tests.trainers.trl.preference_runs import (
    assert_same_examples,
    assert_same_steps,
    looped,
    recorded,
    weighted,
    weighted_rows,
)

CASES = [
    ("DPO", {"loss_type": ["sigmoid", "sft"]}),
    ("DPO", {"max_batch_tokens": 200, "balance_ranks": True}),
    ("KTO", {}),
    ("KTO", {"precompute_ref_log_probs": True}),
    ("Reward", {"balance_ranks": True, "center_rewards_coefficient": 0.1}),
]

root, tokenizer = Path(sys.argv[1]), small_tokenizer()
gc.freeze()
torch.distributed.init_process_group("gloo")
for number, (kind, settings) in enumerate(CASES):
    folder, rows = root / str(number), weighted_rows(kind, 17)  # accelerate repeats a row to fill the last batches.
    if torch.distributed.get_rank() == 0:
        write_jsonl(root / f"{number}.jsonl", rows)
    torch.distributed.barrier()
    ours = weighted(kind, tokenizer, folder, None, given={"train_dataset": str(root / f"{number}.jsonl")}, **settings)
    # Stock TRL's ranks share no folder for the reference's values of a dataset in memory.
    loop = looped(
        kind, tokenizer, folder, rows, **settings | ({"precompute_ref_log_probs": False} if kind == "KTO" else {})
    )
    assert_same_steps(ours, loop)
    losses = defaultdict(list)
    for place, own in gather_object(list(loop.losses.items())):
        losses[place] += own
    assert_same_examples(recorded(folder), losses)
print(f"{len(CASES)} cases agree", flush=True)
