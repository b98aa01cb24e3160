"""A tokenizer reduced to what rendering reads, so that a worker needs neither transformers nor a second vocabulary."""

from dataclasses import dataclass
from typing import Any

from arrowfeed.chat.compat import has_own_choice, has_own_method, is_processor


@dataclass(frozen=True)
class TemplateOwner:
    """Stands in for a tokenizer that has one template and no code of its own. The names are transformers'."""

    chat_template: str
    special_tokens_map: dict[str, Any]
    added_vocab: dict[str, int]

    def get_chat_template(self, chat_template: str | None, tools: Any) -> str:
        return self.chat_template if chat_template is None else chat_template

    def get_added_vocab(self) -> dict[str, int]:
        return self.added_vocab


def reduced(processing_class: Any) -> Any:
    """Return a `TemplateOwner` if one can stand in, and otherwise the object itself."""
    if is_processor(processing_class) or not isinstance(processing_class.chat_template, str):
        return processing_class
    if has_own_method(processing_class) or has_own_choice(processing_class):
        return processing_class
    return TemplateOwner(
        processing_class.chat_template, processing_class.special_tokens_map, processing_class.get_added_vocab()
    )
