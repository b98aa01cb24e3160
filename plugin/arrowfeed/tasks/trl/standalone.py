"""TRL's preparation without a trainer: what its constructors do to the tokenizer, and the calls that they then make."""

import inspect
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.core.errors import DataError
from arrowfeed.tasks.options import IMPLY_ASSISTANT_ONLY, publish, read_setting
from arrowfeed.tasks.trl.compat import PREPARE, WithoutTrainer, alone
from arrowfeed.tasks.trl.preference import DPOAdapter, KTOAdapter, RewardAdapter
from arrowfeed.tasks.trl.preparation import Adapter, head_of
from arrowfeed.tasks.trl.relaxed_checks import training_template
from arrowfeed.tasks.trl.sft import SFTAdapter

NAMES = {"sft": "SFT", "dpo": "DPO", "kto": "KTO", "reward": "Reward"}
"""How the names of each kind's trainer and config begin."""
ADAPTERS: dict[str, type[Adapter]] = {
    "SFTTrainer": SFTAdapter,
    "DPOTrainer": DPOAdapter,
    "KTOTrainer": KTOAdapter,
    "RewardTrainer": RewardAdapter,
}


def call_for(adapter: type[Adapter], dataset: Any, name: str, processing_class: Any, args: Any, **more: Any) -> dict:
    """The arguments with which a constructor has this dataset prepared."""
    packing = getattr(args, "eval_packing", None) if name != "train" else None
    call = {"dataset": dataset, "processing_class": processing_class, "args": args, "dataset_name": name, **more}
    call["packing"] = getattr(args, "packing", False) if packing is None else packing
    return {parameter: call[parameter] for parameter in adapter.parameters}


class Standalone:
    """Call it with the training dataset first."""

    def __init__(self, kind: str, processing_class: Any, args: Any, formatting_func: Any = None) -> None:
        import trl

        if read_setting(args, "skip_prepare_dataset", False):
            raise ValueError("With skip_prepare_dataset there is no preparation to run. Take it out of dataset_kwargs.")
        _set_tokens_and_template(processing_class, args)
        self._processing_class, self._args, self._formatting_func = processing_class, args, formatting_func
        self._adapter = ADAPTERS[name := f"{NAMES[kind]}Trainer"]
        self._state = WithoutTrainer(getattr(trl, name), tokenizer_of(processing_class), chat_template=None)
        self.reports = self._state.prepare_reports
        if kind == "kto":
            weights = {name: getattr(args, name) for name in ("desirable_weight", "undesirable_weight")}
            vars(self._state).update(weights, calculate_KL=args.loss_type != "apo_zero_unpaired")
        if kind == "sft":
            args.assistant_only_loss |= any(read_setting(args, name, False) for name in IMPLY_ASSISTANT_ONLY)
            self._state.chat_template = _training_template(processing_class) if args.assistant_only_loss else None

    def __call__(self, dataset: Any, name: str) -> Any:
        columns, args = head_of(dataset, name).column_names, self._args
        if images := {"image", "images"}.intersection(columns) if self._adapter is not RewardAdapter else None:
            raise DataError(
                f"The {name} dataset has the column {min(images)!r}, and TRL prepares images only while it trains. "
                "To prepare the text alone, remove that column."
            )
        if name == "train" and self._adapter is SFTAdapter:
            given = args.completion_only_loss
            self._state.completion_only_loss = {"prompt", "completion"} <= set(columns) if given is None else given
        call = call_for(
            self._adapter, dataset, name, self._processing_class, args, formatting_func=self._formatting_func
        )
        stock = getattr(self._state, PREPARE)
        with alone(sys.modules[stock.__module__]):  # Other ranks may not be making this call.
            prepared, report = self._adapter(self._state, stock, call).prepare()
        publish(self.reports, report, args)
        return prepared


def _training_template(processing_class: Any) -> str | None:
    from trl.chat_template_utils import get_training_chat_template, has_generation_markers

    if "require_prefix_preservation" in inspect.signature(get_training_chat_template).parameters:
        return training_template(get_training_chat_template, processing_class, require_prefix_preservation=False)
    is_marked = has_generation_markers(processing_class.chat_template or "")
    return None if is_marked else training_template(get_training_chat_template, processing_class)


def _set_tokens_and_template(processing_class: Any, args: Any) -> None:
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
