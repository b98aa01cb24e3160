"""The settings of masked language modelling, and the kinds of dataset that they choose from."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from transformers import TrainingArguments

from arrowfeed.settings.options import PrepareOptions, json_object, setting, without_split_flag
from arrowfeed.settings.written import RemembersWritten
from arrowfeed.training.mlm.dataset import StreamingMLMDataset
from arrowfeed.training.mlm.stream import IterableMLMDataset


@without_split_flag
@dataclass
class MLMConfig(PrepareOptions, RemembersWritten, TrainingArguments):
    """`TrainingArguments`, and how texts become masked rows."""

    dataset_type: str = setting(
        "streaming_mlm",
        "streaming_mlm prepares the texts first; iterable_mlm does it while training, and needs max_steps. "
        "MODULE:NAME imports MODULE, which registers your own type.",
    )
    dataset_text_field: str = setting("text", "The column that holds the text.")
    dataset_kwargs: dict[str, Any] | str | None = setting(None, "Further arguments for the training dataset.")
    max_length: int = setting(512, "Tokens per row.")
    max_samples: int | None = setting(None, "The most training rows that streaming_mlm prepares. By default all.")
    packing: bool = setting(False, "Fit several texts into each row, where they cannot see each other.")
    split_long_texts: bool = setting(False, "Split a text that is too long over several rows, instead of cutting it.")
    join_temp_data_context_window: int = setting(0, "If above 0, join all texts and cut them into rows of this length.")
    join_temp_data_min_remainder_tokens: int = setting(128, "Keep the last joined row only if it has this many tokens.")
    mlm_probability: float = setting(0.15, "The share of tokens to predict.")
    final_mlm_probability: float | None = setting(None, "Move from mlm_probability to this by the end of training.")
    whole_word_masking: bool = setting(False, "Choose all the tokens of a word together.")

    def __post_init__(self) -> None:
        if isinstance(self.dataset_kwargs, str):
            self.dataset_kwargs = json_object("dataset_kwargs", self.dataset_kwargs)
        super().__post_init__()


Build = Callable[[Any, Any, Any, bool], Any]

_SHARED_SETTINGS = (
    "dataset_text_field",
    "on_bad_row",
    "max_length",
    "packing",
    "split_long_texts",
    "join_temp_data_context_window",
    "join_temp_data_min_remainder_tokens",
    "mlm_probability",
    "whole_word_masking",
)
_types: dict[str, Build] = {}


def register_mlm_dataset(name: str, build: Build) -> None:
    """Let `MLMConfig(dataset_type=name)` choose your own dataset.

    Args:
        name: The value of `dataset_type`.
        build: Called as `build(data, tokenizer, args, training)` with each dataset that the trainer is given. Returns
            a torch dataset of `input_ids`, `attention_mask` and `labels`, all padded to one length.
    """
    if _types.get(name) in (_prepared, _iterable):
        raise ValueError(f"The dataset type {name!r} is one of arrowfeed's own. Choose another name.")
    _types[name] = build


def builder_of(dataset_type: str) -> Build:
    module, _, name = dataset_type.rpartition(":")
    if module:
        import_module(module)
    if name not in _types:
        raise ValueError(
            f"`dataset_type` is {name!r}, but must be one of {list(_types)}. "
            "Add your own with arrowfeed.register_mlm_dataset."
        )
    return _types[name]


def data_seed(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def _prepared(data: Any, tokenizer: Any, args: Any, training: bool) -> StreamingMLMDataset:
    own = {"cache_dir": args.prepare_cache_dir, "max_samples": args.max_samples if training else None}
    return StreamingMLMDataset(tokenizer, dataset=data, **own | dataset_settings(args, training))


def _iterable(data: Any, tokenizer: Any, args: Any, training: bool) -> StreamingMLMDataset | IterableMLMDataset:
    if not training:
        return _prepared(data, tokenizer, args, training)
    if args.max_samples is not None:
        raise ValueError("max_samples limits what streaming_mlm prepares. With iterable_mlm, set max_steps alone.")
    return IterableMLMDataset(tokenizer, dataset=data, **dataset_settings(args, training))


def dataset_settings(args: Any, training: bool) -> dict[str, Any]:
    shared = {name: getattr(args, name) for name in _SHARED_SETTINGS} | {"seed": data_seed(args)}
    if training:
        return shared | {"final_mlm_probability": args.final_mlm_probability} | (args.dataset_kwargs or {})
    return shared


_types.update(streaming_mlm=_prepared, iterable_mlm=_iterable)
