"""The training data TRL and SpecForge would give you, tens of times sooner and without a hang.

Names load on first use, so `import arrowfeed` costs nothing and never imports torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

_HOME_OF = {
    "DataError": "core.errors",
    "fork_safe": "core.parallel",
    "load_data": "engine.load",
    "prepare_dataset": "route.public",
    "encode": "tokens.encoder",
    "pack_dataset": "tasks.packing",
    "truncate_dataset": "tasks.packing",
    "train_tokenizer": "vocab.train",
    "TrainedTokenizer": "vocab.tokenizer",
    "StreamingMLMDataset": "training.mlm.dataset",
    "IterableMLMDataset": "training.mlm.stream",
    "build_eagle3_dataset": "hosts.specforge",
    "FastPrepareMixin": "trainers.trl.trainers",
    "enable": "trainers.trl.switch",
    "disable": "trainers.trl.switch",
    "SFTConfig": "trainers.trl.configs",
    "SFTTrainer": "trainers.trl.trainers",
    "DPOConfig": "trainers.trl.configs",
    "DPOTrainer": "trainers.trl.trainers",
    "KTOConfig": "trainers.trl.configs",
    "KTOTrainer": "trainers.trl.trainers",
    "RewardConfig": "trainers.trl.configs",
    "RewardTrainer": "trainers.trl.trainers",
    "GRPOConfig": "trainers.trl.configs",
    "GRPOTrainer": "trainers.trl.generating",
    "RLOOConfig": "trainers.trl.configs",
    "RLOOTrainer": "trainers.trl.generating",
    "DistillationConfig": "trainers.trl.configs",
    "DistillationTrainer": "trainers.trl.generating",
    "MLMConfig": "training.mlm.config",
    "MLMTrainer": "trainers.mlm.trainer",
    "register_mlm_dataset": "training.mlm.config",
    "DraftConfig": "training.eagle3.config",
    "DraftTrainer": "trainers.draft",
    "try_draft": "training.eagle3.trial",
}
__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'arrowfeed' has no attribute {name!r}")
    return getattr(import_module(f"arrowfeed.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
