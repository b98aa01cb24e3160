"""Run by test_sharded.py on two processes. Each writes what it saw to FOLDER/RANK.json."""

import gc
import json
import shutil
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from transformers import AutoConfig, Trainer

from arrowfeed import MLMConfig, MLMTrainer
from arrowfeed.trainers import compat
from arrowfeed.training.mlm.model import open_encoder
from tests.support import small_tokenizer
from tests.trainers.trl.both import OUTPUT, QUIET, ours, rows_of
from tests.trainers.trl.test_leak_probe import tiny
from tests.trainers.trl.test_reference_logps import precomputed
from tests.training.mlm.tiny import SIZES, table, texts, wordpiece

STEPS = {"packing": True, "max_length": 48, "max_steps": 2, "per_device_train_batch_size": 1}

folder, tokenizer = Path(sys.argv[1]), small_tokenizer()
gc.freeze()  # Each `train()` collects garbage, and need not look at all that is imported.
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()


def reference_runs(kind):
    """Cold, warm, and after rank 1 has lost its cache."""
    cache = folder / f"{kind}{rank}"
    runs = [precomputed(tokenizer, kind, prepare_cache_dir=str(cache)) for _ in range(2)]
    if rank == 1:
        shutil.rmtree(cache)
    return [*runs, precomputed(tokenizer, kind, prepare_cache_dir=str(cache))]


def use_fsdp():
    """accelerate chooses FSDP only on accelerators, though FSDP2 runs on CPUs too."""
    create = Trainer.create_accelerator_and_postprocess

    def create_with_fsdp(trainer):
        create(trainer)
        # By default accelerate would wrap an encoder's embeddings twice.
        layers = [name for name in trainer.model._no_split_modules or () if "Embeddings" not in name]
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=layers or None,
            cpu_ram_efficient_loading=True,
        )
        AcceleratorState._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
        trainer.is_fsdp_enabled, trainer.is_fsdp2 = True, True

    Trainer.create_accelerator_and_postprocess = create_with_fsdp
    compat.is_fsdp_enabled = lambda: True  # What the launcher's environment variables would say.


def loaded_on_rank_0(model):
    if rank > 0:
        model.load_state_dict({name: value.to("meta") for name, value in model.state_dict().items()}, assign=True)
        model.tie_weights()
    return model


def trained(trainer):
    try:
        loss = trainer.train().training_loss
    except ValueError as error:
        return str(error)
    finally:
        AcceleratorState._reset_state()
    assert any(hasattr(weight, "device_mesh") for weight in trainer.model.parameters())
    return loss


def decoder(name, **settings):
    model = loaded_on_rank_0(tiny(name, tokenizer))
    return trained(ours(rows_of("text"), tokenizer, model=model, **STEPS, **settings))


def encoder(name):
    # accelerate would put CamemBERT's tied bias into two FSDP groups. In transformers 5.0, it is never tied.
    untied = {"tie_word_embeddings": False} if hasattr(AutoConfig.for_model(name), "tie_word_embeddings") else {}
    model = loaded_on_rank_0(open_encoder({"model_type": name, **SIZES, **untied}, wordpiece(), 0))
    args = MLMConfig(OUTPUT.name, **QUIET, **STEPS)
    trainer = MLMTrainer(model, args, train_dataset=table(texts(40)), processing_class=wordpiece())
    return trained(trainer), trainer._isolation and trainer._isolation.first_position


seen = {kind: reference_runs(kind) for kind in ("DPO", "KTO")}
use_fsdp()
seen |= {name: decoder(name) for name in ("jamba", "rwkv", "recurrent_gemma", "qwen3")}
seen["unchecked"] = decoder("qwen3", check_packing=False)
seen |= {name: encoder(name) for name in ("electra", "camembert", "convbert")}
(folder / f"{rank}.json").write_text(json.dumps(seen))
