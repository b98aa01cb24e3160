"""A tokenizer or a processor. For text, a processor is its tokenizer with a chat template of its own."""

from typing import Any


def is_processor(processing_class: Any) -> bool:
    # By name, because importing the class would import torch.
    return any(base.__name__ == "ProcessorMixin" for base in type(processing_class).__mro__)


def tokenizer_of(processing_class: Any) -> Any:
    return processing_class.tokenizer if is_processor(processing_class) else processing_class


def has_own_method(processing_class: Any) -> bool:
    """Whether `apply_chat_template` may do more with text than run the template, on the class or on the instance."""
    if "apply_chat_template" in vars(processing_class):
        return True
    method = type(processing_class).apply_chat_template
    module = getattr(method, "__globals__", {}).get("__name__", "")  # `functools.wraps` copies `__module__`.
    if is_processor(processing_class):  # Those of transformers differ only in how they treat other media.
        return not module.startswith("transformers.")
    return module != "transformers.tokenization_utils_base"


def adds_special_tokens(processing_class: Any) -> bool:
    """Whether a call on plain text adds the tokenizer's own, which some processors turn off."""
    if not is_processor(processing_class):
        return True
    return list(processing_class(text="a")["input_ids"][0]) == processing_class.tokenizer("a")["input_ids"]
