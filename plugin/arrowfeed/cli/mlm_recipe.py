"""The model and the texts that the flags of `arrowfeed mlm` name."""

import copy
from dataclasses import dataclass
from typing import Any

from arrowfeed.cli.splits import DataArguments, check_evaluation, load_splits, was_held_out
from arrowfeed.engine.folders import is_prepared_folder
from arrowfeed.io.files import as_path
from arrowfeed.io.listing import is_read_here, splits_of
from arrowfeed.route.prepare import NO_DEDUP_FOR_STREAMS
from arrowfeed.settings.options import json_object, setting
from arrowfeed.training.mlm.config import MLMConfig


@dataclass
class EncoderArguments:
    model_name_or_path: str | None = setting(None, "A checkpoint to start from.")
    model_config: dict[str, Any] | str | None = setting(
        None, "Start from scratch, with the architecture of this model, or with these settings and their model_type."
    )
    tokenizer_name_or_path: str | None = setting(None, "By default the model's.")
    attn_implementation: str | None = setting(None, "Packing needs sdpa or eager.")
    dtype: str = setting("float32", "Of the weights. For mixed precision, keep it and set bf16.")
    trust_remote_code: bool = setting(False, "Run the code that comes with a model on the Hub.")

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        name = self.tokenizer_name_or_path or self.model_name_or_path or self.model_config
        if not isinstance(name, str) or name.lstrip().startswith("{"):
            raise ValueError("A model from scratch needs a tokenizer. Name one with --tokenizer_name_or_path.")
        return AutoTokenizer.from_pretrained(name, trust_remote_code=self.trust_remote_code)

    def open(self, seed: int) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        from transformers import AutoConfig

        from arrowfeed.training.mlm.model import open_encoder

        if (self.model_name_or_path is None) == (self.model_config is None):
            raise ValueError(
                "Give either --model_name_or_path, a checkpoint, or --model_config, to start from scratch."
            )
        model = self.model_name_or_path or self.model_config
        if isinstance(model, str) and model.lstrip().startswith("{"):
            model = json_object("model_config", model)
        tokenizer, trust = self.tokenizer(), {"trust_remote_code": self.trust_remote_code}
        if isinstance(model, str) and self.model_config is not None:
            model = AutoConfig.from_pretrained(model, **trust)
        loading = {"attn_implementation": self.attn_implementation, "dtype": self.dtype, **trust}
        return open_encoder(model, tokenizer, seed, **loading), tokenizer


def find_texts(data: DataArguments, args: MLMConfig) -> tuple[Any, Any]:
    """For training, and for evaluation if the recipe evaluates. Files stay paths, and the Hub is streamed."""
    name = data.dataset_name
    if data.is_streamed and args.dedup != "off":
        raise ValueError(NO_DEDUP_FOR_STREAMS)
    if name is not None and is_prepared_folder(name):
        train, test = load_splits(data, "mlm", args)
        if args.eval_strategy == "no" and was_held_out(args, train):
            return train, test
    elif data.datasets or name is None or not is_read_here(name, data.dataset_config):
        own, is_lazy = copy.copy(data), not data.datasets or args.dataset_type == "iterable_mlm"
        own.dataset_streaming, own.eval_dataset_name = data.is_streamed or (is_lazy and not args.need_all_rows), None
        train, test = load_splits(own, "mlm", args)
    else:
        folder = as_path(name)
        splits: dict[str, Any] = (
            splits_of(folder, data.dataset_config) if folder.is_dir() else {data.dataset_train_split: name}
        )
        if data.dataset_train_split not in splits:
            raise ValueError(
                f"{name} has no split {data.dataset_train_split!r}, only {list(splits)}. "
                "Choose one with --dataset_train_split."
            )
        train, test = splits[data.dataset_train_split], splits.get(data.dataset_test_split)
    if args.eval_strategy == "no":
        return train, None
    check_evaluation(data, args, data.eval_dataset_name or test)
    return train, test if data.eval_dataset_name is None else data.evaluation_data(list)
