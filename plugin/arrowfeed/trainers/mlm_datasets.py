"""The kinds of dataset that `dataset_type` chooses from."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from arrowfeed.mlm.dataset import StreamingMLMDataset
from arrowfeed.mlm.stream import IterableMLMDataset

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
    return StreamingMLMDataset(tokenizer, dataset=data, **own | _settings(args, training))


def _iterable(data: Any, tokenizer: Any, args: Any, training: bool) -> StreamingMLMDataset | IterableMLMDataset:
    if not training:
        return _prepared(data, tokenizer, args, training)
    if args.max_samples is not None:
        raise ValueError("max_samples limits what streaming_mlm prepares. With iterable_mlm, set max_steps alone.")
    return IterableMLMDataset(tokenizer, dataset=data, **_settings(args, training))


def _settings(args: Any, training: bool) -> dict[str, Any]:
    shared = {name: getattr(args, name) for name in _SHARED_SETTINGS} | {"seed": data_seed(args)}
    if training:
        return shared | {"final_mlm_probability": args.final_mlm_probability} | (args.dataset_kwargs or {})
    return shared


_types.update(streaming_mlm=_prepared, iterable_mlm=_iterable)
