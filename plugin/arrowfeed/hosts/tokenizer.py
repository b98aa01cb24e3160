"""What the constructors of TRL's trainers do to a tokenizer, for a preparation that has no model."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from arrowfeed.chat.compat import tokenizer_of


def set_tokens_and_template(processing_class: Any, args: Any) -> None:
    from trl import clone_chat_template

    tokenizer = tokenizer_of(processing_class)
    for name in ("eos_token", "pad_token"):
        if (token := getattr(args, name, None)) is not None:
            if token not in tokenizer.get_vocab():
                raise ValueError(f"`{name}` is {token!r}, which is not in the vocabulary. Name one of its tokens.")
            setattr(tokenizer, name, token)
    if (source := getattr(args, "chat_template_path", None)) is not None:
        if source.endswith((".jinja", ".j2")) and Path(source).is_file():
            processing_class.chat_template = Path(source).read_text(encoding="utf-8")
        else:
            clone_chat_template(_Embeddings(), processing_class, source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


class _Embeddings:
    """All that `clone_chat_template` needs of a model. It fills the tokenizer up to the embeddings' new size."""

    def __init__(self) -> None:
        self.config, self.can_generate = SimpleNamespace(get_text_config=SimpleNamespace), bool

    def resize_token_embeddings(self, new_num_tokens: int, pad_to_multiple_of: int) -> None:
        self.vocab_size = -(-new_num_tokens // pad_to_multiple_of) * pad_to_multiple_of


def training_template(processing_class: Any, **_: Any) -> str | None:
    """Return TRL's template that marks the answers, or None for the model's own, from which arrowfeed derives them."""
    from trl.chat_template_utils import get_training_chat_template

    try:
        return get_training_chat_template(processing_class, require_prefix_preservation=False)
    except (ValueError, TypeError):
        return None
