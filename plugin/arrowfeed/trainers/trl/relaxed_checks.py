"""Lets data that arrowfeed can prepare past the checks in the constructor of TRL's SFTTrainer.

The constructor looks at the first row and at the chat template before it calls `_prepare_dataset`, and refuses shapes
and templates that it does not know. Until that call, the helpers that it asks give arrowfeed's answers.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from arrowfeed.chat.renderer import has_marks
from arrowfeed.core.compat import replaced
from arrowfeed.hosts.tokenizer import training_template


@contextmanager
def relaxed_checks(module: ModuleType, args: Any) -> Iterator[None]:
    replacements = {
        # One row says little. If the dataset has no assistant turns, the preparation says what it found instead.
        "is_conversational": partial(_asked_of_a_row, module.is_conversational, otherwise=args.assistant_only_loss),
        "is_conversational_from_value": partial(_asked_of_a_row, module.is_conversational_from_value, otherwise=False),
        "get_training_chat_template": training_template,
        "is_chat_template_stop_token_trained": partial(_stop_token_trained, module.is_chat_template_stop_token_trained),
    }
    with ExitStack() as patches:
        for name, replacement in replacements.items():
            patches.enter_context(replaced(module, name, replacement))
        yield


def _asked_of_a_row(original: Callable[..., bool], example: dict[str, Any], *, otherwise: bool) -> bool:
    try:
        return original(example) or otherwise
    except (IndexError, TypeError):  # It is a bad row, which the preparation then names.
        return otherwise


def _stop_token_trained(original: Callable[..., bool], processing_class: Any, chat_template: str | None = None) -> bool:
    template = chat_template or processing_class.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    return not has_marks(template or "") or original(processing_class, chat_template=chat_template)


def teach_end_of_turn(trainer: Any) -> None:
    """Make the model stop where a turn ends. TRL does that only for the chats that it recognises in the first row."""
    if not trainer.processing_class.chat_template:
        return
    end = get_chat_template_end_of_turn_token_id(trainer.processing_class, chat_template=trainer.chat_template)
    config = trainer.model.generation_config
    stops = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
    if end is not None and end not in stops:
        config.eos_token_id = [*stops, end]
