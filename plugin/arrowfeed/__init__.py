"""The training data TRL and SpecForge would give you, tens of times sooner and without a hang.

Names load on first use, so `import arrowfeed` costs nothing and never imports torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOME_OF = {
    "DataError": "base.errors",
    "fork_safe": "base.forking",
    "load_data": "sources.load",
    "encode": "tokens.encoder",
    "pack_dataset": "prepare.datasets",
    "truncate_dataset": "prepare.datasets",
    "train_tokenizer": "vocab.train",
    "TrainedTokenizer": "vocab.tokenizer",
    "StreamingMLMDataset": "mlm.dataset",
    "IterableMLMDataset": "mlm.stream",
    "build_eagle3_dataset": "draft.dataset",
    "FastPrepareMixin": "trainers.mixin",
    "enable": "trainers.switch",
    "disable": "trainers.switch",
    "SFTConfig": "trainers.sft",
    "SFTTrainer": "trainers.sft",
    "DPOConfig": "trainers.preference",
    "DPOTrainer": "trainers.preference",
    "KTOConfig": "trainers.preference",
    "KTOTrainer": "trainers.preference",
    "RewardConfig": "trainers.preference",
    "RewardTrainer": "trainers.preference",
    "MLMConfig": "trainers.mlm_config",
    "MLMTrainer": "trainers.mlm",
    "register_mlm_dataset": "trainers.mlm_datasets",
    "DraftConfig": "trainers.draft_config",
    "DraftTrainer": "trainers.draft",
}
__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'arrowfeed' has no attribute {name!r}")
    return getattr(import_module(f"arrowfeed.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
