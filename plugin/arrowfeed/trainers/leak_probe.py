"""Refuses best-fit packing for a model in which packed documents see each other, or that cannot run them.

The probe packs one document after each of two others. If the model isolates documents, its logits are the same both
times. Four short forward passes, with every random state put back.
"""

from typing import Any

import torch

from arrowfeed.trainers.options import read_setting

# For models whose weights are sharded or not loaded yet, which cannot be run here.
_KNOWN_TO_LEAK = ("bloom", "mpt", "mamba", "falcon_mamba")
_DOCUMENT_TOKENS = 8
# Of the change that the same two prefixes make when nothing is packed. Rounding stays far below it.
_LEAK_SHARE = 0.05


def refuse_leaky_packing(trainer: Any) -> None:
    args = trainer.args
    setting = _setting_that_packs(args)
    if setting is None or not read_setting(args, "check_packing", True):
        return
    if problem := _problem(trainer):
        prompted = getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False)
        subject = "Adapters with virtual tokens" if prompted else f"{trainer.model.config.model_type} models"
        raise ValueError(
            f"{subject} {problem}. Set {setting}=False. To train like this all the same, set check_packing=False."
        )


def _setting_that_packs(args: Any) -> str | None:
    """Wrapped rows are one long document by design."""
    if args.packing_strategy == "wrapped" and args.packing:
        return None
    if args.packing_strategy != "wrapped" and (args.packing or args.eval_packing):
        return "packing" if args.packing else "eval_packing"
    return "padding_free" if args.padding_free else None


def _problem(trainer: Any) -> str | None:
    leaks = "let packed documents see each other, so each would be trained on a context that it never has in use"
    unpacked = None if _is_sharded(trainer) else _try_change(trainer, packed=False)
    if not isinstance(unpacked, float):
        return leaks if trainer.model.config.get_text_config().model_type in _KNOWN_TO_LEAK else None
    packed = _try_change(trainer, packed=True)
    if isinstance(packed, Exception):
        return f"cannot run packed rows here ({type(packed).__name__}: {packed})"
    return leaks if packed > _LEAK_SHARE * unpacked else None


def _is_sharded(trainer: Any) -> bool:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(
        trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or (parallelism is not None and parallelism.non_data_parallel_size > 1)
        or any(weight.is_meta or hasattr(weight, "device_mesh") for weight in trainer.model.parameters())
    )


def _try_change(trainer: Any, *, packed: bool) -> float | Exception:
    """How far a document's logits move when the one before it changes."""
    model = trainer.model
    vocabulary = model.get_input_embeddings().weight.shape[0]
    shape = (3, _DOCUMENT_TOKENS)
    *prefixes, document = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0)).tolist()
    modes = {module: module.training for module in model.modules()}
    devices = [] if model.device.type == "cpu" else [model.device]
    try:
        model.eval()
        with (
            torch.random.fork_rng(devices, device_type=model.device.type),
            torch.no_grad(),
            trainer.accelerator.autocast(),
        ):
            first, second = (_logits(trainer, prefix, document, packed) for prefix in prefixes)
        return float((first - second).abs().max())
    except Exception as error:
        return error
    finally:
        for module, training in modes.items():
            module.training = training


def _logits(trainer: Any, prefix: list[int], document: list[int], packed: bool) -> torch.Tensor:
    ids = prefix + document
    batch = {"input_ids": torch.tensor([ids])}
    if packed:
        batch = trainer.data_collator([{"input_ids": ids, "labels": ids, "seq_lengths": [len(prefix), len(document)]}])
        del batch["labels"]
    device = trainer.model.get_input_embeddings().weight.device
    inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    logits = trainer.model(**inputs, use_cache=False).logits[0]
    virtual_tokens = len(logits) - batch["input_ids"].shape[1]
    return logits[virtual_tokens + len(prefix) : virtual_tokens + len(ids)].float()
