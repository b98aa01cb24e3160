"""Run by test_hybrid.py on two processes. Each writes its gradient errors and shares of tokens to FOLDER/RANK.json."""

import json
import sys
from pathlib import Path

import peft
import torch
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import arrowfeed
from tests.support import small_tokenizer
from tests.training.folding import test_same_training
from tests.training.folding.hybrids import tiny_hybrid

folder, tokenizer = Path(sys.argv[1]), small_tokenizer()
torch.distributed.init_process_group("gloo")
rank, mesh = torch.distributed.get_rank(), init_device_mesh("cpu", (2,))
test_same_training.tiny = tiny_hybrid


def sharded(package, family, given):
    """accelerate offers FSDP2 only on accelerators, so the model is sharded here."""
    settings = {"fold_batches": True} if package is arrowfeed else {}
    trainer = test_same_training.trainer_of(package, "DPO", tokenizer, folder, family, given=given, **settings)
    model = trainer.model.train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh)
    for trainer.state.global_step in range(2):
        rows = trainer.train_dataset.select(range(rank + trainer.state.global_step, 8, 3)[:2]).to_list()
        trainer.compute_loss(model, trainer.data_collator(rows)).backward()
    weights = [weight for weight in model.get_decoder().layers.parameters() if weight.requires_grad]
    gradients = torch.cat([weight.grad.full_tensor().flatten() for weight in weights])
    return gradients, trainer._metrics["train"]["computed_token_share"]


def compared(family, **given):
    (found, shares), (expected, _) = (sharded(package, family, given) for package in (arrowfeed, trl))
    return float((found - expected).norm() / expected.norm()), max(shares)


lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
seen = {"Qwen3.5 with LoRA": compared("qwen3_5_text", peft_config=lora), "LFM2": compared("lfm2")}
(folder / f"{rank}.json").write_text(json.dumps(seen))
