"""Lets data that arrowfeed can prepare past the checks in the constructor of TRL's SFTTrainer.

The constructor looks at the first row and at the chat template before it calls `_prepare_dataset`, and refuses shapes
and templates that it does not know. Until that call, the helpers it asks give arrowfeed's answers.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any

from arrowfeed.chat.renderer import has_marks
from arrowfeed.core.compat import replaced
from arrowfeed.core.errors import DataError
from arrowfeed.core.tables import table_from_rows
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from arrowfeed.settings.options import IMPLY_ASSISTANT_ONLY, SFTOptions, options_of


@contextmanager
def relaxed_checks(module: ModuleType, args: Any, *, has_chats: bool = False) -> Iterator[None]:
    """`has_chats` is for rows that are prepared already. TRL teaches a model where to stop only if it sees a chat."""
    options = options_of(args, SFTOptions)
    if any(getattr(options, name) for name in IMPLY_ASSISTANT_ONLY):
        args.assistant_only_loss = True
    settings = ShapeSettings(
        text_field=getattr(args, "dataset_text_field", "text"), columns=options.columns, as_chat=options.as_chat
    )
    assistant_only = getattr(args, "assistant_only_loss", False) or has_chats
    replacements: dict[str, Callable[..., Any]] = {
        "is_conversational": partial(_is_conversational, settings=settings, assistant_only=assistant_only),
        "is_conversational_from_value": _false_for_a_bad_row,
        "get_training_chat_template": training_template,
        "is_chat_template_stop_token_trained": _stop_token_trained,
    }
    with ExitStack() as patches:
        for name, replacement in replacements.items():
            if hasattr(module, name):
                patches.enter_context(replaced(module, name, partial(replacement, getattr(module, name))))
        yield


def _false_for_a_bad_row(original: Callable[..., bool], example: dict[str, Any]) -> bool:
    """The chain then names the row."""
    try:
        return original(example)
    except (IndexError, TypeError):
        return False


def _is_conversational(
    original: Callable[..., bool], example: dict[str, Any], *, settings: ShapeSettings, assistant_only: bool
) -> bool:
    if _false_for_a_bad_row(original, example):
        return True
    with suppress(DataError):
        if detect_shape(table_from_rows([example]), settings).kind in ("chat", "chat_pairs"):
            return True
    # One row says little. If the dataset has no assistant turns, the adapter says so, and what it found instead.
    return assistant_only


def training_template(original: Callable[..., str | None], processing_class: Any, **options: Any) -> str | None:
    """None stands for the tokenizer's own template, from which arrowfeed derives the spans."""
    try:
        return original(processing_class, **options)
    except (ValueError, TypeError):
        return None


def _stop_token_trained(original: Callable[..., bool], processing_class: Any, chat_template: str | None = None) -> bool:
    template = chat_template or processing_class.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    return not has_marks(template or "") or original(processing_class, chat_template=chat_template)
