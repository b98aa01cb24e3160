"""The encoder to train: from a checkpoint or from scratch, and fit for its data."""

import copy
from typing import Any

from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedConfig, set_seed

from arrowfeed.training.mlm.isolation import POSITIONS_AFTER_PAD_ID

_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")


def open_encoder(model: Any, tokenizer: Any, seed: int, **loading: Any) -> Any:
    """A name or folder is a checkpoint. A config, or a dict of its settings, gives new weights for the tokenizer."""
    if isinstance(model, dict):
        model = _config_from(model)
    if isinstance(model, str | PreTrainedConfig):
        set_seed(seed)  # Also for a checkpoint that lacks the head.
    if isinstance(model, str):
        return AutoModelForMaskedLM.from_pretrained(model, **loading)
    if isinstance(model, PreTrainedConfig):
        return AutoModelForMaskedLM.from_config(_fitted(model, tokenizer), **loading)
    return model


def _config_from(settings: dict[str, Any]) -> Any:
    if "model_type" not in settings:
        raise ValueError('The model\'s settings need a model_type, such as "bert", "roberta" or "modernbert".')
    defaults = AutoConfig.for_model(settings["model_type"])
    if unknown := [name for name in settings if not hasattr(defaults, name)]:
        raise ValueError(f"{type(defaults).__name__} has no setting {unknown[0]!r}. Check its spelling.")
    return AutoConfig.for_model(**settings)


def _fitted(config: Any, tokenizer: Any) -> Any:
    if not hasattr(tokenizer, "pad_token_id"):
        raise ValueError("A model from scratch takes its vocabulary from processing_class, a transformers tokenizer.")
    config = copy.deepcopy(config)
    config.vocab_size = max(tokenizer.get_vocab().values()) + 1
    for name in _TOKEN_IDS:
        if hasattr(config, name):
            setattr(config, name, getattr(tokenizer, name))
    return config


def check_fit(config: Any, tokenizer: Any, row_length: int) -> None:
    """Either fault would otherwise be an index error somewhere in training, and on a GPU an opaque one."""
    positions = getattr(config, "max_position_embeddings", None)
    if positions and config.model_type in POSITIONS_AFTER_PAD_ID:
        positions -= config.pad_token_id + 1
    if positions and 0 < positions < row_length:
        raise ValueError(
            f"Rows have {row_length} tokens, but the model has positions for {positions}. "
            "Lower max_length or join_temp_data_context_window."
        )
    if hasattr(tokenizer, "get_vocab") and len(tokenizer) > getattr(config, "vocab_size", len(tokenizer)):
        raise ValueError(
            f"The tokenizer has {len(tokenizer)} tokens, but the model only {config.vocab_size}. "
            "Use the model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer))."
        )
