"""Run by test_ranks.py on two processes. Each writes what it saw to FOLDER/RANK.json."""

import gc
import json
import sys
import warnings
from pathlib import Path

import torch
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import arrowfeed
from arrowfeed.training.folding.attention import FoldedMask
from tests.support import small_tokenizer
from tests.training.folding import test_same_training
from tests.training.folding.test_same_training import rows_for, trainer_of

folder, tokenizer = Path(sys.argv[1]), small_tokenizer()
gc.freeze()  # Each `train()` collects garbage, and need not look at all that is imported.
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
test_same_training.rows_for = lambda kind: rows_for(kind, 21)
SETTINGS = {"max_steps": 5, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}


def leaking_on_one_rank():
    attend = FoldedMask.attend
    FoldedMask.attend = lambda *args, **kwargs: (
        (out := attend(*args, **kwargs)) + 1e-6 * out.roll(1, 1) if rank else attend(*args, **kwargs)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = trainer_of(arrowfeed, "Reward", tokenizer, folder, **SETTINGS)
        trainer.train()
    FoldedMask.attend = attend
    return {"folding": trainer.prepare_reports["train"].folding}


def sharded(package):
    """accelerate offers FSDP2 only on accelerators, so the model is sharded here."""
    trainer = trainer_of(package, "DPO", tokenizer, folder, "gemma3_text")
    model, mesh = trainer.model.train(), init_device_mesh("cpu", (2,))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    for trainer.state.global_step in range(3):
        rows = trainer.train_dataset.select(range(rank + trainer.state.global_step, 12, 4)).to_list()
        trainer.compute_loss(model, trainer.data_collator(rows)).backward()
    gradients = torch.cat([weight.grad.full_tensor().flatten() for weight in model.model.layers.parameters()])
    return {"gradients": gradients.tolist(), "shares": trainer._metrics["train"]["computed_token_share"]}


seen = {
    "leak": leaking_on_one_rank(),
    "sharded": [sharded(package) for package in (arrowfeed, trl)],
}
(folder / f"{rank}.json").write_text(json.dumps(seen))
