"""The config that TRL's constructor would make. It is needed sooner, to load the data."""

from typing import Any

import torch
import trl

from arrowfeed.settings.written import mark_written

# TRL's default, bf16, is an error on a machine without an accelerator.
_ON_THE_CPU = {"use_cpu": True, "bf16": False, "dataloader_pin_memory": False}


def config_for(stock: type, args: Any, model: Any) -> Any:
    """Return `args` if it is one of TRL's configs. A default one is for the CPU if there is no accelerator."""
    if hasattr(args, "model_init_kwargs"):
        return args
    method = stock.__name__.removesuffix("Trainer")
    config_type = getattr(trl, f"{method}Config")
    if args is None:
        name = model.config.name_or_path if hasattr(model, "config") else model
        config = _default(config_type, f"{str(name).split('/')[-1]}-{method}")
    else:  # Plain `TrainingArguments`.
        config = config_type(**args.to_dict() | {"hub_token": args.hub_token})
    mark_written(config, ())
    return config


def _default(config_type: type, output_dir: str) -> Any:
    try:
        return config_type(output_dir)
    except ValueError:
        if torch.accelerator.is_available():
            raise
        return config_type(output_dir, **_ON_THE_CPU)
