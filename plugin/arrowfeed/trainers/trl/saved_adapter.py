"""Models that are loaded before TRL's constructor runs, such as a saved LoRA adapter that is trained further."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from arrowfeed.core.errors import warn

_EMBEDDINGS = ("embed_tokens.weight", "embed_tokens.base_layer.weight", "lm_head.weight", "lm_head.base_layer.weight")


def is_saved_adapter(model: Any) -> bool:
    return (
        isinstance(model, str | Path)
        and Path(model, ADAPTER_CONFIG_NAME).is_file()
        and not Path(model, CONFIG_NAME).exists()
    )


def loaded_model(name: str, call: dict[str, Any]) -> Any:
    """As the constructor would load it. `quantization_config` is taken out of its arguments."""
    from trl.trainer.utils import create_model_from_path

    args = call["args"]
    loading = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    if (quantization := call.pop("quantization_config", None)) is not None:
        loading["quantization_config"] = quantization
    if args.world_size > 1 or args.use_cpu:
        loading["device_map"] = None
    return create_model_from_path(name, **loading)


def with_loaded_adapter(call: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, with the adapter on its base model and ready to be trained further.

    Merging it and adding a new one would save an adapter that no model on disk fits.
    """
    from peft import PeftConfig, PeftModel, load_peft_weights

    folder = str(call["model"])
    base = loaded_model(PeftConfig.from_pretrained(folder).base_model_name_or_path, call)
    if Path(folder, "tokenizer_config.json").is_file() and not hasattr(base.config, "vision_config"):
        call["processing_class"] = call.get("processing_class") or AutoTokenizer.from_pretrained(folder)
    # An adapter holds the embeddings if its training added tokens.
    saved = [
        len(weight) for name, weight in load_peft_weights(folder, device="cpu").items() if name.endswith(_EMBEDDINGS)
    ]
    if saved and saved[0] != base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(saved[0])
    if call.pop("peft_config", None) is not None:
        warn(f"{folder} is an adapter, which is trained further with its own LoRA settings.")
    return call | {"model": PeftModel.from_pretrained(base, folder, is_trainable=True)}
