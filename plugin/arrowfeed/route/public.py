"""`prepare_dataset`: data prepared exactly as a trainer would prepare it, with no model and no trainer."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin

from arrowfeed.chat.compat import takes_images, tokenizer_of
from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.ranks import reading_own_rows
from arrowfeed.engine.folders import named_splits
from arrowfeed.engine.report import Report
from arrowfeed.engine.workers import WORKERS
from arrowfeed.hosts.tokenizer import set_tokens_and_template
from arrowfeed.images.expansion import Expander
from arrowfeed.io.files import is_url
from arrowfeed.io.hub import find_splits
from arrowfeed.route.configs import with_defaults
from arrowfeed.route.kinds import KINDS, Kind
from arrowfeed.route.prepare import prepare_splits
from arrowfeed.route.request import Request
from arrowfeed.route.resolve import resolve
from arrowfeed.route.saving import Prepared
from arrowfeed.settings.resolved import Settings
from arrowfeed.training.images import ImageCollator


@reading_own_rows()  # A rank may be the only one that makes this call.
@WORKERS.kept()
def prepare_dataset(
    source: Any,
    processing_class: Any,
    kind: str = "sft",
    *,
    eval_dataset: Any = None,
    formatting_func: Callable[[dict[str, Any]], str] | None = None,
    **settings: Any,
) -> Prepared:
    """Return the rows that the trainer of this `kind` would train on. They share the cache with that trainer.

    Args:
        source: A dataset, a path, a URL, a list of paths, a name on the Hub, or the entries of a mixture. Of
            several splits, "train" is the training set and "test" the evaluation set.
        processing_class: A tokenizer, a processor, or a model's name. A name gives the processor only if the data
            has images. As in TRL, it is changed in place by `eos_token`, `pad_token` and `chat_template_path`, and
            given a padding token if it has none.
        kind: "sft", "dpo", "kto", "reward", "grpo", "rloo", "distill", "mlm" or "draft".
        eval_dataset: A dataset or a path, or a dict of them, in place of the split "test".
        formatting_func: As for `SFTTrainer`.
        **settings: Fields of that kind's config, such as `max_length` and `packing`, with the same defaults.
    """
    if kind not in KINDS:
        raise ValueError(f"`kind` is {kind!r}, but must be one of {tuple(KINDS)}.")
    if formatting_func is not None and kind != "sft":
        raise ValueError(f'`formatting_func` is for kind="sft", not {kind!r}. Leave it out.')
    resolved = Settings.of(with_defaults(KINDS[kind], settings), formatting_func=formatting_func)
    if isinstance(source, PreTrainedTokenizerBase | ProcessorMixin):
        raise TypeError("The first argument is the data, and the second the tokenizer. Swap them.")
    model = None
    if isinstance(processing_class, str | os.PathLike) and not str(processing_class).endswith(".model"):
        model, processing_class = processing_class, AutoTokenizer.from_pretrained(processing_class)
    if kind != "mlm" and not isinstance(processing_class, PreTrainedTokenizerBase | ProcessorMixin):
        raise TypeError(
            f"`processing_class` is a {type(processing_class).__name__}, but must be a tokenizer or a processor."
        )
    request = resolve(KINDS[kind], *_splits_of(source, eval_dataset, KINDS[kind], resolved), resolved)
    if model and request.kind.image_host and hasattr(_config_of(model), "vision_config") and request.holds_images():
        processing_class = AutoProcessor.from_pretrained(model)
    return prepare_without_a_trainer(request, processing_class)


def _splits_of(source: Any, evaluation: Any, kind: Kind, settings: Settings) -> tuple[Any, Any]:
    """Return the data for training and for evaluation."""
    source, evaluation = named_splits(source, evaluation)
    if isinstance(source, str | os.PathLike) or is_url(source):
        wanted = ("train", "test") if evaluation is None else ("train",)
        read: Any = (lambda paths: paths) if kind.reads_files else settings.loader()
        source = find_splits(str(source), None, wanted, read, streaming=kind.reads_files)
    splits = source if isinstance(source, Mapping) else {"train": source}
    if splits.get("train") is None:
        raise DataError(f'The dataset has no split "train", only {list(splits)}. Pass the one to train on.')
    return splits["train"], splits.get("test") if evaluation is None else evaluation


def prepare_without_a_trainer(request: Request, processing_class: Any) -> Prepared:
    kind, config = request.kind, request.settings.config
    if request.settings.skip_prepare_dataset:
        raise ValueError("With skip_prepare_dataset there is no preparation to run. Take it out of dataset_kwargs.")
    for split in request.splits:
        for data in (source.dataset for source in split.sources):
            if not kind.reads_files and not isinstance(data, Dataset | IterableDataset):
                raise TypeError(
                    f"The {split.name} dataset is a {type(data).__name__}, but must be a Dataset, a path or a name."
                )
    if kind.is_trls and not kind.generates:
        set_tokens_and_template(processing_class, config)
    if kind.name == "mlm" and request.settings.packing:
        warn(
            "An encoder ignores the `document_ids` of a packed batch. Make its attention mask and positions from "
            "them, or turn packing off: otherwise the texts of a row see each other."
        )
    if request.settings.tree_rows is True:  # The trainer that gets the rows will look at its model.
        request = request.changed(tree_obstacle=None)
    reports: dict[str, Report] = {}
    train, *others = splits = prepare_splits(request, processing_class, reports).splits
    collator = kind.collator(tokenizer_of(processing_class), config)
    if kind.image_host and takes_images(processing_class) and request.holds_images():
        model_config = _config_of(processing_class.tokenizer.name_or_path)
        collator = ImageCollator(collator, Expander(processing_class), model_config)
    return Prepared(
        kind=kind.name,
        dataset=train.dataset,
        eval_datasets={rows.name: rows.dataset for rows in others},
        reports=reports,
        collator=collator,
        processing_class=processing_class,
        args=config,
        labels={rows.name: rows.labels for rows in splits},
        plans={rows.name: rows.plan for rows in splits},
    )


def _config_of(name: Any) -> Any:
    with suppress(OSError, ValueError):  # A folder that holds only a tokenizer.
        return AutoConfig.from_pretrained(name, trust_remote_code=False) if name else None
    return None
