"""The config of a trainer that is given none. It is needed before TRL's constructor would make it, to read the data."""

from typing import Any

import torch
import trl

from arrowfeed.settings.written import mark_written

# TRL's default, bf16, is an error on a machine without an accelerator.
_ON_THE_CPU = {"use_cpu": True, "bf16": False, "dataloader_pin_memory": False}


def default_config(stock: type, model: Any) -> Any:
    """Return the config that this trainer of TRL's makes for the model, or one for the CPU if that cannot be made."""
    method = stock.__name__.removesuffix("Trainer")
    name = model.config.name_or_path if hasattr(model, "config") else model
    config_type, output_dir = getattr(trl, f"{method}Config"), f"{str(name).split('/')[-1]}-{method}"
    try:
        config = config_type(output_dir)
    except ValueError:
        if torch.accelerator.is_available():
            raise
        config = config_type(output_dir, **_ON_THE_CPU)
    mark_written(config, ())
    return config
