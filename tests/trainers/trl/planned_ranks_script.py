"""Run by test_planned_ranks.py on two processes. Each writes what it saw to FOLDER/RANK.json."""

import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
import trl
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset

import arrowfeed
from arrowfeed.core.errors import DataError
from tests.support import is_at_least, small_tokenizer
from tests.trainers.trl import weighted
from tests.trainers.trl.both import user
from tests.training.folding.test_same_training import Gradients, rows_for, trainer_of

RESUMED_FROM = "checkpoint-3"  # In the second epoch.
if not is_at_least("transformers", 5, 27):
    RESUMED_FROM = "checkpoint-1"  # Earlier releases resume any epoch in the order of the first.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Earlier releases can ask torch to load a checkpoint onto "cpu:0".

# The last step of an epoch is a short one.
SETTINGS = {"max_steps": 4, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
BUDGET, BALANCE = {"max_batch_tokens": 200}, {"balance_ranks": True}
SAVING = {"save_strategy": "steps", "save_steps": 1}

folder, tokenizer = Path(sys.argv[1]), small_tokenizer()
gc.freeze()  # Each `train()` collects garbage, and need not look at all that is imported.
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()


class WholeGradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        own = [weight.grad for name, weight in model.named_parameters() if weight.requires_grad and "layers" in name]
        whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in own]
        self.steps.append(torch.cat([each.flatten() for each in whole]).tolist())


def data_for(kind, streams=False):
    """Every fourth prompt is longer, so that the ranks need different numbers of passes."""
    rows = rows_for(kind, 17)
    for row in rows[::4]:
        row["prompt"] = [user("many words " * 25)]
    return Dataset.from_list(rows).to_iterable_dataset() if streams else Dataset.from_list(rows)


def run(package, kind, resume=None, streams=False, given=None, **settings):
    given = {"train_dataset": data_for(kind, streams), "eval_dataset": data_for(kind)} | (given or {})
    trainer = trainer_of(package, kind, tokenizer, folder / kind, given=given, **SETTINGS | settings)
    trainer.remove_callback(Gradients)
    trainer.add_callback(gradients := WholeGradients())
    passes, prepare = [], trainer._prepare_inputs

    def counting(inputs):
        if trainer.model.training:
            tokens = inputs["attention_mask"].sum() if "attention_mask" in inputs else inputs["input_ids"].sum()
            passes.append([len(inputs["input_ids"]), int(tokens)])
        return prepare(inputs)

    trainer._prepare_inputs = counting
    trainer.train(resume and str(folder / kind / resume))
    logs = trainer.state.log_history
    return {
        "gradients": gradients.steps,
        "passes": passes,
        "losses": [entry[name] for entry in logs for name in ("loss", "eval_loss") if name in entry],
        "first": logs[0],
        "is_sharded": any(hasattr(weight, "device_mesh") for weight in trainer.model.parameters()),
    }


def compared(kind, planning, *, resumes=False, **settings):
    """Stock TRL packs other rows."""
    runs = {"stock": run(arrowfeed if settings.get("packing") else trl, kind, **settings)}
    settings |= planning | (SAVING if resumes else {})
    runs["planned"] = run(arrowfeed, kind, **settings)
    return runs | ({"resumed": run(arrowfeed, kind, RESUMED_FROM, **settings)} if resumes else {})


def too_long_on_one_rank():
    try:
        run(arrowfeed, "SFT", streams=True, max_batch_tokens=80, per_device_train_batch_size=2)
    except DataError as error:
        return str(error)


def with_weights(name, **settings):
    """Make one step on all eight rows of a weighted mixture."""
    own = folder / f"weights-{name}"
    if rank == 0:
        own.mkdir()
        weighted.mixture(own)
    torch.distributed.barrier()
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    given = {"callbacks": [gradients := WholeGradients()]}
    trainer = weighted.trainer_on(weighted.entries_in(own), tokenizer, own, given=given, **settings)
    trainer.train()
    return {"gradient": gradients.steps[0], "log": trainer.state.log_history[0], "folder": str(own)}


def use_fsdp():
    """accelerate chooses FSDP only on accelerators, though FSDP2 runs on CPUs too."""
    create = transformers.Trainer.create_accelerator_and_postprocess

    def create_with_fsdp(trainer):
        create(trainer)
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["LlamaDecoderLayer"],
        )
        AcceleratorState._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
        PartialState._shared_state.update(distributed_type=DistributedType.FSDP)
        trainer.is_fsdp_enabled, trainer.is_fsdp2 = True, True

    transformers.Trainer.create_accelerator_and_postprocess = create_with_fsdp


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return {"given": {"peft_config": config}, "gradient_checkpointing": True}


def with_a_mean_over_each_micro_batch(planning):
    """Qwen3.5 has such a loss when it is loaded with its vision tower."""
    with mock.patch.object(transformers.LlamaForCausalLM, "accepts_loss_kwargs", False, create=True):
        return compared("SFT", planning, max_steps=2)


EVALUATING = {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 5}
UNEVEN = {"accelerator_config": {"even_batches": False}, "per_device_train_batch_size": 8}
seen = {
    "DPO, budget": compared("DPO", BUDGET, resumes=True, **EVALUATING),
    "Reward, budget": compared("Reward", BUDGET, **EVALUATING),
    "SFT, both": compared("SFT", BUDGET | BALANCE, resumes=True),
    "SFT, balance": compared("SFT", BALANCE),
    "mean, balance": with_a_mean_over_each_micro_batch(BALANCE),
    "mean, both": with_a_mean_over_each_micro_batch(BUDGET | BALANCE),
    "DPO, balance": compared("DPO", BALANCE, resumes=True),
    "packed, balance": compared("SFT", BALANCE, packing=True, max_length=100),
    "stream, both": compared("SFT", BUDGET | BALANCE, streams=True, resumes=True),
    # One rank gets 8 rows, and the other 1.
    "uneven, budget": compared(
        "SFT", BUDGET, given={"train_dataset": data_for("SFT").select(range(9))}, max_steps=1, **UNEVEN
    ),
    "weights": with_weights("plain"),
    "weights, both": with_weights("planned", **BUDGET | BALANCE),
    "too long": too_long_on_one_rank(),
}
use_fsdp()
seen["FSDP2, SFT"] = compared("SFT", BUDGET | BALANCE, gradient_checkpointing=True, max_steps=2)
seen["FSDP2, DPO with LoRA"] = compared("DPO", BUDGET, max_steps=2, **lora())
seen["FSDP2, weights"] = with_weights("sharded")
(folder / f"{rank}.json").write_text(json.dumps(seen))
