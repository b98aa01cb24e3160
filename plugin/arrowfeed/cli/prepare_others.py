"""`arrowfeed prepare --format mlm` and `--format draft`, which take the recipes of those two commands."""

from dataclasses import fields
from typing import Any

from transformers import AutoTokenizer

from arrowfeed.cli.recipe import without_devices
from arrowfeed.cli.splits import DataArguments
from arrowfeed.cli.training import load_splits, parse
from arrowfeed.engine.export import check_destination
from arrowfeed.io.files import as_path
from arrowfeed.training.prepare import Prepared, prepare_dataset


def prepared_for(kind: str, argv: list[str], output: str | None) -> tuple[Prepared, dict[str, str], Any]:
    """With the names of its splits, and the recipe's config."""
    data, args, tokenizer, (train, test) = (_mlm if kind == "mlm" else _draft)(argv)
    if output is not None:
        check_destination(as_path(output))
    settings = {item.name: getattr(args, item.name) for item in fields(args)}
    return prepare_dataset(train, tokenizer, kind, eval_dataset=test, **settings), data.split_names(test), args


def _mlm(argv: list[str]) -> tuple[Any, ...]:
    from arrowfeed.cli.mlm_recipe import EncoderArguments, find_texts
    from arrowfeed.training.mlm.config import MLMConfig

    data, args, encoder = parse(argv, "prepare", DataArguments, without_devices(MLMConfig), EncoderArguments)
    if data.is_streamed or args.dataset_type != "streaming_mlm":
        raise ValueError("Only dataset_type streaming_mlm, without streaming, is prepared ahead of time.")
    return data, args, encoder.tokenizer(), find_texts(data, args)


def _draft(argv: list[str]) -> tuple[Any, ...]:
    from arrowfeed.cli.draft import TargetArguments
    from arrowfeed.training.eagle3.config import DraftConfig

    data, args, target = parse(argv, "prepare", DataArguments, without_devices(DraftConfig), TargetArguments)
    tokenizer = AutoTokenizer.from_pretrained(target.model_name_or_path, **target.loading)
    return data, args, tokenizer, load_splits(data, "draft", args)
