"""Checkpoints whose weights are saved under other names than the model has, as those of Gemma 3 and LLaVA are.

Trainer loads a checkpoint by name. It finds none of these, says so in a log line, and goes on from the first weights.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import PreTrainedModel

from arrowfeed.trainers.compat import is_sharded


def load_checkpoint(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
    if not _loaded_by_conversion(trainer, args[0] if args else kwargs["resume_from_checkpoint"]):
        method(*args, **kwargs)


def load_best_model(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
    if not _loaded_by_conversion(trainer, trainer.state.best_model_checkpoint):
        method(*args, **kwargs)


def _loaded_by_conversion(trainer: Any, folder: str) -> bool:
    """`from_pretrained` knows both names. Its copy of the model lies briefly in the CPU's memory."""
    model, saved = trainer.model, set()
    if not isinstance(model, PreTrainedModel) or is_sharded(trainer):
        return False
    for file in Path(folder).glob("model*.safetensors"):
        with safe_open(file, "pt") as weights:
            saved.update(weights.keys())
    if saved <= model.state_dict().keys():
        return False
    model.load_state_dict(type(model).from_pretrained(folder, dtype="auto").state_dict())
    return True
