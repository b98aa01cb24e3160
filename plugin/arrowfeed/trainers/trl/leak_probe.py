"""Refuses best-fit packing for a model in which packed documents see each other, or that cannot run them.

The probe packs one document between two others, and then swaps those two. If the model isolates documents, the logits
of the middle one are the same both times. Both rows hold the same tokens, so statistics over a whole batch, such as the
outlier columns of LLM.int8, are the same too. Four short forward passes, with every random state put back.
"""

from itertools import chain
from typing import Any

import torch
from transformers import TrainerCallback

from arrowfeed.core.errors import warn
from arrowfeed.settings.options import read_setting
from arrowfeed.trainers.compat import is_sharded, will_be_sharded
from arrowfeed.trainers.trl.image_probe import evaluating, packing_problem
from arrowfeed.training.images import ImageCollator

# The swap then moves a document by 32 places. Kernels sum in tiles, and round alike only at like places in a tile.
_DOCUMENT_TOKENS = 16
# This is a share of the change that the same swap makes when nothing is packed. Rounding stays far below it.
_LEAK_SHARE = 0.05


def refuse_leaky_packing(trainer: Any) -> None:
    """Probe the model now if it is whole and on its device, and otherwise once the trainer has put it there."""
    was_probed = isinstance(trainer.data_collator, ImageCollator) and not will_be_sharded(trainer.args)
    state = trainer._arrowfeed
    has_only_trees = state.has_trees and not state.has_plain_rows  # Folding's guard checks those.
    if was_probed or state.has_probed_packing or has_only_trees or not checks_packing(trainer.args):
        return
    state.has_probed_packing = True
    if trainer.place_model_on_device and not is_sharded(trainer):
        _probe(trainer)
    else:  # As under FSDP, DeepSpeed, tensor parallelism, a `device_map` over several devices or `bf16_full_eval`.
        trainer.add_callback(_ProbeOncePlaced(trainer))


def checks_packing(args: Any) -> bool:
    return _setting_that_packs(args) is not None and read_setting(args, "check_packing", True)


class _ProbeOncePlaced(TrainerCallback):
    """Every rank gets these events at the same point, with the model wrapped."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._trainer is not None:
            _probe(self._trainer)
            self._trainer = None

    on_prediction_step = on_train_begin  # For evaluation without training, which has no earlier event.


def _probe(trainer: Any) -> None:
    if problem := _problem(trainer):
        prompted = getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False)
        subject = "Adapters with virtual tokens" if prompted else f"{trainer.model.config.model_type} models"
        raise ValueError(
            f"{subject} {problem}. Set {_setting_that_packs(trainer.args)}=False. "
            "To train like this all the same, set check_packing=False."
        )


def _setting_that_packs(args: Any) -> str | None:
    """Return the setting that asks for isolated documents, or None. Wrapped rows are one document by design."""
    if args.packing_strategy == "wrapped" and args.packing:
        return None
    if args.packing_strategy != "wrapped" and (args.packing or args.eval_packing):
        return "packing" if args.packing else "eval_packing"
    return "padding_free" if args.padding_free else None


def _problem(trainer: Any) -> str | None:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if getattr(parallelism, "cp_enabled", False) or getattr(parallelism, "sp_enabled", False):
        _warn_unchecked("each row is split over several ranks")
        return None
    if isinstance(trainer.data_collator, ImageCollator):
        with evaluating(trainer.model_wrapped, trainer.args), trainer.accelerator.autocast():
            return packing_problem(trainer.model_wrapped, trainer.data_collator, trainer.args)
    try:
        unpacked = _change(trainer, packed=False)
    except Exception as error:  # Packing is not the cause, and real rows may run.
        _warn_unchecked(f"the model cannot run a plain row of random tokens ({type(error).__name__}: {error})")
        return None
    if not unpacked > 0:
        _warn_unchecked("the model's logits are not finite, or do not depend on earlier tokens")
        return None
    try:
        packed = _change(trainer, packed=True)
    except Exception as error:
        return f"cannot run packed rows here ({type(error).__name__}: {error})"
    if packed <= _LEAK_SHARE * unpacked:
        return None
    return "let packed documents see each other, so each would be trained on a context that it never has in use"


def _warn_unchecked(reason: str) -> None:
    warn(
        f"arrowfeed cannot check that packed documents do not see each other, because {reason}. "
        "Set check_packing=False to skip the check."
    )


def _change(trainer: Any, *, packed: bool) -> float:
    """Return how far a document's logits move when its two neighbours change places."""
    vocabulary = trainer.model.config.get_text_config().vocab_size  # Sharded embeddings do not have their shape.
    shape = (3, _DOCUMENT_TOKENS)
    documents = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0)).tolist()
    with evaluating(trainer.model_wrapped, trainer.args), trainer.accelerator.autocast():
        first, second = (_middle_logits(trainer, row, packed) for row in (documents, documents[::-1]))
    return float((first - second).abs().max())


def _middle_logits(trainer: Any, documents: list[list[int]], packed: bool) -> torch.Tensor:
    ids = list(chain(*documents))
    batch = {"input_ids": torch.tensor([ids])}
    if packed:
        batch = trainer.data_collator([{"input_ids": ids, "labels": ids, "seq_lengths": list(map(len, documents))}])
        del batch["labels"]
    inputs = {name: value.to(trainer.args.device) if torch.is_tensor(value) else value for name, value in batch.items()}
    logits = trainer.model_wrapped(**inputs, use_cache=False).logits[0]
    virtual_tokens = len(logits) - batch["input_ids"].shape[1]
    return logits[virtual_tokens + _DOCUMENT_TOKENS :][:_DOCUMENT_TOKENS].float()
