"""Whether a model can be run as it is, or only once the Trainer has placed and wrapped it."""

from typing import Any

from transformers.integrations import is_fsdp_enabled


def has_whole_weights(model: Any) -> bool:
    """ZeRO-3 empties the weights. FSDP can load them on rank 0 only, and leave the others zeros or `meta` tensors."""
    return not is_fsdp_enabled() and not any(
        weight.is_meta or hasattr(weight, "ds_tensor") or hasattr(weight, "device_mesh")
        for weight in model.parameters()
    )


def is_sharded(trainer: Any) -> bool:
    """Also if it is yet to be. All ranks must then run the wrapped model together."""
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(
        trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or getattr(parallelism, "non_data_parallel_size", 1) > 1
        or not has_whole_weights(trainer.model)
    )
