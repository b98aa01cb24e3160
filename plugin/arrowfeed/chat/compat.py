"""Every use of a private name of transformers, but for its Trainer's. tests/test_compat.py fails when one goes."""

from collections.abc import Callable
from functools import partial
from typing import Any

ENCODING_METHODS = ("__call__", "_encode_plus")
"""A tokenizer that overrides one of these encodes in a way of its own."""


def template_environment() -> Any:
    """The Jinja environment in which chat templates run."""
    from transformers.utils import chat_template_utils  # It imports torch.

    return chat_template_utils._compile_jinja_template("").environment


def message_rewrites() -> tuple[bool, Callable[[list], list]]:
    """Whether `apply_chat_template` drops null fields, and how it renames reasoning. Earlier releases do neither."""
    from transformers.utils import chat_template_utils as utils

    return hasattr(utils, "_normalize_chat_messages"), getattr(utils, "_alias_reasoning_fields", list)


def attention_of(config: Any) -> str:
    return config._attn_implementation


def is_recurrent(model: Any) -> bool:
    """Earlier releases mark such models. Later ones list their layers, unless none of those is attention."""
    return getattr(model, "_is_stateful", False) or not hasattr(model.config.get_text_config(), "num_attention_heads")


def let_masks_through(model: Any) -> None:
    """In transformers 5.0 ModernBERT makes its two masks itself, from a 2-D one, and has no way to be given them."""
    for module in model.modules():
        if hasattr(type(module), "_update_attention_mask"):
            module._update_attention_mask = partial(_given_or_own_masks, module)


def _given_or_own_masks(module: Any, mask: Any, **options: Any) -> Any:
    if isinstance(mask, dict):
        return mask["full_attention"], mask["sliding_attention"]
    return type(module)._update_attention_mask(module, mask, **options)


def parsing_as_json(field: str) -> Callable[[Any], Any]:
    """For a subclass of TrainingArguments with a further field that holds a dict, which a flag gives as text."""

    def add(config_type: Any) -> Any:
        config_type._VALID_DICT_FIELDS = [*config_type._VALID_DICT_FIELDS, field]
        return config_type

    return add
