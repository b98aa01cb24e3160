"""Run on two processes with a folder. Each saves our outcomes and TRL's in FOLDER/RANK.pt."""

import gc
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import arrowfeed
from tests.support import small_tokenizer
from tests.trainers.trl.test_planned_completions import build, lora, outcome, rows_trained, watch
from tests.training.folding.test_same_training import Gradients

folder, tokenizer = Path(sys.argv[1]), small_tokenizer()
warnings.filterwarnings("error", "Batches are not folded")
gc.freeze()  # Each `train()` collects garbage, and need not look at all that is imported.
torch.distributed.init_process_group("gloo")
CHECKPOINTED_LORA = {"given": lora, "gradient_checkpointing": True}
CASES = {
    "DDP": ("GRPO", {"loss_type": "grpo", "mask_truncated_completions": True}),
    "DDP with a budget": ("RLOO", {"max_batch_tokens": 170, "steps_per_generation": 2}),
    "distillation with a budget": ("Distillation", {"max_batch_tokens": 170, "gradient_accumulation_steps": 2}),
    "FSDP2": ("GRPO", CHECKPOINTED_LORA),
    "FSDP2 with a budget": ("GRPO", CHECKPOINTED_LORA | {"max_batch_tokens": 170, "num_iterations": 2}),
}


def shard(trainer):
    """accelerate offers FSDP2 only on accelerators, so the model is sharded here, and kept from DDP."""

    def whole_gradients(*_, model, **__):
        weights = [weight for weight in model.parameters() if weight.grad is not None]
        gradients.steps.append(torch.cat([weight.grad.full_tensor().flatten() for weight in weights]))

    mesh = init_device_mesh("cpu", (2,))
    for module in (*trainer.model.get_base_model().model.layers, trainer.model):
        fully_shard(module, mesh=mesh)
    trainer.accelerator.prepare_model = lambda model, *_, **__: model
    trainer.accelerator.no_sync = deferring
    [gradients] = (each for each in trainer.callback_handler.callbacks if isinstance(each, Gradients))
    gradients.on_pre_optimizer_step = whole_gradients


@contextmanager
def deferring(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def run(package, name):
    """Only the first three prompts have a gradient. They all go to the first rank, in the first step."""
    kind, settings = CASES[name]
    trainer = build(package, kind, tokenizer, folder, is_flat=lambda number: number >= 3, **settings)
    if "FSDP2" in name:
        shard(trainer)
    passes = watch(trainer.model)
    return {"outcome": outcome(trainer), "passes": len(passes), "rows": rows_trained(passes)}


results = {name: (run(arrowfeed, name), run(trl, name)) for name in CASES}
torch.save(results, folder / f"{torch.distributed.get_rank()}.pt")
gc.collect()  # A DDP model that outlives the group can hang as it frees it.
torch.distributed.destroy_process_group()
