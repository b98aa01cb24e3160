"""A trainer's data without its model.

The real constructor runs on a stand-in of a few kB and stops once the datasets are prepared. So the tokenizer, the
template and every setting are treated exactly as in training, and training finds the same shards in the cache.
"""

import copy
from dataclasses import dataclass
from typing import Any

from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification, Trainer

from arrowfeed.chat.processors import tokenizer_of
from arrowfeed.engine.report import Report
from arrowfeed.tasks.options import read_setting
from arrowfeed.trainers.trl.construction import host_class

# Settings that do not change the data, but need hardware or packages that a preparing machine may lack.
_WITHOUT_DEVICES = {
    "use_cpu": True,
    "bf16": False,
    "fp16": False,
    "tf32": None,
    "bf16_full_eval": False,
    "fp16_full_eval": False,
    "deepspeed": None,
    "fsdp": None,
    "fsdp_config": None,
    "parallelism_config": None,
    "ddp_backend": None,
    "torch_compile": False,
    "use_liger_kernel": False,
    "model_init_kwargs": None,
    "report_to": "none",
}


@dataclass
class Prepared(Exception):
    """Raised in the place of building the rest of the trainer, and returned to the caller."""

    tokenizer: Any
    datasets: dict[str, Any]
    reports: dict[str, Report]


class _StopsOncePrepared(Trainer):
    def __init__(self, *, train_dataset: Any, eval_dataset: Any, processing_class: Any, **_: Any) -> None:
        named = eval_dataset if isinstance(eval_dataset, dict) else {"eval": eval_dataset}
        datasets = {"train": train_dataset}  # Under the keys of their reports.
        datasets |= {"eval_train" if key == "train" else key: data for key, data in named.items() if data is not None}
        raise Prepared(tokenizer_of(processing_class), datasets, self.prepare_reports)


def without_devices(config_type: Any) -> Any:
    """A subclass of the config that takes the settings of a GPU job on a machine without one."""

    def __post_init__(self: Any) -> None:
        vars(self).update({name: value for name, value in _WITHOUT_DEVICES.items() if name in vars(self)})
        config_type.__post_init__(self)

    return dataclass(type(config_type.__name__, (config_type,), {"__post_init__": __post_init__}))


def prepare_without_weights(
    trainer_type: type, tokenizer: Any, args: Any, train: Any, test: Any = None, **settings: Any
) -> Prepared:
    args = copy.copy(args)
    vars(args).update(settings)
    if read_setting(args, "skip_prepare_dataset", False):
        raise ValueError("With skip_prepare_dataset there is no preparation to run. Take it out of dataset_kwargs.")
    if getattr(args, "dataset_kwargs", None):  # Its keys would override the settings.
        args.dataset_kwargs = {name: value for name, value in args.dataset_kwargs.items() if name not in settings}
    scores = host_class(trainer_type).__name__ == "RewardTrainer"
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer_of(tokenizer)), num_labels=1, **sizes)
    model = (LlamaForSequenceClassification if scores else LlamaForCausalLM)(config)
    stopping = type(trainer_type.__name__, (trainer_type, _StopsOncePrepared), {})
    try:
        stopping(model=model, args=args, train_dataset=train, eval_dataset=test, processing_class=tokenizer)
    except Prepared as prepared:
        return prepared.with_traceback(None)
    raise RuntimeError("This release of TRL builds its trainers without transformers' Trainer.")
